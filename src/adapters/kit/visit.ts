/** What Express and Koa have in common when a whole app is guarded: a route is a list of functions that pass a request on. */
import type { IncomingMessage, ServerResponse } from 'node:http'
import { type Guard, OPERATION } from '../../http/guard.js'
import { REQUEST_KEY } from '../../http/request.js'
import { AppGuard, type AppOptions } from './app-guard.js'
import { OverheardBody } from './overheard-body.js'
import { type Begin, isSafeMethod } from './prepare.js'
import { CLAIM, type Claim, isWrapper } from './twice.js'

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
 * Whether a route lies on the way to a narrower one, as `post('/api/*', authenticate)` does. All its functions then come
 * before that route's guard. `later` gives the later routes that match.
 */
export function isOnlyOnTheWay(route: RouteShape, later: () => readonly RouteShape[]): boolean {
  return isBroad(route) && !later().every(isBroad)
}

/** One request's way through the routes. */
export class Visit<Request extends object, Handler extends object> {
  /** Of the route that the request has reached, with its mount paths. */
  pattern: string | undefined
  private readonly body: OverheardBody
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
    this.body = new OverheardBody(raw, app?.guard.limits.requestBytes ?? 0)
    this.url = raw.originalUrl ?? raw.url ?? ''
    res.on('finish', () => this.checkAnswer(res.statusCode))
  }

  /** Says whether the route that the request has come to is for the app's guard. */
  reach(pattern: string, functions: readonly Handler[], isAnswered: boolean): boolean {
    this.pattern = pattern
    if (!isAnswered) this.noteSecondRoute()
    this.isLeftAlone = functions.some(isWrapper) || this.app?.skips(this.method, pattern) !== false
    if (this.isLeftAlone) this.body.drop()
    return !this.isLeftAlone
  }

  /** The guard around a route's last function. Undefined if it gets none. */
  protected guard(handler: Handler, isAnswered: boolean): Handler | undefined {
    const { app } = this
    // The request is already inside a guard. One that comes to the same handler again is refused by its wrapper.
    if (!app || (this.claim && this.guarded?.handler !== handler)) return undefined
    if (isAnswered) this.reportEarlyAnswer(app)
    // The answer has left, so no key can be claimed for it.
    if (isAnswered && this.res.writableEnded) return undefined
    this.guarded = { handler, route: this.route }
    this.body.keep()
    return app.wrap(app.begin, [handler])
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

  /** The first route may have paid, so it must not run again. It may have authenticated, so no replay may pass it by. */
  private noteSecondRoute(): void {
    const { guarded, claim } = this
    if (!guarded || !claim) return
    claim.run.storeNoResponse()
    this.app?.report(
      `${guarded.route} passes its requests on to ${this.route}, so their responses are not replayed. ` +
        'If it only checks them, add it to skip. If it has effects, wrap it in idempotent().',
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
    if (!app || status >= 300 || this.isLeftAlone || hasMetGuard) return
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
