/** How an open record counts after something has happened to its store: a leap of the clock, a loss of writes, or a pause. */
import { replaceEffect } from './effects.js'
import { graceEndOf, isOpen, type KeyRecord, openWait } from './record.js'

/** The clock went from `from` to `to`, and nobody can tell whether that much time has passed. */
export interface ClockLeap {
  readonly from: number
  readonly to: number
}

/**
 * The record as it counts after a leap of the store's clock, during which no real time may have passed. A lease or a
 * grace period that had not ended starts again. A `repeatable` window does not, since the time may have been real.
 */
export function afterLeap(record: KeyRecord, { from, to }: ClockLeap): KeyRecord {
  const { attempt, doubt, writtenAt } = record
  if (!attempt) return record
  const restarted = { ...attempt, startedAt: Math.max(attempt.startedAt, to) }
  const hadLease = record.state === 'running' && writtenAt + attempt.terms.leaseMs > from
  const graceEndsAt = Math.max(doubt?.graceEndsAt ?? 0, graceEndOf({ ...attempt, startedAt: to }))
  return {
    ...record,
    writtenAt: hadLease ? Math.max(writtenAt, to) : writtenAt,
    attempt: graceEndOf(attempt) > from ? restarted : attempt,
    doubt: doubt && doubt.graceEndsAt > from ? { ...doubt, graceEndsAt } : doubt,
  }
}

/** The record as it counts once a person has accepted, at `acceptedAt`, that later writes to it may be lost. */
export function afterLoss(record: KeyRecord, acceptedAt: number): KeyRecord {
  const { attempt, doubt, lostRun, writtenAt } = record
  if (!isOpen(record) || !attempt?.terms.resumable || lostRun?.until === acceptedAt) return record
  // A run that the store has forgotten may have had a request under way until the store stopped.
  const restarted = { ...attempt, startedAt: acceptedAt }
  return {
    ...record,
    attempt: restarted,
    doubt: doubt && { ...doubt, graceEndsAt: Math.max(doubt.graceEndsAt, graceEndOf(restarted)) },
    lostRun: { from: lostRun?.from ?? writtenAt, until: acceptedAt, cleared: [] },
  }
}

/** The record as it counts once its store serves again. Until then its signal was refused, so it gets time to come again. */
export function afterOutage(record: KeyRecord, reopenedAt: number): KeyRecord {
  const wait = openWait(record)
  if (wait?.kind !== 'signal' || (wait.firstStartedAt ?? 0) > reopenedAt) return record
  const wakesAt = reopenedAt + (record.attempt?.terms.graceMs ?? 0)
  return wakesAt > (wait.wakesAt ?? 0) ? replaceEffect(record, { ...wait, wakesAt }) : record
}
