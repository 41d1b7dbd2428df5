// One guarded route in node:http. First run: npx unavez store init --store sqlite:keys.db
import { createServer } from 'node:http'
import { createGuard, openStore } from 'unavez'
import { idempotent } from 'unavez/node'

const guard = createGuard({ store: await openStore('sqlite:keys.db') })
const merchants = new Map([['Bearer demo', 'merchant-1']])
const tenant = (req) => merchants.get(req.headers.authorization)

createServer(
  idempotent(guard, { tenant }, (req, res) => {
    res.writeHead(201).end(guard.operationOf(req).id)
  }),
).listen(3000)
