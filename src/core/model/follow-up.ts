/** When background work is to look at a key: to ask a reconciler, or to resume a defined operation. */
import { type KeyRecord, type Reason, stepInDoubt } from './record.js'
import { hold } from './states.js'

const LONGEST_QUESTION_PAUSE = 3_600_000

/** When the key is next due in its attempt's queue, as of a write at `now`. Undefined if it needs no background work. */
export function dueAt(record: KeyRecord, now: number): number | undefined {
  const { attempt, state, followUp } = record
  if (!attempt?.terms.queue) return undefined
  if (state === 'running') return now + attempt.terms.leaseMs
  const notBefore = followUp?.notBefore ?? now
  if (state === 'paused') return notBefore
  if (state !== 'unknown') return undefined
  if (attempt.terms.mode !== 'steps') return notBefore
  // With neither a reconciler nor time left to repeat it, a step in doubt waits for a person.
  const step = stepInDoubt(record)
  const maySettle = step && (step.hasReconciler || Math.max(now, notBefore) < step.firstStartedAt + step.repeatableMs)
  return maySettle ? notBefore : undefined
}

export function isDue(record: KeyRecord, now: number): boolean {
  return record.state !== 'running' && (dueAt(record, now) ?? Infinity) <= now
}

/** Counts one more try by background work. Nobody else takes a turn before `notBefore`. */
export function takeTurn(record: KeyRecord, notBefore: number): KeyRecord {
  return { ...record, followUp: { times: (record.followUp?.times ?? 0) + 1, notBefore } }
}

/** The reconciler could not tell, so it is asked again later. */
export function putOff(record: KeyRecord, firstPauseMs: number, now: number): KeyRecord {
  const times = record.followUp?.times ?? 1
  const pauseMs = Math.min(firstPauseMs * 2 ** (times - 1), LONGEST_QUESTION_PAUSE)
  return { ...record, followUp: { times, notBefore: notPastGrace(record, now + pauseMs, now) } }
}

/** Sets when a defined operation that has stopped is resumed, or puts it before a person if it keeps failing. */
export function backOff(record: KeyRecord, reason: Reason, now: number): KeyRecord {
  const retries = record.attempt?.terms.retries
  if (!retries || reason.cause === 'queued') return record
  const times = record.followUp?.times ?? 0
  const failures = times + record.restarts
  if (record.state === 'paused' && failures + 1 >= retries.maxAttempts) {
    return hold(record, { cause: 'keeps-failing', error: reason.error }, now)
  }
  // After a first crash, the lease has been wait enough.
  const isFirstCrash = reason.cause === 'lease-lapsed' && times === 0
  const pauseMs = isFirstCrash ? 0 : Math.min(retries.backoffMs * 2 ** failures, retries.maxBackoffMs)
  return { ...record, followUp: { times, notBefore: notPastGrace(record, now + pauseMs, now) } }
}

/** No pause runs past the end of the grace period, because from then on a reconciler's "not executed" counts. */
function notPastGrace({ doubt }: KeyRecord, wanted: number, now: number): number {
  return doubt && now < doubt.graceEndsAt ? Math.min(wanted, doubt.graceEndsAt) : wanted
}
