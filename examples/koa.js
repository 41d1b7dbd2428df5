// One guarded route in Koa. First run: npx unavez store init --store sqlite:keys.db
import Koa from 'koa'
import { createGuard, openStore } from 'unavez'
import { idempotent } from 'unavez/koa'

const guard = createGuard({ store: await openStore('sqlite:keys.db') })
const merchants = new Map([['Bearer demo', 'merchant-1']])
const tenant = (ctx) => merchants.get(ctx.get('authorization'))

const pay = (ctx) => {
  ctx.status = 201
  ctx.body = { id: guard.operationOf(ctx).id }
}
new Koa().use(idempotent(guard, { tenant }, pay)).listen(3000)
