// Every route of an Express app. First run: npx unavez store init --store sqlite:keys.db
import express from 'express'
import { createGuard, openStore } from 'unavez'
import { beforeReplay, guardRoutes } from 'unavez/express'

const guard = createGuard({ store: await openStore('sqlite:keys.db') })
const merchants = new Map([['Bearer demo', 'merchant-1']])
const authenticate = beforeReplay((req, res, next) => {
  req.merchant = merchants.get(req.headers.authorization)
  return req.merchant ? next() : res.sendStatus(401)
})

const app = express().use(express.json())
guardRoutes(app, guard, { tenant: (req) => req.merchant, skip: ['POST /login', '/webhooks/*'] })

app.post('/payouts', authenticate, (req, res) => res.status(201).json({ id: guard.operationOf(req).id }))
app.listen(3000)
