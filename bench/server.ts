// One contender in Fastify, in a process of its own: server.ts KIND [URL] [FOLDER OF UNAVEZ]. It prints its port.
import Fastify, { type FastifyReply, type FastifyRequest } from 'fastify'
import { type Order, pay, TENANT } from './payment.js'
import { PEERS } from './peers.js'

type Pay = { Body: Order }

async function handler(request: FastifyRequest<Pay>, reply: FastifyReply): Promise<object> {
  reply.code(201)
  return pay(request.body)
}

const [kind = '', url = '', root = '..'] = process.argv.slice(2)
const app = Fastify()
const peer = await PEERS[kind]?.(url)
if (peer) {
  app.post<Pay>('/*', (request, reply) => {
    reply.code(201)
    return peer(request)
  })
} else if (kind === 'unavez') {
  const { createGuard, openStore }: typeof import('../dist/index.js') = await import(`${root}/dist/index.js`)
  const { idempotent }: typeof import('../dist/adapters/fastify.js') = await import(`${root}/dist/adapters/fastify.js`)
  app.post(
    '/*',
    idempotent<Pay>(createGuard({ store: await openStore(url, { create: true }) }), { tenant: TENANT }, handler),
  )
} else if (kind === 'http-proxy') {
  await app.register((await import('@fastify/http-proxy')).default as never, { upstream: url })
} else app.post<Pay>('/*', handler)
console.log(`listening on ${await app.listen({ port: 0, host: '127.0.0.1' })}`)
