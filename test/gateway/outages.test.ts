import { afterEach, describe, expect, test, vi } from 'vitest'
import { Health } from '../../src/gateway/outages.js'
import { fleetFor, startApi } from '../support/gateway.js'
import { latch, post, serve, startGateway, unavez } from '../support/http.js'

/** An ingress. `statusOf(req)` gives its answer, and `payments` has the key of each POST that it got. */
async function behindIngress(statusOf, flags = []) {
  const [payments, probes] = [[], []]
  const ingress = await serve(async (req, res) => {
    if (req.method === 'POST') payments.push(req.headers['idempotency-key'])
    else probes.push(req)
    res.writeHead(await statusOf(req.resume())).end()
  })
  const gateway = await startGateway(ingress.url, ['--admin-port', '0', ...flags])
  const send = (key, path = '/pay', headers = {}) => post(gateway.url + path, key, undefined, headers)
  return {
    gateway,
    payments,
    probes,
    send,
    pay: (...args) => send(...args).then(({ code, status, replayed }) => code ?? (replayed ? 'replay' : status)),
    metrics: async () => (await fetch(`${gateway.admin}/metrics`)).text(),
    async states() {
      const { stdout } = await unavez(['keys', 'list', '--json', '--store', gateway.store])
      return Object.fromEntries(JSON.parse(stdout).map(({ key, state }) => [key, state]))
    },
  }
}

test('an outage strands only what was in flight; replays go on, and the gateway resumes by itself', async () => {
  let isDown = false
  const [inFlight, probeIsOut, probeMayEnd] = [latch(), latch(), latch()]
  const { pay, send, payments, probes, states, metrics, gateway } = await behindIngress(async (req) => {
    if (!isDown) return 201
    if (req.method === 'POST') {
      if (payments.length === 4) inFlight.open()
      await inFlight
    } else {
      probeIsOut.open()
      await probeMayEnd
    }
    return 502
  })
  await pay('paid')
  isDown = true
  const credentials = { authorization: 'Bearer secret', cookie: 'secret' }
  const first = Promise.all(['a', 'b', 'c'].map((key) => pay(key, '/pay?token=secret', credentials)))
  await probeIsOut
  const duringProbe = Promise.all(Array.from({ length: 30 }, (_, n) => pay(`probe-${n}`, `/${'r'.repeat(n)}`)))
  // This needs no probe, and arrives after those requests.
  await send('too-large-a-head', '/pay', { large: 'x'.repeat(20_000) })
  probeMayEnd.open()
  expect(await first).toEqual([502, 502, 502])
  expect(new Set(await duringProbe)).toEqual(new Set(['UPSTREAM_UNAVAILABLE']))

  expect(await send('later')).toMatchObject({ status: 503, headers: { 'retry-after': '1' } })
  expect({ paid: await pay('paid'), reused: await pay('paid', '/other') }).toEqual({
    paid: 'replay',
    reused: 'IDEMPOTENCY_KEY_REUSED',
  })
  expect(await states()).toEqual({ paid: 'completed', a: 'unknown', b: 'unknown', c: 'unknown' })
  expect(await metrics()).toContain('unavez_upstream_down 1')
  expect(JSON.stringify(probes.map(({ url, headers }) => [url, headers]))).not.toContain('secret')

  isDown = false
  await gateway.process.printed(/upstream is down[\s\S]*upstream is back/)
  expect({ later: await pay('later'), sent: payments.length }).toEqual({ later: 201, sent: 5 })
  expect(await metrics()).toContain('unavez_upstream_down 0')
})

test('a route that keeps failing stops nothing while the probe gets any answer of an API', async () => {
  let root
  const { pay } = await behindIngress(({ url }) => ({ '/broken': 503, '/': root })[url] ?? 201)
  for (root of [200, 302, 401, 404, 501]) {
    const broken = [await pay(`${root}-a`, '/broken'), await pay(`${root}-b`, '/broken')]
    expect({ broken, other: await pay(`${root}-c`) }).toEqual({ broken: [503, 503], other: 201 })
  }
})

test("with the probe's own backend down, the routes of another backend go on", async () => {
  const { pay, payments } = await behindIngress(({ url }) => (url.startsWith('/payouts') ? 201 : 503))
  expect({
    first: await pay('a', '/charges/1'),
    sameRoute: await pay('b', '/charges/2'),
    sameBackend: await pay('c', '/refunds'),
    otherBackend: await Promise.all(['d', 'e', 'f'].map((key, n) => pay(key, `/payouts/${n}`))),
  }).toEqual({
    first: 503,
    sameRoute: 'UPSTREAM_UNAVAILABLE',
    sameBackend: 'UPSTREAM_UNAVAILABLE',
    otherBackend: [201, 201, 201],
  })
  expect(payments.sort()).toEqual(['a', 'd', 'e', 'f'])
})

test('each host has its own health, which is asked at the given path', async () => {
  const { pay, probes } = await behindIngress(
    ({ headers }) => (headers.host === 'a.test' ? 503 : 201),
    ['--preserve-host', '--upstream-health', '/healthz'],
  )
  expect({
    first: await pay('a', '/pay', { host: 'a.test' }),
    second: await pay('b', '/pay', { host: 'a.test' }),
    otherHost: await pay('c', '/pay', { host: 'b.test' }),
  }).toEqual({ first: 503, second: 'UPSTREAM_UNAVAILABLE', otherHost: 201 })
  expect(probes[0]).toMatchObject({ method: 'GET', url: '/healthz', headers: { host: 'a.test' } })
})

test("a key under its tenant's previous name replays in an outage too", async () => {
  let isDown = false
  const api = await startApi((_req, res) => isDown && res.writeHead(503).end())
  const fleet = fleetFor(api.url)
  const before = await fleet.start('--tenant fixed:old')
  await before.pay('k')
  await before.process.terminate()
  const { pay, send } = await fleet.start('--tenant fixed:new --previous-tenant fixed:old')
  await pay('new')
  isDown = true
  await pay('stranded')
  expect({ fresh: (await send('fresh')).code, old: await pay('k') }).toEqual({
    fresh: 'UPSTREAM_UNAVAILABLE',
    old: 'replay 1',
  })
})

describe('on a clock that the test moves', () => {
  afterEach(() => void vi.useRealTimers())

  /** A request every 20 ms, to each of `routes` in turn. It gives what was sent, and what was refused. */
  async function load(seconds, routes, probes, statusOf) {
    vi.useFakeTimers()
    const health = new Health(probes, () => {})
    const counts = { failed: 0, served: 0, refused: 0 }
    for (let count = 0; count < 50 * seconds; count++) {
      const destination = { route: `POST /${count % routes}`, path: '/', routing: {} }
      const report = (await health.mayPass(destination)) && (await health.pass(destination))
      const status = statusOf(count, destination.route)
      if (report) report(status)
      counts[report ? (status < 500 ? 'served' : 'failed') : 'refused']++
      await vi.advanceTimersByTimeAsync(20)
    }
    health.close()
    return counts
  }
  const misleading = { ofHealth: async () => 'it answered 503', ofRoute: async () => undefined }

  test.each([1, 50])(
    'an ingress that answers for %i routes that are down costs few keys in a minute',
    async (routes) => {
      const { failed } = await load(60, routes, misleading, () => 502)
      expect(failed - 1).toBeLessThanOrEqual(7)
    },
  )

  test('a probe that never passes does not keep a healthy route closed', async () => {
    const counts = await load(20, 1, misleading, (count) => (count % 100 === 0 ? 503 : 201))
    expect(counts.failed).toBe(10)
    // Only the first failure closes it, for a second.
    expect(counts.refused).toBeLessThanOrEqual(50)
  })

  test("one route's failed trials leave the others open", async () => {
    const counts = await load(60, 3, misleading, (_count, route) => (route === 'POST /0' ? 503 : 201))
    expect(counts.served).toBe(2000)
  })

  test('a route that fails by itself makes only its own requests wait for a slow probe', async () => {
    const answers = [latch(), latch()]
    const pending = [...answers]
    const health = new Health({ ofHealth: () => pending.shift() }, () => {})
    const [broken, other] = ['broken', 'other'].map((route) => ({ route, path: '/', routing: {} }))
    const waits = (destination) => Promise.race([health.mayPass(destination).then(() => false), turnEnds()])
    const turnEnds = () => new Promise((resolve) => setImmediate(resolve, true))

    health.noteAnswer(broken, 503)
    const otherAtFirst = await waits(other)
    answers[0].open()
    await turnEnds()
    health.noteAnswer(broken, 503)
    expect({ otherAtFirst, other: await waits(other), broken: await waits(broken) }).toEqual({
      otherAtFirst: true,
      other: false,
      broken: true,
    })
  })
})
