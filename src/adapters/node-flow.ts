import type { ServerResponse } from 'node:http'
import { OPERATION } from '../http/guard.js'
import type { Run } from '../http/run.js'
import { HeldResponse, type OuterHeaders } from './node-response.js'

/**
 * Readies a run for its handler, which will pass `request` to `operationOf`. Undefined if the handler must not start
 * after all.
 */
export function hold(
  run: Run,
  request: object,
  res: ServerResponse,
  outerHeaders: OuterHeaders,
): HeldResponse | undefined {
  // Outer middleware, such as a timeout, has answered while the key was being claimed.
  if (res.headersSent) {
    void run.cancel()
    return undefined
  }
  ;(request as { [OPERATION]?: unknown })[OPERATION] = run.operation
  return new HeldResponse(res, run, outerHeaders)
}

/** A router or an app renders its own errors, so a throw after the payment could pass for a clear rejection. */
export function checkHandler(handler: unknown): void {
  if (typeof handler !== 'function') throw new TypeError('idempotent() takes the handler to guard, after its options')
  if ('handle' in handler)
    throw new TypeError('idempotent() cannot see the errors inside a router or an app: wrap each handler')
}
