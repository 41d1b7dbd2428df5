// What a user would build in place of the gateway: idempotent-proxy.ts REDIS UPSTREAM. It prints its port.
import { Idempotency } from '@node-idempotency/core'
import { RedisStorageAdapter } from '@node-idempotency/storage-adapter-redis'
import Fastify from 'fastify'
import { Pool } from 'undici'

const [url = '', upstream = ''] = process.argv.slice(2)
const storage = new RedisStorageAdapter({ url })
await storage.connect()
const idempotency = new Idempotency(storage, { cacheTTLMS: 90 * 86_400_000, enforceIdempotency: true })
const pool = new Pool(upstream)

const app = Fastify()
app.post<{ Body: Record<string, unknown> }>('/*', async ({ method, url: path, headers, body }, reply) => {
  const seen = { method, path, headers, body }
  let response = await idempotency.onRequest<string, unknown>(seen)
  if (!response) {
    const { host: _host, 'content-length': _length, ...forwarded } = headers
    const answer = await pool.request({ method, path, headers: forwarded, body: JSON.stringify(body) })
    const additional = { status: answer.statusCode, type: answer.headers['content-type'] }
    response = { body: await answer.body.text(), additional }
    // Awaited, so that it too has saved the outcome before it answers.
    await idempotency.onResponse(seen, response)
  }
  reply.code(Number(response.additional?.status)).type(`${response.additional?.type}`)
  return response.body
})
console.log(`listening on ${await app.listen({ port: 0, host: '127.0.0.1' })}`)
