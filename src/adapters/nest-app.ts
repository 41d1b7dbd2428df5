/** Guards every controller's routes in a Nest app. */
import type { IncomingMessage } from 'node:http'
import { type NestInterceptor, type OnModuleInit, RequestMethod } from '@nestjs/common'
import { type ApplicationConfig, MetadataScanner, type ModulesContainer, RouterModule } from '@nestjs/core'
import { type AppGuard, isSafeMethod, isWrapper, OverheardBody } from './kit/index.js'
import { metadataOf } from './nest-call.js'
import {
  guarding,
  INTERCEPTORS,
  interceptorsOf,
  lastWrapperOf,
  type PlatformRequest,
  patternOf,
} from './nest-interceptor.js'

/** The guard of each request that is to have one. */
const chosen = new WeakMap<object, NestInterceptor['intercept']>()

/** The last interceptor of each route. It is kept on the method, which several apps may share, so it holds no options. */
const BEFORE_HANDLER: NestInterceptor = {
  intercept: (context, next) => chosen.get(context.switchToHttp().getRequest())?.(context, next) ?? next.handle(),
}

/** What it gives checks the routes when the app starts. */
export function guardEveryRoute(
  app: AppGuard<object>,
  modules: ModulesContainer,
  config: ApplicationConfig,
): OnModuleInit {
  config.addGlobalInterceptor(firstInterceptor(app))
  const routes = [...modules.values()]
    .flatMap(({ controllers }) => [...controllers.values()].flatMap(({ metatype }) => metatype ?? []))
    .flatMap((controller) =>
      new MetadataScanner()
        .getAllMethodNames(controller.prototype)
        .map((name) => ({ controller, handler: controller.prototype[name] })),
    )
    .filter(({ handler }) => metadataOf('path', handler) !== undefined)
  for (const { handler } of routes)
    Reflect.defineMetadata(INTERCEPTORS, [...earlierOf(handler), BEFORE_HANDLER], handler)

  function onModuleInit(): void {
    const addsToPaths =
      config.getVersioning() || [...modules.values()].some(({ metatype }) => metatype === RouterModule)
    // A name in `skip` has those additions, so each route waits for its first request.
    if (app.hasSkip && addsToPaths) return
    for (const { controller, handler } of routes) {
      const earlier = earlierOf(controller, handler)
      const method = `${RequestMethod[metadataOf('method', handler) as RequestMethod]}`
      if (earlier.some(isWrapper) || (app.hasSkip && method === 'ALL')) continue
      for (const path of pathsOf(controller).flatMap((base) => pathsOf(handler).map((own) => `${base}/${own}`))) {
        // A route may be excluded from the global prefix.
        if (!app.skips(method, tidy(path))) app.admit(method, tidy(`${config.getGlobalPrefix()}/${path}`), earlier)
      }
    }
  }
  return { onModuleInit }
}

function earlierOf(...targets: object[]): object[] {
  return (targets.flatMap(interceptorsOf) as object[]).filter((one) => one !== BEFORE_HANDLER)
}

function pathsOf(target: object): unknown[] {
  return [metadataOf('path', target) ?? ''].flat()
}

function tidy(path: string): string {
  return `/${path.split('/').filter(Boolean).join('/')}`
}

/** Chooses the requests to guard. Nest runs global interceptors first, so it leaves the guarding to the last one. */
function firstInterceptor(app: AppGuard<object>): NestInterceptor {
  const guarded = guarding(app.guard, app.options)
  return {
    intercept(context, next) {
      if (context.getType() !== 'http' || lastWrapperOf(context)) return next.handle()
      const request = context.switchToHttp().getRequest<PlatformRequest>()
      const raw = request.raw ?? (request as unknown as IncomingMessage)
      const [method, pattern] = [raw.method ?? '', `${patternOf(request)}`]
      if (isSafeMethod(method) || app.skips(method, pattern)) return next.handle()
      app.admit(method, pattern, earlierOf(context.getClass(), context.getHandler()))
      // An upload may be read by an interceptor in between.
      const body = new OverheardBody(raw, app.guard.limits.requestBytes)
      chosen.set(request, (...args) => {
        body.keep()
        return guarded(...args)
      })
      return next.handle()
    },
  }
}
