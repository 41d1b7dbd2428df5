import type { IncomingMessage, OutgoingHttpHeader, ServerResponse } from 'node:http'
import { OPERATION } from '../http/guard.js'
import type { Run } from '../http/run.js'
import { lostItsBody } from './node-request.js'
import { HeldResponse } from './node-response.js'

/** Node's objects, under whichever framework. */
export interface Exchange {
  /** What the handler will pass to `operationOf`. */
  readonly request: object
  readonly raw: IncomingMessage
  readonly res: ServerResponse
  readonly outerHeaders: Readonly<Record<string, OutgoingHttpHeader | undefined>>
}

/** Readies a run for its handler. Undefined if the handler must not start after all. */
export function hold(run: Run, { request, raw, res, outerHeaders }: Exchange): HeldResponse | undefined {
  if (lostItsBody(raw)) {
    void run.cancel()
    res.destroy()
    return undefined
  }
  Object.assign(request, { [OPERATION]: run.operation })
  return new HeldResponse(res, run, outerHeaders)
}

/** A router or an app renders its own errors, so a throw after the payment could pass for a clear rejection. */
export function checkHandler(handler: unknown): void {
  if (typeof handler !== 'function') throw new TypeError('idempotent() takes the handler to guard, after its options')
  if ('handle' in handler)
    throw new TypeError('idempotent() cannot see the errors inside a router or an app: wrap each handler')
}
