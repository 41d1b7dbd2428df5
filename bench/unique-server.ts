// The same handler with and without `unique`, in a process of its own: unique-server.ts URL.
import Fastify, { type FastifyReply, type FastifyRequest } from 'fastify'
import { idempotent } from '../dist/adapters/fastify.js'
import { createGuard, openStore } from '../dist/index.js'
import { type Order, pay, TENANT } from './payment.js'

type Pay = { Body: Order }

const guard = createGuard({ store: await openStore(process.argv[2] ?? '') })
async function handler(request: FastifyRequest<Pay>, reply: FastifyReply): Promise<object> {
  reply.code(201)
  return pay(request.body)
}

const app = Fastify()
app.post('/plain', idempotent<Pay>(guard, { tenant: TENANT }, handler))
app.post('/unique', idempotent<Pay>(guard, { tenant: TENANT, unique: (_request, json) => json.reference }, handler))
console.log(`listening on ${await app.listen({ port: 0, host: '127.0.0.1' })}`)
