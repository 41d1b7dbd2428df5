import { join } from 'node:path'
import { PaymentsClient } from '../../apps/payments/client.js'
import { signWebhook } from '../../apps/payments/signatures.js'
import { auditLedger, bookAt, partnersIn, startPayments } from '../../harness/payments.js'
import { startPostgres } from '../../harness/postgres.js'
import { scratchFolder, until } from '../../harness/processes.js'
import { startRedis } from '../../harness/redis.js'
import { createKeys, openStore } from '../../src/index.js'
import { post } from './http.js'

export const WEBHOOK_SECRET = 'a secret for these tests'

/** One process on SQLite, or two on one PostgreSQL, which take requests in turn. */
export async function startDeployment(kind = 'sqlite', settings = {}, checkout?) {
  const DATA_DIR = scratchFolder()
  const quick = { PROVIDER_TIMEOUT_MS: '3000', SETTLE_DELAY_MS: '1500', SWEEP_INTERVAL_MS: '100', LEASE_MS: '2000' }
  const env = { DATA_DIR, WEBHOOK_SECRET, ...quick, ...settings }
  const postgres = kind === 'sqlite' ? undefined : await startPostgres()
  if (postgres) env.DATABASE_URL = postgres.url
  if (kind === 'redis') env.REDIS_URL = (await startRedis()).url
  const servers = await Promise.all(
    Array.from({ length: kind === 'sqlite' ? 1 : 2 }, () => startPayments(env, checkout)),
  )
  const partners = partnersIn(DATA_DIR)
  let turn = 0
  const nextUrl = () => servers[turn++ % servers.length].url
  const client = (partner = 0) => new PaymentsClient(nextUrl(), partners[partner])
  const providerUrl = () => /Provider +(\S+)/.exec(servers[0].process.output)[1]
  const calls = async (reference) => (await bookAt(providerUrl())).filter((call) => call.reference === reference)
  const keysUrl = env.DATABASE_URL ?? `sqlite:${join(env.DATA_DIR, 'keys.db')}`
  const ledger = env.DATABASE_URL ?? join(DATA_DIR, 'ledger.db')

  return {
    env,
    servers,
    postgres,
    partners,
    ledger,
    nextUrl,
    client,
    providerUrl,
    calls,
    called: (reference) => until('the provider is called', async () => (await calls(reference))[0]),
    keysUrl,
    /** The keys that are not settled. One that waits for its payer is not among them. */
    async openKeys() {
      const found = []
      for (const url of [keysUrl, env.REDIS_URL].filter(Boolean)) {
        const store = await openStore(url)
        // A listing for each state would miss a key that changes its state between two of them.
        const { keys } = await createKeys({ store }).list({ limit: 10_000 })
        found.push(...keys.filter(({ state }) => ['running', 'unknown', 'paused'].includes(state)))
        await store.close()
      }
      return found
    },
    /** Gives the operator's tools, on the store of the transactions. */
    async withKeys(use) {
      const store = await openStore(keysUrl)
      try {
        return await use(createKeys({ store }))
      } finally {
        await store.close()
      }
    },
    /** Plays the payer of a pay-in. */
    async approve(reference) {
      const [{ operationId }] = await calls(reference)
      return (await fetch(`${providerUrl()}/orders/${operationId}/approve`, { method: 'POST' })).status
    },
    /** The provider's word that a pay-in was paid, whatever its book says. */
    async tellPaid(reference) {
      const [{ operationId, amount }] = await calls(reference)
      const body = JSON.stringify({ id: `evt_${operationId}`, type: 'payin.paid', operationId, amount })
      const headers = { 'x-provider-signature': signWebhook(WEBHOOK_SECRET, body) }
      return (await post(`${nextUrl()}/webhooks/provider`, undefined, body, headers)).status
    },
    audit: async () => (await auditLedger(ledger, await bookAt(providerUrl()))).problems,
    /** A request that moves no money. */
    async ask(method, path, body?, partner = 0) {
      const response = await client(partner).send(method, path, { body: body && JSON.stringify(body) })
      return { status: response.status, ...(await response.json().catch(() => ({}))) }
    },
    /** One attempt, freshly signed. */
    send(path, key, order, { partner = 0, headers = {} } = {}) {
      const body = typeof order === 'string' ? order : JSON.stringify(order)
      const keyHeader = path === '/v1/charges' ? 'idempotency-key' : 'x-idempotency-key'
      return post(nextUrl() + path, undefined, body, {
        ...new PaymentsClient('', partners[partner]).authHeaders('POST', path, body),
        [keyHeader]: key,
        ...headers,
      })
    },
  }
}
