import { setImmediate as nextTurn } from 'node:timers/promises'
import { expect, test } from 'vitest'
import { Seats } from '../../src/stores/kit/seats.js'

/** Each letter is a tenant. A small one asks for a seat, and a capital gives one back. */
async function admitted(count, script) {
  const seats = new Seats(count)
  let order = ''
  for (const letter of script) {
    if (letter < 'a') seats.giveBack(letter.toLowerCase())
    else void seats.take(letter).then(() => (order += letter))
    await nextTurn()
  }
  return order
}

test.each([
  ['the last seat is kept for a tenant that has none', 4, 'aaaaabc', 'aaab'],
  ['a tenant that waits behind itself goes on when it gives a seat back', 4, 'aaaaA', 'aaaa'],
  ['a free seat goes to the tenant that has the fewest', 6, 'aaaababA', 'aaaabb'],
  ['a tenant with none goes before one that has waited longer', 3, 'aaabcA', 'aabc'],
  ['tenants take turns at a single seat', 1, 'aaabbcAABCA', 'aabcab'],
])('%s', async (_rule, count, script, order) => {
  expect(await admitted(count, script)).toBe(order)
})
