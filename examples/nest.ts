// A guarded Nest controller. First run: npx unavez store init --store sqlite:keys.db
import 'reflect-metadata'
import { Controller, Module, Post } from '@nestjs/common'
import { NestFactory } from '@nestjs/core'
import type { Request } from 'express'
import { createGuard, type Operation, openStore } from 'unavez'
import { CurrentOperation, IdempotencyModule, Idempotent } from 'unavez/nest'

const guard = createGuard({ store: () => openStore('sqlite:keys.db') })
const merchants = new Map([['Bearer demo', 'merchant-1']])
const tenant = (request: Request) => merchants.get(request.headers.authorization ?? '')

@Controller()
class Payouts {
  @Post('payouts')
  @Idempotent({ timeout: '30s' })
  pay(@CurrentOperation() operation: Operation) {
    return { id: operation.id }
  }
}

@Module({ imports: [IdempotencyModule.forRoot({ guard, tenant })], controllers: [Payouts] })
class App {}

NestFactory.create(App, { rawBody: true }).then((app) => app.listen(3000))
