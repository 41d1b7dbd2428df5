import type { Guard } from '../../http/guard.js'
import { refusalOf } from './before-replay.js'
import { type Begin, isSafeMethod, prepare, type RouteOptions } from './prepare.js'

export interface AppOptions<Request> extends Omit<RouteOptions<Request>, 'route'> {
  /**
   * Routes to leave unguarded: `'POST /login'`, `'/search'` for any method, or `'/webhooks/*'` for all that lies under
   * a path. They are patterns as the app wrote them, with their mount paths. A function gets each route's name.
   */
  readonly skip?: readonly string[] | ((route: string) => boolean) | undefined
}

/** A caller can choose the path that a report names, so reports are bounded. */
const MOST_REPORTS = 1000

/** The settings of one whole app. */
export class AppGuard<Request> {
  /** For `idempotent()`, on each route that has no wrapper of its own. */
  readonly options: RouteOptions<Request>
  readonly begin: Begin<Request>
  /** Then a route cannot be judged until its whole name is known. */
  readonly hasSkip: boolean
  private readonly isExempt: boolean
  private readonly isListed: (method: string, pattern: string) => boolean
  private readonly reported = new Set<string>()

  constructor(
    readonly guard: Guard,
    options: AppOptions<Request>,
  ) {
    if (typeof guard?.route !== 'function') throw new TypeError('The guard is missing: see createGuard')
    const { skip = [], ...routeOptions } = options ?? {}
    if ('route' in routeOptions) throw new TypeError("route names one route: give it to that route's own idempotent()")
    this.begin = prepare(guard, routeOptions)
    this.isExempt = guard.route({ mode: routeOptions.mode }).modes.usual === 'exempt'
    this.hasSkip = typeof skip === 'function' || skip?.length > 0
    this.options = routeOptions
    this.isListed = typeof skip === 'function' ? this.askerOf(skip) : matcherOf(skip)
  }

  /** A route with several paths has commas between them. It is skipped only if each of them is. */
  skips(method: string, pattern: string): boolean {
    return pattern.split(/,(?=\/)/).every((path) => this.isListed(method, path))
  }

  /** Throws unless the route may be served. `earlier` are its functions that come before the guard. */
  admit(method: string, pattern: string, earlier: readonly object[]): void {
    const refusal = refusalOf(`${method} ${pattern}`, earlier)
    if (!refusal || this.isExempt || isSafeMethod(method) || this.skips(method, pattern)) return
    // The app's error handler may keep quiet about it.
    this.report(refusal.message)
    throw refusal
  }

  /** Logs a fault in the app's set-up, the first time that it is seen. */
  report(message: string): void {
    if (this.reported.has(message) || this.reported.size >= MOST_REPORTS) return
    this.reported.add(message)
    this.guard.emit({ type: 'fault', source: 'route', message, id: undefined })
  }

  private askerOf(skip: (route: string) => boolean): (method: string, pattern: string) => boolean {
    return (method, pattern) => {
      try {
        // An async function gives a promise, which would pass for true and skip every route.
        return skip(`${method} ${pattern}`) === true
      } catch (error) {
        // The framework does not expect a throw at this point, and the process would end.
        this.report(`skip threw, so the route stays guarded: ${error}`)
        return false
      }
    }
  }
}

function matcherOf(skip: readonly string[]): (method: string, pattern: string) => boolean {
  if (!Array.isArray(skip)) throw new TypeError("skip is not a list or a function: write skip: ['POST /login']")
  const entries = skip.map((entry) => {
    const [, method, path] = /^\s*(?:([a-z-]+)\s+)?([/*]\S*)\s*$/i.exec(typeof entry === 'string' ? entry : '') ?? []
    if (!path) throw new TypeError(`skip has ${String(entry)}: write 'POST /login', '/search' or '/webhooks/*'`)
    return { method: method?.toUpperCase(), path: withoutLastSlash(path), prefix: /^(.*\/)\*$/.exec(path)?.[1] }
  })
  return (method, pattern) =>
    entries.some(({ method: listedMethod = method, path, prefix }) => {
      const isUnder = prefix !== undefined && `${pattern}/`.startsWith(prefix)
      return listedMethod === method && (isUnder || path === withoutLastSlash(pattern))
    })
}

function withoutLastSlash(path: string): string {
  return path.replace(/(?<=.)\/$/, '')
}
