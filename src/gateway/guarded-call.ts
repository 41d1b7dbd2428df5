import type { IncomingHttpHeaders } from 'node:http'
import type { Dispatcher } from 'undici'
import { joined } from '../core/bytes.js'
import { HANDLER } from '../http/author.js'
import type { Run } from '../http/run.js'
import type { HeaderMap } from './headers.js'
import { GATEWAY_REFUSALS } from './refusals.js'
import { Relay } from './relay.js'
import type { Reply } from './reply.js'

type Controller = Dispatcher.DispatchController

/** The one sending of a guarded request. The response is held until its outcome is saved. */
export class GuardedCall implements Dispatcher.DispatchHandler {
  /** Undici hands it over just before it writes, so without one nothing was sent. */
  private controller: Controller | undefined
  private status = 0
  private headers: HeaderMap = {}
  private chunks: Buffer[] = []
  private size = 0
  private timedOut = false
  private graceTimer: NodeJS.Timeout | undefined
  private delivered: Promise<void> | undefined
  /** Carries the rest of a response that is too large to store. */
  private relay: Relay | undefined

  constructor(
    private readonly run: Run,
    private readonly reply: Reply,
    graceMs: number,
    private readonly done: () => void,
  ) {
    run.onTimeout(() => {
      if (this.delivered) return
      this.timedOut = true
      reply.refuse(GATEWAY_REFUSALS.timedOut)
      // A late answer still completes the key, for as long as no verdict can have freed it.
      const stop = (): void => this.controller?.abort(new Error('The grace period is over'))
      this.graceTimer = setTimeout(stop, Math.min(graceMs, 2 ** 31 - 1)).unref()
    })
  }

  onRequestStart(controller: Controller): void {
    if (this.run.timedOut) controller.abort(new Error('The connection opened too late'))
    else this.controller = controller
  }

  onResponseStart(_controller: Controller, status: number, headers: IncomingHttpHeaders): void {
    this.status = status
    this.headers = this.reply.headersFrom(status, headers)
    // An upstream with a guard of its own marks an answer that is not its last word.
    if (status >= 400 && headers['idempotency-status']) this.headers['idempotency-outcome'] ??= 'unknown'
  }

  onResponseData(controller: Controller, chunk: Buffer): void {
    if (this.relay) return this.relay.onResponseData(controller, chunk)
    this.chunks.push(chunk)
    this.size += chunk.length
    if (this.size <= this.run.responseLimit) return
    controller.pause()
    this.delivered ??= this.deliver().then((body) => {
      if (!body) return controller.abort(new Error('Nobody is waiting for the rest'))
      this.relay = new Relay(this.reply)
      this.relay.onRequestStart(controller)
      this.reply.res.write(body, () => controller.resume())
    })
  }

  onResponseEnd(): void {
    this.finished()
    if (this.delivered) void this.delivered.then(() => this.reply.res.end())
    else this.delivered = this.deliver().then((body) => void (body && this.reply.res.end(body)))
  }

  onResponseError(_controller: Controller, error: Error): void {
    this.finished()
    if (this.delivered) return void this.delivered.then(() => this.timedOut || this.reply.res.destroy())
    const sent = this.controller !== undefined
    // After the timeout the key is held already, and a verdict may have come since.
    const ended = !sent
      ? this.run.cancel()
      : this.timedOut
        ? Promise.resolve()
        : this.run.fail('connection-lost', error)
    this.delivered = ended.then(() => {
      if (!this.timedOut) this.reply.refuse(sent ? GATEWAY_REFUSALS.broken : GATEWAY_REFUSALS.unreachable, error)
    })
  }

  /** Saves the outcome, sets the head, and returns what there is of the body. Undefined if the caller is gone. */
  private async deliver(): Promise<Buffer | undefined> {
    const { status, headers } = this
    const { res } = this.reply
    const body = joined(this.chunks)
    this.chunks = []
    const delivery = await this.run.finish({ status, headers, body }, HANDLER)
    if (this.timedOut || res.destroyed) return undefined
    const { 'idempotency-outcome': _outcome, ...own } = headers
    try {
      res.writeHead(status, 'headers' in delivery && delivery.headers ? { ...own, ...delivery.headers } : own)
    } catch {
      // Node refuses to write some heads that undici reads.
      return void res.destroy()
    }
    return this.chunks.length > 0 ? Buffer.concat([body, ...this.chunks]) : body
  }

  private finished(): void {
    clearTimeout(this.graceTimer)
    this.done()
  }
}
