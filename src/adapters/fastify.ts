import type { Readable } from 'node:stream'
import type { FastifyReply, FastifyRequest, RouteGenericInterface, RouteShorthandOptions } from 'fastify'
import { joined } from '../core/bytes.js'
import type { Guard } from '../http/guard.js'
import type { StoredResponse } from '../http/response.js'
import { Run } from '../http/run.js'
import { sendReply } from './fastify-reply.js'
import { checkHandler, hold } from './node-flow.js'
import { NodeRequest } from './node-request.js'
import type { HeldResponse } from './node-response.js'
import { isSafeMethod, prepare, type RouteOptions } from './options.js'

type Handler<Types extends RouteGenericInterface> = (
  request: FastifyRequest<Types>,
  reply: FastifyReply<Types>,
) => unknown
type Route<Types extends RouteGenericInterface> = RouteShorthandOptions & { handler: Handler<Types> }

/** What one request's hooks leave for each other. */
class Notes {
  held: HeldResponse | undefined
  answer: StoredResponse | undefined
  private readonly payload: Readable | undefined
  private readonly chunks: Buffer[] = []

  constructor(payload: Readable, limit: number) {
    this.payload = payload.readableDidRead ? undefined : payload
    let size = 0
    // Unlike `on`, this does not start the flow: it only overhears the parser.
    payload.prependListener('data', (data: Buffer | string) => {
      const chunk = typeof data === 'string' ? Buffer.from(data, payload.readableEncoding ?? 'utf8') : data
      if (size <= limit) this.chunks.push(chunk)
      size += chunk.length
    })
  }

  /** Undefined unless all of it was overheard. */
  get rawBody(): Buffer | undefined {
    return this.payload?.readableEnded ? joined(this.chunks) : undefined
  }
}

const NOTES = Symbol('unavez.notes')
type Noted = { [NOTES]?: Notes }

/**
 * Guards a Fastify route. Give it the handler, or the route's options with their `handler`. The key is claimed after
 * every `preHandler`, so after authentication.
 *
 * @example
 * app.post('/payouts', idempotent(guard, { tenant: (request) => request.partner.id }, { preHandler: auth, handler }))
 */
export function idempotent<Types extends RouteGenericInterface = RouteGenericInterface>(
  guard: Guard,
  options: RouteOptions<FastifyRequest<Types>>,
  route: Handler<Types> | Route<Types>,
): RouteShorthandOptions & { handler: (request: FastifyRequest, reply: FastifyReply) => Promise<unknown> } {
  const begin = prepare(guard, options)
  const {
    handler,
    preParsing = [],
    onError = [],
    onSend = [],
    ...rest
  } = typeof route === 'function' ? { handler: route } : route
  const { requestBytes } = guard.limits
  checkHandler(handler)

  return {
    ...rest,
    preParsing: [
      ...[preParsing].flat(),
      (request, _reply, payload, done) => {
        ;(request as Noted)[NOTES] = new Notes(payload, requestBytes)
        done(null, payload)
      },
    ],
    onError: [async (request, _reply, error) => (request as Noted)[NOTES]?.held?.threw(error), ...[onError].flat()],
    onSend: [
      ...[onSend].flat(),
      (request, reply, payload, done) => {
        const answer = (request as Noted)[NOTES]?.answer
        if (!answer?.headers['idempotent-replayed'] || payload === answer.body) return done(null, payload)
        // Earlier hooks changed these bytes before they were stored, and must not change them twice.
        if (!answer.headers['content-encoding']) reply.removeHeader('content-encoding')
        done(null, answer.body.length > 0 ? answer.body : null)
      },
    ],
    async handler(untyped, reply) {
      const request = untyped as FastifyRequest<Types>
      const notes = (request as Noted)[NOTES]
      if (!notes)
        throw new Error('unavez lost its hooks on this route: pass your own hooks to idempotent(), beside `handler`')
      if (!isSafeMethod(request.method)) {
        const { rawBody } = notes
        const translated = new NodeRequest(request.raw, rawBody ? { rawBody } : request, request.originalUrl)
        const step = await begin(request, translated, request.routeOptions.url)
        if (!(step instanceof Run)) {
          notes.answer = step
          return sendReply(reply, step)
        }
        notes.held = hold(step, request, reply.raw, reply.getHeaders())
        if (!notes.held) return reply.hijack()
      }
      try {
        const result = handler.call(this, request, reply as FastifyReply<Types>)
        // A plain function that returns nothing will answer later. An async one has answered, or means an empty body.
        if (result === undefined) return reply
        const value = await result
        // What a later hook throws is not the handler's answer.
        if (value !== undefined && !(value instanceof Error)) notes.held?.run.lostSight(reply.statusCode)
        return value === undefined && !reply.raw.headersSent && !reply.sent && request.socket.destroyed
          ? reply.send()
          : value
      } catch (error) {
        await notes.held?.threw(error)
        throw error
      }
    },
  }
}
