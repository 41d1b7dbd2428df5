/** One app for each framework, with every part that can answer. Each part does what the request's script says. */
import 'reflect-metadata'
import { createServer as createHttp1 } from 'node:http'
import { createServer as createHttp2 } from 'node:http2'
import { text } from 'node:stream/consumers'
import { getRequestListener } from '@hono/node-server'
import Router from '@koa/router'
import { Body, Controller, HttpException, Module, Post, Req, Res, UseInterceptors } from '@nestjs/common'
import { NestFactory } from '@nestjs/core'
import { ExpressAdapter } from '@nestjs/platform-express'
import { FastifyAdapter } from '@nestjs/platform-fastify'
import express5 from 'express'
import express4 from 'express4'
import Fastify from 'fastify'
import { Hono } from 'hono'
import { HTTPException } from 'hono/http-exception'
import { Hono as Hono5 } from 'hono5'
import { HTTPException as HTTPException5 } from 'hono5/http-exception'
import createError from 'http-errors'
import Koa from 'koa'
import { from, map, merge, take } from 'rxjs'
import { beforeReplay, idempotent as forExpress } from '../../../src/adapters/express.js'
import { idempotent as forFastify, guardRoutes as guardFastify } from '../../../src/adapters/fastify.js'
import { idempotent as forFetch } from '../../../src/adapters/fetch.js'
import { idempotent as forHono } from '../../../src/adapters/hono.js'
import { idempotent as forKoa, guardRoutes as guardKoa } from '../../../src/adapters/koa.js'
import { idempotent as forNest, IdempotencyModule, Idempotent } from '../../../src/adapters/nest.js'
import { idempotent as forNode } from '../../../src/adapters/node.js'
import { addShop } from '../../support/shop.js'
import { scriptOf } from './play.js'

const options = { tenant: 'shop' }
const declared = (chain) => [...chain.slice(0, -1).map((one) => beforeReplay(one)), chain.at(-1)]
const BUSY = { 'x-busy': '1' }
const serverFor = (http2, listener) => (http2 ? createHttp2(listener) : createHttp1(listener))
const requestListener = (fetch) => getRequestListener(fetch, { overrideGlobalObjects: false })

function node(guard, http2) {
  const onError = (error, _req, res) => res.writeHead(error.status ?? 500).end()
  const pay = forNode(guard, { ...options, onError }, async (req, res) => {
    res.statusCode = await scriptOf(req.headers).work(await text(req), (name, value) => res.setHeader(name, value))
    res.end('{}')
  })
  return serverFor(http2, (req, res) => {
    scriptOf(req.headers).outer?.then((status) => res.writeHead(status, BUSY).end())
    pay(req, res)
  })
}

/** `addRoute` adds `POST /pay` with these functions. `othersSay` are headers on each answer that is not the work's own. */
export function expressApp(express, addRoute, othersSay = () => ({})) {
  const timer = (place) => (req, res, next) => {
    scriptOf(req.headers)[place]?.then((status) => res.status(status).set(BUSY).set(othersSay(status)).end())
    next()
  }
  const hook = (req, res, next) => {
    const { hook } = scriptOf(req.headers)
    const json = res.json.bind(res)
    if (hook) {
      res.json = (body) => {
        if (hook.throws) throw createError(hook.status)
        res.status(hook.status).set(othersSay(hook.status))
        return json(body)
      }
    }
    next()
  }
  const gate = async (req, res, next) => {
    const { gate } = scriptOf(req.headers)
    return gate ? res.sendStatus(await gate()) : next()
  }
  const handler = (req, res, next) =>
    scriptOf(req.headers)
      .work(req.body, (name, value) => res.set(name, value))
      .then((status) => res.headersSent || res.status(status).json({}))
      .catch(next)
  const app = express().use(timer('outer'), hook)
  addRoute(app, [express.text(), gate, timer('inner'), handler])
  return app.use((error, _req, res, _next) => res.status(error.status).set(othersSay(error.status)).end())
}

const onExpress = (express) => (guard) =>
  createHttp1(expressApp(express, (app, chain) => app.post('/pay', forExpress(guard, options, ...chain))))

const onWholeExpress = (express) => (guard) =>
  createHttp1(expressApp(express, (app, chain) => addShop(express, app, guard, declared(chain))))

const onFastify =
  ({ hasHelper = false, isWhole = false }) =>
  async (guard, http2) => {
    const app = Fastify({ http2 })
    app.addHook('onRequest', async ({ headers }, reply) => {
      scriptOf(headers).outer?.then((status) => void reply.code(status).headers(BUSY).send())
      if (hasHelper) reply.answer = (status) => reply.code(status).send({})
    })
    app.addHook('onSend', async ({ headers }, reply) => {
      const { hook } = scriptOf(headers)
      if (hook?.throws) throw createError(hook.status)
      if (hook) reply.code(hook.status)
    })
    const handler = async ({ headers, body }, reply) => {
      const status = await scriptOf(headers).work(body, (name, value) => reply.header(name, value))
      return hasHelper ? reply.answer(status) : reply.code(status).send({})
    }
    app.post('/pay', isWhole ? handler : forFastify(guard, options, handler))
    if (isWhole) guardFastify(app, guard, options)
    await app.ready()
    return app.server
  }

const onNest =
  (Platform, by = 'interceptor') =>
  async (guard, http2) => {
    const partsOf = (context) => ({
      script: scriptOf(context.switchToHttp().getRequest().headers),
      response: context.switchToHttp().getResponse(),
    })
    const timer = (place) => ({
      intercept(context, next) {
        const { script, response } = partsOf(context)
        const refuse = (status) => {
          response.header('x-busy', '1')
          if (status >= 400) throw new HttpException('busy', status)
          response.status(status)
        }
        return script[place] ? merge(next.handle(), from(script[place]).pipe(map(refuse))).pipe(take(1)) : next.handle()
      },
    })
    const hook = {
      intercept(context, next) {
        const { script, response } = partsOf(context)
        const rework = (value) => {
          if (script.hook?.throws) throw new HttpException('refused', script.hook.status)
          if (script.hook) response.status(script.hook.status)
          return value
        }
        return next.handle().pipe(map(rework))
      },
    }
    const gate = {
      async intercept(context, next) {
        const { script, response } = partsOf(context)
        if (!script.gate) return next.handle()
        response.status(await script.gate())
        return from([{}])
      },
    }
    class Payouts {
      async pay({ headers }, body, response) {
        response.status(await scriptOf(headers).work(body, (name, value) => response.header(name, value)))
        return {}
      }
    }
    for (const [index, decorate] of [Req(), Body(), Res({ passthrough: true })].entries())
      decorate(Payouts.prototype, 'pay', index)
    const guarding = { interceptor: [UseInterceptors(forNest(guard, options))], decorator: [Idempotent()], module: [] }[
      by
    ]
    const use = (...interceptors) => UseInterceptors(...interceptors.map((one) => beforeReplay(one)))
    const [outer, inner] = [use(timer('outer'), hook), use(gate, timer('inner'))]
    for (const decorate of [Post('pay'), outer, ...guarding, inner])
      decorate(Payouts.prototype, 'pay', Object.getOwnPropertyDescriptor(Payouts.prototype, 'pay'))
    Controller()(Payouts)
    class Root {}
    const imports =
      by === 'interceptor' ? [] : [IdempotencyModule.forRoot({ guard, ...options, everyRoute: by === 'module' })]
    Module({ imports, controllers: [Payouts] })(Root)
    const platform = Platform === FastifyAdapter ? new Platform({ http2 }) : new Platform()
    const app = await NestFactory.create(Root, platform, { logger: false })
    if (Platform === ExpressAdapter) app.useBodyParser('text')
    await app.init()
    await platform.getInstance().ready?.()
    return app.getHttpServer()
  }

const onHono = (Hono, HTTPException) => (guard, http2) => {
  const timer = (place) => (c, next) => {
    const fired = scriptOf(c.req.raw.headers)[place]?.then((status) => {
      c.header('x-busy', '1')
      if (status >= 400) throw new HTTPException(status)
      return c.body(null, status)
    })
    return fired ? Promise.race([next(), fired]) : next()
  }
  const gate = async (c, next) => {
    const { gate } = scriptOf(c.req.raw.headers)
    return gate ? c.body(null, await gate()) : next()
  }
  const hook = async (c, next) => {
    await next()
    const { hook } = scriptOf(c.req.raw.headers)
    if (hook?.throws) throw new HTTPException(hook.status)
    if (hook) c.res = new Response(null, { status: hook.status })
  }
  const app = new Hono().use(timer('outer')).onError((error, c) => c.body(null, error.status ?? 500))
  app.post('/pay', forHono(guard, options), gate, timer('inner'), hook, async (c) =>
    c.json({}, await scriptOf(c.req.raw.headers).work(await c.req.text(), c.header)),
  )
  return serverFor(http2, requestListener(app.fetch))
}

const onKoa = (isWhole) => (guard, http2) => {
  const timer = (place) => (ctx, next) => {
    const fired = scriptOf(ctx.headers)[place]?.then((status) => {
      ctx.status = status
      ctx.set(BUSY)
    })
    return fired ? Promise.race([next(), fired]) : next()
  }
  const gate = async (ctx, next) => {
    const { gate } = scriptOf(ctx.headers)
    if (!gate) return next()
    ctx.status = await gate()
  }
  const hook = async (ctx, next) => {
    await next()
    const { hook } = scriptOf(ctx.headers)
    if (hook?.throws) ctx.throw(hook.status)
    if (hook) ctx.status = hook.status
  }
  const handler = async (ctx) => {
    ctx.status = await scriptOf(ctx.headers).work(await text(ctx.req), (name, value) => ctx.set(name, value))
    ctx.body = {}
  }
  const app = new Koa().use(timer('outer')).use(hook)
  app.silent = true
  const chain = [gate, timer('inner'), handler]
  if (isWhole) guardKoa(app, guard, options)
  app.use(isWhole ? new Router().post('/pay', ...declared(chain)).routes() : forKoa(guard, options, ...chain))
  return serverFor(http2, app.callback())
}

function fetchHandler(guard, http2) {
  const pay = forFetch(guard, options, async (request) => {
    const headers = new Headers()
    const status = await scriptOf(request.headers).work(await request.text(), (name, value) => headers.set(name, value))
    return Response.json({}, { status, headers })
  })
  const fetch = (request, bindings) => {
    const paid = pay(request, bindings).catch((error) => new Response(null, { status: error.status }))
    const fired = scriptOf(request.headers).outer?.then((status) => new Response(null, { status, headers: BUSY }))
    return fired ? Promise.race([paid, fired]) : paid
  }
  return serverFor(http2, requestListener(fetch))
}

const BOTH = ['HTTP/1.1', 'HTTP/2']
const TIMERS = ['outer', 'inner']
const NO_CHAIN = ['gate', 'inner']
const HANDLER_ALONE = [...NO_CHAIN, 'hook-throws', 'hook-changes']

/**
 * `lacks` are the parts that the framework has no place for. After the timers in `losesLate`, the handler's answer misses
 * middleware. Where `isWhole`, one line guards the whole app.
 */
export const apps = {
  'node:http': { create: node, protocols: BOTH, lacks: HANDLER_ALONE },
  'Express 4': { create: onExpress(express4) },
  'Express 5': { create: onExpress(express5) },
  Fastify: { create: onFastify({}), protocols: BOTH, lacks: NO_CHAIN },
  'Fastify, with a helper on its reply': { create: onFastify({ hasHelper: true }), protocols: BOTH, lacks: NO_CHAIN },
  'Nest on Express': { create: onNest(ExpressAdapter), losesLate: TIMERS },
  'Nest on Fastify': { create: onNest(FastifyAdapter), losesLate: TIMERS, protocols: BOTH },
  'Hono 4': { create: onHono(Hono, HTTPException), protocols: BOTH, losesLate: ['inner'] },
  'Hono 5': { create: onHono(Hono5, HTTPException5), protocols: BOTH, losesLate: ['inner'] },
  Koa: { create: onKoa(false), losesLate: TIMERS, protocols: BOTH },
  fetch: { create: fetchHandler, protocols: BOTH, lacks: HANDLER_ALONE, marksOtherAnswers: false },
  'a whole app of 30 routes on Express 4': { create: onWholeExpress(express4), isWhole: true },
  'a whole app of 30 routes on Express 5': { create: onWholeExpress(express5), isWhole: true },
  'a whole app on Fastify': { create: onFastify({ isWhole: true }), protocols: BOTH, lacks: NO_CHAIN, isWhole: true },
  'a whole app on Koa': { create: onKoa(true), losesLate: TIMERS, isWhole: true },
  'a whole Nest app on Express': { create: onNest(ExpressAdapter, 'module'), losesLate: TIMERS, isWhole: true },
  'a whole Nest app on Fastify': { create: onNest(FastifyAdapter, 'module'), losesLate: TIMERS, isWhole: true },
  "Nest's decorator": { create: onNest(ExpressAdapter, 'decorator'), losesLate: TIMERS },
}
