import { describe, expect, test } from 'vitest'
import { until } from '../../harness/processes.js'
import { idempotent } from '../../src/adapters/fetch.js'
import { createFetch } from '../../src/client/index.js'
import { guarded } from '../support/guarded.js'
import { latch } from '../support/http.js'

const status = (code) => new Response('{}', { status: code })
const inTurn =
  (...statuses) =>
  async (_operation, runs) =>
    status(await statuses[Math.min(runs.length, statuses.length) - 1])

describe('the operation id', () => {
  test('lets a provider deduplicate the retries of a handler that pays and then answers 429', async () => {
    const charges = new Set()
    const { guard } = guarded()
    const handle = idempotent(guard, { tenant: 'shop' }, (request) => {
      charges.add(guard.operationOf(request).id)
      return status(429)
    })
    let attempts = 0
    const pay = createFetch({ backoffMs: 0, fetch: (url, init) => ++attempts && handle(new Request(url, init)) })
    await pay('http://api.test/pay', { method: 'POST', body: '{}' })
    expect({ attempts, charges: charges.size }).toEqual({ attempts: 10, charges: 1 })
  })

  test('comes back to its request after other requests were released from the key', async () => {
    const { send, runs } = guarded({}, inTurn(429))
    for (const amount of [1, 2, 3, 1, 2]) await send('k', `{"amount":${amount}}`)
    expect({ distinct: new Set(runs).size, again: runs.slice(3) }).toEqual({ distinct: 3, again: runs.slice(0, 2) })
  })

  test('is never forgotten to make room: past 16 released requests, a new one is refused', async () => {
    const { send, runs } = guarded({}, inTurn(429))
    for (let amount = 0; amount <= 16; amount++) await send('k', `{"amount":${amount}}`)
    expect((await send('k', '{"amount":17}')).code).toBe('IDEMPOTENCY_KEY_REUSED')
    await send('k', '{"amount":0}')
    expect(runs.at(-1)).toBe(runs[0])
  })

  test("is new only after colombia's clear rejection", async () => {
    const { send, runs } = guarded({ profile: 'colombia' }, inTurn(429, 422, 201))
    for (let tries = 0; tries < 3; tries++) await send('k')
    expect({ after429: runs[1] === runs[0], after422: runs[2] === runs[1] }).toEqual({
      after429: true,
      after422: false,
    })
  })
})

test('a late success after a verdict completes the key, however many retries came between', async () => {
  const late = latch()
  const { send, runs, keys, clock, events } = guarded({}, inTurn(late, 429))
  const first = send('k')
  await until('it runs', () => runs.length === 1)
  clock.ahead = 8 * 60_000
  await keys.resolve({ tenant: 'shop', key: 'k' }, { outcome: 'not-executed' }, { by: 'ana', reason: 'not found' })
  for (let retries = 0; retries < 250; retries++) await send('k')
  late.open(201)
  await first
  const { history } = await keys.get({ tenant: 'shop', key: 'k' })
  expect({
    retry: await send('k'),
    contradictions: events.filter(({ type }) => type === 'contradiction').length,
    showsVerdict: history.some(({ type }) => type === 'verdict'),
  }).toMatchObject({ retry: { status: 201, replayed: true }, contradictions: 1, showsVerdict: true })
})

describe('a repeatable route', () => {
  test('runs again at once with the same id, until its time from the first claim is up', async () => {
    const { send, runs, clock } = guarded({}, inTurn(502), { repeatable: '1h' })
    const answers = []
    for (const minutes of [0, 0, 59, 61]) {
      clock.ahead = minutes * 60_000
      answers.push((await send('k')).status)
    }
    expect({ answers, ids: new Set(runs).size }).toEqual({ answers: [502, 502, 502, 409], ids: 1 })
  })

  test.each([429, 404, 409, 422])(
    'is not settled by a repeat that gets %i, since the first is in doubt',
    async (code) => {
      const { send, info } = guarded({ repeatable: '1h' }, inTurn(502, code, 201))
      await send('k')
      const repeat = await send('k')
      expect({
        marked: repeat.headers.get('idempotency-status'),
        state: (await info('k')).state,
        other: (await send('k', '{}')).status,
        last: (await send('k')).status,
      }).toEqual({ marked: 'unknown', state: 'unknown', other: 422, last: 201 })
    },
  )

  test("is completed by a repeat's rejection that is said to be the provider's last word", async () => {
    const classify = (response) => (response.status === 402 ? 'executed' : undefined)
    const { send } = guarded({ repeatable: '1h', classify }, inTurn(502, 402, 201))
    await send('k')
    await send('k')
    expect(await send('k')).toMatchObject({ status: 402, replayed: true })
  })

  test('does not repeat an attempt that was not repeatable', async () => {
    const before = guarded({}, inTurn(502))
    await before.send('k')
    const after = guarded({ store: before.store, repeatable: '1h' })
    expect({ status: (await after.send('k')).status, runs: after.runs }).toEqual({ status: 409, runs: [] })
  })
})

test("classifyError frees a key, and any other throw holds it with the error's class and code", async () => {
  const classifyError = (error) => (error.cause.code === 'ECONNREFUSED' ? 'not-executed' : undefined)
  const fail = ({ key }) => Promise.reject(new TypeError('fetch of card 4242 failed', { cause: { code: key } }))
  const { send, info } = guarded({}, fail, { classifyError })
  for (const key of ['ECONNREFUSED', 'ECONNRESET']) await send(key).catch(() => {})
  expect((await info('ECONNREFUSED')).state).toBe('released')
  const held = await info('ECONNRESET')
  expect(held).toMatchObject({ state: 'unknown', error: { name: 'TypeError', code: 'ECONNRESET' } })
  expect(JSON.stringify(held)).not.toContain('4242')
})

test('a route has its own timeout and grace period', async () => {
  const finish = latch()
  const { send, info } = guarded({}, () => finish, { timeout: 20, grace: '1h' })
  const first = send('k')
  const { attempt, claimedAt } = await until(
    'it is held',
    async () => (await info('k')).cause === 'timeout' && info('k'),
  )
  finish.open(status(201))
  await first
  expect(attempt.graceEndsAt - claimedAt).toBe(3_600_020)
})
