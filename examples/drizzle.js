// Drizzle's own transaction. DATABASE_URL names a store that `unavez store init` has made.
import { drizzle } from 'drizzle-orm/node-postgres'
import { integer, pgTable } from 'drizzle-orm/pg-core'
import express from 'express'
import { createGuard } from 'unavez'
import { idempotent } from 'unavez/express'
import { withDrizzle } from 'unavez/orm'
import { openPostgres } from 'unavez/postgres'
import { send } from 'unavez/testing'

const url = process.env.DATABASE_URL
const db = drizzle(url)
const orders = pgTable('orders', { total: integer() })
await db.execute('create table if not exists orders (total int)')

const store = await withDrizzle(await openPostgres(url), db)
const guard = createGuard({ store })
const tenant = (req) => (req.headers.authorization === 'Bearer demo' ? 'merchant-1' : undefined)
const app = express()
app.post(
  '/orders',
  idempotent(guard, { tenant, transaction: true }, express.json(), async (req, res) => {
    await guard.transactionOf(req).insert(orders).values({ total: req.body.total }) // Not db.insert.
    res.sendStatus(201)
  }),
)

const order = { headers: { Authorization: 'Bearer demo', 'Idempotency-Key': 'cart-1' }, json: { total: 5000 } }
await send(app, '/orders', order)
await send(app, '/orders', order)
console.log(await db.$count(orders)) // 1
await guard.close()
await Promise.all([store.close(), db.$client.end()])
