/** Reads and watches the functions that Hono has matched to a request. */
import type { Context, Next } from 'hono'

export type Handler = (c: Context, next: Next) => unknown

/** One function, with the method and the path that it was added for. `app.use` adds it for the method `ALL`. */
export interface Matched {
  readonly method: string
  readonly path: string
  readonly handler: Handler
}

type Interceptor = (handler: Handler, next: Next) => unknown

const interceptors = new WeakMap<Context, Interceptor>()
/** A member, so that it shows through the Proxy that Sentry puts around each function. */
const WATCHER = Symbol('unavez.watcher')

/** The running function, and the later ones. Hono 5 has no `matchedRoutes`, and Hono 4.0 has no `hono/route`. */
export function remainingOf(c: Context): Matched[] {
  const all = matchesOf(c)?.map(([[, route]]) => route) ?? c.req.matchedRoutes
  return all.slice(c.req.routeIndex).map((route) => ({ ...route, handler: unwrapped(route.handler) }))
}

/**
 * Has `intercept` call each later function of this request. Hono has no hook between the functions of a route, so each
 * is wrapped where its router keeps it, once; on any other request the wrapper only calls it. False before Hono 4.8.
 */
export function interceptLater(c: Context, intercept: Interceptor): boolean {
  const matches = matchesOf(c)
  if (!matches) return false
  interceptors.set(c, intercept)
  for (const [entry] of matches.slice(c.req.routeIndex + 1)) {
    const [handler] = entry
    if (WATCHER in handler) continue
    entry[0] = (each, next) => {
      const interceptor = interceptors.get(each)
      return interceptor ? interceptor(handler, next) : handler(each, next)
    }
    Object.assign(entry[0], { [WATCHER]: true })
  }
  return true
}

/** Undefined before Hono 4.8, which does not show this list. */
function matchesOf({ req }: Context): [[Handler, Matched]][] | undefined {
  const [matchResult] = Object.getOwnPropertySymbols(Object.getPrototypeOf(req)).map((name) => Reflect.get(req, name))
  return Array.isArray(matchResult?.[0]) ? matchResult[0] : undefined
}

/** Hono wraps each function of a mounted app that has its own error handler. */
function unwrapped(handler: Handler): Handler {
  const inner = (handler as { __COMPOSED_HANDLER?: Handler }).__COMPOSED_HANDLER
  return inner ? unwrapped(inner) : handler
}
