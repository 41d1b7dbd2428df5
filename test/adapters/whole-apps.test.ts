/** Whole apps on Fastify, Koa and Nest. They also go through the adapter suite and the generated test. */
import 'reflect-metadata'
import { randomUUID } from 'node:crypto'
import Router from '@koa/router'
import { Controller, Get, Module, Post, UnauthorizedException, UseGuards, UseInterceptors } from '@nestjs/common'
import { NestFactory } from '@nestjs/core'
import { ExpressAdapter } from '@nestjs/platform-express'
import { FastifyAdapter } from '@nestjs/platform-fastify'
import Fastify from 'fastify'
import { Hono } from 'hono'
import { except } from 'hono/combine'
import { Hono as OldestHono } from 'hono4.0'
import Koa from 'koa'
import { retry } from 'rxjs'
import { describe, expect, onTestFinished, test, vi } from 'vitest'
import * as fastify from '../../src/adapters/fastify.js'
import * as hono from '../../src/adapters/hono.js'
import * as koa from '../../src/adapters/koa.js'
import { beforeReplay, CurrentOperation, IdempotencyModule, Idempotent, idempotent } from '../../src/adapters/nest.js'
import { post, serve } from '../support/http.js'
import { AS_ANA, asStranger, KEPT_FROM_STRANGERS, twice, watchedGuard } from '../support/whole-apps.js'

const tenant = 'shop'
const OWN = { tenant: 'own', resumable: true }
const tenantByStep = ({ step, tenant }) => step('charge', () => ({ tenant }))

/** What every app here must do, with the same routes. */
async function expectWholeApp(url, { claims, faults }) {
  expect({
    authenticated: await asStranger(`${url}/shops/7/orders/1/pay`),
    own: (await post(`${url}/shops/7/orders/1/checkout`, 'k', '{}', AS_ANA)).json,
    skipped: await twice(`${url}/shops/7/orders/search`),
    get: await twice(`${url}/shops/7/orders/1`, 'GET'),
    missing: (await post(`${url}/shops/7/nowhere`, undefined)).status,
    noKey: (await post(`${url}/shops/7/orders/1/pay`, undefined, '{}', AS_ANA)).status,
    claims,
    faults,
  }).toEqual({
    authenticated: KEPT_FROM_STRANGERS,
    own: { tenant: 'own' },
    skipped: '201, then 201',
    get: '200, then 200',
    missing: 404,
    noKey: 400,
    claims: ['POST /shops/:shop/orders/:id/pay', 'POST /shops/:shop/orders/:id/checkout'],
    faults: [],
  })
}
const options = { tenant, skip: ['POST /shops/:shop/orders/search'] }

describe('Fastify', () => {
  const pay = (_request, reply) => reply.code(201).send(randomUUID())
  const listen = async (app) => (await serve((await app.ready()).routing)).url

  test('a plug-in is guarded, with the routes before its line and the plug-ins inside it, and no other', async () => {
    const watched = watchedGuard()
    const { guard } = watched
    const preHandler = async ({ headers }, reply) => (headers.authorization ? undefined : reply.code(401).send())
    const shop = async (plugin) => {
      plugin.post('/orders/:id/pay', { preHandler: fastify.beforeReplay(preHandler) }, pay)
      fastify.guardRoutes(plugin, guard, options)
      const orders = async (inner) => {
        inner.post('/search', pay).get('/:id', () => 'read')
        inner.post(
          '/:id/checkout',
          fastify.idempotent(guard, OWN, (request) => tenantByStep(guard.operationOf(request))),
        )
      }
      plugin.register(orders, { prefix: '/orders' })
    }
    const url = await listen(Fastify().register(shop, { prefix: '/shops/:shop' }).post('/outside', pay))
    expect(await twice(`${url}/outside`)).toBe('201, then 201')
    await expectWholeApp(url, watched)
  })

  test.each(['onRequest', 'preParsing', 'preValidation', 'onSend', 'onResponse'])(
    "a route's own %s hook must be declared too",
    async (name) => {
      const app = Fastify().post('/pay', { [name]: async () => {} }, pay)
      fastify.guardRoutes(app, watchedGuard().guard, options)
      await expect(app.ready()).rejects.toThrow(/refuses POST \/pay/)
    },
  )

  test("a plug-in's own line wins, and each method of a route is skipped by itself", async () => {
    const { guard } = watchedGuard()
    const app = Fastify().register(async (plugin) => {
      fastify.guardRoutes(plugin, guard, OWN)
      plugin.post('/own', (request) => tenantByStep(guard.operationOf(request)))
    })
    fastify.guardRoutes(app.all('/any', pay), guard, { tenant, skip: ['PUT /any'] })
    const url = await listen(app)
    expect({
      own: (await post(`${url}/own`, 'k')).json,
      post: await twice(`${url}/any`),
      put: await twice(`${url}/any`, 'PUT'),
      get: await twice(`${url}/any`, 'GET'),
    }).toEqual({ own: { tenant: 'own' }, post: 'replayed', put: '201, then 201', get: '201, then 201' })
  })
})

describe('Koa', () => {
  const pay = (ctx) => Object.assign(ctx, { status: 201, body: randomUUID() })
  const authenticate = koa.beforeReplay((ctx, next) => (ctx.get('authorization') ? next() : ctx.throw(401)))

  async function start(addRoutes, lineOptions = options) {
    const watched = watchedGuard()
    const [app, router] = [new Koa(), new Router()]
    const { url } = await serve(app.use(router.routes()).callback())
    koa.guardRoutes(app, watched.guard, lineOptions)
    addRoutes(router, watched.guard, app)
    return { ...watched, url }
  }

  test('the routes of nested routers are guarded', async () => {
    const watched = await start((router, guard) => {
      const checkout = async (ctx) => Object.assign(ctx, { body: await tenantByStep(guard.operationOf(ctx)) })
      const orders = new Router({ prefix: '/orders' })
        .post('/:id/pay', authenticate, pay)
        .post('/:id/checkout', koa.idempotent(guard, OWN, checkout))
        .post('/search', pay)
        .get('/:id', (ctx) => Object.assign(ctx, { body: 'read' }))
      router.use('/shops/:shop', orders.routes())
    })
    await expectWholeApp(watched.url, watched)
  })

  test.each([
    ['a router', (router) => router.use(authenticate)],
    ['a route for all paths', (router) => router.all('/*rest', authenticate)],
    ['a route for all methods', (router) => router.all('/pay', authenticate)],
    ['a route of its own', (router) => router.post('/:action', authenticate)],
  ])('authentication in %s comes before any replay', async (_name, addAuthentication) => {
    const { url } = await start((router) => addAuthentication(router).post('/pay', pay))
    expect(await asStranger(`${url}/pay`)).toEqual(KEPT_FROM_STRANGERS)
  })

  test.each([
    ['a second route', (router) => router.post('/pay', pay)],
    ['middleware', (_router, app) => app.use(pay)],
  ])('what %s answers is not replayed past the first route', async (_name, addAnswer) => {
    const undeclared = (ctx, next) => authenticate(ctx, next)
    const { url, faults } = await start((router, _guard, app) => addAnswer(router.post('/:action', undeclared), app))
    expect({ ...(await asStranger(`${url}/pay`)), faults }).toEqual({
      own: 201,
      stranger: 409,
      replayed: false,
      faults: [expect.stringContaining('POST /:action passes its requests on unanswered')],
    })
  })

  test('a handler may answer and then pass the request on', async () => {
    const { url, faults } = await start((router) => {
      router.post('/pay', (ctx, next) => pay(ctx) && next()).post('/:action', (_ctx, next) => next())
    })
    expect({ answer: await twice(`${url}/pay`), faults }).toEqual({ answer: 'replayed', faults: [] })
  })

  test('a route on the way to another is refused unless it is declared', async () => {
    const charge = vi.fn((_ctx, next) => next())
    const { url, faults } = await start((router) => router.all('/pay', charge).post('/pay', pay))
    expect({ answers: await twice(`${url}/pay`), charges: charge.mock.calls.length, faults }).toEqual({
      answers: '500, then 500',
      charges: 0,
      faults: [expect.stringContaining('refuses POST /pay')],
    })
  })

  test('a router is refused, and middleware that answers is reported', async () => {
    const { guard, faults } = watchedGuard()
    expect(() => koa.guardRoutes(new Router(), guard, options)).toThrow(/the Koa app/)
    const app = new Koa().use(pay)
    koa.guardRoutes(app, guard, options)
    await twice(`${(await serve(app.callback())).url}/pay`)
    expect(faults).toEqual([expect.stringContaining('A POST under /pay was answered by middleware')])
  })
})

test.each([
  ['undeclared', (check) => check, [500, 500]],
  ['declared', hono.beforeReplay, [201, 403]],
])("no replay passes by a Hono sub-app's check that is %s", async (_name, declare, expected) => {
  const check = declare(async (c, next) => (c.req.header('role') === 'admin' ? next() : c.text('no', 403)))
  const admin = new Hono().use(check).post('/refund', (c) => c.text('secret', 201))
  const app = new Hono().use(hono.idempotent(watchedGuard().guard, { tenant })).route('/admin', admin)
  app.onError((error, c) => c.text(error.message, 500))
  const send = async (role) =>
    (await app.request('/admin/refund', { method: 'POST', headers: { 'idempotency-key': 'k', role } })).status
  expect([await send('admin'), await send('viewer')]).toEqual(expected)
})

test.each([
  ['undeclared', (check) => check, [500, 500, 500], 0],
  ['declared', hono.beforeReplay, [201, 403, 201], 1],
])('where Hono middleware answers, no replay passes by a check that is %s', async (_name, declare, statuses, runs) => {
  for (const guardedPath of ['*', '/trpc/*']) {
    const check = declare(async (c, next) => (c.req.header('role') === 'admin' ? next() : c.text('no', 403)))
    const answer = vi.fn((c) => c.text('secret', 201))
    const app = new Hono().use(guardedPath, hono.idempotent(watchedGuard().guard, { tenant }))
    app.use('/trpc/*', check).use('/trpc/*', answer)
    app.onError((error, c) => c.text(error.message, error.message.includes('refuses POST /trpc/*') ? 500 : 502))
    const send = async (role) =>
      (await app.request('/trpc/refund', { method: 'POST', headers: { 'idempotency-key': 'k', role } })).status
    expect([await send('admin'), await send('viewer'), await send('admin')]).toEqual(statuses)
    expect(answer).toHaveBeenCalledTimes(runs)
  }
})

test.each([
  ['inside other middleware', Hono, (guarded) => except('/login', guarded)],
  ['on Hono 4.0', OldestHono, (guarded) => guarded],
])("Hono's app.use refuses a route whose checks it cannot run first: %s", async (_where, App, place) => {
  const check = vi.fn((_c, next) => next())
  const app = new App().use(place(hono.idempotent(watchedGuard().guard, { tenant })))
  app.onError((error, c) => c.text(error.message, 500))
  app.post('/checked', hono.beforeReplay(check), (c) => c.text('paid')).post('/plain', (c) => c.text('paid'))
  const send = async (path) =>
    (await app.request(path, { method: 'POST', headers: { 'idempotency-key': path } })).text()
  expect({ checked: await send('/checked'), plain: await send('/plain'), checks: check.mock.calls.length }).toEqual({
    checked: expect.stringContaining("refuses POST /checked, because it cannot run that route's checks"),
    plain: 'paid',
    checks: 0,
  })
})

describe.each([
  ['Express', ExpressAdapter],
  ['Fastify', FastifyAdapter],
])('Nest on %s', (_name, Platform) => {
  const pay = () => randomUUID()
  const check = (context) => {
    if (!context.switchToHttp().getRequest().headers.authorization) throw new UnauthorizedException()
    return true
  }

  /** Each route is its method, which gets the operation, and then its decorators. */
  function controller(path, routes, ...decorators) {
    class Routes {}
    for (const [name, [method, ...ownDecorators]] of Object.entries(routes)) {
      Routes.prototype[name] = { [name]: (operation) => method(operation) }[name]
      CurrentOperation()(Routes.prototype, name, 0)
      for (const decorate of ownDecorators)
        decorate(Routes.prototype, name, Object.getOwnPropertyDescriptor(Routes.prototype, name))
    }
    for (const decorate of [Controller(path), ...decorators]) decorate(Routes)
    return Routes
  }

  async function start(modules, routes, ...globalInterceptors) {
    class Feature {}
    Module({ controllers: [routes] })(Feature)
    class Root {}
    Module({ imports: [...modules, Feature] })(Root)
    const app = await NestFactory.create(Root, new Platform(), { logger: false, abortOnError: false })
    await app.useGlobalInterceptors(...globalInterceptors).listen(0, '127.0.0.1')
    onTestFinished(() => void app.getHttpServer().close().closeAllConnections())
    return app.getUrl()
  }

  const orders = (authenticate, { search = [], all = [] } = {}) =>
    controller(
      'shops/:shop/orders',
      {
        pay: [pay, Post(':id/pay'), authenticate],
        checkout: [tenantByStep, Post(':id/checkout'), Idempotent(OWN)],
        search: [pay, Post('search'), ...search],
        read: [pay, Get(':id')],
      },
      ...all,
    )

  test('everyRoute guards each controller, after its own interceptors, in each app that has it', async () => {
    const routes = orders(
      UseInterceptors(beforeReplay({ intercept: (context, next) => check(context) && next.handle() })),
    )
    for (const watched of [watchedGuard(), watchedGuard()]) {
      const module = IdempotencyModule.forRoot({ guard: watched.guard, ...options, everyRoute: true })
      await expectWholeApp(await start([module], routes), watched)
    }
  })

  test('a declared class covers its instances and not its subclasses, and skip is heeded at the start', async () => {
    class Timing {
      intercept(_context, next) {
        return next.handle()
      }
    }
    class Charging extends beforeReplay(Timing) {}
    const startWith = (interceptor, skip = ['/login']) =>
      start(
        [IdempotencyModule.forRoot({ guard: watchedGuard().guard, tenant, skip, everyRoute: true })],
        controller('orders', { pay: [pay, Post('pay')] }, UseInterceptors(interceptor)),
      )
    for (const declared of [Timing, new Timing()])
      expect(await twice(`${await startWith(declared)}/orders/pay`)).toBe('replayed')
    await expect(startWith(Charging)).rejects.toThrow('refuses POST /orders/pay, because function 1 (Charging)')
    expect(await twice(`${await startWith(Charging, ['/orders/*'])}/orders/pay`)).toBe('201, then 201')
  })

  test("a controller's decorator guards its routes, and a method's wins", async () => {
    const watched = watchedGuard()
    const module = IdempotencyModule.forRootAsync({
      useFactory: async () => ({ guard: watched.guard, tenant, repeatable: '1h' }),
    })
    const routes = orders(UseGuards({ canActivate: check }), { search: [Idempotent(false)], all: [Idempotent()] })
    await expectWholeApp(await start([module], routes), watched)
  })

  test("a global interceptor gives way to a route's own", async () => {
    const { guard, claims } = watchedGuard()
    const routes = controller('', {
      own: [tenantByStep, Post('own'), UseInterceptors(idempotent(guard, OWN))],
      pay: [pay, Post('pay')],
    })
    const url = await start([], routes, idempotent(guard, { tenant }))
    expect({ own: (await post(`${url}/own`, 'k')).json, other: await twice(`${url}/pay`), claims }).toEqual({
      own: { tenant: 'own' },
      other: 'replayed',
      claims: ['POST /own', 'POST /pay'],
    })
  })

  test('a global interceptor refuses a route whose own interceptors a replay would pass by', async () => {
    const { guard, claims } = watchedGuard()
    const checking = UseInterceptors({ intercept: (context, next) => check(context) && next.handle() })
    const url = await start([], controller('', { pay: [pay, Post('pay'), checking] }), idempotent(guard, { tenant }))
    expect({ ...(await asStranger(`${url}/pay`)), claims }).toEqual({
      own: 500,
      stranger: 500,
      replayed: false,
      claims: [],
    })
  })

  test('an interceptor that retries cannot run a guarded route again', async () => {
    const fail = vi.fn(() => Promise.reject(new Error('The provider timed out')))
    const retrying = UseInterceptors(beforeReplay({ intercept: (_context, next) => next.handle().pipe(retry(2)) }))
    const module = IdempotencyModule.forRoot({ guard: watchedGuard().guard, tenant, everyRoute: true })
    const url = await start([module], controller('', { pay: [fail, Post('pay'), retrying] }))
    expect({ answers: await twice(`${url}/pay`), runs: fail.mock.calls.length }).toEqual({
      answers: '500, then 409',
      runs: 1,
    })
  })

  test('the decorator without its module, or with a wrong option, stops the app at its start', async () => {
    const routes = (own) => controller('', { pay: [pay, Post(), Idempotent(own)] })
    const module = IdempotencyModule.forRoot({ guard: watchedGuard().guard, tenant })
    await expect(start([], routes())).rejects.toThrow(/IdempotencyModule\.forRoot/)
    await expect(start([module], routes({ resumeable: true }))).rejects.toThrow(/Did you mean resumable/)
  })
})
