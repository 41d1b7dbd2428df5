// Every route of a Koa app. First run: npx unavez store init --store sqlite:keys.db
import Router from '@koa/router'
import Koa from 'koa'
import { createGuard, openStore } from 'unavez'
import { guardRoutes } from 'unavez/koa'

const guard = createGuard({ store: await openStore('sqlite:keys.db') })
const merchants = new Map([['Bearer demo', 'merchant-1']])

const app = new Koa()
guardRoutes(app, guard, { tenant: (ctx) => merchants.get(ctx.get('authorization')) })

const router = new Router().post('/payouts', (ctx) => {
  ctx.status = 201
  ctx.body = { id: guard.operationOf(ctx).id }
})
app.use(router.routes()).listen(3000)
