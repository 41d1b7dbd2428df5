// One guarded route in Hono. First run: npx unavez store init --store sqlite:keys.db
import { serve } from '@hono/node-server'
import { Hono } from 'hono'
import { createGuard, openStore } from 'unavez'
import { idempotent } from 'unavez/hono'

const guard = createGuard({ store: await openStore('sqlite:keys.db') })
const merchants = new Map([['Bearer demo', 'merchant-1']])
const tenant = (c) => merchants.get(c.req.header('authorization'))

const app = new Hono()
app.post('/payouts', idempotent(guard, { tenant }), (c) => c.json({ id: guard.operationOf(c).id }, 201))
serve({ fetch: app.fetch, port: 3000 })
