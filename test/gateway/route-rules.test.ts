import { writeFileSync } from 'node:fs'
import { brotliCompressSync, gzipSync } from 'node:zlib'
import { expect, onTestFinished, test } from 'vitest'
import { scratchFolder } from '../../harness/processes.js'
import { loadSettings } from '../../src/gateway/config.js'
import { startGateway } from '../../src/gateway/gateway.js'
import { createKeys, openMemory } from '../../src/index.js'
import { post, silent, startUpstream } from '../support/http.js'

function settingsWith(routes, upstream = 'http://127.0.0.1:3000') {
  const file = `${scratchFolder()}/unavez.yaml`
  writeFileSync(file, `maxResponse: 100KiB\nroutes:\n${routes}`)
  return loadSettings({ upstream, tenant: 'fixed:shop', port: 0 }, {}, file)
}

async function gatewayWith(routes, answer?) {
  const upstream = await startUpstream(answer)
  const store = openMemory()
  const gateway = await startGateway(settingsWith(routes, upstream.url), store, silent)
  onTestFinished(() => gateway.close())
  const keys = createKeys({ store, logger: silent })
  return { url: gateway.url, upstream, keys, stateOf: async (key) => (await keys.get({ tenant: 'shop', key })).state }
}

test('every spelling of a path is one key', async () => {
  const { url, upstream, stateOf } = await gatewayWith('- { route: "PUT /pix/{e2e}/devolucao/:id", keyFromPath: true }')
  const put = (path, headers?, method = 'PUT') => post(url, undefined, undefined, headers, { method, path })
  await put('/pix/E1/devolucao/d1')
  for (const path of [
    '/pix/E1/devolucao/d1',
    '//PIX/E1/Devolucao/d1/',
    '/pix/%451/%64evolucao/d%31',
    '/pix/x/../E1/./devolucao/d1;jsessionid=1',
    '/pix/E1/devolucao/d1.json',
    '/pix%2FE1%2Fdevolucao%2Fd1',
    '/pix\\E1\\devolucao\\d1',
  ])
    expect([path, (await put(path)).replayed]).toEqual([path, true])
  expect((await put('/pix/E1/devolucao/d1', { 'idempotency-key': 'other' })).replayed).toBe(true)
  expect((await put('/pix/E1/devolucao/d1', { 'x-http-method-override': 'PUT' }, 'POST')).replayed).toBe(true)
  expect([upstream.calls.length, await stateOf('PUT /pix/E1/devolucao/d1')]).toEqual([1, 'completed'])
  for (const id of ['D1', 'd1.5', 'd%2F1']) await put(`/pix/E1/devolucao/${id}`)
  expect(upstream.calls.length).toBe(4)
})

test('an order is paid once on its route, in JSON or a form', async () => {
  const routes = '- { route: POST /pay, unique: /order_id }\n- { route: POST /refund, unique: order_id }'
  const { url, upstream } = await gatewayWith(routes)
  const form = { 'content-type': 'application/x-www-form-urlencoded' }
  expect([
    await post(`${url}/pay`, 'a', '{"order_id":7}'),
    await post(`${url}/pay`, 'b', '{ "order_id": 7 }'),
    await post(`${url}/PAY/`, 'c', 'order_id=7', form),
    await post(`${url}/pay`, 'd', '{}'),
    await post(`${url}/refund`, 'e', '{"order_id":7}'),
  ]).toMatchObject([
    { status: 201, replayed: false },
    { status: 201, replayed: true },
    { status: 409, code: 'IDEMPOTENCY_DUPLICATE' },
    { status: 400, text: expect.stringContaining('/order_id') },
    { status: 201, replayed: false },
  ])
  expect(upstream.calls).toHaveLength(2)
})

const RULES = `
- route: POST /pay
  classify:
    - { pointer: /status, equals: [processing, pending], outcome: unknown }
    - { pointer: /error/code, equals: [05, 704, 9007199254740993], outcome: not-executed }
    - { pointer: paid, equals: true, outcome: executed }
- route: POST /frees
  classify: [{ pointer: /status, equals: [refused], outcome: not-executed }]
`

test('rules on the body decide the key', async () => {
  const padded = (size) => JSON.stringify({ status: 'refused', text: 'x'.repeat(size) })
  const cases = [
    ['unknown', 200, '{"status":"processing"}'],
    ['unknown', 200, '\ufeff {"status":"p\\u0065nding"}\r\n'],
    ['unknown', 200, '{"error":{"code":704},"status":"pending"}'],
    ['unknown', 200, gzipSync('{"status":"processing"}'), 'gzip'],
    ['unknown', 200, brotliCompressSync('{"status":"processing"}'), 'br'],
    ['completed', 200, '{"status":"paid","was":{"status":"processing"}}'],
    ['completed', 204, ''],
    ['completed', 500, '{"paid":true}'],
    ['released', 500, '{"error":{"code":"05"}}'],
    ['released', 200, '{"error":{"code":"704"}}'],
    ['released', 200, '{"error":{"code":9007199254740993}}'],
    ['completed', 200, '{"error":{"code":9007199254740992}}'],
    ['completed', 200, '{"error":{"code":5}}'],
    ['released', 429, '{}'],
    ['unknown', 429, '<html>'],
    ['unknown', 429, '{}', 'zstd'],
    ['unknown', 200, '{"status":"proc'],
    ['released', 200, padded(50_000), undefined, '/frees'],
    ['completed', 200, padded(200_000), undefined, '/frees'],
    ['unknown', 429, gzipSync(padded(200_000)), 'gzip', '/frees'],
  ]
  const { url, stateOf, keys } = await gatewayWith(RULES, (_req, res, { key }) => {
    const [, status, body, coding] = cases[key]
    res.writeHead(status, coding && { 'content-encoding': coding }).end(body)
  })
  for (const [key, [state, status, , , path = '/pay']] of cases.entries()) {
    const response = await fetch(url + path, { method: 'POST', headers: { 'idempotency-key': `${key}` } })
    await response.body?.cancel()
    expect([key, response.status, await stateOf(`${key}`)]).toEqual([key, status, state])
  }

  const verdict = { outcome: 'executed', response: { status: 200, body: 'paid' } }
  await keys.resolve({ tenant: 'shop', key: '0' }, verdict, { by: 'Ana', reason: 'asked' })
  expect(await (await fetch(`${url}/pay`, { method: 'POST', headers: { 'idempotency-key': '0' } })).text()).toBe('paid')
})

test.each([
  ['keyFromPath: true', /routes\[0\].keyFromPath .* needs the caller's id in the path/],
  ['classify: [{ pointer: /status, equals: [], outcome: unknown }]', /classify\[0\].equals .* write the values/],
  [
    'classify: [{ pointer: /status, equals: [a], outcome: held }]',
    /outcome .* write executed, not-executed or unknown/,
  ],
  ['classify: [{ pointer: a.b, equals: [a], outcome: unknown }]', /pointer .* a JSON pointer such as \/status/],
])('a route with %s is refused', (setting, message) => {
  expect(() => settingsWith(`- { route: POST /pay, ${setting} }`)).toThrow(message)
})
