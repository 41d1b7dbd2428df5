/** The same routes on each framework, mounted under a path with a parameter. `work` gives each answer's JSON. */
import 'reflect-metadata'
import { createServer } from 'node:http'
import { createAdaptorServer } from '@hono/node-server'
import Router from '@koa/router'
import { Controller, Module, Put, UseInterceptors } from '@nestjs/common'
import { NestFactory } from '@nestjs/core'
import { ExpressAdapter } from '@nestjs/platform-express'
import { FastifyAdapter } from '@nestjs/platform-fastify'
import express5 from 'express'
import express4 from 'express4'
import Fastify from 'fastify'
import { Hono } from 'hono'
import Koa from 'koa'
import { onTestFinished } from 'vitest'
import { idempotent as forExpress, guardRoutes } from '../../src/adapters/express.js'
import { idempotent as forFastify } from '../../src/adapters/fastify.js'
import { idempotent as forFetch } from '../../src/adapters/fetch.js'
import { idempotent as forHono } from '../../src/adapters/hono.js'
import { idempotent as forKoa } from '../../src/adapters/koa.js'
import { idempotent as forNest } from '../../src/adapters/nest.js'
import { idempotent as forNode } from '../../src/adapters/node.js'
import { listenOn } from './http.js'

/** Each has the route `PUT …/devolucao/:id`. */
const MOUNTS = ['/pix/:e2e', '/ted/:e2e']
const mountOf = (path) => MOUNTS[path.toLowerCase().includes('/pix') ? 0 : 1]

function served(server) {
  onTestFinished(() => void server.close().closeAllConnections())
  return listenOn(server)
}

const onExpress = (express, isWhole?) => (guard, options, work) => {
  const app = express()
  const handler = (_req, res) => res.json(work())
  if (isWhole) guardRoutes(app, guard, options)
  for (const mount of MOUNTS)
    app.use(mount, express.Router().put('/devolucao/:id', isWhole ? handler : forExpress(guard, options, handler)))
  return served(createServer(app))
}

const onNest = (Platform) => async (guard, options, work) => {
  const controllers = MOUNTS.map((mount) => {
    class Refunds {
      refund() {
        return work()
      }
    }
    const method = Object.getOwnPropertyDescriptor(Refunds.prototype, 'refund')
    for (const decorate of [Put('devolucao/:id'), UseInterceptors(forNest(guard, options))])
      decorate(Refunds.prototype, 'refund', method)
    Controller(mount)(Refunds)
    return Refunds
  })
  class Root {}
  Module({ controllers })(Root)
  const nest = await NestFactory.create(Root, new Platform(), { rawBody: true, logger: false })
  onTestFinished(() => nest.close())
  await nest.listen(0, '127.0.0.1')
  return nest.getUrl()
}

const onHono = (isWhole) => (guard, options, work) => {
  const app = new Hono({ strict: false })
  if (isWhole) app.use(forHono(guard, options))
  const own = () => (isWhole ? [] : [forHono(guard, options)])
  for (const mount of MOUNTS)
    app.route(
      mount,
      new Hono().put('/devolucao/:id', ...own(), (c) => c.json(work())),
    )
  return served(createAdaptorServer({ fetch: app.fetch, overrideGlobalObjects: false }))
}

const byMount = (make) => Object.fromEntries(MOUNTS.map((mount) => [mount, make(`PUT ${mount}/devolucao/:id`)]))

export const routers = {
  'Express 4': onExpress(express4),
  'Express 5': onExpress(express5),
  'Express, as a whole': onExpress(express5, true),
  Fastify(guard, options, work) {
    const routerOptions = { caseSensitive: false, ignoreTrailingSlash: true, ignoreDuplicateSlashes: true }
    const app = Fastify({ routerOptions })
    for (const prefix of MOUNTS)
      app.register(
        async (inner) =>
          void inner.put(
            '/devolucao/:id',
            forFastify(guard, options, async () => work()),
          ),
        { prefix },
      )
    onTestFinished(() => app.close())
    return app.listen({ port: 0, host: '127.0.0.1' })
  },
  Koa(guard, options, work) {
    const outer = new Router()
    const handler = (ctx) => (ctx.body = work())
    for (const mount of MOUNTS)
      outer.use(mount, new Router().put('/devolucao/:id', forKoa(guard, options, handler)).routes())
    return served(createServer(new Koa().use(outer.routes()).callback()))
  },
  Hono: onHono(false),
  'Hono, as a whole': onHono(true),
  'Nest on Express': onNest(ExpressAdapter),
  'Nest on Fastify': onNest(FastifyAdapter),
  'node:http'(guard, options, work) {
    const routes = byMount((route) =>
      forNode(guard, { ...options, route }, (_req, res) => res.end(JSON.stringify(work()))),
    )
    return served(createServer((req, res) => routes[mountOf(req.url)](req, res)))
  },
  'Fetch, called as Next.js does'(guard, options, work) {
    const routes = byMount(() => forFetch(guard, options, () => Response.json(work())))
    const fetch = (request) => {
      const [, mount, e2e, id] =
        /^\/(pix|ted)\/([^/]+)\/devolucao\/([^/]+)\/?$/.exec(new URL(request.url).pathname) ?? []
      if (!mount) return new Response(null, { status: 404 })
      const params = Promise.resolve({ e2e: decodeURIComponent(e2e), id: decodeURIComponent(id) })
      return routes[`/${mount}/:e2e`](request, { params })
    }
    return served(createAdaptorServer({ fetch, overrideGlobalObjects: false }))
  },
}
