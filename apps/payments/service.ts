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
import { definePay } from './pay.js'
import { Payments } from './payments.js'
import { httpProvider } from './provider.js'
import { addProviderWebhook, finishCredit, PROVIDER_WEBHOOK_PATH } from './provider-webhook.js'
import { addReads } from './reads.js'
import { repeat } from './repeat.js'
import { addPosts } from './routes.js'
import { startSandbox } from './sandbox/server.js'
import { closeServer, createServer } from './server.js'
import type { Settings } from './settings.js'
import { LEDGER, type Tables } from './tables.js'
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
  const { DATA_DIR, DATABASE_URL, PROVIDER_TIMEOUT_MS } = settings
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
  const provider = httpProvider(providerUrl, PROVIDER_TIMEOUT_MS, webhookUrl)

  const shared = {
    logger: log,
    secrets: settings.UNAVEZ_SECRETS,
    lease: settings.LEASE_MS,
    timeout: PROVIDER_TIMEOUT_MS + 10_000,
    hookTimeout: PROVIDER_TIMEOUT_MS + 5000,
    grace: settings.GRACE_MS,
    sweepInterval: settings.SWEEP_INTERVAL_MS,
  }
  /** The guard has the partners' keys, and `once` has the operations that pay. */
  function paymentsOn(store: Store, profile: 'colombia' | 'cord') {
    const once = createOnce({ ...shared, store, name: `payments-${profile}-steps` })
    const pay = definePay(once, { ledger, provider, settleDelayMs: settings.SETTLE_DELAY_MS })
    const payments = new Payments(ledger, pay, createKeys({ store, secrets: shared.secrets, logger: log }), log)
    const guard = createGuard({
      ...shared,
      store,
      profile,
      name: `payments-${profile}`,
      // These hooks only read the ledger. A question that a retry interrupts is put again after this long.
      hookTimeout: '5s',
      lookup: payments.lookup,
      reconcile: payments.reconcile,
    })
    return { store, once, payments, guard }
  }
  const transactions = paymentsOn(keyStores.transactions, 'colombia')
  const charges = paymentsOn(keyStores.charges, 'cord')

  const webhooks = createOnce({
    ...shared,
    store: keyStores.transactions,
    name: 'payments-webhooks',
    timeout: 3 * PARTNER_TIMEOUT_MS,
    reconcile: (key) => finishCredit(ledger, key),
  })
  const addressRule = new AddressRule({ allowPrivate: isOnLoopback(settings) })
  const sender = new Sender(addressRule, PARTNER_TIMEOUT_MS)
  const deliveries = new Deliveries(webhooks, db, sender, log)

  const auth = new Auth(db)
  addPosts(app, { auth, transactions, charges, brebLimit: settings.BREB_LIMIT })
  addReads(app, auth, db, ledger)
  addWebhookRoutes(app, auth, db, addressRule)
  addProviderWebhook(app, webhooks, ledger, webhookSecret)
  addHealth(app, db, stores)
  const url = await app.listen({ port: settings.PORT, host: settings.HOST })

  async function upkeep(stopping: AbortSignal): Promise<void> {
    // The library cannot resume what its store does not have: the work of version 0.1.0, or work that was lost.
    const since = await keyStores.completeSince()
    await deliveries.restartBefore(since)
    const overdueBefore = Math.max(since, Date.now() - OVERDUE_MS)
    for await (const payment of ledger.unconfirmed()) {
      if (stopping.aborted) return
      const { payments } = payment.type === 'CHARGE' ? charges : transactions
      await payments.settleOldStep(payment)
      if (payment.created_at < overdueBefore) await payments.adopt(payment)
    }
    await auth.forgetOldNonces()
  }
  const warn = (text: string) => (error: Error) => log.warn({ cause: error.message }, text)
  const loops = [
    repeat(EVENT_POLL_MS, (stopping) => deliveries.startDue(stopping), warn('events are waiting to be started')),
    repeat(UPKEEP_MS, upkeep, warn("the ledger's upkeep failed")),
  ]

  const watched = (store: Store) => [
    ...[transactions, charges].filter((part) => part.store === store).flatMap(({ guard, once }) => [guard, once]),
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
      await Promise.all([
        closeServer(app),
        transactions.guard.close(),
        charges.guard.close(),
        ...loops.map((stop) => stop()),
      ])
      // The requests needed their operations until now. A delivery is cut short, since the next process repeats it.
      await Promise.all([transactions.once.close(), charges.once.close(), webhooks.close(), sender.close()])
      await Promise.all([sandbox?.close(), ...consoles.admins.map((admin) => admin.close())])
      await Promise.all([db.close(), ...stores.map((store) => store.close())])
    },
  }
}
