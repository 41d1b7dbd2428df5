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
  /** Once the handler has thrown or let go: the status that it meant, or 0 for none. */
  private meant: number | undefined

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

  /** The handler threw. The outcome is unknown, unless it was the framework's own HTTP error and is rendered as such. */
  threw(error: unknown): void {
    this.thrown = true
    const status = deliberateStatusOf(error)
    this.meant = status === undefined ? 0 : (this.meant ?? status)
  }

  /** The request has gone where a throw cannot be seen, so any error status but `meant` may be a rendered one. */
  lostSight(meant = 0): void {
    this.meant ??= meant
  }

  /** Saves the outcome. No byte may leave before this resolves. A body over the limit need not be whole. */
  async finish(response: StoredResponse): Promise<Delivery> {
    const { operation, profile } = this
    const accidental = this.isAccidental(response.status)
    const [outcome, cause] = this.judge(
      response,
      accidental,
      this.classify && (await this.ask(this.classify, response)),
    )
    // A 429 that was made of a throw, or that hides a doubt, would tell a retry that nothing had happened.
    const truthful = outcome === 'unknown' ? outcomeOfStatus(profile, response.status) === 'unknown' : !accidental
    const kept = truthful && response.body.length <= this.responseLimit ? response : undefined
    const standing = await operation.finish(
      outcome === 'unknown' ? { outcome, cause, response: kept } : { outcome, response: kept },
    )
    if (standing === 'in-doubt') return { instead: renderRefusal(profile, REFUSALS.running) }
    if (standing === 'rolled-back') return { instead: renderRefusal(profile, REFUSALS.unavailable) }
    return { headers: operation.held || (outcome === 'executed' && accidental) ? HELD : undefined }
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

  /** Whether the status was made of an error, rather than chosen by the handler. */
  private isAccidental(status: number): boolean {
    const { meant, profile } = this
    // No throw may commit half of a transaction.
    if (this.thrown && this.operation.isTransactional) return true
    if (meant === undefined || meant === status || (status < 400 && !this.thrown)) return false
    return meant < 400 || outcomeOfStatus(profile, meant) !== outcomeOfStatus(profile, status)
  }

  /** The work's own word comes first, then `classify`, then the profile. */
  private judge(
    response: StoredResponse,
    accidental: boolean,
    classified: Outcome | 'failed' | undefined,
  ): [Outcome, Cause] {
    const header = response.headers['idempotency-outcome']?.toString().trim().toLowerCase()
    const declared = this.operation.declared ?? (header === undefined || isOutcome(header) ? header : 'unknown')
    if (classified === 'failed') return declared === 'executed' ? [declared, 'declared'] : ['unknown', 'hook-failed']
    if (declared) return [declared, 'declared']
    if (accidental) return ['unknown', 'throw']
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
 * The status of a framework's own way to answer by throwing: `http-errors`, Nest's `HttpException` or Hono's
 * `HTTPException`. An HTTP client's error has a `status` too, but it is somebody else's.
 */
export function deliberateStatusOf(error: unknown): number | undefined {
  if (!(error instanceof Error) || !('status' in error) || typeof error.status !== 'number') return undefined
  const { status } = error
  if ('expose' in error && typeof error.expose === 'boolean' && 'statusCode' in error && error.statusCode === status)
    return status
  for (let kind = Object.getPrototypeOf(error); kind; kind = Object.getPrototypeOf(kind)) {
    if (/^_?(HttpException|HTTPException)$/.test(kind.constructor?.name) && 'getResponse' in error) return status
  }
  return undefined
}
