import { randomBytes } from 'node:crypto'
import { expect, test } from 'vitest'
import { until } from '../../../harness/processes.js'
import { intercepted } from '../../support/guarded.js'
import { latch } from '../../support/http.js'
import { failing, onceWith, settled } from '../../support/once.js'

const id = { tenant: 'shop', key: 'k' }
const quick = { sweepInterval: 5 }
const isCompleted = (info) => until('it is completed', async () => (await info()).state === 'completed')

test('another process finishes what stopped short, from the stored input, with no retry', async () => {
  const secrets = [randomBytes(32).toString('hex')]
  const effects = []
  const payOut =
    (between) =>
    async (input, { step }) => {
      await step('hold', () => effects.push('hold'))
      await between()
      return step('send', () => effects.push(input) && 'sent')
    }
  const first = onceWith({ secrets })
  await settled(first.once.define('pay-out', payOut(failing()), { backoff: 1 })('k', { to: 'MARKER', amount: 5n }))
  await first.once.close()
  expect((await first.store.get(id)).row.body.includes('MARKER')).toBe(false)

  const second = onceWith({ ...quick, secrets, store: first.store })
  const again = second.once.define(
    'pay-out',
    payOut(() => {}),
  )
  await isCompleted(second.info)
  expect({ effects, value: await again('k', { to: 'MARKER', amount: 5n }) }).toEqual({
    effects: ['hold', { to: 'MARKER', amount: 5n }],
    value: 'sent',
  })
})

test('a run whose process is gone is resumed once its lease lapses', async () => {
  const frozen = latch()
  const first = onceWith()
  await first.once.define('pay-out', (_input, { step }) => step('hold', () => 'held').then(() => frozen)).start('k', {})
  await until('its step is done', async () => (await first.info()).steps[0].state === 'done')
  const second = onceWith({ ...quick, store: first.store })
  const resumed = second.once.define('pay-out', (_input, { step }) => step('hold', () => 'again'))
  first.clock.ahead = 30_000
  await isCompleted(second.info)
  frozen.open()
  expect(await resumed('k', {})).toBe('held')
})

test('the pauses between runs double, and one that keeps failing is put before a person, who can send it on', async () => {
  const { once, info, clock, keys } = onceWith(quick)
  let work = failing()
  let runs = 0
  const job = once.define('job', () => ++runs && work(), { maxAttempts: 4, backoff: '1m', maxBackoff: '3m' })
  await settled(job('k', {}))
  const pauses = []
  for (const run of [1, 2, 3]) {
    const { resumesAt } = await until(
      'it pauses',
      async () => runs === run && (await info()).state === 'paused' && info(),
    )
    pauses.push(Math.round((resumesAt - Date.now() - clock.ahead) / 60_000))
    clock.ahead = resumesAt - Date.now()
  }
  await until('it is held', async () => (await info()).state === 'unknown')
  expect({ pauses, runs, ...(await info()) }).toMatchObject({
    pauses: [1, 2, 3],
    runs: 4,
    cause: 'keeps-failing',
    error: { code: 'ECONNRESET' },
    resumesAt: undefined,
  })
  work = () => 'done'
  expect((await keys.resolve(id, { outcome: 'not-executed' }, { by: 'ana', reason: 'mended' })).key.state).toBe(
    'paused',
  )
  await isCompleted(info)
})

test('a step in doubt is put to its reconciler in the background, and without one waits for a person', async () => {
  const { once, info } = onceWith(quick)
  let runs = 0
  const reconcile = () => ({ outcome: 'executed', value: 'found' })
  const job = once.define(
    'job',
    (asks, { step }) => step('send', () => ++runs && failing()(), asks ? { reconcile } : {}),
    { backoff: 1 },
  )
  await settled(job('alone', false))
  await settled(job('k', true))
  await isCompleted(info)
  expect({ runs, value: await job('k', true), alone: await info('alone') }).toMatchObject({
    runs: 2,
    value: 'found',
    alone: { state: 'unknown', resumesAt: undefined },
  })
})

test('start resolves before the work ends, and leaves a key that is taken as it is', async () => {
  const { once, info } = onceWith()
  const finish = latch()
  let runs = 0
  const job = once.define('job', () => ++runs && finish.then(failing()), { backoff: '1h' })
  await job.start('k', {})
  await job.start('k', {})
  finish.open()
  await until('it pauses', async () => (await info()).state === 'paused')
  await job.start('k', {})
  expect(runs).toBe(1)
  await expect(job.start('k', { other: 1 })).rejects.toMatchObject({ code: 'IDEMPOTENCY_KEY_REUSED' })
})

test("a slow tenant's backlog delays no other tenant", async () => {
  const first = onceWith()
  const stopping = first.once.define('job', failing(), { backoff: 1 })
  for (let number = 0; number < 300; number++) await settled(stopping(`${number}`, {}, { tenant: 'slow' }))
  await settled(stopping('k', {}))
  await first.once.close()

  const { once, info } = onceWith({ ...quick, store: first.store })
  const slow = latch()
  let slowRuns = 0
  once.define('job', (_input, { tenant }) => tenant === 'slow' && ++slowRuns && slow, { concurrency: 3 })
  await isCompleted(info)
  expect(slowRuns).toBe(3)
  slow.open()
  await until('the backlog is cleared', () => slowRuns === 300)
})

test("start keeps to a tenant's share, and what waits for room counts as no failure", async () => {
  const { once, info } = onceWith(quick)
  const finish = latch()
  let runs = 0
  const job = once.define('job', () => ++runs && finish, { concurrency: 2, maxAttempts: 1 })
  for (const key of ['a', 'b', 'c', 'k']) await job.start(key, {})
  expect({ runs, last: await info() }).toMatchObject({ runs: 2, last: { state: 'paused', cause: 'queued' } })
  finish.open()
  await isCompleted(info)
})

test('a process that has not defined an operation, and a poll with nothing due, read none of its keys', async () => {
  const first = onceWith()
  const job = first.once.define('job', failing(), { backoff: '1h' })
  for (const key of ['a', 'b', 'c']) await settled(job(key, {}))
  const pages = []
  const list = (query) => first.store.list(query).then((page) => pages.push({ ...page, query }) && page)
  const watched = { ...first.store, list }
  const second = onceWith({ ...quick, store: watched })
  second.once.define('job', () => 'done')
  second.once.define('other', () => 'done')
  await until('it has polled', () => pages.length > 6)
  expect(pages.flatMap(({ rows }) => rows)).toEqual([])
})

test('what is wrong with a definition or its input is said before any work', async () => {
  const { once, info } = onceWith()
  const job = once.define('job', () => 1)
  expect(() => once.define('job', () => 1)).toThrow(/defined already/)
  expect(() => once.define('other', () => 1, { retries: 3 })).toThrow(/retries is not an option/)
  const refund = once.define('refund', () => 1)
  await expect(refund.cancel('k', 'Out of stock')).rejects.toThrow(
    /options of cancel are text: write them as an object/,
  )
  await expect(refund.get('k', { tenant: undefined })).rejects.toThrow('refund needs a tenant: pass { tenant }')
  expect(() => once.define('other', () => 1, { maxAttempts: 0 })).toThrow(/from 1/)
  await expect(job('k', 'x'.repeat(1024 * 1024))).rejects.toThrow(/pass an id/)
  expect(await info()).toBeUndefined()
})

test('a start that found the input stored holds, though the claim that stored it is taken back', async () => {
  const { once, store, info } = onceWith(quick)
  const [stored, found] = [latch(), latch()]
  const unacknowledged = intercepted(store, async (call, perform) => {
    const result = await perform()
    if (call !== 'insert') return result
    stored.open()
    return found.then(failing())
  })
  const define = (where) => where.define('job', () => 'done', { backoff: 1 })
  const first = settled(define(onceWith({ store: unacknowledged }).once).start('k', {}))
  await stored
  await define(once).start('k', {})
  found.open()
  expect((await first).code).toBe('IDEMPOTENCY_STORE_UNAVAILABLE')
  await until('it is closed', async () => ['completed', 'released'].includes((await info()).state))
  expect((await info()).state).toBe('completed')
})
