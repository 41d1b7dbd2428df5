import 'reflect-metadata'
import { Controller, Module, Next, Post, Res, UseInterceptors } from '@nestjs/common'
import { NestFactory } from '@nestjs/core'
import { ExpressAdapter } from '@nestjs/platform-express'
import { FastifyAdapter } from '@nestjs/platform-fastify'
import { onTestFinished } from 'vitest'
import { idempotent } from '../../src/adapters/nest.js'

/** A Nest app whose one route calls `pay(response, next)`, for the length of one test. */
export async function serveNest(
  platform,
  { guard, pay, writesItself = false, outer = [], inner = [], middleware = undefined },
) {
  class Payouts {
    pay(response, next) {
      return pay(response, next)
    }
  }
  Res({ passthrough: !writesItself })(Payouts.prototype, 'pay', 0)
  if (writesItself) Next()(Payouts.prototype, 'pay', 1)
  for (const decorate of [Post(), UseInterceptors(...outer, idempotent(guard, { tenant: 'shop' }), ...inner)])
    decorate(Payouts.prototype, 'pay', Object.getOwnPropertyDescriptor(Payouts.prototype, 'pay'))
  Controller()(Payouts)
  class Root {}
  Module({ controllers: [Payouts] })(Root)
  const adapter = platform === 'Express' ? new ExpressAdapter() : new FastifyAdapter()
  const app = await NestFactory.create(Root, adapter, { logger: false })
  if (middleware) app.use(middleware)
  await app.listen(0, '127.0.0.1')
  onTestFinished(() => void app.getHttpServer().close().closeAllConnections())
  return app.getUrl()
}
