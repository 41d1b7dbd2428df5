/** Takes each of an attempt's effects to its saved result: the whole of plain work, or one step after another. */
import { type Result, recordResult } from '../../model/effects.js'
import { finish } from '../../model/endings.js'
import { type AttemptRecord, type KeyRecord, type Owner, type Reason, type Terms, WHOLE } from '../../model/record.js'
import type { Parts } from '../parts.js'
import type { Sealed } from '../storage/payloads.js'
import type { Journal, Transition } from './journal.js'
import { EffectTransaction, transactionTitle } from './transaction.js'

export interface Ended {
  /** What counts. It differs from what the work reported if that rested on a transaction that did not commit. */
  readonly result: Result
  /** Undefined if the store has not taken it in time. */
  readonly saved: KeyRecord | undefined
  /** The payload as it is stored. */
  readonly sealed: Uint8Array | undefined
}

export class Executor<Client = unknown> {
  readonly owner: Owner
  readonly terms: Terms
  /** That of the effect that was last begun, if it has one. */
  transaction: EffectTransaction<Client> | undefined

  constructor(
    private readonly parts: Parts<Client>,
    readonly journal: Journal<Client>,
    readonly claimed: KeyRecord,
  ) {
    const { id, terms } = claimed.attempt as AttemptRecord
    this.owner = { attemptId: id, operationId: claimed.operationId, resumable: terms.resumable }
    this.terms = terms
  }

  /** Rejects if the store fails. */
  async beginTransaction(name: string): Promise<EffectTransaction<Client>> {
    const { parts, journal, terms } = this
    const begun = await parts.records.begin(this.claimed.tenant)
    this.transaction = new EffectTransaction(parts, journal, transactionTitle(terms.route, name), begun)
    return this.transaction
  }

  /** The whole work's result is its run's ending, and so is what a handler with steps answers. */
  transitionFor(name: string, result: Result): Transition {
    const { owner } = this
    return (record, now) =>
      name === WHOLE ? finish(record, owner, result, now) : recordResult(record, owner, name, result, now)
  }

  /** Saves the result, and ends the effect's transaction. It never rejects. */
  async end(name: string, given: Result, sealed = this.seal(name, given)): Promise<Ended> {
    const wanted = sealed && sealed.payload !== given.payload ? { ...given, payload: sealed.payload } : given
    const { transaction } = this
    if (transaction && (name !== WHOLE || !this.terms.resumable))
      return this.commitOrRollBack(transaction, name, wanted, sealed)
    const saved = await this.journal.save(this.transitionFor(name, wanted), sealed?.saveChunks)
    return { result: wanted, saved: saved?.record, sealed: sealed?.payload }
  }

  seal(name: string, { outcome, payload }: Result): Sealed | undefined {
    const { journal, claimed } = this
    if (!payload || !journal.isDurable || (name === WHOLE && outcome === 'not-executed')) return undefined
    const isFinal = name === WHOLE && outcome === 'executed'
    return this.parts.payloads.seal(claimed, name, payload, { latest: journal.latest().record, isFinal })
  }

  /** The run ends while a step's transaction is open. That must not commit now, nor pass for proof if it is none. */
  async abandon(name: string, reason: Reason): Promise<void> {
    const { transaction } = this
    if (transaction && !(await transaction.abandon())) {
      this.journal.note(this.transitionFor(name, { outcome: 'unknown', reason }))
    }
  }

  private async commitOrRollBack(
    transaction: EffectTransaction<Client>,
    name: string,
    wanted: Result,
    sealed: Sealed | undefined,
  ): Promise<Ended> {
    const { journal, claimed } = this
    let isProof = await transaction.isRollbackProof()
    if (wanted.outcome === 'executed' && !transaction.isOver) {
      // A rejection that commits what it wrote has had an effect, so nobody may free its key.
      const hadEffect = wanted.hadEffect || (wanted.isRejection && (await transaction.hasWritten())) || undefined
      const committed = await transaction.commit(
        this.transitionFor(name, { ...wanted, hadEffect }),
        sealed?.saveChunks,
        wanted.isRejection,
      )
      if (committed) return { result: wanted, saved: committed.record, sealed: sealed?.payload }
      // With no record to fence it, a commit that failed may still land.
      isProof &&= journal.isDurable
    }
    await transaction.rollback()

    // What the work itself says of its effects counts for more than a rollback.
    const isDeclared =
      wanted.outcome === 'not-executed' ||
      (wanted.outcome === 'unknown' && (wanted.hadEffect || wanted.reason.cause === 'declared'))
    const result = isDeclared ? wanted : isProof ? rolledBack(wanted) : inDoubt(wanted, transaction.wasAbandoned)
    // This write fences a commit that is still on its way, or finds that it got there first.
    const first = result === wanted ? sealed?.saveChunks : undefined
    const saved = (await journal.save(this.transitionFor(name, result), first))?.record
    if (wanted.outcome === 'executed' && saved && hasTaken(claimed, saved, name, wanted)) {
      return { result: wanted, saved, sealed: sealed?.payload }
    }
    if (!isDeclared && !isProof && journal.isDurable) transaction.reportNoProof(claimed)
    return { result, saved, sealed: sealed?.payload }
  }
}

function rolledBack(wanted: Result): Result {
  return { outcome: 'not-executed', reason: wanted.outcome === 'unknown' ? wanted.reason : undefined }
}

function inDoubt(wanted: Result, wasAbandoned: boolean): Result {
  if (wanted.outcome === 'unknown') return wanted
  return { outcome: 'unknown', reason: { cause: wasAbandoned ? 'timeout' : 'connection-lost' } }
}

/** Whether the record has this very result. */
export function hasTaken(claimed: KeyRecord, record: KeyRecord, name: string, result: Result): boolean {
  if (result.outcome !== 'executed' || record.operationId !== claimed.operationId) return false
  if (name !== WHOLE) return record.effects.some((effect) => effect.name === name && effect.state === 'done')
  if (record.state !== 'completed') return false
  if (!record.payload || !result.payload) return record.attempt?.id === claimed.attempt?.id
  return Buffer.compare(record.payload, result.payload) === 0
}
