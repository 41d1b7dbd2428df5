/** Real timeouts, errors and hang-ups, beside the generated ones of who-answers.test.ts. */
import { AsyncResource } from 'node:async_hooks'
import { randomUUID } from 'node:crypto'
import { EventEmitter, once } from 'node:events'
import { connect } from 'node:http2'
import { PassThrough } from 'node:stream'
import { text } from 'node:stream/consumers'
import { getRequestListener } from '@hono/node-server'
import { HttpException } from '@nestjs/common'
import axios from 'axios'
import connectTimeout from 'connect-timeout'
import express from 'express'
import Fastify from 'fastify'
import { Hono } from 'hono'
import { every } from 'hono/combine'
import { HTTPException } from 'hono/http-exception'
import { timeout as honoTimeout } from 'hono/timeout'
import createError from 'http-errors'
import { throwError, timeout } from 'rxjs'
import { describe, expect, onTestFinished, test, vi } from 'vitest'
import { idempotent as forExpress } from '../../src/adapters/express.js'
import { idempotent as forFastify } from '../../src/adapters/fastify.js'
import { idempotent as forHono } from '../../src/adapters/hono.js'
import { idempotent as forNode } from '../../src/adapters/node.js'
import { createGuard, openMemory } from '../../src/index.js'
import { frameworks } from '../support/frameworks.js'
import { latch, post, serve, silent } from '../support/http.js'
import { serveNest } from '../support/nest.js'

const options = { tenant: 'shop' }
const urlOf = async (listener) => (await serve(listener)).url

/** `finished` opens when the first attempt's outcome has been written. */
function newGuard(settings = {}) {
  const guard = createGuard({ store: openMemory(), logger: silent, ...settings })
  const finished = latch()
  guard.subscribe((event) => event.type === 'finished' && finished.open())
  return { guard, finished }
}

/** Long enough for the claim to be made first, on a busy machine. */
const PATIENCE = 150
const nestTimeout = {
  intercept: (_context, next) =>
    next.handle().pipe(timeout({ first: PATIENCE, with: () => throwError(() => new HttpException('busy', 429)) })),
}
const expressPay = (pay) => async (_req, res) => res.status(201).json(await pay())
const quietExpress = () => express().set('env', 'test')

const TIMEOUTS = {
  'connect-timeout, outside': (guard, pay) =>
    urlOf(quietExpress().post('/', connectTimeout(PATIENCE), forExpress(guard, options, expressPay(pay)))),
  'connect-timeout, inside': (guard, pay) =>
    urlOf(quietExpress().post('/', forExpress(guard, options, connectTimeout(PATIENCE), expressPay(pay)))),
  async "Fastify's handlerTimeout"(guard, pay) {
    const schema = { response: { 201: { type: 'object', properties: { id: { type: 'number' } } } } }
    const handler = async (_request, reply) => reply.code(201).send({ ...(await pay()), secret: 1 })
    // Fastify stops this timer once a body has been read, so the request's is left alone.
    const app = Fastify().addContentTypeParser('application/json', (_request, _payload, done) => done(null, {}))
    await app.post('/', forFastify(guard, options, { schema, handlerTimeout: PATIENCE, handler })).ready()
    return urlOf(app.routing)
  },
  "Hono's timeout, outside": (guard, pay) =>
    urlOf(honoListener(honoTimeout(PATIENCE), forHono(guard, options), async (c) => c.json(await pay(), 201))),
  "Hono's timeout, inside": (guard, pay) =>
    urlOf(honoListener(forHono(guard, options), honoTimeout(PATIENCE), async (c) => c.json(await pay(), 201))),
  'a Nest interceptor, outside': (guard, pay) => serveNest('Express', { guard, pay, outer: [nestTimeout] }),
  'a Nest interceptor, inside': (guard, pay) => serveNest('Fastify', { guard, pay, inner: [nestTimeout] }),
  'connect-timeout around Nest': (guard, pay) =>
    serveNest('Express', { guard, pay, middleware: connectTimeout(PATIENCE) }),
  'a Nest interceptor, around a controller with @Res': (guard, pay) =>
    serveNest('Fastify', {
      guard,
      outer: [nestTimeout],
      writesItself: true,
      pay: async (reply) => void reply.send(await pay()),
    }),
}

/** After these, the late answer does not pass through all that the app has put around its handler. */
const MISS_MIDDLEWARE = ["Hono's timeout, inside", 'a Nest interceptor, outside', 'a Nest interceptor, inside']
const NOT_STORED = { status: 409, text: expect.stringContaining('its response is not stored') }

function honoListener(...handlers) {
  return getRequestListener(new Hono().post('/', ...handlers).fetch, { overrideGlobalObjects: false })
}

test.each(Object.entries(TIMEOUTS))(
  "%s answers at once, and the handler's late answer completes the key",
  async (name, start) => {
    const { guard, finished } = newGuard()
    const provider = latch()
    const pay = vi.fn(() => provider)
    const url = await start(guard, pay)
    const first = await post(url, 'k')
    expect(first.status).toBeGreaterThanOrEqual(429)
    expect(first.headers['idempotency-status']).toBe('unknown')
    provider.open({ id: 1 })
    await finished
    expect(await post(url, 'k')).toMatchObject(
      MISS_MIDDLEWARE.includes(name) ? NOT_STORED : { status: 201, text: '{"id":1}', replayed: true },
    )
    expect(pay).toHaveBeenCalledTimes(1)
  },
)

test('an error that a Nest controller passes to next() holds the key', async () => {
  const pay = vi.fn((_response, next) => next(Object.assign(new Error('provider'), { statusCode: 429 })))
  const url = await serveNest('Express', { ...newGuard(), pay, writesItself: true })
  const [first, retry] = [await post(url, 'k'), await post(url, 'k')]
  expect({ first: first.status, retry: retry.status, runs: pay.mock.calls.length }).toEqual({
    first: 429,
    retry: 409,
    runs: 1,
  })
})

test('middleware that has refused a request cannot start its handler afterwards', async () => {
  const [checked, pay] = [latch(), vi.fn()]
  const slowCheck = (_req, res, next) => res.sendStatus(429) && checked.then(() => next())
  await post(await urlOf(express().post('/', forExpress(newGuard().guard, options, slowCheck, pay))), 'k')
  checked.open()
  await new Promise(setImmediate)
  expect(pay).not.toHaveBeenCalled()
})

test("a 429 that the app's own res.json throws, once the handler has paid, does not free the key", async () => {
  const pay = vi.fn()
  const app = quietExpress().post('/', forExpress(newGuard().guard, options, expressPay(pay)))
  app.response.json = () => {
    throw createError(429)
  }
  const url = await urlOf(app)
  const [first, retry] = [await post(url, 'k'), await post(url, 'k')]
  expect({ first: first.status, retry: retry.status, runs: pay.mock.calls.length }).toEqual({
    first: 429,
    retry: 409,
    runs: 1,
  })
})

test("a timer's answer that middleware is still holding back does not get the handler's status", async () => {
  const { guard, finished } = newGuard()
  const [paying, provider] = [latch(), latch()]
  const slowTimer = (_req, res, next) => {
    const { end } = res
    res.end = (...args) => finished.then(() => setImmediate(() => end.apply(res, args)))
    paying.then(() => provider.open(void res.status(503).end('busy')))
    next()
  }
  const pay = expressPay(() => paying.open() ?? provider)
  const url = await urlOf(express().post('/', slowTimer, forExpress(guard, options, pay)))
  expect(await post(url, 'k')).toMatchObject({
    status: 503,
    text: 'busy',
    headers: { 'idempotency-status': 'unknown' },
  })
})

const pool = new AsyncResource('pool')
const UNSURE = {
  'outer code that the handler has set off'(guard, pay) {
    const load = new EventEmitter()
    const shed = (_req, res, next) => next(void load.once('high', () => res.sendStatus(429)))
    return urlOf(
      express().post(
        '/',
        shed,
        forExpress(guard, options, () => pay(load.emit('high'))),
      ),
    )
  },
  'a Hono timeout that is joined to the guard': (guard, pay) =>
    urlOf(honoListener(every(forHono(guard, options), honoTimeout(PATIENCE, new HTTPException(429))), () => pay())),
  'a Nest timeout around a queue that loses the async context'(guard, pay) {
    const queue = { intercept: (_context, next) => pool.runInAsyncScope(() => next.handle()) }
    return serveNest('Express', { guard, pay, inner: [nestTimeout, queue] })
  },
}

test.each(Object.entries(UNSURE))('a 429 from %s does not free the key', async (_name, start) => {
  const pay = vi.fn(() => new Promise(() => {}))
  const url = await start(newGuard().guard, pay)
  const [first, retry] = [await post(url, 'k'), await post(url, 'k')]
  expect({ first: first.status, retry: retry.status, runs: pay.mock.calls.length }).toEqual({
    first: 429,
    retry: 409,
    runs: 1,
  })
})

describe('an error with a status', () => {
  async function answersTo(handler, body?) {
    const route = forExpress(newGuard().guard, options, express.json({ limit: 100 }), handler)
    const url = await urlOf(quietExpress().post('/', route))
    const [first, retry] = [await post(url, 'k', body), await post(url, 'k', body)]
    return { first: first.status, retry: retry.code ?? retry.status, replayed: retry.replayed }
  }

  test.each([
    ['as it is', (error) => error],
    ['wrapped by http-errors', (error) => createError(error)],
    ['wrapped by http-errors with its status', (error) => createError(error.status, error)],
  ])("axios's error for a provider's 429, %s, holds the key", async (_how, wrap) => {
    const provider = await urlOf((_req, res) => res.writeHead(429).end())
    const pay = () => axios.post(provider, {}, { proxy: false }).catch((error) => Promise.reject(wrap(error)))
    expect(await answersTo(pay)).toMatchObject({ first: 429, retry: 'IDEMPOTENCY_CONFLICT' })
  })

  test("body-parser's errors count as their status", async () => {
    expect(await answersTo(vi.fn(), '{"amount"')).toEqual({ first: 400, retry: 400, replayed: true })
    expect(await answersTo(vi.fn(), `["${'x'.repeat(200)}"]`)).toEqual({ first: 413, retry: 413, replayed: false })
  })
})

describe('when the caller has hung up and the handler never answers', () => {
  async function hangUp(url, started) {
    const first = post(url, randomUUID())
    await started
    first.hangUp()
  }

  // Next.js is left out for the time that it takes to build: `unavez/fetch` never touches Node's response.
  test.each(Object.keys(frameworks).filter((name) => name !== 'Next.js'))(
    "%s tells an outer 'close' listener",
    async (name) => {
      const [started, closed] = [latch(), latch()]
      const work = () => started.open() ?? new Promise(() => {})
      const { url, server } = await frameworks[name].start(newGuard({ timeout: 100 }).guard, { work })
      onTestFinished(() => void server.close())
      server.prependListener('request', (_req, res) => res.on('close', () => closed.open(res.writableEnded)))
      await hangUp(`${url}/pay`, started)
      expect({ answered: await closed }).toEqual({ answered: false })
    },
  )

  test("the handler's own listener is told at the timeout, and not before", async () => {
    const { guard } = newGuard({ timeout: 100 })
    const [started, closed] = [latch(), latch()]
    const handler = (req, res) =>
      started.open(void res.on('close', () => closed.open(guard.operationOf(req).signal.aborted)))
    await hangUp(await urlOf(forNode(guard, options, handler)), started)
    expect({ timedOut: await closed }).toEqual({ timedOut: true })
  })
})

test('Fastify on HTTP/2 stores a streamed reply whose caller hangs up midway', async () => {
  const { guard, finished } = newGuard()
  const [stream, started, closed] = [new PassThrough(), latch(), latch()]
  const app = Fastify({ http2: true })
  app.post(
    '/',
    forFastify(guard, options, (_request, reply) => started.open() ?? reply.code(201).send(stream)),
  )
  app.server.on('request', (_req, res) => res.on('close', closed.open))
  const session = connect(await app.listen({ port: 0, host: '127.0.0.1' }))
  onTestFinished(() => session.destroy() ?? app.close())
  const send = () =>
    session
      .request({ ':method': 'POST', 'idempotency-key': 'k' })
      .on('error', () => {})
      .end()

  const first = send()
  stream.write('one ')
  await started
  first.destroy(new Error('reset'))
  await closed
  stream.end('two')
  await finished
  const retry = send()
  const [headers] = await once(retry, 'response')
  expect({ status: headers[':status'], body: await text(retry) }).toEqual({ status: 201, body: 'one two' })
})
