import { afterEach, beforeEach, expect, test, vi } from 'vitest'
import { Semaphore } from '../../src/engine/semaphore.js'
import { Turns } from '../../src/engine/storage/turns.js'
import { Collector } from '../../src/http/memory/collector.js'

beforeEach(() => void vi.useFakeTimers())
afterEach(() => void vi.useRealTimers())

/** How many holds of this size get room at once. */
const granted = (budget, bytes, holderOf) =>
  Array.from({ length: 100 }, (_, index) => budget.holdFor(holderOf(index)).ask(bytes)).filter((is) => is === true)
    .length

test('a tenant gets half of what the others leave', () => {
  const budget = new Semaphore(160)
  const shares = ['a', 'b', 'c'].map((name) => [name, granted(budget, 10, () => ({ name }))])
  expect(Object.fromEntries(shares)).toEqual({ a: 8, b: 4, c: 2 })
})

test('strangers get half together, under however many names', () => {
  const budget = new Semaphore(160)
  const strangers = granted(budget, 10, (index) => ({ name: `${index}`, isStranger: true }))
  expect({ strangers, known: granted(budget, 10, () => ({ name: 'known' })) }).toEqual({ strangers: 8, known: 4 })
})

test('a request gets the room that comes soon, and is refused if none does', async () => {
  const budget = new Semaphore(100)
  const [first, second, third] = [0, 1, 2].map(() => budget.holdFor({ name: 'a' }))
  first.ask(50)
  const asked = Promise.all([second.ask(50), third.ask(50)])
  first.release()
  await vi.runAllTimersAsync()
  expect({ asked: await asked, held: budget.held }).toEqual({ asked: [true, false], held: 50 })
})

test("responses that grow in steps all finish, within the budget, though their tenant's uploads never end", async () => {
  const budget = new Semaphore(100)
  budget.holdFor({ name: 'a' }).ask(50)
  let most = 0
  const respond = async () => {
    const hold = budget.holdFor({ name: 'a' })
    for (const bytes of [1, 4, 16, 40]) {
      if (!(await hold.waitForBytes(bytes))) return 'refused'
      most = Math.max(most, budget.held)
    }
    hold.release()
    return 'sent'
  }
  const ends = new Set(await Promise.all(Array.from({ length: 50 }, respond)))
  expect({ ends, most, left: budget.held }).toEqual({ ends: new Set(['sent']), most: 90, left: 50 })
})

test("a response that waits hurries its own tenant's readers, and nobody else's", () => {
  const budget = new Semaphore(100)
  const hurried = []
  for (const name of ['a', 'b']) {
    const hold = budget.holdFor({ name })
    hold.waitForBytes(30)
    hold.onPressure = () => hurried.push(name)
  }
  budget.holdFor({ name: 'a' }).waitForBytes(30)
  expect(hurried).toEqual(['a'])
})

test("tenants take turns, and each one's work keeps its order", async () => {
  const semaphore = new Semaphore(10, 'all')
  const order = []
  const names = ['a1', 'a2', 'a3', 'a4', 'b1', 'b2', 'c1']
  await Promise.all(names.map((name) => semaphore.run({ name: name[0] }, 10, async () => order.push(name))))
  expect({ order, held: semaphore.held }).toEqual({ order: ['a1', 'a2', 'b1', 'c1', 'a3', 'b2', 'a4'], held: 0 })
})

test('a response that is half read gets more room before a later one gets any', async () => {
  const budget = new Semaphore(100)
  const [reader, halfRead, later] = ['a', 'b', 'c'].map((name) => budget.holdFor({ name }))
  halfRead.waitForBytes(10)
  reader.waitForBytes(80)
  later.waitForBytes(95)
  halfRead.waitForBytes(60)
  reader.release()
  expect([halfRead.bytes, later.bytes]).toEqual([60, 0])
})

test('when a large call to the store fails, those in line fail with it, and later ones are made', async () => {
  const turns = new Turns()
  const made = []
  const call = (name) =>
    turns.take(name, 2 ** 20, async () => {
      made.push(name)
      await Promise.resolve()
      if (name === 'first') throw new Error('down')
    })
  const ends = await Promise.allSettled(['first', 'second', 'third'].map(call))
  await call('later')
  expect(ends.map(({ reason }) => reason.message)).toEqual(['down', 'down', 'down'])
  expect(made).toEqual(['first', 'later'])
})

test('a body in chunks of one byte is gathered in one buffer, of at most twice its size', () => {
  const body = Buffer.from(Array.from({ length: 100_000 }, (_, index) => index % 251))
  const collector = new Collector()
  for (const byte of body) collector.add(Buffer.of(byte))
  expect(collector.bytes.equals(body)).toBe(true)
  expect(collector.bytes.buffer.byteLength).toBeLessThanOrEqual(2 * body.length)
})
