import { gzipSync } from 'node:zlib'
import { describe, expect, test } from 'vitest'
import { until } from '../../harness/processes.js'
import { idempotent } from '../../src/adapters/fetch.js'
import { createGuard, openMemory, profiles } from '../../src/index.js'
import { guarded, intercepted } from '../support/guarded.js'
import { latch } from '../support/http.js'

const DAY = 86_400_000
const created = () => Response.json({ id: 1 }, { status: 201 })
const answering =
  (status, init = {}) =>
  () =>
    new Response('{"n":1}', { status, ...init })

/** A handler that stays running until the test lets it end. */
function slow(then = created) {
  const [started, finish] = [latch(), latch()]
  const handler = async (...args) => {
    started.open()
    await finish
    return then(...args)
  }
  return { started, finish, handler }
}

describe.each([
  ['ietf', 'application/problem+json', 201, 422],
  ['colombia', 'application/json; charset=utf-8', 200, 422],
  ['cord', 'application/problem+json', 201, 422],
  ['stripe', 'application/json; charset=utf-8', 201, 400],
])('the %s profile', (profile, errorType, replayStatus, reuseStatus) => {
  const code = (name) => (profile === 'stripe' ? name.toLowerCase() : name)

  test('refuses a missing, empty, malformed, long or repeated key', async () => {
    const { send, runs } = guarded({ profile })
    const missing = await send(undefined)
    expect(missing).toMatchObject({ status: 400, code: code('IDEMPOTENCY_KEY_REQUIRED') })
    expect(missing.headers.get('content-type')).toBe(errorType)
    for (const key of [
      '',
      profile === 'colombia' ? 'a b' : '" "',
      'ñ',
      '""',
      '"open',
      'a, a',
      '"a", "a"',
      'k'.repeat(profile === 'colombia' ? 129 : 256),
    ]) {
      expect(await send(key), key).toMatchObject({ status: 400, code: code('IDEMPOTENCY_KEY_INVALID') })
    }
    expect(runs).toEqual([])
    expect((await send('aZ9_-:.'.padEnd(profile === 'colombia' ? 128 : 255, 'k'))).status).toBe(201)
  })

  test('replays the same request, and refuses another', async () => {
    const { send, runs } = guarded({ profile })
    expect(await send('k')).toMatchObject({ status: 201, replayed: false })
    expect(await send('k', '{ "amount": 1e2 }')).toMatchObject({
      status: replayStatus,
      replayed: true,
      json: { id: 1 },
    })
    expect(await send('k', '{"amount":101}')).toMatchObject({
      status: reuseStatus,
      code: code('IDEMPOTENCY_KEY_REUSED'),
    })
    expect((await send('k', undefined, {}, '/refund')).status).toBe(reuseStatus)
    expect(runs).toHaveLength(1)
    expect((await send('other')).json).toEqual({ id: 2 })
  })

  test('gives each tenant its own run and response', async () => {
    const { send } = guarded({ profile })
    const ids = []
    for (const tenant of ['a', 'b', 'a', 'b']) ids.push((await send('k', undefined, { tenant })).json.id)
    expect(ids).toEqual([1, 2, 1, 2])
  })

  test.each([
    ...[200, 302].map((status) => [status, 'completed', 'completed']),
    ...[401, 403, 405, 413, 415, 425, 429].map((status) => [status, 'released', 'released']),
    [409, 'unknown', 'completed'],
    ...[408, 499, 500, 503].map((status) => [status, 'unknown', 'unknown']),
    ...[400, 402, 404, 422].map((status) => [status, 'released', 'completed']),
  ])('after %i', async (status, inColombia, elsewhere) => {
    const state = profile === 'colombia' ? inColombia : elsewhere
    const { send, info, runs } = guarded({ profile }, answering(status))
    expect((await send('k')).status).toBe(status)
    expect((await info('k')).state).toBe(state)
    const retry = await send('k')
    const isClearRejection = profile === 'colombia' && [400, 402, 404, 422].includes(status)
    expect({ runs: runs.length, operationIds: new Set(runs).size }).toEqual({
      runs: state === 'released' ? 2 : 1,
      operationIds: isClearRejection ? 2 : 1,
    })
    const held = state === 'unknown' && ['ietf', 'colombia'].includes(profile)
    expect(retry).toMatchObject(
      held ? { status: 409, code: 'IDEMPOTENCY_CONFLICT' } : { status, replayed: state !== 'released' },
    )
    expect(retry.headers.get('idempotency-status')).toBe(state === 'unknown' ? 'unknown' : null)
  })
})

test('a quoted key and a bare one are the same key', async () => {
  const { send } = guarded()
  await send('"a\\"b"')
  expect((await send('a"b')).replayed).toBe(true)
})

test('checks come in order: tenant, key, size, different request, state', async () => {
  const { started, finish, handler } = slow()
  const { send } = guarded({ limits: { requestBytes: 20, jsonDepth: 2 } }, handler)
  const first = send('k')
  await started
  const large = 'x'.repeat(21)
  const answers = [
    await send('a, b', large, { tenant: '' }),
    await send('a, b', large),
    await send('k', large),
    await send('k', '[[[]]]'),
    await send('k', '{}'),
    await send('k'),
  ]
  expect(answers.map(({ status }) => status)).toEqual([401, 400, 413, 400, 422, 409])
  finish.open()
  await first
})

test('a refusal never touches the record', async () => {
  const { started, finish, handler } = slow()
  const { send, runs } = guarded({}, handler)
  const first = send('k')
  await started
  const [one, two, other] = [await send('k'), await send('k'), await send('k', '{}')]
  expect([one.code, two.code, other.code]).toEqual([
    'IDEMPOTENCY_IN_FLIGHT',
    'IDEMPOTENCY_IN_FLIGHT',
    'IDEMPOTENCY_KEY_REUSED',
  ])
  expect(one.headers.get('retry-after')).toBe('1')
  finish.open()
  expect(await send('k', undefined, await first.then(() => ({})))).toMatchObject({
    replayed: true,
    text: (await first).text,
  })
  expect(runs).toHaveLength(1)
})

describe('tenants', () => {
  test('there is no default', () => {
    expect(() => idempotent(createGuard({ store: openMemory() }), {}, created)).toThrow(/tenant is required/)
  })

  test.each([undefined, null, '', 'undefined', '[object Object]', 'a\0b', '\ud800'])(
    '%j runs nothing',
    async (tenant) => {
      const { send, runs } = guarded({}, undefined, { tenant: () => tenant })
      expect([(await send('k')).status, runs]).toEqual([401, []])
    },
  )

  test("Stripe's account header is part of the tenant, and cannot spell another's", async () => {
    const { send, runs } = guarded({ profile: 'stripe' })
    for (const headers of [
      {},
      { 'stripe-account': 'a' },
      { 'stripe-account': 'b' },
      { tenant: 'shop|stripe-account=a' },
    ])
      await send('k', undefined, headers)
    expect(runs).toHaveLength(4)
  })
})

describe('a colombia replay', () => {
  const body = '{"message":"Created","data":{"account":9007199254740993,"note":"a,b}"}}'
  const replayed =
    '{"message":"Transaction already exists (idempotent)","data":{"account":9007199254740993,"note":"a,b}"}}'

  test.each([
    ['rounds no number', body, {}, replayed],
    ['reads a compressed body', gzipSync(body), { 'content-encoding': 'gzip', etag: '"1"' }, replayed],
    ['leaves other bodies alone', '[1]', {}, '[1]'],
  ])('%s', async (_name, sent, headers, expected) => {
    const { send } = guarded({ profile: 'colombia' }, () => new Response(sent, { status: 201, headers }))
    await send('k')
    const retry = await send('k')
    expect([retry.status, retry.text, retry.headers.get('content-encoding'), retry.headers.get('etag')]).toEqual([
      200,
      expected,
      null,
      null,
    ])
  })
})

describe('overruling the status', () => {
  const stateAfter = async (options, handler) => {
    const { send, info } = guarded(options, handler)
    await send('k').catch(() => {})
    return (await info('k')).state
  }
  const saying = (outcome, then) => (operation) => operation.setOutcome(outcome) ?? then()
  const failing = () => {
    throw new Error('no')
  }

  test.each([
    ['the handler says that nothing was sent', {}, saying('not-executed', answering(500)), 'released'],
    ['it says so and throws', {}, saying('not-executed', failing), 'released'],
    ['it doubts a 200', {}, saying('unknown', created), 'unknown'],
    ['a header says executed', {}, answering(500, { headers: { 'Idempotency-Outcome': 'executed' } }), 'completed'],
    ['the header is misspelt', {}, answering(429, { headers: { 'Idempotency-Outcome': 'exectued' } }), 'unknown'],
    [
      'classify meets a status that nobody knows',
      { classify: ({ body }) => (JSON.parse(body).n === 1 ? 'unknown' : undefined) },
      answering(200),
      'unknown',
    ],
    ['classify has no opinion', { classify: () => undefined }, answering(429), 'released'],
    ['classify throws', { classify: failing }, answering(429), 'unknown'],
    ['classify returns nonsense', { classify: () => true }, answering(429), 'unknown'],
    [
      "a user's profile",
      { profile: { ...profiles.ietf, outcomes: { '5xx': 'not-executed' } } },
      answering(503),
      'released',
    ],
  ])('%s', async (_name, options, handler, state) => expect(await stateAfter(options, handler)).toBe(state))
})

describe('waiting', () => {
  test('duplicates get the response of the one run, up to the limit', async () => {
    const { started, finish, handler } = slow()
    const { send, runs, guard } = guarded({ profile: 'cord', limits: { waiters: 6 } }, handler)
    const all = Array.from({ length: 6 }, () => send('k'))
    await started
    await until('five wait', () => guard.engine.load.waiters === 5)
    expect((await send('k')).code).toBe('IDEMPOTENCY_IN_FLIGHT')
    finish.open()
    expect((await Promise.all(all)).map(({ status }) => status)).toEqual(Array(6).fill(201))
    expect(runs).toHaveLength(1)
  })

  test('after a release one waiter runs, and the rest get its response', async () => {
    const { finish, handler } = slow((_operation, runs) =>
      runs.length === 1 ? new Response(null, { status: 429 }) : created(),
    )
    const { send, runs, guard } = guarded({ profile: 'cord' }, handler)
    const all = Array.from({ length: 20 }, () => send('k'))
    await until('all wait', () => guard.engine.load.waiters === 19)
    finish.open()
    expect((await Promise.all(all)).map(({ status }) => status).sort()).toEqual([...Array(19).fill(201), 429])
    expect(runs).toHaveLength(2)
  })

  test('it ends with 409 at the timeout', async () => {
    const { started, finish, handler } = slow()
    const owner = guarded({ profile: 'cord' }, handler)
    const first = owner.send('k')
    await started
    const calls = []
    const store = intercepted(owner.store, (call, perform) => calls.push(call) && perform())
    const { code } = await guarded({ profile: 'cord', store, timeout: 500 }).send('k')
    // A duplicate that is refused at once only tries its claim, and never reads the key.
    expect({ code, hasWaited: calls.includes('get') }).toEqual({ code: 'IDEMPOTENCY_IN_FLIGHT', hasWaited: true })
    finish.open()
    await first
  })
})

describe('time', () => {
  test('past its timeout a key is held and the signal aborts; the late result still completes it', async () => {
    const finish = latch()
    let signal
    const { send, info } = guarded({ timeout: 30 }, (operation) => {
      signal = operation.signal
      return finish.then(created)
    })
    const first = send('k')
    await until('the key is held', async () => (await info('k')).cause === 'timeout')
    expect([signal.aborted, (await send('k')).code]).toEqual([true, 'IDEMPOTENCY_CONFLICT'])
    finish.open()
    expect([(await first).status, (await send('k')).replayed]).toEqual([201, true])
  })

  test('an expired key is new, though it was not purged', async () => {
    const { send, clock } = guarded()
    await send('k')
    clock.ahead = 90 * DAY - 60_000
    expect((await send('k')).replayed).toBe(true)
    clock.ahead = 90 * DAY
    expect(await send('k', '{}')).toMatchObject({ status: 201, json: { id: 2 } })
  })

  test('an unknown key outlasts a short retention, which settling starts afresh', async () => {
    const { send, clock, keys, info } = guarded({ retention: '1h' }, answering(500))
    await send('k')
    clock.ahead = 89 * DAY
    expect((await send('k')).code).toBe('IDEMPOTENCY_CONFLICT')
    await keys.resolve(
      { tenant: 'shop', key: 'k' },
      { outcome: 'executed', response: { status: 201 } },
      { by: 'ana', reason: 'paid' },
    )
    clock.ahead += 3_500_000
    expect((await send('k')).status).toBe(201)
    clock.ahead += 200_000
    expect(await info('k')).toBeUndefined()
  })

  test('a running key outlasts its retention', async () => {
    const { started, finish, handler } = slow()
    const { send, clock } = guarded({ retention: '5s' }, handler)
    const first = send('k')
    await started
    clock.ahead = 10_000
    expect((await send('k')).code).toBe('IDEMPOTENCY_IN_FLIGHT')
    finish.open()
    await first
  })
})

test('a response over the limit reaches its first caller whole, and completes the key with nothing to return', async () => {
  const { send, info } = guarded({ limits: { responseBytes: 10 } }, () => new Response('x'.repeat(1e5)))
  expect((await send('k')).text).toHaveLength(1e5)
  expect([(await info('k')).state, (await send('k')).code]).toEqual(['completed', 'IDEMPOTENCY_CONFLICT'])
})

test.each([
  ['state', (body) => body.writeUInt8(3, 5)],
  ['response', (body) => body.write('!', body.length - 1)],
])('a record with a damaged %s is an error, never an absent key', async (_name, damage) => {
  const { send, store, runs, keys } = guarded()
  await send('k')
  const { row } = await store.get({ tenant: 'shop', key: 'k' })
  damage(row.body)
  expect(await send('k')).toMatchObject({ status: 500, code: 'IDEMPOTENCY_RECORD_UNREADABLE' })
  expect([runs.length, (await keys.list()).unreadable]).toEqual([1, [{ tenant: 'shop', key: 'k' }]])
})

test('a new key costs two store calls, and a replay one', async () => {
  const calls = []
  const { send } = guarded({ store: intercepted(openMemory(), (name, perform) => calls.push(name) && perform()) })
  await send('k')
  await send('k')
  expect(calls).toEqual(['insert', 'swap', 'insert'])
})

test('closing waits for running work, and refuses new work', async () => {
  const { started, finish, handler } = slow()
  const { send, guard, info } = guarded({}, handler)
  const first = send('k')
  await started
  const stateAtClose = guard.close().then(async () => (await info('k')).state)
  expect((await send('new')).status).toBe(503)
  finish.open()
  expect([(await first).status, await stateAtClose]).toEqual([201, 'completed'])
})

test('a store that is given as a function opens at the first request, again after a failure, and closes with the guard', async () => {
  const calls = []
  let broken = true
  const store = async () =>
    broken
      ? Promise.reject(new Error('down'))
      : calls.push('open') && { ...openMemory(), close: async () => void calls.push('close') }
  const { send, guard } = guarded({ store })
  expect((await send('a')).status).toBe(503)
  broken = false
  expect([(await send('k')).status, (await send('k')).replayed]).toEqual([201, true])
  await guard.close()
  expect(calls).toEqual(['open', 'close'])
})

test('a listener that throws changes nothing', async () => {
  const { send, guard } = guarded()
  guard.subscribe(() => JSON.parse('{'))
  guard.subscribe(async () => JSON.parse('{'))
  expect([(await send('k')).status, (await send('k')).replayed]).toEqual([201, true])
})

test.each([
  [{ lease: '30' }, /lease is "30": write a duration/],
  [{ profile: 'paypal' }, /write one of ietf, colombia, cord, stripe/],
  [{ limits: { waiters: -1 } }, /limits.waiters/],
  [{ secrets: ['short'] }, /secrets\[0\] is not 32 bytes/],
  [{ store: Promise.resolve() }, /mind the await/],
])('the wrong option %j is named', (options, message) => {
  expect(() => createGuard({ store: openMemory(), ...options })).toThrow(message)
})
