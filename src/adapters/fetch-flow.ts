import type { StoredResponse } from '../http/response.js'
import type { BodyReading, GuardedRequest } from '../http/route.js'
import type { Run } from '../http/run.js'
import { unseenBody } from './options.js'

export function translate(request: Request): GuardedRequest {
  const { pathname, search } = new URL(request.url)
  return {
    method: request.method,
    url: pathname + search,
    header: (name) => request.headers.get(name) ?? undefined,
    body: (limit) => bodyOf(request, limit),
  }
}

export function toFetchResponse({ status, headers, body }: StoredResponse): Response {
  const pairs = Object.entries(headers).flatMap(([name, value]) =>
    [value].flat().map((one): [string, string] => [name, one]),
  )
  return new Response(body.length > 0 && ![204, 205, 304].includes(status) ? (body as BufferSource) : null, {
    status,
    headers: pairs,
  })
}

/** Saves the handler's response and returns the one to send. Headers that `outer` already had are not stored. */
export async function finish(run: Run, response: Response, outer?: Headers): Promise<Response> {
  const reader = response.body?.getReader()
  const { bytes, whole } = await readUpTo(reader, run.responseLimit)
  const own = [...response.headers].filter(([name, value]) => outer?.get(name) !== value)
  const delivery = await run.finish({ status: response.status, headers: Object.fromEntries(own), body: bytes })
  if ('instead' in delivery) return toFetchResponse(delivery.instead)

  const headers = new Headers(response.headers)
  headers.delete('idempotency-outcome')
  for (const name in delivery.headers) headers.set(name, `${delivery.headers[name]}`)
  const body = !reader ? null : whole ? (bytes as BufferSource) : resume(bytes, reader)
  return new Response(body, { status: response.status, statusText: response.statusText, headers })
}

async function bodyOf(request: Request, limit: number): Promise<BodyReading> {
  if (request.bodyUsed) throw unseenBody('read a clone of the request before idempotent()')
  const reader = request.clone().body?.getReader()
  try {
    const { bytes, whole } = await readUpTo(reader, limit)
    return whole ? bytes : 'too-large'
  } catch {
    return 'incomplete'
  }
}

type Reader = ReadableStreamDefaultReader<Uint8Array>

async function readUpTo(reader: Reader | undefined, limit: number): Promise<{ bytes: Buffer; whole: boolean }> {
  const chunks: Uint8Array[] = []
  let size = 0
  while (reader && size <= limit) {
    const { done, value } = await reader.read()
    if (done) break
    const chunk = Buffer.from(value)
    chunks.push(chunk)
    size += chunk.length
  }
  return { bytes: Buffer.concat(chunks), whole: size <= limit }
}

function resume(head: Uint8Array, reader: Reader): ReadableStream<Uint8Array> {
  return new ReadableStream({
    start: (controller) => controller.enqueue(head),
    async pull(controller) {
      const { done, value } = await reader.read()
      if (done) controller.close()
      else controller.enqueue(value)
    },
    cancel: (reason) => reader.cancel(reason),
  })
}
