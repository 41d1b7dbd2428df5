/** Takes one attempt through its steps, one at a time. The model says what to do at each, and the executor ends it. */

import { callOff, nextUndo, pointOfNoReturn } from '../../model/cancels.js'
import type { Result } from '../../model/effects.js'
import {
  type Effect,
  type EffectTerms,
  isLateRepeat,
  isRunBy,
  isWait,
  type KeyRecord,
  type Outcome,
  type Reason,
} from '../../model/record.js'
import { doubtStep, keepCaught, keepReference, nextMove, startStep, stepPassedOver } from '../../model/steps.js'
import { settle } from '../../model/verdicts.js'
import { askReconciler, type ReconcilerAnswer, reportVerdict } from '../background/reconciler.js'
import type { Parts } from '../parts.js'
import { stepIdOf } from '../step-id.js'
import { hasRoomFor, TOO_LARGE } from '../storage/payloads.js'
import { NoTransactionsError } from '../storage/store.js'
import { startSpan } from '../tracing.js'
import type { Executor } from './executor.js'
import type { Journal } from './journal.js'
import { type Halt, type Halted, QUEUED, type StepAnswer, traceStep } from './step-answer.js'
import { transactionTitle } from './transaction.js'
import { takenSignal, WaitRunner, type WaitWork } from './wait-runner.js'

export interface StepWork<Client> {
  readonly terms: EffectTerms
  /** Does the work, and never rejects. */
  perform(id: string, transaction: Client | undefined): Promise<StepResult>
  reconcile?: ((id: string) => Promise<ReconcilerAnswer | undefined>) | undefined
}

/** `thrown` is its error as a value, which is stored only if the handler catches it and goes on to another step. */
export type StepResult = Result & { readonly thrown?: Uint8Array | undefined }

const NOT_EXECUTED: Result = { outcome: 'not-executed' }

export class StepRunner<Client = unknown> {
  /** Set once, by the first thing that stops the run. */
  halt: Halt | undefined
  /** The name of the step that has been called and has not answered. */
  underWay: string | undefined
  readonly reasonsToYield: (() => boolean)[] = []
  private readonly journal: Journal<Client>
  private readonly claimed: KeyRecord
  /** How many steps this run has passed. */
  private position = 0
  /** The step whose start may be written, and whose work has not begun. */
  private unbegun: string | undefined
  /** What the last step threw, if it had no effect. */
  private caught: { readonly name: string; readonly thrown: Uint8Array } | undefined
  private isStopped = false

  constructor(
    private readonly parts: Parts<Client>,
    private readonly executor: Executor<Client>,
    private readonly isPastTimeout: () => boolean,
  ) {
    this.journal = executor.journal
    this.claimed = executor.claimed
  }

  get hasTransactions(): boolean {
    return this.parts.records.hasTransactions
  }

  async run(work: StepWork<Client> | WaitWork): Promise<StepAnswer> {
    const { name } = work.terms
    this.underWay = name
    const span = this.journal.isDurable && startSpan('unavez step')
    const answer = await (span
      ? traceStep(span, { name, claimed: this.claimed, route: this.executor.terms.route }, () => this.pass(work))
      : this.pass(work))
    this.underWay = undefined
    this.position++
    return answer
  }

  haltWith(kind: Halt['kind'], message: string, reason: Reason = { cause: 'throw' }): Halted {
    const isFault = kind === 'mismatch' || kind === 'misuse'
    // An unguarded handler gets its step's own error, and may go on as it would with no guard.
    if (!isFault && !this.journal.isDurable) return { kind: 'halt', halt: { kind, message, reason } }
    if (isFault && !this.halt) this.parts.events.fault('steps', message, this.claimed)
    this.halt ??= { kind, message, reason }
    return { kind: 'halt', halt: this.halt }
  }

  /** Has the next save record the reference of a step whose value came from a verdict. */
  noteReference(name: string, referenceOf: () => string | undefined): void {
    const step = this.journal.latest().record?.effects.find((effect) => effect.name === name)
    const reference = step?.state === 'done' && step.reference === undefined ? referenceOf() : undefined
    if (reference === undefined) return
    this.journal.note((record) =>
      record.operationId === this.claimed.operationId ? keepReference(record, name, reference) : undefined,
    )
  }

  /** Stores the handler's own cancel. Past the point of no return it stores nothing, and gives that step. */
  async cancel(reason: string): Promise<Effect | undefined> {
    const { record } = this.journal.latest()
    if (!record || record.cancel || !this.hasSeenAll(record)) return undefined
    const cancel = { by: 'handler', reason, undoes: true }
    const noReturn = pointOfNoReturn(record)
    if (noReturn) return noReturn
    // A late result may yet show a point of no return, and then the undoing stops there.
    await this.journal
      .writeIfOwned((latest, now) => callOff(latest, cancel, now))
      .catch(() => this.haltWith('store', 'The store did not take the cancel'))
    return undefined
  }

  /** If the key has a cancel and the run may go on, this moves it to its next undo, and gives the step to undo. */
  nextToUndo(): Effect | undefined {
    const { record } = this.journal.latest()
    if (!record?.cancel || !this.hasSeenAll(record)) return undefined
    const next = nextUndo(record)
    if (this.halt?.kind === 'cancelled') this.halt = undefined
    this.position = next?.position ?? record.effects.length
    return next?.step
  }

  /** Whether the handler has come past every recorded step, and nothing but a cancel has stopped it. */
  private hasSeenAll(record: KeyRecord): boolean {
    const isStopped = this.halt !== undefined && this.halt.kind !== 'cancelled'
    return !isStopped && this.underWay === undefined && !stepPassedOver(record, this.position)
  }

  /** The result of a step whose value cannot be stored. If its effect stands, a verdict has to give it one. */
  withoutValue(name: string, outcome: Outcome, problem: string): Result {
    const message = `The value of the step "${name}" is not stored. ${problem}. Return only what later code needs.`
    if (outcome === 'executed' && !this.executor.transaction) {
      this.parts.events.fault('value', message, this.claimed)
      return { outcome: 'unknown', reason: { cause: 'value-not-stored' }, hadEffect: true }
    }
    this.haltWith('misuse', message)
    return outcome === 'executed' ? { outcome: 'unknown', reason: { cause: 'throw' } } : NOT_EXECUTED
  }

  /** No step starts from now on. It gives the run's ending, less what the steps do not bear out. */
  async stop(ending: Result): Promise<Result> {
    const { journal, executor, underWay, unbegun } = this
    this.isStopped = true
    const { record } = journal.latest()
    const passedOver = record && stepPassedOver(record, this.position)
    // A run that has undone all that it saw has come to its end too.
    const isAnswer = ending.outcome === 'executed' || ending.reason?.cause === 'queued'
    if (underWay !== undefined && isAnswer) {
      this.haltWith('misuse', `The final answer came before the step "${underWay}" had ended: await every step`)
    }
    if (passedOver && isAnswer) {
      this.haltAsChanged(`"${passedOver.name}" has run, and this code gave its final answer without coming to it`)
    }
    const { halt } = this
    const reason = halt?.reason ?? (ending.outcome === 'executed' ? undefined : ending.reason) ?? { cause: 'declared' }
    if (unbegun !== undefined) journal.note(executor.transitionFor(unbegun, NOT_EXECUTED))
    // A step that is under way is still heard, unless all that it does is a transaction.
    else if (underWay !== undefined) await executor.abandon(underWay, reason)

    if (halt?.kind === 'doubt' && ending.outcome === 'unknown') return { ...ending, reason }
    if (halt) return { outcome: 'not-executed', reason }
    // A handler can say that nothing remains of its steps only if it has seen them all.
    const hasSeenAll = !passedOver && underWay === undefined
    return ending.outcome === 'not-executed' && !hasSeenAll ? { ...ending, startsOver: false } : ending
  }

  private async pass(work: StepWork<Client> | WaitWork): Promise<StepAnswer> {
    const { terms } = work
    const { name } = terms
    let hasAsked = false
    // A late result or a verdict can change the step at any write, so each turn starts from the record.
    for (;;) {
      const { record, now } = this.journal.latest()
      if (!record || !this.mayStart(record)) return this.haltAsStale(name)
      const next = nextMove(record, this.position, terms, now)
      if (next.move === 'recall') return this.recall(next.step)
      if (next.move === 'mismatch') return this.haltAsMismatch(next.step, terms)
      if (next.move === 'cancel')
        return this.haltWith('cancelled', `The operation is cancelled, so "${name}" does not start`, QUEUED)
      if (this.mustYield()) return this.haltWith('yielded', `The step "${name}" is left for another run`, QUEUED)
      try {
        if (!('perform' in work)) {
          if (next.move === 'ask') return this.haltWith('unsettled', inDoubt(name))
          if (await this.wait(work, next.move))
            return this.haltWith('waiting', `The operation waits for "${name}"`, QUEUED)
        } else if (next.move === 'start' || next.move === 'doubt') {
          if (await this.start(terms, next.move)) return await this.perform(work)
        } else if (work.reconcile && !hasAsked) {
          hasAsked = true
          await this.reconcile(work, record, now)
        } else return this.haltWith(hasAsked ? 'doubt' : 'unsettled', inDoubt(name))
      } catch (error) {
        if (error instanceof NoTransactionsError) return this.haltWith('misuse', `The step "${name}": ${error.message}`)
        return this.haltWith('store', `The store failed before the step "${name}", so it did not run`)
      }
    }
  }

  /** The grace period counts from the timeout, so no step may start after that, even if its timer has yet to fire. */
  private mayStart(record: KeyRecord | undefined): boolean {
    if (!this.journal.isDurable) return true
    return !this.halt && !this.isStopped && !this.isPastTimeout() && isRunBy(record, this.executor.owner.attemptId)
  }

  private mustYield(): boolean {
    return this.reasonsToYield.some((isTrue) => isTrue())
  }

  /** Writes the move. True if the run must stop here, to wait. Rejects if the store fails. */
  private async wait(work: WaitWork, move: 'start' | 'doubt' | 'wait'): Promise<boolean> {
    const waiter = new WaitRunner(this.parts, this.executor, work, this.position)
    if (move === 'wait') return waiter.goesOn(() => this.mayStart(this.journal.latest().record) && !this.mustYield())
    const caught = this.caught && (await this.saveCaught(this.caught.name, this.caught.thrown))
    if (work.meanwhile && !hasRoomFor(this.journal.latest().record, work.meanwhile)) {
      this.haltWith('misuse', `The meanwhile of "${work.terms.name}" is too large. ${TOO_LARGE}`)
    }
    if (!this.halt) await waiter.start(caught)
    this.caught = undefined
    return false
  }

  /** Writes the move. True if that was a start, and the step's work may begin. Rejects if the store fails. */
  private async start(terms: EffectTerms, move: 'start' | 'doubt'): Promise<boolean> {
    const { journal, executor, position } = this
    const { runtime, usage } = this.parts
    const { name } = terms
    const caught = this.caught && (await this.saveCaught(this.caught.name, this.caught.thrown))
    if (this.halt) return false
    const isSuspect = terms.transactional && usage.isSuspect(transactionTitle(executor.terms.route, name))
    const recorded = isSuspect ? { ...terms, transactional: false } : terms
    const sentAt = runtime.now()
    // Until the work begins, whatever ends this run must say that the step did not run.
    this.unbegun = name
    executor.transaction = undefined
    const { written, record, now } = await journal.writeIfOwned((latest, at) => {
      if (this.isStopped || nextMove(latest, position, terms, at).move !== move) return undefined
      const noted = keepCaught(latest, position, caught)
      if (move === 'doubt') return doubtStep(noted, position, terms, at)
      return startStep(noted, position, recorded, executor.owner.attemptId, at)
    })
    if (!written || !record || move === 'doubt') return false
    // The store has dated this write no sooner than it was sent, so the step's timeout ends no sooner than this either.
    if (record.definition && record.attempt)
      journal.deadline = sentAt + record.attempt.startedAt + executor.terms.timeoutMs - now
    const isLate = isLateRepeat(record, now + runtime.now() - sentAt)
    const transaction = terms.transactional && !isLate ? await executor.beginTransaction(name) : undefined
    if (!isLate && this.mayStart(record)) {
      this.unbegun = this.caught = undefined
      return true
    }
    void transaction?.rollback()
    await journal.save(executor.transitionFor(name, NOT_EXECUTED))
    this.haltAsStale(name)
    return false
  }

  private async saveCaught(name: string, thrown: Uint8Array): Promise<Uint8Array | undefined> {
    if (!hasRoomFor(this.journal.latest().record, thrown)) {
      this.haltWith('misuse', `The error that was caught from the step "${name}" is too large. ${TOO_LARGE}`)
      return undefined
    }
    const sealed = this.executor.seal(name, { outcome: 'not-executed', payload: thrown })
    await sealed?.saveChunks?.()
    return sealed?.payload
  }

  private async perform(work: StepWork<Client>): Promise<StepAnswer> {
    const { executor, journal, claimed } = this
    const { runtime, events } = this.parts
    const { name } = work.terms
    const startedAt = runtime.now()
    const given = await work.perform(this.idAt(this.position, name), executor.transaction?.client)
    const fits = !given.payload || !journal.isDurable || hasRoomFor(journal.latest().record, given.payload)
    const wanted = fits ? given : this.withoutValue(name, given.outcome, TOO_LARGE)
    const { result, saved, sealed } = await executor.end(name, wanted)
    if (result.outcome === 'not-executed' && given.thrown) this.caught = { name, thrown: given.thrown }

    const isUncommitted = wanted.outcome === 'executed' && result.outcome !== 'executed'
    if (journal.isDurable) {
      const { tenant, key, operationId } = claimed
      const outcome = isUncommitted && !saved ? 'unknown' : result.outcome
      const [route, durationMs] = [executor.terms.route, runtime.now() - startedAt]
      events.emit({ type: 'step', tenant, key, operationId, route, step: name, outcome, durationMs })
    }

    const found = saved?.operationId === claimed.operationId ? saved.effects[this.position] : undefined
    const step = found?.name === name ? found : undefined
    // A verdict or a late result may have given the step another value than this run's.
    const own = step?.value && step.value === (sealed ?? wanted.payload) ? wanted.payload : undefined
    if (step?.state === 'done') return own ? { kind: 'value', value: own } : this.recall(step)
    if (result.outcome === 'unknown') return this.haltWith('doubt', inDoubt(name), result.reason)
    if (!saved || isUncommitted) {
      const kind = !saved && isUncommitted ? 'undecided' : 'store'
      return this.haltWith(kind, `The store did not take the result of the step "${name}"`)
    }
    if (!step || saved.attempt?.id !== executor.owner.attemptId) return this.haltAsStale(name)
    if (step.state !== 'no-effect' || this.halt) return this.haltWith('doubt', inDoubt(name))
    return own ? { kind: 'value', value: own } : this.recall(step)
  }

  /** Rejects if the store fails. */
  private async reconcile({ terms, reconcile }: StepWork<Client>, record: KeyRecord, askedAt: number): Promise<void> {
    const id = this.idAt(this.position, terms.name)
    const verdict = await askReconciler(this.parts, record, askedAt, async () => reconcile?.(id))
    if (!verdict) return
    reportVerdict(this.parts.events, await this.journal.writeIfOwned((latest, now) => settle(latest, verdict, now)))
  }

  private idAt(position: number, name: string): string {
    const renewals = this.journal.latest().record?.effects[position]?.renewals ?? 0
    return stepIdOf(this.claimed, name, renewals)
  }

  private async recall(step: Effect): Promise<StepAnswer> {
    const { name, value, error } = step
    try {
      if (!value && isWait(step)) return { kind: 'value', value: await takenSignal(this.parts, this.journal, name) }
      if (!value) return { kind: 'error', error }
      const plain = await this.parts.payloads.loadWhole(this.claimed, name, value)
      return error ? { kind: 'error', error, thrown: plain } : { kind: 'value', value: plain }
    } catch {
      return this.haltWith('store', `The value of the step "${name}" cannot be read`)
    }
  }

  private haltAsStale(name: string): StepAnswer {
    return this.haltWith('stale', `The step "${name}" cannot go on, because this attempt no longer has its key`)
  }

  private haltAsMismatch(recorded: Effect, wanted: EffectTerms): StepAnswer {
    const other = recorded.kind === wanted.kind ? 'brings it another input' : `makes it a ${wanted.kind}`
    const difference = recorded.name === wanted.name ? other : `has "${wanted.name}" there`
    return this.haltAsChanged(`step ${this.position + 1} is "${recorded.name}", and this code ${difference}`)
  }

  haltAsChanged(difference: string): Halted {
    const message = `The code does not match this key's steps: ${difference}. Roll the code back, and retry.`
    return this.haltWith('mismatch', message, { cause: 'steps-changed' })
  }
}

function inDoubt(name: string): string {
  return `The step "${name}" may have had its effect, and is held`
}
