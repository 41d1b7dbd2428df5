import { afterEach, beforeEach, expect, test, vi } from 'vitest'
import { Budget } from '../../src/engine/semaphore.js'
import { Collector } from '../../src/http/memory/collector.js'

beforeEach(() => void vi.useFakeTimers())
afterEach(() => void vi.useRealTimers())

/** How many holds of this size get room at once. */
const granted = (budget, bytes, holderOf) =>
  Array.from({ length: 100 }, (_, index) => budget.holdFor(holderOf(index)).ask(bytes)).filter((is) => is === true)
    .length

test('a tenant gets half of what the others leave', () => {
  const budget = new Budget(160)
  const shares = ['a', 'b', 'c'].map((name) => [name, granted(budget, 10, () => ({ name }))])
  expect(Object.fromEntries(shares)).toEqual({ a: 8, b: 4, c: 2 })
})

test('strangers get half together, under however many names', () => {
  const budget = new Budget(160)
  const strangers = granted(budget, 10, (index) => ({ name: `${index}`, isStranger: true }))
  expect({ strangers, known: granted(budget, 10, () => ({ name: 'known' })) }).toEqual({ strangers: 8, known: 4 })
})

test('a request gets the room that comes soon, and is refused if none does', async () => {
  const budget = new Budget(100)
  const [first, second, third] = [0, 1, 2].map(() => budget.holdFor({ name: 'a' }))
  first.ask(50)
  const asked = Promise.all([second.ask(50), third.ask(50)])
  first.release()
  await vi.runAllTimersAsync()
  expect({ asked: await asked, held: budget.held }).toEqual({ asked: [true, false], held: 50 })
})

test("responses that grow in steps all finish, within the budget, though their tenant's uploads never end", async () => {
  const budget = new Budget(100)
  budget.holdFor({ name: 'a' }).ask(50)
  let most = 0
  const respond = async () => {
    const hold = budget.holdFor({ name: 'a' })
    for (const bytes of [1, 4, 16, 40]) {
      if (!(await hold.insist(bytes))) return 'refused'
      most = Math.max(most, budget.held)
    }
    hold.release()
    return 'sent'
  }
  const ends = new Set(await Promise.all(Array.from({ length: 50 }, respond)))
  expect({ ends, most, left: budget.held }).toEqual({ ends: new Set(['sent']), most: 90, left: 50 })
})

test("a response that waits hurries its own tenant's readers, and nobody else's", () => {
  const budget = new Budget(100)
  const hurried = []
  for (const name of ['a', 'b']) {
    const hold = budget.holdFor({ name })
    hold.insist(30)
    hold.onPressure = () => hurried.push(name)
  }
  budget.holdFor({ name: 'a' }).insist(30)
  expect(hurried).toEqual(['a'])
})

test('a body in chunks of one byte is gathered in one buffer, of at most twice its size', () => {
  const body = Buffer.from(Array.from({ length: 100_000 }, (_, index) => index % 251))
  const collector = new Collector()
  for (const byte of body) collector.add(Buffer.of(byte))
  expect(collector.bytes.equals(body)).toBe(true)
  expect(collector.bytes.buffer.byteLength).toBeLessThanOrEqual(2 * body.length)
})
