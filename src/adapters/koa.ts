import type Koa from 'koa'
import type { Context, Middleware, Next } from 'koa'
import {
  type AppOptions,
  asWrapper,
  type Begin,
  checkHandlers,
  type Guard,
  type InTransaction,
  isBroad,
  isMiddleware,
  isOnlyOnTheWay,
  isSafeMethod,
  isWrapper,
  mayStart,
  NodeRequest,
  type Parsed,
  Pass,
  parsedOrCopied,
  prepare,
  type RouteOptions,
  type RouteShape,
  RoutesGuard,
  Run,
  runOnion,
  SharedResponse,
  send,
  Visit,
  watchMember,
} from './kit/index.js'

export { beforeReplay } from './kit/index.js'

export type IdempotentOptions<Ctx = Context> = RouteOptions<Ctx>
export type GuardRoutesOptions<Ctx = Context> = AppOptions<Ctx>

type Handler<Ctx> = (ctx: Ctx, next: Next) => unknown
/** Koa has this, and its types leave it out. */
type KoaResponse = { _explicitStatus?: boolean }

/**
 * Guards the last function of each route of the app's routers, which are `@koa/router`'s. A route is refused unless its
 * earlier functions are declared with `beforeReplay`, or it has its own `idempotent()`.
 *
 * @example
 * guardRoutes(app, guard, { tenant: (ctx) => ctx.state.partnerId, skip: ['POST /login', '/webhooks/*'] })
 */
export function guardRoutes<State, Extra>(
  app: Koa<State, Extra>,
  guard: Guard,
  options: GuardRoutesOptions<Koa.ParameterizedContext<State, Extra>>,
): void {
  watchRoutes(app, new RoutesGuard<Context, Middleware>(guard, options as GuardRoutesOptions, wrap))
}

/**
 * Guards Koa middleware, of which the last is the handler. Its operation is `guard.operationOf(ctx)`.
 *
 * @example
 * router.post('/payouts', authenticate, idempotent(guard, { tenant: (ctx) => ctx.state.partnerId }, pay))
 */
export function idempotent<Ctx extends Context = Context>(
  guard: Guard,
  options: IdempotentOptions<Ctx> & { readonly transaction: true },
  ...middleware: [Handler<Ctx & InTransaction>, ...Handler<Ctx & InTransaction>[]]
): Middleware
export function idempotent<Ctx extends Context = Context>(
  guard: Guard,
  options: IdempotentOptions<Ctx>,
  ...middleware: [Handler<Ctx>, ...Handler<Ctx>[]]
): Middleware
export function idempotent<Ctx extends Context = Context>(
  guard: Guard,
  options: IdempotentOptions<Ctx>,
  ...middleware: [Handler<Ctx>, ...Handler<Ctx>[]]
): Middleware {
  const begin = prepare(guard, options)
  checkHandlers(middleware)
  if (middleware.length === 1 && isWrapper(middleware[0])) return middleware[0] as Middleware
  return asWrapper(wrap(begin, middleware))
}

function wrap<Ctx extends Context>(begin: Begin<Ctx>, middleware: readonly Handler<Ctx>[]): Middleware {
  return async (untyped, next) => {
    const ctx = untyped as Ctx
    const unguarded = async (index: number): Promise<unknown> =>
      index < middleware.length ? middleware[index]?.(ctx, () => unguarded(index + 1)) : next()
    if (isSafeMethod(ctx.method)) return unguarded(0)

    const run = await begin(
      ctx,
      new NodeRequest(ctx.req, parsedOrCopied(ctx.req, ctx.request as Parsed), ctx.originalUrl, ctx.res),
      patternOf(ctx),
    )
    if (run instanceof Pass) return unguarded(0)
    if (!(run instanceof Run)) return send(ctx.res, run)
    if (!mayStart(run, ctx.res)) return
    const held = new SharedResponse(run, ctx.res)
    held.divide(ctx.response, ['_body', '_explicitStatus', '_explicitNullBody'])
    const status = () => ((ctx.response as KoaResponse)._explicitStatus ? ctx.status : undefined)
    await runOnion(held, { context: ctx, middleware, next, status, respond })
  }
}

function respond(ctx: Context, work: Promise<void>): Promise<void> {
  const { status } = ctx
  // `handleRequest` starts by setting the status to 404.
  return (ctx.app as unknown as KoaApp).handleRequest(ctx, async () => {
    await work
    ctx.res.statusCode = status
  })
}

/** A route of `@koa/router`. What `router.use` adds is one with no methods. */
interface Layer {
  readonly path: unknown
  readonly methods: readonly string[]
  readonly stack: Middleware[]
}

/** Koa has this, and its types leave it out. */
interface KoaApp {
  handleRequest(ctx: Context, middleware: () => Promise<void>): Promise<void>
}

const VISIT = Symbol('unavez.visit')
type Visited = { [VISIT]?: KoaVisit }

/** More than anybody names one by one. `router.all` lists each method that Node knows. */
const MANY_METHODS = 20

/** The functions that were put in routes, each with the one that it stands for. */
const originals = new WeakMap<Middleware, Middleware>()

/**
 * A router sets `ctx.router` once it has matched, and before it reads its routes' functions. Watching that finds every
 * router, however it is mounted and whenever it was added.
 */
class KoaVisit extends Visit<Context, Middleware> {
  /** The routes that the request may come to, by each of their functions. */
  private readonly routes = new Map<Middleware, Layer>()
  private readonly seen = new Set<Layer>()
  private isForGuard = false

  constructor(
    app: RoutesGuard<Context, Middleware>,
    private readonly ctx: Context,
  ) {
    super(app, ctx, ctx.req, ctx.res)
    watchMember(ctx, 'router', () => this.onMatch())
  }

  /** Called by the router in place of `handler`. */
  async call(standIn: Middleware, handler: Middleware, ctx: Context, next: Next): Promise<unknown> {
    const layer = this.routes.get(standIn)
    if (!layer) return handler(ctx, next)
    const stack = functionsOf(layer)
    const isAnswered = this.ctx.body !== undefined
    if (standIn === stack[0]) this.isForGuard = this.reach(this.nameOf(layer), originalsOf(layer), isAnswered)
    if (!this.isForGuard || standIn !== stack.at(-1)) return handler(ctx, next)
    const watched: Middleware = (context, onward) =>
      handler(context, () => {
        if (!(context.response as KoaResponse)._explicitStatus) this.notePassedOn()
        return onward()
      })
    return (this.guard(handler, watched, isAnswered) ?? handler)(ctx, next)
  }

  /** A refusal is thrown in the router, before it calls anything. */
  private onMatch(): void {
    const { method, matched = [] } = this.ctx
    const layers = (matched as Layer[]).filter(({ methods }) => methods.includes(method))
    for (const [position, layer] of layers.entries()) {
      // The list still has what earlier routers matched.
      if (this.seen.has(layer) || isMiddleware(shapeOf(layer))) continue
      const functions = originalsOf(layer)
      const isOnTheWay = isOnlyOnTheWay(shapeOf(layer), functions, () => layers.slice(position + 1).map(shapeOf))
      this.app?.admitRoute(method, this.nameOf(layer), functions, isOnTheWay)
      this.seen.add(layer)
      // A router in a handler's place has routes of its own.
      if (isOnTheWay || 'router' in (layer.stack.at(-1) ?? {})) continue
      for (const one of functionsOf(layer)) this.routes.set(standIn(layer, one), layer)
    }
  }

  /** `koa-mount` sets `mountPath`. */
  private nameOf({ path }: Layer): string {
    return `${(this.ctx.mountPath ?? '').replace(/\/$/, '')}${path}`
  }
}

function watchRoutes(target: object, app: RoutesGuard<Context, Middleware>): void {
  const koa = target as Koa & KoaApp
  const { handleRequest, callback } = koa ?? {}
  if (typeof handleRequest !== 'function') throw new TypeError('guardRoutes() takes the Koa app first, not a router')
  keepMarks(koa)
  koa.callback = () => {
    for (const layer of koa.middleware.flatMap(layersOf)) {
      if (isBroad(shapeOf(layer))) continue
      for (const method of layer.methods) app.admitRoute(method, `${layer.path}`, originalsOf(layer))
    }
    return callback.call(koa)
  }
  koa.handleRequest = (ctx, middleware) => {
    if (!isSafeMethod(ctx.method)) (ctx as Visited)[VISIT] ??= new KoaVisit(app, ctx)
    return handleRequest.call(koa, ctx, middleware)
  }
}

/**
 * In `use`, the instrumentation of OpenTelemetry and Sentry replaces each function of a router with a wrapper that does
 * not lead back to it. So each wrapper gets its function's members, which say what that is.
 */
function keepMarks(koa: Koa): void {
  const { use } = koa
  if (koa.middleware.flatMap(layersOf).length > 0 && replacesFunctions(koa)) {
    throw new Error(
      "unavez cannot recognise this app's routes, because instrumentation has replaced their functions: " +
        'call guardRoutes() before app.use(router.routes())',
    )
  }
  koa.use = function (this: Koa, middleware: Middleware) {
    const before = layersOf(middleware).map(({ stack }) => ({ stack, functions: [...stack] }))
    const result = use.call(this, middleware)
    for (const { stack, functions } of before) {
      for (const [index, one] of stack.entries()) Object.assign(one, functions[index])
    }
    return result
  } as Koa['use']
}

/** Gives `use` a router of one function, on a copy of the app. */
function replacesFunctions(koa: Koa): boolean {
  const handler: Middleware = () => {}
  const stack = [handler]
  const copy: Koa = Object.create(koa, { middleware: { value: [] } })
  copy.use(Object.assign(() => {}, { router: { stack: [{ path: '/', methods: [], stack }] } }))
  return stack[0] !== handler
}

function layersOf(middleware: unknown): readonly Layer[] {
  return (middleware as { router?: { stack?: Layer[] } } | undefined)?.router?.stack ?? []
}

/** Of the request's route. */
function patternOf(ctx: Context): string | undefined {
  return (ctx as Visited)[VISIT]?.pattern ?? ctx.routerPath
}

/** The router may serve another app too, so each request decides what is called. */
function standIn({ stack }: Layer, handler: Middleware): Middleware {
  if (originals.has(handler)) return handler
  const substitute: Middleware = (ctx, next) => {
    const visit = (ctx as Visited)[VISIT]
    return visit ? visit.call(substitute, handler, ctx, next) : handler(ctx, next)
  }
  originals.set(substitute, handler)
  stack[stack.indexOf(handler)] = Object.assign(substitute, handler)
  return substitute
}

/** `router.param` puts its functions in front of the route's own. They are the router's middleware, as in Express. */
function functionsOf({ stack }: Layer): Middleware[] {
  return stack.filter((one) => !('param' in one))
}

function originalsOf(layer: Layer): Middleware[] {
  return functionsOf(layer).map((one) => originals.get(one) ?? one)
}

function shapeOf({ path, methods }: Layer): RouteShape {
  return { path, isForAllMethods: methods.length > MANY_METHODS }
}
