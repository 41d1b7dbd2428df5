import type { IncomingMessage, ServerResponse } from 'node:http'
import {
  asWrapper,
  checkHandlers,
  deliberateStatusOf,
  type Guard,
  type InTransaction,
  isSafeMethod,
  isWrapper,
  mayStart,
  NodeRequest,
  OwnResponse,
  type Parsed,
  Pass,
  prepare,
  type RouteOptions,
  Run,
  send,
} from './kit/index.js'

export interface IdempotentOptions<Req = IncomingMessage, Res = ServerResponse> extends RouteOptions<Req> {
  /** Answers an error of the handler or a hook. Default: 500, and the error's stack frames on standard error. */
  readonly onError?: (error: unknown, req: Req, res: Res) => void
}

export type { IdempotentOptions as NodeOptions }

/**
 * Guards a `node:http` handler, which still reads the body from `req`.
 *
 * @example
 * createServer(idempotent(guard, { tenant: (req) => accountOf(req) }, pay))
 */
export function idempotent<Req extends IncomingMessage, Res extends ServerResponse>(
  guard: Guard,
  options: IdempotentOptions<Req, Res> & { readonly transaction: true },
  handler: (req: Req & InTransaction, res: Res) => unknown,
): (req: Req, res: Res) => Promise<void>
export function idempotent<Req extends IncomingMessage, Res extends ServerResponse>(
  guard: Guard,
  options: IdempotentOptions<Req, Res>,
  handler: (req: Req, res: Res) => unknown,
): (req: Req, res: Res) => Promise<void>
export function idempotent<Req extends IncomingMessage, Res extends ServerResponse>(
  guard: Guard,
  options: IdempotentOptions<Req, Res>,
  handler: (req: Req, res: Res) => unknown,
): (req: Req, res: Res) => Promise<void> {
  const { onError = answerError, ...routeOptions } = options ?? {}
  const begin = prepare(guard, routeOptions)
  checkHandlers([handler])
  // Koa's callback has no mark but its source. It turns a throw into a status, which could then free the key.
  if (String(handler).includes('this.createContext(')) {
    throw new TypeError('idempotent() cannot see the errors inside a Koa app: guard each handler with unavez/koa')
  }
  if (isWrapper(handler)) return handler as (req: Req, res: Res) => Promise<void>

  async function runGuarded(held: OwnResponse, req: Req, res: Res): Promise<void> {
    try {
      await handler(req, res)
    } catch (error) {
      await held.threw(error)
      onError(error, req, res)
    }
  }

  return asWrapper(async (req, res) => {
    let run: Run
    try {
      if (isSafeMethod(req.method)) return void (await handler(req, res))
      const begun = await begin(req, new NodeRequest(req, req as Parsed, req.url, res))
      if (begun instanceof Pass) return void (await handler(req, res))
      if (!(begun instanceof Run)) return send(res, begun)
      run = begun
    } catch (error) {
      return onError(error, req, res)
    }
    if (!mayStart(run, res)) return
    const held = new OwnResponse(run, res)
    const speaker = held.speakers.add()
    const own = held.responseFor(speaker) as Res
    await speaker.run(() => runGuarded(held, req, own))
  })
}

function answerError(error: unknown, _req: IncomingMessage, res: ServerResponse): void {
  const status = deliberateStatusOf(error) ?? 500
  // A message may quote the request, so only the frames are shown, unless the error is our own advice.
  if (status >= 500 && error instanceof Error) {
    console.error(error.message.startsWith('unavez ') ? error.stack : error.stack?.replace(error.message, '…'))
  }
  if (res.headersSent) return void (res.writableEnded || res.destroy())
  for (const name of ['content-length', 'content-type', 'content-encoding']) res.removeHeader(name)
  res.writeHead(status).end()
}
