import type { CallInit, ClientOptions, IdempotentFetch } from './call.js'
import { Call } from './call.js'
import { randomKey } from './keys.js'

export type { Attempt, CallInit, ClientOptions, IdempotentFetch, KnownResponse } from './call.js'
export { UnavailableError, UnknownOutcomeError } from './call.js'
export { keyFor } from './keys.js'

/**
 * A `fetch` that gives each call one idempotency key and retries with it. GET, HEAD and OPTIONS are signed and sent once.
 *
 * @example
 * const pay = createFetch()
 * const response = await pay(url, { method: 'POST', body, idempotencyKey: keyFor('payout', order.id) })
 */
export function createFetch(defaults: ClientOptions = {}): IdempotentFetch {
  return async (input, init = {}) => {
    const options = {
      ...defaults,
      ...Object.fromEntries(Object.entries(init).filter(([, value]) => value !== undefined)),
    } as CallInit
    if (typeof (options.inProgress ?? Boolean) !== 'function') throw new TypeError('inProgress is not a function')
    const request = new Request(input, { ...init, duplex: 'half' } as RequestInit)
    const safe = ['GET', 'HEAD', 'OPTIONS'].includes(request.method)
    const idempotencyKey = safe ? '' : keyOf(request.headers, options)
    const body = new Uint8Array(await request.arrayBuffer())
    const call = new Call(request, body, idempotencyKey, options)
    return safe ? call.sendOnce() : call.run()
  }
}

/** The caller's own key wins, whichever way it was given. */
function keyOf(headers: Headers, { header = 'Idempotency-Key', idempotencyKey }: CallInit): string {
  const given = [idempotencyKey, ...[header, 'idempotency-key', 'x-idempotency-key'].map((name) => headers.get(name))]
  const [key = randomKey(), other] = new Set(given.filter((one) => one !== undefined && one !== null))
  if (other !== undefined) throw new TypeError('This call was given two different idempotency keys')
  if (typeof key !== 'string' || ['', 'undefined', 'null'].includes(key.trim()))
    throw new TypeError(`"${key}" is not an idempotency key`)
  headers.set(header, key)
  return key
}
