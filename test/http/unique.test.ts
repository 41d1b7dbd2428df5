import { randomBytes } from 'node:crypto'
import { gzipSync } from 'node:zlib'
import { describe, expect, test } from 'vitest'
import { until } from '../../harness/processes.js'
import { has } from '../../harness/programs.js'
import { startStore } from '../../harness/stores.js'
import { idempotent } from '../../src/adapters/fetch.js'
import { renewOpenKeys } from '../../src/engine/background/open-keys.js'
import { createGuard, openMemory } from '../../src/index.js'
import { keyText } from '../../src/ops/commands/keys-show.js'
import { keyDetail } from '../../src/ops/console/present.js'
import { guarded, intercepted } from '../support/guarded.js'
import { latch, post } from '../support/http.js'
import { routers } from '../support/routers.js'
import { checkoutOn } from '../support/shop-orders.js'
import { opened } from '../support/stores.js'

const DAY = 86_400_000
const DUPLICATE = 'IDEMPOTENCY_DUPLICATE'
const SIGNED = { by: 'Ana', reason: 'asked the bank', force: true }
const tenant = 'shop'
const unique = (_request, json) => json.orderId
const seen = ({ replayed, code, json, status }) => code ?? `${replayed ? 'replay' : 'run'} ${json?.id ?? status}`
const answer = (status, headers?) => () => new Response(null, { status, headers })

/** The first runs end as `script` says, and the rest pay. */
function shop(script = [], options = {}, route = {}) {
  const handler = async (operation, runs) => {
    const id = runs.length
    return (await script[id - 1]?.(operation)) ?? Response.json({ id }, { status: 201 })
  }
  const api = guarded(options, handler, { unique, ...route })
  const pay = (key, card = 'visa', orderId: unknown = 7, headers?) =>
    api.send(key, JSON.stringify({ orderId, card }), headers).then(seen)
  return { ...api, pay, settle: (key, verdict) => api.keys.resolve({ tenant, key }, verdict, SIGNED) }
}

/** A run that has begun once `begun` opens, and ends with what `ends` is opened with. */
function slowRun() {
  const [begun, ends] = [latch(), latch()]
  return Object.assign(() => begun.open() ?? ends, { begun, ends })
}

async function rowsIn(store) {
  return (await store.list({ limit: 500 })).rows
}

test('one order is paid once, whatever key it comes with', async () => {
  const { pay, guard, runs } = shop()
  expect({
    first: await pay('a'),
    secondClick: await pay('b'),
    itsRetry: await pay('b'),
    itsState: await guard.stateOf({ tenant, key: 'b' }),
    otherCard: await pay('c', 'amex'),
    asText: await pay('d', 'visa', '7'),
    otherOrder: await pay('c', 'visa', 8),
    otherTenant: await pay('a', 'visa', 7, { tenant: 'other' }),
  }).toEqual({
    first: 'run 1',
    secondClick: 'replay 1',
    itsRetry: 'replay 1',
    itsState: 'completed',
    otherCard: DUPLICATE,
    asText: DUPLICATE,
    otherOrder: 'run 2',
    otherTenant: 'run 3',
  })
  expect(runs).toHaveLength(3)
})

test.each(Object.keys(routers))('on %s, a value holds within one route, whatever its parameters', async (name) => {
  const { guard } = guarded()
  let payments = 0
  const url = await routers[name](guard, { tenant, unique }, () => ({ id: ++payments }))
  const put = (path, key) => post(url + path, key, '{"orderId":7}', {}, { method: 'PUT' }).then(seen)
  expect([
    await put('/pix/E1/devolucao/d1', 'a'),
    await put('/pix/E1/devolucao/d1', 'b'),
    await put('/pix/E2/devolucao/d2', 'c'),
    await put('/ted/E1/devolucao/d1', 'd'),
  ]).toEqual(['run 1', 'replay 1', DUPLICATE, 'run 2'])
})

test('two routes that have no pattern must be given names', async () => {
  const { pay, guard } = shop()
  await pay('a')
  const request = () =>
    new Request('http://api.test/refund', {
      method: 'POST',
      headers: { 'idempotency-key': 'r' },
      body: '{"orderId":7}',
    })
  const refund = (route) => idempotent(guard, { tenant, unique, route }, answer(201))(request())
  await expect(refund(undefined)).rejects.toThrow("route: 'POST /refunds'")
  expect((await refund('POST /refund')).status).toBe(201)
})

describe('while the first key is open', () => {
  test('and running, the same request is in flight', async () => {
    const run = slowRun()
    const { pay } = shop([run])
    const first = pay('a')
    await run.begun
    expect([await pay('b'), await pay('c', 'amex')]).toEqual(['IDEMPOTENCY_IN_FLIGHT', DUPLICATE])
    run.ends.open()
    expect([await first, await pay('b')]).toEqual(['run 1', 'replay 1'])
  })

  test('and running, it waits where the profile does', async () => {
    const { pay, runs } = shop([], { profile: 'cord' })
    const answers = await Promise.all(Array.from({ length: 30 }, (_, key) => pay(`${key}`)))
    expect([new Set(answers), runs.length]).toEqual([new Set(['run 1', 'replay 1']), 1])
  })

  test('and unknown, nothing runs', async () => {
    const { pay } = shop([answer(500)])
    expect([await pay('a'), await pay('b'), await pay('c', 'amex')]).toEqual([
      'run 500',
      'IDEMPOTENCY_CONFLICT',
      DUPLICATE,
    ])
  })

  test('and repeatable, the same request repeats it under its own id', async () => {
    const { pay, runs, info } = shop([answer(500)], {}, { repeatable: '1h' })
    expect([await pay('a'), await pay('b'), await pay('a')]).toEqual(['run 500', 'run 2', 'replay 2'])
    expect([runs[1], (await info('a')).state]).toEqual([runs[0], 'completed'])
  })

  test('and paused, the same request resumes it', async () => {
    let charges = 0
    const charge = ({ step }) => step('charge', () => ++charges).then(() => undefined)
    const { pay } = shop([(operation) => charge(operation).then(answer(503)), charge], {}, { resumable: true })
    expect([await pay('a'), await pay('c', 'amex'), await pay('b'), charges]).toEqual([
      'run 503',
      DUPLICATE,
      'run 2',
      1,
    ])
  })

  test('for longer than its retention, it keeps the value, and for the retention after that', async () => {
    const { pay, clock, store, guard, settle } = shop([answer(500)])
    const pass = async (days) => {
      clock.ahead += days * DAY
      for await (const _page of renewOpenKeys(guard.engine.tools));
      await store.purge(1000)
    }
    await pay('a')
    await pass(200)
    expect(await pay('b', 'amex')).toBe(DUPLICATE)
    await settle('a', { outcome: 'executed', response: { status: 201, body: { id: 1 } } })
    await pass(89)
    expect(await pay('c')).toBe('replay 1')
    await pass(2)
    expect(await pay('d')).toBe('run 2')
  })
})

const withStep = async ({ step }) => step('reserve', () => 1).then(answer(402))
const thrown = () => Promise.reject(Object.assign(new Error('declined'), { status: 402 }))

test.each([
  ['a decline', answer(402), 'run 2'],
  ['a decline that releases the key', answer(402), 'run 2', { profile: 'colombia' }],
  ['a decline that is encrypted', answer(402), 'run 2', { secrets: [randomBytes(32).toString('hex')] }],
  ['a 429', answer(429), 'run 2'],
  ['a 409', answer(409), DUPLICATE],
  ['a redirect', answer(303), DUPLICATE],
  ['a throw', thrown, DUPLICATE],
  ['a decline that says that it had an effect', answer(402, { 'idempotency-outcome': 'executed' }), DUPLICATE],
  ['a decline after a finished step', withStep, DUPLICATE, { resumable: true }],
])('another card, after %s', async (_name, first, expected, options = {}) => {
  const { pay } = shop([first], options)
  await pay('a').catch(() => {})
  expect(await pay('b', 'amex')).toBe(expected)
})

test.skipIf(!has('postgres'))('a transaction that commits its record of a decline frees the value', async () => {
  const store = await opened((await startStore('postgres')).url)
  const write =
    (status) =>
    ({ transaction }) =>
      transaction.query(`create table attempt_${status} ()`).then(answer(status))
  const { pay } = shop([write(402), write(409)], { store }, { transaction: true })
  expect([await pay('a'), await pay('a'), await pay('b', 'amex'), await pay('c', 'elo')]).toEqual([
    'run 402',
    'replay 402',
    'run 409',
    DUPLICATE,
  ])
})

test('two accounts of one tenant each have their own values', async () => {
  const { pay } = shop([], { profile: 'stripe' })
  const payAs = (key, account) => pay(key, 'visa', 7, account && { 'stripe-account': account })
  expect([await payAs('a', undefined), await payAs('b', 'one'), await payAs('c', 'two')]).toEqual([
    'run 1',
    'run 2',
    'run 3',
  ])
})

test('a verdict of "executed" keeps the value, whatever its status', async () => {
  const { pay, settle } = shop([answer(500)])
  await pay('a')
  await settle('a', { outcome: 'executed', response: { status: 402 } })
  expect(await pay('b', 'amex')).toBe(DUPLICATE)
})

test('a released key that runs again must take the value again', async () => {
  const { pay } = shop([answer(429), answer(429)])
  expect([await pay('a'), await pay('a'), await pay('b', 'amex'), await pay('a')]).toEqual([
    'run 429',
    'run 429',
    'run 3',
    DUPLICATE,
  ])
})

test('a rival who saw it released loses to its retry', async () => {
  const [hasRead, goesOn] = [latch(), latch()]
  let isHeldBack = true
  const store = intercepted(openMemory(), async (name, perform, { key }) => {
    const result = await perform()
    if (name === 'get' && key === 'a' && isHeldBack) {
      isHeldBack = false
      hasRead.open()
      await goesOn
    }
    return result
  })
  const { pay } = shop([answer(429)], { store })
  await pay('a')
  const rival = pay('b', 'amex')
  await hasRead
  expect(await pay('a')).toBe('run 2')
  goesOn.open()
  expect(await rival).toBe(DUPLICATE)
})

test('a key that is used for another order no longer holds the first', async () => {
  const { pay } = shop([answer(429)])
  expect([await pay('a'), await pay('a', 'visa', 8), await pay('b'), await pay('c', 'amex', 8)]).toEqual([
    'run 429',
    'run 2',
    'run 3',
    DUPLICATE,
  ])
})

test('a key that a verdict freed holds the value again after a late success, though others have had it since', async () => {
  const run = slowRun()
  const { pay, settle, info } = shop([run, answer(402), answer(402)], { timeout: 20 })
  const first = pay('a')
  await until('it is unknown', async () => (await info('a'))?.state === 'unknown')
  await settle('a', { outcome: 'not-executed' })
  expect([await pay('b', 'amex'), await pay('c', 'diners')]).toEqual(['run 402', 'run 402'])
  run.ends.open()
  await first
  expect([await pay('d', 'elo'), await pay('e')]).toEqual([DUPLICATE, 'replay 1'])
})

test('a key whose process died before it could give way is answered by the first', async () => {
  const clock = { ahead: 0 }
  const store = openMemory({ now: () => Date.now() + clock.ahead })
  const died = latch()
  const dying = { ...store, insert: (row) => (row.open ? store.insert(row) : (died.open() ?? new Promise(() => {}))) }
  const { pay, info } = shop([], { store })
  await pay('a')
  void shop([], { store: dying, storeTimeout: '1h' }).pay('b')
  await died
  clock.ahead = 60_000
  expect([(await info('b')).state, await pay('b')]).toEqual(['unknown', 'replay 1'])
})

test('nothing runs if the value cannot be taken', async () => {
  const memory = openMemory()
  let isDown = true
  // The write lands, and its answer is lost.
  const insert = async (row) => {
    const result = await memory.insert(row)
    if (isDown && !row.open) throw new Error('reset')
    return result
  }
  const { pay, info } = shop([], { store: { ...memory, insert } })
  expect(await pay('a')).toBe('IDEMPOTENCY_STORE_UNAVAILABLE')
  await until('it is released', async () => (await info('a')).state === 'released')
  isDown = false
  expect(await pay('b', 'amex')).toBe('run 1')
})

test.each([
  ['a namespace', { namespace: 'new' }, 'visa', 'replay 1'],
  ['a namespace', { namespace: 'new' }, 'amex', DUPLICATE],
  ['an account header', { tenantHeaders: ['account'] }, 'visa', 'replay 1'],
  ['an account header', { tenantHeaders: ['account'] }, 'amex', DUPLICATE],
])('a value is found after the service gets %s: %j, %s', async (_name, change, card, expected) => {
  const store = openMemory()
  await shop([], { store, name: 'payments' }).pay('a')
  expect(await shop([], { store, name: 'payments', ...change }).pay('b', card, 7, { account: 'main' })).toBe(expected)
})

test('a value is held as long as its key, if that is settled after weeks in which no process ran', async () => {
  const clock = { ahead: 0 }
  const store = openMemory({ now: () => Date.now() + clock.ahead })
  const { pay, settle } = shop([answer(500)], { store, background: false })
  await pay('a')
  clock.ahead = 30 * DAY
  await settle('a', { outcome: 'executed', response: { status: 201, body: { id: 1 } } })
  clock.ahead += 89 * DAY
  await store.purge(1000)
  expect(await pay('b')).toBe('replay 1')
})

test('a value is found under its own key, if that is reused after the service gets an account header', async () => {
  const store = openMemory()
  await shop([], { store, name: 'payments' }).pay('a')
  const { pay } = shop([], { store, name: 'payments', tenantHeaders: ['account'] })
  expect(await pay('a', 'amex', 7, { account: 'main' })).toBe(DUPLICATE)
})

test('a value is found under a namespace that came between a claim and its taking', async () => {
  const store = openMemory()
  const [isTaking, goesOn] = [latch(), latch()]
  async function insert(row) {
    if (row.tenant.endsWith('unique')) await (isTaking.open() ?? goesOn)
    return store.insert(row)
  }
  const old = shop([], { store: { ...store, insert }, name: 'payments' }).pay('a')
  await isTaking
  expect(await shop([], { store, name: 'payments', namespace: 'new' }).pay('b', 'amex')).toBe('run 1')
  goesOn.open()
  expect(await old).toBe(DUPLICATE)
})

test('a request that follows its own redirect takes the value over', async () => {
  const { send } = shop([answer(307, { location: '/pay/' })])
  const pay = (key, path) => send(key, '{"orderId":7}', {}, path).then(seen)
  expect([await pay('a', '/pay'), await pay('a', '/pay/'), await pay('b', '/pay/')]).toEqual([
    'run 307',
    'run 2',
    'replay 2',
  ])
})

test('a key in the body does not make two clicks differ', async () => {
  const { send } = shop([], {}, { keyField: 'key' })
  const pay = (key) => send(undefined, JSON.stringify({ key, orderId: 7 })).then(seen)
  expect([await pay('a'), await pay('b')]).toEqual(['run 1', 'replay 1'])
})

describe('the value', () => {
  test.each([[unique], ['/orderId']])('is exact, by %s', async (own) => {
    const { send } = shop([], {}, { unique: own })
    const pay = (key, id) => send(key, `{"orderId":${id}}`).then(seen)
    expect([
      await pay('a', '9007199254740993'),
      await pay('b', '9007199254740992'),
      await pay('c', '"9007199254740993"'),
    ]).toEqual(['run 1', 'run 2', DUPLICATE])
    expect(seen(await send('d', gzipSync('\ufeff{"orderId": 9007199254740993}'), { 'content-encoding': 'gzip' }))).toBe(
      'replay 1',
    )
  })

  test.each([
    [unique, '{}', 'orderId'],
    [unique, 'not json', 'orderId'],
    [unique, '{"orderId":null}', 'orderId'],
    [unique, '{"orderId":" "}', 'orderId'],
    [unique, '{"orderId":{"id":7}}', 'orderId'],
    [unique, '{"orderId":7.5}', 'orderId'],
    [(_request, json) => Number(json.orderId), '{"orderId":9007199254740993}', 'orderId'],
    [async (_request, { order }) => order.id, '{}', 'order'],
    [(_request, json) => `${json.order.id}`, '{"order":{}}', 'order.id'],
    [(_request, json) => `${json.shop}:${json.orderId}`, '{"orderId":7}', 'shop'],
    [(request) => request.headers.get('x-order'), '{}', 'x-order'],
    ['/order/id', '{"order":{}}', '/order/id'],
  ])('is required: %s of %s', async (own, body, field) => {
    const { send, store } = shop([], {}, { unique: own })
    const { status, json } = await send('a', body)
    expect([status, json.code, json.detail]).toEqual([
      400,
      'IDEMPOTENCY_UNIQUE_REQUIRED',
      expect.stringContaining(` ${field} `),
    ])
    expect(await rowsIn(store)).toEqual([])
  })

  test('is not stored, and erasing a key leaves it as held or as free as it was', async () => {
    const { pay, store, keys } = shop([undefined, answer(402)])
    await pay('a', 'visa', 'private-1')
    await pay('b', 'visa', 'private-2')
    for (const { key, body } of await rowsIn(store)) expect(`${key} ${Buffer.from(body)}`).not.toContain('private')
    await keys.eraseTenant(tenant, SIGNED)
    expect([await pay('c', 'amex', 'private-1'), await pay('d', 'amex', 'private-2')]).toEqual([DUPLICATE, 'run 3'])
  })

  test('of a caller who cannot log in is kept only for a day', async () => {
    const { pay, store, clock, guard } = shop([answer(401)])
    await pay('a')
    await guard.close()
    clock.ahead = DAY + 60_000
    await store.purge(100)
    expect(await rowsIn(store)).toEqual([])
  })

  test('is named for one route alone', () => {
    expect(() => createGuard({ store: openMemory(), unique })).toThrow('unique is not an option')
    expect(() => shop([], {}, { unique: true })).toThrow('unique is true: write')
    expect(() => shop([], {}, { unique: 'order.id' })).toThrow('unique is "order.id": write')
  })
})

test('observe mode runs and counts what it would have stopped, and each of its runs holds the value', async () => {
  const store = openMemory()
  const { pay, guard, keys, settle } = shop([answer(500)], { store, mode: 'observe' })
  expect([await pay('a'), await pay('b', 'amex'), await pay('c', 'visa', 8), await pay('d', 'visa', null)]).toEqual([
    'run 500',
    'run 2',
    'run 3',
    'run 4',
  ])
  await guard.close()
  const report = await keys.report()
  expect(report.totals).toMatchObject({ requests: 4, ranTwice: 1, badKey: 1 })
  expect(report.keys).toMatchObject([{ key: 'b', finding: 'ranTwice' }])
  await settle('a', { outcome: 'not-executed' })
  expect(await shop([], { store }).pay('e')).toBe(DUPLICATE)
})

describe('on a route that hands its key over', () => {
  async function waitingCheckout(route = {}) {
    const handOver = async (operation) => Response.json(await operation.handOver(made.checkout, {}))
    const api = guarded({ sweepInterval: 5 }, handOver, { unique, resumable: true, ...route })
    const made = checkoutOn(api.guard)
    const buy = (key, card = 'visa') => api.send(key, JSON.stringify({ orderId: 7, card })).then(({ json }) => json)
    expect(await buy('a')).toMatchObject({ state: 'waiting', started: true })
    const reaches = (state) => until(`it is ${state}`, async () => (await api.info('a')).state === state)
    return { ...api, ...made, buy, reaches }
  }

  test("another key gets the first one's progress, and then its answer", async () => {
    const { buy, checkout, effects, reaches } = await waitingCheckout()
    expect([await buy('b'), await buy('c', 'amex')]).toMatchObject([
      { state: 'waiting', started: false },
      { code: DUPLICATE },
    ])
    await checkout.signal('a', 'result', 'paid', { tenant })
    await reaches('completed')
    const done = { state: 'completed', started: false }
    expect([await buy('b'), await buy('d'), await buy('c', 'amex')]).toMatchObject([done, done, { code: DUPLICATE }])
    expect(effects).toEqual(['reserve', 'charge', 'transfer'])
  })

  test('a key that was answered by the first one leads get and signal to it, for as long as that waits', async () => {
    const { buy, checkout, reaches, clock } = await waitingCheckout()
    await buy('b')
    clock.ahead = 2 * DAY
    expect(await checkout.get('b', { tenant })).toMatchObject({ state: 'waiting' })
    expect(await checkout.signal('b', 'result', 'paid', { tenant })).toBe('delivered')
    await reaches('completed')
    await expect(checkout.cancel('b', { tenant, reason: 'too late' })).rejects.toThrow(/is completed/)
  })

  test('cancelling such a key calls the payment off, and its retry starts no other', async () => {
    const { buy, checkout, effects, reaches, info } = await waitingCheckout()
    await buy('b')
    await checkout.cancel('b', { tenant, reason: 'changed her mind' })
    expect((await info('a')).cancel).toMatchObject({ reason: 'changed her mind' })
    await reaches('cancelled')
    expect(await buy('b')).toMatchObject({ code: 'IDEMPOTENCY_CANCELLED' })
    expect(effects).toEqual(['reserve', 'charge', 'refund', 'release reserve_1'])
  })

  test("the value lasts for the operation's retention, though the route's is shorter", async () => {
    const { buy, checkout, reaches, clock, store } = await waitingCheckout({ retention: '1d' })
    await checkout.signal('a', 'result', 'paid', { tenant })
    await reaches('completed')
    clock.ahead = 80 * DAY
    await store.purge(100)
    expect(await buy('b', 'amex')).toMatchObject({ code: DUPLICATE })
  })

  test.each([
    [true, { state: 'waiting', started: true }],
    [false, { code: DUPLICATE }],
  ])('a cancel frees the value only if it undoes: %s', async (undo, expected) => {
    const { buy, checkout, reaches } = await waitingCheckout()
    await checkout.cancel('a', { tenant, reason: 'changed her mind', undo })
    await reaches('cancelled')
    expect(await buy('b', 'amex')).toMatchObject(expected)
  })
})

test.each([
  ['without unique', undefined, ['insert', 'swap']],
  ['with unique', unique, ['insert', 'insert', 'swap']],
])('a new key %s makes only these round trips, and its replay one', async (_name, own, expected) => {
  const { pay, events } = shop([], { background: false }, { unique: own })
  const callsOf = async (key) => {
    events.length = 0
    await pay(key, 'visa', key)
    return events.filter(({ type }) => type === 'store-call').map(({ call }) => call)
  }
  await callsOf('warm-up')
  expect([await callsOf('a'), await callsOf('a')]).toEqual([expected, ['insert']])
})

test("an operator who looks at an order's second key is sent to the one that paid it", async () => {
  const { pay, keys, info } = shop()
  expect([await pay('first'), await pay('second')]).toEqual(['run 1', 'replay 1'])
  expect(keyText(await keyDetail(keys, await info('second')))).toContain('may have been paid under first')
  expect((await keyDetail(keys, await info('first'))).sameOrder).toEqual([])
})
