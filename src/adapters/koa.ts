import type Koa from 'koa'
import type { Context, Middleware, Next } from 'koa'
import {
  type AppOptions,
  asWrapper,
  type Begin,
  checkHandlers,
  type Guard,
  type InTransaction,
  isSafeMethod,
  isWrapper,
  mayStart,
  NodeRequest,
  type Parsed,
  Pass,
  parsedOrOverheard,
  prepare,
  type RouteOptions,
  RoutesGuard,
  Run,
  runOnion,
  SharedResponse,
  send,
} from './kit/index.js'
import { type KoaApp, patternOf, watchRoutes } from './koa-app.js'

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
      new NodeRequest(ctx.req, parsedOrOverheard(ctx.req, ctx.request as Parsed), ctx.originalUrl, ctx.res),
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
