import { doubtStep } from '../model/losses.js'
import { isRunBy, type KeyRecord, type Outcome, type Reason, type StepRecord } from '../model/record.js'
import { keepCaught, mayRepeatStep, nextMove, type StepTerms, startStep } from '../model/steps.js'
import { settle } from '../model/verdicts.js'
import { stepIdOf } from '../step-id.js'
import { NoTransactionsError } from '../storage/errors.js'
import { startSpan } from '../tracing.js'
import type { Lease } from './lease.js'
import type { Parts } from './parts.js'
import { reportVerdict } from './reports.js'
import { traceStep } from './spans.js'
import { StepJournal, TOO_LARGE } from './step-journal.js'
import { askAboutStep } from './step-reconciler.js'
import { StepTransactions } from './step-transactions.js'
import type { Halt, StepAnswer, StepEnding, StepWork } from './step-work.js'
import type { TransactionParts } from './work-transaction.js'

/** Takes one attempt through its steps, one at a time. */
export class StepRunner<Client = unknown> {
  /** Set once, by the first thing that stops the run. */
  halt: Halt | undefined
  /** The name of the step that has been called and has not answered. */
  underWay: string | undefined
  /** Set if the run was stopped in a step's transaction. It resolves once that step's result is known. */
  stopping: Promise<void> | undefined
  readonly journal: StepJournal
  private isStopped = false
  /** What the last step threw, sealed, if it had no effect. */
  private caught: Uint8Array | undefined
  private readonly transactions: StepTransactions<Client>

  constructor(
    private readonly parts: TransactionParts<Client> & Pick<Parts<Client>, 'vault'>,
    private readonly lease: Lease<Client>,
    private readonly claimed: KeyRecord,
  ) {
    this.journal = new StepJournal(parts, lease, claimed)
    this.transactions = new StepTransactions(parts, lease, claimed, this.journal)
  }

  async run(work: StepWork<Client>): Promise<StepAnswer> {
    this.underWay = work.terms.name
    const span = startSpan('unavez step')
    const answer = await (span
      ? traceStep(span, { name: work.terms.name, claimed: this.claimed, route: this.lease.terms.route }, () =>
          this.pass(work),
        )
      : this.pass(work))
    this.underWay = undefined
    this.journal.position++
    return answer
  }

  haltWith(kind: Halt['kind'], message: string, reason: Reason = { cause: 'throw' }): StepAnswer {
    if (!this.halt && (kind === 'mismatch' || kind === 'misuse'))
      this.parts.events.fault('steps', message, this.claimed)
    this.halt ??= { kind, message, reason }
    return { kind: 'halt', halt: this.halt }
  }

  /** No step starts from now on. One that is under way is still heard, unless all that it does is a transaction. */
  stop(): void {
    this.isStopped = true
    this.stopping = this.transactions.stop(this.underWay) ?? this.stopping
  }

  /** The ending of a step whose value cannot be stored. If its effect stands, a verdict has to give it one. */
  withoutValue(name: string, outcome: Outcome, problem: string): StepEnding {
    const message = `The value of the step "${name}" is not stored. ${problem}. Return only what later code needs.`
    if (outcome === 'executed' && !this.transactions.open) {
      this.parts.events.fault('value', message, this.claimed)
      return { outcome: 'unknown', reason: { cause: 'value-not-stored' }, hadEffect: true }
    }
    this.haltWith('misuse', message)
    return { outcome: 'not-executed', restsOnRollback: true }
  }

  private async pass(work: StepWork<Client>): Promise<StepAnswer> {
    const { name } = work.terms
    let hasAsked = false
    // A late result or a verdict can change the step at any write, so each turn starts from the record.
    for (;;) {
      const { record, now } = this.lease.latest()
      if (this.halt || !record || !isRunBy(record, this.lease.owner.attemptId) || !this.mayStart())
        return this.haltAsStale(name)
      const next = nextMove(record, this.journal.position, work.terms, now)
      if (next.move === 'recall') return this.answerOf(next.step)
      if (next.move === 'mismatch') return this.haltAsMismatch(next.step, work.terms)
      if (this.caught && !this.journal.hasRoomFor(this.caught)) {
        return this.haltWith('misuse', `The error that was caught before the step "${name}" is too large. ${TOO_LARGE}`)
      }
      if (next.move === 'start') {
        // A crash must leave a suspect in doubt, so its start is recorded like that of a step with no transaction.
        const isSuspect = work.terms.transactional && this.transactions.isSuspect(name)
        if (await this.start(work.terms, isSuspect)) return this.perform(work)
      } else if (next.move === 'doubt') {
        await this.doubt(work.terms)
      } else if (!work.reconcile || hasAsked) {
        return this.haltWith(
          hasAsked ? 'doubt' : 'unsettled',
          `The step "${name}" may have had its effect, and is held`,
        )
      } else {
        hasAsked = true
        await this.ask(work, record, now)
      }
    }
  }

  /** The grace period counts from the timeout, so no step may start after that, even if its timer has yet to fire. */
  private mayStart(): boolean {
    return !this.isStopped && this.lease.elapsedMs < this.lease.terms.timeoutMs
  }

  /** Whether the step's start is durable, and its work may run. */
  private async start(terms: StepTerms, isSuspect: boolean): Promise<boolean> {
    const { lease } = this
    const { position } = this.journal
    const { runtime } = this.parts
    const { name } = terms
    const before = lease.latest().record?.steps[position]
    const recorded = isSuspect ? { ...terms, transactional: false } : terms
    const sentAt = runtime.now()
    // Until the work begins, whatever ends this run must say that the step did not run.
    this.journal.unsaved = { name, outcome: 'not-executed' }
    try {
      const { written, record, now } = await lease.writeIfOwned((latest, at) =>
        nextMove(latest, position, terms, at).move === 'start'
          ? startStep(keepCaught(latest, position, this.caught), position, recorded, lease.owner.attemptId, at)
          : undefined,
      )
      if (!written) return false
      const isLate =
        record?.steps[position]?.repeats && before && !mayRepeatStep(before, terms, now + runtime.now() - sentAt)
      if (!isLate && !this.halt && this.mayStart()) {
        this.journal.unsaved = undefined
        return true
      }
      await this.journal.save({ name, outcome: 'not-executed' })
      this.haltAsStale(name)
    } catch {
      this.haltWith('store', `The store did not take the start of the step "${name}", so it did not run`)
    }
    return false
  }

  private async perform(work: StepWork<Client>): Promise<StepAnswer> {
    const { runtime, events } = this.parts
    const { name, transactional } = work.terms
    this.caught = undefined
    if (transactional && !(await this.begin(name))) return this.haltAsStale(name)
    const transaction = this.transactions.open
    const startedAt = runtime.now()
    const wanted = this.withinLimit(
      name,
      await work.perform(stepIdOf(this.claimed.operationId, name), transaction?.client),
    )
    const { ending, saved } = transaction
      ? await this.transactions.end(transaction, name, wanted)
      : { ending: wanted, saved: await this.journal.save(this.journal.seal(name, wanted)) }

    if (ending.outcome === 'not-executed' && ending.thrown) this.caught = this.journal.sealValue(name, ending.thrown)
    const step = saved?.operationId === this.claimed.operationId ? saved.steps[this.journal.position] : undefined
    const isUncommitted = transactional && ending.outcome === 'executed' && step?.state !== 'done'
    const outcome: Outcome = isUncommitted ? (saved ? 'not-executed' : 'unknown') : ending.outcome
    const { tenant, key, operationId } = this.claimed
    const about = { tenant, key, operationId, route: this.lease.terms.route, step: name }
    events.emit({ type: 'step', ...about, outcome, durationMs: runtime.now() - startedAt })

    if (step?.name === name && step.state === 'done') return this.answerOf(step)
    const inDoubt = `The step "${name}" may have had its effect, and is held`
    if (ending.outcome === 'unknown') return this.haltWith('doubt', inDoubt, ending.reason)
    const notTaken = `The store did not take the result of the step "${name}"`
    if (!saved || isUncommitted) return this.haltWith(!saved && isUncommitted ? 'undecided' : 'store', notTaken)
    if (step?.name !== name || step.attemptId !== this.lease.owner.attemptId) return this.haltAsStale(name)
    return step.state === 'no-effect' && !this.halt ? this.answerOf(step) : this.haltWith('doubt', inDoubt)
  }

  private async begin(name: string): Promise<boolean> {
    try {
      const begun = await this.parts.records.begin()
      if (!this.isStopped) {
        this.transactions.adopt(name, begun)
        return true
      }
      void begun.rollback()
    } catch (error) {
      if (error instanceof NoTransactionsError) this.haltWith('misuse', `The step "${name}": ${error.message}`)
      else this.haltWith('store', `The store did not begin a transaction for the step "${name}", so it did not run`)
    }
    await this.journal.save({ name, outcome: 'not-executed' })
    return false
  }

  private async doubt(terms: StepTerms): Promise<void> {
    const { position } = this.journal
    try {
      await this.lease.writeIfOwned((latest, at) =>
        nextMove(latest, position, terms, at).move === 'doubt'
          ? doubtStep(keepCaught(latest, position, this.caught), position, terms, at)
          : undefined,
      )
    } catch {
      this.haltWith('store', `The store did not take the doubt about the step "${terms.name}", so it did not run`)
    }
  }

  private async ask(work: StepWork<Client>, record: KeyRecord, askedAt: number): Promise<void> {
    const { name } = work.terms
    const verdict = await askAboutStep(this.parts, this.journal, work, record, askedAt)
    if (!verdict) return
    try {
      reportVerdict(this.parts.events, await this.lease.writeIfOwned((latest, now) => settle(latest, verdict, now)))
    } catch {
      this.haltWith('store', `The store did not take the verdict on the step "${name}"`)
    }
  }

  private withinLimit(name: string, ending: StepEnding): StepEnding {
    if (ending.outcome === 'unknown' || !ending.value || this.journal.hasRoomFor(ending.value)) return ending
    return this.withoutValue(name, ending.outcome, TOO_LARGE)
  }

  private answerOf({ name, value, error }: StepRecord): StepAnswer {
    if (!value) return { kind: 'error', error }
    try {
      const plain = this.journal.openValue(name, value)
      return error ? { kind: 'error', error, thrown: plain } : { kind: 'value', value: plain }
    } catch (cause) {
      this.parts.events.fault('record', cause, this.claimed)
      return this.haltWith('store', `The value of the step "${name}" cannot be read`)
    }
  }

  private haltAsStale(name: string): StepAnswer {
    return this.haltWith('stale', `The step "${name}" cannot go on, because this attempt no longer has its key`)
  }

  private haltAsMismatch(recorded: StepRecord, wanted: StepTerms): StepAnswer {
    const difference = recorded.name === wanted.name ? 'brings it another input' : `has "${wanted.name}" there`
    return this.haltAsChanged(`step ${this.journal.position + 1} is "${recorded.name}", and this code ${difference}`)
  }

  haltAsChanged(difference: string): StepAnswer {
    const message = `The code does not match this key's steps: ${difference}. Roll the code back, and retry.`
    return this.haltWith('mismatch', message, { cause: 'steps-changed' })
  }
}
