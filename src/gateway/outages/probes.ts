import { type Dispatcher, request } from 'undici'
import { messageOf } from '../../engine/events.js'
import type { HeaderMap } from '../headers.js'
import type { Upstream } from '../upstream.js'

const TIMEOUT_MS = 2000

/** Where a guarded request goes. */
export interface Destination {
  /** Requests that probably share a backend have the same one. */
  readonly route: string
  /** Without the query. */
  readonly path: string
  /** The headers by which an ingress chooses a backend. None is a credential. */
  readonly routing: HeaderMap
}

/** Questions that have no effect. Each resolves with why it failed, or with undefined if the API answered. */
export class HealthProbes {
  constructor(
    private readonly upstream: Upstream,
    /** A path of the upstream, or a URL. */
    private readonly health: string | URL,
  ) {}

  ofHealth({ routing }: Destination): Promise<string | undefined> {
    const { upstream, health } = this
    return failureOf(
      health instanceof URL
        ? request(health, { signal: AbortSignal.timeout(TIMEOUT_MS) })
        : upstream.ask('GET', health, routing, TIMEOUT_MS),
    )
  }

  ofRoute({ path, routing }: Destination): Promise<string | undefined> {
    return failureOf(this.upstream.ask('OPTIONS', path, routing, TIMEOUT_MS))
  }
}

/** A 404, a 401 or a redirect shows that something is serving. So does 501, which is for a method that it lacks. */
async function failureOf(asked: Promise<Dispatcher.ResponseData>): Promise<string | undefined> {
  try {
    const { statusCode, body } = await asked
    body.dump().catch(() => {})
    return statusCode >= 500 && statusCode !== 501 ? `it answered ${statusCode}` : undefined
  } catch (error) {
    return messageOf(error)
  }
}
