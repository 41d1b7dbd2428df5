import type { Context, Env, MiddlewareHandler } from 'hono'
import { type Guard, OPERATION } from '../http/guard.js'
import type { BodyReading } from '../http/route.js'
import { Run } from '../http/run.js'
import { finish, toFetchResponse, translate } from './fetch-flow.js'
import { isSafeMethod, prepare, type RouteOptions, unseenBody } from './options.js'

/**
 * Hono middleware. The handler's operation is `guard.operationOf(c)`.
 *
 * @example
 * app.post('/payouts', authenticate, idempotent(guard, { tenant: (c) => c.get('partnerId') }), pay)
 */
// biome-ignore lint/suspicious/noExplicitAny: Hono's own default, so that any app's variables can be read
export function idempotent<E extends Env = any>(guard: Guard, options: RouteOptions<Context<E>>): MiddlewareHandler<E> {
  const begin = prepare(guard, options)
  return async (c, next) => {
    if (isSafeMethod(c.req.method)) return next()
    const translated = translate(c.req.raw)
    const step = await begin(
      c,
      c.req.raw.bodyUsed ? { ...translated, body: () => cachedBody(c) } : translated,
      c.req.routePath,
    )
    if (!(step instanceof Run)) {
      const answer = toFetchResponse(step)
      return c.newResponse(answer.body, answer)
    }
    Object.assign(c, { [OPERATION]: step.operation })
    try {
      const outer = c.newResponse(null).headers
      await next()
      if (c.error) step.threw(c.error)
      const response = await finish(step, c.res, outer)
      // Setting `res` over an earlier one would merge their headers.
      c.res = undefined
      c.res = response
      return response
    } catch (error) {
      await step.fail('throw')
      throw error
    }
  }
}

/** Earlier middleware read the body through `c.req`, which keeps it. */
async function cachedBody({ req }: Context): Promise<BodyReading> {
  const [kept] = Object.keys(req.bodyCache)
  if (!kept || kept === 'formData' || kept === 'parsedBody') throw unseenBody('put what reads it after idempotent()')
  return new Uint8Array(await req.arrayBuffer())
}
