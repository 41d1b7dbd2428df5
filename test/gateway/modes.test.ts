import { once } from 'node:events'
import { request } from 'node:http'
import { text } from 'node:stream/consumers'
import { describe, expect, onTestFinished, test, vi } from 'vitest'
import { StoreStoppedError } from '../../src/engine/storage/store.js'
import { loadSettings } from '../../src/gateway/config.js'
import { startGateway } from '../../src/gateway/gateway.js'
import { createKeys, openMemory } from '../../src/index.js'
import { startAdmin } from '../../src/ops/console/index.js'
import { bearer, startApi } from '../support/gateway.js'
import { latch, post, serve, silent, startUpstream } from '../support/http.js'

/** A gateway in this process, on a store that `trouble.now` can stand in for. */
async function gatewayFor(upstream, flags = {}, real = openMemory()) {
  const trouble = { now: undefined }
  const through =
    (name) =>
    (...args) =>
      trouble.now ? trouble.now().then(() => real[name](...args)) : real[name](...args)
  const store = { ...real, get: through('get'), insert: through('insert'), swap: through('swap') }
  const settings = loadSettings({ upstream, tenant: 'fixed:shop', port: '0', ...flags }, {})
  const { url, close } = await startGateway(settings, store, silent)
  onTestFinished(close)
  const keys = createKeys({ store: real })
  return { url, real, trouble, keys, stateOf: async (key) => (await keys.get({ tenant: 'shop', key }))?.state }
}

test('an unknown key that has outlasted the retention still stops a change of the tenant setting', async () => {
  const upstream = await startUpstream((_req, res) => res.writeHead(500).end())
  const clock = { ahead: 0 }
  const store = openMemory({ now: () => Date.now() + clock.ahead })
  await post((await gatewayFor(upstream.url, {}, store)).url, 'k')
  clock.ahead = 400 * 86_400_000
  await expect(gatewayFor(upstream.url, { tenant: 'fixed:another' }, store)).rejects.toThrow(
    'add --previous-tenant fixed:shop',
  )
})

describe('the gateway in observe mode', () => {
  const observe = { mode: 'observe' }

  test('sends a request with a key as it sends an exempt one, whatever its body', async () => {
    const upstream = await startUpstream()
    const { url } = await gatewayFor(upstream.url, { ...observe, exemptRoute: ['POST /exempt'], maxRequest: '50KiB' })
    const large = 'x'.repeat(300_000)
    for (const [body, headers] of [
      ['{}'],
      [large],
      [large, { 'transfer-encoding': 'chunked' }],
      [large, { expect: '100-continue' }],
    ]) {
      const statuses = [
        (await post(`${url}/exempt`, 'k', body, headers)).status,
        (await post(`${url}/pay`, 'k', body, headers)).status,
      ]
      const [exempt, observed] = upstream.calls.splice(0)
      expect({ statuses, headers: observed.headers, length: observed.body.length }).toEqual({
        statuses: [201, 201],
        headers: exempt.headers,
        length: body.length,
      })
    }
  })

  test('streams an answer, and stores it whole although its caller has hung up', async () => {
    const rest = latch()
    const upstream = await serve((_req, res) => {
      res.writeHead(201).write('first ')
      rest.then(() => res.end('second'))
    })
    const { url, real, stateOf } = await gatewayFor(upstream.url, observe)
    const sent = request(`${url}/pay`, { method: 'POST', headers: { 'idempotency-key': 'k' }, agent: false })
    const [response] = await once(sent.end('{}'), 'response')
    const [first] = await once(response, 'data')
    await once(response.on('error', () => {}).socket.destroy(), 'close')
    rest.open()
    await vi.waitFor(async () => expect(await stateOf('k')).toBe('completed'), 5000)
    const enforcing = await gatewayFor(upstream.url, {}, real)
    expect({ first: `${first}`, retry: (await post(`${enforcing.url}/pay`, 'k', '{}')).text }).toEqual({
      first: 'first ',
      retry: 'first second',
    })
  })

  test('records a 204, a broken connection, and a request that never left', async () => {
    const upstream = await startUpstream((req, res, { key }) =>
      key === 'empty' ? res.writeHead(204).end() : req.socket.destroy(),
    )
    const { url, stateOf } = await gatewayFor(upstream.url, observe)
    const statuses = [(await post(url, 'empty')).status, (await post(url, 'broken')).status]
    await once(upstream.server.close(), 'close')
    statuses.push((await post(url, 'unsent')).status)
    expect(statuses).toEqual([204, 502, 502])
    await vi.waitFor(async () =>
      expect(await Promise.all(['empty', 'broken', 'unsent'].map(stateOf))).toEqual([
        'completed',
        'unknown',
        'released',
      ]),
    )
  })

  test.each([
    ['down', () => Promise.reject(new Error('down'))],
    ['stopped', () => Promise.reject(new StoreStoppedError('lost-writes', 'it lost writes'))],
    ['frozen', (thaw) => thaw],
  ])('answers while the store is %s, and records the key afterwards', async (_, fail) => {
    const [upstream, thaw] = [await startUpstream(), latch()]
    const { url, trouble, stateOf, keys } = await gatewayFor(upstream.url, observe)
    trouble.now = () => fail(thaw)
    const statuses = [(await post(url, 'k')).status, (await post(url, 'k')).status, (await post(url, undefined)).status]
    trouble.now = undefined
    thaw.open()
    expect(statuses).toEqual([201, 201, 201])
    await vi.waitFor(async () => {
      expect({ state: await stateOf('k'), ...(await keys.report()).totals }).toMatchObject({
        state: 'completed',
        requests: 3,
        ranTwice: 1,
        noKey: 1,
      })
    }, 10_000)
  })

  test("keeps a new credential's key for the retention once a duplicate has followed its large rejection", async () => {
    const statuses = [404, 201, 201]
    const upstream = await startUpstream((_req, res) => res.writeHead(statuses.shift()).end('x'.repeat(5000)))
    const clock = { ahead: 0 }
    const [store, tenant] = [openMemory({ now: () => Date.now() + clock.ahead }), 'api-key:Authorization']
    const pay = ({ url }) => post(url, 'k', '{}', bearer('a-long-and-random-credential'))
    const observing = await gatewayFor(upstream.url, { ...observe, tenant, retention: '7d' }, store)
    await pay(observing)
    await pay(observing)
    await vi.waitFor(async () => expect((await observing.keys.report()).totals.ranTwice).toBe(1), 5000)
    clock.ahead = 2 * 86_400_000
    const retry = await pay(await gatewayFor(upstream.url, { tenant }, store))
    expect({ retry: retry.status, runs: upstream.calls.length }).toEqual({ retry: 409, runs: 2 })
  })

  describe('after a rotated credential has run the same key', () => {
    /** The old credential's key is unknown, and the API answers the new one's duplicate with `status`. */
    async function rotated(status) {
      const statuses = [500, status]
      const upstream = await startUpstream((_req, res) => res.writeHead(statuses.shift() ?? 201).end())
      const tenant = 'api-key:Authorization'
      const observing = await gatewayFor(upstream.url, { ...observe, tenant })
      const { keys, real } = observing
      const freeUnknown = async () => {
        for (const key of (await keys.list({ state: 'unknown' })).keys)
          await keys.resolve(key, { outcome: 'not-executed' }, { by: 'ana', reason: 'asked', force: true })
      }
      for (const credential of ['old', 'new']) {
        await post(observing.url, 'k', '{}', bearer(credential))
        await vi.waitFor(async () => expect((await keys.list({ state: 'running' })).keys).toEqual([]))
      }
      const { url } = await gatewayFor(upstream.url, { tenant }, real)
      const retry = async (credential) => (await post(url, 'k', '{}', bearer(credential))).status
      return { freeUnknown, retry, calls: upstream.calls }
    }

    test('a verdict on the first key does not let its payment run again', async () => {
      const { freeUnknown, retry, calls } = await rotated(201)
      await freeUnknown()
      expect({
        old: await retry('old'),
        third: await retry('third'),
        replay: await retry('new'),
        runs: calls.length,
      }).toEqual({ old: 409, third: 409, replay: 201, runs: 2 })
    })

    test.each([429, 500])('the first key runs once more when both are free, after a %i', async (status) => {
      const { freeUnknown, retry, calls } = await rotated(status)
      await freeUnknown()
      expect({ old: await retry('old'), successor: await retry('new'), runs: calls.length }).toEqual({
        old: 201,
        successor: 409,
        runs: 3,
      })
    })
  })

  test('lets through a caller that forward-auth refuses, with its body', async () => {
    const auth = await serve((_req, res) => res.writeHead(403).end())
    const upstream = await serve(async (req, res) => res.end(await text(req)))
    const { url } = await gatewayFor(upstream.url, { ...observe, tenant: `forward-auth:${auth.url}` })
    expect(await post(url, 'k', '{"a":1}')).toMatchObject({ status: 200, text: '{"a":1}' })
  })

  test('keeps the admin port ready with no store, and serves the report there', async () => {
    const [token, store] = ['a-token-of-some-length', openMemory()]
    const broken = { ...store, insert: () => Promise.reject(new Error('down')) }
    const admin = await startAdmin({ store: broken, token, port: 0, needsStore: false, logger: silent })
    onTestFinished(() => admin.close())
    const get = (path) => fetch(admin.url + path, { headers: bearer(token) })
    expect({
      ready: (await get('/readyz')).status,
      report: await (await get('/api/report?days=1')).json(),
      tooLong: (await get('/api/report?days=99')).status,
    }).toMatchObject({ ready: 200, report: { rows: [], totals: { requests: 0 } }, tooLong: 400 })
  })
})

describe("a route's or a tenant's mode", () => {
  test('holds only where every reading of the request has it', async () => {
    const upstream = await startUpstream()
    const { url } = await gatewayFor(upstream.url, {
      tenant: 'header:x-tenant',
      exemptRoute: ['POST /search/*'],
      routeMode: ['POST /refunds=optional'],
      tenantMode: ['legacy=observe'],
    })
    const status = async (path, headers = {}) =>
      (await post(url, undefined, '{}', { 'x-tenant': 'shop', ...headers }, { path })).status
    expect({
      exempt: await status('/search/orders'),
      dots: await status('/search/../pay'),
      override: await status('/search/orders', { 'x-http-method-override': 'PATCH' }),
      optional: await status('/refunds'),
      unlisted: await status('/pay'),
      legacy: await status('/pay', { 'x-tenant': 'legacy' }),
    }).toEqual({ exempt: 201, dots: 400, override: 400, optional: 201, unlisted: 400, legacy: 201 })
  })

  test.each([
    ['a narrower mode', { exemptRoute: ['POST /v1/*'], routeMode: ['POST /v1/pay=enforce'] }, '/v1/pay', '/v1/find'],
    ['a later mode', { routeMode: ['POST /v1/*=observe', 'POST /v1/pay=enforce'] }, '/v1/pay', '/v1/find'],
    ['a listed route', { exemptRoute: ['POST /v1/:any'], route: ['POST /v1/pay'] }, '/v1/pay', '/v1/find'],
    ['a narrower exemption', { exemptRoute: ['POST /v1/find'], route: ['POST /v1/*'] }, '/v1/pay', '/v1/find'],
    ['a name with a dot', { exemptRoute: ['POST /orders'] }, '/orders.pay', '/orders'],
    ['the path above a *', { exemptRoute: ['POST /payments/*'] }, '/payments', '/payments/1/notes'],
    ['a list of exempt routes', { route: [{ route: 'POST /find', mode: 'exempt' }] }, '/pay', '/find'],
  ])('is not loosened by another pattern: %s', async (_, flags, guarded, loose) => {
    const upstream = await startUpstream()
    const { url } = await gatewayFor(upstream.url, flags)
    for (const path of [guarded, guarded, loose, loose]) await post(url + path, path)
    expect({ runs: upstream.calls.length, keyless: (await post(url + guarded, undefined)).status }).toEqual({
      runs: 3,
      keyless: 400,
    })
  })

  test('in optional mode, a request with no key needs neither a tenant nor the store', async () => {
    const api = await startApi()
    const { url, trouble } = await gatewayFor(api.url, { mode: 'optional', tenant: 'whoami:/me', keyField: '/key' })
    const pay = (body, token) => post(`${url}/pay`, undefined, body, bearer(token))
    const guarded = [
      await pay('{"key":"k"}', 'old'),
      await pay('{"key":"k"}', 'new'),
      await pay('{"key":"k"}', 'revoked'),
    ]
    trouble.now = () => Promise.reject(new Error('down'))
    const keyless = await pay('{}', 'revoked')
    trouble.now = undefined
    expect([...guarded, keyless].map(({ text }) => text)).toEqual(['1', '1', '{"error":"who?"}', '2'])
  })

  test.each([
    [{ mode: 'exempt' }, '--mode is "exempt": write observe, optional or enforce'],
    [{ tenantMode: ['shop'] }, '--tenant-mode is "shop": write a tenant\'s name, ='],
    [{ routeMode: ['/pay=observe'] }, '--route-mode is "/pay=observe": write a route, ='],
    [{ keyField: 'a.b' }, '--key-field is "a.b"'],
    [{ compareHeader: ['Authorization'] }, '--compare-header is "Authorization"'],
  ])('%j is refused at the start', (flags, message) => {
    expect(() => loadSettings({ upstream: 'http://127.0.0.1:1', tenant: 'fixed:shop', ...flags }, {})).toThrow(message)
  })
})

describe("a key's state", () => {
  const ask = async (url, key, token = 'old', method = 'GET') => {
    const response = await fetch(`${url}/.well-known/idempotency-keys/${key}`, { method, headers: bearer(token) })
    expect(response.headers.get('cache-control')).toBe('no-store')
    const { state } = await response.json()
    return state ?? response.status
  }

  test('is told to its own tenant alone, under any of its credentials, and nothing runs', async () => {
    const api = await startApi()
    const { url, trouble } = await gatewayFor(api.url, { tenant: 'whoami:/me' })
    const key = 'a/b c+100%?'
    await post(`${url}/pay`, key, '{}', bearer('old'))
    const encoded = encodeURIComponent(key)
    const answers = {
      own: await ask(url, encoded),
      rotated: await ask(url, `${encoded}?fresh=1`, 'new'),
      quoted: await ask(url, `%22${encoded}%22`),
      otherTenant: await ask(url, encoded, 'other'),
      revoked: await ask(url, encoded, 'revoked'),
      unused: await ask(url, 'unused'),
      malformed: await ask(url, '100%'),
      posted: await ask(url, encoded, 'old', 'POST'),
    }
    trouble.now = () => Promise.reject(new StoreStoppedError('lost-writes', 'it lost writes'))
    const stopped = await ask(url, 'unused')
    trouble.now = undefined
    expect({ ...answers, stopped, payments: api.payments.length }).toEqual({
      own: 'completed',
      rotated: 'completed',
      quoted: 'completed',
      otherTenant: 404,
      revoked: 401,
      unused: 404,
      malformed: 400,
      posted: 405,
      stopped: 503,
      payments: 1,
    })
  })

  test('is found under a previous tenant setting', async () => {
    const api = await startApi()
    const before = await gatewayFor(api.url, { tenant: 'api-key:Authorization' })
    await post(`${before.url}/pay`, 'k', '{}', bearer('old'))
    const flags = { tenant: 'whoami:/me', previousTenant: ['api-key:Authorization'] }
    const { url } = await gatewayFor(api.url, flags, before.real)
    expect(await ask(url, 'k')).toBe('completed')
  })
})
