/** Guards every route of a Fastify app or plug-in. */
import { subscribe } from 'node:diagnostics_channel'
import type { FastifyInstance, FastifyReply, FastifyRequest, RouteOptions, RouteShorthandOptions } from 'fastify'
import { type AppGuard, isSafeMethod } from './kit/index.js'

/** The name of the hook that `idempotent()` adds to a route. A name is all that Fastify's bound copy of a hook keeps. */
export const HOOK_NAME = 'unavez.notes'

/** The hooks that run for a replay too. */
const OUTER_HOOKS = ['onRequest', 'preParsing', 'preValidation', 'preHandler', 'onSend', 'onResponse'] as const

type Hook = { readonly name: string }
type HookLists = Record<(typeof OUTER_HOOKS)[number] | 'onRoute', Hook[]>
type Hooks = Pick<RouteShorthandOptions, 'preParsing' | 'onError' | 'onSend'>
type Handler = (request: FastifyRequest, reply: FastifyReply) => unknown
type Wrap = (app: AppGuard<FastifyRequest>, route: Hooks & { handler: Handler }) => Hooks & { handler: Handler }

/** A route as the app wrote it. */
interface Written {
  readonly server: object
  readonly methods: readonly string[]
  readonly url: string
  /** Its own hooks that run for a replay too. */
  readonly hooks: readonly Hook[]
}

/** On an instance, the list of its routes, which its plug-ins inherit. In a route's `config`, that route. */
const WRITTEN = Symbol('unavez.written')

/** What Fastify has made of a route: its handler, and its own hooks together with those of its plug-ins. */
type Context = { [Name in keyof Hooks]-?: Extract<Hooks[Name], unknown[]> | null } & {
  [Name in Exclude<keyof HookLists, keyof Hooks | 'onRoute'>]: Hook[] | null
} & { handler: Handler; readonly config: { readonly [WRITTEN]?: Written } }

const apps = new WeakMap<object, AppGuard<FastifyRequest>>()
const seen = new WeakSet<Context>()

// A route may be added before `guardRoutes` is called, and by then Fastify has only copies of its hooks.
subscribe('fastify.initialization', (message) => void routesOf((message as { fastify: object }).fastify))

/** Notes each route from now on, ahead of the `onRoute` hooks in which instrumentation replaces its functions. */
function routesOf(instance: object & { [WRITTEN]?: Written[] }): readonly Written[] {
  if (instance[WRITTEN]) return instance[WRITTEN]
  const routes: Written[] = []
  instance[WRITTEN] = routes
  internalOf<HookLists>(instance, 'fastify.hooks').onRoute.unshift(function note(this: object, route: RouteOptions) {
    const hooks = OUTER_HOOKS.flatMap((name): Hook | Hook[] => route[name] ?? [])
    const written = { server: this, methods: [route.method].flat(), url: route.url, hooks }
    routes.push(written)
    Object.assign(route, { config: { ...route.config, [WRITTEN]: written } })
  })
  return routes
}

/** Each route is wrapped at its first request, so that none is passed over, whenever it was added. */
export function watchRoutes(instance: FastifyInstance, app: AppGuard<FastifyRequest>, wrap: Wrap): void {
  if (typeof instance?.addHook !== 'function') throw new TypeError('guardRoutes() takes a Fastify instance first')
  apps.set(instance, app)
  const routes = routesOf(instance)
  instance.addHook('onReady', async () => {
    for (const { server, methods, url, hooks } of routes) {
      if (nearestApp(server) !== app || hasOwnWrapper(hooks)) continue
      for (const method of methods) app.admit(method, url, hooks)
    }
  })
  instance.addHook('onRequest', (request, _reply, done) => {
    if (!isSafeMethod(request.method) && !request.is404) wrapOnce(request, wrap)
    done()
  })
}

function wrapOnce(request: FastifyRequest, wrap: Wrap): void {
  const context = internalOf<Context>(request, 'fastify.context')
  if (seen.has(context)) return
  const app = nearestApp(request.server)
  const pattern = request.routeOptions.url ?? ''
  // A route may have several methods, of which only some are skipped.
  if (!app || app.skips(request.method, pattern)) return
  const hooks = context.config[WRITTEN]?.hooks ?? copiedHooksOf(context, request.server)
  if (!hasOwnWrapper(hooks)) {
    app.admit(request.method, pattern, hooks)
    const { handler, preParsing, onError, onSend } = context
    const guarded = wrap(app, { handler, preParsing: preParsing ?? [], onError: onError ?? [], onSend: onSend ?? [] })
    const choose: Handler = (each, reply) =>
      isSafeMethod(each.method) || app.skips(each.method, pattern) ? handler(each, reply) : guarded.handler(each, reply)
    Object.assign(context, guarded, { handler: choose })
  }
  seen.add(context)
}

/** For a route that was added before unavez saw its app. No copy is declared. The plug-ins' hooks come first in each list. */
function copiedHooksOf(context: Context, server: object): Hook[] {
  const shared = internalOf<HookLists>(server, 'fastify.hooks')
  return OUTER_HOOKS.flatMap((name): Hook[] => context[name]?.slice(shared[name].length) ?? [])
}

function hasOwnWrapper(hooks: readonly Hook[]): boolean {
  return hooks.some(({ name }) => name.endsWith(HOOK_NAME))
}

/** A plug-in's instance inherits from its parent's. */
function nearestApp(instance: object | null): AppGuard<FastifyRequest> | undefined {
  return instance ? (apps.get(instance) ?? nearestApp(Object.getPrototypeOf(instance))) : undefined
}

/** An app may hold several copies of Fastify, each with its own symbols. */
function internalOf<Value>(owner: object, name: string): Value {
  const symbol = Object.getOwnPropertySymbols(owner).find(({ description }) => description === name)
  if (!symbol) throw new Error(`unavez does not support this version of Fastify: it has no ${name}`)
  return Reflect.get(owner, symbol)
}
