import type { Attempt, Result } from '../core/attempt.js'
import type { Context } from '../core/context.js'
import { type Cause, isOutcome, type Outcome } from '../core/record.js'
import type { ResponseHeaders, StoredResponse } from '../core/response.js'
import { outcomeOfStatus, type Profile } from './profiles.js'
import { REFUSALS, renderRefusal } from './refusals.js'

/** Overrules what a response's status would mean. Undefined leaves it to the profile; a throw holds the key. */
export type Classify = (response: StoredResponse) => Outcome | undefined | Promise<Outcome | undefined>

/** Tells a caller that the request may have taken effect, whatever the status says. */
export const HELD: ResponseHeaders = { 'idempotency-status': 'unknown' }

/** What the first caller gets: its own response with some headers more, or another in its place. */
export type Delivery = { readonly headers: ResponseHeaders | undefined } | { readonly instead: StoredResponse }

/** A request whose work may run. An adapter ends it with `finish`, `fail` or `cancel`; the first one counts. */
export class Run<Client = unknown> {
  private thrown = false
  private watched = true

  constructor(
    readonly operation: Attempt<Client>,
    private readonly context: Context<Client>,
    private readonly profile: Profile,
    private readonly classify: Classify | undefined,
  ) {}

  /** How much of a response is worth holding in memory. */
  get responseLimit(): number {
    return this.context.settings.limits.responseBytes
  }

  /** The handler threw. Whatever the framework now renders, the outcome is unknown, unless it was its own HTTP error. */
  threw(error: unknown): void {
    this.thrown ||= !isDeliberate(error)
  }

  /** The request has gone where a throw cannot be seen, so any error status may be a rendered one. */
  lostSight(): void {
    this.watched = false
  }

  /** Saves the outcome. No byte may leave before this resolves. A body over the limit need not be whole. */
  async finish(response: StoredResponse): Promise<Delivery> {
    const kept = response.body.length <= this.responseLimit ? response : undefined
    const [outcome, cause] = this.judge(response, this.classify && (await this.ask(this.classify, response)))
    // A saved 429 would tell a retry that nothing had happened.
    const savedError = outcomeOfStatus(this.profile, response.status) === 'unknown' ? kept : undefined
    const standing = await this.operation.finish(
      outcome === 'unknown' ? { outcome, cause, response: savedError } : { outcome, response: kept },
    )
    if (standing === 'in-doubt') return { instead: renderRefusal(this.profile, REFUSALS.running) }
    if (standing === 'rolled-back') return { instead: renderRefusal(this.profile, REFUSALS.unavailable) }
    return { headers: this.operation.held ? HELD : undefined }
  }

  /** The work ended with no whole response. */
  async fail(cause: Cause): Promise<void> {
    const { declared } = this.operation
    const result: Result =
      declared === 'executed' || declared === 'not-executed'
        ? { outcome: declared, response: undefined }
        : { outcome: 'unknown', cause: declared ? 'declared' : cause }
    await this.operation.finish(result)
  }

  /** The work never started. */
  async cancel(): Promise<void> {
    await this.operation.finish({ outcome: 'not-executed' })
  }

  /** The work's own word comes first, then `classify`, then the profile. A hook can always hold the key. */
  private judge(response: StoredResponse, classified: Outcome | 'failed' | undefined): [Outcome, Cause] {
    const header = response.headers['idempotency-outcome']?.toString().trim().toLowerCase()
    const declared = this.operation.declared ?? (header === undefined || isOutcome(header) ? header : 'unknown')
    if (classified === 'failed') return declared === 'executed' ? [declared, 'declared'] : ['unknown', 'hook-failed']
    if (declared) return [declared, 'declared']
    if (this.thrown || (!this.watched && response.status >= 400)) return ['unknown', 'throw']
    if (classified) return [classified, 'declared']
    return [outcomeOfStatus(this.profile, response.status), `status-${response.status}`]
  }

  private async ask(classify: Classify, response: StoredResponse): Promise<Outcome | 'failed' | undefined> {
    try {
      const outcome = await classify(response)
      if (outcome === undefined || isOutcome(outcome)) return outcome
      this.context.events.fault('classify', 'classify returned something that is not an outcome', this.operation)
    } catch (error) {
      this.context.events.fault('classify', error, this.operation)
    }
    return 'failed'
  }
}

/**
 * Whether the error is a framework's own way to answer with a status: `http-errors`, Nest's `HttpException` or
 * Hono's `HTTPException`. An HTTP client's error has a `status` too, but it is somebody else's.
 */
export function isDeliberate(error: unknown): boolean {
  if (!(error instanceof Error)) return false
  if ('expose' in error && typeof error.expose === 'boolean' && 'statusCode' in error && 'status' in error) {
    return error.statusCode === error.status
  }
  for (let kind = Object.getPrototypeOf(error); kind; kind = Object.getPrototypeOf(kind)) {
    if (/^_?(HttpException|HTTPException)$/.test(kind.constructor?.name) && 'getResponse' in error) return true
  }
  return false
}
