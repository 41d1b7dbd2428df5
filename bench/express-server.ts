// One contender in Express, in a process of its own: express-server.ts KIND [URL] [FOLDER OF UNAVEZ]. It prints its port.
import { once } from 'node:events'
import type { AddressInfo } from 'node:net'
import express, { type RequestHandler } from 'express'
import { pay, TENANT } from './payment.js'
import { PEERS } from './peers.js'

const handler: RequestHandler = (req, res) => void res.status(201).json(pay(req.body))

const [kind = '', url = '', root = '..'] = process.argv.slice(2)
const app = express()
const peer = await PEERS[kind]?.(url)
if (peer) {
  app.post('/pay', express.json(), async (req, res) => void res.status(201).json(await peer(req)))
} else if (kind === 'unavez') {
  const { createGuard, openStore }: typeof import('../dist/index.js') = await import(`${root}/dist/index.js`)
  const { idempotent }: typeof import('../dist/adapters/express.js') = await import(`${root}/dist/adapters/express.js`)
  const guard = createGuard({ store: await openStore(url, { create: true }) })
  app.post('/pay', idempotent(guard, { tenant: TENANT }, express.json(), handler))
} else app.post('/pay', express.json(), handler)

const server = app.listen(0, '127.0.0.1')
await once(server, 'listening')
console.log(`listening on http://127.0.0.1:${(server.address() as AddressInfo).port}`)
