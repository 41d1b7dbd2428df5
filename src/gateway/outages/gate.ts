import type { Logger } from '../../engine/events.js'
import type { Guard } from '../../http/guard.js'
import { methodAndPath } from '../../http/parse.js'
import { routingOf } from '../headers.js'
import type { Outgoing } from '../upstream.js'
import { Health } from './health.js'
import { meansDown, type Report } from './outage.js'
import type { Destination, HealthProbes } from './probes.js'

type Target = Omit<Outgoing, 'body'>

/** With `preserveHost`, anybody can make up a host. */
const MOST_HOSTS = 64
/** A host that nobody asks for is not probed for ever. */
const IDLE_MS = 600_000

/**
 * Keeps guarded requests from an upstream that is down. Each host that the upstream is asked for has its own health,
 * since an ingress may choose a backend by it. A host is known only once it has failed.
 */
export class Gate {
  private readonly hosts = new Map<string, { readonly health: Health; readonly idle: NodeJS.Timeout }>()

  constructor(
    private readonly probes: HealthProbes,
    private readonly guard: Guard,
    private readonly logger: Logger,
  ) {}

  /** Asked before the claim. It waits for a probe that is out. */
  mayClaim(target: Target): true | Promise<boolean> {
    return this.troubledHealthOf(target)?.mayPass(destinationOf(target)) ?? true
  }

  /** Asked after the claim, which takes time. Undefined if the request must not be sent. Otherwise, report its end once. */
  pass(target: Target): Report | Promise<Report | undefined> {
    return (
      this.troubledHealthOf(target)?.pass(destinationOf(target)) ??
      ((status) => {
        if (meansDown(status)) this.healthOf(hostOf(target)).noteAnswer(destinationOf(target), status)
      })
    )
  }

  close(): void {
    for (const host of this.hosts.keys()) this.forget(host)
  }

  private troubledHealthOf(target: Target): Health | undefined {
    const known = this.hosts.size > 0 ? this.hosts.get(hostOf(target)) : undefined
    if (!known || known.health.isCalm) return undefined
    known.idle.refresh()
    return known.health
  }

  private healthOf(host: string): Health {
    const known = this.hosts.get(host)
    known?.idle.refresh()
    if (known) return known.health
    if (this.hosts.size >= MOST_HOSTS) this.forget(this.hosts.keys().next().value as string)
    const health = new Health(this.probes, (failure) => this.announce(host, failure))
    this.hosts.set(host, { health, idle: setTimeout(() => this.forget(host), IDLE_MS).unref() })
    return health
  }

  private forget(host: string): void {
    const known = this.hosts.get(host)
    this.hosts.delete(host)
    clearTimeout(known?.idle)
    known?.health.close()
  }

  private announce(host: string, failure: string | undefined): void {
    const fields = host ? { host } : {}
    if (failure) this.logger.error({ ...fields, probe: failure }, 'the upstream is down, so no keys are claimed')
    else if (this.hosts.has(host)) this.logger.info(fields, 'the upstream is back, so keys are claimed again')
    this.guard.emit({ type: 'upstream', isDown: [...this.hosts.values()].some(({ health }) => health.isDown) })
  }
}

/** Empty unless the caller's own host is sent on. */
function hostOf({ headers }: Target): string {
  return `${headers.host ?? ''}`.slice(0, 260).toLowerCase()
}

function destinationOf({ method, path, headers }: Target): Destination {
  // A segment with a digit is taken for an id, unless it is a version such as `v1`.
  const segments = methodAndPath(method, path).split('/')
  const route = segments.map((segment) => (/\d/.test(segment) && !/^v\d+$/.test(segment) ? '*' : segment)).join('/')
  return { route, path: path.split('?', 1)[0] as string, routing: routingOf(headers) }
}
