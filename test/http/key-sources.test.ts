import { gzipSync } from 'node:zlib'
import { describe, expect, test } from 'vitest'
import { Run } from '../../src/http/run/run.js'
import { openMemory } from '../../src/index.js'
import { underApiKey } from '../support/credentials.js'
import { guarded, intercepted } from '../support/guarded.js'

const seen = ({ replayed, code, json }) => code ?? `${replayed ? 'replay' : 'run'} ${json.id}`

describe('a key in the body', () => {
  const keyField = '/payment/key'
  const body = (key, amount = 1) => `{"payment":{"key":${key},"amount":${amount}}}`

  test('guards as a key in the header does', async () => {
    const { send } = guarded({ keyField })
    const pay = (text, key?, headers?) => send(key, text, headers).then(seen)
    const form = { 'content-type': 'application/x-www-form-urlencoded' }
    expect({
      first: await pay(body('"k"')),
      retry: await pay(`\uFEFF ${body('"\\u006b"')}`),
      zipped: await pay(gzipSync(body('"k"')), undefined, { 'content-encoding': 'gzip' }),
      inBoth: await pay(body('"k"'), 'k'),
      otherAmount: await pay(body('"k"', 2)),
      twoKeys: await pay(body('"k"'), 'other'),
      headerAlone: await pay('{}', 'h'),
      longNumbers: [await pay(body('9007199254740993')), await pay(body('9007199254740992'))],
      form: [await pay('payment[key]=f', undefined, form), await pay('payment%5Bkey%5D=f', undefined, form)],
      missing: [await pay('{}'), await pay(body('null')), await pay('not json')],
      bad: [await pay(body('""')), await pay(body('{}')), await pay(body(`"${'k'.repeat(256)}"`))],
    }).toEqual({
      first: 'run 1',
      retry: 'replay 1',
      zipped: 'replay 1',
      inBoth: 'replay 1',
      otherAmount: 'IDEMPOTENCY_KEY_REUSED',
      twoKeys: 'IDEMPOTENCY_KEY_INVALID',
      headerAlone: 'run 2',
      longNumbers: ['run 3', 'run 4'],
      form: ['run 5', 'replay 5'],
      missing: Array(3).fill('IDEMPOTENCY_KEY_REQUIRED'),
      bad: Array(3).fill('IDEMPOTENCY_KEY_INVALID'),
    })
  })

  test('is found in a body that a parser has read', async () => {
    const { guard } = guarded({ keyField: 'idempotency_key' })
    const request = { method: 'POST', url: '/', header() {}, body: () => ({ parsed: { idempotency_key: 'k' } }) }
    const run = await guard.route({}).begin(request, { tenant: 'shop' }, 'POST /')
    await run.cancel()
    expect(run.operation.key).toBe('k')
  })

  test('in optional mode, a body that may hide one does not run unguarded', async () => {
    const { send } = guarded({ keyField, mode: 'optional', limits: { requestBytes: 1000 } })
    expect({
      keyless: await send(undefined, '{}').then(seen),
      large: await send(undefined, body('"k"', '1'.repeat(2000))).then(seen),
      deep: await send(undefined, body('"k"', '['.repeat(300) + ']'.repeat(300))).then(seen),
    }).toEqual({ keyless: 'run 1', large: 'IDEMPOTENCY_REQUEST_TOO_LARGE', deep: 'IDEMPOTENCY_REQUEST_TOO_DEEP' })
  })

  test.each(['', '/', 'payment.key', '/items/*/key'])('keyField %j is refused at the start', (field) => {
    expect(() => guarded({ keyField: field })).toThrow('keyField is')
  })
})

describe('compared headers', () => {
  const compareHeaders = ['Dry-Run', 'Api-Version']
  const version = (value) => ({ 'api-version': value })

  test('are part of the request, and a key keeps the list that it was claimed with', async () => {
    const off = guarded()
    const on = guarded({ compareHeaders, store: off.store })
    await off.send('old', '{}', version('2026-secret'))
    await on.send('new', '{}', version('2026-secret'))
    expect({
      oldWhenOn: await on.send('old', '{}', version('2026-secret')).then(seen),
      newWhenOff: await off.send('new', '{}', version('2026-secret')).then(seen),
      otherVersion: await on.send('new', '{}', version('2027')).then(seen),
      dryRun: await on.send('new', '{}', { ...version('2026-secret'), 'dry-run': '' }).then(seen),
      runs: on.runs.length + off.runs.length,
    }).toEqual({
      oldWhenOn: 'replay 1',
      newWhenOff: 'replay 1',
      otherVersion: 'IDEMPOTENCY_KEY_REUSED',
      dryRun: 'IDEMPOTENCY_KEY_REUSED',
      runs: 2,
    })
    const { rows } = await off.store.list({ limit: 100 })
    expect(rows.map(({ body }) => Buffer.from(body).toString()).join()).not.toContain('secret')
  })

  test.each([
    ['on', [], compareHeaders],
    ['off', compareHeaders, []],
  ])('turned %s, they still stop the retry of a rotated credential', async (_, before, after) => {
    const { guard } = guarded()
    const headers = { 'idempotency-key': 'k', ...version('1') }
    const request = { method: 'POST', url: '/', header: (name) => headers[name], body: () => Buffer.from('{}') }
    const begin = (list, tenant) =>
      guard.route({ compareHeaders: list }).begin(underApiKey(guard, request), { tenant }, 'POST /')
    await (await begin(before, 'key-1')).finish({ status: 201, headers: {}, body: Buffer.from('') }, { by: 'handler' })
    const retry = await begin(after, 'key-2')
    if (retry instanceof Run) await retry.cancel()
    expect(retry.status).toBe(409)
  })

  test.each(['Authorization', 'cookie', 'X-Api-Key', 'X-Signature'])('may not be %s', (name) => {
    expect(() => guarded({ compareHeaders: [name] })).toThrow('a true retry may carry another value')
  })
})

describe('guard.stateOf', () => {
  const byStatus = (_operation, _runs, request) => new Response(null, { status: Number(request.headers.get('status')) })

  test("gives the state of the tenant's own key, and runs nothing", async () => {
    const { guard, send, runs } = guarded({}, byStatus)
    for (const status of [201, 429, 500]) await send(`k${status}`, '{}', { status })
    const stateOf = (key, tenant = 'shop') => guard.stateOf({ tenant, key })
    expect({
      states: await Promise.all(['k201', 'k429', 'k500', 'none', ''].map((key) => stateOf(key))),
      stranger: await stateOf('k201', 'stranger'),
      runs: runs.length,
    }).toEqual({ states: ['completed', 'released', 'unknown', undefined, undefined], stranger: undefined, runs: 3 })
    await expect(guard.stateOf({ key: 'k201' })).rejects.toThrow('needs the tenant')
  })

  test('finds a key from before a namespace or an account header, and not that of another service', async () => {
    const old = guarded({ name: 'pay' })
    await old.send('k', '{}', { account: 'a' })
    const { store } = old
    const renamed = guarded({ store, name: 'pay', namespace: 'n', tenantHeaders: ['account'] })
    await renamed.send('own', '{}', { account: 'a' })
    const ask = ({ guard }, key, account = 'a') => guard.stateOf({ tenant: 'shop', key, headers: { Account: account } })
    expect({
      former: await ask(renamed, 'k'),
      own: await ask(renamed, 'own'),
      otherAccount: await ask(renamed, 'own', 'b'),
      otherNamespace: await ask(guarded({ store, name: 'mail', namespace: 'm' }), 'k'),
      otherService: await ask(guarded({ store, name: 'mail' }), 'k').catch(({ code }) => code),
    }).toEqual({
      former: 'completed',
      own: 'completed',
      otherAccount: undefined,
      otherNamespace: undefined,
      otherService: 'IDEMPOTENCY_OTHER_SERVICE',
    })
  })

  test('speaks of the request that followed a redirect', async () => {
    const { guard, send } = guarded({}, (_operation, runs) =>
      runs.length === 1
        ? new Response(null, { status: 307, headers: { location: '/v2' } })
        : Response.json({}, { status: 500 }),
    )
    await send('k')
    await send('k', undefined, {}, '/v2')
    expect(await guard.stateOf({ tenant: 'shop', key: 'k' })).toBe('unknown')
  })

  test('rejects when the store fails', async () => {
    const { guard } = guarded({ store: intercepted(openMemory(), () => Promise.reject(new Error('down'))) })
    await expect(guard.stateOf({ tenant: 'shop', key: 'k' })).rejects.toThrow('down')
  })
})
