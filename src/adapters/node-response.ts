import type { OutgoingHttpHeader, OutgoingHttpHeaders, ServerResponse } from 'node:http'
import { joined } from '../core/bytes.js'
import type { Cause } from '../core/model/record.js'
import type { StoredResponse } from '../http/response.js'
import type { Run } from '../http/run.js'

export function send(res: ServerResponse, { status, headers, body }: StoredResponse): void {
  res.statusCode = status
  for (const [name, value] of Object.entries(headers)) res.setHeader(name, value)
  res.end(body)
}

export type OuterHeaders = Readonly<Record<string, OutgoingHttpHeader | undefined>>

type Method = (this: ServerResponse, ...args: unknown[]) => unknown
const HELD_METHODS = ['writeHead', 'flushHeaders', 'setHeader', 'write', 'end', 'destroy', 'emit'] as const
type Methods = Record<(typeof HELD_METHODS)[number], Method>

const HOLDER = Symbol('unavez.holder')
type Holding = ServerResponse & { [HOLDER]: HeldResponse; _closed: boolean }

/** Frameworks ask these to learn whether the handler has answered. Shared getters keep `res` on V8's fast path. */
const AS_IF_SENT: PropertyDescriptorMap = Object.fromEntries(
  (['headersSent', 'writableEnded'] as const).map((name) => {
    const get = function (this: Holding): boolean {
      return this[HOLDER][name] || Reflect.get(Object.getPrototypeOf(this), name, this)
    }
    return [name, { configurable: true, get }]
  }),
)

/**
 * Keeps what a handler writes off the wire until its outcome is durable. Middleware that wrapped `res` earlier, such
 * as compression, sees the response only when it is let go, as it sees a replay.
 */
export class HeldResponse {
  headersSent = false
  writableEnded = false
  private holding = true
  private hungUp = false
  private delivered: Promise<void> | undefined
  private readonly chunks: Buffer[] = []
  private size = 0
  private readonly real = {} as Methods

  /** `outer` are the headers from before the handler. They are not stored, so that a replay gets fresh ones. */
  constructor(
    private readonly res: ServerResponse,
    readonly run: Run,
    private readonly outer: OuterHeaders,
  ) {
    const methods = res as unknown as Methods
    for (const name of HELD_METHODS) {
      const real = methods[name]
      const held = this[name] as (...args: unknown[]) => unknown
      this.real[name] = real
      methods[name] = (...args) => (this.holding ? held.apply(this, args) : real.apply(res, args))
    }
    ;(res as Holding)[HOLDER] = this
    Object.defineProperties(res, AS_IF_SENT)
    if (res.destroyed) this.hideHangUp()
  }

  /** The handler failed. Resolves when the framework may deal with the error. */
  async threw(error: unknown): Promise<void> {
    this.run.threw(error)
    if (this.headersSent) await this.break('throw')
  }

  private writeHead(status: number, ...rest: unknown[]): ServerResponse {
    const { res } = this
    if (this.headersSent) return res
    if (!(status >= 100 && status <= 999)) throw new RangeError(`Invalid status code: ${status}`)
    res.statusCode = status | 0
    if (typeof rest[0] === 'string') res.statusMessage = rest.shift() as string
    const headers = (rest[0] ?? rest[1] ?? {}) as OutgoingHttpHeaders | string[]
    if (Array.isArray(headers)) {
      const flat = Array.isArray(headers[0]) ? headers.flat() : headers
      for (let at = 0; at < flat.length; at += 2) res.removeHeader(`${flat[at]}`)
      for (let at = 0; at < flat.length; at += 2) res.appendHeader(`${flat[at]}`, flat[at + 1] ?? '')
    } else for (const name in headers) this.real.setHeader.call(res, name, headers[name])
    this.headersSent = true
    return res
  }

  private flushHeaders(): void {
    // Through `res`, for middleware inside the guard that listens there.
    if (!this.headersSent) this.res.writeHead(this.res.statusCode)
  }

  private setHeader(name: string, value: unknown): ServerResponse {
    // Node's own `appendHeader` and `writeHead` come through here too.
    if (!this.headersSent) this.real.setHeader.call(this.res, name, value)
    return this.res
  }

  private write(chunk: string | Uint8Array, encoding?: unknown, callback?: unknown): boolean {
    if (!this.writableEnded) this.keep(chunk, encoding)
    const written = callback ?? encoding
    if (typeof written === 'function') process.nextTick(written)
    // Past the limit nothing will be stored, so the key completes now and the rest streams through.
    if (this.size > this.run.responseLimit) this.deliver()
    return !this.delivered
  }

  private end(...args: unknown[]): ServerResponse {
    const finished = args.find((argument) => typeof argument === 'function')
    if (finished) this.res.once('finish', finished as () => void)
    if (this.writableEnded) return this.res
    this.keep(args[0] === finished ? '' : ((args[0] ?? '') as string | Uint8Array), args[1])
    this.writableEnded = true
    this.deliver()
    return this.res
  }

  private destroy(error?: Error): ServerResponse {
    void this.break('connection-lost').then(() => this.real.destroy.call(this.res, error))
    return this.res
  }

  private emit(event: string, ...args: unknown[]): unknown {
    if (event !== 'close') return this.real.emit.call(this.res, event, ...args)
    this.hideHangUp()
    return false
  }

  /** A stream that is piped to `res` would stop, and its response would never be stored. */
  private hideHangUp(): void {
    this.hungUp = true
    Object.assign(this.res, { destroyed: false, _closed: false })
  }

  private keep(chunk: string | Uint8Array, encoding: unknown): void {
    // A copy, since the writer may use its buffer again.
    const bytes =
      typeof chunk === 'string'
        ? Buffer.from(chunk, typeof encoding === 'string' ? (encoding as BufferEncoding) : 'utf8')
        : Buffer.copyBytesFrom(chunk)
    this.flushHeaders()
    this.chunks.push(bytes)
    this.size += bytes.length
  }

  /** Unless the whole response was given, the outcome is unknown and the connection is cut. */
  private break(cause: Cause): Promise<void> {
    this.delivered ??= this.run.fail(cause).then(() => {
      this.letGo()
      this.real.destroy.call(this.res)
    })
    return this.delivered
  }

  private deliver(): void {
    this.delivered ??= this.saveAndSend().catch((error) => void this.real.destroy.call(this.res, error))
  }

  private async saveAndSend(): Promise<void> {
    const { res, real, outer, chunks } = this
    const status = res.statusCode
    const headers: Record<string, string | string[]> = {}
    for (const [name, value] of Object.entries(res.getHeaders())) {
      if (`${value}` !== `${outer[name]}`) headers[name] = Array.isArray(value) ? value : `${value}`
    }
    const body = joined(chunks)
    chunks.splice(0, chunks.length, body)
    const delivery = await this.run.finish({ status, headers, body })

    const ended = this.writableEnded
    this.letGo()
    if (this.hungUp) return
    if ('instead' in delivery) {
      for (const name of Object.keys(headers)) res.removeHeader(name)
      res.statusMessage = ''
      Object.assign(res, { write: () => true, end: () => res })
      res.statusCode = delivery.instead.status
      for (const [name, value] of Object.entries(delivery.instead.headers)) res.setHeader(name, value)
      real.end.call(res, delivery.instead.body)
      return
    }
    res.statusCode = status
    res.removeHeader('idempotency-outcome')
    for (const name in delivery.headers) res.setHeader(name, delivery.headers[name] ?? '')
    const all = joined(chunks)
    chunks.length = 0
    if (ended) real.end.call(res, all)
    else if (real.write.call(res, all)) res.emit('drain')
  }

  private letGo(): void {
    this.holding = false
    if (this.hungUp) {
      Object.assign(this.res, { destroyed: true, _closed: true })
      this.res.emit('close')
    } else {
      // Outer middleware must now see the response as it really is.
      this.headersSent = false
      this.writableEnded = false
    }
  }
}
