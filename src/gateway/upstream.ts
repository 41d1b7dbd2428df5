import { type Dispatcher, Pool } from 'undici'
import { SMALL_BYTES } from '../http/memory/collector.js'
import { connector } from './connections.js'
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

/**
 * The connections to the API. Every path is put under the path of its URL, and no redirect is followed. Nothing is
 * pipelined, so undici never writes a request again.
 */
export class Upstream {
  readonly prefix: string
  private readonly pool: Pool
  private readonly guardedPool: Pool

  constructor(
    readonly url: URL,
    keepsAlive: boolean,
  ) {
    this.prefix = url.pathname.replace(/\/$/, '')
    const options = {
      connect: connector(),
      // The longer a connection is idle, the likelier the upstream is to close it as we write to it.
      keepAliveTimeout: IDLE_MS,
      keepAliveMaxTimeout: IDLE_MS,
      maxHeaderSize: MOST_HEADER_BYTES,
      // A call lasts while its caller waits.
      headersTimeout: 0,
      bodyTimeout: 0,
    }
    this.pool = new Pool(url.origin, options)
    // With 0, each request gets a new connection.
    this.guardedPool = new Pool(url.origin, { ...options, pipelining: keepsAlive ? 1 : 0 })
  }

  /** Sends a guarded request. */
  send({ method, path, headers, body }: Outgoing, handler: Dispatcher.DispatchHandler): void {
    headers['content-length'] = `${body.length}`
    // undici takes any iterable, though its types name only streams.
    const content = body.length <= SMALL_BYTES ? body : (untilWritten([body]) as never)
    this.guardedPool.dispatch({ method, path: this.prefix + path, headers, body: content }, handler)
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

  async close(): Promise<void> {
    await Promise.all([this.pool.destroy(), this.guardedPool.destroy()])
  }
}

/** undici keeps a request until its answer ends, which may be long after the body has lost its place in the budget. */
function* untilWritten(chunks: Uint8Array[]): Generator<Uint8Array> {
  yield* chunks.splice(0)
}
