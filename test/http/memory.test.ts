import { once } from 'node:events'
import { request } from 'node:http'
import { connect } from 'node:net'
import { Readable } from 'node:stream'
import { text } from 'node:stream/consumers'
import { pipeline } from 'node:stream/promises'
import { gzipSync } from 'node:zlib'
import { expect, onTestFinished, test } from 'vitest'
import { until } from '../../harness/processes.js'
import { idempotent as forFetch } from '../../src/adapters/fetch.js'
import { idempotent } from '../../src/adapters/node.js'
import { readResponse } from '../../src/client/reading.js'
import { chunkPacer } from '../../src/http/memory/collector.js'
import { createGuard, createKeys, openMemory } from '../../src/index.js'
import { createMetrics } from '../../src/ops/console/index.js'
import { guarded } from '../support/guarded.js'
import { latch, post, serve, silent } from '../support/http.js'

const MIB = 2 ** 20
/** More than the kernel takes from a writer whose reader does not read. */
const LARGE = Buffer.alloc(9 * MIB, 'x')

async function serving(options, handler = async (req, res) => res.writeHead(201).end(`${(await text(req)).length}`)) {
  const store = openMemory()
  const guard = createGuard({ store, logger: silent, ...options })
  onTestFinished(() => void guard.close())
  const { url, server } = await serve(idempotent(guard, { tenant: (req) => req.headers.tenant ?? 'shop' }, handler))
  const keys = createKeys({ store })
  const heldIs = (bytes) => until(`${bytes} bytes are held`, () => guard.memory.budget.held === bytes)
  /** A caller that writes this, and reads nothing. */
  const stall = (key, rest = 'content-length: 0\r\n\r\n') => {
    const socket = connect(server.address().port, '127.0.0.1').on('error', () => {})
    onTestFinished(() => void socket.destroy())
    socket.write(`POST / HTTP/1.1\r\nhost: a\r\nidempotency-key: ${key}\r\n${rest}`)
    return socket
  }
  return { guard, keys, url, heldIs, stall }
}

test("stalled uploads use up their tenant's share alone, and the refusal is named, counted and without effect", async () => {
  const { guard, keys, url, heldIs, stall } = await serving({ limits: { bufferedBytes: MIB } })
  const metrics = createMetrics({ watch: [guard], keys })
  const stalled = stall('stalled', 'content-length: 500000\r\n\r\nx')
  await heldIs(500_000)
  const body = 'x'.repeat(200_000)
  const [own, chunked, zipped, small, other] = await Promise.all([
    post(url, 'own', body, { connection: 'keep-alive' }),
    post(url, 'chunked', body, { connection: 'keep-alive', 'transfer-encoding': 'chunked' }),
    post(url, 'zipped', gzipSync(body), { 'content-encoding': 'gzip' }),
    post(url, 'small'),
    post(url, 'other', body, { tenant: 'other' }),
  ])
  for (const refused of [own, chunked, zipped]) expect(refused).toMatchObject({ status: 503, code: 'IDEMPOTENCY_BUSY' })
  expect({
    small: small.status,
    other: other.text,
    message: own.json.detail,
    key: await keys.get({ tenant: 'shop', key: 'own' }),
    client: readResponse(new Response(null, own), own.bytes).says,
    metrics: await metrics.metrics(),
  }).toEqual({
    small: 201,
    other: '200000',
    message: expect.stringContaining(`${MIB} bytes`),
    key: undefined,
    client: 'refused',
    metrics: expect.stringContaining('unavez_limit_refusals_total{limit="bufferedBytes"} 3'),
  })
  stalled.destroy()
  await heldIs(0)
  expect((await post(url, 'own', body, { 'transfer-encoding': 'chunked' })).text).toBe('200000')
})

test('retries that do not read share one copy of the response', async () => {
  const { guard, url, heldIs, stall } = await serving({}, (_req, res) => res.end(LARGE))
  await post(url, 'k', '')
  await heldIs(0)
  const readers = Array.from({ length: 10 }, () => stall('k'))
  await Promise.all(readers.map((socket) => once(socket, 'readable')))
  expect(guard.memory.budget.held).toBe(LARGE.length)
  for (const socket of readers) socket.destroy()
  await heldIs(0)
})

test('only 16 retries are sent one large response at a time, and those that do not read give way', async () => {
  const { url, heldIs, stall } = await serving({ sendTimeout: '1h' }, (_req, res) => res.end(LARGE))
  await post(url, 'k', '')
  await heldIs(0)
  const stalled = Array.from({ length: 16 }, () => stall('k'))
  await Promise.all(stalled.map((socket) => once(socket, 'readable')))
  expect((await post(url, 'k', '')).bytes).toHaveLength(LARGE.length)
  await heldIs(0)
  for (const socket of stalled) expect((await text(socket)).length).toBeLessThan(LARGE.length)
})

test('a caller that does not read is cut off, first or retry, and its result is kept', async () => {
  const { url, heldIs, stall } = await serving({ sendTimeout: '1s' }, (_req, res) => res.end(LARGE))
  for (const _caller of ['first', 'retry']) {
    const socket = stall('k')
    await once(socket, 'readable')
    await heldIs(0)
    expect((await text(socket)).length).toBeLessThan(LARGE.length)
  }
  expect((await post(url, 'k', '')).replayed).toBe(true)
})

test("a large answer leaves its connection's timeout as it was", async () => {
  const timeouts = []
  const { url, heldIs } = await serving({}, (req, res) => {
    req.socket.server.keepAliveTimeout = 0
    timeouts.push(() => req.socket.timeout)
    res.end(LARGE)
  })
  const [response] = await once(request(url, { method: 'POST', headers: { 'idempotency-key': 'k' } }).end(), 'response')
  await text(response)
  await heldIs(0)
  expect(timeouts[0]()).toBe(0)
})

test('streamed responses wait for room, and each reaches its caller and is saved', async () => {
  const all = latch()
  let [started, most] = [0, 0]
  function* chunks() {
    for (let count = 0; count < 40; count++) {
      most = Math.max(most, guard.memory.budget.held)
      yield LARGE.subarray(0, 10_000)
    }
  }
  const { guard, url, heldIs } = await serving({ limits: { bufferedBytes: MIB } }, async (_req, res) => {
    if (++started === 12) all.open()
    await all
    await pipeline(Readable.from(chunks()), res)
  })
  const keys = Array.from({ length: 12 }, (_, index) => `k${index}`)
  const first = await Promise.all(keys.map((key) => post(url, key)))
  expect(new Set(first.map(({ bytes }) => bytes.length))).toEqual(new Set([400_000]))
  for (const key of keys) expect(await post(url, key)).toMatchObject({ replayed: true, text: first[0].text })
  expect(most).toBeLessThan(1.5 * MIB)
  await heldIs(0)
})

test('a small payment is answered while a large body is being compared', async () => {
  const { send, guard } = guarded()
  const body = `{${Array.from({ length: 100_000 }, (_, index) => `"${index}":1`).join()}}`
  const order = []
  const large = send('large', body).then(() => order.push('large'))
  while (guard.memory.budget.held !== body.length && order.length === 0) await new Promise(setImmediate)
  await new Promise(setImmediate)
  await send('small', '{}', { tenant: 'other' }).then(() => order.push('small'))
  await large
  expect(order).toEqual(['small', 'large'])
})

test('a large retry is still recognised after the ignored fields have changed', async () => {
  const body = (sentAt) => JSON.stringify({ sentAt, items: Array(20_000).fill(1) })
  const before = guarded({ ignore: ['sentAt'] })
  await before.send('k', body(1))
  expect((await guarded({ store: before.store }).send('k', body(2))).replayed).toBe(true)
})

test('a body in chunks of one byte arrives whole, and a Fetch handler gets it in one piece', async () => {
  const { guard, stall } = await serving({})
  const socket = stall(
    'k',
    `connection: close\r\ntransfer-encoding: chunked\r\n\r\n${'1\r\nx\r\n'.repeat(50_000)}0\r\n\r\n`,
  )
  expect(await text(socket)).toMatch(/\r\n50000(\r\n|$)/)

  const handle = forFetch(guard, { tenant: 'shop' }, async (request) => {
    const sizes = []
    for await (const chunk of request.clone().body) sizes.push(chunk.length)
    return Response.json({ sizes, length: (await request.text()).length })
  })
  const body = ReadableStream.from(Array(5000).fill(Buffer.from('x')))
  const answer = await handle(
    new Request('http://a/', { method: 'POST', headers: { 'idempotency-key': 'f' }, body, duplex: 'half' }),
  )
  expect(await answer.json()).toEqual({ sizes: [5000], length: 5000 })
})

test('one turn of the event loop takes no more tiny chunks than one read of the connection holds', async () => {
  let [inThisTurn, most] = [0, 0]
  const { server } = await serve((req, res) => {
    req.on('data', chunkPacer(req)).on('end', () => res.end())
    req.on('data', () => {
      if (inThisTurn++ === 0) setImmediate(() => (inThisTurn = 0))
      most = Math.max(most, inThisTurn)
    })
  })
  const socket = connect(server.address().port, '127.0.0.1')
  socket.write('POST / HTTP/1.1\r\nhost: a\r\nconnection: close\r\ntransfer-encoding: chunked\r\n\r\n')
  socket.write(`${'1\r\nx\r\n'.repeat(400_000)}0\r\n\r\n`)
  await text(socket)
  // A read is 64 KiB, and a chunk takes six bytes. Up to 1,024 may come before the read that starts the rest.
  expect(most).toBeLessThan(12_000)
})
