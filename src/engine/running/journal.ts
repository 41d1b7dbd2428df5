/** Where an attempt writes what becomes of its effects: in the store, or, for work that runs unguarded, in memory. */

import { current } from '../../model/claims.js'
import { type AttemptRecord, isRunBy, type KeyRecord, type Snapshot } from '../../model/record.js'
import type { Events } from '../events.js'
import type { Parts } from '../parts.js'
import { within } from '../runtime.js'
import type { Written } from '../storage/records.js'
import type { Transaction } from '../storage/store.js'

/** Returns the record to write in place of this one, or undefined for no change. */
export type Transition = (record: KeyRecord, now: number) => KeyRecord | undefined

export interface Journal<Client> {
  /** Only a durable journal can stop a run, or fence a commit. */
  readonly isDurable: boolean
  /** False while a transaction is open that a renewal of the lease would make fail. */
  mayRenew: boolean
  /** When the attempt times out, on this process's clock. A defined operation moves it with each step. */
  deadline: number
  /** Calls `onTimeout` at the deadline, unless it is stopped first. */
  start(onTimeout: () => void): void
  stop(): void
  /** The record as last seen, and the earliest that the store's time can be by now. */
  latest(): Snapshot
  /** Writes only while this attempt still runs the key. Rejects if the store fails. */
  writeIfOwned(transition: Transition): Promise<Written>
  /** The same, together with what the work wrote. Undefined unless the commit is known to have gone through. */
  commit(transaction: Transaction<Client>, transition: Transition, first?: First): Promise<Written | undefined>
  /** Has the next save write this too. */
  note(transition: Transition): void
  /** Writes something that happened, whoever has the key by now. Undefined if the store has not taken it in time. */
  save(transition: Transition, first?: First): Promise<Written | undefined>
  /** What the record will be once all is saved. */
  predict(): KeyRecord
}

/** Stores what the record will refer to. */
type First = (() => Promise<void>) | undefined

/** It also keeps the lease, by showing signs of life until the timeout. */
export class DurableJournal<Client> implements Journal<Client> {
  readonly isDurable = true
  mayRenew = true
  deadline: number
  private readonly attempt: AttemptRecord
  private seen: Snapshot
  private seenAt: number
  /** The record as this owner last wrote it. */
  private own: KeyRecord
  /** What has happened and is not known to be saved. Each save writes all of it in order, so nothing overtakes. */
  private pending: readonly Transition[] = []
  private cancelTimer: (() => void) | undefined
  private hasReportedContradiction = false

  constructor(
    private readonly parts: Pick<Parts<Client>, 'settings' | 'runtime' | 'events' | 'records' | 'backlog'>,
    claimed: KeyRecord,
  ) {
    this.attempt = claimed.attempt as AttemptRecord
    this.own = claimed
    this.seen = { now: claimed.writtenAt, record: claimed }
    this.seenAt = parts.runtime.now()
    this.deadline = this.seenAt + this.attempt.terms.timeoutMs
  }

  start(onTimeout: () => void): void {
    const { runtime } = this.parts
    const { leaseMs, timeoutMs } = this.attempt.terms
    /** The deadline that the timer is set for, if it is not set for a renewal. */
    let awaited: number | undefined
    const schedule = (leftMs: number): void => {
      awaited = leftMs <= leaseMs / 3 ? this.deadline : undefined
      this.cancelTimer = runtime.after(Math.min(leftMs, leaseMs / 3), tick)
    }
    const tick = (): void => {
      if (awaited === this.deadline) return onTimeout()
      schedule(this.deadline - runtime.now())
      void this.renew()
    }
    schedule(timeoutMs)
  }

  stop(): void {
    this.cancelTimer?.()
    this.cancelTimer = undefined
  }

  latest(): Snapshot {
    return { record: this.seen.record, now: this.seen.now + Math.floor(this.parts.runtime.now() - this.seenAt) }
  }

  async writeIfOwned(transition: Transition): Promise<Written> {
    return this.remember(await this.parts.records.update(this.latest(), this.ifOwned(transition)))
  }

  async commit(transaction: Transaction<Client>, transition: Transition, first: First): Promise<Written | undefined> {
    const { records } = this.parts
    try {
      if (first) await this.renewDuring(first)
      const result = await records.update(this.latest(), this.ifOwned(transition), transaction)
      if (!result.written) return undefined
      await records.commit(transaction)
      return this.remember(result)
    } catch {
      return undefined
    }
  }

  note(transition: Transition): void {
    this.pending = [...this.pending, transition]
  }

  /** What the store does not take at once, the backlog keeps trying. */
  async save(transition: Transition, first: First): Promise<Written | undefined> {
    const { runtime, settings, backlog, records } = this.parts
    const deadline = runtime.now() + settings.storeTimeoutMs
    let unsaved = first
    // No save may write this transition before what it refers to is there.
    const prepare = async (store: () => Promise<void>): Promise<void> => {
      await this.renewDuring(store)
      unsaved = undefined
      this.note(transition)
    }
    try {
      if (unsaved) await prepare(unsaved)
      else this.note(transition)
      return await this.flush(transition, this.latest())
    } catch {
      const retried = backlog.add(async () => {
        if (unsaved) await prepare(unsaved)
        // The write may have landed. A read finds that out, without sending the record again.
        return this.flush(transition, await records.read(this.own))
      })
      return within(runtime, deadline - runtime.now(), 'The store', retried).catch(() => undefined)
    }
  }

  predict(): KeyRecord {
    const seen = this.latest()
    const record = this.recordIn(seen)
    return applyAll(this.pending, record, seen.now) ?? record
  }

  private async flush(own: Transition, from: Snapshot): Promise<Written> {
    const { records, events } = this.parts
    let applied = this.pending
    const result = await records.update(from, (seen) => {
      applied = this.pending
      return applyAll(applied, this.recordIn(seen), seen.now)
    })
    // Another save has written it meanwhile, and knows a later record than this one has seen.
    if (!applied.includes(own)) return { ...this.latest(), written: false }
    this.pending = this.pending.filter((transition) => !applied.includes(transition))
    this.hasReportedContradiction ||= reportContradiction(events, result.record, this.attempt.id)
    return this.remember(result)
  }

  private recordIn(seen: Snapshot): KeyRecord {
    const { id, terms } = this.attempt
    // A lapse that nobody has written down does not stop a run with steps, since its next write is a sign of life.
    if (terms.resumable && seen.record && isRunBy(seen.record, id)) return seen.record
    // If the store has lost the key, it is put back.
    return current(seen) ?? this.own
  }

  private ifOwned(transition: Transition): (seen: Snapshot) => KeyRecord | undefined {
    return ({ record, now }) => (record && isRunBy(record, this.attempt.id) ? transition(record, now) : undefined)
  }

  private remember(result: Written): Written {
    this.seen = result
    this.seenAt = this.parts.runtime.now()
    if (result.written && result.record) this.own = result.record
    return result
  }

  /** After `stop`, the key is kept while its result is on the way to the store. */
  private renewDuring(work: () => Promise<void>): Promise<void> {
    if (this.cancelTimer) return work()
    const later = (): (() => void) =>
      this.parts.runtime.after(this.attempt.terms.leaseMs / 3, () => {
        cancel = later()
        void this.renew()
      })
    let cancel = later()
    return work().finally(() => cancel())
  }

  private async renew(): Promise<void> {
    if (!this.mayRenew) return
    const before = this.seen
    const unchanged = this.ifOwned((record) => record)
    // A failed renewal is already reported, and the next one tries again.
    const result = await this.parts.records.update(this.latest(), unchanged).catch(() => undefined)
    // Another write of ours may have been answered meanwhile, with a later record.
    if (result && this.seen === before) this.remember(result)
  }
}

/** For work that runs whatever its key says. Its record follows the same rules, and goes with the attempt. */
export class MemoryJournal<Client> implements Journal<Client> {
  readonly isDurable = false
  mayRenew = false
  deadline = Infinity
  private cancelTimer: (() => void) | undefined

  constructor(
    private readonly parts: Pick<Parts<Client>, 'runtime' | 'records'>,
    private record: KeyRecord,
  ) {}

  start(onTimeout: () => void): void {
    this.cancelTimer = this.parts.runtime.after((this.record.attempt as AttemptRecord).terms.timeoutMs, onTimeout, true)
  }

  stop(): void {
    this.cancelTimer?.()
  }

  latest(): Snapshot {
    return { record: this.record, now: this.record.writtenAt }
  }

  writeIfOwned(transition: Transition): Promise<Written> {
    return this.save(transition)
  }

  commit(transaction: Transaction<Client>, transition: Transition): Promise<Written | undefined> {
    return this.parts.records.commit(transaction).then(
      () => this.save(transition),
      () => undefined,
    )
  }

  note(transition: Transition): void {
    this.record = transition(this.record, this.record.writtenAt) ?? this.record
  }

  async save(transition: Transition): Promise<Written> {
    const before = this.record
    this.note(transition)
    return { ...this.latest(), written: this.record !== before }
  }

  predict(): KeyRecord {
    return this.record
  }
}

function applyAll(transitions: readonly Transition[], record: KeyRecord, now: number): KeyRecord | undefined {
  let next: KeyRecord | undefined
  for (const transition of transitions) next = transition(next ?? record, now) ?? next
  return next
}

/** Tells the listeners if the record has a contradiction of this attempt's. */
export function reportContradiction(events: Events, record: KeyRecord | undefined, attemptId: string): boolean {
  const entry = record?.history.findLast((past) => past.type === 'contradiction' && past.attemptId === attemptId)
  if (!record || entry?.type !== 'contradiction') return false
  const { tenant, key, operationId } = record
  events.emit({ type: 'contradiction', tenant, key, operationId, outcome: entry.outcome, step: entry.step })
  return true
}
