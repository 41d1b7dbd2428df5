import { Agent, type ClientRequest, request as httpRequest, type IncomingMessage } from 'node:http'
import { Agent as TlsAgent, request as tlsRequest } from 'node:https'
import type { Socket } from 'node:net'
import { type Dispatcher, Pool } from 'undici'
import { SMALL_BYTES } from '../http/memory/collector.js'
import { Connections, connectorPastContinues, readPastFailedWrites, resetWhenAnswered } from './connections.js'
import type { HeaderMap } from './headers.js'

/** An answer's headers may be larger than a request's. To refuse them would lose the result of work that has run. */
const MOST_HEADER_BYTES = 256 * 1024

const IDLE_MS = 1000

/** A guarded request. */
export interface Outgoing {
  readonly method: string
  readonly path: string
  readonly headers: HeaderMap
  readonly body: Uint8Array
}

type OnSending = (request: ClientRequest) => void

/** The connections to the API. Every path is put under the path of its URL, and no redirect is followed. */
export class Upstream {
  readonly prefix: string
  private readonly pool: Pool
  private readonly connections: Connections
  /** Only where guarded requests may reuse connections. */
  private readonly agent: Agent | undefined

  constructor(
    readonly url: URL,
    keepsAlive: boolean,
  ) {
    this.connections = new Connections(url)
    const AgentOfUrl = url.protocol === 'https:' ? TlsAgent : Agent
    this.agent = keepsAlive ? new AgentOfUrl({ keepAlive: true, timeout: IDLE_MS }) : undefined
    this.prefix = url.pathname.replace(/\/$/, '')
    this.pool = new Pool(url.origin, {
      connect: connectorPastContinues(),
      // The longer a connection is idle, the likelier the upstream is to close it as we write to it.
      keepAliveTimeout: IDLE_MS,
      keepAliveMaxTimeout: IDLE_MS,
      maxHeaderSize: MOST_HEADER_BYTES,
      // A call lasts while its caller waits.
      headersTimeout: 0,
      bodyTimeout: 0,
    })
  }

  /**
   * Sends a guarded request, once. `onSending` is called just before its first byte is written, and may throw to stop it.
   * This is Node's own client, which can be handed a connection, and tells when it is about to write.
   */
  async send({ method, path, headers, body }: Outgoing, onSending: OnSending): Promise<IncomingMessage> {
    const { url, agent } = this
    const { 'content-length': _length, host = url.host, ...others } = headers
    const isTls = url.protocol === 'https:'
    const fresh = agent ? undefined : await this.connections.open(`${host}`)
    let request: ClientRequest
    try {
      request = (isTls ? tlsRequest : httpRequest)({
        host: this.connections.address.host,
        port: this.connections.address.port,
        method,
        path: this.prefix + path,
        headers: {
          host: `${host}`,
          ...others,
          ...((body.length > 0 || method !== 'DELETE') && { 'content-length': body.length }),
        },
        maxHeaderSize: MOST_HEADER_BYTES,
        ...(fresh ? { createConnection: () => fresh } : { agent }),
      })
    } catch (error) {
      fresh?.destroy()
      throw error
    }
    if (fresh && !isTls && body.length <= SMALL_BYTES) resetWhenAnswered(fresh)
    const answered = responseTo(request)
    // The connection may outlive the body's place in the budget, so it must not keep the body.
    let unsent: Uint8Array | undefined = body
    const write = (socket: Socket): void => {
      try {
        if (socket.destroyed) throw new Error('The connection closed before the request was sent')
        onSending(request)
        readPastFailedWrites(socket)
        request.end(unsent)
        unsent = undefined
      } catch (error) {
        request.destroy(error as Error)
      }
    }
    request.once('socket', (socket) => {
      if (fresh || request.reusedSocket) write(socket)
      else socket.once(isTls ? 'secureConnect' : 'connect', () => write(socket))
    })
    return answered
  }

  /** Sends a request that is not guarded. */
  dispatch(options: Dispatcher.DispatchOptions, handler: Dispatcher.DispatchHandler): void {
    this.pool.dispatch({ ...options, path: this.prefix + options.path }, handler)
  }

  /** Sends a question of the gateway's own. */
  ask(
    method: 'GET' | 'OPTIONS',
    path: string,
    headers: HeaderMap,
    timeoutMs: number,
  ): Promise<Dispatcher.ResponseData> {
    return this.pool.request({ method, path: this.prefix + path, headers, signal: AbortSignal.timeout(timeoutMs) })
  }

  close(): Promise<void> {
    this.agent?.destroy()
    return this.pool.destroy()
  }
}

function responseTo(request: ClientRequest): Promise<IncomingMessage> {
  return new Promise((resolve, reject) => {
    const onClose = (): void => reject(new Error('The connection closed with no answer'))
    request.on('error', reject).on('close', onClose)
    request.on('response', (response) => {
      request.off('close', onClose)
      resolve(response)
    })
  })
}
