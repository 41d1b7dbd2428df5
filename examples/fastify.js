// One guarded route in Fastify. First run: npx unavez store init --store sqlite:keys.db
import Fastify from 'fastify'
import { createGuard, openStore } from 'unavez'
import { idempotent } from 'unavez/fastify'

const guard = createGuard({ store: await openStore('sqlite:keys.db') })
const merchants = new Map([['Bearer demo', 'merchant-1']])
const app = Fastify()
app.post(
  '/payouts',
  idempotent(
    guard,
    { tenant: (request) => request.merchant },
    {
      async preHandler(request) {
        request.merchant = merchants.get(request.headers.authorization)
      },
      handler: (request, reply) => reply.code(201).send({ id: guard.operationOf(request).id }),
    },
  ),
)
app.addHook('onClose', () => guard.close())
await app.listen({ port: 3000 })
