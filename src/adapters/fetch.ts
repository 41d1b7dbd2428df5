import { type Guard, OPERATION } from '../http/guard.js'
import { Run } from '../http/run.js'
import { finish, toFetchResponse, translate } from './fetch-flow.js'
import { isSafeMethod, prepare, type RouteOptions } from './options.js'

/**
 * Guards a function from `Request` to `Response`, such as a Next.js route handler.
 *
 * @example
 * export const POST = idempotent(guard, { tenant: (request) => accountOf(request) }, pay)
 */
export function idempotent<Req extends Request, Rest extends unknown[]>(
  guard: Guard,
  options: RouteOptions<Req>,
  handler: (request: Req, ...rest: Rest) => Response | Promise<Response>,
): (request: Req, ...rest: Rest) => Promise<Response> {
  const begin = prepare(guard, options)
  return async (request, ...rest) => {
    if (isSafeMethod(request.method)) return handler(request, ...rest)
    const step = await begin(request, translate(request))
    if (!(step instanceof Run)) return toFetchResponse(step)
    Object.assign(request, { [OPERATION]: step.operation })
    try {
      return await finish(step, await handler(request, ...rest))
    } catch (error) {
      await step.fail('throw')
      throw error
    }
  }
}
