/** Keeps guarded requests from an upstream that is down, since each one that meets an outage strands its key. */

import { type Dispatcher, request } from 'undici'
import { BoundedMap } from '../engine/bounded-map.js'
import { type Logger, messageOf } from '../engine/events.js'
import type { Guard } from '../http/guard.js'
import { Breaker, type Target } from './breaker.js'
import { type HeaderMap, routingOf } from './headers.js'
import type { Settings } from './settings.js'
import type { Upstream } from './upstream.js'

/** With `preserveHost`, anybody can make up a host. */
const MOST_HOSTS = 1000
const CHECK_TIMEOUT_MS = 2000
const CHECKER = { 'user-agent': 'unavez-health-check' }

/** One breaker for each host that the upstream is asked for, since an ingress may choose a backend by it. */
export class Breakers {
  private readonly hosts = new BoundedMap<string, Breaker>(MOST_HOSTS, (breaker) => breaker.stop())

  constructor(
    private readonly upstream: Upstream,
    private readonly settings: Settings,
    private readonly guard: Guard,
    private readonly logger: Logger,
  ) {
    // The check must have passed before an outage, which may come before the first payment.
    if (!settings.preserveHost && settings.mode !== 'observe') this.of({ path: '/', headers: {} })
  }

  of({ headers }: Target): Breaker {
    // Empty unless the caller's own host is sent on.
    const host = `${headers.host ?? ''}`.slice(0, 260).toLowerCase()
    const breaker = this.hosts.get(host) ?? this.breakerFor(host)
    // Setting it again keeps a host that is in use from being forgotten.
    if (host || !this.hosts.has(host)) this.hosts.set(host, breaker)
    return breaker
  }

  close(): void {
    const breakers = [...this.hosts.values()]
    this.hosts.clear()
    for (const breaker of breakers) breaker.stop()
  }

  private breakerFor(host: string): Breaker {
    const { upstream, logger } = this
    const health = this.settings.upstreamHealth
    const fields = host ? { host } : {}
    const ask = (method: 'GET' | 'OPTIONS', path: string, headers: HeaderMap): Promise<Dispatcher.ResponseData> =>
      upstream.ask(method, path, { ...fields, ...routingOf(headers), ...CHECKER }, CHECK_TIMEOUT_MS)
    return new Breaker({
      check: (headers) =>
        failureOf(
          health instanceof URL
            ? request(health, { headers: CHECKER, signal: AbortSignal.timeout(CHECK_TIMEOUT_MS) })
            : ask('GET', health, headers),
        ),
      checkPath: (path, headers) => failureOf(ask('OPTIONS', path, headers)),
      onChange: (failure) => {
        if (failure) logger.error({ ...fields, probe: failure }, 'the upstream is down, so no keys are claimed')
        else if (this.hosts.has(host)) logger.info(fields, 'the upstream is back, so keys are claimed again')
        this.guard.emit({ type: 'upstream', isDown: [...this.hosts.values()].some(({ isOpen }) => isOpen) })
      },
      onUseless: (failure) =>
        logger.warn(
          { ...fields, probe: failure },
          'the health check fails while payments are served, so no outage can be seen: set --upstream-health',
        ),
    })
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
