import type { Attempt, Result } from '../core/engine/attempt.js'
import type { Context } from '../core/engine/context.js'
import { type Cause, isOutcome, type Outcome } from '../core/model/record.js'
import { type Author, speaksForHandler } from './author.js'
import { outcomeOfStatus, type Profile } from './profiles.js'
import { REFUSALS, renderRefusal } from './refusals.js'
import type { ResponseHeaders, StoredResponse } from './response.js'

/** Overrules what a response's status would mean. Undefined leaves it to the profile; a throw holds the key. */
export type Classify = (response: StoredResponse) => Outcome | undefined | Promise<Outcome | undefined>

/** Tells a caller that the request may have taken effect, whatever the status says. */
export const HELD: ResponseHeaders = { 'idempotency-status': 'unknown' }

/** What the first caller gets: its own response with some headers more, or another in its place. */
export type Delivery = { readonly headers: ResponseHeaders | undefined } | { readonly instead: StoredResponse }

/** A request whose work may run. An adapter ends it with `finish`, `fail` or `cancel`; the first one counts. */
export class Run<Client = unknown> {
  private thrown: { error: unknown } | undefined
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
    if (this.meant === undefined) this.thrown ??= { error }
  }

  /** The request has gone where a throw cannot be seen, so any error status but `meant` may be a rendered one. */
  lostSight(meant = 0): void {
    this.meant ??= meant
  }

  /** Saves the outcome. No byte may leave before this resolves. A body over the limit need not be whole. */
  async finish(response: StoredResponse, author: Author = this.author()): Promise<Delivery> {
    const { operation, profile } = this
    const accidental =
      (author.by === 'error-handler' && operation.isTransactional) ||
      !speaksForHandler(author, response.status, profile)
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
  async fail(cause: Cause, _error?: unknown): Promise<void> {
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

  private author(): Author {
    if (this.thrown) return { by: 'error-handler', error: this.thrown.error }
    return this.meant === undefined ? { by: 'handler' } : { by: 'later-code', handlerStatus: this.meant || undefined }
  }

  /** Whether the attempt has run past its timeout. */
  get timedOut(): boolean {
    return this.operation.timedOut
  }

  /** Calls `listener` at the timeout, once the key is held. A run that has ended by then never calls it. */
  onTimeout(listener: () => void): void {
    this.operation.onTimeout = listener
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
