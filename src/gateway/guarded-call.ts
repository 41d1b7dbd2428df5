import type { ClientRequest, IncomingMessage } from 'node:http'
import { pipeline } from 'node:stream'
import { chunkPacer, type Intake } from '../http/memory/collector.js'
import { HANDLER } from '../http/run/outcome.js'
import type { Run } from '../http/run/run.js'
import { type HeaderMap, headersOf } from './headers.js'
import type { Report } from './outages.js'
import { GATEWAY_REFUSALS } from './refusals.js'
import type { Reply } from './reply.js'
import type { Outgoing, Upstream } from './upstream.js'

/** The one sending of a guarded request. The response is held until its outcome is saved. */
export class GuardedCall {
  private request: ClientRequest | undefined
  /** Set just before the first byte is written, so without it nothing was sent. */
  private isSent = false
  private isAnswered = false
  private timedOut = false
  private graceTimer: NodeJS.Timeout | undefined

  constructor(
    private readonly run: Run,
    private readonly reply: Reply,
    graceMs: number,
  ) {
    run.onTimeout(() => {
      if (this.isAnswered) return
      this.timedOut = true
      reply.refuse(GATEWAY_REFUSALS.timedOut)
      // A late answer still completes the key, for as long as no verdict can have freed it.
      const stop = (): void => void this.request?.destroy(new Error('The grace period is over'))
      this.graceTimer = setTimeout(stop, Math.min(graceMs, 2 ** 31 - 1)).unref()
    })
  }

  /** Resolves once the outcome is saved, with the upstream's status if it gave one. `report` hears that status sooner. */
  send(upstream: Upstream, outgoing: Outgoing, report?: Report): Promise<number | undefined> {
    const answered = upstream.send(outgoing, (request) => {
      if (this.run.timedOut) throw new Error('The connection opened too late')
      this.request = request
      this.isSent = true
    })
    answered.then(
      ({ statusCode }) => report?.(statusCode),
      () => report?.(undefined),
    )
    return answered
      .then((response) => this.read(response))
      .then(
        ({ response, intake }) => this.deliver(response, intake),
        (error) => this.fail(error),
      )
  }

  /** Up to the end, or to where it is too large to store. The upstream waits while there is no room. */
  private read(response: IncomingMessage): Promise<{ response: IncomingMessage; intake: Intake }> {
    const intake = this.run.intakeFor(response.headers['content-length'])
    if (response.headers['transfer-encoding']) response.prependListener('data', chunkPacer(response))
    return new Promise((resolve, reject) => {
      const keep = (chunk: Buffer): void => {
        intake.add(chunk)
        if (intake.isTooLarge) {
          response.pause().off('data', keep)
          return resolve({ response, intake })
        }
        const room = intake.mayGoOn()
        if (room === true) return
        response.pause()
        void Promise.resolve(room).then(() => response.resume())
      }
      response.on('data', keep).on('error', reject)
      response.on('end', () => resolve({ response, intake }))
    })
  }

  private async deliver(response: IncomingMessage, intake: Intake): Promise<number> {
    this.end()
    const { statusCode: status = 0 } = response
    const { res } = this.reply
    const headers = withUpstreamsOutcome(status, this.reply.headersFrom(status, headersOf(response)))
    const isWhole = !intake.isTooLarge
    const body = intake.take()
    const delivery = await this.run.finish({ status, headers, body }, HANDLER)

    const { 'idempotency-outcome': _outcome, ...own } = headers
    const added = 'headers' in delivery ? delivery.headers : undefined
    const head = added ? await this.reply.withAdded(own, added) : own
    if (this.timedOut || res.destroyed || !this.writeHead(status, head)) {
      if (!isWhole) response.destroy()
    } else if (isWhole) res.end(body)
    else {
      res.write(body)
      // Either side's failure ends the other.
      pipeline(response, res, () => {})
    }
    return status
  }

  private writeHead(status: number, headers: HeaderMap): boolean {
    try {
      this.reply.res.writeHead(status, headers)
      return true
    } catch {
      // Node refuses to write some heads that it reads.
      this.reply.res.destroy()
      return false
    }
  }

  private async fail(error: Error): Promise<undefined> {
    this.end()
    const { run, isSent } = this
    // After the timeout the key is held already, and a verdict may have come since.
    if (!isSent) await run.cancel()
    else if (this.timedOut) run.giveUp()
    else await run.fail('connection-lost', error)
    if (!this.timedOut) this.reply.refuse(isSent ? GATEWAY_REFUSALS.broken : GATEWAY_REFUSALS.unreachable, error)
  }

  private end(): void {
    this.isAnswered = true
    clearTimeout(this.graceTimer)
  }
}

/** An upstream with a guard of its own marks an answer that is not its last word. */
export function withUpstreamsOutcome(status: number, headers: HeaderMap): HeaderMap {
  if (status < 400 || !headers['idempotency-status'] || headers['idempotency-outcome'] !== undefined) return headers
  // Paused work has nothing in doubt, and goes on only if the retry reaches it.
  return { ...headers, 'idempotency-outcome': headers['idempotency-paused'] ? 'not-executed' : 'unknown' }
}
