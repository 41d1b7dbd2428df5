import { randomBytes } from 'node:crypto'
import { once } from 'node:events'
import { mkdtempSync, rmSync, writeFileSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { join, resolve } from 'node:path'
import { setTimeout as sleep } from 'node:timers/promises'
import { setFlagsFromString } from 'node:v8'
import type { Command } from 'commander'
import type { Logger } from '../../engine/events.js'
import type { Store } from '../../engine/storage/store.js'
import { withoutExempt } from '../../gateway/router.js'
import type { Settings } from '../../gateway/settings.js'
import type { Guard } from '../../http/guard.js'
import { openStore } from '../../stores/open.js'
import type { Admin } from '../console/admin.js'
import { collect, stopSignal } from './options.js'

export function addGateway(program: Command): void {
  program
    .command('gateway')
    .description('guard an API in any language, as a reverse proxy')
    .option('--upstream <url>', 'the API to guard (required)')
    .option(
      '--tenant <spec>',
      'whose key it is (required): whoami:/PATH, api-key:HEADER, jwt, forward-auth:URL, header:HEADER or fixed:NAME',
    )
    .option('--previous-tenant <spec>', 'an earlier --tenant, whose keys are still found (repeatable)', collect)
    .option('--same-tenants-as <spec>', 'an earlier --tenant that gave every tenant the same name')
    .option('--forget-tenant <spec>', 'an earlier --tenant whose keys may run again (repeatable)', collect)
    .option('--port <port>', 'default 8080')
    .option('--host <address>', 'default 127.0.0.1')
    .option('--profile <name>', 'ietf (default), colombia, cord or stripe')
    .option(
      '--store <url>',
      'sqlite:unavez.db (default), postgres://…, mysql://…, mongodb://… or redis://…; create it with "unavez store init"',
    )
    .option('--route <route>', "require a key only here, as in 'POST /v1/charges' (repeatable)", collect)
    .option('--mode <mode>', 'observe, optional or enforce (default)')
    .option('--route-mode <route=mode>', "as in 'POST /v1/charges=observe' (repeatable)", collect)
    .option('--tenant-mode <name=mode>', "as in merchant-1=observe; it wins over a route's (repeatable)", collect)
    .option('--exempt-route <route>', 'never guarded or counted (repeatable)', collect)
    .option('--key-field <pointer>', "the body's field that carries the key, such as /idempotency_key")
    .option('--compare-header <name>', 'a header that is part of the request (repeatable)', collect)
    .option('--ignore <field>', 'a field that may change between retries (repeatable)', collect)
    .option('--lease <duration>', 'default 30s')
    .option('--timeout <duration>', 'default 2m')
    .option('--grace <duration>', 'default 5m')
    .option('--retention <duration>', 'default 90d')
    .option('--repeatable <duration>', 'the upstream deduplicates by operation id for so long: unknown keys run again')
    .option('--reconcile-url <url>', 'asked about each unknown key; needs --name')
    .option('--sweep-interval <duration>', 'how often to reconcile and purge; default 10s')
    .option('--name <name>', "tells this service's keys from others' in a shared store; default gateway")
    .option('--former-name <name>', 'an earlier --name, whose keys are still found (repeatable)', collect)
    .option('--namespace <name>', 'gives this service keys of its own in a shared store')
    .option('--tenant-header <name>', 'a header that chooses an account, such as Host (repeatable)', collect)
    .option('--whoami-pointer <pointer>', "where whoami's JSON names the tenant; default /id")
    .option('--jwks-url <url>', 'for --tenant jwt')
    .option('--jwt-issuer <iss>', 'for --tenant jwt')
    .option('--jwt-audience <aud>', 'for --tenant jwt')
    .option('--jwt-client-id <id>', 'also take tokens that have this client_id and no aud (repeatable)', collect)
    .option('--jwt-claim <name>', 'the claim that names the tenant; default sub')
    .option('--auth-tenant-header <name>', 'where forward-auth names the tenant; default X-Tenant')
    .option('--auth-response-header <name>', 'copied from forward-auth to the upstream (repeatable)', collect)
    .option('--auth-forward-body', 'POST the body to forward-auth')
    .option('--trust-proxy', 'keep the X-Forwarded-Proto and -Host that arrive')
    .option('--preserve-host', "send the caller's Host upstream")
    .option('--upstream-keep-alive', 'reuse connections for guarded requests: faster, but a restart strands more keys')
    .option(
      '--upstream-health <path>',
      'checked at the start, and after a 502, 503 or 504, to tell an outage; default /',
    )
    .option('--cors-origin <origin>', "a page that may read the gateway's own answers (repeatable)", collect)
    .option('--max-request <size>', 'default 10MiB')
    .option('--max-response <size>', 'the largest that is stored; default 10MiB')
    .option('--max-buffered <size>', 'all requests and responses over 16KiB held at once; default 128MiB')
    .option('--max-json-depth <n>', 'default 200')
    .option('--max-waiters <n>', 'default 10000')
    .option(
      '--request-timeout <duration>',
      "for a request's headers, a guarded one's body, and a stalled reader; default 30s",
    )
    .option('--admin-port <port>', 'serves the console, /metrics, /healthz and /readyz')
    .option('--admin-host <address>', 'default 127.0.0.1')
    .option('--admin-allowed-host <name>', 'a name by which a proxy reaches the console (repeatable)', collect)
    .option('--shutdown-delay <duration>', 'after SIGTERM, fail readiness but go on serving for so long; default 0s')
    .option('--access-log', 'log a line for each request')
    .option('--log-level <level>', 'debug logs every event of a key; default info')
    .option('--config <file>', 'a YAML or JSON file of settings')
    .addHelpText(
      'after',
      '\nEach can be set in the environment too, as UNAVEZ_ADMIN_PORT.\nUNAVEZ_ADMIN_TOKEN, UNAVEZ_OPERATORS, UNAVEZ_READ_ONLY_OPERATORS, UNAVEZ_SECRETS and UNAVEZ_RECONCILE_SECRET have no flag.\nThose, and UNAVEZ_STORE, can come from a file, as UNAVEZ_SECRETS_FILE.',
    )
    .action(run)
}

async function run({ config, ...flags }: { readonly config?: string }): Promise<void> {
  // V8 would take what waits for a commit for long-lived data, and then keep each request until a full collection.
  setFlagsFromString('--no-allocation-site-pretenuring')
  const { loadSettings, unknownVariables } = await import('../../gateway/config.js')
  const settings = loadSettings(flags, process.env, config)
  const [{ pino }, { startGateway }] = await Promise.all([import('pino'), import('../../gateway/gateway.js')])
  const logger = pino({ name: 'unavez', level: settings.logLevel, formatters: { level: (level) => ({ level }) } })
  for (const variable of unknownVariables(process.env))
    logger.warn({ variable }, 'this is not a setting, and is ignored')
  if (settings.reconcileUrl && settings.reconcileSecret.length === 0)
    logger.warn({}, 'calls to the reconcile URL are not signed until UNAVEZ_RECONCILE_SECRET is set')

  const store = await openStore(settings.store, { create: false, logger })
  const gateway = await startGateway(settings, store, logger, logger.child({}, { level: 'info' }))
  // Until here a signal ends the process at once: nothing runs yet, and a look through the store can be long.
  const stopped = stopSignal()
  if (settings.logLevel === 'debug')
    gateway.guard.subscribe((event) => event.type === 'store-call' || logger.debug(event, event.type))
  const stopWatching = gateway.guard.subscribe(({ type }) => {
    if (type !== 'unguarded') return
    stopWatching()
    logger.warn(
      {},
      'a request with no key matched no route, and went upstream unguarded; check the routes if it moves money',
    )
  })
  const admin = await adminFor(settings, store, gateway.guard, logger)
  const [kind = '', file = ''] = settings.store.split(/:(?:\/\/)?(.*)/s, 2)
  const fields = {
    url: gateway.url,
    admin: admin?.url,
    upstream: settings.upstream.origin,
    mode: settings.mode,
    keyRequiredOn:
      withoutExempt(settings.routes)
        .map(({ route: { method, path } }) => `${method} ${path}`)
        .join(', ') || 'every POST and PATCH',
    store: kind === 'sqlite' ? resolve(file) : kind,
  }
  logger.info(fields, `gateway listening on ${gateway.url}`)

  const signal = await stopped
  admin?.drain()
  // No load balancer waits for a person's Ctrl-C.
  if (signal === 'SIGTERM' && settings.shutdownDelay > 0) {
    logger.info({ delayMs: settings.shutdownDelay }, 'not ready, and still serving')
    gateway.shedConnections()
    await Promise.race([sleep(settings.shutdownDelay, undefined, { ref: false }), once(process, 'SIGINT')])
  }
  logger.info({}, 'draining')
  await gateway.close()
  await admin?.close()
  await store.close()
}

async function adminFor(settings: Settings, store: Store, guard: Guard, logger: Logger): Promise<Admin | undefined> {
  const { adminPort: port, adminHost: host, adminAllowedHosts: allowedHosts, secrets } = settings
  if (port === undefined) return undefined
  const { startAdmin } = await import('../console/admin.js')
  const { operatorsOf } = await import('../../gateway/values.js')
  const operators = operatorsOf(settings.operators, settings.readOnlyOperators)
  let token = settings.adminToken
  if (!token && operators.length === 0) {
    token = randomBytes(24).toString('base64url')
    try {
      // The token goes in a file and not in the log, because logs are copied to other systems.
      const folder = mkdtempSync(join(tmpdir(), 'unavez-'))
      const tokenFile = join(folder, 'admin-token')
      writeFileSync(tokenFile, token, { mode: 0o600 })
      process.on('exit', () => rmSync(folder, { recursive: true, force: true }))
      logger.info({ tokenFile }, "the console's token is in this file; set UNAVEZ_ADMIN_TOKEN to choose your own")
    } catch {
      logger.warn(
        {},
        'nobody can open the console until UNAVEZ_ADMIN_TOKEN is set: there is no folder to write a token to',
      )
    }
  }
  return startAdmin({
    store,
    secrets,
    logger,
    token,
    operators,
    port,
    host,
    allowedHosts,
    watch: [guard],
    needsStore: settings.mode !== 'observe',
  })
}
