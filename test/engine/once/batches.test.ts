import { expect, test } from 'vitest'
import { until } from '../../../harness/processes.js'
import { openMemory } from '../../../src/index.js'
import { latch } from '../../support/http.js'
import { failing, settled } from '../../support/once.js'
import { ana, DAY, shop } from '../../support/shop-orders.js'

const people = (count) => Array.from({ length: count }, (_, at) => ({ key: `p${at}`, input: { amount: at } }))

function payroll({ during = {}, ...options } = {}, world = shop()) {
  const paid = []
  const payout = world.once.define(
    'payout',
    async ({ amount }, { step, key, cancel }) => {
      if (amount < 0) return cancel('No such account')
      return step('send', async () => {
        paid.push(key)
        await (during[key] ?? during.all)?.()
        return amount
      })
    },
    options,
  )
  const batch = world.once.define('payroll', (items, { each }) => each('all', payout, items))
  const counts = async (key = 'k') => (await world.info(key)).steps[0]?.counts
  return { ...world, paid, payout, batch, counts }
}

test('pays more items than an operation has steps, once each, and gives their progress in order', async () => {
  const { batch, paid, reaches, counts, info } = payroll()
  expect(await settled(batch('k', people(150)))).toMatchObject({ waiting: true })
  await reaches('completed')
  expect((await batch.get('k')).value).toEqual(
    people(150).map(({ input }) => ({ state: 'completed', value: input.amount })),
  )
  expect([paid.length, new Set(paid).size, await counts()]).toEqual([150, 150, { completed: 150 }])
  expect(await info('p7')).toMatchObject({ batches: [], expiresAt: expect.toSatisfy(Number.isFinite) })
})

test('an item in two batches runs once, and one with another input is refused', async () => {
  const { batch, payout, paid, reaches } = payroll()
  await payout('taken', { amount: 1 })
  const items = [...people(2), { key: 'taken', input: { amount: 2 } }, { key: 'bad', input: { amount: -1 } }]
  const twice = [...items, items[0], { key: 'p1', input: { amount: 9 } }]
  await Promise.all([batch.start('k', items), batch.start('other', twice)])
  await Promise.all([reaches('completed'), reaches('completed', 'other')])
  const ends = [
    { state: 'completed', value: 0 },
    { state: 'completed', value: 1 },
    { state: 'refused' },
    { state: 'cancelled', reason: 'No such account' },
  ]
  expect((await batch.get('k')).value).toEqual(ends)
  expect((await batch.get('other')).value).toEqual([...ends, ends[0], { state: 'refused' }])
  expect(paid.sort()).toEqual(['p0', 'p1', 'taken'])
})

test('an item in doubt holds up no other, and those that expire meanwhile are not started again', async () => {
  const { batch, paid, reaches, counts, clock, store, keys, info } = payroll({
    during: { p1: failing() },
    retention: '1h',
  })
  await batch.start('k', people(4))
  await until(
    'the others are noted',
    async () => (await counts())?.completed === 3 && (await info()).state === 'waiting',
  )
  expect(await counts()).toEqual({ completed: 3, unknown: 1 })
  expect(await settled(batch.cancel('k', { reason: 'No' }))).toMatchObject({ code: 'IDEMPOTENCY_NOT_CANCELLABLE' })
  clock.ahead = DAY
  await store.purge(100)
  expect(await info('p0')).toBeUndefined()
  await keys.resolve({ tenant: 'shop', key: 'p1' }, { outcome: 'executed', value: 1 }, { ...ana, step: 'send' })
  await reaches('completed', 'p1')
  clock.ahead = 2 * DAY
  await reaches('completed')
  expect((await batch.get('k')).value.map(({ value }) => value)).toEqual([0, 1, 2, 3])
  expect(paid).toHaveLength(4)
})

test('an item whose end its batch has not seen outlives its retention', async () => {
  const slow = latch()
  const first = payroll({ during: { all: () => slow }, retention: '1h' })
  await settled(first.batch('k', people(3)))
  await until('all have begun', () => first.paid.length === 3)
  const closed = first.once.close()
  slow.open()
  await closed
  first.clock.ahead = 30 * DAY
  await first.store.purge(100)
  const second = payroll({}, shop({ once: { store: first.store } }))
  await second.reaches('completed')
  expect([second.paid, await second.counts()]).toEqual([[], { completed: 3 }])
})

test('cancelling it with no undo cancels the items that have not begun', async () => {
  const slow = latch()
  const { batch, payout, paid, reaches, info } = payroll({ during: { all: () => slow }, concurrency: 2 })
  await settled(batch('k', people(5)))
  await until('two have begun', () => paid.length === 2)
  await batch.cancel('k', { reason: 'Wrong month', undo: false })
  slow.open()
  for (const key of paid) await reaches('completed', key)
  const states = await Promise.all(people(5).map(async ({ key }) => (await payout.get(key)).state))
  expect(states.sort()).toEqual(['cancelled', 'cancelled', 'cancelled', 'completed', 'completed'])
  expect([paid.length, (await info()).state]).toEqual([2, 'cancelled'])
})

test('an item whose claim lands after its batch was closed pays nothing', async () => {
  const clock = { ahead: 0 }
  const store = openMemory({ now: () => Date.now() + clock.ahead })
  const [sent, delayed] = [latch(), latch()]
  const insert = async (row) => {
    if (row.key === 'p0') {
      sent.open()
      await delayed
    }
    return store.insert(row)
  }
  const world = shop({ once: { store: { ...store, insert }, background: false } })
  const { batch, paid, once, info } = payroll({}, world)
  const run = settled(batch('k', people(1)))
  await sent
  // The batch's process is frozen for longer than its lease.
  clock.ahead = 60_000
  await batch.cancel('k', { reason: 'Wrong month', undo: false })
  delayed.open()
  await run
  await once.runDue({ within: '10s' })
  expect(paid).toEqual([])
  expect(await info('p0')).toMatchObject({ state: 'cancelled', cancel: { reason: 'Wrong month' }, batches: [] })
})

test.each([
  [
    [
      { key: 'p0', input: {} },
      { key: '', input: {} },
    ],
    /items\[1\].*needs a key/,
  ],
  [[{ id: 'p0', amount: 1 }], /items\[0\].*key, input/],
  [Array(10_001).fill({ key: 'p', input: 1 }), /10001 items, and takes 10000/],
])('starts nothing if one item is wrong (%#)', async (items, message) => {
  const { batch, info } = payroll()
  await expect(batch('k', items)).rejects.toThrow(message)
  expect(await info('p0')).toBeUndefined()
})

test('of no items is over at once', async () => {
  expect(await payroll().batch('k', [])).toEqual([])
})

test('closing a batch cancels the items whose tries have had no effect, also one that is trying just then', async () => {
  const { once, clock, info } = shop({ once: { background: false } })
  const [trying, refused, paid] = [latch(), latch(), []]
  let isDown = true
  const payOut = once.define('pay-out', (_input, { step, key }) =>
    step('send', async ({ setOutcome }) => {
      if (!isDown) return paid.push(key)
      if (key === 'slow') await (trying.open() ?? refused)
      setOutcome('not-executed')
      throw new Error('The bank is closed')
    }),
  )
  const items = ['quick', 'slow'].map((key) => ({ key, input: {} }))
  const payroll = once.define('payroll', (_input, { each }) => each('all', payOut, items))
  await settled(payroll('k', {}))
  await settled(payOut('quick', {}))
  const slow = settled(payOut('slow', {}))
  await trying
  await payroll.cancel('k', { reason: 'Paid by hand', undo: false })
  refused.open()
  await slow
  isDown = false
  clock.ahead = DAY
  await once.runDue({ within: '1m' })
  expect([paid, (await info('quick')).state, (await info('slow')).state]).toEqual([[], 'cancelled', 'cancelled'])
})
