import type { IncomingMessage } from 'node:http'
import type { Guard } from '../http/guard.js'
import type { Mode } from '../http/policy.js'
import type { Profile } from '../http/profiles.js'
import type { Route } from '../http/route.js'
import { METHOD_OVERRIDES } from './headers.js'
import { type Matcher, matcherFor, readingsOf } from './paths.js'
import { RouteModes } from './route-modes.js'
import type { Settings } from './settings.js'

export interface Rule {
  /** For metrics and operators. */
  readonly name: string
  readonly route: Route
  readonly labels: Readonly<Record<string, string>> | undefined
  readonly graceMs: number
}

const NEED_A_KEY = ['POST', 'PATCH']
const MAY_HAVE_A_KEY = [...NEED_A_KEY, 'PUT', 'DELETE']

/** Which requests are guarded, and by which rule. */
export class Router {
  /** Its profile also shapes the errors of requests that no rule guards. */
  readonly fallback: Route
  /** Every header that carries a key on some route. */
  readonly keyHeaders: readonly string[]
  private readonly listed: (Rule & { method: string; matches: Matcher })[]
  private readonly unlisted: ReadonlyMap<string, Rule>
  /** With a list of routes, the others need no key. */
  private readonly hasList: boolean
  private readonly modes: RouteModes

  constructor(
    private readonly guard: Guard,
    settings: Settings,
  ) {
    this.fallback = guard.route({})
    const usual = { route: this.fallback, labels: settings.labels, graceMs: settings.grace }
    this.unlisted = new Map(MAY_HAVE_A_KEY.map((method) => [method, { ...usual, name: `${method} *` }]))
    this.hasList = withoutExempt(settings.routes).length > 0
    this.modes = new RouteModes(settings)
    const routes = withoutExempt([...settings.routes, ...settings.routeModes])
    this.listed = routes.map(({ route: { method, path }, labels, ...policy }) => ({
      name: `${method} ${path}`,
      route: guard.route(policy),
      labels: labels ?? usual.labels,
      graceMs: policy.grace ?? usual.graceMs,
      method,
      matches: matcherFor(path),
    }))
    this.keyHeaders = [usual, ...this.listed].map(({ route }) => keyHeaderOf(route.profile))
  }

  /** The mode of the request's route. Its tenant may have another. */
  modeFor(req: IncomingMessage, url: string): Mode {
    return this.modes.of(methodsOf(req, url), url)
  }

  /** Whether a browser's preflight is for a request that the gateway must leave as it is. */
  leavesAlone({ headers }: IncomingMessage, url: string): boolean {
    const mode = this.modes.of([`${headers['access-control-request-method']}`.toUpperCase()], url)
    return mode === 'observe' || mode === 'exempt'
  }

  /** Undefined for a request that streams through. */
  ruleFor(req: IncomingMessage, url: string): Rule | undefined {
    const methods = methodsOf(req, url)
    const candidates = this.listed.filter((rule) => methods.includes(rule.method))
    const readings = candidates.length > 0 ? readingsOf(url) : []
    const listed = candidates.find((rule) => readings.some((reading) => rule.matches(reading, true)))
    if (listed) return listed

    const method = methods.find((one) => NEED_A_KEY.includes(one)) ?? methods.find((one) => this.unlisted.has(one))
    if (method === undefined) return undefined
    const rule = this.unlisted.get(method) as Rule
    if (req.headers[keyHeaderOf(rule.route.profile)] !== undefined) return rule
    if (!NEED_A_KEY.includes(method)) return undefined
    if (!this.hasList) return rule
    this.guard.emit({ type: 'unguarded', route: rule.name })
    return undefined
  }
}

/** An exempt route is no rule, so it neither hides a later one nor makes a list of the routes that need a key. */
export function withoutExempt(routes: Settings['routes']): Settings['routes'] {
  return routes.filter(({ mode }) => mode !== 'exempt')
}

function keyHeaderOf(profile: Profile): string {
  return profile.header.toLowerCase()
}

/** The method that some frameworks would route by, in place of the real one. */
export function overrideOf({ headers }: IncomingMessage): string | undefined {
  const name = METHOD_OVERRIDES.find((header) => headers[header] !== undefined)
  return name && headers[name]?.toString().toUpperCase()
}

/** The real method, and each that the upstream might take in its place. */
function methodsOf({ method = '', headers }: IncomingMessage, url: string): string[] {
  const inQuery = method === 'POST' ? /[?&]_method=(\w+)/.exec(url)?.[1] : undefined
  const overrides = [...METHOD_OVERRIDES.map((name) => headers[name]), inQuery].filter((value) => value !== undefined)
  return [method, ...overrides.flatMap((value) => `${value}`.toUpperCase().split(/\s*,\s*/))]
}
