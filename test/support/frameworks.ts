/**
 * The same service on each framework. `app.work(operation, json)` returns a plan of what to answer:
 * `{ status, headers, body }`, `{ json }` or `{ chunks }`. Outer middleware sets CORS and a fresh request id, and
 * answers 429 without waiting for the handler when `app.interruption` resolves.
 */
import 'reflect-metadata'
import { execFile } from 'node:child_process'
import { randomUUID } from 'node:crypto'
import { cpSync, rmSync } from 'node:fs'
import { createServer } from 'node:http'
import { Readable } from 'node:stream'
import { text } from 'node:stream/consumers'
import { pipeline } from 'node:stream/promises'
import { promisify } from 'node:util'
import { createAdaptorServer } from '@hono/node-server'
import Router from '@koa/router'
import { Controller, HttpCode, HttpException, Module, Post, Req, Res, UseInterceptors } from '@nestjs/common'
import { NestFactory } from '@nestjs/core'
import { ExpressAdapter } from '@nestjs/platform-express'
import { FastifyAdapter } from '@nestjs/platform-fastify'
import compression from 'compression'
import cors from 'cors'
import express5 from 'express'
import express4 from 'express4'
import Fastify from 'fastify'
import { Hono } from 'hono'
import { cors as honoCors } from 'hono/cors'
import { HTTPException } from 'hono/http-exception'
import { Hono as Hono5 } from 'hono5'
import { cors as hono5Cors } from 'hono5/cors'
import { HTTPException as HTTPException5 } from 'hono5/http-exception'
import createError from 'http-errors'
import Koa from 'koa'
import { from, map, merge, take, tap } from 'rxjs'
import { ROOT } from '../../harness/processes.js'
import { beforeReplay, idempotent as forExpress, guardRoutes as guardExpress } from '../../src/adapters/express.js'
import { idempotent as forFastify, guardRoutes as guardFastify } from '../../src/adapters/fastify.js'
import { idempotent as forFetch } from '../../src/adapters/fetch.js'
import { idempotent as forHono } from '../../src/adapters/hono.js'
import { idempotent as forKoa, guardRoutes as guardKoa } from '../../src/adapters/koa.js'
import { idempotent as forNest, IdempotencyModule } from '../../src/adapters/nest.js'
import { idempotent as forNode } from '../../src/adapters/node.js'
import { listenOn } from './http.js'

const options = { tenant: 'shop', labels: (_request, { amount }) => ({ amount }) }

async function writeToNode(res, { status = 201, headers = {}, body, json, chunks }) {
  if (json) return res.writeHead(status, { 'content-type': 'application/json', ...headers }).end(JSON.stringify(json))
  res.writeHead(status, headers)
  return chunks ? pipeline(Readable.from(chunks), res) : res.end(body)
}

function toResponse({ status = 201, headers = {}, body, json, chunks }) {
  if (json) return Response.json(json, { status, headers })
  return new Response(chunks ? ReadableStream.from(chunks) : (body ?? null), { status, headers })
}

function outerNode(req, res, then) {
  res.setHeader('x-request-id', randomUUID())
  cors({ origin: true })(req, res, () => compression({ threshold: 2000 })(req, res, then))
}

const interruptNode = (app) => (_req, res, then) => {
  app.interruption?.then(() => res.writeHead(429, { 'retry-after': '1' }).end())
  then()
}

const busy = () => new Response(null, { status: 429, headers: { 'retry-after': '1' } })

const served = async (server) => ({ url: await listenOn(server), server })

const onExpress = (express, { parserInside = false, isWhole = false }) => ({
  rawBytes: parserInside || isWhole,
  compresses: true,
  httpError: createError,
  start(guard, app) {
    const handler = async (req, res) => {
      const plan = await app.work(guard.operationOf(req), req.body)
      return plan.json
        ? res
            .status(plan.status ?? 201)
            .set(plan.headers ?? {})
            .json(plan.json)
        : writeToNode(res, plan)
    }
    const parser = express.json({ limit: '1mb' })
    const route = parserInside
      ? [forExpress(guard, options, parser, handler)]
      : [beforeReplay(parser), isWhole ? handler : forExpress(guard, options, handler)]
    const server = express()
      .set('env', 'test')
      .use(outerNode, interruptNode(app))
      .post('/pay', ...route)
    if (isWhole) guardExpress(server, guard, options)
    return served(createServer(server))
  },
})

const onNest = (Platform, isWhole = false) => ({
  replaysLateAnswers: false,
  rawBytes: true,
  compresses: Platform === ExpressAdapter,
  httpError: (status) => new HttpException('no', status),
  async start(guard, app) {
    class Payouts {
      async pay(request, response) {
        const plan = await app.work(guard.operationOf(request), request.body)
        if (!plan.json) return writeToNode(response.raw ?? response, plan).then(() => new Promise(() => {}))
        response.status(plan.status ?? 201)
        for (const [name, value] of Object.entries(plan.headers ?? {})) response.header(name, value)
        return plan.json
      }
    }
    Req()(Payouts.prototype, 'pay', 0)
    Res({ passthrough: true })(Payouts.prototype, 'pay', 1)
    const method = Object.getOwnPropertyDescriptor(Payouts.prototype, 'pay')
    for (const decorate of [Post('pay'), HttpCode(201), UseInterceptors(...(isWhole ? [] : [forNest(guard, options)]))])
      decorate(Payouts.prototype, 'pay', method)
    Controller()(Payouts)
    class Root {}
    const imports = isWhole ? [IdempotencyModule.forRoot({ guard, ...options, everyRoute: true })] : []
    Module({ imports, controllers: [Payouts] })(Root)
    const nest = await NestFactory.create(Root, new Platform(), { rawBody: true, logger: false })
    const audit = (context) => () => {
      if (context.switchToHttp().getRequest().headers['fail-outside'])
        throw Object.assign(new Error('audit'), { statusCode: 429 })
    }
    nest.useGlobalInterceptors({ intercept: (context, handler) => handler.handle().pipe(tap(audit(context))) })
    nest.useGlobalInterceptors({
      intercept(context, handler) {
        if (!app.interruption) return handler.handle()
        const refuse = () => {
          context.switchToHttp().getResponse().header('retry-after', '1')
          throw new HttpException('busy', 429)
        }
        return merge(handler.handle(), from(app.interruption).pipe(map(refuse))).pipe(take(1))
      },
    })
    if (Platform === ExpressAdapter) nest.use(outerNode)
    else {
      nest.use((req, res, then) => {
        res.setHeader('x-request-id', randomUUID())
        cors({ origin: true })(req, res, then)
      })
    }
    await nest.listen(0, '127.0.0.1')
    return { url: await nest.getUrl(), server: nest.getHttpServer() }
  },
})

const onFastify = (isWhole) => ({
  rawBytes: true,
  httpError: createError,
  async start(guard, app) {
    const fastify = Fastify()
    fastify.addHook(
      'onRequest',
      async ({ headers }, reply) => void reply.header('access-control-allow-origin', headers.origin ?? '*'),
    )
    fastify.addHook('onRequest', async (_request, reply) => {
      app.interruption?.then(() => void reply.code(429).header('retry-after', '1').send())
    })
    fastify.addHook('onSend', async (_request, reply) => void reply.header('x-request-id', randomUUID()))
    const handler = async (request, reply) => {
      const {
        status = 201,
        headers = {},
        body,
        json,
        chunks,
      } = await app.work(guard.operationOf(request), request.body)
      if (typeof body === 'string') return reply.hijack().raw.writeHead(status, headers).end(body)
      return reply
        .code(status)
        .headers(headers)
        .send(json ?? (chunks ? Readable.from(chunks) : body))
    }
    if (isWhole) guardFastify(fastify, guard, options)
    fastify.post('/pay', isWhole ? handler : forFastify(guard, options, handler))
    return { url: await fastify.listen({ port: 0, host: '127.0.0.1' }), server: fastify.server }
  },
})

const onKoa = (isWhole) => ({
  // Koa's own error handler does that, guarded or not.
  clearsHeadersOnError: true,
  replaysLateAnswers: false,
  rawBytes: true,
  httpError: createError,
  start(guard, app) {
    const koa = new Koa().use(async (ctx, then) => {
      ctx.set({ 'x-request-id': randomUUID(), 'access-control-allow-origin': ctx.get('origin') })
      if (!app.interruption) return then()
      const refuse = () => {
        ctx.status = 429
        ctx.set('retry-after', '1')
      }
      await Promise.race([then(), app.interruption.then(refuse)])
    })
    koa.silent = true
    const handler = async (ctx) => {
      const plan = await app.work(guard.operationOf(ctx), JSON.parse(await text(ctx.req)))
      ctx.status = plan.status ?? 201
      ctx.set(plan.headers ?? {})
      ctx.body = plan.json ?? (plan.chunks ? Readable.from(plan.chunks) : plan.body)
    }
    if (isWhole) guardKoa(koa, guard, options)
    koa.use(isWhole ? new Router().post('/pay', handler).routes() : forKoa(guard, options, handler))
    return served(createServer(koa.callback()))
  },
})

const onHono = (Hono, honoCors, HTTPException) => ({
  rawBytes: true,
  httpError: (status) => new HTTPException(status),
  start(guard, app) {
    const hono = new Hono().use(honoCors({ origin: (origin) => origin })).use(async (c, then) => {
      c.header('x-request-id', randomUUID())
      if (c.req.header('read-first')) await c.req.json()
      return app.interruption ? Promise.race([then(), app.interruption.then(busy)]) : then()
    })
    hono.onError((error, c) => c.text('failed', error.status ?? 500))
    hono.post('/pay', forHono(guard, options), async (c) =>
      toResponse(await app.work(guard.operationOf(c), await c.req.json())),
    )
    return served(createAdaptorServer({ fetch: hono.fetch, overrideGlobalObjects: false }))
  },
})

export const frameworks = {
  'node:http': {
    rawBytes: true,
    compresses: true,
    httpError: createError,
    start(guard, app) {
      const onError = (error, _req, res) => res.headersSent || res.writeHead(error.status ?? 500).end()
      const handler = forNode(guard, { ...options, onError }, async (req, res) =>
        writeToNode(res, await app.work(guard.operationOf(req), JSON.parse(await text(req)))),
      )
      return served(
        createServer((req, res) => outerNode(req, res, () => interruptNode(app)(req, res, () => handler(req, res)))),
      )
    },
  },
  'Express 4, after its parser': onExpress(express4, {}),
  'Express 4, before its parser': onExpress(express4, { parserInside: true }),
  'Express 5, after its parser': onExpress(express5, {}),
  'Express 5, before its parser': onExpress(express5, { parserInside: true }),
  'Express 4, as a whole': onExpress(express4, { isWhole: true }),
  'Express 5, as a whole': onExpress(express5, { isWhole: true }),
  Fastify: onFastify(false),
  'Fastify, as a whole': onFastify(true),
  'Nest on Express': onNest(ExpressAdapter),
  'Nest on Fastify': onNest(FastifyAdapter),
  'Nest on Express, as a whole': onNest(ExpressAdapter, true),
  'Nest on Fastify, as a whole': onNest(FastifyAdapter, true),
  'Hono 4': onHono(Hono, honoCors, HTTPException),
  'Hono 5': onHono(Hono5, hono5Cors, HTTPException5),
  Koa: onKoa(false),
  'Koa, as a whole': onKoa(true),
  'Next.js': {
    marksOtherAnswers: false,
    // Next removes this header from any route handler's response, guarded or not.
    dropsEncoding: true,
    rawBytes: true,
    compresses: true,
    async start(guard, app) {
      process.env.NEXT_TELEMETRY_DISABLED = '1'
      const pay = forFetch(guard, options, async (request) =>
        toResponse(await app.work(guard.operationOf(request), await request.json())),
      )
      globalThis.routeHandler = (request) =>
        app.interruption ? Promise.race([pay(request), app.interruption.then(busy)]) : pay(request)
      // Next writes into its project, and must find node_modules above it.
      const dir = `${ROOT}/.cache/next-${randomUUID()}`
      cpSync(`${ROOT}/test/fixtures/next`, dir, { recursive: true })
      await promisify(execFile)(process.execPath, [`${ROOT}/node_modules/next/dist/bin/next`, 'build', dir], {
        env: { ...process.env, NODE_ENV: 'production' },
      })
      const { default: next } = await import('next')
      const server = next({ dir, quiet: true })
      await server.prepare()
      const handle = server.getRequestHandler()
      const started = await served(createServer((req, res) => outerNode(req, res, () => handle(req, res))))
      started.server.on('close', () => rmSync(dir, { recursive: true }))
      return started
    },
  },
}
