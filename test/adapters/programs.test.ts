/** Ordinary programs, which must keep working though the handler's answer is told apart from everybody else's. */
import 'reflect-metadata'
import { AsyncResource } from 'node:async_hooks'
import { randomUUID } from 'node:crypto'
import { readFileSync } from 'node:fs'
import { PassThrough, pipeline, Readable } from 'node:stream'
import { types } from 'node:util'
import { gunzipSync } from 'node:zlib'
import serverlessExpress from '@codegenie/serverless-express'
import compression from 'compression'
import express5 from 'express'
import express4 from 'express4'
import Fastify from 'fastify'
import { Hono } from 'hono'
import { Hono as OldestHono } from 'hono4.0'
import Koa from 'koa'
import { describe, expect, test } from 'vitest'
import { ROOT } from '../../harness/processes.js'
import { idempotent as forExpress } from '../../src/adapters/express.js'
import { idempotent as forFastify } from '../../src/adapters/fastify.js'
import { idempotent as forHono } from '../../src/adapters/hono.js'
import { idempotent as forKoa } from '../../src/adapters/koa.js'
import { createGuard, openMemory } from '../../src/index.js'
import { latch, post, serve, silent } from '../support/http.js'
import { serveNest } from '../support/nest.js'

const guard = createGuard({ store: openMemory(), logger: silent })
const options = { tenant: 'shop' }
const PAID = { status: 201, text: '{"id":1}' }

/** Calls back outside the caller's async context, as a pooled connection does. */
const pool = new AsyncResource('pool')
const query = (callback) => void setImmediate(() => pool.runInAsyncScope(callback))

async function expectReplayed(url, expected = PAID, headers = {}) {
  const key = randomUUID()
  const [first, retry] = [await post(url, key, undefined, headers), await post(url, key, undefined, headers)]
  expect(first).toMatchObject({ ...expected, replayed: false })
  expect(retry).toMatchObject({ ...expected, replayed: true })
  expect(first.headers).not.toHaveProperty('idempotency-status')
  return { first, retry }
}

describe.each([
  [4, express4],
  [5, express5],
])('Express %i', (_version, express) => {
  const pay = (_req, res) => res.status(201).json({ id: 1 })
  const middleware = (setUp) => (_req, res, next) => next(void setUp(res))
  const start = async (outer, ...inner) =>
    (await serve(express().post('/', ...outer, forExpress(guard, options, ...inner)))).url

  const WRAPPERS = {
    'wraps res.json, bound to the response'(res) {
      const json = res.json.bind(res)
      res.json = (body) => json(body)
    },
    'wraps res.json, and finishes from a pooled callback'(res) {
      const json = res.json.bind(res)
      res.json = (body) => query(() => json(body))
    },
    'wraps res.end, and finishes from a pooled callback'(res) {
      const { end } = res
      res.end = (...args) => query(() => end.apply(res, args))
    },
  }
  for (const [name, wrap] of Object.entries(WRAPPERS)) {
    test(`outer middleware that ${name}`, async () => expectReplayed(await start([middleware(wrap)], pay)))
    test(`inner middleware that ${name}`, async () => expectReplayed(await start([], middleware(wrap), pay)))
  }

  const helper = middleware((res) => {
    res.ok = (body) => res.status(201).json(body)
  })
  test.each([
    ['from a pooled callback', [], [(req, res) => query(() => pay(req, res))]],
    ["through an outer helper's closure", [helper], [(_req, res) => query(() => res.ok({ id: 1 }))]],
    ["through an inner helper's closure", [], [helper, (_req, res) => query(() => res.ok({ id: 1 }))]],
    ['through req.res', [], [(req) => setImmediate(() => pay(req, req.res))]],
    ['with a pipe', [], [(_req, res) => query(() => Readable.from(['{"id"', ':1}']).pipe(res.status(201)))]],
    ['and then calls next', [], [(req, res, next) => next(void pay(req, res))]],
  ])('a handler that answers %s', async (_how, outer, inner) => expectReplayed(await start(outer, ...inner)))

  const PIPES = {
    pipe: (source, res) => source.pipe(res),
    pipeline: (source, res) => pipeline(source, res, () => {}),
  }
  for (const [name, pipe] of Object.entries(PIPES)) {
    test.each(['before', 'after'])(`a handler hears no hang-up %s its ${name} into req.res begins`, async (when) => {
      const [key, started, closed, source] = [randomUUID(), latch(), latch(), new PassThrough()]
      const watch = middleware((res) => res.on('close', closed.open))
      const url = await start([watch], async (req) => {
        started.open()
        if (when === 'before') await closed
        pipe(source, req.res)
        await closed
        setImmediate(() => source.end(PAID.text))
      })
      const first = post(url, key)
      await started
      first.hangUp()
      await expect.poll(() => post(url, key), { timeout: 5000 }).toMatchObject({ text: PAID.text, replayed: true })
    })
  }

  test("the handler's response is a plain one, behind a parser too", async () => {
    const handler = (_req, res) => res.status(201).json({ isProxy: types.isProxy(res), isApps: res.app !== undefined })
    await expectReplayed(await start([], express.json(), handler), { json: { isProxy: false, isApps: true } })
  })

  test('a cookie that is set through req.res joins those of the handler', async () => {
    const handler = (req, res) => {
      res.cookie('own', '1')
      req.res.cookie('session', '2')
      pay(req, res)
    }
    const { first } = await expectReplayed(await start([], handler))
    expect(first.headers['set-cookie']).toEqual(['own=1; Path=/', 'session=2; Path=/'])
  })

  test('the handler sees what earlier code has put on the response, and a logger what the handler has', async () => {
    const [mark, logged] = [Symbol('mark'), latch()]
    const earlier = middleware((res) => {
      Object.assign(res, { plain: 1, [mark]: 2 }).locals.local = 3
      Object.defineProperty(res, 'hidden', { value: 4 })
      res.on('finish', () => logged.open(res.payoutId))
    })
    const handler = (_req, res) => {
      res.payoutId = 7
      res.json([res.plain, res[mark], res.locals.local, res.hidden])
    }
    await expectReplayed(await start([earlier], handler), { json: [1, 2, 3, 4] })
    expect(await logged).toBe(7)
  })

  test('an outer helper and the error handler see what the handler has put on its response', async () => {
    const report = (res) => res.status(201).json({ id: res.payoutId })
    const withHelper = middleware((res) => Object.assign(res, { report: () => report(res) }))
    await expectReplayed(await start([withHelper], (_req, res) => Object.assign(res, { payoutId: 1 }).report()))

    const fail = (_req, res, next) => next(Object.assign(res, { payoutId: 1 }) && new Error('down'))
    const app = express().post('/', forExpress(guard, options, fail))
    const { url } = await serve(app.use((_error, _req, res, _next) => report(res)))
    expect(await post(url, randomUUID())).toMatchObject({ text: PAID.text })
  })

  test('a later route answers for a handler that passed the request on', async () => {
    const route = forExpress(guard, options, (_req, _res, next) => next())
    await expectReplayed((await serve(express().post('/', route, (req, res) => query(() => pay(req, res))))).url)
  })

  test('render, with an engine that calls back from a pool', async () => {
    const app = express().engine('json', (_file, { id }, done) => query(() => done(null, `{"id":${id}}`)))
    const render = (_req, res) => res.status(201).render(`${ROOT}/package.json`, { id: 1 })
    await expectReplayed((await serve(app.post('/', forExpress(guard, options, render)))).url)
  })

  test('sendFile', async () => {
    const url = await start([], (_req, res) => res.sendFile('LICENSE', { root: ROOT }))
    await expectReplayed(url, { status: 200, text: readFileSync(`${ROOT}/LICENSE`, 'utf8') })
  })

  test('compression inside the guard', async () => {
    const url = await start([], compression({ threshold: 0 }), pay)
    const { first, retry } = await expectReplayed(url, { status: 201 }, { 'accept-encoding': 'gzip' })
    expect({ first: `${gunzipSync(first.bytes)}`, retry: `${gunzipSync(retry.bytes)}` }).toEqual({
      first: PAID.text,
      retry: PAID.text,
    })
  })

  test("listeners on both sides hear the end of the answer, and see the handler's status", async () => {
    const [outer, inner] = [latch(), latch()]
    const listen = (heard) => middleware((res) => res.on('finish', () => heard.open(res.statusCode)))
    await post(await start([listen(outer)], listen(inner), pay), randomUUID())
    expect({ outer: await outer, inner: await inner }).toEqual({ outer: 201, inner: 201 })
  })

  test('a parser inside the guard, on serverless-express', async () => {
    const echo = (req, res) => res.status(201).json(req.body)
    const handler = serverlessExpress({ app: express().post('/', forExpress(guard, options, express.json(), echo)) })
    const headers = { 'content-type': 'application/json', 'idempotency-key': randomUUID() }
    const event = {
      version: '2.0',
      rawPath: '/',
      requestContext: { http: { method: 'POST' } },
      headers,
      body: PAID.text,
    }
    expect(await handler(event, {})).toMatchObject({ statusCode: 201, body: PAID.text })
    expect(await handler(event, {})).toMatchObject({ body: PAID.text, headers: { 'idempotent-replayed': 'true' } })
  })
})

describe.each([
  ['Fastify', false],
  ['Fastify, with a helper on its reply', true],
])('%s', (_name, hasHelper) => {
  async function start(route, setUp = (_app) => {}) {
    const app = Fastify()
    if (hasHelper) app.addHook('onRequest', async (_request, reply) => void Object.assign(reply, { ok() {} }))
    setUp(app)
    await app.post('/', forFastify(guard, options, route)).ready()
    return (await serve(app.routing)).url
  }

  test.each([
    ['from a pooled callback', (_request, reply) => query(() => reply.code(201).send({ id: 1 }))],
    ['on a hijacked reply', (_request, reply) => query(() => reply.hijack().raw.writeHead(201).end(PAID.text))],
    ['with a Response', async () => new Response(PAID.text, { status: 201 })],
    ['without returning the reply', async (_request, reply) => void reply.code(201).send({ id: 1 })],
  ])('a handler that answers %s', async (_how, handler) => expectReplayed(await start(handler)))

  test("the route's schema and the app's decorators shape the answer, and onResponse sees it", async () => {
    const logged = latch()
    const schema = { response: { 201: { type: 'object', properties: { id: { type: 'number' } } } } }
    const url = await start({ schema, handler: (_request, reply) => reply.created({ id: 1, secret: 2 }) }, (app) => {
      app.decorateReply('created', function (body) {
        return this.code(201).send(body)
      })
      app.addHook('onSend', async (_request, reply, payload) => void Object.assign(reply, { payload }))
      app.addHook('onResponse', async (_request, reply) =>
        logged.open({ status: reply.statusCode, text: reply.payload }),
      )
    })
    await expectReplayed(url)
    expect(await logged).toEqual(PAID)
  })

  test('a thrown object that is no Error reaches the error handler', async () => {
    const url = await start(
      () => Promise.reject({ reason: 'down' }),
      (app) => app.setErrorHandler(({ reason }, _request, reply) => reply.code(502).send(reason)),
    )
    expect(await post(url, randomUUID())).toMatchObject({ status: 502, text: 'down' })
  })
})

test.each(['Express', 'Fastify'])(
  'Nest on %s: a controller that answers through @Res from a pooled callback',
  async (platform) => {
    const pay = (response) => query(() => response.status(201).send({ id: 1 }))
    await expectReplayed(await serveNest(platform, { guard, pay, writesItself: true }))
  },
)

test("Hono: a handler that answers from a pooled callback, with its own headers over outer middleware's", async () => {
  const app = new Hono().use((c, next) => next(c.header('cache-control', 'public')))
  app.post('/:id', forHono(guard, options), (c) => {
    c.status(201)
    const answer = () => c.json({ id: Number(c.req.param('id')) }, { headers: { 'cache-control': 'no-store' } })
    return new Promise((resolve) => query(() => resolve(answer())))
  })
  const send = (key) => app.request('/1', { method: 'POST', headers: { 'idempotency-key': key } })
  const key = randomUUID()
  for (const response of [await send(key), await send(key)]) {
    expect({
      status: response.status,
      text: await response.text(),
      ...Object.fromEntries(response.headers),
    }).toMatchObject({
      ...PAID,
      'cache-control': 'no-store',
    })
  }
})

test.each(['json', 'text', 'arrayBuffer'])(
  'Hono 4.0.0 compares a body that was read first with %s()',
  async (reader) => {
    const app = new OldestHono().use(async (c, next) => (await c.req[reader]()) && next())
    app.post('/', forHono(createGuard({ store: openMemory() }), options), (c) => c.text(crypto.randomUUID(), 201))
    const send = (body) => app.request('/', { method: 'POST', headers: { 'idempotency-key': 'k' }, body })
    const [first, retry, other] = [
      await send('{"amount":100}'),
      await send('{"amount":1e2}'),
      await send('{"amount":1}'),
    ]
    expect({ first: first.status, retry: await retry.text(), other: other.status }).toEqual({
      first: 201,
      retry: await first.text(),
      other: 422,
    })
  },
)

test("Koa: outer middleware reworks the handler's body once, and a GET needs no key", async () => {
  const app = new Koa().use(async (ctx, next) => {
    await next()
    ctx.body = { id: ctx.body }
  })
  app.use(
    forKoa(
      guard,
      options,
      (ctx) => new Promise((done) => query(() => done(Object.assign(ctx, { status: 201, body: 1 }).status))),
    ),
  )
  const { url } = await serve(app.callback())
  await expectReplayed(url)
  expect(await (await fetch(url)).text()).toBe(PAID.text)
})
