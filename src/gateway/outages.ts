/**
 * Keeps keys from being stranded while the upstream is down: the gate, each host's health, an outage, and the probes.
 */

import { setTimeout as sleep } from 'node:timers/promises'
import { type Dispatcher, request } from 'undici'
import { BoundedMap } from '../engine/bounded-map.js'
import { type Logger, messageOf } from '../engine/events.js'
import type { Guard } from '../http/guard.js'
import { methodAndPath } from '../http/parse.js'
import { type HeaderMap, routingOf } from './headers.js'
import type { Outgoing, Upstream } from './upstream.js'

type Target = Omit<Outgoing, 'body'>

interface TroubledHost {
  readonly health: Health
  readonly idle: NodeJS.Timeout
}

/** With `preserveHost`, anybody can make up a host. */
const MOST_HOSTS = 64
/** A host that nobody asks for is not probed for ever. */
const IDLE_MS = 600_000

/**
 * Keeps guarded requests from an upstream that is down. Each host that the upstream is asked for has its own health,
 * since an ingress may choose a backend by it. A host is known only once it has failed.
 */
export class Gate {
  private readonly hosts = new BoundedMap<string, TroubledHost>(MOST_HOSTS, stopWatching)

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
    const health = new Health(this.probes, (failure) => this.announce(host, failure))
    this.hosts.set(host, { health, idle: setTimeout(() => this.forget(host), IDLE_MS).unref() })
    return health
  }

  private forget(host: string): void {
    const known = this.hosts.get(host)
    this.hosts.delete(host)
    if (known) stopWatching(known)
  }

  private announce(host: string, failure: string | undefined): void {
    const fields = host ? { host } : {}
    if (failure) this.logger.error({ ...fields, probe: failure }, 'the upstream is down, so no keys are claimed')
    else if (this.hosts.has(host)) this.logger.info(fields, 'the upstream is back, so keys are claimed again')
    this.guard.emit({ type: 'upstream', isDown: [...this.hosts.values()].some(({ health }) => health.isDown) })
  }
}

function stopWatching({ health, idle }: TroubledHost): void {
  clearTimeout(idle)
  health.close()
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

/** For so long after the probe has passed, that route's next failure holds up no other route. */
const FAILS_ALONE_MS = 10_000
const MOST_FAILING_ALONE = 1000

/** A probe that is out, after a failure. */
interface Inquiry {
  readonly suspects: Set<string>
  holdsEveryRoute: boolean
  /** A request has failed since the probe left, so a pass may be out of date. */
  isStale: boolean
  ended: Promise<void>
}

/** Whether one host of the upstream is serving. A request that meets an outage strands its key, so few may. */
export class Health {
  private inquiry: Inquiry | undefined
  private outage: Outage | undefined
  /** Routes that failed while the probe passed, and when. */
  private readonly failingAlone = new BoundedMap<string, number>(MOST_FAILING_ALONE)
  /** The probe has been failing while the routes were served, as where an ingress has no backend for its path. */
  private isProbeMisleading = false
  private timer: NodeJS.Timeout | undefined
  private isClosed = false

  constructor(
    private readonly probes: HealthProbes,
    /** Gets why the probe failed when an outage starts, and undefined when it ends. */
    private readonly onChange: (failure: string | undefined) => void,
  ) {}

  /** Nothing is known against the upstream, and no probe is out. */
  get isCalm(): boolean {
    return !this.inquiry && !this.outage
  }

  get isDown(): boolean {
    return this.outage !== undefined
  }

  async mayPass(destination: Destination): Promise<boolean> {
    await this.inquiryAbout(destination)
    return (await this.outage?.mayPass(destination)) ?? true
  }

  /** Undefined if the request must not be sent. */
  async pass(destination: Destination): Promise<Report | undefined> {
    await this.inquiryAbout(destination)
    const reportToOutage = this.outage && (await this.outage.pass(destination))
    if (this.outage && !reportToOutage) return undefined
    return (status) => {
      reportToOutage?.(status)
      this.noteAnswer(destination, status)
    }
  }

  noteAnswer(destination: Destination, status: number | undefined): void {
    const { route } = destination
    if (this.outage) return this.outage.noteAnswer(route, status)
    if (!meansDown(status) || this.isClosed) return
    if (this.inquiry) this.inquiry.isStale = true
    else this.inquiry = this.inquire(destination)
    this.inquiry.suspects.add(route)
    const failedAloneAt = this.failingAlone.get(route) ?? -Infinity
    if (performance.now() - failedAloneAt > FAILS_ALONE_MS) this.inquiry.holdsEveryRoute = true
  }

  close(): void {
    this.isClosed = true
    this.resume()
  }

  private inquiryAbout({ route }: Destination): Promise<void> | undefined {
    const { inquiry } = this
    return inquiry && (inquiry.holdsEveryRoute || inquiry.suspects.has(route)) ? inquiry.ended : undefined
  }

  private inquire(destination: Destination): Inquiry {
    const conclude = async (first: string | undefined): Promise<void> => {
      const failure = first ?? (inquiry.isStale ? await this.probes.ofHealth(destination) : undefined)
      this.inquiry = undefined
      if (failure === undefined) this.acquit(inquiry.suspects)
      else if (!this.isClosed) this.stop(destination, inquiry.suspects, failure)
    }
    const ended = this.probes.ofHealth(destination).then(conclude)
    const inquiry: Inquiry = { suspects: new Set(), holdsEveryRoute: false, isStale: false, ended }
    return inquiry
  }

  private acquit(suspects: Iterable<string>): void {
    this.isProbeMisleading = false
    for (const route of suspects) this.failingAlone.set(route, performance.now())
  }

  private stop(destination: Destination, failed: Iterable<string>, failure: string): void {
    const outage = new Outage(this.probes, failed, this.isProbeMisleading ? 0 : FIRST_REST_MS, () => {
      if (this.outage !== outage) return
      this.isProbeMisleading = true
      this.resume()
    })
    const probeAgain = async (): Promise<void> => {
      const stillFails = await this.probes.ofHealth(destination)
      if (this.outage !== outage) return
      if (stillFails) return void this.timer?.refresh()
      this.isProbeMisleading = false
      this.resume()
    }
    this.outage = outage
    this.timer = setTimeout(probeAgain, PROBE_GAP_MS).unref()
    this.onChange(failure)
  }

  private resume(): void {
    if (!this.outage) return
    this.outage = undefined
    clearTimeout(this.timer)
    this.onChange(undefined)
  }
}

/** Says how a request that was let through ended: with the upstream's status, or with none. */
export type Report = (status: number | undefined) => void

const PROBE_GAP_MS = 1000
/** Each failed trial strands a key. These figures keep that to seven in an outage's first minute. */
const FIRST_REST_MS = 1000
const LONGEST_REST_MS = 60_000
const REST_GROWTH = 4
const FREE_FAILURES = 3
/** A route that has not failed yet is the better bet, so its rest ends sooner. */
const HEAD_START_MS = 1000

const LONGEST_WAIT_FOR_TRIAL_MS = 2000
/** A backend that hangs must not keep the others from their trials. */
const LONGEST_TRIAL_MS = 10_000
const MOST_ROUTES = 1000

/** What an ingress answers when it has no backend. */
export function meansDown(status: number | undefined): boolean {
  return status === 502 || status === 503 || status === 504
}

interface RouteState {
  /** What the route's latest real request showed. */
  standing: 'untried' | 'working' | 'failed'
  answersProbe: boolean | Promise<boolean>
  probedAt: number
}

/**
 * The time in which the health probe fails. That may speak for only one of the upstream's backends, so a route that
 * answers a probe of its own gets a trial: one real request. If that is served, the route is open again.
 */
class Outage {
  private readonly routes = new BoundedMap<string, RouteState>(MOST_ROUTES)
  private failedRoutes = 0
  private trial: Promise<void> | undefined
  /** So many more untried routes can fail their trial before they too must wait for the rest to end. */
  private freeFailures = FREE_FAILURES
  private restUntil: number

  constructor(
    private readonly probes: HealthProbes,
    failed: Iterable<string>,
    private restMs: number,
    /** Called when every route that had failed is served again. */
    private readonly onServed: () => void,
  ) {
    this.restUntil = performance.now() + restMs
    for (const route of failed) this.note(route, 'failed')
  }

  /** Whether a request would probably be let through. It need not claim its key otherwise. */
  async mayPass(destination: Destination): Promise<boolean> {
    const state = this.stateOf(destination.route)
    if (state.standing === 'working') return true
    if (!this.isTrialDue(state)) return false
    const now = performance.now()
    if (now - state.probedAt >= PROBE_GAP_MS) {
      state.probedAt = now
      state.answersProbe = this.probes.ofRoute(destination).then((failure) => failure === undefined)
    }
    return state.answersProbe
  }

  /** Undefined if the request must not be sent. */
  async pass(destination: Destination): Promise<Report | undefined> {
    const { route } = destination
    const giveUpAt = performance.now() + LONGEST_WAIT_FOR_TRIAL_MS
    while (await this.mayPass(destination)) {
      const state = this.stateOf(route)
      if (state.standing === 'working') return (status) => this.noteAnswer(route, status)
      if (!this.trial) return this.isTrialDue(state) ? this.startTrial(route) : undefined
      const leftMs = giveUpAt - performance.now()
      if (leftMs <= 0) break
      await Promise.race([this.trial, sleep(leftMs, undefined, { ref: false })])
    }
    return undefined
  }

  /** For a request that was no trial. */
  noteAnswer(route: string, status: number | undefined): void {
    if (meansDown(status)) this.note(route, 'failed')
  }

  private isTrialDue({ standing }: RouteState): boolean {
    const restLeftMs = this.restUntil - performance.now()
    return standing === 'untried' ? this.freeFailures > 0 || restLeftMs <= HEAD_START_MS : restLeftMs <= 0
  }

  private startTrial(route: string): Report {
    const isFree = this.stateOf(route).standing === 'untried' && this.freeFailures > 0
    let wake = (): void => {}
    const trial = new Promise<void>((resolve) => (wake = resolve))
    const end = (hasFailed: boolean): void => {
      if (this.trial !== trial) return
      this.trial = undefined
      clearTimeout(patience)
      wake()
      if (!hasFailed) return
      this.note(route, 'failed')
      if (isFree) this.freeFailures--
      else this.restLonger()
    }
    const patience = setTimeout(end, LONGEST_TRIAL_MS, true).unref()
    this.trial = trial
    return (status) => {
      end(status === undefined || status >= 500)
      // An ingress can give a 401 or a 429 by itself, so a 4xx proves nothing either way.
      if (status === undefined || status >= 400) return
      this.note(route, 'working')
      if (this.failedRoutes === 0) this.onServed()
    }
  }

  private restLonger(): void {
    this.restMs = Math.min(Math.max(REST_GROWTH * this.restMs, FIRST_REST_MS), LONGEST_REST_MS)
    this.restUntil = performance.now() + this.restMs
  }

  private note(route: string, standing: RouteState['standing']): void {
    const state = this.stateOf(route)
    this.failedRoutes += Number(standing === 'failed') - Number(state.standing === 'failed')
    state.standing = standing
  }

  /** Anybody can make up paths, so the route that was used longest ago is forgotten. */
  private stateOf(route: string): RouteState {
    const state = this.routes.get(route) ?? { standing: 'untried', answersProbe: false, probedAt: -Infinity }
    this.routes.set(route, state)
    return state
  }
}

const PROBE_TIMEOUT_MS = 2000

/** Where a guarded request goes. */
interface Destination {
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
        ? request(health, { signal: AbortSignal.timeout(PROBE_TIMEOUT_MS) })
        : upstream.ask('GET', health, routing, PROBE_TIMEOUT_MS),
    )
  }

  ofRoute({ path, routing }: Destination): Promise<string | undefined> {
    return failureOf(this.upstream.ask('OPTIONS', path, routing, PROBE_TIMEOUT_MS))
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
