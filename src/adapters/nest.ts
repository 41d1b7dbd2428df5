/** `unavez/nest`, for Nest on Express or Fastify: the module, its decorators, and the guard of every route. */

import type { IncomingMessage } from 'node:http'
import {
  createParamDecorator,
  type DynamicModule,
  type ExecutionContext,
  type FactoryProvider,
  Inject,
  mixin,
  type NestInterceptor,
  type OnModuleInit,
  RequestMethod,
  UseInterceptors,
} from '@nestjs/common'
import { ApplicationConfig, MetadataScanner, ModulesContainer, RouterModule } from '@nestjs/core'
import {
  AppGuard,
  type AppOptions,
  asWrapper,
  BodyCopy,
  type Guard,
  isSafeMethod,
  isWrapper,
  operationOf,
  type RouteOptions,
} from './kit/index.js'
import {
  type AnyRequest,
  guarding,
  INTERCEPTORS,
  interceptorsOf,
  lastWrapperOf,
  metadataOf,
  type PlatformRequest,
  patternOf,
} from './nest-interceptor.js'

export { beforeReplay } from './kit/index.js'
export { type IdempotentOptions, idempotent } from './nest-interceptor.js'

export interface IdempotencyModuleOptions<Request = AnyRequest> extends AppOptions<Request> {
  readonly guard: Guard
  /** Guards every controller's routes, and not only those with `@Idempotent()`. */
  readonly everyRoute?: boolean | undefined
}

export interface IdempotencyModuleAsyncOptions<Request = AnyRequest>
  extends Pick<FactoryProvider<IdempotencyModuleOptions<Request>>, 'useFactory' | 'inject'>,
    Pick<DynamicModule, 'imports'> {}

/** Nest shows this name when `@Idempotent()` is used without the module. */
const APP = Symbol('IdempotencyModule.forRoot()')
const OPTIONS = Symbol('unavez.options')
const EVERY_ROUTE = Symbol('unavez.everyRoute')

/**
 * Gives `@Idempotent()` its guard and its default options, in every module of the app.
 *
 * @example
 * \@Module({ imports: [IdempotencyModule.forRoot({ guard, tenant: (request) => request.user.id })] })
 */
// biome-ignore lint/complexity/noStaticOnlyClass: a Nest module is a class
export class IdempotencyModule {
  static forRoot<Request = AnyRequest>(options: IdempotencyModuleOptions<Request>): DynamicModule {
    return IdempotencyModule.forRootAsync({ useFactory: () => options })
  }

  static forRootAsync<Request = AnyRequest>(options: IdempotencyModuleAsyncOptions<Request>): DynamicModule {
    const { imports = [], inject = [], useFactory } = options
    return {
      module: IdempotencyModule,
      global: true,
      imports,
      providers: [
        { provide: OPTIONS, inject, useFactory },
        { provide: APP, inject: [OPTIONS], useFactory: startApp },
        { provide: EVERY_ROUTE, inject: [OPTIONS, APP, ModulesContainer, ApplicationConfig], useFactory: startRoutes },
      ],
      exports: [APP],
    }
  }
}

/**
 * Guards a route, or each route of a controller. Its options go over the module's. With `false`, the route is left alone.
 *
 * @example
 * \@Post('payouts') \@Idempotent({ resumable: true })
 */
export function Idempotent<Request = AnyRequest>(
  options: Partial<RouteOptions<Request>> | false = {},
): MethodDecorator & ClassDecorator {
  class IdempotentInterceptor implements NestInterceptor {
    readonly intercept: NestInterceptor['intercept']

    constructor(app: AppGuard<object>) {
      const guarded = options && guarding(app.guard, over(app.options, options as Partial<RouteOptions<object>>))
      this.intercept = (context, next) =>
        guarded && lastWrapperOf(context) === IdempotentInterceptor ? guarded(context, next) : next.handle()
    }
  }
  Inject(APP)(IdempotentInterceptor, undefined, 0)
  return UseInterceptors(asWrapper(mixin(IdempotentInterceptor)))
}

/** Gives a guarded controller's parameter its operation. */
export const CurrentOperation: () => ParameterDecorator = createParamDecorator(
  (_data: unknown, context: ExecutionContext) => operationOf(context.switchToHttp().getRequest()),
)

/** A route has one kind of work, so the module's gives way to any that the route names. */
function over(shared: RouteOptions<object>, own: Partial<RouteOptions<object>>): RouteOptions<object> {
  const { resumable, transaction, repeatable, classifyError, ...others } = shared
  const namesKind = own.resumable || own.transaction || own.repeatable !== undefined
  const inherited = namesKind ? { ...others, classifyError: own.resumable ? undefined : classifyError } : shared
  return { ...inherited, ...own, tenant: own.tenant ?? shared.tenant }
}

function startApp({ guard, everyRoute = false, ...options }: IdempotencyModuleOptions<object>): AppGuard<object> {
  if (typeof everyRoute !== 'boolean') throw new TypeError('everyRoute is not true or false')
  if (options.skip && !everyRoute) throw new TypeError('skip needs everyRoute: true')
  return new AppGuard(guard, options)
}

function startRoutes(
  { everyRoute }: IdempotencyModuleOptions<object>,
  app: AppGuard<object>,
  modules: ModulesContainer,
  config: ApplicationConfig,
): Partial<OnModuleInit> {
  return everyRoute ? guardEveryRoute(app, modules, config) : {}
}

/** The guard of each request that is to have one. */
const chosen = new WeakMap<object, NestInterceptor['intercept']>()

/** The last interceptor of each route. It is kept on the method, which several apps may share, so it holds no options. */
const BEFORE_HANDLER: NestInterceptor = {
  intercept: (context, next) => chosen.get(context.switchToHttp().getRequest())?.(context, next) ?? next.handle(),
}

/** What it gives checks the routes when the app starts. */
function guardEveryRoute(app: AppGuard<object>, modules: ModulesContainer, config: ApplicationConfig): OnModuleInit {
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
      const body = new BodyCopy(raw, app.guard.limits.requestBytes)
      chosen.set(request, (...args) => {
        body.keep()
        return guarded(...args)
      })
      return next.handle()
    },
  }
}
