import type { IRouter, NextFunction, Request, RequestHandler, Response } from 'express'
import { patternOf, watchRoutes, wholePatternOf } from './express-app.js'
import {
  type AppOptions,
  asWrapper,
  type Begin,
  checkHandlers,
  type Guard,
  type InTransaction,
  isSafeMethod,
  isWrapper,
  mayStart,
  NodeRequest,
  needsWholePattern,
  OwnResponse,
  Pass,
  parsedOrCopied,
  prepare,
  type RouteOptions,
  RoutesGuard,
  Run,
  send,
} from './kit/index.js'

export { beforeReplay } from './kit/index.js'

export type IdempotentOptions<Req = Request> = RouteOptions<Req>
export type GuardRoutesOptions<Req = Request> = AppOptions<Req>

/**
 * Guards the last function of each route of an app or a router, of nested ones and of those that are added later too.
 * A route is refused unless its earlier functions are declared with `beforeReplay`, or it has its own `idempotent()`.
 *
 * @example
 * guardRoutes(app, guard, { tenant: (req) => req.partner.id, skip: ['POST /login', '/webhooks/*'] })
 */
export function guardRoutes(app: IRouter, guard: Guard, options: GuardRoutesOptions): void {
  watchRoutes(app, new RoutesGuard<Request, RequestHandler>(guard, options, wrap))
}

/**
 * Guards an Express 4 or 5 handler. It wraps the handler because middleware cannot see a throw, only the status that
 * Express makes of it. A body parser may come before, or inside to have the raw bytes compared.
 *
 * @example
 * app.post('/payouts', authenticate, idempotent(guard, { tenant: (req) => req.partner.id }, express.json(), pay))
 */
export function idempotent<Params, ResBody, ReqBody, Query, Locals>(
  guard: Guard,
  options: OptionsOf<Params, ResBody, ReqBody, Query, Locals> & { readonly transaction: true },
  ...handlers: OneOrMore<HandlerOf<Params, ResBody, ReqBody, Query, Locals, InTransaction>>
): WrapperOf<Params, ResBody, ReqBody, Query, Locals>
export function idempotent<Params, ResBody, ReqBody, Query, Locals>(
  guard: Guard,
  options: OptionsOf<Params, ResBody, ReqBody, Query, Locals>,
  ...handlers: OneOrMore<HandlerOf<Params, ResBody, ReqBody, Query, Locals>>
): WrapperOf<Params, ResBody, ReqBody, Query, Locals>
export function idempotent<Params = Request['params']>(
  guard: Guard,
  options: IdempotentOptions<Request<Params>>,
  ...handlers: OneOrMore<RequestHandler<Params>>
): RequestHandler<Params>
export function idempotent(
  guard: Guard,
  options: IdempotentOptions,
  ...typedHandlers: OneOrMore<(...args: never[]) => unknown>
): RequestHandler {
  const handlers = typedHandlers as OneOrMore<RequestHandler>
  const begin = prepare(guard, options)
  checkHandlers(handlers)
  if (handlers.length === 1 && isWrapper(handlers[0])) return handlers[0]
  const beginWhole: Begin<Request> = (req, translated) => begin(req, translated, wholePatternOf(req))
  return asWrapper(wrap(needsWholePattern(options) ? beginWhole : begin, handlers))
}

type Chain = readonly RequestHandler[]

function wrap(begin: Begin<Request>, handlers: Chain): RequestHandler {
  return (req, res, next) => {
    if (isSafeMethod(req.method)) return runUnguarded(handlers, req, res, next)
    begin(req, new NodeRequest(req, parsedOrCopied(req, req), req.originalUrl, res), patternOf(req))
      .then((run) => {
        if (run instanceof Pass) runUnguarded(handlers, req, res, next)
        else if (!(run instanceof Run)) send(res, run)
        else if (mayStart(run, res)) runGuarded(new OwnResponse(run, res), handlers, req, res, next)
      })
      .catch(next)
  }
}

function runUnguarded(chain: Chain, req: Request, res: Response, next: NextFunction): void {
  const [handler, ...rest] = chain
  if (!handler) next()
  else call(handler, req, res, (error) => (error ? next(error) : runUnguarded(rest, req, res, next)))
}

function runGuarded(held: OwnResponse, chain: Chain, req: Request, res: Response, next: NextFunction): void {
  const { speakers, authorship, draft } = held

  /** The request leaves the guard, for an error handler or a later route. What they write is still held. */
  async function leave(onward: NextFunction, error?: unknown): Promise<void> {
    if (error && error !== 'route' && error !== 'router') await held.threw(error)
    else authorship.answered(undefined)
    if (!held.isOvertaken) held.handOver()
    speakers.add().run(() => {
      held.noteUse()
      onward(error)
    })
  }

  function runFrom(index: number): void {
    const handler = chain[index]
    if (!handler) return void leave(next)
    // Middleware that has refused the request may have freed the key, so nothing may run after it.
    if (draft.headersSent && draft.statusCode >= 400) return
    const speaker = speakers.add()
    const onward = (error?: unknown): void => {
      // This is not the work's error: the middleware had passed the request on, as `connect-timeout` does.
      if (speaker.hasPassedOn) next(error)
      else if (error) void leave(next, error)
      else runFrom(index + 1)
    }
    // Middleware may still answer once it has passed the request on, so it cannot be given the draft.
    const own = index === chain.length - 1 ? held.responseFor(speaker) : speaker.view(res)
    speaker.run(() => call(handler, req, own as Response, onward))
  }

  // `render`, `sendFile` and `format` report there, with statuses that the handler never chose.
  const nextOfRequest = req.next ?? next
  const nextFromRequest = (error?: unknown): void => {
    if (!speakers.isWorkSpeaking) return nextOfRequest(error)
    authorship.answered(undefined)
    void leave(nextOfRequest, error)
  }
  req.next = nextFromRequest
  runFrom(0)
}

/** Express 4 does not catch a rejected promise. Under `express-async-errors`, its error comes by both ways. */
function call(handler: RequestHandler, req: Request, res: Response, onward: (error?: unknown) => void): void {
  let passed: unknown
  const next = (error?: unknown): void => {
    passed = error
    onward(error)
  }
  const run = async (): Promise<unknown> => handler(req, res, next)
  run().catch((error) => {
    if (!error || error !== passed) onward(error || new Error('The handler threw nothing'))
  })
}

// These types pass a route's parameters on to its handlers. TypeScript carries them into a call only if no type
// parameter has a default, and the handler's type is a conditional one. So these types give the defaults.

type Or<Given, Default> = unknown extends Given ? Default : Given
type Any = Request['body']
type LocalsOr<Given> = Given extends Response['locals'] ? Given : Response['locals']

type OneOrMore<Item> = [Item, ...Item[]]

type RequestOf<Params, ResBody, ReqBody, Query, Locals> = Request<
  Or<Params, Request['params']>,
  Or<ResBody, Any>,
  Or<ReqBody, Any>,
  Or<Query, Request['query']>,
  LocalsOr<Locals>
>

type OptionsOf<Params, ResBody, ReqBody, Query, Locals> = Params extends unknown
  ? RouteOptions<NoInfer<RequestOf<Params, ResBody, ReqBody, Query, Locals>>>
  : never

/** `Mark` is added to the request's type. */
type HandlerOf<Params, ResBody, ReqBody, Query, Locals, Mark = unknown> = Params extends unknown
  ? (
      req: RequestOf<Params, ResBody, ReqBody, Query, Locals> & Mark,
      res: Response<Or<ResBody, Any>, LocalsOr<Locals>>,
      next: NextFunction,
    ) => unknown
  : never

type WrapperOf<Params, ResBody, ReqBody, Query, Locals> = RequestHandler<
  Or<Params, Request['params']>,
  Or<ResBody, Any>,
  Or<ReqBody, Any>,
  Or<Query, Request['query']>,
  LocalsOr<Locals>
>
