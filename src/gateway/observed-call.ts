import type { IncomingHttpHeaders } from 'node:http'
import type { Dispatcher } from 'undici'
import type { ResponseCopy } from '../http/memory/collector.js'
import { HANDLER } from '../http/run/outcome.js'
import type { Run } from '../http/run/run.js'
import { withUpstreamsOutcome } from './guarded-call.js'
import type { HeaderMap } from './headers.js'
import { Relay } from './relay.js'
import type { Reply } from './reply.js'

type Controller = Dispatcher.DispatchController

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
