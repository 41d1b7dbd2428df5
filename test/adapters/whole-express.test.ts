import { randomUUID } from 'node:crypto'
import { buffer } from 'node:stream/consumers'
import express5 from 'express'
import express4 from 'express4'
import { describe, expect, test, vi } from 'vitest'
import { beforeReplay, guardRoutes, idempotent } from '../../src/adapters/express.js'
import { createGuard } from '../../src/index.js'
import { post, serve, silent } from '../support/http.js'
import { addShop, SHOP_ROUTES } from '../support/shop.js'
import { withTransactions } from '../support/transactions.js'
import { asStranger, KEPT_FROM_STRANGERS, twice, watchedGuard } from '../support/whole-apps.js'

const tenant = 'shop'
const pay = (_req, res) => res.status(201).send(randomUUID())
const authenticate = beforeReplay((req, res, next) => (req.headers.authorization ? next() : res.sendStatus(401)))

describe.each([
  [4, express4, '*'],
  [5, express5, '*rest'],
])('Express %i', (_version, express, wildcard) => {
  async function start(addRoutes, options = {}) {
    const watched = watchedGuard()
    const app = express().set('env', 'test')
    guardRoutes(app, watched.guard, { tenant, ...options })
    addRoutes(app, watched.guard)
    return { ...watched, ...(await serve(app)) }
  }

  test('one line guards 30 routes, and each keeps its name', async () => {
    const { guard, claims, faults } = watchedGuard()
    const handler = vi.fn(pay)
    const { url } = await serve(addShop(express, express(), guard, handler, handler))
    const routes = [...SHOP_ROUTES, 'POST /pay']
    const answers = new Set()
    for (const route of routes) {
      // Each parameter's value is also a fixed part of some path, and the caller spells the rest in its own way.
      const [method, path] = route.split(' ')
      answers.add(await twice(url + path.replace(/:\w+/g, 'shops').toUpperCase(), method))
    }
    expect({ answers: [...answers], runs: handler.mock.calls.length, claims, faults }).toEqual({
      answers: ['replayed'],
      runs: 30,
      claims: routes,
      faults: [],
    })
  })

  test('a line on a router guards that router alone, under its mount path', async () => {
    const { guard, claims } = watchedGuard()
    const shared = express.Router().post('/:id/pay', pay)
    const payments = express.Router().use('/orders', shared)
    guardRoutes(payments, guard, { tenant })
    const { url } = await serve(
      express().use('/shops/:shop', payments).post('/shops/:shop/notes', pay).use('/open', shared),
    )
    expect({
      inside: await twice(`${url}/shops/7/orders/1/pay`),
      after: await twice(`${url}/shops/7/notes`),
      mountedElsewhere: await twice(`${url}/open/1/pay`),
      claims,
    }).toEqual({
      inside: 'replayed',
      after: '201, then 201',
      mountedElsewhere: '201, then 201',
      claims: ['POST /shops/:shop/orders/:id/pay'],
    })
  })

  test("a router that the app's own code calls is guarded, and no caller's path gets into its name", async () => {
    const router = express.Router().post('/pay', pay)
    const { url, claims } = await start((app) => app.use('/:shop', (req, res, next) => router(req, res, next)))
    expect({ answer: await twice(`${url}/7/pay`), claims }).toEqual({ answer: 'replayed', claims: ['POST */pay'] })
  })

  test.each([
    ['in the route', (app) => app.post('/api/pay', authenticate, beforeReplay(express.json()), pay)],
    [
      'before its error handler',
      (app) => app.post('/api/pay', authenticate, pay, (error, _req, _res, next) => next(error)),
    ],
    ['in all() of the route', (app) => app.route('/api/pay').all(authenticate).post(pay)],
    ['in a router', (app) => app.use('/api', express.Router().use(authenticate).post('/pay', pay))],
    [
      'in a route for all paths',
      (app) => app.all(`/api/${wildcard}`, authenticate).use(express.Router().post('/api/pay', pay)),
    ],
    ['in a route for all methods', (app) => app.all('/api/pay', authenticate).post('/api/pay', pay)],
    ['in a route for all POSTs', (app) => app.post(`/api/${wildcard}`, authenticate).post('/api/pay', pay)],
    ['in a route of its own', (app) => app.post('/api/:action', authenticate).post('/api/pay', pay)],
    [
      'in a route before a router',
      (app) => app.post(`/api/${wildcard}`, authenticate).use('/api', express.Router().post('/pay', pay)),
    ],
  ])('authentication %s comes before any replay', async (_name, addRoutes) => {
    const { url, claims, faults } = await start(addRoutes)
    expect({ ...(await asStranger(`${url}/api/pay`)), claims, faults }).toEqual({
      ...KEPT_FROM_STRANGERS,
      claims: ['POST /api/pay'],
      faults: [],
    })
  })

  test.each([
    ['for all methods', (app, charge) => app.all('/api/pay', charge)],
    ['for all POSTs', (app, charge) => app.post(`/api/${wildcard}`, charge)],
    ['that ends in a router', (app, charge) => app.post('/api/pay', charge, express.Router())],
  ])('a route %s, on the way to another, is refused unless it is declared', async (_name, addRoute) => {
    const charge = vi.fn((_req, _res, next) => next())
    const { url, faults } = await start((app) => addRoute(app, charge).post('/api/pay', pay))
    expect({ answers: await twice(`${url}/api/pay`), charges: charge.mock.calls.length, faults }).toEqual({
      answers: '500, then 500',
      charges: 0,
      faults: [expect.stringContaining('unavez refuses POST /api/')],
    })
  })

  test('a nested route stops the app from listening, unless it is skipped or exempt', () => {
    const listen = (options, ownOptions?) => {
      const orders = express.Router().post('/:id/pay', vi.fn(), pay).get('/:id', vi.fn(), pay)
      const app = express().use('/shops/:shop', express.Router().use('/orders', orders))
      guardRoutes(app, watchedGuard().guard, { tenant, ...options })
      if (ownOptions) guardRoutes(orders, watchedGuard().guard, { tenant, ...ownOptions })
      app.listen(0, '127.0.0.1').close()
    }
    const skip = ['POST /shops/:shop/orders/:id/pay']
    expect(() => listen({ skip: ['/login'] })).toThrow('refuses POST /shops/:shop/orders/:id/pay')
    expect(() => listen({ skip }, {})).toThrow('refuses POST /:id/pay')
    for (const [options, own] of [[{ skip }], [{ mode: 'exempt' }], [{}, { skip }]])
      expect(() => listen(options, own)).not.toThrow()
  })

  test.each([
    ['a second route', 'post'],
    ['middleware', 'use'],
  ])('what %s answers is neither replayed past the first route, nor run again', async (_name, method) => {
    const handler = vi.fn(pay)
    const undeclared = (req, res, next) => authenticate(req, res, next)
    const { url, faults } = await start((app) => app.post('/:action', undeclared)[method]('/pay', handler))
    expect({ ...(await asStranger(`${url}/pay`)), runs: handler.mock.calls.length, faults }).toEqual({
      own: 201,
      stranger: 409,
      replayed: false,
      runs: 1,
      faults: [expect.stringContaining('POST /:action passes its requests on unanswered')],
    })
  })

  test('of two routes that match, the one that answers is guarded, as is one for all methods', async () => {
    const { url, claims } = await start((app) => app.post('/orders/new', pay).post('/orders/:id', pay).all('/any', pay))
    expect({ first: await twice(`${url}/orders/new`), all: await twice(`${url}/any`), claims }).toEqual({
      first: 'replayed',
      all: 'replayed',
      claims: ['POST /orders/new', 'POST /any'],
    })
  })

  test('a 404 and a GET need no key, and leave nothing', async () => {
    const { url, claims, faults } = await start((app) =>
      app.get('/pay', pay).all(`/caught/${wildcard}`, (_req, res) => res.sendStatus(404)),
    )
    expect({
      noKey: (await post(`${url}/nowhere`, undefined)).status,
      otherMethod: await twice(`${url}/pay`),
      caught: await twice(`${url}/caught/it`),
      get: await twice(`${url}/pay`, 'GET'),
      claims,
      faults,
    }).toEqual({
      noKey: 404,
      otherMethod: '404, then 404',
      caught: '404, then 404',
      get: '201, then 201',
      claims: [],
      faults: [],
    })
  })

  test.each([
    ['a list', ['post /login/', '/users/:id', '/hooks/*']],
    ['a function', (route) => /^POST \/login$|\/users\/:id|\/hooks\b/.test(route)],
  ])('skips the routes that %s names', async (_name, skip) => {
    const { url, claims, faults } = await start(
      (app) => {
        app.post('/login', pay).put('/login', pay).put('/users/:id', pay).post('/hooksmith', pay)
        app.use('/hooks', express.Router().post('/', pay).post('/:provider', pay)).post(['/hooks/a/b', '/pay'], pay)
      },
      { skip },
    )
    const requests = [
      'POST /login',
      'PUT /login',
      'PUT /users/1',
      'POST /hooks',
      'POST /hooks/psp',
      'POST /hooksmith',
      'POST /pay',
    ]
    for (const [method, path] of requests.map((request) => request.split(' '))) await twice(url + path, method)
    expect({ claims, faults }).toEqual({
      claims: ['PUT /login', 'POST /hooksmith', 'POST /hooks/a/b,/pay'],
      faults: [],
    })
  })

  test.each([
    ['throws', () => JSON.parse('{')],
    ['is async', async () => false],
  ])('a skip that %s skips nothing', async (_name, skip) => {
    const { url } = await start((app) => app.post('/pay', pay), { skip })
    expect(await twice(`${url}/pay`)).toBe('replayed')
  })

  test('the bytes are compared, whatever a parser or a validator before the handler made of them', async () => {
    const stamp = (req, _res, next) => Object.assign(req.body, { receivedAt: randomUUID() }) && next()
    const upload = async (req, _res, next) => Object.assign(req, { body: {}, file: await buffer(req) }) && next()
    const { url } = await start((app) =>
      app.use(express.json()).post('/pay', beforeReplay(stamp), pay).post('/files', beforeReplay(upload), pay),
    )
    const file = (text) => `--b\r\nContent-Disposition: form-data; name="f"\r\n\r\n${text}\r\n--b--\r\n`
    const sendFile = (text) =>
      post(`${url}/files`, 'f', file(text), { 'content-type': 'multipart/form-data; boundary=b' })
    expect({
      stamped: await twice(`${url}/pay`),
      file: (await sendFile('a')).status,
      sameFile: (await sendFile('a')).replayed,
      otherFile: (await sendFile('b')).status,
    }).toEqual({ stamped: 'replayed', file: 201, sameFile: true, otherFile: 422 })
  })

  test('a success from code that the line cannot guard is reported once', async () => {
    const audit = vi.fn()
    const payAndGoOn = (req, res, next) => pay(req, res) && next()
    const { url, faults } = await start(
      (app, guard) => {
        app
          .use('/rpc', pay)
          .use('/checkout', (_req, res) => res.redirect(303, '/thanks'))
          .use('/hooks', pay)
          .use('/wrapped', idempotent(guard, { tenant }, pay))
        app
          .post(
            '/early',
            beforeReplay((req, res) => pay(req, res)),
            audit,
          )
          .post('/audited', beforeReplay(payAndGoOn), audit)
      },
      { skip: ['/hooks/*'] },
    )
    for (const path of ['/rpc/customer-7', '/checkout', '/hooks/psp', '/wrapped', '/early', '/audited'])
      await twice(url + path)
    expect({ faults, audits: audit.mock.calls.length }).toEqual({
      faults: [
        expect.stringContaining('A POST under /rpc was answered by middleware'),
        expect.stringContaining('A POST under /checkout was answered by middleware'),
        expect.stringContaining('POST /early is answered before its guard starts'),
        expect.stringContaining('POST /audited is answered before its guard starts'),
      ],
      audits: 2,
    })
  })

  test("a route's own wrapper, and a router's own line, win", async () => {
    const { url, claims } = await start((app, guard) => {
      const stepped = async (req, res) => {
        const { step, tenant } = guard.operationOf(req)
        res.status(201).json(await step('charge', () => tenant))
      }
      const own = express.Router().post('/pay', stepped)
      guardRoutes(own, guard, { tenant: 'router', resumable: true })
      const wrapped = idempotent(guard, { tenant: 'route', resumable: true }, stepped)
      app.use('/own', own).use('/api', express.Router().post('/pay', authenticate, wrapped))
    })
    const tenantAt = async (path) => (await post(url + path, 'k', '{}', { authorization: 'ana' })).text
    expect({ route: await tenantAt('/api/pay'), router: await tenantAt('/own/pay'), claims }).toEqual({
      route: '"route"',
      router: '"router"',
      claims: ['POST /api/pay', 'POST /own/pay'],
    })
  })
})

test("a route's own transaction commits under the line", async () => {
  const guard = createGuard({ store: withTransactions(), logger: silent })
  let writes = 0
  function credit(req, res) {
    guard.transactionOf(req)(() => writes++)
    pay(req, res)
  }
  const app = express5().post('/credits', idempotent(guard, { tenant, transaction: true }, credit))
  guardRoutes(app, guard, { tenant, resumable: true })
  expect({ answer: await twice(`${(await serve(app)).url}/credits`), writes }).toEqual({
    answer: 'replayed',
    writes: 1,
  })
})

test('a line that only observes refuses nothing, while a route of its own is enforced', async () => {
  const { guard, faults } = watchedGuard()
  const app = express5()
    .use(express5.json())
    .post('/pay', pay)
    .post('/own', idempotent(guard, { tenant }, pay))
  guardRoutes(app, guard, { tenant, mode: 'observe' })
  const { url } = await serve(app)
  expect({
    duplicate: await twice(`${url}/pay`),
    noKey: (await post(`${url}/pay`, undefined)).status,
    own: await twice(`${url}/own`),
    faults,
  }).toEqual({ duplicate: '201, then 201', noKey: 201, own: 'replayed', faults: [] })
})

test('a mount path has its names where Express 5 does not keep it, as its early versions do not', async () => {
  const { guard, claims } = watchedGuard()
  const app = express5().use('/shops/:shop/v:version', express5.Router().post('/pay', pay))
  for (const layer of app.router.stack) delete layer.rawPath
  guardRoutes(app, guard, { tenant })
  await twice(`${(await serve(app)).url}/shops/caf%C3%A9%202/v2/pay`)
  expect(claims).toEqual(['POST /shops/:shop/v:version/pay'])
})

test.each([
  [{ tenant, skip: '/login' }, /skip is not a list/],
  [{ tenant, skip: ['login'] }, /skip has login/],
  [{ tenant, route: 'pay' }, /route names one route/],
  [{ tenant, resumeable: true }, /Did you mean resumable/],
  [{}, /tenant is required/],
])('the options %j are refused at the start', (options, message) => {
  expect(() => guardRoutes(express5(), watchedGuard().guard, options)).toThrow(message)
})
