import { createHash } from 'node:crypto'
import { readFileSync } from 'node:fs'
import { buffer } from 'node:stream/consumers'
import fc from 'fast-check'
import { describe, expect, onTestFinished, test, vi } from 'vitest'
import { PaymentsClient } from '../apps/payments/client.js'
import { lossy, startLink } from '../harness/link.js'
import { bookAt } from '../harness/payments.js'
import { freePort, ROOT, until } from '../harness/processes.js'
import { has } from '../harness/programs.js'
import { Random } from '../harness/random.js'
import { createFetch, keyFor, UnavailableError, UnknownOutcomeError } from '../src/client/index.js'
import { retryAfterMs } from '../src/client/reading.js'
import { launchBrowser } from './support/browser.js'
import { latch, serve } from './support/http.js'
import { LONG } from './support/long.js'
import { startDeployment } from './support/payments.js'

const RESET = (res) => res.socket.resetAndDestroy()
const HANG = () => {}
const HALF = (res) => res.writeHead(201, { 'content-length': 9 }).write('half', () => res.destroy())
const answer =
  (status, code?, headers = {}) =>
  (res) =>
    res.writeHead(status, headers).end(JSON.stringify({ code }))
const REPLAY = answer(201, undefined, { 'idempotent-replayed': 'true' })

/** A server that follows the script, and repeats its last step. */
async function scripted(...script) {
  const seen = []
  const { url } = await serve(async (req, res) => {
    seen.push({ headers: req.headers, key: req.headers['idempotency-key'], body: `${await buffer(req)}` })
    script[Math.min(seen.length, script.length) - 1](res)
  })
  const pay = createFetch({ backoffMs: 1, maxAttempts: 3 })
  return { seen, url, pay, call: (init = {}) => pay(url, { method: 'POST', body: '{}', ...init }) }
}

const endingOf = (call) =>
  call.then(
    ({ ending, status, replayed }) => `${ending} ${status}${replayed ? ' replayed' : ''}`,
    ({ name }) => name,
  )

test.each([
  ['a success', [answer(201)], 'answer 201', 1],
  ['a reset', [RESET, REPLAY], 'answer 201 replayed', 2],
  ['half a body', [HALF, REPLAY], 'answer 201 replayed', 2],
  ...[408, 429, 500, 503].map((status) => [`a ${status}`, [answer(status), answer(201)], 'answer 201', 2]),
  ['in flight', [answer(409, 'IDEMPOTENCY_IN_FLIGHT'), REPLAY], 'answer 201 replayed', 2],
  ['a 400', [answer(400)], 'rejection 400', 1],
  ['a reused key', [answer(422, 'IDEMPOTENCY_KEY_REUSED')], 'rejection 422', 1],
  ['an order that another key has', [answer(409, 'IDEMPOTENCY_DUPLICATE')], 'rejection 409', 1],
  ['a cancelled key', [answer(409, 'IDEMPOTENCY_CANCELLED')], 'UnknownOutcomeError', 1],
  ['only 429s', [answer(429)], 'rejection 429', 3],
  ['only a store that is down', [answer(503, 'IDEMPOTENCY_STORE_UNAVAILABLE')], 'UnavailableError', 3],
  [
    'a reset, then a stored decline',
    [RESET, answer(402, undefined, { 'idempotent-replayed': 'true' })],
    'rejection 402 replayed',
    2,
  ],
  ['a redirect to another address', [answer(301, undefined, { location: '/elsewhere' })], 'rejection 301', 1],
  [
    'a 302, which may lead to a receipt or to a login',
    [answer(302, undefined, { location: '/login' })],
    'UnknownOutcomeError',
    3,
  ],
  ['only 500s', [answer(500)], 'UnknownOutcomeError', 3],
  ['a held key', [answer(409, 'IDEMPOTENCY_CONFLICT')], 'UnknownOutcomeError', 1],
  [
    'a 200 that is only for now',
    [answer(200, undefined, { 'idempotency-status': 'unknown' })],
    'UnknownOutcomeError',
    3,
  ],
  ['a reset, then 400', [RESET, answer(400)], 'UnknownOutcomeError', 2],
  ['in flight, then 401', [answer(409), answer(401)], 'UnknownOutcomeError', 2],
  [
    'Stripe-Should-Retry: false',
    [answer(500, undefined, { 'stripe-should-retry': 'false' })],
    'UnknownOutcomeError',
    1,
  ],
  [
    'Stripe-Should-Retry: true',
    [answer(400, undefined, { 'stripe-should-retry': 'true' }), answer(201)],
    'answer 201',
    2,
  ],
  ['a Retry-After past the deadline', [answer(429, undefined, { 'retry-after': '3600' })], 'rejection 429', 1],
])('after %s', async (_name, script, ending, attempts) => {
  const { call, seen } = await scripted(...script)
  expect([await endingOf(call()), seen.length, new Set(seen.map(({ key }) => key)).size]).toEqual([ending, attempts, 1])
})

describe('inProgress', () => {
  const running = (res) => res.writeHead(422).end('{"errorCode":"704"}')
  const processing = (res) => res.writeHead(200).end('{"errorCode":"704"}')
  const page = (res) => res.writeHead(400).end('<html>')
  const inProgress = async (response) => (await response.json()).errorCode === '704'

  test.each([
    ['retries until the result', [running, processing, answer(201)], 'answer 201', 3],
    ['ends as unknown if none comes', [running], 'UnknownOutcomeError', 3],
    ['leaves any other rejection as it is', [answer(422)], 'rejection 422', 1],
    ['proves nothing when it throws', [page], 'UnknownOutcomeError', 3],
  ])('%s', async (_name, script, ending, attempts) => {
    const { call, seen } = await scripted(...script)
    expect([await endingOf(call({ inProgress })), seen.length]).toEqual([ending, attempts])
  })

  test('leaves the body for the caller', async () => {
    const { call } = await scripted(answer(201, 'paid'))
    expect(await (await call({ inProgress })).json()).toEqual({ code: 'paid' })
  })

  test('is not taken for a request that never connected, when its own call fails', async () => {
    const { call } = await scripted(answer(201))
    const closed = `http://127.0.0.1:${await freePort()}`
    expect(await endingOf(call({ inProgress: () => fetch(closed) }))).toBe('UnknownOutcomeError')
  })

  test('is asked about what lookup finds', async () => {
    const { call } = await scripted(running)
    const lookup = async () => Response.json({ errorCode: '704' })
    expect(await endingOf(call({ inProgress, lookup }))).toBe('UnknownOutcomeError')
  })
})

test.each([401, 429])('a timeout and then %i is unknown, with the key', async (status) => {
  const { call, seen } = await scripted(HANG, answer(status))
  const error = await call({ attemptTimeoutMs: 500 }).catch((thrown) => thrown)
  expect(error).toBeInstanceOf(UnknownOutcomeError)
  expect([error.idempotencyKey, error.response.status]).toEqual([seen[0].key, status])
})

test.each([
  [{ headers: { 'IDEMPOTENCY-key': 'mine' } }],
  [{ headers: [['Idempotency-Key', 'mine']] }],
  [{ idempotencyKey: 'mine' }],
  [{ headers: { 'X-Idempotency-Key': 'mine' } }],
])("the caller's key %j goes once on every attempt, and the next call gets another", async (init) => {
  const { call, seen } = await scripted(RESET, REPLAY)
  await call(init)
  const { idempotencyKey } = await call()
  expect(seen.map(({ key }) => key)).toEqual(['mine', 'mine', idempotencyKey])
  expect(idempotencyKey).toMatch(/^[\da-f]{8}-[\da-f]{4}-4[\da-f]{3}-[89ab][\da-f]{3}-[\da-f]{12}$/)
})

test('a key that is missing by accident, or given twice, sends nothing', async () => {
  const { call, seen } = await scripted(REPLAY)
  for (const init of [
    { headers: { 'Idempotency-Key': undefined } },
    { idempotencyKey: '' },
    { idempotencyKey: 'a', headers: { 'Idempotency-Key': 'b' } },
  ]) {
    await expect(call(init)).rejects.toThrow(TypeError)
  }
  expect(seen).toEqual([])
})

test('every attempt sends the same bytes, signed afresh', async () => {
  const form = new FormData()
  form.set('file', new Blob(['content']))
  for (const body of [form, new Blob(['content']).stream()]) {
    const { pay, url, seen } = await scripted(RESET, REPLAY)
    await pay(new Request(url, { method: 'POST', body, duplex: 'half' }), {
      sign: ({ number, body: bytes }) => ({ signature: `${number}:${bytes.length}` }),
    })
    const [first, second] = seen
    expect([second.body, second.headers['content-type']]).toEqual([first.body, first.headers['content-type']])
    expect([first.body.includes('content'), first.headers.signature, second.headers.signature]).toEqual([
      true,
      `1:${first.body.length}`,
      `2:${first.body.length}`,
    ])
  }
})

test('an abort is an abort before the first attempt, and unknown after it', async () => {
  const controller = new AbortController()
  const { call, seen } = await scripted(() => controller.abort())
  expect([await endingOf(call({ signal: AbortSignal.abort() })), seen.length]).toEqual(['AbortError', 0])
  expect([await endingOf(call({ signal: controller.signal })), seen.length]).toEqual(['UnknownOutcomeError', 1])
})

test('no attempt starts after a pause that has overrun the deadline', async () => {
  const clock = vi.spyOn(performance, 'now').mockReturnValue(0)
  onTestFinished(() => clock.mockRestore())
  const fetch = vi.fn(async () => new Response('', { status: 429 }))
  const call = createFetch({ fetch, backoffMs: 400, deadlineMs: 1000 })('http://api.test', { method: 'POST' })
  const timers = vi.spyOn(globalThis, 'setTimeout')
  onTestFinished(() => timers.mockRestore())
  // The pause's timer is the only one between 200 and 400 ms.
  await vi.waitFor(() => expect(timers.mock.calls.some(([, ms]) => ms >= 200 && ms <= 400)).toBe(true), { interval: 1 })
  clock.mockReturnValue(2000)
  expect({ ending: await endingOf(call), attempts: fetch.mock.calls.length }).toEqual({
    ending: 'rejection 429',
    attempts: 1,
  })
})

test('the deadline ends a call that hangs', async () => {
  const { call } = await scripted(HANG)
  expect(await endingOf(call({ deadlineMs: 100, attemptTimeoutMs: 3_600_000 }))).toBe('UnknownOutcomeError')
})

test('a signer that fails is its own error at first, and unknown after an attempt', async () => {
  const { call } = await scripted(RESET)
  const failingAt = (at) => ({ sign: ({ number }) => (number === at ? JSON.parse('{') : {}) })
  expect([await endingOf(call(failingAt(1))), await endingOf(call(failingAt(2)))]).toEqual([
    'SyntaxError',
    'UnknownOutcomeError',
  ])
})

test('a connection that never opens is a clear failure', async () => {
  await expect(
    createFetch({ backoffMs: 1, maxAttempts: 2 })(`http://127.0.0.1:${await freePort()}`, { method: 'POST' }),
  ).rejects.toBeInstanceOf(UnavailableError)
})

test('the look-up gets the last word, but finding nothing proves nothing', async () => {
  const { call } = await scripted(RESET)
  const found = await call({ lookup: async () => Response.json({ id: 1 }) })
  expect([found.ending, found.replayed, await found.json()]).toEqual(['answer', true, { id: 1 }])
  for (const lookup of [
    async () => undefined,
    async () => new Response(null, { status: 404 }),
    async () => JSON.parse('{'),
  ]) {
    expect(await endingOf(call({ lookup }))).toBe('UnknownOutcomeError')
  }
})

test('pauses double, with jitter, on top of Retry-After', async () => {
  vi.useFakeTimers()
  onTestFinished(() => void vi.useRealTimers())
  const random = vi.spyOn(Math, 'random').mockReturnValue(0.2)
  onTestFinished(() => random.mockRestore())
  const times = []
  const fetch = async () =>
    new Response(null, { status: 429, headers: times.push(Date.now()) === 3 ? { 'retry-after': '20' } : {} })
  const ended = latch()
  let done = false
  createFetch({ fetch, backoffMs: 1000, maxAttempts: 4, attemptTimeoutMs: 1e6, deadlineMs: 1e6 })('http://api.test', {
    method: 'POST',
  }).then(ended.open)
  ended.then(() => (done = true))
  while (!done) await vi.advanceTimersByTimeAsync(10)
  const pauses = times.slice(1).map((time, index) => Math.floor((time - times[index]) / 100) * 100)
  expect(pauses).toEqual([600, 1200, 22_400])
  expect(
    retryAfterMs(new Response(null, { headers: { 'retry-after': new Date(Date.now() + 60_000).toUTCString() } })),
  ).toBeGreaterThan(58_000)
})

test.each(['America/Bogota', 'Asia/Tokyo'])('each form of date in Retry-After is GMT, in %s too', (zone) => {
  vi.stubEnv('TZ', zone)
  vi.useFakeTimers({ now: Date.UTC(2027, 2, 7, 8, 49, 7) })
  onTestFinished(() => void vi.useRealTimers().unstubAllEnvs())
  const waitFor = (date) => retryAfterMs(new Response(null, { headers: { 'retry-after': date } }))
  expect({
    usual: waitFor('Sun, 07 Mar 2027 08:49:37 GMT'),
    rfc850: waitFor('Sunday, 07-Mar-27 08:49:37 GMT'),
    asctime: waitFor('Sun Mar  7 08:49:37 2027'),
  }).toEqual({ usual: 30_000, rfc850: 30_000, asctime: 30_000 })
})

describe('keyFor', () => {
  test('is the version 5 UUID of its parts, at any length', () => {
    const property = fc.property(
      fc.array(fc.string({ unit: 'binary', minLength: 1, maxLength: 80 }), { minLength: 1, maxLength: 3 }),
      (parts) => {
        const digest = createHash('sha1').update(Buffer.alloc(16)).update(JSON.stringify(parts)).digest()
        digest[6] = (digest[6] & 0x0f) | 0x50
        digest[8] = (digest[8] & 0x3f) | 0x80
        return keyFor(...parts).replaceAll('-', '') === digest.toString('hex', 0, 16)
      },
    )
    fc.assert(property, { seed: 1, numRuns: 300 })
    expect([keyFor('payout', 7) === keyFor('payout', '7'), keyFor('a', 'bc') === keyFor('ab', 'c')]).toEqual([
      true,
      false,
    ])
  })

  test.each([undefined, null, '', {}, 2 ** 53, Number.NaN])('refuses %j', (part) =>
    expect(() => keyFor('payout', part)).toThrow(TypeError),
  )
})

test('1,000 payouts over a lossy link are each paid at most once, and every ending agrees with the book', {
  ...LONG,
  timeout: 300_000,
}, async () => {
  const api = await startDeployment('sqlite', { LOG_LEVEL: 'error', SETTLE_DELAY_MS: '1', PROVIDER_TIMEOUT_MS: '1500' })
  const link = await startLink(() => api.servers[0].port, lossy(new Random(6), 0.2, 1200))
  onTestFinished(link.close)
  const client = new PaymentsClient(link.url, api.partners[0], { attemptTimeoutMs: 800, backoffMs: 10, maxAttempts: 4 })
  async function ask(through, index) {
    const reference = `order-${index}`
    const phoneNumber = `3000000${[400, 500, 503][index % 40] ?? '001'}`
    const order = { reference, externalId: index % 2 ? reference : undefined, amount: 100, phoneNumber }
    const ending = await through
      .create('PAYOUT', order, { idempotencyKey: keyFor('payout', index) })
      .catch((error) => error)
    return ending.status === 422 ? ending.ending : (ending.payment?.status ?? ending.ending ?? ending.name)
  }
  const endings = []
  const orders = Array(1000).keys()
  const caller = async () => {
    for (const index of orders) endings[index] = await ask(client, index)
  }
  await Promise.all(Array.from({ length: 40 }, caller))
  // What ended as unknown is asked about again with its key, as the error advises, over a sound link.
  const unknown = [...endings.keys()].filter((index) => endings[index] === 'UnknownOutcomeError')
  for (const index of unknown) endings[index] = await ask(api.client(), index)
  await until('nothing is held', async () => (await api.audit()).length === 0)

  const paid = (await bookAt(api.providerUrl())).filter((line) => line.paid).map(({ reference }) => reference)
  const completed = [...endings.keys()]
    .filter((index) => endings[index] === 'COMPLETED')
    .map((index) => `order-${index}`)
  expect(paid.sort()).toEqual(completed.sort())
  expect([new Set(endings), link.faults > 300, unknown.length > 0]).toEqual([
    new Set(['COMPLETED', 'FAILED', 'rejection']),
    true,
    true,
  ])
})

test.skipIf(!has('chromium'))("it works in Chromium across origins, with the manual's CORS headers", async () => {
  const block = /```http\n(Access-Control[^`]+)```/.exec(readFileSync(`${ROOT}/docs/client.md`, 'utf8'))[1]
  const site = await serve((req, res) => {
    if (req.url.endsWith('.js'))
      res.writeHead(200, { 'content-type': 'text/javascript' }).end(readFileSync(`${ROOT}/dist/client${req.url}`))
    else res.writeHead(200, { 'content-type': 'text/html' }).end('<title>shop</title>')
  })
  const keys = []
  const script = [HALF, answer(200, undefined, { 'idempotency-status': 'unknown' }), REPLAY]
  const api = await serve((req, res) => {
    for (const line of block.trim().replace('https://shop.example', site.url).split('\n'))
      res.setHeader(...line.split(': '))
    if (req.method === 'OPTIONS') res.end()
    else script[keys.push(req.headers['idempotency-key']) - 1](res)
  })
  const browser = await launchBrowser()
  onTestFinished(() => browser.close())
  const page = await browser.newPage()
  await page.goto(site.url)
  const result = await page.evaluate(`import('/index.js').then(async ({ createFetch, keyFor }) => {
    const init = { method: 'POST', body: '{}', headers: { 'Content-Type': 'application/json' }, idempotencyKey: keyFor('payout', 7) }
    const { ending, replayed, status } = await createFetch({ backoffMs: 1 })('${api.url}', init)
    return { ending, replayed, status }
  })`)
  expect([result, keys]).toEqual([
    { ending: 'answer', replayed: true, status: 201 },
    Array(3).fill(keyFor('payout', 7)),
  ])
})
