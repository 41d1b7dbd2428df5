import { once } from 'node:events'
import { request } from 'node:http'
import Database from 'better-sqlite3'
import { describe, expect, test } from 'vitest'
import { until } from '../../harness/processes.js'
import { bearer, fleetFor, startApi } from '../support/gateway.js'
import { serve, unavez } from '../support/http.js'
import { LONG } from '../support/long.js'

const API_KEY = '--tenant api-key:Authorization'
const WHOAMI = '--tenant whoami:/me'
const CARRIED = `${WHOAMI} --previous-tenant api-key:Authorization`

async function setUp(answer?) {
  const api = await startApi(answer)
  return { api, ...fleetFor(api.url) }
}

test("under api-key, a credential's successor gets neither a run nor a replay", async () => {
  const { start, api } = await setUp()
  const { pay } = await start(API_KEY)
  expect({
    first: await pay('k', bearer('old')),
    successor: await pay('k', bearer('new')),
    again: await pay('k', bearer('old')),
    runs: api.payments.length,
  }).toEqual({ first: 'run 1', successor: 409, again: 'replay 1', runs: 1 })
})

test('a key is found after account headers or the profile change, however Host is spelled', async () => {
  const { start } = await setUp()
  const at = (host) => ({ host, 'x-merchant': 'auth0|42' })
  const plain = await start('--tenant header:X-Merchant')
  expect(await plain.pay('a', at('api.test'))).toBe('run 1')
  const byHost = await start('--tenant header:X-Merchant --tenant-header Host')
  expect({
    old: await byHost.pay('a', at('api.test')),
    fresh: await byHost.pay('b', at('api.test')),
    withPort: await byHost.pay('b', at('API.test:443')),
  }).toEqual({ old: 'replay 1', fresh: 'run 2', withPort: 'replay 2' })
  const stripe = await start('--tenant header:X-Merchant --profile stripe')
  expect({ a: await stripe.pay('a', at('api.test')), b: await stripe.pay('b', at('api.test')) }).toEqual({
    a: 'replay 1',
    b: 'replay 2',
  })
})

describe('a change of the tenant setting', () => {
  test('is refused until the keys are carried over, and so is dropping the flag while they live', async () => {
    const { start, api } = await setUp()
    await (await start(API_KEY)).pay('k')
    const forwardAuth = `--tenant forward-auth:${api.url}/me`
    await expect(start(forwardAuth)).rejects.toThrow('add --previous-tenant api-key:authorization')
    const { pay } = await start(`${forwardAuth} --previous-tenant api-key:authorization`)
    expect({ old: await pay('k'), fresh: await pay('n') }).toEqual({ old: 'replay 1', fresh: 'run 2' })
    await expect(start(forwardAuth)).rejects.toThrow('keep it until they have expired')
    await expect(start(API_KEY)).rejects.toThrow("--previous-tenant 'forward-auth:http://HOST/me#x-tenant'")
  })

  test('includes the pointer, and the advice works as it is printed', LONG, async () => {
    const { start } = await setUp()
    await (await start(WHOAMI)).pay('k')
    const byOrg = `${WHOAMI} --whoami-pointer /org`
    await expect(start(byOrg)).rejects.toThrow("--previous-tenant 'whoami:/me#/id'")
    const { pay } = await start(`${byOrg} --previous-tenant whoami:/me#/id`)
    expect({ own: await pay('k', bearer('new')), stranger: await pay('k', bearer('other')) }).toEqual({
      own: 'replay 1',
      stranger: 'run 2',
    })
  })

  test('needs no flag when the earlier setting has no live key', LONG, async () => {
    const { start } = await setUp()
    const mistyped = await start(`${WHOAMI} --whoami-pointer /di`)
    expect(await mistyped.pay('k')).toBe(503)
    const brief = await start(`${WHOAMI} --retention 100ms`)
    expect(await brief.pay('k')).toBe('run 1')
    expect(await (await until('the key has expired', () => start(API_KEY))).pay('k')).toBe('run 2')
  })

  test('can be declared to keep the names, or to give the keys up', LONG, async () => {
    const { start } = await setUp()
    const ana = { ...bearer('old'), 'x-merchant': 'ana' }
    const before = await start('--tenant header:X-Merchant')
    await before.pay('k', ana)
    const same = await start(`${WHOAMI} --same-tenants-as header:X-Merchant`)
    expect({ after: await same.pay('k', ana), beside: await before.pay('n', ana) }).toEqual({
      after: 'replay 1',
      beside: 'run 2',
    })
    await start(WHOAMI)
    await expect(start('--tenant fixed:shop --forget-tenant fixed:other')).rejects.toThrow('--forget-tenant header:')
    expect(await (await start('--tenant fixed:shop --forget-tenant whoami:/me')).pay('k', ana)).toBe('run 3')
  })

  test('is seen through a rename of the service, which is told from a second service', LONG, async () => {
    const { start } = await setUp()
    await (await start(API_KEY)).pay('k')
    await expect(start(`${WHOAMI} --name payouts`)).rejects.toThrow(/--former-name gateway.*\n.*--namespace payouts/)
    const renamed = '--name payouts --former-name gateway'
    await expect(start(`${WHOAMI} ${renamed}`)).rejects.toThrow('--previous-tenant api-key:authorization')
    expect(await (await start(`${CARRIED} ${renamed}`)).pay('k')).toBe('replay 1')
    await expect(start(`${WHOAMI} --name payouts`)).rejects.toThrow('--previous-tenant api-key:authorization')
    expect(await (await start('--tenant fixed:shop --name ledger --namespace ledger')).pay('k')).toBe('run 2')
  })

  test('runs nothing while a former name cannot be told', async () => {
    const { start } = await setUp()
    let status = 200
    const auth = await serve((_req, res) => res.writeHead(status, { 'x-tenant': 'merchant-1' }).end())
    await (await start(`--tenant forward-auth:${auth.url}`)).pay('k')
    const { pay } = await start(`${WHOAMI} --previous-tenant forward-auth:${auth.url}`)
    const got = {}
    for (status of [500, 429, 200]) got[status] = await pay('k')
    status = 401
    expect({ ...got, newcomer: await pay('k', bearer('other')) }).toEqual({
      500: 503,
      429: 503,
      200: 'replay 1',
      newcomer: 'run 2',
    })
  })
})

describe('with the old and the new setting side by side', LONG, () => {
  const [OLD, NEW] = ['--tenant fixed:shop', `${WHOAMI} --previous-tenant fixed:shop`]

  test('no key runs twice, and the old gateway serves until the new one has named a caller', async () => {
    const { start, api } = await setUp()
    const [old, fresh] = [await start(OLD), await start(NEW)]
    expect({ unnamed: await fresh.pay('k', {}), old: await old.pay('k') }).toEqual({ unnamed: 401, old: 'run 1' })

    const keys = Array.from({ length: 20 }, (_, index) => `k${index}`)
    await Promise.all(keys.flatMap((key) => [fresh.pay(key), old.pay(key)]))
    expect(await fresh.pay('late')).toMatch(/^run/)
    expect(await old.send('late')).toMatchObject({ status: 503, code: 'GATEWAY_SUPERSEDED' })
    for (const key of keys) await fresh.pay(key)
    expect(api.payments.map((headers) => headers['idempotency-key']).sort()).toEqual(['k', ...keys, 'late'].sort())
  })

  test('a request whose body reaches the old gateway after the change does not run', async () => {
    const { start, api } = await setUp()
    const [old, fresh] = [await start(OLD), await start(NEW)]
    const headers = { 'idempotency-key': 'k', 'content-type': 'application/json', expect: '100-continue' }
    const slow = request(`${old.url}/pay`, { method: 'POST', headers })
    await once(slow, 'continue')
    const retry = await fresh.pay('k')
    const [late] = await once(slow.end('{"amount":100}'), 'response')
    expect({ retry, late: late.statusCode, again: await fresh.pay('k'), runs: api.payments.length }).toEqual({
      retry: 'run 1',
      late: 503,
      again: 'replay 1',
      runs: 1,
    })
  })
})

test('a gateway starts on a stopped store, and checks its tenant setting once the loss is accepted', LONG, async () => {
  const { start, store } = await setUp()
  const first = await start(API_KEY)
  await first.pay('kept')
  await first.process.terminate()
  const database = new Database(store.replace('sqlite:', ''))
  database.prepare('DELETE FROM unavez_keys WHERE tenant = ?').run('\x01store')
  database.close()

  const [same, changed] = [await start(API_KEY), await start(WHOAMI)]
  expect((await same.send('k')).code).toBe('IDEMPOTENCY_STORE_UNAVAILABLE')
  await unavez(['store', 'accept-loss', '--store', store, '--reason', 'a test'])
  await until('it serves', async () => (await same.pay('kept')) === 'replay 1')
  await until('it gives the advice', async () => {
    await changed.pay('kept')
    return changed.process.output.includes('--previous-tenant')
  })
  expect(await changed.pay('kept')).toBe(503)
})

describe('on a store of version 0.1.0', LONG, () => {
  test('api-key gives way to whoami with every key kept, through a rotation', async () => {
    const { start, startReleased, api } = await setUp(
      (req, res) => req.headers['idempotency-key'] === 'doubt' && res.writeHead(500).end(),
    )
    const released = await startReleased(API_KEY)
    const keys = Array.from({ length: 250 }, (_, index) => `k${index}`)
    const firsts = await Promise.all(keys.map((key) => released.pay(key)))
    await released.pay('doubt')
    await released.process.terminate()

    await expect(start(WHOAMI)).rejects.toThrow(/looked through the store.*--previous-tenant api-key:HEADER/s)
    const upgraded = await start(API_KEY)
    expect(upgraded.process.output).not.toContain('through the store')
    expect({ rotated: await upgraded.pay('k0', bearer('new')), fresh: await upgraded.pay('upgraded') }).toEqual({
      rotated: 409,
      fresh: 'run 251',
    })

    const { pay } = await start(CARRIED)
    expect(await Promise.all(keys.map((key) => pay(key)))).toEqual(firsts.map((run) => run.replace('run', 'replay')))
    expect(new Set(await Promise.all(keys.map((key) => pay(key, bearer('new')))))).not.toContainEqual(
      expect.stringMatching(/^run/),
    )
    expect({
      doubt: await pay('doubt'),
      doubtRotated: await pay('doubt', bearer('new')),
      upgraded: await pay('upgraded'),
      fresh: await pay('fresh'),
      freshRotated: await pay('fresh', bearer('new')),
      runs: api.payments.length,
    }).toEqual({
      doubt: 409,
      doubtRotated: 409,
      upgraded: 'replay 251',
      fresh: 'run 252',
      freshRotated: 'replay 252',
      runs: 252,
    })
    await expect(start(WHOAMI)).rejects.toThrow('--previous-tenant api-key:authorization')
  })

  test('another kind of tenant is refused, and an account header that was dropped is found', async () => {
    const { start, startReleased } = await setUp()
    const account = { ...bearer('old'), 'x-account': 'a|1' }
    await (await startReleased('--tenant fixed:shop --tenant-header X-Account')).pay('k', account)
    for (const flags of [API_KEY, WHOAMI, '--tenant fixed:other']) {
      await expect(start(flags)).rejects.toThrow('--previous-tenant SPEC')
    }
    expect(await (await start(`${WHOAMI} --previous-tenant fixed:shop`)).pay('k', account)).toBe('replay 1')
    await expect(start(WHOAMI)).rejects.toThrow('--previous-tenant fixed:shop')
  })

  test('an old gateway that is still up runs no key of the new one', async () => {
    const { start, startReleased, api } = await setUp()
    const released = await startReleased(API_KEY)
    await released.pay('a')
    const upgraded = await start(API_KEY)
    await upgraded.pay('b')
    expect(await upgraded.pay('a')).toMatch(/^replay/)
    await released.pay('b')
    expect(api.payments).toHaveLength(2)
  })
})

test("a second service is refused another's key until it has a namespace, and a renamed one replays it", async () => {
  const { start } = await setUp()
  const named = (flags) => start(`--tenant fixed:shop --name ${flags}`)
  await (await named('ledger')).pay('k')
  expect(await (await named('payouts')).send('k')).toMatchObject({
    status: 409,
    code: 'IDEMPOTENCY_OTHER_SERVICE',
    text: expect.stringMatching(/--namespace/),
  })
  expect({
    apart: await (await named('payouts --namespace payouts')).pay('k'),
    renamed: await (await named('books --former-name ledger')).pay('k'),
  }).toEqual({ apart: 'run 2', renamed: 'replay 1' })
})
