import { randomBytes, randomUUID } from 'node:crypto'
import { once } from 'node:events'
import { readdirSync, readFileSync } from 'node:fs'
import { request } from 'node:http'
import { connect } from 'node:net'
import { Readable } from 'node:stream'
import { text } from 'node:stream/consumers'
import Stripe from 'stripe'
import { describe, expect, onTestFinished, test } from 'vitest'
import { WebSocket, WebSocketServer } from 'ws'
import { startLink } from '../../harness/link.js'
import { freePort, Process, until } from '../../harness/processes.js'
import { has } from '../../harness/programs.js'
import { latch, post, run, serve, startGateway, startUpstream, unavez } from '../support/http.js'
import { REPLIES } from '../support/replies.js'

async function guarding(answer?, flags = [], env = {}) {
  const upstream = await startUpstream(answer)
  const gateway = await startGateway(upstream.url, flags, env)
  const show = async (key) =>
    JSON.parse((await unavez(['keys', 'show', key, '--json', '--store', gateway.store])).stdout)
  return {
    upstream,
    gateway,
    show,
    port: Number(new URL(gateway.url).port),
    send: (key, body?, headers?) => post(`${gateway.url}/pay`, key, body, headers),
  }
}

function raw(port, bytes) {
  const socket = connect(port, '127.0.0.1')
  socket.write(bytes)
  return text(socket)
}

describe('a guarded request', () => {
  test('goes up once with its operation id and forwarding headers, and without hop-by-hop ones', async () => {
    const { send, upstream, show, port } = await guarding((_req, res) =>
      res.writeHead(201, { connection: 'x-hop', 'x-hop': '1', 'x-kept': '1' }).end(),
    )
    const forged = {
      'idempotency-operation-id': 'mine',
      'x-forwarded-host': 'evil.test',
      'x-forwarded-for': '192.0.2.1',
      connection: 'close, x-mine',
      'x-mine': '1',
      te: 'gzip',
    }
    for (const answer of [await send('k', '{"a":1}', forged), await send('k', '{"a":1}')]) {
      expect([answer.status, answer.headers['x-kept'], answer.headers['x-hop']]).toEqual([201, '1', undefined])
    }
    const [{ headers, body }, second] = upstream.calls
    expect([`${body}`, second, headers['x-mine'], headers.te]).toEqual(['{"a":1}', undefined, undefined, undefined])
    expect(headers).toMatchObject({
      'idempotency-operation-id': (await show('k')).operationId,
      'x-forwarded-for': '192.0.2.1, 127.0.0.1',
      'x-forwarded-host': `127.0.0.1:${port}`,
      'x-forwarded-proto': 'http',
    })
  })

  test('replays each kind of reply, without its cookie', async () => {
    const { send } = await guarding((_req, res, { key }) => {
      const { status = 201, headers, body, json, chunks } = REPLIES[key][1]
      Readable.from(chunks ?? [json ? JSON.stringify(json) : (body ?? '')]).pipe(res.writeHead(status, headers))
    })
    for (const [index, [, plan, bytes]] of REPLIES.entries()) {
      const [first, again] = [await send(`${index}`), await send(`${index}`)]
      const { 'set-cookie': cookie, ...headers } = plan.headers ?? {}
      for (const answer of [first, again]) expect(answer).toMatchObject({ status: plan.status ?? 201, bytes, headers })
      expect([first.headers['set-cookie']?.[0], again.headers['set-cookie'], again.replayed]).toEqual([
        cookie,
        undefined,
        true,
      ])
    }
  })

  test('is stored after its caller hangs up', async () => {
    const { send, upstream } = await guarding(undefined, ['--profile', 'cord'])
    const held = upstream.hold('k')
    const first = send('k')
    await held.arrived
    first.hangUp()
    await send('other')
    held.release.open()
    expect([(await send('k')).replayed, upstream.runs('k')]).toEqual([true, 1])
  })

  test.each([
    ['500', (res) => res.writeHead(500).end(), 500, 1],
    ['500 and not-executed', (res) => res.writeHead(500, { 'Idempotency-Outcome': 'not-executed' }).end(), 500, 2],
    ['200 and unknown', (res) => res.writeHead(200, { 'Idempotency-Outcome': 'unknown' }).end(), 200, 1],
    ['a reset', (res) => res.socket.resetAndDestroy(), 502, 1],
    ['half a body', (res) => res.writeHead(201, { 'content-length': 9 }).write('half', () => res.destroy()), 502, 1],
  ])('after %s', async (_name, answer, status, runs) => {
    const { send, upstream } = await guarding((_req, res) => answer(res))
    const first = await send('k')
    expect([first.status, first.headers['idempotency-outcome']]).toEqual([status, undefined])
    expect([(await send('k')).status, upstream.runs('k')]).toEqual([runs === 1 ? 409 : status, runs])
  })

  test.each([307, 421])('is not sent again after a %i', async (status) => {
    const { send, upstream } = await guarding((_req, res) => res.writeHead(status, { location: '/pay' }).end())
    expect([(await send('k')).status, upstream.calls.length]).toEqual([status, 1])
  })

  test('is released if the connection never opened', async () => {
    const { send, upstream } = await guarding()
    const { port } = upstream.server.address()
    await once(upstream.server.close(), 'close')
    expect(await send('k')).toMatchObject({ status: 502, code: 'UPSTREAM_UNREACHABLE' })
    await once(upstream.server.listen(port, '127.0.0.1'), 'listening')
    expect((await send('k')).status).toBe(201)
  })

  test('gets 504 at the timeout, and a late answer completes the key', async () => {
    const { send, upstream } = await guarding(undefined, ['--timeout', '300ms'])
    const held = upstream.hold('k')
    expect([(await send('k')).code, (await send('k')).code]).toEqual(['UPSTREAM_TIMEOUT', 'IDEMPOTENCY_CONFLICT'])
    held.release.open()
    await until('it completes', async () => (await send('k')).status === 201)
    expect(upstream.runs('k')).toBe(1)
  })

  test('is settled by the reconcile URL, with no number rounded', async () => {
    const questions = []
    const reconciler = await serve(async (req, res) => {
      questions.push(JSON.parse(await text(req)))
      res.end('{"outcome":"executed","response":{"status":201,"body":{"id":9007199254740993}}}')
    })
    const { send, upstream } = await guarding(
      (_req, res) => res.writeHead(500).end(),
      ['--name', 'shop', '--reconcile-url', reconciler.url, '--sweep-interval', '20ms'],
    )
    await send('k')
    await until('it is settled', async () => (await send('k')).status === 201)
    expect((await send('k')).text).toBe('{"id":9007199254740993}')
    expect(questions).toMatchObject([
      {
        tenant: 'shop',
        key: 'k',
        request: 'POST /pay',
        operationId: upstream.calls[0].headers['idempotency-operation-id'],
      },
    ])
  })

  test('with a response over the limit reaches its first caller whole', async () => {
    const large = randomBytes(5e6).fill('x', 0, 1)
    const { send } = await guarding((_req, res) => res.end(large), ['--max-response', '100KiB'])
    expect([(await send('k')).bytes.equals(large), (await send('k')).code]).toEqual([true, 'IDEMPOTENCY_CONFLICT'])
  })

  test('is guarded though it offers an upgrade, or waits for 100 Continue', async () => {
    const { send, upstream } = await guarding()
    for (const headers of [
      { connection: 'Upgrade, HTTP2-Settings', upgrade: 'h2c' },
      { connection: 'upgrade', upgrade: 'websocket' },
      { expect: '100-continue' },
    ]) {
      expect((await send('k', '{"a":1}', headers)).status).toBe(201)
    }
    expect(upstream.calls.map(({ body }) => `${body}`)).toEqual(['{"a":1}'])
  })

  test('leaves no credential, cookie or body in the store or the log', async () => {
    const answer = (_req, res, { key }) =>
      key === 'broken' ? res.destroy() : res.writeHead(Number(key), { 'set-cookie': 'MARKER' }).end('{}')
    const { gateway } = await guarding(answer, ['--tenant', 'api-key:Authorization', '--log-level', 'debug'])
    for (const key of ['201', '201', '500', '401', 'broken', 'a, b']) {
      await post(`${gateway.url}/pay;session=MARKER?token=MARKER`, key, '{"card":"MARKER"}', {
        authorization: 'Bearer MARKER',
        cookie: 'MARKER',
      })
    }
    const files = readdirSync(gateway.folder).map((name) => readFileSync(`${gateway.folder}/${name}`, 'latin1'))
    await gateway.process.terminate()
    for (const dump of [files.join(), gateway.process.output])
      expect([dump.includes('broken'), dump.includes('MARKER')]).toEqual([true, false])
  })
})

test('idle upstream connections are dropped', async () => {
  let socket
  const answer = (req, res) => {
    socket = req.socket
    res.end()
  }
  const { send, upstream } = await guarding(answer, ['--upstream-keep-alive'])
  upstream.server.keepAliveTimeout = 600_000
  await send('k')
  await until('the gateway closes it', () => socket.destroyed)
  expect(socket.readableEnded).toBe(true)
})

test('with routes, a key is required on them however the path is spelled, and honoured elsewhere', async () => {
  const { upstream, gateway, port } = await guarding(undefined, [
    '--route',
    'POST /v1/charges',
    '--route',
    'put /orders/:id/pay',
    '--route',
    'POST /next/[id]/[...rest]',
  ])
  const statusOf = async (line, extra = '') =>
    Number((await raw(port, `${line} HTTP/1.1\r\nhost: a\r\nconnection: close\r\n${extra}\r\n`)).slice(9, 12))
  const spellings = [
    '/V1/Charges/',
    '//v1//charges?a=1',
    '/v1/%63harges',
    '/v1/%2563harges',
    '/v1%2Fcharges',
    '/v1/./x/../charges',
    '/v1/x/..;/charges',
    '/v1/charges;a=1',
    '/v1/charges.json',
    '/v1\\charges',
    '/v1/charges%20',
    '/v1/charges#a',
    'http://a/v1/charges',
    '/next/1/a/b',
  ]
  for (const path of spellings) expect(await statusOf(`POST ${path}`), path).toBe(400)
  expect([
    await statusOf('PUT /orders/a%2Fb/pay'),
    await statusOf('GET /v1/charges', 'x-http-method-override: post\r\n'),
    upstream.calls,
  ]).toEqual([400, 400, []])
  expect([await statusOf('POST /v1/charges/1/notes'), await statusOf('GET /v1/charges')]).toEqual([201, 201])
  await gateway.process.printed(/went upstream unguarded/)
  await post(`${gateway.url}/login`, 'k')
  expect((await post(`${gateway.url}/login`, 'k')).replayed).toBe(true)
})

describe('unguarded traffic', () => {
  test('streams both ways, and a caller who leaves ends the upstream request', async () => {
    const closed = latch()
    const upstream = await serve((req, res) => {
      res
        .writeHead(200, { 'content-type': 'text/event-stream', 'set-cookie': ['a=1', 'b=2'] })
        .on('close', closed.open)
        .flushHeaders()
      req.pipe(res)
    })
    const sent = request((await startGateway(upstream.url)).url, { method: 'PUT' }).on('error', () => {})
    sent.write('data: 1\n\n')
    const [response] = await once(sent, 'response')
    expect([`${(await once(response, 'data'))[0]}`, response.headers['set-cookie']]).toEqual([
      'data: 1\n\n',
      ['a=1', 'b=2'],
    ])
    sent.write('data: 2\n\n')
    expect(`${(await once(response, 'data'))[0]}`).toBe('data: 2\n\n')
    sent.destroy()
    await closed
  })

  test('a WebSocket passes, and so does the refusal of one', async () => {
    const { upstream, gateway } = await guarding()
    new WebSocketServer({ server: upstream.server, path: '/ws' }).on('connection', (socket) =>
      socket.on('message', (data) => socket.send(`echo ${data}`)),
    )
    const socket = new WebSocket(`${gateway.url}/ws`)
    await once(socket, 'open')
    socket.send('hi')
    expect(`${(await once(socket, 'message'))[0]}`).toBe('echo hi')
    socket.close()
    expect((await once(new WebSocket(`${gateway.url}/other`), 'error'))[0].message).toContain('400')
  })

  test('an upgrade that is pipelined behind a payment costs only its own connection', async () => {
    const { port, send } = await guarding()
    const upgrade = 'GET / HTTP/1.1\r\nhost: a\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n'
    await raw(port, `POST / HTTP/1.1\r\nhost: a\r\nidempotency-key: a\r\n\r\n${upgrade}`)
    expect((await send('k')).status).toBe(201)
  })

  test("a file's name keeps its bytes, guarded or not", async () => {
    const name = Buffer.from('attachment; filename="año-€.pdf"').toString('latin1')
    const head = `HTTP/1.1 200 OK\r\ncontent-length: 1\r\nconnection: close\r\ncontent-disposition: ${name}\r\n\r\nx`
    const { send, gateway } = await guarding((req) => req.socket.end(head, 'latin1'))
    const answers = [await send('k'), await send('k'), await post(gateway.url, undefined, '', {}, { method: 'GET' })]
    expect(answers.map(({ headers }) => headers['content-disposition'])).toEqual([name, name, name])
  })

  test('gets a 502 in the shape of the profile when the upstream is down', async () => {
    const { url } = await startGateway(`http://127.0.0.1:${await freePort()}`, ['--profile', 'stripe'])
    expect(await post(url, undefined, '{}', {}, { method: 'PUT' })).toMatchObject({
      status: 502,
      json: { error: { type: 'api_error' } },
    })
  })
})

test('slow, oversized and malformed requests are refused in the shape of the profile', async () => {
  const { port, upstream, send } = await guarding(undefined, [
    '--profile',
    'stripe',
    '--max-request',
    '1KiB',
    '--request-timeout',
    '300ms',
  ])
  const head = 'POST / HTTP/1.1\r\nhost: a\r\nconnection: close\r\nidempotency-key: k\r\n'
  const answers = await Promise.all(
    [
      `${head}content-length: 9999999999\r\nexpect: 100-continue\r\n\r\n`,
      `${head}transfer-encoding: chunked\r\n\r\n800\r\n${'x'.repeat(2048)}\r\n`,
      `${head}content-length: 10\r\n\r\nhalf`,
      head,
      `${head}large: ${'x'.repeat(20_000)}\r\n\r\n`,
      'nonsense\r\n\r\n',
      `${head}idempotency-key: k\r\n\r\n`,
    ].map((bytes) => raw(port, bytes)),
  )
  expect(answers.map((answer) => Number(answer.slice(9, 12)))).toEqual([413, 413, 408, 408, 431, 400, 400])
  for (const answer of answers) expect(JSON.parse(answer.split('\r\n\r\n')[1]).error.message).toBeTypeOf('string')
  expect([upstream.calls.length, (await send('k')).status]).toEqual([0, 201])
})

test('bodies that are held at once stay within a budget', async () => {
  const { send, upstream } = await guarding(undefined, ['--max-buffered', '1MiB'])
  const [held, large] = [upstream.hold('first'), 'x'.repeat(700_000)]
  const first = send('first', large)
  await held.arrived
  expect(await send('second', large, { connection: 'keep-alive' })).toMatchObject({ status: 503, code: 'GATEWAY_BUSY' })
  held.release.open()
  expect([(await first).status, (await send('second', large)).status]).toEqual([201, 201])
})

test('SIGTERM with 100 attempts running lets all finish, and leaves no key unknown', async () => {
  const { send, upstream, gateway } = await guarding(undefined, ['--admin-port', '0'])
  const holds = Array.from({ length: 100 }, (_, index) => upstream.hold(`k${index}`))
  const answers = Promise.all(holds.map((_, index) => send(`k${index}`)))
  await Promise.all(holds.map(({ arrived }) => arrived))
  const exited = gateway.process.terminate()
  await gateway.process.printed(/draining/)
  expect((await fetch(`${gateway.admin}/readyz`)).status).toBe(503)
  for (const { release } of holds) release.open()
  expect([new Set((await answers).map(({ status }) => status)), await exited]).toEqual([new Set([201]), 0])
  const keys = JSON.parse((await unavez(['keys', 'list', '--json', '--store', gateway.store])).stdout)
  expect(keys.map(({ state }) => state)).toEqual(Array(100).fill('completed'))
})

describe("Stripe's own package", () => {
  const charge = { amount: 2000, currency: 'usd' }
  const stripeAt = (port, secret = 'sk_test_x', maxNetworkRetries = 2) =>
    new Stripe(secret, { host: '127.0.0.1', port, protocol: 'http', telemetry: false, maxNetworkRetries })
  const flags = ['--profile', 'stripe', '--tenant', 'api-key:Authorization']

  test('charges once over a link that drops the first reply, and raises its own error for a reused key', async () => {
    const { upstream, port } = await guarding(undefined, flags)
    let replies = 0
    const link = await startLink(
      () => port,
      (direction) => (direction === 'reply' && replies++ === 0 ? 'reset' : 'pass'),
    )
    onTestFinished(link.close)
    const made = await stripeAt(link.port).charges.create(charge)
    expect([made.lastResponse.headers['idempotent-replayed'], upstream.calls.length]).toEqual(['true', 1])
    const reuse = stripeAt(port).charges.create({ ...charge, amount: 1 }, { idempotencyKey: upstream.calls[0].key })
    await expect(reuse).rejects.toBeInstanceOf(Stripe.errors.StripeIdempotencyError)
  })

  test('takes no refusal for a success', async () => {
    const { upstream, port } = await guarding(
      (_req, res) => res.destroy(),
      [...flags, '--timeout', '1s', '--max-request', '1KiB'],
    )
    const refusal = (idempotencyKey, params = charge, secret?) =>
      stripeAt(port, secret, 0)
        .charges.create(params, { idempotencyKey })
        .then(
          () => 'success',
          (error) => `${error.statusCode} ${error.code}`,
        )
    const held = upstream.hold('slow')
    const slow = refusal('slow')
    await held.arrived
    const jwt = `e30.${Buffer.from('{"exp":1}').toString('base64url')}.c2ln`
    const refusals = [
      await refusal('slow'),
      await slow,
      await refusal('slow'),
      await refusal('broken'),
      await refusal('a, b'),
      await refusal('k', { description: 'x'.repeat(2000) }),
      await refusal('k', charge, jwt),
    ]
    upstream.server.close().closeAllConnections()
    expect([...refusals, await refusal('down')]).toEqual([
      '409 idempotency_key_in_use',
      '504 upstream_timeout',
      '409 idempotency_conflict',
      '502 upstream_failed',
      '400 idempotency_key_invalid',
      '413 idempotency_request_too_large',
      '401 idempotency_tenant_required',
      '502 upstream_unreachable',
    ])
  })
})

test.skipIf(!has('python3', 'curl'))('guards a Python upstream, driven by curl', async () => {
  const python = new Process('python3', ['-u', 'test/fixtures/upstream.py'])
  onTestFinished(() => python.kill())
  const { url } = await startGateway(`http://127.0.0.1:${await python.printed(/port (\d+)/)}`)
  const pay = async (key) =>
    (await run('curl', ['-s', '--noproxy', '*', url, '-H', `Idempotency-Key: ${key}`, '-d', '{"amount":5}'])).stdout
  const key = randomUUID()
  expect([await pay(key), await pay(key), await pay(randomUUID())]).toEqual([
    '{"payment": 1}',
    '{"payment": 1}',
    '{"payment": 2}',
  ])
})
