/** Reads the routers of Express 4 and 5, which have no public way to say where a route is mounted. */
import type { Request, RequestHandler } from 'express'

export interface ExpressRoute {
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
export interface Mountable {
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
export function placeOf(req: Request, route: ExpressRoute, root: Mountable): Place {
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
export function routesIn(within: Mountable): {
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

export function matches(layer: Layer, path: string): boolean {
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
