// Guards a whole app on each framework that is installed here. A retry must be replayed, and must pass the route's check.
import 'reflect-metadata'
import assert from 'node:assert/strict'
import { randomUUID } from 'node:crypto'
import { once } from 'node:events'
import { serve } from '@hono/node-server'
import Router from '@koa/router'
import { Controller, ForbiddenException, Module, Post, UseInterceptors } from '@nestjs/common'
import { NestFactory } from '@nestjs/core'
import { ExpressAdapter } from '@nestjs/platform-express'
import { FastifyAdapter } from '@nestjs/platform-fastify'
import express from 'express'
import Fastify from 'fastify'
import { Hono } from 'hono'
import Koa from 'koa'
import { createGuard, openMemory } from 'unavez'
import * as forExpress from 'unavez/express'
import * as forFastify from 'unavez/fastify'
import * as forHono from 'unavez/hono'
import * as forKoa from 'unavez/koa'
import * as forNest from 'unavez/nest'

const options = { tenant: 'shop' }
const HOST = '127.0.0.1'

const onNest = (Platform) => async (guard) => {
  const check = forNest.beforeReplay({
    intercept(context, next) {
      if (!context.switchToHttp().getRequest().headers.admin) throw new ForbiddenException()
      return next.handle()
    },
  })
  class Payouts {
    pay() {
      return randomUUID()
    }
  }
  for (const decorate of [Post('pay'), UseInterceptors(check)]) {
    decorate(Payouts.prototype, 'pay', Object.getOwnPropertyDescriptor(Payouts.prototype, 'pay'))
  }
  Controller()(Payouts)
  class Root {}
  const imports = [forNest.IdempotencyModule.forRoot({ guard, ...options, everyRoute: true })]
  Module({ imports, controllers: [Payouts] })(Root)
  return (await NestFactory.create(Root, new Platform(), { logger: false, abortOnError: false })).listen(0, HOST)
}

const APPS = {
  Express(guard) {
    const check = forExpress.beforeReplay((req, res, next) => (req.get('admin') ? next() : res.sendStatus(403)))
    const app = express().post('/pay', check, (_req, res) => res.status(201).send(randomUUID()))
    forExpress.guardRoutes(app, guard, options)
    return app.listen(0, HOST)
  },
  async Fastify(guard) {
    const preHandler = forFastify.beforeReplay(async ({ headers }, reply) => headers.admin || reply.code(403).send())
    const app = Fastify().post('/pay', { preHandler }, (_request, reply) => reply.code(201).send(randomUUID()))
    forFastify.guardRoutes(app, guard, options)
    await app.listen({ port: 0, host: HOST })
    return app.server
  },
  Koa(guard) {
    const check = forKoa.beforeReplay((ctx, next) => (ctx.get('admin') ? next() : ctx.throw(403)))
    const router = new Router().post('/pay', check, (ctx) => Object.assign(ctx, { status: 201, body: randomUUID() }))
    const app = new Koa().use(router.routes())
    forKoa.guardRoutes(app, guard, options)
    return app.listen(0, HOST)
  },
  Hono(guard) {
    const check = forHono.beforeReplay((c, next) => (c.req.header('admin') ? next() : c.body(null, 403)))
    const app = new Hono().use(forHono.idempotent(guard, options)).post('/pay', check, (c) => c.text(randomUUID(), 201))
    return serve({ fetch: app.fetch, port: 0, hostname: HOST })
  },
  'Nest on Express': onNest(ExpressAdapter),
  'Nest on Fastify': onNest(FastifyAdapter),
}

for (const [name, start] of Object.entries(APPS)) {
  const server = await start(createGuard({ store: openMemory() }))
  if (!server.listening) await once(server, 'listening')
  const url = `http://${HOST}:${server.address().port}/pay`
  const send = (headers) => fetch(url, { method: 'POST', headers: { 'idempotency-key': 'k', ...headers } })
  const [first, retry, viewer] = [await send({ admin: '1' }), await send({ admin: '1' }), await send()]
  assert.deepEqual(
    { name, first: first.status, retry: await retry.text(), viewer: viewer.status },
    { name, first: 201, retry: await first.text(), viewer: 403 },
  )
}
process.exit(0)
