import { type OutgoingHttpHeader, type OutgoingHttpHeaders, ServerResponse } from 'node:http'
import type { Http2ServerResponse } from 'node:http2'
import type { Socket } from 'node:net'

/** Where a draft's bytes go. */
interface DraftReader {
  /** Returns false to make the writer wait for 'drain'. */
  onData(bytes: Buffer): boolean
  /** The writer wants its head to leave before the body. */
  onFlush(): void
  /** The writer is about to give its whole answer, through a method of its framework. */
  onAnswer(): void
  onEnd(): void
  onDestroy(error: Error | undefined): void
}

/**
 * The response that a guarded handler writes to. It has its own status, headers and events, and no connection, so
 * neither a hang-up nor somebody else's answer stops the handler from finishing it.
 */
export class Draft extends ServerResponse {
  /** The object that the handler calls. Middleware inside the guard may have wrapped its `writeHead`. */
  front: ServerResponse = this
  /** The status when the head was written. A later change to `statusCode` counts for nothing, as in Node. */
  headStatus: number | undefined
  trailers: Parameters<ServerResponse['addTrailers']>[0] | undefined

  constructor(
    private readonly real: ServerResponse,
    private readonly reader: DraftReader,
  ) {
    super(real.req)
    this.statusCode = real.statusCode
    const headers = real.getHeaders()
    for (const name in headers) {
      const value = headers[name] ?? ''
      this.setHeader(name, Array.isArray(value) ? [...value] : value)
    }
  }

  override writeHead(status: number, ...rest: unknown[]): this {
    if (this.headersSent) return this
    if (!(status >= 100 && status <= 999)) throw new RangeError(`Invalid status code: ${status}`)
    if (typeof rest[0] === 'string') this.statusMessage = rest.shift() as string
    const headers = (rest[0] ?? rest[1] ?? {}) as OutgoingHttpHeaders | string[]
    if (Array.isArray(headers)) {
      const flat = Array.isArray(headers[0]) ? headers.flat() : headers
      for (let at = 0; at < flat.length; at += 2) this.removeHeader(`${flat[at]}`)
      for (let at = 0; at < flat.length; at += 2) this.appendHeader(`${flat[at]}`, flat[at + 1] ?? '')
    } else for (const name in headers) this.setHeader(name, headers[name] as OutgoingHttpHeader)
    this.statusCode = status | 0
    this.headStatus = this.statusCode
    return this
  }

  override flushHeaders(): void {
    this.fixHead()
    this.reader.onFlush()
  }

  private fixHead(): void {
    if (!this.headersSent) this.front.writeHead(this.statusCode)
    // The call above goes to the real response if its caller is not the handler.
    this.headStatus ??= this.statusCode
  }

  override setHeader(name: string, value: number | string | readonly string[]): this {
    return this.headersSent ? this : super.setHeader(name, value)
  }

  override appendHeader(name: string, value: string | readonly string[]): this {
    return this.headersSent ? this : super.appendHeader(name, value)
  }

  override removeHeader(name: string): void {
    if (!this.headersSent) super.removeHeader(name)
  }

  override addTrailers(trailers: NonNullable<Draft['trailers']>): void {
    this.trailers = trailers
  }

  override write(chunk: string | Uint8Array, encoding?: unknown, callback?: unknown): boolean {
    const written = callback ?? encoding
    if (typeof written === 'function') process.nextTick(written)
    if (this.finished) return false
    const bytes = bytesOf(chunk, encoding)
    this.fixHead()
    return this.reader.onData(bytes)
  }

  override end(...args: unknown[]): this {
    const callback = args.find((argument) => typeof argument === 'function')
    if (callback) this.once('finish', callback as () => void)
    if (this.finished) return this
    const [chunk, encoding] = args
    const bytes = chunk && chunk !== callback ? lastBytesOf(chunk as string | Uint8Array, encoding) : undefined
    this.fixHead()
    this.finished = true
    if (bytes) this.reader.onData(bytes)
    this.reader.onEnd()
    return this
  }

  override destroy(error?: Error): this {
    this.reader.onDestroy(error)
    return this
  }

  noteAnswer(): void {
    this.reader.onAnswer()
  }

  /** Tells the handler's listeners that the exchange is over. */
  close(): void {
    if (this.destroyed) return
    if (this.finished) this.emit('finish')
    this.destroyed = true
    ;(this as { _closed?: boolean })._closed = true
    this.emit('close')
  }

  // These concern the connection, and are no part of the answer.
  override setTimeout(milliseconds: number, callback?: () => void): this {
    this.real.setTimeout(milliseconds, callback)
    return this
  }

  override writeEarlyHints(...args: Parameters<ServerResponse['writeEarlyHints']>): void {
    this.real.writeEarlyHints(...args)
  }

  override cork(): void {}

  override uncork(): void {}

  // Node's types declare these as fields, which a subclass may not turn into accessors.
  static {
    Object.defineProperties(Draft.prototype, {
      headersSent: {
        get(this: Draft): boolean {
          return this.headStatus !== undefined
        },
      },
      // Libraries stop writing when they see a closed socket or HTTP/2 stream, so a closed one is not shown.
      socket: {
        get(this: Draft): Socket | null {
          const socket = this.real?.req.socket
          return socket?.writable ? socket : null
        },
        set() {},
      },
      stream: {
        get(this: Draft): unknown {
          const { stream } = this.real.req as unknown as Partial<Http2ServerResponse>
          return stream?.closed ? undefined : stream
        },
      },
    })
  }
}

/** Node too sends a large buffer from where it lies, so its writer cannot use it again before 'finish'. */
function lastBytesOf(chunk: string | Uint8Array, encoding: unknown): Buffer {
  return Buffer.isBuffer(chunk) && chunk.length > 1024 * 1024 ? chunk : bytesOf(chunk, encoding)
}

/** Always a copy, since the writer may use its buffer again. */
function bytesOf(chunk: string | Uint8Array, encoding: unknown): Buffer {
  if (typeof chunk !== 'string') return Buffer.copyBytesFrom(chunk)
  return Buffer.from(chunk, typeof encoding === 'string' ? (encoding as BufferEncoding) : 'utf8')
}
