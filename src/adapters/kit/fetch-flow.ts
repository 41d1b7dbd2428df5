import type { ServerResponse } from 'node:http'
import type { MakeRoom } from '../../http/memory/collector.js'
import type { ResponseHeaders, StoredResponse } from '../../http/response.js'
import type { BodyReading, GuardedRequest } from '../../http/route.js'
import type { Author } from '../../http/run/outcome.js'
import type { Delivery, Run } from '../../http/run/run.js'
import { bodyOf, readInto, resume } from './fetch-body.js'
import { tapped } from './fetch-tap.js'
import { wasReset } from './node-request.js'

/**
 * `bindings` is what the server passes beside the request: on Node, `@hono/node-server` puts Node's own request there.
 * `readBody` is for a body that the framework has read and kept.
 */
export function fromFetchRequest(
  request: Request,
  bindings?: unknown,
  readBody = (limit: number, makeRoom: MakeRoom, runsAnyway: boolean): Promise<BodyReading> =>
    bodyOf(request, limit, makeRoom, runsAnyway),
): GuardedRequest {
  const { pathname, search } = new URL(request.url)
  return {
    method: request.method,
    url: pathname + search,
    res: (bindings as { outgoing?: ServerResponse } | undefined)?.outgoing,
    header: (name) => request.headers.get(name) ?? undefined,
    async body(limit, makeRoom, runsAnyway) {
      const body = await readBody(limit, makeRoom, runsAnyway)
      // Its handler will run whether or not the caller has left, so a body that is surely whole is recorded.
      if (runsAnyway && body instanceof Uint8Array && `${body.length}` === request.headers.get('content-length'))
        return body
      // A body that was cut short may have ended with no error.
      const callerLeft = request.signal.aborted || wasReset((bindings as { incoming?: unknown } | undefined)?.incoming)
      return callerLeft ? 'incomplete' : body
    },
  }
}

/** `outer` are headers that outer middleware has set. */
export function toFetchResponse({ status, headers, body }: StoredResponse, outer?: Headers): Response {
  const pairs = Object.entries(headers).flatMap(([name, value]) =>
    [value].flat().map((one): [string, string] => [name, one]),
  )
  return new Response(body.length > 0 && ![204, 205, 304].includes(status) ? (body as BufferSource) : null, {
    status,
    headers: [...Array.from(outer ?? []).filter(([name]) => !(name in headers)), ...pairs],
  })
}

/** Saves the handler's response and returns the one to send. `outer` headers are sent with it, and not stored. */
export async function finishFetch(run: Run, response: Response, author: Author, outer?: Headers): Promise<Response> {
  const reader = response.body?.getReader()
  const own = Object.fromEntries([...response.headers].filter(([name, value]) => outer?.get(name) !== value))
  const finish = (body: Uint8Array): Promise<Delivery> =>
    run.finish({ status: response.status, headers: own, body }, author)
  const sendWith = (body: BodyInit | null, added?: ResponseHeaders): Response => {
    const headers = new Headers(response.headers)
    for (const [name, value] of outer ?? []) if (!response.headers.has(name)) headers.append(name, value)
    if (run.isGuarded) headers.delete('idempotency-outcome')
    for (const name in added) headers.set(name, `${added[name]}`)
    return new Response(body, { status: response.status, statusText: response.statusText, headers })
  }
  if (run.isObserved && reader) return sendWith(await tapped(run, reader, finish))

  const intake = run.intakeFor(response.headers.get('content-length'))
  const whole = (await readInto(intake, reader)) === 'whole'
  const bytes = intake.take()
  const delivery = await finish(bytes)
  if ('instead' in delivery) {
    if (!whole) reader?.cancel().catch(() => {})
    return toFetchResponse(delivery.instead, outer)
  }
  return sendWith(!reader ? null : whole ? (bytes as BufferSource) : resume(bytes, reader), delivery.headers)
}
