/** Guards every route of an Express app or router. */
import type { NextFunction, Request, RequestHandler, Response } from 'express'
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
    if (layer !== this.last) return handler(req, res, next)
    const watched: RequestHandler = (request, response, onward) =>
      handler(request, response, (error?: unknown) => {
        if ((!error || error === 'route' || error === 'router') && !response.headersSent) this.notePassedOn()
        onward(error)
      })
    return (this.guard(handler, watched, res.writableEnded && res.statusCode < 300) ?? handler)(req, res, next)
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
    const [pattern, functions] = [nameOf(route, mountPath), functionsOf(layers)]
    const isOnTheWay = isOnlyOnTheWay(shape, functions, laterRoutes)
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

/** The same in any app, for the price of a search through its routers. */
export function wholePatternOf(req: Request): string | undefined {
  const { route, app } = req
  return route ? nameOf(route, placeOf(req, route, app as unknown as Mountable).mountPath) : undefined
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

// The rest reads the routers of Express 4 and 5, which have no public way to say where a route is mounted.

interface ExpressRoute {
  readonly path: unknown
  readonly methods: Readonly<Record<string, boolean>>
  readonly stack: readonly { readonly method?: string; handle: RequestHandler }[]
}

type Matcher = (path: string) => false | { readonly path: string; readonly params: Record<string, string | string[]> }

interface Layer {
  readonly name: string
  readonly handle: Mountable
  readonly route?: ExpressRoute
  /** Express 4. */
  readonly regexp?: RegExp & { readonly fast_slash?: boolean }
  readonly keys?: readonly { readonly name: string | number }[]
  /** Express 5, whose early versions do not keep `rawPath`. */
  readonly slash?: boolean
  readonly matchers?: readonly Matcher[]
  readonly rawPath?: unknown
}

/** A router, an app, or any other middleware. */
interface Mountable {
  readonly stack?: readonly Layer[]
  readonly parent?: Mountable
  readonly lazyrouter?: unknown
  readonly _router?: Mountable
  readonly router?: Mountable
}

/** Where the route of a request lies. */
interface Place {
  /** The patterns of the mount paths above it, joined. */
  readonly mountPath: string
  /** The layers that follow it in its router. */
  readonly later: readonly Layer[]
}

/** `root` is any app or router that the request has come through. */
function placeOf(req: Request, route: ExpressRoute, root: Mountable): Place {
  const subApps = lineOf(req.app as unknown as Mountable)

  function search(within: Mountable, path: string): Place | undefined {
    const layers = layersOf(within)
    const position = path === '' ? layers.findIndex((layer) => layer.route === route) : -1
    if (position >= 0) return { mountPath: '', later: layers.slice(position + 1) }
    for (const layer of layers) {
      // Express hides an app that is mounted on another in a closure of this name.
      const inner = layer.name === 'mounted_app' ? subApps.find((app) => app.parent === within) : layer.handle
      if (layer.route || !inner || layersOf(inner).length === 0) continue
      const match = matchOf(layer, path || '/')
      const place = match && search(inner, path.slice(match.text.length))
      if (place) return { ...place, mountPath: match.pattern.replace(/\/$/, '') + place.mountPath }
    }
    return undefined
  }

  // A router that the app's own code calls cannot be found. The caller's path is no name, since it may hold ids.
  return search(lineOf(root).at(-1) ?? root, req.baseUrl) ?? { mountPath: req.baseUrl && '*', later: [] }
}

/** What lies directly in an app or a router. Mounted apps are hidden, and so are mount paths in early Express 5. */
function routesIn(within: Mountable): {
  routes: ExpressRoute[]
  routers: { router: Mountable; path: string }[]
} {
  const layers = layersOf(within)
  const routers = layers
    .filter(({ handle }) => Array.isArray(handle.stack))
    .flatMap(({ handle, slash, regexp, keys = [], rawPath = [] }) => {
      const paths = slash || regexp?.fast_slash ? [''] : regexp ? patternsOf(regexp, keys) : [rawPath].flat()
      return paths.map((path) => ({ router: handle, path: `${path}`.replace(/\/$/, '') }))
    })
  return { routes: layers.flatMap(({ route }) => route ?? []), routers }
}

function matches(layer: Layer, path: string): boolean {
  return matchOf(layer, path) !== undefined
}

/** An app, and those that it is mounted on. */
function lineOf(app: Mountable | undefined): Mountable[] {
  return app ? [app, ...lineOf(app.parent)] : []
}

function layersOf(mountable: Mountable): readonly Layer[] {
  // In Express 4, reading `app.router` throws.
  return mountable.stack ?? (mountable.lazyrouter ? mountable._router : mountable.router)?.stack ?? []
}

function matchOf(layer: Layer, path: string): { readonly text: string; readonly pattern: string } | undefined {
  const { regexp, matchers = [] } = layer
  if (layer.slash || regexp?.fast_slash) return { text: '', pattern: '' }
  if (regexp) {
    const [text] = path.match(regexp) ?? []
    return text === undefined ? undefined : { text, pattern: decompile(regexp, layer.keys ?? [], path) }
  }
  for (const [index, matcher] of matchers.entries()) {
    const match = attempt(matcher, path)
    if (match) return { text: match.path, pattern: `${[layer.rawPath].flat()[index] ?? withNames(match)}` }
  }
  return undefined
}

/** A matcher throws at a parameter that cannot be decoded. Express answers that itself when it comes to the layer. */
function attempt(matcher: Matcher, path: string): ReturnType<Matcher> {
  try {
    return matcher(path)
  } catch {
    return false
  }
}

const BETWEEN_PATHS = /\|(?=\^)/

/** Of a list of mount paths, this gives the one that matches. */
function decompile(regexp: RegExp, keys: NonNullable<Layer['keys']>, path: string): string {
  const sources = regexp.source.split(BETWEEN_PATHS)
  const position = sources.length === 1 ? 0 : sources.findIndex((source) => new RegExp(source, regexp.flags).test(path))
  return patternsOf(regexp, keys)[position] ?? regexp.source
}

/** Express 4 keeps only the expression that it made of a mount path, or of a list of them. */
function patternsOf(regexp: RegExp, keys: NonNullable<Layer['keys']>): string[] {
  const names = keys.map(({ name }) => name)
  return regexp.source.split(BETWEEN_PATHS).map((source) =>
    source
      .replace(/^\^|\\\/\?\(\?=\\\/\|\$\)$/g, '')
      .replace(
        /\(\?:(\\[/.])?\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)\)/g,
        (_group, before = '') => `${before}:${names.shift()}`,
      )
      .replace(/\\([/.-])/g, '$1'),
  )
}

/** Puts each parameter's name in place of its value, where that value last appears. */
function withNames({ path, params }: Exclude<ReturnType<Matcher>, false>): string {
  let pattern = decodeURIComponent(path)
  let rest = ''
  for (const [name, value] of Object.entries(params).toReversed()) {
    const text = [value].flat().join('/')
    const start = pattern.lastIndexOf(text)
    rest = `${Array.isArray(value) ? '*' : ':'}${name}${pattern.slice(start + text.length)}${rest}`
    pattern = pattern.slice(0, start)
  }
  return pattern + rest
}
