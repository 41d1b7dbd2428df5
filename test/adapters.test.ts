import { randomUUID } from 'node:crypto'
import { once } from 'node:events'
import { gunzipSync } from 'node:zlib'
import { afterAll, beforeAll, describe, expect, test } from 'vitest'
import { until } from '../harness/processes.js'
import { createGuard, createKeys, openMemory } from '../src/index.js'
import { frameworks } from './support/frameworks.js'
import { intercepted } from './support/guarded.js'
import { latch, post, silent } from './support/http.js'
import { REPLIES } from './support/replies.js'

describe.each(Object.entries(frameworks))('%s', (name, framework) => {
  const app = { work: undefined, beforeSave: undefined }
  const store = intercepted(openMemory(), async (call, perform) => {
    if (call === 'swap') await app.beforeSave?.()
    return perform()
  })
  const guard = createGuard({ store, logger: silent, limits: { requestBytes: 50_000, responseBytes: 100_000 } })
  let served
  beforeAll(async () => {
    served = await framework.start(guard, app)
  })
  afterAll(() => void served.server.close().closeAllConnections())

  /** A new key, whose runs do `work`. */
  function payment(work) {
    const key = randomUUID()
    const runs = []
    app.beforeSave = undefined
    app.work = (operation, json) => runs.push(operation.id) && work(operation, json)
    const info = () => createKeys({ store }).get({ tenant: 'shop', key })
    return { runs, info, send: (body?, headers?) => post(`${served.url}/pay`, key, body, headers) }
  }

  test('gives the handler its body and operation id, saves labels, and replays', async () => {
    const { send, runs, info } = payment(({ id }, { amount }) => ({ json: { id, amount } }))
    const first = await send()
    expect(first).toMatchObject({ status: 201, replayed: false, json: { id: runs[0], amount: 100 } })
    expect(await send(' {"amount":1e2}', { 'read-first': '1' })).toMatchObject({
      status: 201,
      replayed: true,
      text: first.text,
    })
    expect(await info()).toMatchObject({ operationId: runs[0], labels: { amount: '100' } })
    expect([(await send('{"amount":101}')).status, (await post(`${served.url}/pay`)).code, runs.length]).toEqual([
      422,
      'IDEMPOTENCY_KEY_REQUIRED',
      1,
    ])
  })

  test.runIf(framework.rawBytes)('tells apart numbers that a parser would round', async () => {
    const { send } = payment(() => ({ json: {} }))
    await send('{"account":9007199254740992}')
    expect((await send('{"account":9007199254740993}')).status).toBe(422)
  })

  test('replays though the handler changed the body', async () => {
    const { send } = payment((_operation, json) => ({ json: Object.assign(json, { amount: 1 }) }))
    await send()
    expect((await send()).replayed).toBe(true)
  })

  test('sends no byte before the outcome is saved', async () => {
    const { send } = payment(() => ({ chunks: [Buffer.from('a'), Buffer.from('b')] }))
    const connected = once(served.server, 'connection')
    let written
    app.beforeSave = async () => {
      const [socket] = await connected
      await new Promise(setImmediate)
      written = socket.bytesWritten
    }
    expect([(await send()).text, written]).toEqual(['ab', 0])
  })

  test.each([
    ['JSON', { json: { id: 1 } }, '{"id":1}'],
    ['a stream', { chunks: [Buffer.from('one '), Buffer.from('two')] }, 'one two'],
  ])('stores %s after the caller has hung up', async (_kind, plan, text) => {
    const [paid, finish] = [latch(), latch()]
    const { send, runs, info } = payment(() => paid.open() ?? finish.then(() => plan))
    const connected = once(served.server, 'connection')
    const first = send()
    const [[socket]] = await Promise.all([connected, paid])
    first.hangUp()
    await new Promise((closed) => socket.on('close', closed))
    finish.open()
    await until('it ends', async () => (await info()).state !== 'running')
    expect([await send(), runs.length]).toMatchObject([{ status: 201, text, replayed: true }, 1])
  })

  test('holds the key after a 500, unless the handler says that nothing was sent', async () => {
    const held = payment(() => ({ status: 500, json: {} }))
    expect([(await held.send()).status, (await held.send()).code, held.runs.length]).toEqual([
      500,
      'IDEMPOTENCY_CONFLICT',
      1,
    ])
    const freed = payment(({ setOutcome }) => setOutcome('not-executed') ?? { status: 500, json: {} })
    expect([(await freed.send()).status, (await freed.send()).status, freed.runs.length]).toEqual([500, 500, 2])
  })

  test("holds the key when an HTTP client's error has the status 429", async () => {
    const { send, runs, info } = payment(() =>
      Promise.reject(Object.assign(new Error('rate limited'), { status: 429, statusCode: 429 })),
    )
    expect((await send()).status).toBeGreaterThanOrEqual(429)
    expect([(await send()).code, (await info()).cause, runs.length]).toEqual(['IDEMPOTENCY_CONFLICT', 'throw', 1])
  })

  test.runIf(framework.httpError)("takes the framework's own HTTP error as its status", async () => {
    const { send, runs } = payment(() => Promise.reject(framework.httpError(429)))
    expect([(await send()).status, (await send()).status, runs.length]).toEqual([429, 429, 2])
  })

  test.runIf(name.startsWith('Nest'))('holds the key when an outer interceptor throws after the handler', async () => {
    const { send, runs } = payment(() => ({ json: {} }))
    expect([(await send(undefined, { 'fail-outside': '1' })).status, (await send()).status, runs.length]).toEqual([
      429, 409, 1,
    ])
  })

  test('holds the key when a stream breaks', async () => {
    async function* breaking() {
      yield Buffer.from('half')
      await new Promise(setImmediate)
      throw new Error('broken')
    }
    const { send, info } = payment(() => ({ chunks: breaking() }))
    expect(
      await send().then(
        ({ status }) => status,
        () => 500,
      ),
    ).toBe(500)
    expect((await info()).state).toBe('unknown')
  })

  test.each(REPLIES)('replays %s', async (_kind, plan, bytes) => {
    const { send, runs } = payment(() => plan)
    const [first, again] = [await send(), await send()]
    const { 'set-cookie': cookie, ...headers } = plan.headers ?? {}
    if (framework.dropsEncoding) delete headers['content-encoding']
    for (const answer of [first, again]) expect(answer).toMatchObject({ status: plan.status ?? 201, bytes, headers })
    expect([first.headers['set-cookie']?.[0], again.headers['set-cookie'], runs.length]).toEqual([cookie, undefined, 1])
  })

  test("keeps outer middleware's fresh headers on a replay", async () => {
    const { send } = payment(() => ({ json: {} }))
    const [first, again] = [
      await send(undefined, { origin: 'https://a.test' }),
      await send(undefined, { origin: 'https://b.test' }),
    ]
    expect([again.replayed, again.headers['access-control-allow-origin']]).toEqual([true, 'https://b.test'])
    expect(again.headers['x-request-id']).toMatch(/^[\da-f-]{36}$/)
    expect(again.headers['x-request-id']).not.toBe(first.headers['x-request-id'])
  })

  test.runIf(framework.compresses)('works beside compression', async () => {
    const json = { text: 'x'.repeat(5000) }
    const { send } = payment(() => ({ json }))
    const zipped = async () => JSON.parse(gunzipSync((await send(undefined, { 'accept-encoding': 'gzip' })).bytes))
    expect([await zipped(), (await send()).json, await zipped()]).toEqual([json, json, json])
  })

  test('refuses a request over the limit, and streams a response over the limit whole', async () => {
    const { send, runs } = payment(() => ({ chunks: Array(40).fill(Buffer.alloc(30_000, 'x')) }))
    expect([(await send(JSON.stringify({ pad: 'x'.repeat(60_000) }))).status, runs.length]).toEqual([413, 0])
    expect([(await send()).bytes.length, (await send()).code, runs.length]).toEqual([
      1_200_000,
      'IDEMPOTENCY_CONFLICT',
      1,
    ])
  })
})
