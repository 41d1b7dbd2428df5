import { mkdirSync } from 'node:fs'
import { join } from 'node:path'
import type { Logger } from 'pino'
import { createGuard, createKeys, createOnce, type Store } from 'unavez'
import { Auth } from './auth.js'
import { startConsoles } from './consoles.js'
import { credentialsFile, seedPartners, serviceSecret } from './credentials.js'
import { openDatabase } from './database.js'
import { addHealth } from './health.js'
import { openKeyStores } from './key-stores.js'
import { Ledger } from './ledger.js'
import { Orders } from './orders.js'
import { definePay, defineVoid } from './pay.js'
import { Payments } from './payments.js'
import { httpProvider } from './provider.js'
import { addProviderWebhook, PROVIDER_WEBHOOK_PATH } from './provider-webhook.js'
import { addReads } from './reads.js'
import { repeat } from './repeat.js'
import { addPosts } from './routes.js'
import { startSandbox } from './sandbox/server.js'
import { closeServer, createServer } from './server.js'
import type { Settings } from './settings.js'
import { LEDGER, type Tables } from './tables.js'
import { defineOldPay, finishOldCredit, OldPayments } from './upgrade.js'
import { AddressRule, isOnLoopback } from './webhooks/address.js'
import { Deliveries } from './webhooks/delivery.js'
import { addWebhookRoutes } from './webhooks/routes.js'
import { Sender } from './webhooks/sender.js'

export interface Service {
  readonly url: string
  readonly providerUrl: string
  /** One for each store. */
  readonly consoleUrls: readonly string[]
  readonly consoleToken: string
  close(): Promise<void>
}

const PARTNER_TIMEOUT_MS = 10_000
const EVENT_POLL_MS = 250
const UPKEEP_MS = 10_000
/** An operation that is alive has long settled its payment by then, unless the provider is down. */
const OVERDUE_MS = 600_000

export async function startService(settings: Settings, log: Logger): Promise<Service> {
  const { DATA_DIR, DATABASE_URL, PAYIN_EXPIRY_MS, PROVIDER_TIMEOUT_MS, SETTLE_DELAY_MS } = settings
  mkdirSync(DATA_DIR, { recursive: true, mode: 0o700 })
  const db = await openDatabase<Tables>(DATABASE_URL ?? join(DATA_DIR, 'ledger.db'), LEDGER)
  const keyStores = await openKeyStores(settings, db, log)
  const stores = [...new Set([keyStores.transactions, keyStores.charges])]
  const ledger = new Ledger(db)
  await seedPartners(credentialsFile(settings), db, ledger)

  const webhookSecret = settings.WEBHOOK_SECRET ?? (await serviceSecret(db, 'webhook'))
  // Processes that share a ledger must share a book too, or one would void what another had paid.
  const book = DATABASE_URL ?? join(DATA_DIR, 'provider.db')
  const sandbox = settings.PROVIDER_URL
    ? undefined
    : await startSandbox({ port: settings.PROVIDER_PORT, book, webhookSecret })
  const providerUrl = sandbox?.url ?? settings.PROVIDER_URL ?? ''
  const app = await createServer(log)
  const webhookUrl = new Promise<string>((resolve) =>
    app.addHook('onListen', async () =>
      resolve(new URL(PROVIDER_WEBHOOK_PATH, settings.PUBLIC_URL ?? app.listeningOrigin).href),
    ),
  )
  const orders = new Orders(ledger, httpProvider(providerUrl, PROVIDER_TIMEOUT_MS, webhookUrl))

  const shared = {
    logger: log,
    secrets: settings.UNAVEZ_SECRETS,
    lease: settings.LEASE_MS,
    timeout: PROVIDER_TIMEOUT_MS + 10_000,
    hookTimeout: PROVIDER_TIMEOUT_MS + 5000,
    grace: settings.GRACE_MS,
    sweepInterval: settings.SWEEP_INTERVAL_MS,
  }
  // Held money must never wait for a person, however long the provider is down.
  const persistence = { maxAttempts: Infinity, backoff: SETTLE_DELAY_MS, maxBackoff: Math.max(SETTLE_DELAY_MS, 60_000) }
  const parts = { ledger, orders, persistence }
  function paymentsOn(store: Store, profile: 'colombia' | 'cord') {
    const keys = createKeys({ store, secrets: shared.secrets, logger: log })
    const old = new OldPayments(ledger, keys)
    const name = `payments-${profile}`
    const guard = createGuard({
      ...shared,
      store,
      profile,
      name,
      formerNames: [`${name}-steps`],
      lookup: old.lookup,
      reconcile: old.reconcile,
    })
    defineOldPay(guard, parts)
    const operations = { pay: definePay(guard, parts, PAYIN_EXPIRY_MS), voidIt: defineVoid(guard, parts) }
    return { store, guard, old, payments: new Payments(ledger, operations, keys, log) }
  }
  const transactions = paymentsOn(keyStores.transactions, 'colombia')
  const charges = paymentsOn(keyStores.charges, 'cord')

  const webhooks = createOnce({
    ...shared,
    store: keyStores.transactions,
    name: 'payments-webhooks',
    timeout: 3 * PARTNER_TIMEOUT_MS,
    reconcile: (key) => finishOldCredit(ledger, key),
  })
  const addressRule = new AddressRule({ allowPrivate: isOnLoopback(settings) })
  const sender = new Sender(addressRule, PARTNER_TIMEOUT_MS)
  const deliveries = new Deliveries(webhooks, db, sender, log)

  const auth = new Auth(db)
  addPosts(app, { auth, transactions, charges, brebLimit: settings.BREB_LIMIT })
  addReads(app, auth, db, ledger)
  addWebhookRoutes(app, auth, db, addressRule)
  addProviderWebhook(app, transactions.payments, ledger, webhookSecret)
  addHealth(app, db, stores)
  const url = await app.listen({ port: settings.PORT, host: settings.HOST })

  async function upkeep(stopping: AbortSignal): Promise<void> {
    // The library cannot resume what its store does not have: the work of earlier versions, or work that was lost.
    const since = await keyStores.completeSince()
    await deliveries.restartBefore(since)
    const overdueBefore = Math.max(since, Date.now() - OVERDUE_MS)
    for await (const payment of ledger.withStatus('UNCONFIRMED', Date.now())) {
      if (stopping.aborted) return
      const { payments, old } = payment.type === 'CHARGE' ? charges : transactions
      await old.settleStep(payment)
      if (payment.created_at < overdueBefore) await payments.adopt(payment)
    }
    for await (const payment of ledger.withStatus('PENDING', Date.now() - PAYIN_EXPIRY_MS)) {
      if (stopping.aborted) return
      await transactions.payments.adopt(payment)
    }
    await auth.forgetOldNonces()
  }
  const warn = (text: string) => (error: Error) => log.warn({ cause: error.message }, text)
  const loops = [
    repeat(EVENT_POLL_MS, (stopping) => deliveries.startDue(stopping), warn('events are waiting to be started')),
    repeat(UPKEEP_MS, upkeep, warn("the ledger's upkeep failed")),
  ]

  const watched = (store: Store) => [
    ...[transactions, charges].filter((part) => part.store === store).map(({ guard }) => guard),
    ...(store === keyStores.transactions ? [webhooks] : []),
  ]
  const consoles = await startConsoles(
    settings,
    log,
    stores.map((store) => ({ store, watch: watched(store) })),
  )

  return {
    url,
    providerUrl,
    consoleUrls: consoles.admins.map((admin) => admin.url),
    consoleToken: consoles.token,
    async close() {
      for (const admin of consoles.admins) admin.drain()
      // A guard that closes stops each payment at its next step, so the requests are answered first.
      await Promise.all([closeServer(app), ...loops.map((stop) => stop())])
      // A delivery is cut short, since the next process repeats it.
      await Promise.all([transactions.guard.close(), charges.guard.close(), webhooks.close(), sender.close()])
      await Promise.all([sandbox?.close(), ...consoles.admins.map((admin) => admin.close())])
      await Promise.all([db.close(), ...stores.map((store) => store.close())])
    },
  }
}
