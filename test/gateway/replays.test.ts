import { gzipSync } from 'node:zlib'
import { expect, onTestFinished, test } from 'vitest'
import { has } from '../../harness/programs.js'
import { launchBrowser } from '../support/browser.js'
import { post, serve, startGateway, startUpstream } from '../support/http.js'

/** An API that lets pages from `origins` read its answers. */
async function sharedWith(origins, flags = []) {
  const upstream = await startUpstream((req, res) => {
    const { origin } = req.headers
    if (origins.includes(origin)) {
      res.setHeader('access-control-allow-origin', origin).setHeader('access-control-allow-credentials', 'true')
    }
    if (req.method === 'OPTIONS') {
      return res.writeHead(204, { 'access-control-allow-headers': 'idempotency-key, content-type' }).end()
    }
    if (req.headers['idempotency-key'] === 'broken') return res.destroy()
    const ofTheExchange = { 'x-request-id': req.headers['x-request-id'] ?? '', 'x-ratelimit-remaining': '9' }
    res
      .writeHead(201, { ...ofTheExchange, 'access-control-expose-headers': 'X-Receipt', 'x-receipt': 'r1' })
      .end('paid')
  })
  const { url } = await startGateway(upstream.url, flags)
  return { upstream, url: `${url}/pay` }
}

test('a body that is gzipped anew replays, in a coding that the retry accepts, within the limit', async () => {
  const upstream = await startUpstream((_req, res) =>
    res.writeHead(201, { 'content-encoding': 'gzip' }).end(gzipSync('paid')),
  )
  const { url } = await startGateway(upstream.url, ['--max-request', '4KiB'])
  const send = (key, json, level, accepted) =>
    post(url, key, gzipSync(json, { level }), { 'content-encoding': 'gzip', 'accept-encoding': accepted })
  await send('k', '{"amount":100}', 0, 'gzip')
  const retry = await send('k', '{"amount":100}', 9, 'identity')
  expect(retry).toMatchObject({ status: 201, replayed: true, text: 'paid' })
  expect(retry.headers['content-encoding']).toBeUndefined()
  expect((await send('large', `"${'x'.repeat(100_000)}"`, 9, 'gzip')).status).toBe(413)
  expect(upstream.calls.map(({ body }) => body)).toEqual([gzipSync('{"amount":100}', { level: 0 })])
})

test("a replay has the CORS headers of its own origin, and nothing of the first exchange's", async () => {
  const { url, upstream } = await sharedWith(['https://a.test', 'https://b.test'])
  const from = async (origin) =>
    (await post(url, 'k', undefined, { origin, 'x-request-id': `id-${origin}`, authorization: 'Bearer t' })).headers
  const corsOf = (headers) => Object.keys(headers).filter((name) => name.startsWith('access-control-'))
  await from('https://a.test')

  const allowed = await from('https://b.test')
  expect(allowed).toMatchObject({ 'access-control-allow-origin': 'https://b.test', vary: 'Origin' })
  expect(allowed['x-request-id']).not.toBe('id-https://a.test')
  expect(allowed['x-ratelimit-remaining']).toBeUndefined()
  expect({ stranger: corsOf(await from('https://c.test')), none: corsOf(await from(undefined)) }).toEqual({
    stranger: [],
    none: [],
  })
  const preflights = upstream.calls.filter(({ method }) => method === 'OPTIONS')
  expect(preflights.map(({ headers }) => headers.authorization)).toEqual([undefined, undefined])

  upstream.server.close().closeAllConnections()
  expect((await from('https://a.test'))['access-control-allow-origin']).toBe('https://a.test')
  expect(await post(url, 'other', undefined, { origin: 'https://b.test' })).toMatchObject({
    status: 502,
    headers: { 'access-control-allow-origin': 'https://b.test' },
  })
})

test.skipIf(!has('chromium'))('a page reads replays and refusals only if the upstream allows its origin', async () => {
  const [shop, app, stranger] = await Promise.all([1, 2, 3].map(() => serve((_req, res) => res.end('page'))))
  const { url, upstream } = await sharedWith([shop.url, app.url])
  const browser = await launchBrowser()
  onTestFinished(() => browser.close())
  const page = await browser.newPage()
  const pay = (key, body = 'a') =>
    page.evaluate(
      ([url, key, body]) =>
        fetch(url, {
          method: 'POST',
          body,
          credentials: 'include',
          headers: key ? { 'idempotency-key': key } : {},
        }).then(
          ({ status, headers }) => ({
            status,
            replayed: headers.get('idempotent-replayed'),
            receipt: headers.get('x-receipt'),
            held: headers.get('idempotency-status'),
          }),
          () => 'blocked',
        ),
      [url, key, body],
    )

  await page.goto(shop.url)
  expect(await pay('k')).toMatchObject({ status: 201, replayed: null })
  await page.goto(app.url)
  expect({
    replay: await pay('k'),
    reused: await pay('k', 'b'),
    broken: await pay('broken'),
    keyless: await pay(''),
  }).toMatchObject({
    replay: { status: 201, replayed: 'true', receipt: 'r1' },
    reused: { status: 422 },
    broken: { status: 502, held: 'unknown' },
    keyless: { status: 400 },
  })
  await page.goto(stranger.url)
  // A request with no key needs no preflight, so only the answer's own headers keep it from the page.
  expect({ replay: await pay('k'), keyless: await pay(''), runs: upstream.runs('k') }).toEqual({
    replay: 'blocked',
    keyless: 'blocked',
    runs: 1,
  })
})
