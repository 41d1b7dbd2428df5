import { type IncomingHttpHeaders, type IncomingMessage, type ServerResponse, STATUS_CODES } from 'node:http'
import type { Duplex } from 'node:stream'
import type { Dispatcher } from 'undici'
import type { ResponseCopy } from '../http/memory/collector.js'
import { HANDLER } from '../http/run/outcome.js'
import type { Run } from '../http/run/run.js'
import { withUpstreamsOutcome } from './guarded-call.js'
import type { HeaderMap } from './headers.js'
import { meansDown } from './outages.js'
import { GATEWAY_REFUSALS } from './refusals.js'
import type { Reply } from './reply.js'

type Controller = Dispatcher.DispatchController

/** Streams the upstream's response to the caller, at the caller's pace. */
export class Relay implements Dispatcher.DispatchHandler {
  protected readonly res: ServerResponse
  protected controller: Controller | undefined

  constructor(protected readonly reply: Reply) {
    const { res } = reply
    this.res = res
    res.on('close', () => res.writableFinished || this.onHangUp())
  }

  protected onHangUp(): void {
    this.controller?.abort(new Error('The caller hung up'))
  }

  onRequestStart(controller: Controller): void {
    this.controller = controller
    if (this.res.destroyed) this.onHangUp()
  }

  onResponseStart(_controller: Controller, status: number, headers: IncomingHttpHeaders): void {
    if (status < 200 || (meansDown(status) && this.reply.standInForUpstream())) return
    this.res.writeHead(status, this.reply.headersFrom(status, headers))
    // Its Content-Length is that of a body which is not sent, and undici takes that for a fault.
    if (status === 204 || status === 304) return void this.res.end()
    // An event stream may have nothing to say for a while.
    if (headers['content-length'] === undefined) this.res.flushHeaders()
  }

  onResponseData(controller: Controller, chunk: Buffer): void {
    if (this.res.writableEnded || this.res.write(chunk)) return
    controller.pause()
    this.res.once('drain', () => controller.resume())
  }

  onResponseEnd(): void {
    if (!this.res.writableEnded) this.res.end()
  }

  onResponseError(_controller: Controller, error: Error): void {
    if (this.res.writableEnded) return
    if (this.res.headersSent || this.res.destroyed) this.res.destroy()
    else this.reply.refuse(this.controller ? GATEWAY_REFUSALS.broken : GATEWAY_REFUSALS.unreachable, error)
  }

  /** The upstream accepted a WebSocket: from here on, bytes pass both ways. */
  onRequestUpgrade(_controller: Controller, status: number, headers: IncomingHttpHeaders, upstream: Duplex): void {
    const caller = this.res.socket
    this.controller = undefined
    if (!caller || caller.destroyed) return void upstream.destroy()
    this.reply.noteUpgrade(status)
    this.res.detachSocket(caller)
    caller.write(headOf(status, headers as HeaderMap), 'latin1')
    for (const [from, to] of [
      [caller, upstream],
      [upstream, caller],
    ] as [Duplex, Duplex][]) {
      from
        .on('error', () => to.destroy())
        .on('close', () => to.end(() => to.destroy()))
        .pipe(to)
    }
  }
}

export function hasBody({ headers }: IncomingMessage): boolean {
  return headers['transfer-encoding'] !== undefined || Number(headers['content-length']) > 0
}

/** For a socket that Node's HTTP server has let go of. */
export function headOf(status: number, headers: Readonly<HeaderMap>): string {
  const lines = Object.entries(headers).flatMap(([name, value]) => [value].flat().map((one) => `${name}: ${one}\r\n`))
  return `HTTP/1.1 ${status} ${STATUS_CODES[status]}\r\n${lines.join('')}\r\n`
}

/** Relays a response as for an unguarded request, and reports a copy of it. Only its last bytes wait for that. */
export class ObservedCall extends Relay {
  /** Resolves once the ending is reported, or no longer waited for, with the upstream's status if it gave one. */
  readonly ended: Promise<number | undefined>
  private readonly copy: ResponseCopy
  private onEnded!: (status: number | undefined) => void
  private head: { readonly status: number; readonly headers: HeaderMap } | undefined
  /** How much is still to come of a body whose length is stated. */
  private bytesLeft = Number.NaN
  private hasEnded = false
  private isGraceOver = false
  private graceTimer: NodeJS.Timeout | undefined

  constructor(
    private readonly run: Run,
    reply: Reply,
    graceMs: number,
  ) {
    super(reply)
    this.copy = run.copy()
    this.ended = new Promise((resolve) => {
      this.onEnded = resolve
    })
    run.onTimeout(() => {
      this.graceTimer = setTimeout(() => this.endGrace(), Math.min(graceMs, 2 ** 31 - 1)).unref()
    })
  }

  /** A caller that hangs up will retry, so the answer is still wanted, for as long as it can settle the key. */
  protected override onHangUp(): void {
    if (this.isGraceOver || !this.copy.isWhole) super.onHangUp()
    else this.controller?.resume()
  }

  override onResponseStart(controller: Controller, status: number, headers: IncomingHttpHeaders): void {
    if (status < 200) return
    this.head = { status, headers: withUpstreamsOutcome(status, this.reply.headersFrom(status, headers)) }
    this.bytesLeft = Number(headers['content-length'])
    const relay = (): void => super.onResponseStart(controller, status, headers)
    if (status === 204 || status === 304) this.finishThen(relay)
    else relay()
  }

  override onResponseData(controller: Controller, chunk: Buffer): void {
    this.copy.add(chunk)
    this.bytesLeft -= chunk.length
    if (this.bytesLeft === 0) this.finishThen(() => this.res.end(chunk))
    else if (this.res.destroyed) this.onHangUp()
    else super.onResponseData(controller, chunk)
  }

  override onResponseEnd(): void {
    this.finishThen(() => super.onResponseEnd())
  }

  override onResponseError(controller: Controller, error: Error): void {
    // With no controller, the request was never written.
    const report = (): Promise<unknown> =>
      this.controller ? this.run.fail('connection-lost', error) : this.run.cancel()
    this.end(report, () => super.onResponseError(controller, error))
  }

  private finishThen(relay: () => void): void {
    const { status = 0, headers = {} } = this.head ?? {}
    this.end(() => this.run.finish({ status, headers, body: this.copy.take() }, HANDLER), relay)
  }

  private end(report: () => Promise<unknown>, relay: () => void): void {
    if (this.hasEnded) return
    this.hasEnded = true
    clearTimeout(this.graceTimer)
    report()
      .then(relay)
      .catch((error) => this.reply.abandon(error))
      .then(() => this.onEnded(this.head?.status))
  }

  private endGrace(): void {
    this.isGraceOver = true
    this.onEnded(undefined)
    if (this.res.destroyed) this.onHangUp()
  }
}
