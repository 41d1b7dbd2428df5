import type { IncomingHttpHeaders } from 'node:http'
import type { Dispatcher } from 'undici'
import { nextTurn } from '../fingerprint/paced.js'
import { CHUNKS_IN_A_TURN, Intake, type ResponseCopy } from '../http/memory/collector.js'
import { HANDLER } from '../http/run/outcome.js'
import type { Delivery, Run } from '../http/run/run.js'
import type { Report } from './breaker.js'
import type { HeaderMap } from './headers.js'
import { GATEWAY_REFUSALS } from './refusals.js'
import { isBodiless, Relay } from './relay.js'
import type { Reply } from './reply.js'

type Controller = Dispatcher.DispatchController

/**
 * The relay of a request that has a key, whose run it ends. A guarded response is held until its outcome is saved.
 * An observed one leaves as it comes, and only its last bytes wait for that.
 */
export class RecordingRelay extends Relay {
  /** Resolves once the outcome is saved, or no longer waited for, with the upstream's status if it gave one. */
  readonly ended: Promise<number | undefined>
  private onEnded!: (status: number | undefined) => void
  private status: number | undefined
  private headers: HeaderMap = {}
  private body: Intake | ResponseCopy | undefined
  /** How much is still to come of a body whose length is stated. */
  private bytesLeft = Number.NaN
  private chunks = 0
  /** Set once the run has its ending. Whatever the upstream does after that waits here, in order. */
  private backlog: Promise<unknown> | undefined
  /** The caller has had a 504 in place of the response. */
  private isLate = false
  private isGraceOver = false
  private graceTimer: NodeJS.Timeout | undefined

  /** `report` hears the upstream's status as soon as it comes. */
  constructor(
    private readonly run: Run,
    reply: Reply,
    graceMs: number,
    private readonly report: Report | undefined,
  ) {
    super(reply)
    this.ended = new Promise((resolve) => {
      this.onEnded = resolve
    })
    run.onTimeout(() => this.startGrace(graceMs))
  }

  /** A caller that hangs up will retry, so the answer is still wanted, for as long as it can settle the key. */
  protected override onHangUp(): void {
    const { body } = this
    if (this.backlog || this.isGraceOver || (body && 'isWhole' in body && !body.isWhole)) super.onHangUp()
    else if (this.run.isObserved) this.controller?.resume()
  }

  override onRequestStart(controller: Controller): void {
    // With no controller, the request counts as never written.
    if (this.run.isGuarded && this.run.timedOut) controller.abort(new Error('The connection opened too late'))
    else super.onRequestStart(controller)
  }

  override onResponseStart(controller: Controller, status: number, headers: IncomingHttpHeaders): void {
    if (status < 200) return
    const { run } = this
    this.report?.(status)
    this.status = status
    this.headers = withUpstreamsOutcome(status, this.reply.headersFrom(status, headers))
    this.bytesLeft = Number(headers['content-length'])
    this.body = run.isObserved ? run.copy() : run.intakeFor(this.bytesLeft)
    const relay = (): void => super.onResponseStart(controller, status, headers)
    if (isBodiless(status) || this.bytesLeft === 0) this.finish(relay)
    else if (run.isObserved) relay()
  }

  override onResponseData(controller: Controller, chunk: Buffer): void {
    if (this.backlog) return this.queue(() => super.onResponseData(controller, chunk))
    this.body?.add(chunk)
    this.bytesLeft -= chunk.length
    if (this.bytesLeft === 0) this.finish(() => this.res.end(chunk))
    else if (this.body instanceof Intake) this.pace(controller, this.body)
    else if (this.res.destroyed) this.onHangUp()
    else super.onResponseData(controller, chunk)
  }

  override onResponseEnd(): void {
    this.bytesLeft = 0
    if (this.backlog) this.queue(() => super.onResponseEnd())
    else this.finish(() => super.onResponseEnd())
  }

  override onResponseError(controller: Controller, error: Error): void {
    if (!this.backlog) this.end(this.fail(error))
    this.queue(() => super.onResponseError(controller, error))
  }

  /** The upstream waits while there is no room, and tiny chunks give other requests a turn. */
  private pace(controller: Controller, intake: Intake): void {
    if (intake.isTooLarge) {
      controller.pause()
      return this.finish()
    }
    const room = intake.mayGoOn()
    if (room === true && ++this.chunks % CHUNKS_IN_A_TURN !== 0) return
    controller.pause()
    void Promise.resolve(room === true ? nextTurn() : room).then(() => controller.resume())
  }

  /** `relayRest` sends what an observed response has kept back. */
  private finish(relayRest?: () => void): void {
    const { run, status = 0, headers } = this
    const body = this.body?.take() ?? Buffer.alloc(0)
    const isWhole = this.bytesLeft === 0 || isBodiless(status)
    const saved = run.finish({ status, headers, body }, HANDLER)
    this.end(saved.then(run.isObserved ? relayRest : (delivery) => this.deliver(status, body, isWhole, delivery)))
  }

  /** The rest of a response that is too large to store follows as for any other request. */
  private async deliver(status: number, body: Buffer, isWhole: boolean, delivery: Delivery): Promise<void> {
    const { 'idempotency-outcome': _outcome, ...own } = this.headers
    const added = 'headers' in delivery ? delivery.headers : undefined
    const headers = added ? await this.reply.withAdded(own, added) : own
    if (this.isLate || this.res.destroyed) return super.onHangUp()
    this.res.writeHead(status, headers)
    if (isWhole) return void this.res.end(body)
    this.res.write(body, () => this.controller?.resume())
  }

  private async fail(error: Error): Promise<void> {
    if (!this.controller) await this.run.cancel()
    // After the timeout the key is held already, and a verdict may have come since.
    else if (this.isLate) this.run.giveUp()
    else await this.run.fail('connection-lost', error)
  }

  private end(saved: Promise<unknown>): void {
    clearTimeout(this.graceTimer)
    this.backlog = saved.catch((error) => this.reply.abandon(error)).then(() => this.onEnded(this.status))
  }

  private queue(relay: () => void): void {
    if (this.isLate || this.res.writableEnded) return
    this.backlog = this.backlog?.then(relay).catch((error) => this.reply.abandon(error))
  }

  /** A late answer still completes the key, for as long as no verdict can have freed it. */
  private startGrace(graceMs: number): void {
    if (this.backlog) return
    this.isLate = this.run.isGuarded
    if (this.isLate) this.reply.refuse(GATEWAY_REFUSALS.timedOut)
    this.graceTimer = setTimeout(() => this.endGrace(), Math.min(graceMs, 2 ** 31 - 1)).unref()
  }

  private endGrace(): void {
    this.isGraceOver = true
    this.onEnded(undefined)
    if (this.isLate || this.res.destroyed) super.onHangUp()
  }
}

/** An upstream with a guard of its own marks an answer that is not its last word. */
function withUpstreamsOutcome(status: number, headers: HeaderMap): HeaderMap {
  if (status < 400 || !headers['idempotency-status'] || headers['idempotency-outcome'] !== undefined) return headers
  // Paused work has nothing in doubt, and goes on only if the retry reaches it.
  return { ...headers, 'idempotency-outcome': headers['idempotency-paused'] ? 'not-executed' : 'unknown' }
}
