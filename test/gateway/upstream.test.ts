import { randomUUID } from 'node:crypto'
import { once } from 'node:events'
import { connect, createServer } from 'node:net'
import { setFlagsFromString } from 'node:v8'
import { runInNewContext } from 'node:vm'
import { expect, onTestFinished, test } from 'vitest'
import { until } from '../../harness/processes.js'
import { has } from '../../harness/programs.js'
import { startNginx } from '../../harness/upstreams.js'
import { Upstream } from '../../src/gateway/upstream.js'
import { latch, listenOn, post, serve, startGateway, startUpstream, unavez } from '../support/http.js'
import { LONG } from '../support/long.js'

test.runIf(has('nginx'))('reloads of nginx under load strand no key', LONG, async () => {
  const upstream = await startNginx('reload')
  onTestFinished(upstream.stop)
  const { url } = await startGateway(`http://127.0.0.1:${upstream.port}`)
  const failures = new Set()
  let [paid, isOver] = [0, false]
  const callers = Array.from({ length: 16 }, async () => {
    while (!isOver) {
      const { status, code } = await post(url, randomUUID())
      if (status === 201) paid++
      else failures.add(code)
    }
  })
  for (let count = 0; count < 3; count++) {
    paid = 0
    await until('payments go through', () => paid > 50)
    await upstream.restart()
  }
  isOver = true
  await Promise.all(callers)
  expect([...failures]).toEqual([])
})

test('each payment has a connection of its own, and none is empty', async () => {
  const upstream = await startUpstream()
  const sockets = []
  upstream.server.on('connection', (socket) => sockets.push(socket))
  const { url } = await startGateway(upstream.url)
  for (let count = 0; count < 10; count++) await post(url, `${count}`)
  // One more is the health check's.
  expect(sockets.map(({ bytesRead }) => bytesRead > 0)).toEqual(Array(11).fill(true))
})

test.each([[[]], [['--upstream-keep-alive']]])(
  'a request whose connection breaks is not sent again, small or large, with %j',
  async (flags) => {
    const upstream = await startUpstream((_req, res, { key }) => (key.startsWith('cut') ? res.destroy() : res.end()))
    const { url } = await startGateway(upstream.url, flags)
    for (const body of ['small', 'x'.repeat(300_000)]) {
      const [paid, cut] = [`paid-${body.length}`, `cut-${body.length}`]
      await post(url, paid, body)
      const codes = [(await post(url, cut, body)).code, (await post(url, cut, body)).code]
      expect(codes).toEqual(['UPSTREAM_FAILED', 'IDEMPOTENCY_CONFLICT'])
      expect(upstream.calls.splice(0).map((call) => [call.key, `${call.body}` === body])).toEqual([
        [paid, true],
        [cut, true],
      ])
    }
  },
)

test('a large body is let go of once it is written, though its answer has not come', async () => {
  setFlagsFromString('--expose-gc')
  const collect = runInNewContext('gc')
  const api = await startUpstream()
  const held = api.hold('k')
  const upstream = new Upstream(new URL(api.url), false)
  onTestFinished(() => upstream.close())
  const body = new WeakRef(new Uint8Array(1e6))
  upstream.send(
    { method: 'POST', path: '/', headers: { 'idempotency-key': 'k' }, body: body.deref() },
    { onRequestStart() {}, onResponseError() {} },
  )
  await held.arrived
  await until('it is collected', () => collect() ?? !body.deref(), 5000)
  expect(api.calls[0].body.length).toBe(1e6)
})

test('unusual answers count as answers', async () => {
  const heads = {
    '/continue': 'HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 201 Created\r\ncontent-length: 2\r\n\r\nok',
    '/headers': `HTTP/1.1 201 Created\r\nlarge: ${'x'.repeat(17_000)}\r\ncontent-length: 2\r\n\r\nok`,
    '/chunks': `HTTP/1.1 201 Created\r\ntransfer-encoding: chunked\r\n\r\n${'1\r\nx\r\n'.repeat(50_000)}0\r\n\r\n`,
    '/unchanged': 'HTTP/1.1 304 Not Modified\r\ncontent-length: 5\r\n\r\n',
    '/early': 'HTTP/1.1 401 Unauthorized\r\nconnection: close\r\ncontent-length: 2\r\n\r\nno',
  }
  const server = createServer((socket) => {
    socket.on('error', () => {})
    socket.once('data', (data) => socket.write(heads[`${data}`.split(' ')[1]] ?? '', () => socket.destroy()))
  })
  onTestFinished(() => void server.close())
  const { url } = await startGateway(await listenOn(server))
  const send = (path, body?) => post(url + path, path, body, {}, { maxHeaderSize: 65_536 })

  for (const [path, status, answer] of [
    ['/continue', 201, 'ok'],
    ['/headers', 201, 'ok'],
    ['/chunks', 201, 'x'.repeat(50_000)],
    ['/unchanged', 304, ''],
  ]) {
    expect(await send(path)).toMatchObject({ status, text: answer, replayed: false })
    expect(await send(path)).toMatchObject({ status, text: answer, replayed: true })
  }
  expect((await post(`${url}/unchanged`, undefined, '', {}, { method: 'GET' })).status).toBe(304)

  const upload = Buffer.alloc(8e6)
  for (let count = 0; count < 8; count++)
    expect(await send('/early', upload)).toMatchObject({ status: 401, text: 'no' })
})

test('SIGTERM after a 504 waits for the answer, which completes the key', async () => {
  const upstream = await startUpstream()
  const gateway = await startGateway(upstream.url, ['--timeout', '2s'])
  const held = upstream.hold('k')
  expect((await post(gateway.url, 'k')).status).toBe(504)
  const exited = gateway.process.terminate()
  await gateway.process.printed(/waiting for the upstream/)
  held.release.open()
  const code = await exited
  const { state } = JSON.parse((await unavez(['keys', 'show', 'k', '--json', '--store', gateway.store])).stdout)
  expect({ code, state }).toEqual({ code: 0, state: 'completed' })
})

test('a burst of responses that is larger than the budget all arrives, and is saved', async () => {
  const all = latch()
  const upstream = await startUpstream(async (_req, res, { key }) => {
    if (upstream.calls.length === 12) all.open()
    await all
    if (key % 2) res.setHeader('content-length', 700_000)
    res.write('x'.repeat(699_999))
    res.end('y')
  })
  const { url } = await startGateway(upstream.url, ['--max-buffered', '1MiB'])
  const keys = Array.from({ length: 12 }, (_, index) => `${index}`)
  const first = await Promise.all(keys.map((key) => post(url, key)))
  expect(new Set(first.map(({ bytes }) => bytes.length))).toEqual(new Set([700_000]))
  for (const key of keys) expect(await post(url, key)).toMatchObject({ replayed: true, text: first[0].text })
})

test.each(['api-key', 'forward-auth'])(
  "under %s, strangers' stalled uploads leave room for a known caller",
  async (kind) => {
    const upstream = await startUpstream()
    const auth = await serve((_req, res) => res.writeHead(200, { 'x-tenant': 'known' }).end())
    const tenant = kind === 'api-key' ? 'api-key:Authorization' : `forward-auth:${auth.url}`
    const { url } = await startGateway(upstream.url, ['--max-buffered', '1MiB', '--tenant', tenant])
    const known = { authorization: 'known' }
    await post(url, 'small', '{}', known)

    const firstWords = Array.from({ length: 8 }, async (_, index) => {
      const socket = connect(Number(new URL(url).port), '127.0.0.1')
      onTestFinished(() => void socket.destroy())
      const madeUp = `authorization: stranger-${index}\r\nx-forwarded-for: 192.0.2.${index}`
      socket.write(
        `POST / HTTP/1.1\r\nhost: a\r\n${madeUp}\r\nidempotency-key: k\r\nexpect: 100-continue\r\ncontent-length: 250000\r\n\r\n`,
      )
      return `${(await once(socket, 'data'))[0]}`.slice(9, 12)
    })
    expect((await Promise.all(firstWords)).sort()).toEqual(['100', '100', ...Array(6).fill('503')])
    expect((await post(url, 'large', 'x'.repeat(400_000), known)).status).toBe(201)
  },
)
