// Fastify with a route for each option, in a process of its own: option-server.ts [URL]. It prints its port.
// With no store it guards nothing, and can stand behind a gateway.
import { randomBytes } from 'node:crypto'
import Fastify, { type FastifyRequest, type RouteHandlerMethod } from 'fastify'
import { type IdempotentOptions, idempotent } from '../../dist/adapters/fastify.js'
import { createGuard, openStore } from '../../dist/index.js'
import { TENANT } from '../payment.js'
import { answerTo } from './inputs.js'

const url = process.argv[2]
const app = Fastify()
const pay: RouteHandlerMethod = (request, reply) => reply.code(201).send(answerTo(request.body))

app.addContentTypeParser('application/x-www-form-urlencoded', { parseAs: 'string' }, async (_: unknown, text: string) =>
  Object.fromEntries(new URLSearchParams(text)),
)
app.addContentTypeParser(
  'multipart/form-data',
  { parseAs: 'buffer' },
  async (request: FastifyRequest, body: Buffer) => {
    const headers = { 'content-type': `${request.headers['content-type']}` }
    return Object.fromEntries(await new Response(body as BodyInit, { headers }).formData())
  },
)

if (url) {
  const store = await openStore(url)
  const guard = createGuard({ store })
  const route = (path: string, options: Partial<IdempotentOptions>, handler = pay, on = guard): void =>
    void app.post(path, idempotent(on, { tenant: TENANT, ...options }, handler))
  const payment = guard.define('pay', (order: object, { step }) => step('pay', () => answerTo(order)))

  route('/pay', {})
  route('/encrypted', {}, pay, createGuard({ store, secrets: [randomBytes(32).toString('base64')] }))
  route('/observe', { mode: 'observe' })
  route('/unique', { unique: '/reference' })
  route('/fields', { ignore: ['/lines/*/tax'], labels: (_request, json) => ({ order: json.reference }) })
  route('/step', { resumable: true }, async (request, reply) =>
    reply.code(201).send(await guard.operationOf(request).step('pay', () => answerTo(request.body))),
  )
  route('/hand-over', { resumable: true }, async (request, reply) => {
    const progress = await guard.operationOf(request).handOver(payment, request.body as object)
    return reply.code(201).send(progress.state === 'completed' ? progress.value : progress)
  })
} else {
  app.post('/*', pay)
  app.get('/me', (_request, reply) => reply.header('x-tenant', TENANT).send({ id: TENANT }))
}
console.log(`listening on ${await app.listen({ port: 0, host: '127.0.0.1' })}`)
