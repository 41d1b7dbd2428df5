import { describe, expect, test } from 'vitest'
import { until } from '../../../harness/processes.js'
import { openMemory } from '../../../src/index.js'
import { latch } from '../../support/http.js'
import { failing, onceWith, settled } from '../../support/once.js'
import { ana, DAY, shop, theKey } from '../../support/shop-orders.js'

const why = { reason: 'Out of stock' }
const UNDONE = ['reserve', 'charge', 'refund', 'release reserve_1']

describe('a cancel', () => {
  test('by the handler undoes the finished steps in reverse, each under its own id, and the key never runs again', async () => {
    const { checkout, effects, ids, info } = shop()
    await checkout.signal('k', 'result', 'declined')
    for (const _call of [1, 2]) {
      expect(await settled(checkout('k', {}))).toMatchObject({ code: 'IDEMPOTENCY_CANCELLED', retryable: false })
    }
    expect(await checkout.get('k')).toEqual({ state: 'cancelled', reason: 'The payer did not pay' })
    expect({ effects, ids: new Set(Object.values(ids)).size }).toEqual({ effects: UNDONE, ids: 4 })
    expect((await info()).steps.slice(-2)).toMatchObject([
      { name: 'undo charge', id: ids.refund },
      { name: 'undo reserve' },
    ])
  })

  test('from outside ends a wait, and may be repeated', async () => {
    const { checkout, effects, reaches } = shop()
    await settled(checkout('k', {}))
    await Promise.all([checkout.cancel('k', why), checkout.cancel('k', why)])
    await reaches('cancelled')
    await checkout.cancel('k', { reason: 'Again' })
    expect({ effects, ...(await checkout.get('k')) }).toEqual({ effects: UNDONE, state: 'cancelled', ...why })
  })

  test('interrupts no running step, and no later one starts', async () => {
    const { checkout, effects, hooks } = shop()
    hooks['before reserve'] = () => checkout.cancel('k', why)
    expect(await settled(checkout('k', {}))).toMatchObject({ code: 'IDEMPOTENCY_CANCELLED' })
    expect(effects).toEqual(['reserve', 'release reserve_1'])
  })

  test('that is stored beats completion', async () => {
    const { once } = shop({ once: { sweepInterval: '1h' } })
    const effects = []
    const job = once.define('job', async (_input, { step }) => {
      await step('read', () => effects.push('read'), { undo: 'unneeded' })
      await step('hold', () => effects.push('hold'), { undo: () => effects.push('release') })
      await job.cancel('k', why)
      return 'done'
    })
    expect(await settled(job('k', {}))).toMatchObject({ code: 'IDEMPOTENCY_CANCELLED' })
    expect(effects).toEqual(['read', 'hold', 'release'])
  })

  test('past the point of no return, or of a completed key, is refused and names the step', async () => {
    const { checkout, effects, hooks } = shop()
    const refusals = []
    const refuse = async () => refusals.push(await settled(checkout.cancel('k', why)))
    hooks['before transfer'] = refuse
    await checkout.signal('k', 'result', 'paid')
    await checkout('k', {})
    await refuse()
    const refusal = { code: 'IDEMPOTENCY_NOT_CANCELLABLE', message: expect.stringContaining('"transfer"') }
    expect({ refusals, effects }).toMatchObject({
      refusals: [refusal, refusal],
      effects: ['reserve', 'charge', 'transfer'],
    })
  })

  test('by the handler past the point of no return undoes nothing, and holds the key, unless that step had no effect', async () => {
    const { once, info } = shop()
    const effects = []
    const job = once.define('job', async ({ isRefused }, { step, cancel }) => {
      await step('hold', () => effects.push('hold'), { undo: () => effects.push('release') })
      await step('send', isRefused ? failing() : () => effects.push('send'), { classifyError: () => true }).catch(
        () => {},
      )
      return cancel('No')
    })
    expect(await settled(job('k', { isRefused: false }))).toMatchObject({ code: 'IDEMPOTENCY_CONFLICT' })
    expect({ effects, ...(await info()) }).toMatchObject({
      effects: ['hold', 'send'],
      state: 'unknown',
      cause: 'not-cancellable',
    })
    expect(await settled(job('other', { isRefused: true }))).toMatchObject({ code: 'IDEMPOTENCY_CANCELLED' })
    expect(effects.slice(2)).toEqual(['hold', 'release'])
  })

  test('takes a key that does not exist, so that a late start runs nothing', async () => {
    const { checkout, effects } = shop()
    await checkout.cancel('k', why)
    await checkout.start('k', {})
    expect(await settled(checkout('k', { any: 1 }))).toMatchObject({ code: 'IDEMPOTENCY_CANCELLED' })
    expect({ effects, ...(await checkout.get('k')) }).toEqual({ effects: [], state: 'cancelled', ...why })
  })

  test.each([
    [{ outcome: 'executed', value: { ref: 'ch_1' } }, ['reserve', 'charge', 'refund', 'release reserve_1']],
    [{ outcome: 'not-executed' }, ['reserve', 'charge', 'release reserve_1']],
  ])('undoes nothing until a step in doubt is settled: %o', async (verdict, expected) => {
    const { checkout, effects, hooks, keys, clock, reaches, info } = shop()
    hooks.charge = failing()
    await settled(checkout('k', {}))
    await checkout.cancel('k', why)
    await settled(checkout('k', {}))
    expect({ effects, state: (await info()).state }).toEqual({ effects: ['reserve', 'charge'], state: 'unknown' })
    clock.ahead = DAY
    expect((await keys.resolve(theKey, verdict, { ...ana, step: 'charge' })).done).toBe(true)
    await reaches('cancelled')
    expect(effects).toEqual(expected)
    expect((await info()).steps[1].reference).toBe(verdict.value?.ref)
  })

  test('holds an undo that is in doubt, and goes on after its verdict', async () => {
    const { checkout, effects, hooks, keys, reaches, info } = shop()
    hooks.refund = failing()
    await checkout.signal('k', 'result', 'declined')
    for (const _call of [1, 2]) expect(await settled(checkout('k', {}))).toMatchObject({ code: 'IDEMPOTENCY_CONFLICT' })
    expect({ effects, ...(await info()) }).toMatchObject({ effects: UNDONE.slice(0, 3), stepInDoubt: 'undo charge' })
    await keys.resolve(theKey, { outcome: 'executed', value: null }, { ...ana, step: 'undo charge' })
    await reaches('cancelled')
    expect(effects).toEqual(UNDONE)
  })

  test("gives an undo its own options, and none of its step's", async () => {
    const tries = []
    const work = ({ id, value }) =>
      tries.push([id, value.ref]) < 3 ? failing(tries.length === 1 ? 'REFUSED' : 'LOST')() : { id: 're_1' }
    const undo = { work, classifyError: ({ code }) => code === 'REFUSED', repeatable: '1h', reference: ({ id }) => id }
    const { checkout, reaches, info } = shop({ options: { charge: { undo } } })
    await checkout.signal('k', 'result', 'declined')
    await checkout.start('k', {})
    await reaches('cancelled')
    expect(tries).toEqual(Array(3).fill([(await info()).steps[3].id, 'charge_2']))
    expect((await info()).steps[3].reference).toBe('re_1')
  })

  test('by a handler that has caught a doubt does not count', async () => {
    const { once, info } = shop()
    const job = once.define('job', (_input, { step, cancel }) =>
      step('charge', failing(), { undo() {} }).catch(() => cancel('Declined')),
    )
    await settled(job('k', {}))
    expect(await info()).toMatchObject({ state: 'unknown', cancel: undefined })
  })
})

describe('a cancel with no undo', () => {
  const byHand = { reason: 'Refunded by hand', undo: false }

  test('closes a key past its point of no return, and keeps its doubt in the trail', async () => {
    const { checkout, effects, hooks, info } = shop()
    let whileRunning
    hooks.transfer = async () => {
      whileRunning = await settled(checkout.cancel('k', byHand))
      throw new Error('timeout')
    }
    await checkout.signal('k', 'result', 'paid')
    await settled(checkout('k', {}))
    expect(whileRunning).toMatchObject({ code: 'IDEMPOTENCY_IN_FLIGHT', retryable: true })
    await checkout.cancel('k', byHand)
    expect(await settled(checkout('k', {}))).toMatchObject({ code: 'IDEMPOTENCY_CANCELLED' })
    expect(effects).toEqual(['reserve', 'charge', 'transfer'])
    expect((await info()).steps.at(-1)).toMatchObject({ name: 'transfer', state: 'in-doubt' })
  })

  test.each([true, false])('takes later proof of payment for a contradiction (steps: %s)', async (resumable) => {
    const { once, checkout, clock, contradicted, info } = shop()
    const [started, frozen] = [latch(), latch()]
    const pay = () => started.open() ?? frozen.then(() => 'paid')
    const call = settled(once('k', {}, ({ step }) => (resumable ? step('pay', pay) : pay()), { resumable }))
    await started
    clock.ahead = 60_000
    expect(await settled(checkout.cancel('k', why))).toMatchObject({ code: 'IDEMPOTENCY_NOT_CANCELLABLE' })
    await checkout.cancel('k', byHand)
    frozen.open()
    await call
    await until('it is listed', async () => (await contradicted()).length === 1)
    expect((await info()).state).toBe('cancelled')
  })
})

test('a cancel whose run has died keeps its key, however long no process was there to end it', async () => {
  const { once, clock, store } = shop()
  const [effects, frozen] = [[], latch()]
  const job = once.define('job', (_input, { step }) => (effects.push('run') === 1 ? frozen : step('pay', () => 1)))
  await job.start('k', {})
  await job.cancel('k', why)
  clock.ahead = 120 * DAY
  await until('its end is written', async () => !(await store.get(theKey)).row?.open)
  await store.purge(100)
  expect(await settled(job('k', {}))).toMatchObject({ code: 'IDEMPOTENCY_CANCELLED' })
  frozen.open()
})

test('a call does not hear that a key is cancelled while the store has yet to take its end', async () => {
  const memory = openMemory()
  let fault: 'none' | 'loses the answer' | 'refuses' = 'refuses'
  async function swap(row, expected) {
    if (fault === 'none') return memory.swap(row, expected)
    if (fault === 'loses the answer') await memory.swap(row, expected)
    fault = 'refuses'
    throw new Error('reset')
  }
  const define = (store) => onceWith({ store, background: false }).once.define('job', failing())
  const [job, other] = [define({ ...memory, swap }), define(memory)]
  await settled(other('k', {}))
  fault = 'loses the answer'
  await settled(job('k', {}))
  await other.cancel('k', why)
  expect(await settled(job('k', {}, { wait: false }))).toMatchObject({ code: 'IDEMPOTENCY_IN_FLIGHT' })
  fault = 'none'
})
