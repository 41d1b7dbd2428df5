/** The interceptor that guards one Nest route, and follows the call to its controller. */
import type { IncomingMessage, ServerResponse } from 'node:http'
import { finished } from 'node:stream/promises'
import type { CallHandler, ExecutionContext, NestInterceptor } from '@nestjs/common'
import type { FastifyReply } from 'fastify'
import { isObservable, Observable, of, type Subscriber, tap } from 'rxjs'
import { SharedReply, sendReply } from './fastify-reply.js'
import {
  asWrapper,
  type Guard,
  isSafeMethod,
  isWrapper,
  mayStart,
  NodeRequest,
  type Parsed,
  Pass,
  parsedOrCopied,
  prepare,
  type RouteOptions,
  Run,
  SharedResponse,
  type Speaker,
  Speakers,
  send,
} from './kit/index.js'

// biome-ignore lint/suspicious/noExplicitAny: as in Nest's own `getRequest`, since each platform and app has its own
export type AnyRequest = any
export type IdempotentOptions<Request = AnyRequest> = RouteOptions<Request>

/** Where `@UseInterceptors` keeps its list. */
export const INTERCEPTORS = '__interceptors__'

/** What the requests of Nest's two platforms have between them. */
export interface PlatformRequest extends Parsed {
  readonly raw?: IncomingMessage
  readonly originalUrl: string
  readonly route?: { readonly path: string }
  readonly routeOptions?: { readonly url: string }
}

/**
 * An interceptor for Nest, on Express or Fastify. It runs after Nest's guards. Create the app with `rawBody: true` to
 * have the raw bytes compared.
 *
 * @example
 * \@UseInterceptors(idempotent<SignedRequest>(guard, { tenant: (request) => request.partner.id }))
 */
export function idempotent<Request extends object>(guard: Guard, options: IdempotentOptions<Request>): NestInterceptor {
  const guarded = guarding(guard, options)
  const isExempt = guard.route({ mode: options.mode }).modes.usual === 'exempt'
  const interceptor: NestInterceptor = {
    intercept(context, next) {
      const last = lastWrapperOf(context)
      if (!last && !isExempt) refuseOwnInterceptors(context)
      return (last ?? interceptor) === interceptor ? guarded(context, next) : next.handle()
    },
  }
  return asWrapper(interceptor)
}

/** A global interceptor runs before a route's own, so a replay would pass by any check among them. */
function refuseOwnInterceptors(context: ExecutionContext): void {
  if (context.getType() !== 'http') return
  const request = context.switchToHttp().getRequest<PlatformRequest & { method: string }>()
  if (isSafeMethod(request.method) || [context.getClass(), context.getHandler()].flatMap(interceptorsOf).length === 0)
    return
  throw new Error(
    `unavez refuses ${request.method} ${patternOf(request)}, because a replay by a global interceptor would skip the route's own. ` +
      "Use IdempotencyModule's everyRoute and declare them with beforeReplay(), or give the route its own idempotent().",
  )
}

/** Of the wrappers on a route's controller and on its method, the last one guards it. */
export function lastWrapperOf(context: ExecutionContext): unknown {
  return (
    interceptorsOf(context.getHandler()).findLast(isWrapper) ?? interceptorsOf(context.getClass()).findLast(isWrapper)
  )
}

export function interceptorsOf(target: object): readonly unknown[] {
  return (metadataOf(INTERCEPTORS, target) as unknown[] | undefined) ?? []
}

export function patternOf(request: PlatformRequest): string | undefined {
  return request.routeOptions?.url ?? request.route?.path
}

export function guarding<Request extends object>(
  guard: Guard,
  options: RouteOptions<Request>,
): NestInterceptor['intercept'] {
  const begin = prepare(guard, options)
  return async (context, next) => {
    if (context.getType() !== 'http')
      throw new TypeError('idempotent() guards HTTP routes. For messages, use createOnce.')
    const request = context.switchToHttp().getRequest<Request & PlatformRequest>()
    const response = context.switchToHttp().getResponse<ServerResponse | FastifyReply>()
    const raw = request.raw ?? (request as unknown as IncomingMessage)
    const res = 'raw' in response ? response.raw : response
    if (isSafeMethod(raw.method)) return next.handle()

    const translated = new NodeRequest(raw, parsedOrCopied(raw, request), request.originalUrl, res)
    const run = await begin(request, translated, patternOf(request))
    if (run instanceof Pass) return next.handle()
    if (run instanceof Run) {
      if (mayStart(run, res)) {
        const held = 'raw' in response ? new SharedReply(run, response) : new SharedResponse(run, res)
        return new NestCall(held, context).observe(next)
      }
    } else if ('raw' in response) sendReply(response, run)
    else send(response, run)

    // Nest sends whatever an interceptor yields, and the answer has gone already.
    await finished(res).catch(() => {})
    for (const method of ['send', 'json', 'redirect', 'render']) Object.assign(response, { [method]: () => response })
    return of(undefined)
  }
}

type Method = (...args: unknown[]) => unknown
/** What Express's response and Fastify's reply have between them. */
type PlatformResponse = { send(body?: unknown): unknown; json?(body: unknown): unknown }

const calls = new WeakMap<Speakers, NestCall>()
/** For each method, how many calls are running that could not be tied to a request. */
const unseenCalls = new WeakMap<object, number>()

/** One guarded request on its way through Nest's inner interceptors, its pipes and the controller's method. */
class NestCall {
  private readonly response: PlatformResponse
  private readonly interceptors: Speaker
  private controller: Speaker | undefined
  /** Whether the controller takes `@Res()` and writes the answer itself. */
  private writesItself = false
  /** Whether the interceptors inside the guard have given their value or error. */
  private hasResult = false

  constructor(
    private readonly held: SharedResponse,
    private readonly context: ExecutionContext,
  ) {
    this.response = context.switchToHttp().getResponse()
    this.interceptors = held.speakers.add()
    calls.set(held.speakers, this)
    watchCalls(context.getHandler() as Method)
  }

  /** The work is never unsubscribed from: an outer timeout or a hang-up must not lose its result. */
  observe(next: CallHandler): Observable<unknown> {
    return new Observable((outer) => {
      let last: unknown
      this.interceptors.run(() =>
        next.handle().subscribe({
          // Nest sends only the last value.
          next: (value) => {
            last = value
          },
          complete: () => this.onValue(outer, last),
          error: (error) => void this.onError(outer, error),
        }),
      )
    })
  }

  get awaitsController(): boolean {
    return this.controller === undefined
  }

  /** Calls the controller's method, and notes what it says before any interceptor can change that. */
  callController(method: Method, instance: unknown, args: unknown[]): unknown {
    // An interceptor has answered while a pipe was still busy, and that may have freed the key.
    if (this.hasResult) throw new Error('unavez did not call this controller, because its request had been answered')
    const speaker = this.held.speakers.add()
    this.controller = speaker
    const passesThrough = metadataOf('__responsePassthrough__', this.context.getClass(), method.name)
    const http = this.context.switchToHttp()
    const next = http.getNext<Method | undefined>()
    const takesNext = next !== undefined && args.includes(next)
    this.writesItself = (args.includes(this.response) || takesNext) && !passesThrough
    const ownArgs = args.map((argument) => {
      if (argument === this.response) return speaker.view(this.response)
      return takesNext && argument === next ? this.leavingBy(next) : argument
    })
    // Express's `render`, `sendFile` and `format` pass their errors to `request.next`.
    const request = http.getRequest<{ next?: Method }>()
    if (request.next) request.next = this.leavingBy(request.next)
    try {
      return this.follow(
        speaker,
        speaker.run(() => Reflect.apply(method, instance, ownArgs)),
      )
    } catch (error) {
      this.controllerThrew(speaker, error)
      throw error
    }
  }

  /** What Express makes of a request that is passed on is not the controller's word. */
  private leavingBy(next: Method): Method {
    return (...args) => {
      this.held.authorship.answered(undefined)
      return next(...args)
    }
  }

  private follow(speaker: Speaker, result: unknown): unknown {
    const threw = (error: unknown): void => this.controllerThrew(speaker, error)
    if (isObservable(result)) {
      let last: unknown
      return result.pipe(
        tap({
          next: (value) => {
            last = value
          },
          complete: () => this.controllerReturned(speaker, last),
          error: threw,
        }),
      )
    }
    if (typeof (result as Partial<Promise<unknown>> | undefined)?.then !== 'function') {
      this.controllerReturned(speaker, result)
      return result
    }
    return Promise.resolve(result).then(
      (value) => this.follow(speaker, value),
      (error) => {
        threw(error)
        throw error
      },
    )
  }

  private controllerReturned(speaker: Speaker, value: unknown): void {
    // It may write from a callback, long after it has returned.
    if (this.writesItself) return
    speaker.isDone = true
    this.held.authorship.answered(this.held.draft.statusCode)
    if (this.hasResult) this.saveLate(value)
  }

  private controllerThrew(speaker: Speaker, error: unknown): void {
    speaker.isDone = true
    this.held.authorship.threw(error)
    if (this.hasResult) void this.held.run.fail('throw', error)
  }

  /** False if an interceptor did not wait for the controller. Its answer then goes to the real response. */
  private get isResultOfWork(): boolean {
    return this.controller?.isDone ?? true
  }

  private noteResult(): void {
    this.hasResult = true
    if (!this.controller && unseenCalls.get(this.context.getHandler())) this.held.authorship.markUncertain()
  }

  private onValue(outer: Subscriber<unknown>, value: unknown): void {
    const { held } = this
    this.noteResult()
    if (this.isResultOfWork) {
      held.authorship.answered(held.draft.statusCode)
      if (outer.closed) this.saveLate(value)
      else held.handOver()
    }
    outer.next(value)
    outer.complete()
  }

  private async onError(outer: Subscriber<unknown>, error: unknown): Promise<void> {
    const { held } = this
    this.noteResult()
    if (this.isResultOfWork) {
      await held.threw(error)
      if (outer.closed) await held.run.fail('throw', error)
      else held.handOver()
    }
    outer.error(error)
  }

  /**
   * Nest has stopped listening, so the value is written here. It decides the key but is not stored, since it has missed
   * the interceptors, which may remove private fields.
   */
  private saveLate(value: unknown): void {
    const { held } = this
    held.run.storeNoResponse()
    try {
      const response = held.speakers.add().view(this.response)
      if (value === undefined || value === null) response.send()
      else if (!response.json) response.send(value)
      else if (typeof value === 'object') response.json(value)
      else response.send(String(value))
    } catch {
      void held.run.fail('connection-lost')
    }
  }
}

/**
 * Nest has no hook between the last interceptor and the controller, and without one a timeout's error looks like the
 * controller's. It calls the method through `apply`, so the method gets its own, which only watches guarded requests.
 */
function watchCalls(method: Method): void {
  if (Object.hasOwn(method, 'apply')) return
  Object.defineProperty(method, 'apply', {
    configurable: true,
    value(instance: unknown, args: unknown[] = []): unknown {
      const speaker = Speakers.current
      const call = speaker?.depth === 0 ? calls.get(speaker.group) : undefined
      return call?.awaitsController ? call.callController(method, instance, args) : callUnseen(method, instance, args)
    },
  })
}

/** An interceptor that queues requests can lose their async context. Whose call this is cannot be known then. */
function callUnseen(method: Method, instance: unknown, args: unknown[]): unknown {
  const count = (change: number): void => void unseenCalls.set(method, (unseenCalls.get(method) ?? 0) + change)
  const result = Reflect.apply(method, instance, args)
  const done = (): void => count(-1)
  if (isObservable(result)) {
    count(1)
    return result.pipe(tap({ complete: done, error: done }))
  }
  if (result instanceof Promise) {
    count(1)
    result.then(done, done)
  }
  return result
}

/** Nest loads `reflect-metadata`. */
export function metadataOf(name: string, target: object, member?: string): unknown {
  return (Reflect as unknown as { getMetadata(...args: unknown[]): unknown }).getMetadata(name, target, member)
}
