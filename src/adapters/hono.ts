import type { Context, Env, MiddlewareHandler, Next } from 'hono'
import { HonoChain, interceptLater, type Matched, remainingOf } from './hono-chain.js'
import {
  asWrapper,
  type BodyReading,
  fromFetchRequest,
  type Guard,
  isDeclared,
  isSafeMethod,
  isWrapper,
  needsWholePattern,
  Pass,
  prepare,
  type RouteOptions,
  Run,
  refusalOf,
  toFetchResponse,
  unseenBody,
} from './kit/index.js'

export { beforeReplay } from './kit/index.js'

// biome-ignore lint/suspicious/noExplicitAny: Hono's own default
export type IdempotentOptions<E extends Env = any> = RouteOptions<Context<E>>

/**
 * Hono middleware. The handler's operation is `guard.operationOf(c)`. In `app.use`, it guards the last function of each
 * route, and refuses a route unless the earlier ones are declared with `beforeReplay`.
 *
 * @example
 * app.post('/payouts', authenticate, idempotent(guard, { tenant: (c) => c.get('partnerId') }), pay)
 */
// biome-ignore lint/suspicious/noExplicitAny: Hono's own default, so that any app's variables can be read
export function idempotent<E extends Env = any>(guard: Guard, options: IdempotentOptions<E>): MiddlewareHandler<E> {
  const begin = prepare(guard, options)
  const isExempt = guard.route({ mode: options.mode }).modes.usual === 'exempt'

  /** `isInPlace` is false inside other middleware, such as Hono's `every`, where what follows cannot be seen. */
  async function start(c: Context, next: Next, isInPlace: boolean): Promise<Response | undefined> {
    const [own, ...later] = remainingOf(c)
    if (!own || (isInPlace && leadsToAnother(own, later))) return void (await next())
    const checks = isExempt ? [] : checksAmong(own, later)
    if (checks.length === 0) {
      const { path } = needsWholePattern(options) ? ([own, ...later].find(isOneRoute) ?? own) : own
      return (await guarded(c, next, path)) ?? undefined
    }

    const route = `${c.req.method} ${(later[checks.length] ?? own).path}`
    const refusal = refusalOf(route, checks)
    if (refusal) throw refusal
    const lastCheck = c.req.routeIndex + checks.length
    const startThere = async (onward: Next): Promise<void> => {
      const answer = await start(c, onward, true)
      if (answer) c.res = answer
    }
    const waits =
      isInPlace &&
      interceptLater(c, (handler, onward) =>
        handler(c, c.req.routeIndex === lastCheck ? () => startThere(onward) : onward),
      )
    if (waits) return void (await next())
    throw new Error(
      `unavez refuses ${route}, because it cannot run that route's checks before a replay. ` +
        'Give idempotent() itself to app.use, on Hono 4.8 or later, or put it in each route, after the checks.',
    )
  }

  const guarded = async (c: Context, next: Next, pattern: string) => {
    const translated = fromFetchRequest(c.req.raw, c.env, c.req.raw.bodyUsed ? () => cachedBody(c) : undefined)
    const run = await begin(c, translated, pattern)
    if (run instanceof Pass) return next()
    if (!(run instanceof Run)) {
      const answer = toFetchResponse(run)
      return c.newResponse(answer.body, answer)
    }
    // Outer middleware, such as a timeout, has answered while the key was being claimed.
    if (c.finalized) return run.cancel()
    return new HonoChain(run, c).run(next)
  }
  return asWrapper((c, next) =>
    isSafeMethod(c.req.method) ? next() : start(c, next, isWrapper(remainingOf(c)[0]?.handler)),
  )
}

/**
 * The later functions that must run before any replay: all up to the last of the next route, or up to a declared one.
 * None if the guard is in that route itself, which says where it starts. With no route, the last middleware answers.
 */
function checksAmong(own: Matched, later: readonly Matched[]): object[] {
  const route = later.find(({ method }) => method !== 'ALL')
  const isOfRoute = ({ method, path }: Matched): boolean => !route || (method === route.method && path === route.path)
  if (route && isOfRoute(own) && !isDeclared(own.handler)) return []
  const wrapper = later.findIndex((one) => isOfRoute(one) && isWrapper(one.handler))
  const last = wrapper < 0 ? later.findLastIndex(isOfRoute) : wrapper
  const functions = later.slice(0, last + 1).map(({ handler }) => handler)
  return functions.slice(0, Math.max(last, functions.findLastIndex(isDeclared) + 1))
}

function isOneRoute({ method, path }: Matched): boolean {
  return method !== 'ALL' && !path.endsWith('*')
}

/** Whether the request is sure to meet another wrapper before any handler. That one then guards it, with its options. */
function leadsToAnother(own: Matched, later: readonly Matched[]): boolean {
  const position = later.findIndex(({ handler }) => isWrapper(handler))
  const another = later[position]
  if (!another) return false
  // What lies behind a route's own wrapper may have effects. A route that only matches too may never be reached.
  const between = later.slice(0, position)
  if (own.method !== 'ALL' && between.length > 0) return false
  return between.every(({ method, path, handler }) => {
    const isOnTheWay = method === 'ALL' || (method === another.method && path === another.path)
    return isOnTheWay && handler.length > 1
  })
}

/** Earlier middleware read the body through `c.req`, which keeps it. */
async function cachedBody({ req }: Context): Promise<BodyReading> {
  const [kept] = Object.keys(req.bodyCache)
  if (!kept || kept === 'formData' || kept === 'parsedBody') throw unseenBody('put what reads it after idempotent()')
  // Hono 4.0 cannot convert a cached body, say from text to bytes, so it is read in the form in which it was kept.
  const body: unknown = await req.bodyCache[kept as keyof typeof req.bodyCache]
  return new Uint8Array(await new Response(kept === 'json' ? JSON.stringify(body) : (body as BodyInit)).arrayBuffer())
}
