import type { IncomingMessage, ServerResponse } from 'node:http'
import { deliberateStatusOf } from '../http/author.js'
import type { Guard } from '../http/guard.js'
import { Run } from '../http/run.js'
import { checkHandler, hold } from './node-flow.js'
import { NodeRequest, type Parsed } from './node-request.js'
import { type HeldResponse, send } from './node-response.js'
import { isSafeMethod, prepare, type RouteOptions } from './options.js'

export interface NodeOptions<Req, Res> extends RouteOptions<Req> {
  /** Answers an error of the handler or a hook. Default: 500, and the error's stack frames on standard error. */
  readonly onError?: (error: unknown, req: Req, res: Res) => void
}

/**
 * Guards a `node:http` handler, which still reads the body from `req`.
 *
 * @example
 * createServer(idempotent(guard, { tenant: (req) => accountOf(req) }, pay))
 */
export function idempotent<Req extends IncomingMessage, Res extends ServerResponse>(
  guard: Guard,
  options: NodeOptions<Req, Res>,
  handler: (req: Req, res: Res) => unknown,
): (req: Req, res: Res) => Promise<void> {
  const begin = prepare(guard, options)
  checkHandler(handler)
  return async (req, res) => {
    let held: HeldResponse | undefined
    try {
      if (!isSafeMethod(req.method)) {
        const step = await begin(req, new NodeRequest(req, req as Parsed, req.url))
        if (!(step instanceof Run)) return send(res, step)
        held = hold(step, req, res, res.getHeaders())
        if (!held) return
      }
      await handler(req, res)
    } catch (error) {
      await held?.threw(error)
      ;(options.onError ?? answerError)(error, req, res)
    }
  }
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
