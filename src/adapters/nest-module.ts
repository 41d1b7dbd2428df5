import {
  createParamDecorator,
  type DynamicModule,
  type ExecutionContext,
  type FactoryProvider,
  Inject,
  mixin,
  type NestInterceptor,
  type OnModuleInit,
  UseInterceptors,
} from '@nestjs/common'
import { ApplicationConfig, ModulesContainer } from '@nestjs/core'
import { AppGuard, type AppOptions, asWrapper, type Guard, operationOf, type RouteOptions } from './kit/index.js'
import { guardEveryRoute } from './nest-app.js'
import { type AnyRequest, guarding, lastWrapperOf } from './nest-interceptor.js'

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
