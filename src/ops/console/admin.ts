import { once } from 'node:events'
import { createServer, type IncomingMessage, type ServerResponse } from 'node:http'
import { extname } from 'node:path'
import { checkOptionNames } from '../../engine/options.js'
import { STORE_OPTION_NAMES, type StoreOptions } from '../../engine/settings.js'
import { isLoopback, listen } from '../../http/listen.js'
import { createKeys } from '../keys/keys.js'
import { answerApi, problem, type Reply } from './api.js'
import { createMetrics, type Watched } from './metrics.js'
import { type Operator, operatorFinder } from './operators.js'
import { pageFiles } from './page-files.js'
import { type StoreHealth, storeHealth } from './summary.js'

export interface AdminOptions extends StoreOptions {
  /** A token that people share, of at least 16 characters. The console and its API need this or `operators`. */
  readonly token?: string | undefined
  /** People with tokens of their own. What one of them changes bears that name. */
  readonly operators?: readonly Operator[] | undefined
  readonly port: number
  /** Default 127.0.0.1. */
  readonly host?: string | undefined
  /** On loopback, the names besides `localhost` by which a proxy in front may be reached. */
  readonly allowedHosts?: readonly string[] | undefined
  /** The guards and `once` functions whose events become metrics. */
  readonly watch?: readonly Watched[] | undefined
  /** Default true. With false, as in observe mode, a store that is down does not fail readiness. */
  readonly needsStore?: boolean | undefined
}

export interface Admin {
  readonly url: string
  /** Makes readiness fail from now on, while the service drains. */
  drain(): void
  close(): Promise<void>
}

const TYPES: Record<string, string> = {
  '.html': 'text/html',
  '.css': 'text/css',
  '.js': 'text/javascript',
  '.svg': 'image/svg+xml',
}

const ALWAYS = {
  'cache-control': 'no-store',
  'content-security-policy':
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
  'cross-origin-resource-policy': 'same-origin',
  'referrer-policy': 'no-referrer',
  'x-content-type-options': 'nosniff',
}

/**
 * The admin port: the console and its API, `/metrics`, `/healthz` and `/readyz`.
 *
 * @example
 * const admin = await startAdmin({ store, token: process.env.UNAVEZ_ADMIN_TOKEN, port: 9090, watch: [guard] })
 */
export async function startAdmin(options: AdminOptions): Promise<Admin> {
  checkOptionNames('startAdmin', options, [
    ...STORE_OPTION_NAMES,
    'token',
    'operators',
    'port',
    'host',
    'allowedHosts',
    'watch',
    'needsStore',
  ])
  const { token, operators, port, host = '127.0.0.1', allowedHosts = [], watch = [] } = options
  const findOperator = operatorFinder(token, operators)
  const { store, secrets, storeTimeout, logger } = options
  const keys = createKeys({ store, secrets, storeTimeout, logger })
  const metrics = createMetrics({ keys, watch: [...watch, keys] })
  const page = new Map(Object.entries(pageFiles()))
  let draining = false
  let probe: Promise<StoreHealth> | undefined

  async function readiness(): Promise<Reply> {
    if (draining) return [503, { status: 'draining' }]
    if (options.needsStore === false) return [200, { status: 'ready' }]
    probe ??= storeHealth(keys).finally(() => (probe = undefined))
    const status = await probe
    return [status === 'ready' ? 200 : 503, { status }]
  }

  /** A page on another site can point its own name at loopback, so there the name is checked too. */
  function isFromAnotherSite({ headers }: IncomingMessage, isApi: boolean): boolean {
    const name = (headers.host ?? '').replace(/:\d+$/, '').toLowerCase()
    if (isLoopback(host) && !isLoopback(name) && !allowedHosts.includes(name)) return true
    if (headers.origin !== undefined && headers.origin.replace(/^https?:\/\//, '') !== headers.host) return true
    // A link from an alert may open the page, which is empty without the API.
    return isApi && ['cross-site', 'same-site'].includes(headers['sec-fetch-site'] ?? '')
  }

  async function answerWithToken(req: IncomingMessage, url: URL): Promise<Reply> {
    const caller = findOperator(/^bearer (.+)$/i.exec(req.headers.authorization ?? '')?.[1] ?? '')
    return caller ? answerApi(keys, caller, req, url) : problem(401, 'token', 'Send the admin token as a Bearer token.')
  }

  async function answer(req: IncomingMessage, res: ServerResponse): Promise<void> {
    const send = (status: number, type: string, body: string | Buffer): void =>
      void res.writeHead(status, { ...ALWAYS, 'content-type': type }).end(body)
    const json = ([status, body]: Reply): void => send(status, 'application/json', JSON.stringify(body))
    const url = new URL(req.url ?? '', 'http://admin')
    const isApi = url.pathname.startsWith('/api/')
    if (url.pathname === '/healthz') return json([200, { status: 'alive' }])
    if (url.pathname === '/readyz') return json(await readiness())
    if (url.pathname === '/metrics') return send(200, metrics.contentType, await metrics.metrics())
    if (isFromAnotherSite(req, isApi))
      return json(
        problem(403, 'another-site', 'The console takes no requests from other sites, or by other host names.'),
      )
    if (isApi) return json(await answerWithToken(req, url))
    const name = url.pathname.slice(1) || 'index.html'
    const file = page.get(name)
    if (!file) return json(problem(404, 'no-such-route', 'Here are /, /api/…, /metrics, /healthz and /readyz.'))
    send(200, `${TYPES[extname(name)]}; charset=utf-8`, file)
  }

  const server = createServer((req, res) => void answer(req, res).catch(() => res.destroy()))
  return {
    url: await listen(server, port, host),
    drain() {
      draining = true
    },
    async close() {
      const closed = once(server.close(), 'close')
      server.closeAllConnections()
      await closed
    },
  }
}
