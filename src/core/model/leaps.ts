import type { ClockLeap } from '../storage/store.js'
import { graceEndOf, type KeyRecord } from './record.js'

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
