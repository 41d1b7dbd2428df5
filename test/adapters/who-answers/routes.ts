/**
 * Every shape of route under a whole app's guard. Each must be refused before any of its functions runs, or pay at most
 * once and put every retry through its checks. The frameworks come from `load`, so that they can be instrumented first.
 */
import { randomUUID } from 'node:crypto'
import { once } from 'node:events'
import { createServer } from 'node:http'
import * as forExpress from '../../../src/adapters/express.js'
import * as forFastify from '../../../src/adapters/fastify.js'
import * as forHono from '../../../src/adapters/hono.js'
import * as forKoa from '../../../src/adapters/koa.js'
import { createGuard, openMemory } from '../../../src/index.js'

const PATH = '/orders/:id/pay'
const isCheck = (name) => name === 'signIn' || name === 'checkRole'

/**
 * `param` checks the role in `router.param`. With `own`, the route has its own `idempotent()` around all that pays.
 * With `isLineLast`, the guard's line follows the route. With `isUnseen`, the route is added once the app has started.
 */
const ROUTES = [
  { functions: ['pay'] },
  { functions: ['payAndThrow'] },
  { functions: ['pay'], param: true },
  { functions: ['charge', 'respond'] },
  { functions: ['signIn', 'charge', 'respond'] },
  { functions: ['signIn', 'payAndThrow', 'audit'] },
  { functions: ['signIn', 'checkRole', 'pay'] },
  { functions: ['signIn', 'checkRole', 'payAndThrow'] },
]
const vary = (name, values) => (shape) => values.map((value) => ({ ...shape, [name]: value }))
const SHAPES = ROUTES.flatMap(vary('isDeclared', [true, false]))
  .flatMap(vary('own', [false, true]))
  .flatMap((shape) => [shape, { ...shape, isLineLast: true }, { ...shape, isUnseen: true }])
  .filter(({ functions, isDeclared }) => isDeclared || functions.includes('signIn'))

/** Each step gives a status to answer with, or passes the request on. */
function stepsOf(seen) {
  const pay = () => void seen.payments++
  const steps = {
    signIn: (user) => (user ? undefined : 401),
    checkRole: (user) => (user === 'admin' ? undefined : 403),
    charge: pay,
    pay: () => pay() ?? 201,
    payAndThrow: () => pay() ?? Promise.reject(new Error('The provider timed out')),
    respond: () => 201,
    audit: () => undefined,
  }
  return (name) => async (user) => {
    seen.calls++
    return steps[name](user)
  }
}

/** The route's functions, as its framework takes them. */
function functionsOf({ functions, isDeclared, own }, { beforeReplay }, make, wrap) {
  const count = functions.filter(isCheck).length
  const checks = functions.slice(0, count).map((name) => (isDeclared ? beforeReplay(make(name)) : make(name)))
  const rest = functions.slice(count).map(make)
  return [...checks, ...(own ? [wrap(rest)].flat() : rest)]
}

async function listening(server) {
  if (!server.listening) await once(server, 'listening')
  return server
}

const onExpress = (load, name) => ({
  hasParam: true,
  addsLate: true,
  async start(shape, { guard, step, options, ownOptions, onError }) {
    const express = load(name)
    const make = (name) => async (req, res, next) => {
      const status = await step(name)(req.get('user'))
      return status ? res.status(status).send(randomUUID()) : next()
    }
    const [app, router] = [express(), express.Router()]
    const wrap = (rest) => forExpress.idempotent(guard, ownOptions, ...rest)
    const addRoute = () => router.post('/:id/pay', ...functionsOf(shape, forExpress, make, wrap))
    if (shape.param) router.param('id', (req, res, next) => make('checkRole')(req, res, next))
    if (!shape.isLineLast) forExpress.guardRoutes(app, guard, options)
    if (!shape.isUnseen) addRoute()
    const render = (error, _req, res, _next) => res.status(400).send(onError(error))
    // The second hears an error that is passed on twice.
    app.use('/orders', router).use(render, render)
    if (shape.isLineLast) forExpress.guardRoutes(app, guard, options)
    const server = await listening(app.listen(0, '127.0.0.1'))
    if (shape.isUnseen) addRoute()
    return server
  },
})

const onKoa = (load) => ({
  hasParam: true,
  addsLate: true,
  async start(shape, { guard, step, options, ownOptions, onError }) {
    const [Koa, { Router }] = [load('koa'), load('@koa/router')]
    const make = (name) => async (ctx, next) => {
      const status = await step(name)(ctx.get('user'))
      return status ? Object.assign(ctx, { status, body: randomUUID() }) : next()
    }
    const [app, router] = [new Koa(), new Router({ prefix: '/orders' })]
    const wrap = (rest) => forKoa.idempotent(guard, ownOptions, ...rest)
    const addRoute = () => router.post('/:id/pay', ...functionsOf(shape, forKoa, make, wrap))
    if (shape.param) router.param('id', (_id, ctx, next) => make('checkRole')(ctx, next))
    if (!shape.isUnseen) addRoute()
    app.use((ctx, next) => next().catch((error) => Object.assign(ctx, { status: 400, body: onError(error) })))
    if (!shape.isLineLast) forKoa.guardRoutes(app, guard, options)
    app.use(router.routes())
    if (shape.isLineLast) forKoa.guardRoutes(app, guard, options)
    const server = await listening(app.listen(0, '127.0.0.1'))
    if (shape.isUnseen) addRoute()
    return server
  },
})

/** For a framework whose `idempotent()` takes one function. */
const inTurn = (names, step) => async (user) => {
  for (const name of names) {
    const status = await step(name)(user)
    if (status) return status
  }
}

function split({ functions, own, isDeclared }, { beforeReplay }, make) {
  const count = own ? functions.filter(isCheck).length : functions.length - 1
  const earlier = functions
    .slice(0, count)
    .map((name) => (isDeclared && isCheck(name) ? beforeReplay(make(name)) : make(name)))
  return { earlier, last: functions.slice(count) }
}

const onFastify = (load) => ({
  async start(shape, { guard, step, options, ownOptions, onError }) {
    const answering = (run) => async (request, reply) => {
      const status = await run(request.headers.user)
      if (status) return reply.code(status).send(randomUUID())
    }
    const { earlier, last } = split(shape, forFastify, (name) => answering(step(name)))
    const route = { preHandler: earlier, handler: answering(inTurn(last, step)) }
    const app = load('fastify')().setErrorHandler((error, _request, reply) => reply.code(400).send(onError(error)))
    if (!shape.isLineLast) forFastify.guardRoutes(app, guard, options)
    app.post(PATH, shape.own ? forFastify.idempotent(guard, ownOptions, route) : route)
    if (shape.isLineLast) forFastify.guardRoutes(app, guard, options)
    await app.listen({ port: 0, host: '127.0.0.1' })
    return app.server
  },
})

const onNest = (load, platform, adapter) => ({
  async start(shape, { guard, step, options, ownOptions, onError }) {
    load('reflect-metadata')
    const { Controller, Module, Post, Req, UseInterceptors } = load('@nestjs/common')
    const forNest = await import('../../../src/adapters/nest.js')
    const { earlier, last } = split(shape, forNest, (name) => ({
      async intercept(context, next) {
        const status = await step(name)(context.switchToHttp().getRequest().headers.user)
        if (!status) return next.handle()
        context.switchToHttp().getResponse().status(status)
        return load('rxjs').of('')
      },
    }))
    class Orders {
      async pay(request) {
        await inTurn(last, step)(request.headers.user)
        return randomUUID()
      }
    }
    Req()(Orders.prototype, 'pay', 0)
    for (const decorate of [
      Post(':id/pay'),
      UseInterceptors(...earlier.slice(1)),
      ...(shape.own ? [forNest.Idempotent(ownOptions)] : []),
    ])
      decorate(Orders.prototype, 'pay', Object.getOwnPropertyDescriptor(Orders.prototype, 'pay'))
    for (const decorate of [Controller('orders'), UseInterceptors(...earlier.slice(0, 1))]) decorate(Orders)
    class Root {}
    Module({
      imports: [forNest.IdempotencyModule.forRoot({ guard, ...options, everyRoute: true })],
      controllers: [Orders],
    })(Root)
    const app = await load('@nestjs/core').NestFactory.create(Root, new (load(platform)[adapter])(), { logger: false })
    app.useGlobalFilters({ catch: (error, host) => host.switchToHttp().getResponse().status(400).send(onError(error)) })
    return app.listen(0, '127.0.0.1')
  },
})

const onHono = (load, name) => ({
  refusesAtStart: false,
  async start(shape, { guard, step, options, ownOptions, onError }) {
    const make = (name) => async (c, next) => {
      const status = await step(name)(c.req.header('user'))
      return status ? c.text(randomUUID(), status) : next()
    }
    const wrap = (rest) => [forHono.idempotent(guard, ownOptions), ...rest]
    const app = new (load(name).Hono)().onError((error, c) => c.text(onError(error), 400))
    app.use(forHono.idempotent(guard, options))
    app.post(PATH, ...functionsOf(shape, forHono, make, wrap))
    const listener = load('@hono/node-server').getRequestListener(app.fetch, { overrideGlobalObjects: false })
    return listening(createServer(listener).listen(0, '127.0.0.1'))
  },
})

export const routeApps = (load) => ({
  'Express 4': onExpress(load, 'express4'),
  'Express 5': onExpress(load, 'express'),
  Koa: onKoa(load),
  Fastify: onFastify(load),
  'Nest on Express': onNest(load, '@nestjs/platform-express', 'ExpressAdapter'),
  'Nest on Fastify': onNest(load, '@nestjs/platform-fastify', 'FastifyAdapter'),
  'Hono 4': onHono(load, 'hono'),
  'Hono 5': onHono(load, 'hono5'),
})

/** `hidesRoutes`: instrumentation has replaced the functions by the time of a line that comes last, so that is refused. */
export async function faultsOfRoutes(app, { hidesRoutes = false } = {}) {
  const faults = []
  for (const shape of SHAPES) {
    if ((shape.param && !app.hasParam) || (shape.isUnseen && !app.addsLate)) continue
    const seen = await play(app, shape)
    const found =
      hidesRoutes && shape.isLineLast
        ? [/call guardRoutes\(\) before app.use/.test(seen.startError) || 'hidden routes were not refused']
        : audit(shape, seen, app)
    faults.push(...found.filter((one) => one !== true).map((fault) => `${fault}: ${JSON.stringify(shape)}`))
  }
  return faults
}

async function play(app, shape) {
  const seen = { payments: 0, calls: 0, errors: [], tenants: [], startError: undefined, answers: {} }
  const quiet = () => {}
  const guard = createGuard({ store: openMemory(), logger: { debug: quiet, info: quiet, warn: quiet, error: quiet } })
  guard.subscribe((event) => event.type === 'claimed' && seen.tenants.push(event.tenant))
  const parts = {
    guard,
    step: stepsOf(seen),
    options: { tenant: (request) => request.headers?.shop ?? request.req.header('shop') },
    ownOptions: { tenant: 'own', timeout: '20s' },
    onError: (error) => `${seen.errors.push(error.message)}`,
  }
  const server = await app.start(shape, parts).catch((error) => void Object.assign(seen, { startError: error.message }))
  const key = { 'idempotency-key': 'k' }
  const callers = {
    first: { ...key, user: 'admin' },
    retry: { ...key, user: 'admin' },
    viewer: { ...key, user: 'viewer' },
    stranger: key,
    keyless: { user: 'admin' },
  }
  for (const [caller, headers] of Object.entries(server ? callers : {})) {
    const url = `http://127.0.0.1:${server.address().port}/orders/7/pay`
    const answer = await fetch(url, { method: 'POST', headers: { shop: 'acme', ...headers } })
    seen.answers[caller] = { status: answer.status, text: await answer.text() }
  }
  server?.close().closeAllConnections()
  await guard.close()
  return seen
}

/** Gives true for each rule that holds, and words for each that does not. */
function audit({ functions, isDeclared, own, param, isUnseen }, seen, { refusesAtStart = true }) {
  const { first, retry, viewer, stranger, keyless } = seen.answers
  const earlier = functions.slice(0, -1)
  if (!own && earlier.some((name) => !isDeclared || !isCheck(name))) {
    const messages =
      refusesAtStart && !isUnseen ? [seen.startError] : Object.keys(seen.answers).map((_, index) => seen.errors[index])
    const isClear = (message) =>
      [`POST ${PATH}`, 'beforeReplay(', 'idempotent('].every((part) => message?.includes(part))
    return [
      seen.calls === 0 || `a refused route ran its functions, and paid ${seen.payments} times`,
      (messages.length > 0 && messages.every(isClear)) || 'the route was not refused with its name and both cures',
    ]
  }
  if (seen.startError) return [`the app did not start: ${seen.startError}`]
  const throws = functions.includes('payAndThrow')
  return [
    seen.payments === 1 || `paid ${seen.payments} times`,
    `${seen.tenants}` === (own ? 'own' : 'acme') || `the key was claimed for ${seen.tenants}`,
    first.status === (throws ? 400 : 201) || `the first answer was ${first.status}`,
    (throws ? retry.status === 409 : retry.text === first.text) || `the retry got ${retry.status}`,
    seen.errors.length === (throws ? 1 : 0) || `the error handler heard [${seen.errors}]`,
    keyless.status === 400 || 'a request with no key was let through',
    !(param || functions.includes('checkRole')) || viewer.status === 403 || `a viewer got ${viewer.status}`,
    !functions.includes('signIn') || stranger.status === 401 || `a stranger got ${stranger.status}`,
  ]
}
