// One framework, in a process of its own: adapter-server.ts FRAMEWORK bare|route|whole URL. It prints its port.
import { once } from 'node:events'
import { createServer, type RequestListener, type Server } from 'node:http'
import type { AddressInfo } from 'node:net'
import { json } from 'node:stream/consumers'
import type { RequestHandler } from 'express'
import type { RouteHandlerMethod } from 'fastify'
import type { Context } from 'koa'
import { createGuard, openStore } from '../../dist/index.js'
import { TENANT } from '../payment.js'
import { answerTo } from './inputs.js'

const [framework = '', mode = '', url = ''] = process.argv.slice(2)
const guard = createGuard({ store: await openStore(url) })
const options = { tenant: TENANT }
const limit = '1mb'

const SERVERS: Record<string, () => Promise<Server>> = {
  async 'node:http'() {
    const { idempotent } = await import('../../dist/adapters/node.js')
    const pay: RequestListener = async (req, res) => {
      const text = JSON.stringify(answerTo(await json(req)))
      res.writeHead(201, { 'content-type': 'application/json', 'content-length': Buffer.byteLength(text) }).end(text)
    }
    return createServer(mode === 'route' ? idempotent(guard, options, pay) : pay)
  },

  async Express() {
    const { guardRoutes, idempotent } = await import('../../dist/adapters/express.js')
    const express = (await import('express')).default
    const [app, parse] = [express(), express.json({ limit })]
    const pay: RequestHandler = (req, res) => void res.status(201).json(answerTo(req.body))
    if (mode === 'whole') guardRoutes(app, guard, options)
    if (mode === 'route') app.post('/pay', idempotent(guard, options, parse, pay))
    else app.use(parse).post('/pay', pay)
    return createServer(app)
  },

  async Fastify() {
    const { guardRoutes, idempotent } = await import('../../dist/adapters/fastify.js')
    const app = (await import('fastify')).default()
    const pay: RouteHandlerMethod = (request, reply) => reply.code(201).send(answerTo(request.body))
    if (mode === 'whole') guardRoutes(app, guard, options)
    if (mode === 'route') app.post('/pay', idempotent(guard, options, pay))
    else app.post('/pay', pay)
    await app.ready()
    return app.server
  },

  async Koa() {
    const { guardRoutes, idempotent } = await import('../../dist/adapters/koa.js')
    const [app, router] = [new (await import('koa')).default(), new (await import('@koa/router')).default()]
    const pay = async (ctx: Context): Promise<void> => {
      ctx.body = answerTo(await json(ctx.req))
      ctx.status = 201
    }
    if (mode === 'whole') guardRoutes(app, guard, options)
    router.post('/pay', mode === 'route' ? idempotent(guard, options, pay) : pay)
    return createServer(app.use(router.routes()).callback())
  },

  async Hono() {
    const { idempotent } = await import('../../dist/adapters/hono.js')
    const app = new (await import('hono')).Hono()
    if (mode === 'whole') app.use(idempotent(guard, options))
    if (mode === 'route') app.post('/pay', idempotent(guard, options))
    app.post('/pay', async (c) => c.json(answerTo(await c.req.json()), 201))
    return createServer((await import('@hono/node-server')).getRequestListener(app.fetch))
  },

  async Fetch() {
    const { idempotent } = await import('../../dist/adapters/fetch.js')
    const { getRequestListener } = await import('@hono/node-server')
    const pay = async (request: Request): Promise<Response> =>
      Response.json(answerTo(await request.json()), { status: 201 })
    return createServer(getRequestListener(mode === 'route' ? idempotent(guard, options, pay) : pay))
  },

  async Nest() {
    await import('reflect-metadata')
    const { Body, Controller, Module, Post, UseInterceptors } = await import('@nestjs/common')
    const { IdempotencyModule, idempotent } = await import('../../dist/adapters/nest.js')
    class Payments {
      pay(order: unknown): object {
        return answerTo(order)
      }
    }
    class Root {}
    // Decorators are called by hand, since Nest's need a compiler setting.
    const method = Object.getOwnPropertyDescriptor(Payments.prototype, 'pay') as PropertyDescriptor
    Body()(Payments.prototype, 'pay', 0)
    Post('pay')(Payments.prototype, 'pay', method)
    if (mode === 'route') UseInterceptors(idempotent(guard, options))(Payments.prototype, 'pay', method)
    Controller()(Payments)
    const imports = mode === 'whole' ? [IdempotencyModule.forRoot({ guard, ...options, everyRoute: true })] : []
    Module({ imports, controllers: [Payments] })(Root)
    const { NestFactory } = await import('@nestjs/core')
    const app = await NestFactory.create<import('@nestjs/platform-express').NestExpressApplication>(Root, {
      logger: false,
      rawBody: true,
    })
    return (await app.useBodyParser('json', { limit }).init()).getHttpServer()
  },
}

const server = (await SERVERS[framework]?.()) as Server
await once(server.listen(0, '127.0.0.1'), 'listening')
console.log(`listening on http://127.0.0.1:${(server.address() as AddressInfo).port}`)
