/** Reads Node's request for the flow, and leaves its body for the handler. */
import type { IncomingMessage, ServerResponse } from 'node:http'
import type { Http2ServerRequest } from 'node:http2'
import type { Socket } from 'node:net'
import type { Readable } from 'node:stream'
import { mediaTypeOf } from '../../fingerprint/request.js'
import { Collector, chunkPacer, Intake, type MakeRoom } from '../../http/memory/collector.js'
import type { BodyReading, GuardedRequest } from '../../http/route.js'
import { type Keeper, takeOver } from './members.js'
import { unseenBody } from './prepare.js'

/** Where body parsers leave their results, on the framework's request. */
export interface Parsed {
  readonly body?: unknown
  readonly rawBody?: unknown
}

/** Node's request, as the flow reads it. */
export class NodeRequest implements GuardedRequest {
  readonly method: string

  constructor(
    private readonly raw: IncomingMessage,
    private readonly parsed: Parsed,
    readonly url = '',
    readonly res?: ServerResponse,
  ) {
    this.method = raw.method ?? ''
  }

  header(name: string): string | undefined {
    return this.raw.headers[name]?.toString()
  }

  body(limit: number, makeRoom?: MakeRoom, runsAnyway = false): BodyReading | Promise<BodyReading> {
    return bodyOf(this.raw, this.parsed, limit, makeRoom, runsAnyway)
  }
}

/**
 * Whether the caller has reset an HTTP/2 request. Node ends such a body as if it were whole, so that neither we nor a
 * parser can tell `amount=50` from the start of `amount=5000`.
 */
export function wasReset(request: unknown): boolean {
  const { httpVersionMajor, aborted } = (request ?? {}) as Partial<Http2ServerRequest>
  return httpVersionMajor === 2 && aborted === true
}

function bodyOf(
  raw: IncomingMessage,
  { body, rawBody }: Parsed,
  limit: number,
  makeRoom: MakeRoom | undefined,
  runsAnyway: boolean,
): BodyReading | Promise<BodyReading> {
  if (wasReset(raw)) return 'incomplete'
  if (!raw.readableDidRead)
    return raw.readableEnded
      ? Buffer.alloc(0)
      : peek(raw, new Intake(raw.headers['content-length'], limit, makeRoom), runsAnyway)
  if (rawBody instanceof Uint8Array) return rawBody
  if (typeof rawBody === 'string') return Buffer.from(rawBody)
  if (body instanceof Uint8Array) return body
  // An upload parser keeps the files elsewhere, so two different uploads would look alike.
  if (mediaTypeOf(raw.headers['content-type']).startsWith('multipart/')) {
    throw unseenBody('put the upload parser inside idempotent()')
  }
  // Express 4's parsers leave `{}` on a body that they pass over.
  const empty = body?.constructor === Object && Object.keys(body).length === 0
  const placeholder = empty && !('_body' in raw) && !raw.headers['content-type']?.includes('json')
  if (body === undefined || placeholder || !raw.readableEnded) {
    throw unseenBody('put what reads it inside idempotent(), or have it set req.rawBody')
  }
  return { parsed: body }
}

/** Reads the whole body and puts it back, so that the handler or a parser can still read it. */
function peek(stream: IncomingMessage, intake: Intake, runsAnyway: boolean): Promise<BodyReading> {
  // No public property tells "all has arrived" before 'end', and after 'end' nothing can be put back.
  const arrived = (): boolean =>
    (stream as IncomingMessage & { _readableState: { ended: boolean } })._readableState.ended
  return new Promise((resolve) => {
    const pace = chunkPacer(stream)
    let isWaiting = false
    let isDone = false
    const done = (reading: BodyReading): void => {
      isDone = true
      stream.off('readable', read).off('close', hungUp)
      resolve(reading)
    }
    const hungUp = (): void => done('incomplete')
    const refuse = (reading: BodyReading): void => {
      done(reading)
      if (runsAnyway) putBack()
      else stream.on('data', pace).resume()
    }
    const putBack = (): Buffer => {
      const body = intake.take()
      if (body.length > 0) stream.unshift(body, stream.readableEncoding ?? undefined)
      return body
    }
    const goOn = (hasRoom: boolean): void => {
      isWaiting = false
      if (!isDone) hasRoom ? read() : refuse('busy')
    }
    const read = (): void => {
      if (isWaiting) return
      while (stream.readableLength > 0 && !intake.isTooLarge) {
        intake.add(Buffer.from(stream.read()))
        pace()
      }
      const room = intake.isTooLarge || arrived() || intake.mayGoOn()
      if (wasReset(stream)) hungUp()
      else if (intake.isTooLarge) refuse('too-large')
      else if (room === false) refuse('busy')
      else if (room !== true) {
        isWaiting = true
        void Promise.resolve(room).then(goOn)
      } else if (arrived()) {
        const body = putBack()
        keepThroughHangUp(stream)
        done(body)
      }
    }
    // A parser before us passes over a request whose caller has gone, and the handler would get no body.
    if (stream.destroyed || stream.socket?.readable === false) hungUp()
    else if (arrived()) read()
    else stream.on('readable', read).on('close', hungUp)
  })
}

/** Node destroys a request whose caller hangs up, and parsers pass over one whose socket has closed. Not until it is read. */
function keepThroughHangUp(raw: IncomingMessage): void {
  const unread = new UnreadRequest(raw)
  const { destroy } = raw
  const destroyUnlessOrphaned = (error?: Error): IncomingMessage => (unread.isOrphaned ? raw : destroy.call(raw, error))
  takeOver(raw, 'socket', unread, true)
  takeOver(raw, 'readable', unread)
  raw.destroy = destroyUnlessOrphaned
}

class UnreadRequest implements Keeper {
  private socket: Socket

  constructor(private readonly raw: IncomingMessage) {
    this.socket = raw.socket
  }

  get isOrphaned(): boolean {
    return this.socket?.readable === false && !this.raw.readableEnded
  }

  read(name: PropertyKey): unknown {
    const { raw, socket } = this
    // `serverless-express` marks a request as read as soon as the app's listener has returned.
    if (name === 'readable') return !raw.readableEnded && !raw.destroyed
    return this.isOrphaned ? Object.create(socket, { readable: { value: true } }) : socket
  }

  write(name: PropertyKey, value: unknown): void {
    if (name === 'socket') this.socket = value as Socket
  }
}

const COPIED = Symbol('unavez.copied')
type Marked = { [COPIED]?: Parsed }

/**
 * A copy of the bytes that a parser reads. In Fastify and in a whole app, parsers come before the guard, and what they
 * make cannot be compared as well: large numbers are rounded, uploads lie elsewhere, and validators fill in defaults.
 */
export class BodyCopy {
  private copy: Collector | undefined

  constructor(
    private readonly stream: Readable,
    limit: number,
    onChunk?: () => void,
  ) {
    if (stream.readableDidRead) return
    this.copy = new Collector()
    // A listener for 'data' would start the flow, and the parser would miss the beginning.
    const { emit } = stream
    const copying = (name: string, ...args: unknown[]): boolean => {
      if (name === 'data') {
        if (this.copy && this.copy.size <= limit) this.copy.add(this.bytesOf(args[0]))
        onChunk?.()
      }
      return Reflect.apply(emit, stream, [name, ...args])
    }
    stream.emit = copying
  }

  /** Undefined unless all of the body was copied. */
  get whole(): Parsed | undefined {
    return this.copy && this.stream.readableEnded ? { rawBody: this.copy.bytes } : undefined
  }

  /** Leaves the copy for `parsedOrCopied`. */
  keep(): void {
    const { whole } = this
    if (whole) (this.stream as Marked)[COPIED] = whole
    this.drop()
  }

  drop(): void {
    this.copy = undefined
  }

  private bytesOf(data: unknown): Buffer {
    return typeof data === 'string' ? Buffer.from(data, this.stream.readableEncoding ?? 'utf8') : (data as Buffer)
  }
}

/** The best that is left of a body that has been read. */
export function parsedOrCopied(raw: IncomingMessage, parsed: Parsed): Parsed {
  return (parsed.rawBody === undefined && (raw as Marked)[COPIED]) || parsed
}
