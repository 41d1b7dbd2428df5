import type { IncomingMessage, ServerResponse } from 'node:http'
import { finished } from 'node:stream/promises'
import type { ExecutionContext, NestInterceptor } from '@nestjs/common'
import type { FastifyReply } from 'fastify'
import { of } from 'rxjs'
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
  parsedOrOverheard,
  prepare,
  type RouteOptions,
  Run,
  SharedResponse,
  send,
} from './kit/index.js'
import { metadataOf, NestCall } from './nest-call.js'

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

    const translated = new NodeRequest(raw, parsedOrOverheard(raw, request), request.originalUrl, res)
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
