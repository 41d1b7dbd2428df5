import { afterEach, expect, test, vi } from 'vitest'
import { systemRuntime } from '../../../src/engine/runtime.js'
import { lookupOf } from '../../../src/engine/storage/filing.js'

afterEach(() => vi.useRealTimers())

function idsAt(time) {
  vi.setSystemTime(time)
  return Array.from({ length: 2000 }, () => systemRuntime.uuid())
}

test('operation ids of one moment are distinct UUIDs of version 4', () => {
  const ids = idsAt(2 ** 40)
  const version4 = /^[\da-f]{8}-[\da-f]{4}-4[\da-f]{3}-[89ab][\da-f]{3}-[\da-f]{12}$/
  expect({ distinct: new Set(ids).size, malformed: ids.filter((id) => !version4.test(id)) }).toEqual({
    distinct: 2000,
    malformed: [],
  })
})

test('a short reference from either end of an operation id is random', () => {
  const ids = idsAt(2 ** 40)
  const valuesOfDigit = (at) => new Set(ids.map((id) => id.at(at))).size
  const ends = [...Array(8).keys(), ...Array.from({ length: 12 }, (_, index) => -1 - index)]
  expect(ends.filter((at) => valuesOfDigit(at) < 16)).toEqual([])
})

test('operation ids are filed in the order of their time, and those of one moment under many look-ups', () => {
  const [earlier, later] = [1_800_000_000_000, 1_800_000_001_000].map((time) => idsAt(time).map(lookupOf))
  expect(Math.max(...earlier)).toBeLessThan(Math.min(...later))
  expect(new Set(earlier).size).toBeGreaterThan(100)
})

test('an operation id is found in either case', () => {
  const id = systemRuntime.uuid()
  expect(lookupOf(id.toUpperCase())).toBe(lookupOf(id))
})
