import { expect, onTestFinished, test } from 'vitest'
import { has } from '../../harness/programs.js'
import { loadSettings } from '../../src/gateway/config.js'
import { launchBrowser } from '../support/browser.js'
import { post, serve, startGateway } from '../support/http.js'

test('an origin is taken as people type it, and one with a path is refused', () => {
  const read = (corsOrigin) => loadSettings({ upstream: 'http://a', tenant: 'fixed:a', corsOrigin }, {}).corsOrigins
  expect(read(['https://Shop.test:443/', 'capacitor://localhost, *'])).toEqual([
    'https://shop.test',
    'capacitor://localhost',
    '*',
  ])
  for (const wrong of ['shop.test', 'https://shop.test/pay', 'https://*.shop.test', 'null']) {
    expect(() => read([wrong])).toThrow(/--cors-origin is .*: write an origin/)
  }
})

test.skipIf(!has('chromium'))("a page can send its key, ask for its state, and read an outage's answers", async () => {
  const [shop, listed, stranger] = await Promise.all([1, 2, 3].map(() => serve((_req, res) => res.end('page'))))
  let isDown = false
  // This API has never heard of keys, and has CORS only on its own routes.
  const api = (req, res) => {
    req.resume()
    if (isDown) return res.writeHead(502).end()
    if (!req.url.startsWith('/pay') || req.headers.origin !== shop.url) return res.writeHead(404).end()
    const allowed = { 'access-control-allow-headers': 'authorization', 'access-control-max-age': '0' }
    const status = req.method === 'OPTIONS' ? 204 : req.url === '/pay/fails' ? 500 : 201
    res.writeHead(status, { 'access-control-allow-origin': shop.url, ...allowed }).end()
  }
  const { url } = await startGateway((await serve(api, api)).url, ['--cors-origin', listed.url])
  const browser = await launchBrowser()
  onTestFinished(() => browser.close())
  const page = await browser.newPage()
  const send = (method, path, headers) =>
    page.evaluate(
      ([url, options]) =>
        fetch(url, options).then(
          ({ status, headers }) =>
            [status, ...['idempotency-status', 'idempotent-replayed', 'retry-after'].map((name) => headers.get(name))]
              .filter(Boolean)
              .join(' '),
          () => 'blocked',
        ),
      [url + path, { method, headers }],
    )
  const pay = (key, path = '/pay') => send('POST', path, { authorization: 'Bearer t', 'idempotency-key': key })
  const stateOf = (key) => send('GET', `/.well-known/idempotency-keys/${key}`, { authorization: 'Bearer t' })

  await page.goto(shop.url)
  expect({
    first: await pay('k'),
    held: await pay('fails', '/pay/fails'),
    state: await stateOf('k'),
    noState: await stateOf('none'),
  }).toEqual({ first: '201', held: '500 unknown', state: '200', noState: '404' })

  isDown = true
  expect({
    met: await pay('met'),
    refused: await pay('later'),
    replay: await pay('k'),
    neverAllowed: await pay('other', '/admin'),
    keyless: await send('POST', '/elsewhere'),
  }).toEqual({ met: '502 unknown', refused: '503 1', replay: '201 true', neverAllowed: 'blocked', keyless: '400' })

  await page.goto(listed.url)
  expect({ refused: await pay('new', '/pay/1'), state: await stateOf('k') }).toEqual({ refused: '503 1', state: '200' })
  await page.goto(stranger.url)
  expect([await pay('k'), await stateOf('k'), await send('POST', '/pay')]).toEqual(['blocked', 'blocked', 'blocked'])

  const unparsed = await post(url, 'k', '', { large: 'x'.repeat(20_000) })
  expect(unparsed).toMatchObject({ status: 431, headers: { 'access-control-allow-origin': '*' } })
})

test('in observe mode, an outage and a preflight look as they would without the gateway', async () => {
  let status = 204
  const upstream = await serve((req, res) => {
    req.resume()
    res.writeHead(status, { 'access-control-allow-origin': '*' }).end()
  })
  const gateway = await startGateway(upstream.url, ['--mode', 'observe', '--cors-origin', '*', '--access-log'])
  const asking = {
    origin: 'https://shop.test',
    'access-control-request-method': 'POST',
    'access-control-request-headers': 'idempotency-key',
  }
  const preflight = () => post(gateway.url, undefined, '', asking, { method: 'OPTIONS' })
  expect((await preflight()).headers['access-control-allow-headers']).toBeUndefined()
  status = 502
  expect({
    first: (await post(gateway.url, 'a')).status,
    second: (await post(gateway.url, 'b')).status,
    preflight: (await preflight()).status,
  }).toEqual({ first: 502, second: 502, preflight: 502 })
  expect(await gateway.process.printed(/"key":"b".*"answer":"(\w+)"/)).toBe('observed')
})
