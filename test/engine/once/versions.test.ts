/** What outlasts one run of a defined operation: a deploy, a new version, a new id, and many steps. */
import { expect, test } from 'vitest'
import { until } from '../../../harness/processes.js'
import { createOnce } from '../../../src/index.js'
import { openMemory } from '../../../src/stores/memory/index.js'
import { TestClock } from '../../../src/testing/clock.js'
import { latch, silent } from '../../support/http.js'
import { failing, settled } from '../../support/once.js'
import { DAY, shop } from '../../support/shop-orders.js'

const waitThen =
  (value) =>
  (_input, { waitFor }) =>
    waitFor('go', { timeout: '1d' }).then(() => value)

test('a new key runs the highest version, an open one its own, and a finished one replays under any', async () => {
  const old = shop()
  await settled(old.once.define('job', waitThen('one'))('k', {}))
  await old.once.close()

  const onlyNew = shop({ once: { store: old.store } })
  const second = onlyNew.once.define('job', waitThen('two'), { version: 2 })
  await second.signal('k', 'go', true)
  expect(await settled(second('k', {}))).toMatchObject({
    retryable: true,
    message: expect.stringContaining('version 1'),
  })
  expect(onlyNew.faults('steps')).toHaveLength(1)

  const both = shop({ once: { store: old.store, sweepInterval: '1h' } })
  both.once.define('job', waitThen('two'), { version: 2 })
  const first = both.once.define('job', waitThen('one'))
  expect(await first('k', {})).toBe('one')
  await first.signal('new', 'go', true)
  expect([await first('new', {}), await second('k', {})]).toEqual(['two', 'one'])
  expect(() => both.once.define('job', waitThen(), { version: 2 })).toThrow(/defined already/)
})

test('each step has the whole timeout, and its grace period counts from that', async () => {
  const clock = new TestClock(Date.now())
  const store = openMemory({ now: () => clock.now })
  const once = createOnce({ store, runtime: clock.startProcess(), tenant: 'shop', logger: silent })
  const { info } = shop({ once: { store } })
  const job = once.define('job', async ({ hangs }, { step }) => {
    for (let at = 0; at < 4; at++) await step(`step ${at}`, () => clock.advance(100_000))
    await step('step 4', () => (hangs ? clock.advance(121_000).then(failing()) : clock.advance(100_000)))
    return 'done'
  })
  expect(await job('other', { hangs: false })).toBe('done')

  const lastStart = clock.now + 400_000
  await settled(job('k', { hangs: true }))
  const { history, steps } = await info()
  expect(history[0]).toMatchObject({ type: 'unknown', cause: 'timeout', step: 'step 4', at: lastStart + 120_000 })
  expect([steps[4].startedAt, (await info()).attempt.graceEndsAt]).toEqual([lastStart, lastStart + 420_000])
})

test('after close, an operation pauses at its next step, and another process goes on at once', async () => {
  const [started, slow] = [latch(), latch()]
  const effects = []
  const define = ({ once }, name) =>
    once.define(
      'job',
      async (_input, { step }) => {
        await step('hold', () => started.open() ?? slow.then(() => effects.push(`hold by ${name}`)))
        await step('send', () => effects.push(`send by ${name}`))
      },
      { backoff: '1h', maxAttempts: 1 },
    )
  const old = shop()
  await define(old, 'old').start('k', {})
  await started
  const closed = old.once.close()
  slow.open()
  await closed
  const next = shop({ once: { store: old.store } })
  define(next, 'new')
  await next.reaches('completed')
  expect(effects).toEqual(['hold by old', 'send by new'])
})

test("a reconciler's new id is refused until the grace period ends, and then both ids stay in the trail", async () => {
  const { once, clock, reaches, info } = shop()
  const [ids, asked] = [[], []]
  const job = once.define(
    'job',
    (_input, { step }) =>
      step('charge', ({ id }) => (ids.push(id) === 1 ? failing()() : 'paid'), {
        reconcile: ({ id }) => asked.push(id) && { outcome: 'not-executed', newId: true },
      }),
    { backoff: 1, maxBackoff: 1 },
  )
  await job.start('k', {})
  await until('it has been asked twice', () => asked.length > 1)
  expect(ids).toHaveLength(1)
  clock.ahead = DAY
  await reaches('completed')
  expect([new Set(ids).size, new Set(asked)]).toEqual([2, new Set([ids[0]])])
  expect((await info()).steps).toMatchObject([{ id: ids[1], formerIds: [ids[0]] }])
})

test('a step whose id the provider has voided is settled with no grace period, but gets no new id so soon', async () => {
  const { once, info } = shop()
  const job = once.define(
    'job',
    async (newId, { step, cancel }) => {
      let isVoided = false
      await step('charge', ({ setOutcome }) => (isVoided ? setOutcome('not-executed') : failing()()), {
        reconcile: () => {
          isVoided = true
          return { outcome: 'not-executed', voided: true, newId }
        },
      })
      return cancel('Not paid')
    },
    { backoff: '1h' },
  )
  for (const newId of [false, false, true, true]) await job(`${newId}`, newId).catch(() => {})
  expect([await info('false'), await info('true')]).toMatchObject([
    { state: 'cancelled', steps: [{ state: 'no-effect' }] },
    { state: 'unknown' },
  ])
})
