import { afterEach, describe, expect, test, vi } from 'vitest'
import { until } from '../../harness/processes.js'
import { Breaker } from '../../src/gateway/breaker.js'
import { fleetFor } from '../support/gateway.js'
import { latch, post, serve, startGateway, unavez } from '../support/http.js'

/** An ingress. `statusOf(req)` gives its answer, and `payments` has the key of each POST that it got. */
async function behindIngress(statusOf, flags = []) {
  const [payments, probes] = [[], []]
  const handler = async (req, res) => {
    if (req.method === 'POST') payments.push(req.headers['idempotency-key'])
    else probes.push(req)
    res.writeHead(await statusOf(req.resume())).end()
  }
  const ingress = await serve(handler, handler)
  const gateway = await startGateway(ingress.url, ['--admin-port', '0', ...flags])
  if (!flags.includes('--preserve-host')) await until('the first check has come', () => probes.length)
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

const BY_TENANT = ['--tenant', 'header:x-tenant']
const from = (tenant) => ['/pay', { 'x-tenant': tenant }]

test('a check that has never passed stops nobody, and the log says what to set', async () => {
  const { pay, metrics, gateway } = await behindIngress(
    ({ url, headers }) => (url === '/' ? 500 : headers['x-tenant'] === 'well' ? 201 : 503),
    BY_TENANT,
  )
  for (const round of ['a', 'b', 'c']) {
    const answers = []
    for (const tenant of ['ill', 'ill-too', 'well']) answers.push(await pay(round, ...from(tenant)))
    expect(answers).toEqual([503, 503, 201])
  }
  expect(await metrics()).toContain('unavez_upstream_down 0')
  await gateway.process.printed(/set --upstream-health/)
})

test("one tenant's failures stop only its own payments, and a second tenant's stop all", async () => {
  let isDown = false
  const { pay } = await behindIngress(() => (isDown ? 503 : 201), BY_TENANT)
  isDown = true
  const answers = []
  for (const tenant of ['a', 'a', 'b', 'b', 'c']) answers.push(await pay(`${answers.length}`, ...from(tenant)))
  expect(answers).toEqual([503, 'UPSTREAM_UNAVAILABLE', 503, 'UPSTREAM_UNAVAILABLE', 'UPSTREAM_UNAVAILABLE'])
})

test("with the check's own backend down, another tenant's payment ends the outage", async () => {
  let root = 200
  const { pay, metrics } = await behindIngress(
    ({ url, headers }) => (url === '/' ? root : headers['x-tenant'] === 'well' ? 201 : 503),
    BY_TENANT,
  )
  root = 500
  const answers = []
  for (const tenant of ['ill', 'ill', 'well', 'ill', 'well'])
    answers.push(await pay(`${answers.length}`, ...from(tenant)))
  expect(answers).toEqual([503, 'UPSTREAM_UNAVAILABLE', 201, 503, 201])
  expect(await metrics()).toContain('unavez_upstream_down 0')
})

test('each host has its own breaker, whose check is asked at the given path', async () => {
  let down
  const { pay, probes } = await behindIngress(
    ({ headers }) => (headers.host === down ? 503 : 201),
    ['--preserve-host', '--upstream-health', '/healthz'],
  )
  for (const host of ['a.test', 'b.test']) await pay(host, '/pay', { host })
  down = 'a.test'
  expect({
    first: await pay('a', '/pay', { host: 'a.test' }),
    second: await pay('b', '/pay', { host: 'a.test' }),
    otherHost: await pay('c', '/pay', { host: 'b.test' }),
  }).toEqual({ first: 503, second: 'UPSTREAM_UNAVAILABLE', otherHost: 201 })
  expect(probes[0]).toMatchObject({ method: 'GET', url: '/healthz', headers: { host: 'a.test' } })
})

test("a key under its tenant's previous name replays in an outage too", async () => {
  let isDown = false
  const handler = (_req, res) => res.writeHead(isDown ? 503 : 201).end('1')
  const fleet = fleetFor((await serve(handler, handler)).url)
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

  /** A payment every 20 ms, to `routes` paths in turn. `checkAt` and `statusAt` get the time in seconds. */
  async function load(seconds, { checkAt, statusAt, pathFailure = undefined, routes = 1 }) {
    vi.useFakeTimers()
    let now = 0
    const counts = { failed: 0, served: 0, refused: 0, checks: 0 }
    const breaker = new Breaker({
      async check() {
        counts.checks++
        return checkAt(now) ? undefined : 'it answered 503'
      },
      checkPath: async () => pathFailure,
      onChange() {},
      onUseless() {},
    })
    for (let count = 1; count <= 50 * seconds; count++) {
      await vi.advanceTimersByTimeAsync(20)
      now = count / 50
      const target = { path: `/${count % routes}`, headers: {} }
      const report = (await breaker.mayClaim('shop', target)) && (await breaker.pass('shop', target))
      if (report) report(statusAt(now))
      counts[report ? (statusAt(now) < 500 ? 'served' : 'failed') : 'refused']++
    }
    breaker.stop()
    return counts
  }
  const onlyAtFirst = (now) => now === 0

  test('a healthy API is checked once', async () => {
    expect(await load(60, { checkAt: () => true, statusAt: () => 201 })).toMatchObject({ checks: 1, served: 3000 })
  })

  test('an outage costs no trial', async () => {
    const down = { checkAt: onlyAtFirst, statusAt: () => 502, pathFailure: 'it answered 502' }
    expect((await load(60, down)).failed).toBe(1)
  })

  test.each([1, 50])(
    'an ingress that answers for %i paths that are down costs 3 trials in a minute',
    async (routes) => {
      expect((await load(60, { checkAt: onlyAtFirst, statusAt: () => 502, routes })).failed).toBe(1 + 3)
    },
  )

  test('a check that stops passing keeps a healthy API closed once, for a second', async () => {
    const counts = await load(20, { checkAt: onlyAtFirst, statusAt: (now) => (now % 2 === 0 ? 503 : 201) })
    expect(counts.failed).toBe(10)
    expect(counts.refused).toBeLessThanOrEqual(50)
  })

  test('an API that starts after the gateway is checked again, so its outage is seen', async () => {
    const isUp = (now) => now >= 1 && now < 2
    const api = { checkAt: isUp, statusAt: (now) => (isUp(now) ? 201 : 502), pathFailure: 'it answered 502' }
    expect(await load(10, api)).toMatchObject({ failed: 49 + 1, served: 50 })
  })
})
