import type { FastifyInstance } from 'fastify'
import { createKeys, type Store } from 'unavez'
import type { Database } from './database.js'
import type { Tables } from './tables.js'

/** Anybody may ask, and a probe writes to each store, so one answer serves for this long. */
const FRESH_FOR_MS = 1000

/** `/healthz` says that the process is alive, and `/readyz` that it can take a payment. */
export function addHealth(app: FastifyInstance, db: Database<Tables>, stores: readonly Store[]): void {
  const keys = stores.map((store) => createKeys({ store }))
  let draining = false
  let latest: Promise<string> | undefined

  async function probe(): Promise<string> {
    const [ledger, store] = await Promise.allSettled([
      db.query.selectFrom('partners').select('id').limit(1).execute(),
      Promise.all(keys.map((one) => one.probe())),
    ])
    setTimeout(() => (latest = undefined), FRESH_FOR_MS).unref()
    if (ledger.status === 'rejected') return 'ledger-unavailable'
    return store.status === 'rejected' ? 'store-unavailable' : 'ready'
  }

  const unlisted = { schema: { hide: true }, logLevel: 'warn' } as const
  app.addHook('preClose', async () => {
    draining = true
  })
  app.get('/healthz', unlisted, () => ({ status: 'alive' }))
  app.get('/readyz', unlisted, async (_request, reply) => {
    if (draining) return reply.code(503).send({ status: 'draining' })
    latest ??= probe()
    const status = await latest
    return reply.code(status === 'ready' ? 200 : 503).send({ status })
  })
}
