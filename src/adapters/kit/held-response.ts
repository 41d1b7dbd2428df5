import type { OutgoingHttpHeader, ServerResponse } from 'node:http'
import type { Http2ServerResponse } from 'node:http2'
import type { Intake, ResponseCopy } from '../../http/memory/collector.js'
import type { ResponseHeaders, StoredResponse } from '../../http/response.js'
import type { Delivery, Run } from '../../http/run/run.js'
import { Authorship } from './authorship.js'
import { Draft } from './draft.js'

export type OuterHeaders = Readonly<Record<string, OutgoingHttpHeader | undefined>>

/** Sends a replay or a refusal, unless other code has answered meanwhile. */
export function send(res: ServerResponse, { status, headers, body }: StoredResponse): void {
  if (res.headersSent) return
  res.statusCode = status
  setHeaders(res, headers)
  res.end(body)
}

/** False if other code, such as a timer, answered while the key was being claimed. The key is then freed. */
export function mayStart(run: Run, res: ServerResponse): boolean {
  if (!res.headersSent || !run.isGuarded) return true
  void run.cancel()
  return false
}

/**
 * Gives the handler a draft to write to, saves what it writes, and only then copies that to the real response.
 * Whoever else answers meanwhile does so on the real response: that goes out at once, marked, and decides nothing.
 * An observed answer that is written in pieces is not held: each piece leaves at once, and a copy is saved at the end.
 */
export class HeldResponse {
  readonly draft: ServerResponse
  readonly authorship: Authorship
  /** Resolves when the handler's answer has been saved, and has been sent if it still could be. */
  readonly delivered: Promise<void>
  /** `saving` holds the bytes back, `passing` streams the rest of an answer over the limit, and `over` drops them. */
  protected phase: 'drafting' | 'saving' | 'passing' | 'over' = 'drafting'
  protected readonly own: Draft
  private readonly intake: Intake
  private readonly copy: ResponseCopy | undefined
  /** Set while an observed answer is leaving in pieces, until its ending is reported. */
  private isStreaming = false
  private isWaitingForRoom = false
  private onDelivered!: () => void

  /** `outer` are the headers from before the handler. They are not stored, so that a replay gets fresh ones. */
  constructor(
    readonly run: Run,
    protected readonly res: ServerResponse,
    protected readonly outer: OuterHeaders = res.getHeaders(),
  ) {
    this.authorship = new Authorship(run)
    this.intake = run.intakeFor()
    this.copy = run.isObserved ? run.copy() : undefined
    // The reader is no object literal, for the reason that `NodeRequest` gives.
    this.own = new Draft(res, this)
    this.draft = this.own
    this.delivered = new Promise((resolve) => {
      this.onDelivered = resolve
    })
    setHeaders(res, run.marks)
    run.onTimeout(() => this.stopHidingClose())
  }

  /** The handler failed. Resolves when the framework may render the error. */
  async threw(error: unknown): Promise<void> {
    this.authorship.threw(error)
    if (this.draft.headersSent && !this.draft.writableEnded) await this.abandon('throw', error)
  }

  /** Runs code that uses the real response. */
  protected onWire<Result>(action: () => Result): Result {
    return action()
  }

  /** Sends the flow's own answer in place of the handler's. */
  protected sendInstead(response: StoredResponse): void {
    setHeaders(this.res, this.outer)
    send(this.res, response)
  }

  /** Called just before the handler's answer goes to the caller. */
  protected beforeSending(): void {}

  protected isAnsweredByOthers(): boolean {
    return this.res.headersSent
  }

  /** @internal */
  onData(bytes: Buffer): boolean {
    this.copy?.add(bytes)
    if (!this.own.writableEnded) this.onFlush()
    if (this.phase === 'over') return true
    if (this.phase === 'passing') return this.onWire(() => this.res.write(bytes))
    this.intake.add(bytes)
    // Past the limit nothing will be stored, so the key completes now and the rest streams through.
    if (this.intake.isTooLarge) this.save()
    return this.phase === 'drafting' && (this.own.writableEnded || this.hasRoom())
  }

  /** @internal */
  onFlush(): void {
    if (!this.copy || this.phase !== 'drafting') return
    this.isStreaming = true
    this.phase = 'over'
    // With nobody to read it, the handler is still left to finish its answer, so that a retry can have it.
    this.onWire(() => this.isAnsweredByOthers() || this.isClosed() || this.deliver(this.status, { headers: undefined }))
  }

  private get status(): number {
    return this.own.headStatus ?? this.own.statusCode
  }

  /** If there is none, a handler that heeds back-pressure waits for 'drain'. */
  private hasRoom(): boolean {
    if (this.isWaitingForRoom) return false
    const room = this.intake.mayGoOn()
    if (typeof room === 'boolean') return true
    this.isWaitingForRoom = true
    void room.then(() => {
      this.isWaitingForRoom = false
      if (this.phase === 'drafting') this.own.emit('drain')
    })
    return false
  }

  /** @internal */
  onDestroy(error: Error | undefined): void {
    void this.abandon('connection-lost', error)
  }

  /** @internal */
  onAnswer(): void {
    this.authorship.answered(this.status)
  }

  /** @internal */
  onEnd(): void {
    if (this.isStreaming) this.saveStreamed()
    else if (this.phase === 'passing') this.onWire(() => this.endOnWire())
    else this.save()
  }

  private saveStreamed(): void {
    this.isStreaming = false
    this.finish()
      .then(() => (this.phase === 'passing' ? this.onWire(() => this.endOnWire()) : this.own.close()))
      .catch((error) => this.cut(error))
      .then(this.onDelivered)
  }

  private save(): void {
    if (this.phase !== 'drafting') return
    this.phase = 'saving'
    const { status } = this
    this.finish()
      .then((delivery) => this.onWire(() => this.deliver(status, delivery)))
      .catch((error) => this.cut(error))
      .then(this.onDelivered)
  }

  private finish(): Promise<Delivery> {
    const { status } = this
    const all = this.own.getHeaders()
    const headers: Record<string, string | string[]> = {}
    for (const name in all) {
      const value = all[name]
      if (`${value}` !== `${this.outer[name]}`) headers[name] = Array.isArray(value) ? value : `${value}`
    }
    const body = this.copy?.take() ?? this.intake.bytes
    return this.run.finish({ status, headers, body }, this.authorship.authorOf(status))
  }

  private deliver(status: number, delivery: Delivery): void {
    const { res, own } = this
    const body = this.intake.take()
    this.phase = 'over'
    if (this.isAnsweredByOthers() || this.isClosed()) return own.close()

    for (const name of res.getHeaderNames()) {
      // Node takes the removal of a header such as Date as an order, so those that stay are only overwritten.
      if ('instead' in delivery || !own.hasHeader(name)) res.removeHeader(name)
    }
    if ('instead' in delivery) {
      this.sendInstead(delivery.instead)
      return own.close()
    }

    this.beforeSending()
    this.writeHeadOnWire(status, delivery.headers)
    const close = (): void => own.close()
    res.on('finish', close).on('close', close)
    if (own.writableEnded) return this.endOnWire(body)
    this.phase = 'passing'
    res.on('drain', () => own.emit('drain'))
    if (res.write(body)) own.emit('drain')
  }

  private writeHeadOnWire(status: number, added: ResponseHeaders | undefined): void {
    const { res, own } = this
    res.statusCode = status
    // HTTP/2 has no status message. On HTTP/1, an empty one makes Node write the usual.
    if (res.req.httpVersionMajor < 2) res.statusMessage = own.statusMessage ?? ''
    for (const name of (own as Draft & { getRawHeaderNames(): string[] }).getRawHeaderNames()) {
      if (name.toLowerCase() !== 'idempotency-outcome' || !this.run.isGuarded)
        res.setHeader(name, own.getHeader(name) ?? '')
    }
    if (added) setHeaders(res, added)
  }

  private endOnWire(body?: Buffer): void {
    if (this.own.trailers) this.res.addTrailers(this.own.trailers)
    this.res.end(body)
  }

  /** Unless the whole answer had been given, the outcome is unknown. Then the connection is cut. */
  private async abandon(cause: 'throw' | 'connection-lost', error: unknown): Promise<void> {
    if (this.phase === 'drafting' || this.isStreaming) {
      if (!this.isStreaming) this.phase = 'saving'
      this.isStreaming = false
      await this.run.fail(cause, error)
      this.onDelivered()
    } else await this.delivered
    this.cut()
  }

  private cut(error?: Error): void {
    const streaming = this.phase === 'passing'
    this.phase = 'over'
    this.onWire(() => {
      if (streaming || !this.isAnsweredByOthers()) this.res.destroy(error)
    })
    this.own.close()
  }

  private isClosed(): boolean {
    return this.res.destroyed || (this.res as unknown as Partial<Http2ServerResponse>).stream?.destroyed === true
  }

  /** A handler that is still waiting at the timeout learns that its caller has gone. It may answer all the same. */
  private stopHidingClose(): void {
    const tell = (): void => {
      if (this.phase !== 'drafting') return
      this.own.emit('close')
      this.own.removeAllListeners('close')
    }
    this.onWire(() => (this.isClosed() ? tell() : this.res.once('close', tell)))
  }
}

function setHeaders(res: ServerResponse, headers: OuterHeaders): void {
  for (const name in headers) res.setHeader(name, headers[name] ?? '')
}
