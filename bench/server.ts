// One contender, in a process of its own: server.ts KIND [URL] [FOLDER OF UNAVEZ]. It prints its port.
import Fastify, { type FastifyInstance, type FastifyReply, type FastifyRequest } from 'fastify'
import { type Order, pay, TENANT } from './payment.js'

type Pay = { Body: Order }

const RETENTION_SECONDS = 90 * 86_400
const handler = async (request: FastifyRequest<Pay>, reply: FastifyReply): Promise<object> => {
  reply.code(201)
  return pay(request.body)
}

const KINDS: Record<string, (app: FastifyInstance, url: string) => Promise<unknown>> = {
  unguarded: async (app) => void app.post<Pay>('/*', handler),

  async unavez(app, url) {
    const { createGuard, openStore }: typeof import('../dist/index.js') = await import(`${root}/dist/index.js`)
    const { idempotent }: typeof import('../dist/adapters/fastify.js') = await import(
      `${root}/dist/adapters/fastify.js`
    )
    app.post('/*', idempotent<Pay>(createGuard({ store: await openStore(url) }), { tenant: TENANT }, handler))
  },

  async 'node-idempotency'(app, url) {
    const [{ Idempotency }, { RedisStorageAdapter }] = await Promise.all([
      import('@node-idempotency/core'),
      import('@node-idempotency/storage-adapter-redis'),
    ])
    const storage = new RedisStorageAdapter({ url })
    await storage.connect()
    const idempotency = new Idempotency(storage, { cacheTTLMS: 1000 * RETENTION_SECONDS, enforceIdempotency: true })
    app.post<Pay>('/*', async (request, reply) => {
      const seen = { method: request.method, path: request.url, headers: request.headers, body: { ...request.body } }
      const stored = await idempotency.onRequest(seen)
      if (stored) return reply.code(Number(stored.additional?.status)).send(stored.body)
      const body = await handler(request, reply)
      // Awaited, so that it too has saved the outcome before it answers.
      await idempotency.onResponse(seen, { body, additional: { status: 201 } })
      return body
    })
  },

  async powertools(app, url) {
    const [{ IdempotencyConfig, makeIdempotent }, { CachePersistenceLayer }, { createClient }] = await Promise.all([
      import('@aws-lambda-powertools/idempotency'),
      import('@aws-lambda-powertools/idempotency/cache'),
      import('@redis/client'),
    ])
    // The driver's timer on each command is costly, and our own store turns it off too.
    const client = await createClient({ url, commandOptions: { timeout: 0 } }).connect()
    // Without payload validation: its cache layer drops the hash on completion, and then refuses every replay.
    const config = new IdempotencyConfig({ eventKeyJmesPath: 'key', expiresAfterSeconds: RETENTION_SECONDS })
    config.registerLambdaContext({ getRemainingTimeInMillis: () => 30_000 } as never)
    const guarded = makeIdempotent(async ({ order }: { key: unknown; order: Order }) => pay(order), {
      persistenceStore: new CachePersistenceLayer({ client }),
      config,
    })
    app.post<Pay>('/*', async (request, reply) =>
      reply.code(201).send(await guarded({ key: request.headers['idempotency-key'], order: request.body })),
    )
  },

  'http-proxy': async (app, upstream) =>
    void (await app.register((await import('@fastify/http-proxy')).default as never, { upstream })),
}

const [kind = '', url = '', root = '..'] = process.argv.slice(2)
const app = Fastify()
await KINDS[kind]?.(app, url)
console.log(`listening on ${await app.listen({ port: 0, host: '127.0.0.1' })}`)
