/** One run of the user's work, from its claim until its ending is saved. */
import { claim, withdraw } from '../../model/claims.js'
import { type Result, wholeWork } from '../../model/effects.js'
import { type KeyId, type KeyRecord, NO_FINGERPRINT, type Snapshot, type Terms, WHOLE } from '../../model/record.js'
import type { Reception, Sealer } from '../claiming/request.js'
import type { Parts } from '../parts.js'
import { endSpan, startSpan } from '../tracing.js'
import { type Ended, Executor, hasTaken } from './executor.js'
import { DurableJournal, type Journal, MemoryJournal } from './journal.js'
import type { Halt } from './step-answer.js'
import { StepRunner } from './step-runner.js'
import type { EffectTransaction } from './transaction.js'

/** What the one who asked for the work may be told, once its attempt has ended. */
export interface Conclusion {
  /** The state in which the key is held, if it is. Whatever answer goes out is then provisional. */
  readonly held: 'unknown' | 'paused' | undefined
  /**
   * Why the work's own answer must not go out as its result. `rolled-back`: its transaction did not commit.
   * `undecided`: a commit or a resumable run's answer may still land, or another attempt has the key.
   */
  readonly withheld: 'rolled-back' | 'undecided' | Halt['kind'] | undefined
  /** The record of a run with steps, if the store has taken its ending. */
  readonly saved?: KeyRecord | undefined
}

const FINAL: Conclusion = { held: undefined, withheld: undefined }

/** Hears how unguarded work ended, or undefined if it never started. It resolves when the answer may leave. */
export type Recorder = (ending: Result | undefined, reception: Reception | undefined) => Promise<void>

interface Hooks {
  /** Hears when the attempt stops running, at its timeout and at its end, with the record if it was saved. */
  readonly onStop?: ((saved: Snapshot | undefined) => void) | undefined
  readonly recorder?: Recorder | undefined
}

export class Attempt<Client = unknown> {
  /** Only for resumable work. */
  readonly steps: StepRunner<Client> | undefined
  seal: Sealer | undefined
  /** The key is a defined operation's, so this attempt has no more say in it. */
  isHandedOver = false
  /** Of the request whose operation a retry comes to ask. It has no claim, so the key may go to another meanwhile. */
  visited: string | undefined
  private readonly executor: Executor<Client>
  private readonly startedAt: number
  private timeout: Promise<unknown> | undefined
  private cancelTimer: (() => void) | undefined
  private readonly timeoutListeners: ((saved: Promise<unknown>) => void)[] = []
  private concluded: Promise<Conclusion> | undefined

  /** The claim is written, and its lease is kept from now on. */
  static guarded<Client>(parts: Parts<Client>, claimed: KeyRecord, onStop: Hooks['onStop']): Attempt<Client> {
    const attempt = new Attempt(parts, new DurableJournal(parts, claimed), claimed, { onStop })
    attempt.startTimer()
    return attempt
  }

  /** For work that runs whatever its key says: with no key, or in observe mode. No store has a say in its answer. */
  static unguarded<Client>(
    parts: Parts<Client>,
    { operationId, ...id }: KeyId & { readonly operationId: string },
    terms: Terms,
    recorder: Recorder | undefined,
  ): Attempt<Client> {
    const effect = terms.resumable ? undefined : wholeWork()
    const wanted = { ...id, service: '', fingerprint: NO_FINGERPRINT, rules: undefined, labels: {}, terms, effect }
    const claimed = claim(undefined, wanted, false, { attemptId: operationId, operationId }, 0)
    return new Attempt(parts, new MemoryJournal(parts, claimed), claimed, { recorder })
  }

  private constructor(
    private readonly parts: Parts<Client>,
    private readonly journal: Journal<Client>,
    readonly claimed: KeyRecord,
    private readonly hooks: Hooks,
  ) {
    this.startedAt = parts.runtime.now()
    this.executor = new Executor(parts, journal, claimed)
    this.steps = this.terms.resumable ? new StepRunner(parts, this.executor, () => this.isPastTimeout) : undefined
  }

  get terms(): Terms {
    return this.executor.terms
  }

  get isGuarded(): boolean {
    return this.journal.isDurable || this.isHandedOver
  }

  /** The record as last seen. */
  get latest(): Snapshot {
    return this.journal.latest()
  }

  /** Only for plain work with `transaction: true`. */
  get transaction(): EffectTransaction<Client> | undefined {
    return this.steps ? undefined : this.executor.transaction
  }

  get hasEnded(): boolean {
    return this.concluded !== undefined
  }

  get timedOut(): boolean {
    return this.timeout !== undefined
  }

  /** True also while the timeout's timer has yet to fire, as after a freeze. Unguarded work has all the time it wants. */
  get isPastTimeout(): boolean {
    return this.isGuarded && (this.timedOut || this.parts.runtime.now() >= this.journal.deadline)
  }

  private get elapsedMs(): number {
    return this.parts.runtime.now() - this.startedAt
  }

  /** An unguarded attempt needs it only if somebody will report its ending. */
  startTimer(): void {
    this.journal.start(() => this.timeOut())
  }

  /** While `mustYield` is true, the run starts no further step, and its key is due again at once. */
  yieldWhen(mustYield: () => boolean): void {
    this.steps?.reasonsToYield.push(mustYield)
  }

  /** From now on it writes nothing. Its request is still timed, so that one that is never answered holds no memory. */
  handOver(): void {
    const { parts, journal, hooks, terms } = this
    this.isHandedOver = true
    journal.stop()
    hooks.onStop?.(undefined)
    if (!this.hasEnded && !this.timedOut)
      this.cancelTimer = parts.runtime.after(terms.timeoutMs, () => this.timeOut(), true)
  }

  /** Rejects if the store fails. */
  async beginTransaction(): Promise<void> {
    await this.executor.beginTransaction(WHOLE)
  }

  /** Calls `listener` at the timeout, with a promise of the moment when the key is held. */
  onTimeout(listener: (saved: Promise<unknown>) => void): void {
    if (this.timeout) listener(this.timeout)
    else this.timeoutListeners.push(listener)
  }

  /**
   * Saves how the work ended. It resolves once that is durable, or the store has had its time, and never rejects.
   * Only the first call counts. Its payload is not sealed yet.
   */
  finish(ending: Result, reception?: Reception): Promise<Conclusion> {
    if (this.isHandedOver) {
      this.cancelTimer?.()
      this.concluded ??= Promise.resolve(FINAL)
    }
    this.concluded ??= this.isGuarded ? this.end(ending, reception) : this.endUnguarded(ending, reception)
    return this.concluded
  }

  /** Takes the claim back, before any work has started. */
  withdraw(how = withdraw): Promise<Conclusion> {
    this.concluded ??= this.takeBack(how)
    return this.concluded
  }

  private async takeBack(how: typeof withdraw): Promise<Conclusion> {
    this.journal.stop()
    this.cancelTimer?.()
    await this.transaction?.rollback()
    const saved = await this.journal.save((record, now) => how(record, this.executor.owner.attemptId, now))
    this.hooks.onStop?.(saved)
    await this.hooks.recorder?.(undefined, undefined)
    return FINAL
  }

  private timeOut(): void {
    // A handler that never answers must not keep its connection for good.
    const abandoned = this.transaction?.abandon()
    this.timeout =
      this.isGuarded && !this.isHandedOver
        ? this.end({ outcome: 'unknown', reason: { cause: 'timeout' } })
        : Promise.resolve(abandoned)
    for (const listener of this.timeoutListeners) listener(this.timeout)
  }

  private async end(given: Result, reception?: Reception): Promise<Conclusion> {
    const { parts, journal, executor, claimed, steps } = this
    journal.stop()
    const span = startSpan('unavez outcome')
    const reviewed = steps ? await steps.stop(given) : given
    const reduced = this.seal && reception && (await this.seal(reviewed, reception))
    const wanted = reduced?.ending ?? reviewed
    const before = journal.latest().record
    const ended = await executor.end(WHOLE, wanted, reduced?.sealed)
    if (steps && before && ended.saved) this.discardValues(before, ended.saved)
    const conclusion = this.conclusionOf(wanted, ended)

    const { result, saved } = ended
    const ownReason = conclusion.held && result.outcome !== 'executed' ? result.reason : undefined
    // An unknown key's record knows best why it is held: the doubt may be older than this attempt.
    const reason = (conclusion.held === 'unknown' && saved?.doubt) || ownReason
    const outcome = steps && result.outcome === 'unknown' ? 'not-executed' : result.outcome
    const rest = saved?.state === 'waiting' || saved?.state === 'cancelled' ? saved.state : undefined
    const finished = {
      type: 'finished',
      tenant: claimed.tenant,
      key: claimed.key,
      operationId: claimed.operationId,
      route: this.terms.route,
      outcome:
        !steps && conclusion.withheld === 'undecided' ? 'unknown' : ((steps && rest) ?? conclusion.held ?? outcome),
      cause: reason?.cause,
      error: reason?.error,
      durationMs: this.elapsedMs,
    } as const
    if (span) {
      const attributes = { 'unavez.outcome': finished.outcome, 'unavez.cause': finished.cause }
      const failed = finished.outcome === 'unknown'
      endSpan(span, { about: finished, route: finished.route, attributes, failed, error: finished.error })
    }
    parts.events.emit(finished)
    this.hooks.onStop?.(saved && { record: saved, now: journal.latest().now })
    // V8 may put this list among its old objects, where a dropped one would keep the whole request until a full collection.
    this.timeoutListeners.length = 0
    return conclusion
  }

  /** A key that ends drops its input and its steps' values. Chunks that are missed are noise, and expire. */
  private discardValues(before: KeyRecord, after: KeyRecord): void {
    const { payloads, backlog } = this.parts
    const isDropped = after.effects.length === 0 && payloads.chunksOf(before).length > 0
    if (isDropped) void backlog.add(() => payloads.discard(before, after))
  }

  private conclusionOf(wanted: Result, { result, saved }: Ended): Conclusion {
    const { claimed, steps } = this
    if (!steps && wanted.outcome === 'executed') {
      // A rejection has not completed its key while another start may yet succeed.
      if (result.outcome === 'executed')
        return saved?.effects[0]?.wasRejected ? { held: 'unknown', withheld: undefined } : FINAL
      if (result.outcome === 'unknown') return { held: 'unknown', withheld: 'doubt' }
      return { held: undefined, withheld: saved ? 'rolled-back' : 'undecided' }
    }
    const record = saved ?? this.journal.predict()
    const held = heldAs(record)
    if (!steps) {
      // "Nothing happened" is true of the key only if no other attempt has had its effect.
      const mayBePaid = record.state !== 'released' && (claimed.attempt?.continues || record.hadEffect)
      return result.outcome === 'unknown' || held || mayBePaid ? { held: 'unknown', withheld: undefined } : FINAL
    }
    const isOurs = record.attempt ? record.attempt.id === claimed.attempt?.id : hasTaken(claimed, record, WHOLE, result)
    // Until it has completed the key, an answer is not final: a later run might go another way.
    const isUnsavedAnswer = result.outcome === 'executed' && !held && saved?.state !== 'completed'
    if (!isOurs || isUnsavedAnswer) return { held, withheld: 'undecided', saved }
    // An answer that was given while a step was still running has not completed the key.
    return { held, withheld: steps.halt?.kind ?? (held && result.outcome === 'executed' ? 'doubt' : undefined), saved }
  }

  private async endUnguarded(wanted: Result, reception: Reception | undefined): Promise<Conclusion> {
    this.journal.stop()
    const { result, saved } = await this.executor.end(WHOLE, wanted)
    // A retry could not skip the steps that have run. So a run that stops after one of them must not free its key.
    const isSuccess = result.outcome === 'executed' && !result.isRejection
    const isHalfDone = saved && heldAs(saved) && !isSuccess && result.outcome !== 'unknown'
    const reason = saved?.doubt ?? (result.outcome === 'not-executed' ? result.reason : undefined)
    await this.hooks.recorder?.(
      isHalfDone ? { outcome: 'unknown', reason: reason ?? { cause: 'declared' } } : result,
      reception,
    )
    if (wanted.outcome !== 'executed' || result.outcome === 'executed') return FINAL
    return { held: undefined, withheld: result.outcome === 'unknown' ? 'undecided' : 'rolled-back' }
  }
}

function heldAs({ state }: KeyRecord): Conclusion['held'] {
  if (state === 'waiting') return 'paused'
  return state === 'unknown' || state === 'paused' ? state : undefined
}
