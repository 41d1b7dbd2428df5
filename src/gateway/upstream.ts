import { type Dispatcher, Pool } from 'undici'
import type { HeaderMap } from './headers.js'

/** The connections to the API. Every path is put under the path of its URL, and no redirect is followed. */
export class Upstream {
  readonly prefix: string
  private readonly pool: Pool

  constructor(readonly url: URL) {
    this.prefix = url.pathname.replace(/\/$/, '')
    this.pool = new Pool(url.origin, {
      // If the upstream closed an idle connection as we wrote to it, the key would be left unknown.
      keepAliveTimeout: 1000,
      keepAliveMaxTimeout: 1000,
      // A guarded call has the attempt's timeout. Any other lasts while its caller waits.
      headersTimeout: 0,
      bodyTimeout: 0,
    })
  }

  /** Sends a caller's request. */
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
    return this.pool.destroy()
  }
}
