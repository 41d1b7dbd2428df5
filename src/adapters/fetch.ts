import {
  asWrapper,
  finishFetch,
  fromFetchRequest,
  type Guard,
  HANDLER,
  type InTransaction,
  isSafeMethod,
  isWrapper,
  Pass,
  prepare,
  type RouteOptions,
  Run,
  segmentsIn,
  toFetchResponse,
} from './kit/index.js'

export type IdempotentOptions<Req = Request> = RouteOptions<Req>

/**
 * Guards a function from `Request` to `Response`, such as a Next.js route handler.
 *
 * @example
 * export const POST = idempotent(guard, { tenant: (request) => accountOf(request) }, pay)
 */
export function idempotent<Req extends Request, Rest extends unknown[]>(
  guard: Guard,
  options: IdempotentOptions<Req> & { readonly transaction: true },
  handler: (request: Req & InTransaction, ...rest: Rest) => Response | Promise<Response>,
): (request: Req, ...rest: Rest) => Promise<Response>
export function idempotent<Req extends Request, Rest extends unknown[]>(
  guard: Guard,
  options: IdempotentOptions<Req>,
  handler: (request: Req, ...rest: Rest) => Response | Promise<Response>,
): (request: Req, ...rest: Rest) => Promise<Response>
export function idempotent<Req extends Request, Rest extends unknown[]>(
  guard: Guard,
  options: IdempotentOptions<Req>,
  handler: (request: Req, ...rest: Rest) => Response | Promise<Response>,
): (request: Req, ...rest: Rest) => Promise<Response> {
  const begin = prepare(guard, options)
  if (isWrapper(handler)) return handler as (request: Req, ...rest: Rest) => Promise<Response>
  return asWrapper(async (request, ...rest) => {
    if (isSafeMethod(request.method)) return handler(request, ...rest)
    const pattern = options.unique === undefined ? undefined : await patternOf(request, rest[0])
    const run = await begin(request, fromFetchRequest(request, rest[0]), pattern)
    if (run instanceof Pass) return handler(request, ...rest)
    if (!(run instanceof Run)) return toFetchResponse(run)
    try {
      return await finishFetch(run, await handler(request, ...rest), HANDLER)
    } catch (error) {
      const answer = await run.fail('throw', error)
      if (answer) return toFetchResponse(answer)
      throw error
    }
  })
}

/** Next.js gives a handler its route's parameters, from which the pattern follows. Other servers have none. */
async function patternOf({ url }: Request, context: unknown): Promise<string | undefined> {
  if (typeof context !== 'object' || context === null || !('params' in context)) return undefined
  const segments = segmentsIn(new URL(url).pathname)
  let end = segments.length
  for (const [name, value] of Object.entries((await context.params) ?? {}).toReversed()) {
    const values = [value ?? []].flat()
    const at = segments.findLastIndex(
      (one, index) =>
        index + values.length <= end && [values[0], ...segmentsIn(`${values[0]}`).slice(0, 1)].includes(one),
    )
    if (at < 0) continue
    segments.splice(at, values.length, `:${name}`)
    end = at
  }
  return `/${segments.join('/')}`
}
