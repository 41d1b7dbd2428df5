import { expect, onTestFinished, test, vi } from 'vitest'
import { until } from '../../../harness/processes.js'
import { createKeys, createOnce, openMemory } from '../../../src/index.js'
import { latch, silent } from '../../support/http.js'

function onceWith(options = {}) {
  const once = createOnce({ store: openMemory(), tenant: 'webhooks', logger: silent, ...options })
  onTestFinished(() => once.close())
  return once
}
const failing = () => Promise.reject(new Error('the queue broke'))

test('deliveries at once and later share one run, and one value', async () => {
  const once = onceWith()
  const work = vi.fn(async () => ({ at: new Date(0) }))
  const values = await Promise.all([once('e', { a: 1, b: 2 }, work), once('e', { b: 2, a: 1 }, work)])
  expect([...values, await once('e', { a: 1, b: 2 }, work)]).toEqual(Array(3).fill({ at: '1970-01-01T00:00:00.000Z' }))
  expect(work).toHaveBeenCalledTimes(1)
})

test('work that returns nothing replays as nothing', async () => {
  const once = onceWith()
  expect([await once('e', null, () => {}), await once('e', null, () => 1)]).toEqual([undefined, undefined])
})

test.each([
  [{ n: 2n ** 53n }, { n: 2n ** 53n + 1n }],
  [Buffer.of(1), Buffer.of(2)],
  [new Date(0), new Date(1)],
  [[Number.NaN], [null]],
])('%o and %o are different inputs', async (one, other) => {
  const once = onceWith()
  await once('e', one, () => 1)
  await expect(once('e', other, () => 2)).rejects.toMatchObject({ code: 'IDEMPOTENCY_KEY_REUSED', key: 'e' })
})

test('what cannot be compared, or has no key or tenant, is refused before any work', async () => {
  const once = onceWith()
  const work = vi.fn()
  const circular = {}
  circular.self = circular
  await expect(once('e', new Map([[1, 2]]), work)).rejects.toThrow(/Map cannot be compared/)
  class Money {
    currency = 'usd'
  }
  await expect(once('e', { price: new Money() }, work)).rejects.toThrow(/Money cannot be compared/)
  await expect(once('e', circular, work)).rejects.toThrow(/contains itself/)
  await expect(once(undefined, {}, work)).rejects.toThrow(/needs a key/)
  await expect(once('e', {}, work, { tenant: undefined })).rejects.toThrow(/needs a tenant/)
  expect(work).not.toHaveBeenCalled()
})

test('ignored fields may change', async () => {
  const once = onceWith({ ignore: ['attempt'] })
  expect([await once('e', { attempt: 1 }, () => 1), await once('e', { attempt: 2 }, () => 2)]).toEqual([1, 1])
})

test('a throw holds the key, unless the work says that it had no effect', async () => {
  const once = onceWith()
  await expect(once('held', {}, failing)).rejects.toThrow('the queue broke')
  await expect(once('held', {}, () => 1)).rejects.toMatchObject({ code: 'IDEMPOTENCY_CONFLICT' })
  await expect(once('free', {}, ({ setOutcome }) => setOutcome('not-executed') ?? failing())).rejects.toThrow(
    'the queue broke',
  )
  expect(await once('free', {}, () => 1)).toBe(1)
})

test('with wait: false a duplicate is refused at once', async () => {
  const [once, finish] = [onceWith({ wait: false }), latch()]
  const first = once('e', {}, () => finish)
  await expect(once('e', {}, () => 2)).rejects.toMatchObject({ code: 'IDEMPOTENCY_IN_FLIGHT' })
  finish.open(1)
  expect(await first).toBe(1)
})

test('a reconciler gives the value', async () => {
  const once = onceWith({
    name: 'webhooks',
    sweepInterval: 2,
    reconcile: async ({ labels }) => ({ outcome: 'executed', value: labels.order }),
  })
  await once('e', {}, failing, { labels: { order: 'A-1' } }).catch(() => {})
  expect(await until('it is settled', () => once('e', {}, () => 'again'))).toBe('A-1')
})

test("an operator's value must be JSON", async () => {
  const store = openMemory()
  const once = onceWith({ store })
  await once('e', {}, failing).catch(() => {})
  const resolve = (body) =>
    createKeys({ store }).resolve(
      { tenant: 'webhooks', key: 'e' },
      { outcome: 'executed', response: { status: 200, body } },
      { by: 'ana', reason: 'done' },
    )
  await expect(resolve('done')).rejects.toThrow(/as JSON/)
  await resolve('"done"')
  expect(await once('e', {}, () => 'again')).toBe('done')
})

test('a transaction needs a store that has them', async () => {
  await expect(onceWith()('e', {}, () => 1, { transaction: true })).rejects.toThrow(/a PostgreSQL or MySQL store/)
})

test("a second consumer of an event is refused the first one's result, until it has a namespace", async () => {
  const store = openMemory()
  const ledger = onceWith({ store, name: 'ledger' })
  await ledger('evt_1', { amount: 1 }, () => 'booked')
  const payouts = onceWith({ store, name: 'payouts' })
  await payouts('evt_2', {}, () => 'paid before')
  for (const input of [{ amount: 1 }, { other: 'shape' }]) {
    await expect(payouts('evt_1', input, () => 'paid')).rejects.toMatchObject({
      code: 'IDEMPOTENCY_OTHER_SERVICE',
      retryable: false,
      message: expect.stringMatching(/"ledger".*namespace/),
    })
  }
  const apart = onceWith({ store, name: 'payouts', namespace: 'payouts' })
  expect({
    shared: await apart('evt_1', { amount: 1 }, () => 'paid'),
    ownFromBefore: await apart('evt_2', {}, () => 'paid again'),
    ledger: await ledger('evt_1', { amount: 1 }, () => 'booked again'),
  }).toEqual({ shared: 'paid', ownFromBefore: 'paid before', ledger: 'booked' })
})

test("a service does not take over the operation id of another's released key", async () => {
  const store = openMemory()
  await onceWith({ store, name: 'ledger' })('evt_1', {}, ({ setOutcome }) => setOutcome('not-executed'))
  await expect(onceWith({ store, name: 'payouts' })('evt_1', {}, () => 'paid')).rejects.toMatchObject({
    code: 'IDEMPOTENCY_OTHER_SERVICE',
  })
})

test('an ignored field can be added between two deliveries', async () => {
  const store = openMemory()
  await onceWith({ store })('e', { attempt: 1 }, () => 1)
  expect(await onceWith({ store, ignore: ['attempt'] })('e', { attempt: 1 }, () => 2)).toBe(1)
})

test('an error says whether trying again can help', async () => {
  const retryableAfter = async (options, work) => {
    const once = onceWith({ wait: false, ...options })
    const finish = latch()
    const first = once('e', {}, work ?? (() => finish)).catch(() => {})
    if (work) await first
    const { retryable } = await once('e', {}, () => 1).catch((error) => error)
    finish.open()
    return retryable
  }
  expect({
    running: await retryableAfter({}),
    unknown: await retryableAfter({}, failing),
    unknownWithReconciler: await retryableAfter({ name: 'jobs', reconcile: async () => undefined }, failing),
    storeDown: await retryableAfter({ store: failing, storeTimeout: 100 }, () => 1),
  }).toEqual({ running: true, unknown: false, unknownWithReconciler: true, storeDown: true })
})

test('repeatable work that threw runs again, with the same id', async () => {
  const once = onceWith()
  const ids = []
  await once('e', {}, ({ id }) => ids.push(id) && failing(), { repeatable: '1h' }).catch(() => {})
  expect(await once('e', {}, ({ id }) => id, { repeatable: '1h' })).toBe(ids[0])
})
