import { expect, test } from 'vitest'
import { relocated } from '../../src/gateway/reply.js'
import { bearer, fleetFor, startApi, summary } from '../support/gateway.js'
import { post } from '../support/http.js'

test.each([
  ['http://127.0.0.1:3000', 'http://127.0.0.1:3000/pay?a=%2F#b', '/pay?a=%2F#b'],
  ['http://127.0.0.1:3000', 'HTTPS://localhost:3000', '/'],
  ['http://127.0.0.1:3000', '//127.0.0.1:3000?a', '/?a'],
  ['http://127.0.0.1:3000', 'http://api.test:3000/pay', '/pay'],
  ['http://127.0.0.1:3000', 'http://127.0.0.1:3000//other.test/', '/.//other.test/'],
  ['http://127.0.0.1:3000', 'http://127.0.0.1:3001/pay', 'http://127.0.0.1:3001/pay'],
  ['http://127.0.0.1:3000', 'http://[broken/', 'http://[broken/'],
  ['http://inner', 'http://inner:80/pay', '/pay'],
  ['http://api.test', 'https://api.test/pay', 'https://api.test/pay'],
  ['http://inner/v1/', 'http://inner/v1/pay', '/pay'],
  ['http://inner/v1', '/v1?a', '/?a'],
  ['http://inner/v1', '/v1/v1/pay', '/./v1/pay'],
  ['http://inner/v1', '/v10/pay', '/v10/pay'],
  ['http://inner/v1', 'v1/pay', 'v1/pay'],
  ['http://inner/v1', 'https://api.test/v1/pay', 'https://api.test/pay'],
  ['http://inner/v1', 'https://bank.test/v1/pay', 'https://bank.test/v1/pay'],
])('from %s, the location %s becomes %s, and stays so', (upstream, location, expected) => {
  const url = new URL(upstream)
  const relocate = (headers) =>
    relocated(headers, { headers: { host: 'api.test' } }, { url, prefix: url.pathname.replace(/\/$/, '') })
  const once = relocate({ location, 'content-location': location })
  expect(once).toEqual({ location: expected, 'content-location': expected })
  expect(relocate(once)).toEqual(once)
})

/** Sends a path with a last slash to the one without, by the Host that it was given. */
const redirectingApi = () =>
  startApi(
    (req, res) =>
      req.url.endsWith('/') &&
      res.writeHead(307, { location: `http://${req.headers.host}${req.url.slice(0, -1)}` }).end(),
  )

async function payFollowing(url) {
  const response = await fetch(`${url}/pay/`, { method: 'POST', headers: { 'idempotency-key': 'k' }, body: '{}' })
  return { status: response.status, url: response.url, text: await response.text() }
}

test.each([
  ['', ''],
  ['', ' --preserve-host'],
  ['/api', ''],
  ['/api', ' --preserve-host'],
])('a caller that follows a 307 from an upstream at "%s"%s stays behind the guard', async (prefix, flag) => {
  const api = await redirectingApi()
  const { url } = await fleetFor(api.url + prefix).start(`--tenant fixed:shop${flag}`)
  const paid = { status: 201, url: `${url}/pay`, text: '1' }
  expect({ first: await payFollowing(url), retry: await payFollowing(url) }).toEqual({ first: paid, retry: paid })
  expect((await fetch(`${url}/list/`)).url).toBe(`${url}/list`)
})

test('the replay of a response that version 0.1.0 stored names the gateway', async () => {
  const api = await startApi((req, res) => res.writeHead(201, { location: `http://${req.headers.host}/api/1` }).end())
  const { start, startReleased } = fleetFor(`${api.url}/api`)
  const locationAt = async ({ url }) => (await post(`${url}/pay`, 'k')).headers.location
  expect({
    stored: await locationAt(await startReleased('--tenant fixed:shop')),
    replayed: await locationAt(await start('--tenant fixed:shop')),
  }).toEqual({ stored: `${api.url}/api/1`, replayed: '/1' })
})

test('a 308 to the same path on another host is followed, and the payment runs once', async () => {
  const moves = { 'a.test/pay/': '/pay', 'a.test/pay': 'https://b.test/pay', 'b.test/pay': 'http://c.test/pay' }
  const api = await startApi((req, res) => {
    const location = moves[new URL(`https://${req.headers['x-forwarded-host']}`).host + req.url]
    return location && res.writeHead(308, { location }).end()
  })
  const { url } = await fleetFor(api.url).start('--tenant api-key:Authorization')
  const send = async (key, host, path = '/pay', token = 'old') => {
    const answer = await post(url + path, key, undefined, { host, ...bearer(token) })
    return answer.headers.location ?? summary(answer)
  }
  const follow = async (key) => [await send(key, 'a.test'), await send(key, 'B.test:443'), await send(key, 'c.test')]
  const hops = ['https://b.test/pay', 'http://c.test/pay']
  expect({
    first: await follow('k'),
    retry: await follow('k'),
    otherHost: await send('k', 'd.test'),
    rotated: await send('k', 'c.test', '/pay', 'new'),
    afterAnotherPath: [await send('n', 'a.test', '/pay/'), ...(await follow('n'))],
    runs: api.payments.length,
  }).toEqual({
    first: [...hops, 'run 1'],
    retry: [...hops, 'replay 1'],
    otherHost: 'https://b.test/pay',
    rotated: 409,
    afterAnotherPath: ['/pay', ...hops, 'run 2'],
    runs: 2,
  })
})
