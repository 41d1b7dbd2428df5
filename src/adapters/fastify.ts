import type {
  FastifyInstance,
  FastifyReply,
  FastifyRequest,
  preParsingHookHandler,
  RouteGenericInterface,
  RouteShorthandOptions,
} from 'fastify'
import { HOOK_NAME, watchRoutes } from './fastify-app.js'
import { type HeldReply, holdReply, sendError, sendReply } from './fastify-reply.js'
import {
  AppGuard,
  type AppOptions,
  asWrapper,
  BodyCopy,
  checkHandlers,
  chunkPacer,
  type Guard,
  type InTransaction,
  isSafeMethod,
  isWrapper,
  mayStart,
  NodeRequest,
  Pass,
  prepare,
  type RouteOptions,
  Run,
  type StoredResponse,
} from './kit/index.js'

export { beforeReplay } from './kit/index.js'

export type IdempotentOptions<Types extends RouteGenericInterface = RouteGenericInterface> = RouteOptions<
  FastifyRequest<Types>
>
export type GuardRoutesOptions = AppOptions<FastifyRequest>

/** An instance's type depends on its server, its logger and its type provider. */
type AnyFastify = Record<'addHook' | 'register', unknown>
type Handler<Types extends RouteGenericInterface, Mark = unknown> = (
  request: FastifyRequest<Types> & Mark,
  reply: FastifyReply<Types>,
) => unknown
type Route<Types extends RouteGenericInterface, Mark = unknown> = RouteShorthandOptions & {
  handler: Handler<Types, Mark>
}
type Guarded = RouteShorthandOptions & { handler: (request: FastifyRequest, reply: FastifyReply) => Promise<unknown> }

/** What one request's hooks leave for each other. */
class Notes {
  held: HeldReply | undefined
  answer: StoredResponse | undefined

  constructor(readonly body: BodyCopy) {}
}

const NOTES = Symbol('unavez.notes')
type Noted = { [NOTES]?: Notes }

function notingHook(limit: number): preParsingHookHandler {
  const hook: preParsingHookHandler = (request, _reply, payload, done) => {
    const pace = request.raw.headers['transfer-encoding'] ? chunkPacer(request.raw) : undefined
    ;(request as Noted)[NOTES] = new Notes(new BodyCopy(payload, limit, pace))
    done(null, payload)
  }
  return Object.defineProperty(hook, 'name', { value: HOOK_NAME })
}

/**
 * Guards the handler of each route of an app or a plug-in, and of the plug-ins inside it, whenever they were added. A
 * route is refused unless its own earlier hooks are declared with `beforeReplay`, or it has its own `idempotent()`.
 *
 * @example
 * guardRoutes(app, guard, { tenant: (request) => request.partner.id, skip: ['POST /login', '/webhooks/*'] })
 */
export function guardRoutes(app: AnyFastify, guard: Guard, options: GuardRoutesOptions): void {
  watchRoutes(app as FastifyInstance, new AppGuard(guard, options), (nearest, route) =>
    idempotent(nearest.guard, nearest.options, route),
  )
}

/**
 * Guards a Fastify route. Give it the handler, or the route's options with their `handler`. The key is claimed after
 * every `preHandler`, so after authentication.
 *
 * @example
 * app.post('/payouts', idempotent(guard, { tenant: (request) => request.partner.id }, { preHandler: auth, handler }))
 */
export function idempotent<Types extends RouteGenericInterface = RouteGenericInterface>(
  guard: Guard,
  options: IdempotentOptions<Types> & { readonly transaction: true },
  route: Handler<Types, InTransaction> | Route<Types, InTransaction>,
): Guarded
export function idempotent<Types extends RouteGenericInterface = RouteGenericInterface>(
  guard: Guard,
  options: IdempotentOptions<Types>,
  route: Handler<Types> | Route<Types>,
): Guarded
export function idempotent<Types extends RouteGenericInterface = RouteGenericInterface>(
  guard: Guard,
  options: IdempotentOptions<Types>,
  markedRoute: Handler<Types, InTransaction> | Route<Types, InTransaction>,
): Guarded {
  const route = markedRoute as Handler<Types> | Route<Types>
  const begin = prepare(guard, options)
  const {
    handler,
    preParsing = [],
    onError = [],
    onSend = [],
    ...rest
  } = typeof route === 'function' ? { handler: route } : route
  const { requestBytes } = guard.limits
  checkHandlers([handler])
  if (isWrapper(handler)) return route as Guarded

  function runUnguarded(server: unknown, request: FastifyRequest<Types>, reply: FastifyReply): unknown {
    const result = handler.call(server, request, reply as FastifyReply<Types>)
    return result === undefined ? reply : result
  }

  const guarded: Guarded = {
    ...rest,
    preParsing: [...[preParsing].flat(), notingHook(requestBytes)],
    onError: [
      (request, reply, error, done) => {
        const held = (request as Noted)[NOTES]?.held
        if (held?.reply === reply) held.authorship.threw(error)
        done()
      },
      ...[onError].flat(),
    ],
    onSend: [
      ...[onSend].flat(),
      (request, reply, payload, done) => {
        const { answer, held } = (request as Noted)[NOTES] ?? {}
        // The handler's answer left while somebody else's was in the hooks. Node would throw at a second one.
        if (held && held.reply !== reply && reply.raw.headersSent) return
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
      if (isSafeMethod(request.method)) return runUnguarded(this, request, reply)

      const translated = new NodeRequest(request.raw, notes.body.whole ?? request, request.originalUrl, reply.raw)
      notes.body.drop()
      const run = await begin(request, translated, request.routeOptions.url)
      if (run instanceof Pass) return runUnguarded(this, request, reply)
      if (!(run instanceof Run)) {
        notes.answer = run
        return sendReply(reply, run)
      }
      if (!mayStart(run, reply.raw)) return reply
      const held = holdReply(run, reply)
      notes.held = held
      void held.asHandler(() => answerWith(held, () => handler.call(this, request, held.reply as FastifyReply<Types>)))
      await held.delivered
      // Fastify would send an empty body if this resolved before the real reply had been written.
      return reply.raw.headersSent ? undefined : reply
    },
  }
  asWrapper(guarded.handler)
  return guarded
}

/** Does with the handler's result what Fastify would, but on the handler's own reply. */
async function answerWith(held: HeldReply, callHandler: () => unknown): Promise<void> {
  const { reply, authorship } = held
  const hasAnswered = (): boolean => authorship.isGiven || reply.sent || reply.raw.headersSent
  try {
    const result = callHandler()
    // A plain function that returns nothing will answer later. An async one has answered, or means an empty body.
    if (result === undefined || result === reply) return
    const value = await result
    if (hasAnswered()) return
    // The handler may have answered through a reply that it got elsewhere, so an empty body would be a guess.
    if (value === undefined && held.isOvertaken) await held.run.fail('connection-lost')
    else reply.send(value)
  } catch (error) {
    const tooLate = reply.sent || reply.raw.headersSent
    await held.threw(error)
    if (tooLate) reply.log.error({ err: error }, 'The handler threw once it had begun to answer')
    else sendError(reply, error)
  }
}
