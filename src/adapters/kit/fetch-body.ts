import { nextTurn } from '../../fingerprint/paced.js'
import { Intake, type MakeRoom } from '../../http/memory/collector.js'
import type { BodyReading } from '../../http/route.js'
import { unseenBody } from './prepare.js'

export type Reader = ReadableStreamDefaultReader<Uint8Array>

/** Reading so many takes a few milliseconds. */
const CHUNKS_IN_A_TURN = 512

/** A queued chunk costs a few hundred bytes, which is more than its content if that is smaller than this. */
const TINY_BYTES = 256

/** Reads a clone, so that the handler can still read the request. */
export async function bodyOf(
  request: Request,
  limit: number,
  makeRoom: MakeRoom,
  runsAnyway: boolean,
): Promise<BodyReading> {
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
export async function readInto(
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
export function resume(head: Uint8Array, reader: Reader): ReadableStream<Uint8Array> {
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
