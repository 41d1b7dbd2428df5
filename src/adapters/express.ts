import type { NextFunction, Request, RequestHandler } from 'express'
import type { Guard } from '../http/guard.js'
import { Run } from '../http/run.js'
import { checkHandler, hold } from './node-flow.js'
import { NodeRequest } from './node-request.js'
import { send } from './node-response.js'
import { isSafeMethod, prepare, type RouteOptions } from './options.js'

/**
 * Guards an Express 4 or 5 handler. It wraps the handler because middleware cannot see a throw, only the status that
 * Express makes of it. A body parser may come before, or inside to have the raw bytes compared.
 *
 * @example
 * app.post('/payouts', authenticate, idempotent(guard, { tenant: (req) => req.partner.id }, express.json(), pay))
 */
export function idempotent<Params = Request['params']>(
  guard: Guard,
  options: RouteOptions<Request<Params>>,
  ...handlers: [RequestHandler<Params>, ...RequestHandler<Params>[]]
): RequestHandler<Params> {
  const begin = prepare(guard, options)
  for (const handler of handlers.length > 0 ? handlers : [undefined]) checkHandler(handler)

  return (req, res, next) => {
    const runFrom = (index: number, leave: (error: unknown) => void): void => {
      const handler = handlers[index]
      const onward = (error?: unknown): void => (error ? leave(error) : runFrom(index + 1, leave))
      if (!handler) leave(undefined)
      else
        (async () => handler(req, res, onward))().catch((error) =>
          leave(error || new Error('The handler threw nothing')),
        )
    }
    if (isSafeMethod(req.method)) return runFrom(0, next)

    begin(req, new NodeRequest(req, req, req.originalUrl), req.route && `${req.route.path}`)
      .then((step) => {
        if (!(step instanceof Run)) return send(res, step)
        const held = hold(step, req, res, res.getHeaders())
        if (!held) return
        const leaveBy =
          (onward: NextFunction) =>
          (error?: unknown): void => {
            if (error && error !== 'route' && error !== 'router')
              return void held.threw(error).then(() => onward(error))
            step.lostSight()
            onward(error)
          }
        // `render`, `sendFile` and `format` report there, with statuses that the handler never chose.
        const leaveByRequest = leaveBy(req.next ?? next)
        req.next = (error) => {
          step.lostSight()
          leaveByRequest(error)
        }
        runFrom(0, leaveBy(next))
      })
      .catch(next)
  }
}
