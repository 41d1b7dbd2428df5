/** When background work is to look at a key: to ask a reconciler, or to resume a defined operation. */
import { isKeptSignal, type KeyRecord, mayRepeat, stepInDoubt, wakeTime } from './record.js'
import { DAY, notPastGrace } from './states.js'

const LONGEST_QUESTION_PAUSE = 3_600_000

/** Where background work finds the key. Empty for nowhere. */
export function queueOf({ state, signals, attempt }: KeyRecord): string {
  return (state === 'released' ? signals.find(isKeptSignal) : attempt?.terms)?.queue ?? ''
}

/** When the key is next due in its queue, as of a write at `now`. Undefined if it needs no background work. */
export function dueAt(record: KeyRecord, now: number): number | undefined {
  const { attempt, state, followUp } = record
  if (!attempt || !queueOf(record)) return undefined
  // That long does a signal wait for its operation.
  if (state === 'released') return (record.signals.find(isKeptSignal)?.at ?? now) + DAY
  if (state === 'waiting') return wakeTime(record)
  if (state === 'running') return now + attempt.terms.leaseMs
  const notBefore = followUp?.notBefore ?? now
  if (state === 'paused') return notBefore
  if (state !== 'unknown') return undefined
  if (!attempt.terms.resumable) return notBefore
  // With neither a reconciler nor time left to repeat it, a step in doubt waits for a person.
  const step = stepInDoubt(record)
  const maySettle = step && (step.hasReconciler || mayRepeat(record, step, Math.max(now, notBefore)))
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
