/** Translates the Fetch API's `Request` and `Response`. */
import type { ServerResponse } from 'node:http'
import { nextTurn } from '../../fingerprint/paced.js'
import { Intake, type MakeRoom } from '../../http/memory/collector.js'
import type { ResponseHeaders, StoredResponse } from '../../http/response.js'
import type { BodyReading, GuardedRequest } from '../../http/route.js'
import type { Author } from '../../http/run/outcome.js'
import type { Delivery, Run } from '../../http/run/run.js'
import { wasReset } from './node-request.js'
import { unseenBody } from './prepare.js'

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

type Reader = ReadableStreamDefaultReader<Uint8Array>

/** Reading so many takes a few milliseconds. */
const CHUNKS_IN_A_TURN = 512

/** A queued chunk costs a few hundred bytes, which is more than its content if that is smaller than this. */
const TINY_BYTES = 256

/** Reads a clone, so that the handler can still read the request. */
async function bodyOf(request: Request, limit: number, makeRoom: MakeRoom, runsAnyway: boolean): Promise<BodyReading> {
  if (request.bodyUsed) throw unseenBody('read a clone of the request before idempotent()')
  const intake = new Intake(request.headers.get('content-length'), limit, makeRoom)
  const reader = request.clone().body?.getReader()
  let isDrained = false
  try {
    const reading = await readInto(intake, reader, (chunks) => {
      if (isDrained || intake.size > chunks * TINY_BYTES) return
      // The request keeps every chunk that its clone has read. It is given the body in one piece instead.
      isDrained = true
      request.body?.cancel().catch(() => {})
    })
    if (reading !== 'whole') {
      if (runsAnyway && reader && isDrained) lendBody(request, resume(intake.take(), reader))
      // Or the clone would keep all that the handler reads.
      else if (runsAnyway) reader?.cancel().catch(() => {})
      return reading
    }
  } catch {
    return 'incomplete'
  }
  const bytes = intake.take()
  if (isDrained) lendBody(request, bytes as BufferSource)
  return bytes
}

/** `onTurn` hears the number of chunks, each time that other requests get a turn. */
async function readInto(
  intake: Intake,
  reader: Reader | undefined,
  onTurn?: (chunks: number) => void,
): Promise<'whole' | 'too-large' | 'busy'> {
  for (let chunks = 1; reader; chunks++) {
    const { done, value } = await reader.read()
    if (done) break
    intake.add(Buffer.from(value))
    if (intake.isTooLarge) return 'too-large'
    const room = intake.mayGoOn()
    if (room !== true && !(await room)) return 'busy'
    if (chunks % CHUNKS_IN_A_TURN > 0) continue
    onTurn?.(chunks)
    await nextTurn()
  }
  return 'whole'
}

/** The bytes that have been read, and then the rest. */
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

function lendBody(request: Request, body: BodyInit): void {
  const lender = new Request(request.url, {
    method: 'POST',
    headers: request.headers,
    body,
    duplex: 'half',
  } as RequestInit)
  for (const name of ['arrayBuffer', 'blob', 'bytes', 'formData', 'json', 'text'] as const) {
    Object.defineProperty(request, name, { configurable: true, value: () => lender[name]() })
  }
  for (const name of ['body', 'bodyUsed'] as const) {
    Object.defineProperty(request, name, { configurable: true, get: () => lender[name] })
  }
  const clone = (): Request => new Request(lender.clone(), { method: request.method })
  Object.defineProperty(request, 'clone', { configurable: true, value: clone })
}

/** A body that is all there comes in a chunk or two. */
const MOST_READY_CHUNKS = 16

type Reading = Awaited<ReturnType<Reader['read']>>

/**
 * The body of an observed response, which leaves as it is made. `finish` gets its copy just before it ends. A body
 * that is all there stays in one piece, so that the server still states its length.
 */
async function tapped(run: Run, reader: Reader, finish: (body: Uint8Array) => Promise<unknown>): Promise<BodyInit> {
  const copy = run.copy()
  const read = async (): Promise<Reading> => {
    const reading = await reader.read().catch(async (error) => {
      await run.fail('throw', error)
      throw error
    })
    if (reading.value) copy.add(Buffer.from(reading.value))
    return reading
  }

  const ready: Uint8Array[] = []
  const turn = nextTurn()
  let next = read()
  while (ready.length < MOST_READY_CHUNKS) {
    // A failure is left to the stream, where the caller would have met it with no guard.
    const reading = await Promise.race([next.catch(() => undefined), turn])
    if (!reading) break
    if (reading.done) return finish(copy.take()).then(() => Buffer.concat(ready) as BufferSource)
    ready.push(reading.value)
    next = read()
  }

  let isCancelled = false
  next.catch(() => {})
  return new ReadableStream({
    start(controller) {
      for (const chunk of ready) controller.enqueue(chunk)
    },
    async pull(controller) {
      const { done, value } = await next
      if (isCancelled) return
      if (done) return finish(copy.take()).then(() => void (isCancelled || controller.close()))
      controller.enqueue(value)
      next = read()
      next.catch(() => {})
    },
    async cancel(reason) {
      isCancelled = true
      await Promise.all([run.fail('connection-lost'), reader.cancel(reason)])
    },
  })
}
