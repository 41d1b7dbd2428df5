import type { Context, Env, MiddlewareHandler } from 'hono'
import { HonoChain } from './hono-chain.js'
import {
  type BodyReading,
  fromFetchRequest,
  type Guard,
  isSafeMethod,
  prepare,
  type RouteOptions,
  Run,
  toFetchResponse,
  unseenBody,
} from './kit/index.js'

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
    const translated = fromFetchRequest(c.req.raw, c.env, c.req.raw.bodyUsed ? () => cachedBody(c) : undefined)
    const run = await begin(c, translated, c.req.routePath)
    if (!(run instanceof Run)) {
      const answer = toFetchResponse(run)
      return c.newResponse(answer.body, answer)
    }
    // Outer middleware, such as a timeout, has answered while the key was being claimed.
    if (c.finalized) return run.cancel()
    return new HonoChain(run, c).run(next)
  }
}

/** Earlier middleware read the body through `c.req`, which keeps it. */
async function cachedBody({ req }: Context): Promise<BodyReading> {
  const [kept] = Object.keys(req.bodyCache)
  if (!kept || kept === 'formData' || kept === 'parsedBody') throw unseenBody('put what reads it after idempotent()')
  // Hono 4.0 cannot turn the form that it kept into another, so that one is asked for.
  const body: unknown = await req.bodyCache[kept as keyof typeof req.bodyCache]
  return new Uint8Array(await new Response(kept === 'json' ? JSON.stringify(body) : (body as BodyInit)).arrayBuffer())
}
