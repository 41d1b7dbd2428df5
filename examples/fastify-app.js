// Every route of a Fastify plug-in. First run: npx unavez store init --store sqlite:keys.db
import Fastify from 'fastify'
import { createGuard, openStore } from 'unavez'
import { guardRoutes } from 'unavez/fastify'

const guard = createGuard({ store: await openStore('sqlite:keys.db') })
const merchants = new Map([['Bearer demo', 'merchant-1']])

async function payments(plugin) {
  guardRoutes(plugin, guard, { tenant: (request) => merchants.get(request.headers.authorization) })
  plugin.post('/payouts', (request, reply) => reply.code(201).send({ id: guard.operationOf(request).id }))
}
await Fastify().register(payments).listen({ port: 3000 })
