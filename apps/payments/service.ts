import { randomBytes } from 'node:crypto'
import { mkdirSync, readFileSync } from 'node:fs'
import { join } from 'node:path'
import type { Logger } from 'pino'
import { createGuard, createOnce, type Guard, openStore, type Store } from 'unavez'
import { type Admin, type AdminOptions, startAdmin } from 'unavez/operator'
import { Auth } from './auth.js'
import { createOnly, credentialsFile, seedPartners, serviceSecret } from './credentials.js'
import { openDatabase } from './database.js'
import { addHealth } from './health.js'
import { Ledger } from './ledger.js'
import { Payments } from './payments.js'
import { httpProvider } from './provider.js'
import { addProviderWebhook, finishCredit, PROVIDER_WEBHOOK_PATH } from './provider-webhook.js'
import { addReads } from './reads.js'
import { repeat } from './repeat.js'
import { addPosts } from './routes.js'
import { startSandbox } from './sandbox/server.js'
import { createServer } from './server.js'
import type { Settings } from './settings.js'
import { LEDGER, type Tables } from './tables.js'
import { AddressRule, isOnLoopback } from './webhooks/address.js'
import { addWebhookRoutes } from './webhooks/routes.js'

export interface Service {
  readonly url: string
  readonly providerUrl: string
  /** One for each store. */
  readonly consoleUrls: readonly string[]
  readonly consoleToken: string
  close(): Promise<void>
}

export const tokenFile = ({ DATA_DIR }: Settings): string => join(DATA_DIR, 'console-token')

export async function startService(settings: Settings, log: Logger): Promise<Service> {
  const { DATA_DIR, DATABASE_URL, PROVIDER_TIMEOUT_MS } = settings
  mkdirSync(DATA_DIR, { recursive: true, mode: 0o700 })
  const store = await openStore(DATABASE_URL ?? `sqlite:${join(DATA_DIR, 'keys.db')}`)
  const chargeStore = settings.REDIS_URL ? await openStore(settings.REDIS_URL) : store
  const db = await openDatabase<Tables>(DATABASE_URL ?? join(DATA_DIR, 'ledger.db'), LEDGER)
  const ledger = new Ledger(db)
  await seedPartners(credentialsFile(settings), db, ledger)

  const webhookSecret = settings.WEBHOOK_SECRET ?? (await serviceSecret(db, 'webhook'))
  // Processes that share a ledger must share a book too, or one would void what another had paid.
  const book = DATABASE_URL ?? join(DATA_DIR, 'provider.db')
  const sandbox = settings.PROVIDER_URL
    ? undefined
    : await startSandbox({ port: settings.PROVIDER_PORT, book, webhookSecret })
  const providerUrl = sandbox?.url ?? settings.PROVIDER_URL ?? ''
  const payments = new Payments(
    ledger,
    httpProvider(providerUrl, PROVIDER_TIMEOUT_MS),
    PROVIDER_TIMEOUT_MS + settings.SETTLE_DELAY_MS,
    log,
  )

  const shared = { logger: log, secrets: settings.UNAVEZ_SECRETS }
  const timing = {
    lease: settings.LEASE_MS,
    timeout: PROVIDER_TIMEOUT_MS + 10_000,
    grace: settings.GRACE_MS,
    sweepInterval: settings.SWEEP_INTERVAL_MS,
  }
  const guardOn = (keys: Store, profile: 'colombia' | 'cord'): Guard =>
    createGuard({
      ...shared,
      ...timing,
      store: keys,
      profile,
      name: `payments-${profile}`,
      lookup: payments.lookup,
      reconcile: payments.reconcile,
    })
  const [colombia, charges] = [guardOn(store, 'colombia'), guardOn(chargeStore, 'cord')]
  const once = createOnce({
    ...shared,
    ...timing,
    store,
    name: 'payments-webhooks',
    tenant: 'provider',
    reconcile: (key) => finishCredit(ledger, key),
  })

  const app = await createServer(log)
  const auth = new Auth(db)
  const services = { auth, payments, colombia, charges, brebLimit: settings.BREB_LIMIT }
  addPosts(app, services)
  addReads(app, auth, db, ledger)
  addWebhookRoutes(app, auth, db, new AddressRule({ allowPrivate: isOnLoopback(settings) }))
  addHealth(app, db, [...new Set([store, chargeStore])])
  addProviderWebhook(app, once, ledger, webhookSecret)
  const url = await app.listen({ port: settings.PORT, host: settings.HOST })
  payments.webhookUrl = new URL(PROVIDER_WEBHOOK_PATH, settings.PUBLIC_URL ?? url).href

  const stopSweep = repeat(
    settings.SWEEP_INTERVAL_MS,
    async (stopping) => {
      await payments.settleOverdue(stopping)
      await auth.forgetOldNonces()
    },
    ({ message }) => log.warn({ cause: message }, 'the ledger sweep failed'),
  )

  if (!settings.UNAVEZ_ADMIN_TOKEN) createOnly(tokenFile(settings), randomBytes(24).toString('base64url'))
  const token = settings.UNAVEZ_ADMIN_TOKEN ?? readFileSync(tokenFile(settings), 'utf8').trim()
  const apart = chargeStore !== store
  const consoles = [
    await consoleAt(settings.CONSOLE_PORT, {
      ...shared,
      token,
      store,
      watch: apart ? [colombia, once] : [colombia, charges, once],
    }),
  ]
  if (apart)
    consoles.push(
      await consoleAt(settings.CONSOLE_PORT && settings.CONSOLE_PORT + 1, {
        ...shared,
        token,
        store: chargeStore,
        watch: [charges],
      }),
    )

  return {
    url,
    providerUrl,
    consoleUrls: consoles.map((admin) => admin.url),
    consoleToken: token,
    async close() {
      for (const admin of consoles) admin.drain()
      const closed = app.close()
      await Promise.all([colombia.close(), charges.close(), once.close(), stopSweep()])
      // A connection that falls idle after the close would otherwise be kept alive.
      const closing = setInterval(() => app.server.closeIdleConnections(), 50)
      await closed.finally(() => clearInterval(closing))
      await Promise.all([sandbox?.close(), ...consoles.map((admin) => admin.close())])
      await Promise.all([db.close(), ...[...new Set([store, chargeStore])].map((keys) => keys.close())])
    },
  }
}

/** With no port chosen it takes 3002, or any free one, so that several processes can start on one machine. */
function consoleAt(port: number | undefined, options: Omit<AdminOptions, 'port'>): Promise<Admin> {
  const started = startAdmin({ ...options, port: port ?? 3002 })
  return port === undefined ? started.catch(() => startAdmin({ ...options, port: 0 })) : started
}
