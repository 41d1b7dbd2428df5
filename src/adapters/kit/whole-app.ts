/** The rule of a whole app: its guard covers a route's last function, and each earlier one must be declared. */

import type { IncomingMessage, ServerResponse } from 'node:http'
import { type Guard, OPERATION } from '../../http/guard.js'
import { REQUEST_KEY } from '../../http/request.js'
import { BodyCopy } from './node-request.js'
import { type Begin, CLAIM, type Claim, isSafeMethod, isWrapper, prepare, type RouteOptions } from './prepare.js'

/** An enumerable member, so that it lasts through wrappers that copy members, as `express-async-errors` does. */
const DECLARED = 'unavez.beforeReplay'

/**
 * Declares that middleware, a hook or an interceptor has no effect, so that it may run on every retry, before any replay.
 * It marks and returns what it is given.
 *
 * @example
 * const requireAdmin = beforeReplay((req, res, next) => (req.user.isAdmin ? next() : res.sendStatus(403)))
 */
export function beforeReplay<Check extends object>(check: Check): Check {
  if (typeof check !== 'function' && !('intercept' in Object(check))) {
    throw new TypeError('beforeReplay() takes one middleware function, hook or interceptor')
  }
  return Object.assign(check, { [DECLARED]: true })
}

/** An instance of a declared class is declared. A subclass is not, since it may add an effect. */
export function isDeclared(check: object): boolean {
  return Object.hasOwn(check, DECLARED) || Object.hasOwn(Object(check.constructor), DECLARED)
}

/** The error for a route unless all of `earlier`, the functions that come before its guard, are declared. */
export function refusalOf(route: string, earlier: readonly object[]): Error | undefined {
  const undeclared = earlier.flatMap((one, index) => {
    const { name } = typeof one === 'function' ? one : one.constructor
    return isDeclared(one) ? [] : [`function ${index + 1}${name && ` (${name})`}`]
  })
  if (undeclared.length === 0) return undefined
  return new Error(
    `unavez refuses ${route}, because ${undeclared.join(' and ')} would run outside its guard, on every retry. ` +
      'Declare a check that has no effect with beforeReplay(check), where it is made. ' +
      'Move anything that has an effect inside idempotent().',
  )
}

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

/** The part of an adapter's `idempotent()` that runs for each request. */
type Wrap<Request, Handler> = (begin: Begin<Request>, functions: readonly Handler[]) => Handler

export class RoutesGuard<Request, Handler extends object> extends AppGuard<Request> {
  constructor(
    guard: Guard,
    options: AppOptions<Request>,
    readonly wrap: Wrap<Request, Handler>,
  ) {
    super(guard, options)
  }

  /** Throws unless the route may be served. One that has its own wrapper has said where its guard starts. */
  admitRoute(method: string, pattern: string, functions: readonly Handler[], isOnTheWay = false): void {
    if (!functions.some(isWrapper)) this.admit(method, pattern, isOnTheWay ? functions : functions.slice(0, -1))
  }
}

export interface RouteShape {
  readonly path: unknown
  readonly isForAllMethods: boolean
}

/** As `all('/api/*', authenticate)` and a catch-all 404 are. It is another way to write `use`. */
export function isMiddleware({ path, isForAllMethods }: RouteShape): boolean {
  return isForAllMethods && `${path}`.includes('*')
}

export function isBroad({ path, isForAllMethods }: RouteShape): boolean {
  return isForAllMethods || `${path}`.includes('*')
}

/**
 * Whether a route has no handler: it ends in a declared function, or lies on the way to a narrower route, as
 * `post('/api/*', authenticate)` does. All its functions then come before the guard. `later` gives the later routes that match.
 */
export function isOnlyOnTheWay(
  route: RouteShape,
  functions: readonly object[],
  later: () => readonly RouteShape[],
): boolean {
  if (functions.slice(-1).some(isDeclared) && !functions.some(isWrapper)) return true
  return isBroad(route) && !later().every(isBroad)
}

/** One request's way through the routes. */
export class Visit<Request extends object, Handler extends object> {
  /** Of the route that the request has reached, with its mount paths. */
  pattern: string | undefined
  private readonly body: BodyCopy
  private readonly url: string
  private isLeftAlone = false
  private guarded: { readonly handler: Handler; readonly route: string } | undefined

  /** `app` is undefined while the request is outside every guarded app or router. */
  constructor(
    public app: RoutesGuard<Request, Handler> | undefined,
    private readonly request: Request,
    private readonly raw: IncomingMessage & { originalUrl?: string },
    protected readonly res: ServerResponse,
  ) {
    this.body = new BodyCopy(raw, app?.guard.limits.requestBytes ?? 0)
    this.url = raw.originalUrl ?? raw.url ?? ''
    res.on('finish', () => this.checkAnswer(res.statusCode))
  }

  /** Says whether the route that the request has come to is for the app's guard. */
  reach(pattern: string, functions: readonly Handler[], isAnswered: boolean): boolean {
    this.pattern = pattern
    if (!isAnswered) this.notePassedOn()
    this.isLeftAlone = functions.some(isWrapper) || this.app?.skips(this.method, pattern) !== false
    if (this.isLeftAlone) this.body.drop()
    return !this.isLeftAlone
  }

  /** The guard around a route's last function, which `watched` calls. Undefined if it gets none. */
  protected guard(handler: Handler, watched: Handler, isAnswered: boolean): Handler | undefined {
    const { app } = this
    // The request is already inside a guard. One that comes to the same handler again is refused by its wrapper.
    if (!app || (this.claim && this.guarded?.handler !== handler)) return undefined
    if (isAnswered) this.reportEarlyAnswer(app)
    // The answer has left, so no key can be claimed for it.
    if (isAnswered && this.res.writableEnded) return undefined
    this.guarded = { handler, route: this.route }
    this.body.keep()
    return app.wrap(app.begin, [watched])
  }

  private get method(): string {
    return this.raw.method ?? ''
  }

  private get route(): string {
    return `${this.method} ${this.pattern}`
  }

  private get claim(): Claim<Request> | undefined {
    return (this.request as { [CLAIM]?: Claim<Request> })[CLAIM]
  }

  /**
   * The guarded function has left the answer to other code. Either may have paid, so neither may run again. Either may
   * have checked the caller, so no replay may pass them by.
   */
  protected notePassedOn(): void {
    const { guarded, claim } = this
    if (!guarded || !claim) return
    claim.run.storeNoResponse()
    this.app?.report(
      `${guarded.route} passes its requests on unanswered, so their responses are not replayed. ` +
        'If it only checks them, declare it with beforeReplay(). If it has effects, wrap it in idempotent().',
    )
  }

  private reportEarlyAnswer(app: RoutesGuard<Request, Handler>): void {
    app.report(
      `${this.route} is answered before its guard starts, by code that runs again on every retry. ` +
        'Wrap that code in idempotent(), or add the route to skip.',
    )
  }

  private checkAnswer(status: number): void {
    const { app, method, request } = this
    const hasMetGuard = this.guarded || OPERATION in request || REQUEST_KEY in request
    if (!app || status >= 400 || this.isLeftAlone || hasMetGuard) return
    if (this.pattern !== undefined) return this.reportEarlyAnswer(app)
    const [path = ''] = this.url.split('?', 1)
    if (app.skips(method, path) || isSafeMethod(method)) return
    // The rest of the path may hold a customer's data.
    const beginning = path.split('/', 2).join('/').slice(0, 40)
    app.report(
      `A ${method} under ${beginning} was answered by middleware, which is not guarded. ` +
        'Wrap it in idempotent(), or add its path to skip.',
    )
  }
}
