import type { IncomingMessage, ServerResponse } from 'node:http'
import { finished } from 'node:stream/promises'
import type { NestInterceptor } from '@nestjs/common'
import type { FastifyReply } from 'fastify'
import { catchError, of, tap } from 'rxjs'
import type { Guard } from '../http/guard.js'
import { Run } from '../http/run.js'
import { sendReply } from './fastify-reply.js'
import { hold } from './node-flow.js'
import { NodeRequest, type Parsed } from './node-request.js'
import { send } from './node-response.js'
import { isSafeMethod, prepare, type RouteOptions } from './options.js'

/** What the requests of Nest's two platforms have between them. */
interface PlatformRequest extends Parsed {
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
export function idempotent<Request extends object>(guard: Guard, options: RouteOptions<Request>): NestInterceptor {
  const begin = prepare(guard, options)
  return {
    async intercept(context, next) {
      if (context.getType() !== 'http')
        throw new TypeError('idempotent() guards HTTP routes. For messages, use createOnce.')
      const request = context.switchToHttp().getRequest<Request & PlatformRequest>()
      const response = context.switchToHttp().getResponse<ServerResponse | FastifyReply>()
      const raw = request.raw ?? (request as unknown as IncomingMessage)
      const res = 'raw' in response ? response.raw : response
      if (isSafeMethod(raw.method)) return next.handle()

      const pattern = request.routeOptions?.url ?? request.route?.path
      const step = await begin(request, new NodeRequest(raw, request, request.originalUrl), pattern)
      if (step instanceof Run) {
        const held = hold(step, request, res, response.getHeaders())
        if (held) {
          const seen = catchError((error) => held.threw(error).then(() => Promise.reject(error)))
          // Outer interceptors come next, and what they throw is out of sight.
          const leave = (): void => step.lostSight(res.statusCode)
          return next.handle().pipe(seen, tap({ next: leave, unsubscribe: leave }))
        }
      } else if ('raw' in response) sendReply(response, step)
      else send(response, step)

      // Nest sends whatever an interceptor yields, and the answer has gone already.
      await finished(res).catch(() => {})
      for (const method of ['send', 'json', 'redirect', 'render']) Object.assign(response, { [method]: () => response })
      return of(undefined)
    },
  }
}
