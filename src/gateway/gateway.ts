import { once } from 'node:events'
import { createServer, IncomingMessage, type Server, ServerResponse } from 'node:http'
import type { Socket } from 'node:net'
import { setTimeout as sleep } from 'node:timers/promises'
import type { Logger } from '../engine/events.js'
import type { Store } from '../engine/storage/store.js'
import { REFUSALS, renderRefusal } from '../http/answer/refusals.js'
import { createGuard, type Guard } from '../http/guard.js'
import { listen } from '../http/listen.js'
import { AccessLog } from './access-log.js'
import { READABLE_BY_ALL } from './cors.js'
import { ReverseProxy } from './proxy.js'
import { reconcilerAt } from './reconciler.js'
import { GATEWAY_REFUSALS } from './refusals.js'
import { headOf } from './relay.js'
import type { Settings } from './settings.js'
import { Turns } from './tenants/turns.js'

interface Gateway {
  readonly url: string
  readonly guard: Guard
  /** From now on each connection is closed after its answer, so that its caller moves to another gateway. */
  shedConnections(): void
  /** Stops listening, and waits for the running attempts and for late answers. */
  close(): Promise<void>
}

/** Node keeps there the response that is being written. */
type HttpSocket = Socket & { _httpMessage?: ServerResponse }

/** How long streams and slow readers get after the last attempt has ended. */
const LINGER_MS = 5000

/**
 * Only a WebSocket is tunnelled. Java's client and `curl --http2` offer `Upgrade: h2c` on an ordinary POST, which
 * must be guarded like any other, and Node lets this property decide.
 */
class Request extends IncomingMessage {
  declare offered: boolean

  get upgrade(): boolean {
    return (
      this.offered &&
      (this.method === 'CONNECT' || (this.method === 'GET' && this.headers.upgrade?.toLowerCase() === 'websocket'))
    )
  }

  set upgrade(offered: boolean) {
    this.offered = offered
  }
}

/** The access log, if it is on, goes to `requests`. */
export async function startGateway(
  settings: Settings,
  store: Store,
  logger: Logger,
  requests: Logger = logger,
): Promise<Gateway> {
  const guard = createGuard({
    store,
    logger,
    name: settings.name,
    formerNames: settings.formerNames,
    namespace: settings.namespace,
    profile: settings.profile,
    tenantHeaders: settings.tenantHeaders,
    ignore: settings.ignore,
    tenantModes: settings.tenantModes,
    keyField: settings.keyField,
    compareHeaders: settings.compareHeaders,
    secrets: settings.secrets,
    lease: settings.lease,
    timeout: settings.timeout,
    grace: settings.grace,
    retention: settings.retention,
    repeatable: settings.repeatable,
    sweepInterval: settings.sweepInterval,
    reconcile: settings.reconcileUrl && reconcilerAt(settings.reconcileUrl, settings.reconcileSecret),
    sendTimeout: settings.requestTimeout,
    busyCode: 'GATEWAY_BUSY',
    limits: {
      bufferedBytes: settings.maxBuffered,
      requestBytes: settings.maxRequest,
      responseBytes: settings.maxResponse,
      jsonDepth: settings.maxJsonDepth,
      waiters: settings.maxWaiters,
    },
  })
  const turns = new Turns(settings, guard.engine, logger)
  await turns.start()
  const accessLog = settings.accessLog ? new AccessLog(guard, requests) : undefined
  const proxy = new ReverseProxy(guard, turns, settings, logger, accessLog)
  let isShedding = false
  const tunnels = new Set<Socket>()
  const server: Server = createServer({
    IncomingMessage: Request,
    headersTimeout: settings.requestTimeout,
    // An unguarded upload may be long, but not endless.
    requestTimeout: Math.max(settings.requestTimeout, 3_600_000),
    connectionsCheckingInterval: 1000,
    // Longer than a load balancer's usual 60 s, so that it is the one to close.
    keepAliveTimeout: 72_000,
  })
  const handle = (req: IncomingMessage, res: ServerResponse): void => {
    if (isShedding || !server.listening) res.shouldKeepAlive = false
    proxy.handle(req, res)
  }
  server.on('request', handle).on('checkContinue', handle)
  server.on('upgrade', (req: IncomingMessage, socket: HttpSocket, head: Buffer) => {
    // Pipelined behind a request that is still being answered.
    if (socket._httpMessage) return void socket.destroy()
    tunnels.add(socket)
    socket.on('error', () => {}).on('close', () => tunnels.delete(socket))
    socket.unshift(head)
    const res = new ServerResponse(req)
    res.shouldKeepAlive = false
    res.assignSocket(socket)
    res.on('finish', () => socket.destroySoon())
    proxy.handle(req, res, 'websocket')
  })
  server.on('clientError', (error: NodeJS.ErrnoException, socket: HttpSocket) => {
    // A refusal written now would be taken for the answer to an earlier request, which may be running.
    if (!socket.writable || socket._httpMessage) return void socket.destroy()
    const refusal =
      error.code === 'ERR_HTTP_REQUEST_TIMEOUT'
        ? REFUSALS.incomplete
        : GATEWAY_REFUSALS[error.code === 'HPE_HEADER_OVERFLOW' ? 'headersTooLarge' : 'malformed']
    const { status, headers, body } = renderRefusal(proxy.profile, refusal)
    socket.write(
      headOf(status, { ...headers, ...READABLE_BY_ALL, connection: 'close', 'content-length': `${body.length}` }),
    )
    socket.end(body, () => socket.destroy())
  })

  return {
    url: await listen(server, settings.port, settings.host),
    guard,
    shedConnections() {
      isShedding = true
    },
    async close() {
      const closed = once(server.close(), 'close')
      await guard.close()
      await proxy.lateAnswers()
      const sweep = setInterval(() => server.closeIdleConnections(), 20)
      await Promise.race([closed, sleep(LINGER_MS, undefined, { ref: false })])
      clearInterval(sweep)
      server.closeAllConnections()
      for (const socket of tunnels) socket.destroy()
      // In observe and optional mode, requests were still let through while the guard closed.
      await guard.saveLastWrites()
      await proxy.close()
    },
  }
}
