import { randomBytes, randomUUID } from 'node:crypto'
import { describe, expect, test } from 'vitest'
import { until } from '../../../harness/processes.js'
import { latch } from '../../support/http.js'
import { failing, settled } from '../../support/once.js'
import { ana, DAY, shop, theKey } from '../../support/shop-orders.js'

const PAID = ['reserve', 'charge', 'transfer']
const UNDONE = ['reserve', 'charge', 'refund', 'release reserve_1']

describe('a wait', () => {
  test('rejects its call as waiting, shows its meanwhile, and goes on with its signal', async () => {
    const secrets = [randomBytes(32).toString('hex')]
    const { checkout, effects, reaches, info, store, events } = shop({ once: { secrets } })
    for (const _call of [1, 2]) {
      expect(await settled(checkout('k', {}))).toMatchObject({ name: 'OnceError', waiting: true, paused: false })
    }
    expect(await checkout.get('k')).toEqual({ state: 'waiting', meanwhile: { approveAt: 'charge_2' } })
    expect(events.filter(({ type }) => type === 'finished')).toMatchObject([{ outcome: 'waiting' }])
    expect((await store.get(theKey)).row.body.includes('approveAt')).toBe(false)

    expect(await checkout.signal('k', 'result', 'paid')).toBe('delivered')
    await reaches('completed')
    expect(await checkout.get('k')).toEqual({ state: 'completed', value: { charge: 'charge_2' } })
    expect(await checkout.signal('k', 'result', 'paid')).toBe('duplicate')
    expect(effects).toEqual(PAID)
    expect((await info()).steps).toMatchObject([
      { name: 'reserve', endedAt: expect.any(Number) },
      { name: 'charge', reference: 'charge_2' },
      { name: 'result', kind: 'signal', state: 'done' },
      { name: 'transfer' },
    ])
  })

  test('gives undefined after its timeout, on every run, and does not count towards maxAttempts', async () => {
    const { once, clock, reaches, info } = shop()
    const seen = []
    const job = once.define(
      'job',
      async (_input, { waitFor, sleep }) => {
        seen.push(await waitFor('result', { timeout: '1d' }))
        await sleep('first', '1d')
        await sleep('second', new Date(Date.now() + 3 * DAY))
        return 'done'
      },
      { maxAttempts: 1 },
    )
    await job.start('k', {})
    for (const [day, name] of ['result', 'first', 'second'].entries()) {
      await until(`it waits for ${name}`, async () => {
        const { state, steps } = await info()
        return state === 'waiting' && steps.at(-1).name === name
      })
      clock.ahead = (day + 1) * DAY + 1000 * (day + 1)
    }
    await reaches('completed')
    expect(seen).toEqual([undefined, undefined, undefined])
  })

  test('cannot be caught past', async () => {
    const { once, info } = shop()
    const effects = []
    const job = once.define('job', async (_input, { waitFor, step, cancel, startOver }) => {
      await waitFor('result', { timeout: '1d' }).catch(() => {})
      await step('pay', () => effects.push('pay')).catch(() => {})
      startOver()
      return cancel('It failed')
    })
    expect(await settled(job('k', {}))).toMatchObject({ waiting: true })
    expect({ effects, ...(await info()) }).toMatchObject({ effects: [], state: 'waiting', cancel: undefined })
  })

  test('that is not awaited is a misuse, and does not bring the process down', async () => {
    const { once } = shop()
    const [effects, unhandled] = [[], []]
    const note = (error) => unhandled.push(error)
    process.on('unhandledRejection', note)
    const job = once.define('job', async (_input, { sleep, step }) => {
      sleep('cooling off', '1d')
      await step('pay', () => effects.push('pay'))
    })
    await expect(job('k', {})).rejects.toThrow(/Await each step/)
    await new Promise(setImmediate)
    process.off('unhandledRejection', note)
    expect([effects, unhandled]).toEqual([[], []])
  })

  test('that is due, in a handler that throws on its way there, backs off and is put before a person', async () => {
    const { once, reaches, info } = shop()
    let before = () => {}
    const job = once.define(
      'job',
      async (_input, { waitFor }) => {
        await before()
        return waitFor('result', { timeout: '1d' })
      },
      { maxAttempts: 3, backoff: 1 },
    )
    await settled(job('k', {}))
    before = failing()
    await job.signal('k', 'result', 1)
    await reaches('unknown')
    expect((await info()).cause).toBe('keeps-failing')
  })

  test.each([
    [({ waitFor }) => waitFor('result'), /needs a timeout/],
    [({ waitFor }) => waitFor('result', { timeout: 'soon' }), /write a duration/],
    [({ waitFor }) => waitFor('result', { timeout: '1d', meanwile: 1 }), /Did you mean meanwhile/],
    [({ sleep }) => sleep('rest', new Date('tomorrow')), /Date is not valid/],
    [({ step }) => step('charge', failing(), { undo: 'none' }), /undo is not a function/],
    [({ step }) => step('charge', failing(), { undo: { work() {}, retries: 1 } }), /not an option of an undo/],
    [({ step }) => step('charge', failing(), { undo: { work() {}, transaction: true } }), /needs a PostgreSQL/],
    [({ each }) => each('all', () => {}, []), /not one that define\(\) returned/],
    [({ cancel }) => cancel(), /needs a reason/],
  ])('misuse says what to write, before any effect: %s', async (misuse, message) => {
    const { once, info } = shop()
    await expect(once.define('job', (_input, operation) => misuse(operation))('k', {})).rejects.toThrow(message)
    expect(await info()).toMatchObject({ state: 'paused', steps: [] })
  })

  test('and an undo exist only in a defined operation', async () => {
    const { once } = shop()
    const work = ({ step, waitFor }) => waitFor ?? step('charge', failing(), { undo: () => {} })
    await expect(once('k', {}, work, { resumable: true })).rejects.toThrow(/only a defined operation can undo/)
  })
})

describe('a signal', () => {
  test('is kept if it comes before its key exists, or while a step runs', async () => {
    const { checkout, effects, hooks, ids } = shop({ once: { secrets: [randomBytes(32).toString('hex')] } })
    expect(await checkout.signal('k', 'result', 'paid')).toBe('delivered')
    expect(await checkout.get('k')).toBeUndefined()
    expect(await checkout('k', {})).toEqual({ charge: 'charge_2' })
    hooks.charge = () => checkout.signal('other', 'result', 'paid', { id: ids.charge.toUpperCase() })
    expect(await checkout('other', {})).toEqual({ charge: 'charge_5' })
    expect(effects).toEqual([...PAID, ...PAID])
  })

  test('is late once its wait has timed out, though no process has noticed, and stays listed until it is handled', async () => {
    const { checkout, clock, effects, reaches, contradicted, problems, keys, store, info } = shop({
      once: { sweepInterval: '1h' },
    })
    await settled(checkout('k', {}))
    clock.ahead = 3 * DAY
    for (const _repeat of [1, 2]) expect(await checkout.signal('k', 'result', 'paid')).toBe('late')
    await reaches('cancelled')
    expect({ effects, problems: problems() }).toEqual({ effects: UNDONE, problems: ['late'] })

    clock.ahead = 200 * DAY
    await store.purge(100)
    expect(await contradicted()).toEqual(['k'])
    expect((await keys.markHandled(theKey, ana)).done).toBe(true)
    clock.ahead = 202 * DAY
    expect(await info()).toBeUndefined()
  })

  test('with another value is refused, and is a contradiction once', async () => {
    const { checkout, problems, contradicted } = shop()
    await checkout.signal('k', 'result', { status: 'paid', amount: 5 })
    expect(await checkout.signal('k', 'result', { amount: 5, status: 'paid' })).toBe('duplicate')
    for (const _repeat of [1, 2]) {
      expect(await settled(checkout.signal('k', 'result', 'failed'))).toMatchObject({ code: 'IDEMPOTENCY_KEY_REUSED' })
    }
    expect([problems(), await contradicted()]).toEqual([['conflicting'], ['k']])
  })

  test('that conflicts before its key exists is one contradiction, though it is repeated after the start', async () => {
    const { checkout, problems } = shop()
    await checkout.signal('k', 'result', 'paid')
    await settled(checkout.signal('k', 'result', 'failed'))
    await checkout('k', {})
    expect(await settled(checkout.signal('k', 'result', 'failed'))).toMatchObject({ code: 'IDEMPOTENCY_KEY_REUSED' })
    expect(problems()).toEqual(['conflicting'])
  })

  test.each([
    ['before', 'delivered', 'never-awaited'],
    ['after', 'late', 'late'],
  ])('for a run, sent %s its release, does not reach the next request', async (when, receipt, problem) => {
    const { once, checkout, effects, problems } = shop()
    const send = (id) => checkout.signal('k', 'result', 'paid', { id })
    const rejected = await once('k', 'an earlier request', async ({ id, setOutcome }) => {
      setOutcome('not-executed')
      return { id, receipt: when === 'before' ? await send(id) : undefined }
    })
    expect(rejected.receipt ?? (await send(rejected.id))).toBe(receipt)
    expect(await settled(checkout('k', {}))).toMatchObject({ waiting: true })
    expect([effects, problems()]).toEqual([['reserve', 'charge'], [problem]])
  })

  test('that is never waited for, is overtaken by a cancel, or has no operation after a day is a contradiction', async () => {
    const { checkout, hooks, clock, problems, contradicted, reaches } = shop()
    await checkout.signal('unused', 'result', 'paid')
    await checkout.signal('unused', 'misspelt', 'paid')
    await checkout('unused', {})
    hooks.charge = async () => {
      await checkout.signal('overtaken', 'result', 'paid')
      await checkout.cancel('overtaken', { reason: 'Changed her mind' })
    }
    await settled(checkout('overtaken', {}))
    await reaches('cancelled', 'overtaken')
    await checkout.signal('alone', 'result', 'paid')
    clock.ahead = DAY + 1000
    await until('it is given up', () => problems().length === 3)
    expect(problems()).toEqual(['never-awaited', 'overtaken', 'no-operation'])
    expect((await contradicted()).sort()).toEqual(['alone', 'overtaken', 'unused'])
    expect(await checkout.signal('alone', 'result', 'paid')).toBe('duplicate')
  })

  test('for an earlier run does not reach the request that took the key after it', async () => {
    const { once, info } = shop()
    const ids = []
    const job = once.define('job', async ({ isDeclined }, { step, waitFor, startOver }) => {
      await step('charge', ({ id }) => ids.push(id))
      return isDeclined ? startOver() : waitFor('result', { timeout: '1d' })
    })
    await job('k', { isDeclined: true })
    expect(await job.signal('k', 'result', 'paid')).toBe('late')
    await settled(job('k', { isDeclined: false }))
    expect(await job.signal('k', 'result', 'paid', { id: ids[0] })).toBe('late')
    expect(await job.signal('k', 'result', 'paid', { id: randomUUID() })).toBe('late')
    await expect(job.signal('k', 'result', 'paid', { id: 'evt_1' })).rejects.toThrow(/operation's id or a step's id/)
    expect((await info()).state).toBe('waiting')
    expect(await job.signal('k', 'result', 'paid', { id: ids[1].replaceAll('-', '') })).toBe('delivered')
  })

  test('that lands as its run comes to rest is not lost', async () => {
    const { once, reaches } = shop()
    const [resting, signalled] = [latch(), latch()]
    const job = once.define('job', (_input, { waitFor }) =>
      waitFor('result', { timeout: '1d' }).finally(() => resting.open() ?? signalled),
    )
    await job.start('k', {})
    await resting
    await job.signal('k', 'result', { large: 'x'.repeat(100_000) })
    signalled.open()
    await reaches('completed')
    expect((await job.get('k')).value.large).toHaveLength(100_000)
  })

  test('needs a value, and its own operation', async () => {
    const { checkout, once } = shop()
    await expect(checkout.signal('k', 'result', undefined)).rejects.toThrow(/needs a value/)
    await settled(checkout('k', {}))
    const other = once.define('refund', () => {})
    for (const call of [other.signal('k', 'result', 1), other.get('k'), other.cancel('k', { reason: 'No' })]) {
      expect(await settled(call)).toMatchObject({ code: 'IDEMPOTENCY_KEY_REUSED' })
    }
  })
})
