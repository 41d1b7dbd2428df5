import { expect, test } from 'vitest'
import { BoundedMap } from '../../src/engine/bounded-map.js'

test('a full map forgets the entry that was set longest ago, and says so', () => {
  const forgotten = []
  const map = new BoundedMap(2, (value) => forgotten.push(value))
  map.set('a', 1).set('b', 2).set('a', 3).set('c', 4)
  expect({ kept: Object.fromEntries(map), forgotten }).toEqual({ kept: { a: 3, c: 4 }, forgotten: [2] })
})
