/** Guards every route of an Express app or router. */
import type { NextFunction, Request, RequestHandler, Response } from 'express'
import { type ExpressRoute, type Mountable, matches, placeOf, routesIn } from './express-layers.js'
import {
  isBroad,
  isMiddleware,
  isOnlyOnTheWay,
  isSafeMethod,
  type RouteShape,
  type RoutesGuard,
  Visit,
  watchMember,
} from './kit/index.js'

type Handle = (req: Request, res: Response, next?: NextFunction) => void
type RouteLayer = ExpressRoute['stack'][number]

const VISIT = Symbol('unavez.visit')
type Visited = { [VISIT]?: ExpressVisit }

/** The guard of each app or router, by its list of layers, which is all that a wrapper around a router shares with it. */
const guards = new WeakMap<object, RoutesGuard<Request, RequestHandler>>()

/** More than anybody names one by one. `app.all` adds its functions once for each method that Node knows. */
const MANY_METHODS = 20

/** The functions that were put in routes, each with the one that it stands for. */
const originals = new WeakMap<RequestHandler, RequestHandler>()

/**
 * Express has no hook for "this route was chosen", but it sets `req.route` then. Watching that finds every route,
 * however deep it is mounted and whenever it was added.
 */
class ExpressVisit extends Visit<Request, RequestHandler> {
  /** The last layer of the route that is to be guarded. */
  private last: RouteLayer | undefined
  private refusal: unknown

  constructor(
    app: RoutesGuard<Request, RequestHandler>,
    private readonly req: Request,
    res: Response,
    private readonly root: Mountable,
  ) {
    super(app, req, req, res)
    watchMember(req, 'route', (isChanged) => isChanged && this.onRoute(req.route))
  }

  /** Called by Express in place of `handler`, which is the layer's own function. */
  call(layer: RouteLayer, handler: RequestHandler, req: Request, res: Response, next: NextFunction): unknown {
    if (this.refusal) return next(this.refusal)
    const guarded = layer === this.last ? this.guard(handler, res.writableEnded && res.statusCode < 300) : undefined
    return (guarded ?? handler)(req, res, next)
  }

  private onRoute(route: ExpressRoute | undefined): void {
    const { req } = this
    this.last = undefined
    this.refusal = undefined
    this.pattern = undefined
    if (!this.app || !route?.stack || isSafeMethod(req.method)) return
    const layers = layersFor(route, req.method)
    const last = layers.at(-1)
    const shape = shapeOf(route, req.method)
    if (!last || isMiddleware(shape)) return

    const { mountPath, later } = placeOf(req, route, this.root)
    const laterRoutes = (): RouteShape[] =>
      later.flatMap((layer) => {
        const takesRequest = layer.route && layersFor(layer.route, req.method).length > 0 && matches(layer, req.path)
        return takesRequest ? [shapeOf(layer.route, req.method)] : []
      })
    const isOnTheWay = isOnlyOnTheWay(shape, laterRoutes)
    const [pattern, functions] = [nameOf(route, mountPath), functionsOf(layers)]
    try {
      this.app.admitRoute(req.method, pattern, functions, isOnTheWay)
    } catch (error) {
      // Express expects no throw where it sets `req.route`, so each of the route's layers gives the error.
      this.refusal = error
      for (const layer of layers) standIn(layer)
      return
    }
    // A router in a route's place has routes of its own.
    if (isOnTheWay || functions.slice(-1).some((one) => 'stack' in one || 'handle' in one)) return
    if (!this.reach(pattern, functions, this.res.headersSent)) return
    standIn(last)
    this.last = last
  }
}

export function watchRoutes(target: object, app: RoutesGuard<Request, RequestHandler>): void {
  const entry = target as Mountable & { handle?: Handle; listen?: (...args: unknown[]) => unknown }
  const { handle, listen } = entry ?? {}
  if (typeof handle !== 'function') throw new TypeError('guardRoutes() takes an Express app or router first')
  guards.set(entry.stack ?? entry, app)
  // An app is checked when it listens. To read its routes now would fix routing settings that it may have yet to make.
  if (entry.stack) admitAll(entry, app, '', false)
  if (listen) {
    entry.listen = (...args) => {
      admitAll(entry, app, '', true)
      return listen.apply(entry, args)
    }
  }
  entry.handle = (req, res, next) => {
    if (isSafeMethod(req.method)) return handle.call(entry, req, res, next)
    const outer = (req as Visited)[VISIT]?.app
    const visit = (req as Visited)[VISIT] ?? new ExpressVisit(app, req, res, (req.app as unknown as Mountable) ?? entry)
    ;(req as Visited)[VISIT] = visit
    visit.app = app
    const leave = (error?: unknown): void => {
      visit.app = outer
      next?.(error)
    }
    handle.call(entry, req, res, next && leave)
  }
}

/** Checks the routes that can be seen before any request. What a broad one is for depends on the request. */
function admitAll(
  within: Mountable,
  outer: RoutesGuard<Request, RequestHandler>,
  mountPath: string,
  isRoot: boolean,
): void {
  const app = guards.get(within.stack ?? within) ?? outer
  const { routes, routers } = routesIn(within)
  for (const { router, path } of routers) admitAll(router, app, mountPath + path, isRoot)
  // Names in `skip` have their mount paths, which only the app that listens knows.
  if (app.hasSkip && !isRoot) return
  for (const route of routes) {
    for (const method of Object.keys(route.methods).map((name) => name.toUpperCase())) {
      if (isBroad(shapeOf(route, method))) continue
      app.admitRoute(method, nameOf(route, mountPath), functionsOf(layersFor(route, method)))
    }
  }
}

function nameOf(route: ExpressRoute, mountPath: string): string {
  return [route.path]
    .flat()
    .map((path) => (path === '/' && mountPath ? mountPath : `${mountPath}${path}`))
    .join()
}

function functionsOf(layers: readonly RouteLayer[]): RequestHandler[] {
  return layers.map(({ handle }) => originals.get(handle) ?? handle)
}

/** Of the request's route. Its mount paths are known only inside a guarded app. */
export function patternOf(req: Pick<Request, 'route'>): string | undefined {
  return (req as Visited)[VISIT]?.pattern ?? (req.route && `${req.route.path}`)
}

/** The route may be mounted outside the guarded app too, so each request decides what is called. */
function standIn(layer: RouteLayer): void {
  const handler = layer.handle
  if (originals.has(handler)) return
  const value: RequestHandler = (req, res, next) => {
    const visit = (req as Visited)[VISIT]
    return visit ? visit.call(layer, handler, req, res, next) : handler(req, res, next)
  }
  originals.set(value, handler)
  // `express-async-errors` wraps what is assigned, and would then report each error twice.
  Object.defineProperty(layer, 'handle', { value, writable: true, enumerable: true, configurable: true })
}

/** A function with four parameters is an error handler. */
function layersFor(route: ExpressRoute, method: string): RouteLayer[] {
  const name = method.toLowerCase()
  return route.stack.filter((layer) => (layer.method ?? name) === name && layer.handle.length < 4)
}

function shapeOf(route: ExpressRoute, method: string): RouteShape {
  const isNamed = layersFor(route, method).some((layer) => layer.method !== undefined)
  return { path: route.path, isForAllMethods: !isNamed || Object.keys(route.methods).length > MANY_METHODS }
}
