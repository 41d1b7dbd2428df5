/** How a record enters each state but `running`. The transitions in the other files all end in one of these. */
import {
  type Doubt,
  graceEndOf,
  type HistoryEntry,
  type KeyRecord,
  type Reason,
  type StepRecord,
  stepInDoubt,
} from './record.js'

const DAY = 86_400_000
const LEAST_HELD_LIFE = 90 * DAY
const LONGEST_HISTORY = 100

export function complete(record: KeyRecord, payload: Uint8Array | undefined, now: number): KeyRecord {
  return {
    ...record,
    state: 'completed',
    attempt: payload ? undefined : record.attempt,
    doubt: undefined,
    overlap: undefined,
    effectReported: false,
    followUp: undefined,
    earlierRequests: [],
    steps: [],
    hadEffect: record.hadEffect ?? (record.effectReported || record.steps.some(isDone) || undefined),
    lostRun: undefined,
    input: undefined,
    payload,
    expiresAt: closingExpiry(record, now),
  }
}

export function release(record: KeyRecord, now: number): KeyRecord {
  // This attempt had no effect, but an earlier one has reported that it had.
  if (record.effectReported) return hold(record, { cause: 'contradiction' }, now)
  // Callers who fail to log in must not fill the store, so a key that nothing ever happened to lasts only a day.
  const longest = record.pinned || record.history.length > 0 ? Infinity : now + DAY
  return {
    ...record,
    state: 'released',
    // The steps of an id that started over were undone, and a provider would report each of them as done.
    keepsId: record.keepsId && !record.startedOver.includes(record.operationId),
    doubt: undefined,
    overlap: undefined,
    followUp: undefined,
    steps: [],
    lostRun: undefined,
    input: undefined,
    payload: undefined,
    expiresAt: Math.min(closingExpiry(record, now), longest),
  }
}

export function pause(record: KeyRecord, { cause, error }: Reason, now: number): KeyRecord {
  const paused: KeyRecord = {
    ...record,
    state: 'paused',
    doubt: undefined,
    payload: undefined,
    expiresAt: heldExpiry(record, now),
  }
  // A caller who retries into the same failure adds no line for each try.
  const last = record.history.at(-1)
  if (last?.type === 'paused' && last.cause === cause && last.error?.name === error?.name) return paused
  return addHistory(paused, { type: 'paused', at: now, cause, ...(error && { error }) })
}

/** Holds the key for a new doubt about its latest attempt. */
export function hold(record: KeyRecord, { cause, error }: Reason, now: number): KeyRecord {
  const attemptId = record.attempt?.id ?? ''
  const graceEndsAt = Math.max(record.attempt ? graceEndOf(record.attempt) : now, record.doubt?.graceEndsAt ?? 0)
  const doubt: Doubt = { cause, error, attemptId, since: record.doubt?.since ?? now, graceEndsAt }
  const step = stepInDoubt(record)?.name
  return addHistory(keepHeld({ ...record, doubt }, now), {
    type: 'unknown',
    at: now,
    attemptId,
    cause,
    ...(error && { error }),
    ...(step !== undefined && { step }),
  })
}

/** Holds the key for the doubt that it already has. */
export function keepHeld(record: KeyRecord, now: number): KeyRecord {
  return { ...record, state: 'unknown', expiresAt: heldExpiry(record, now) }
}

export function addHistory(record: KeyRecord, entry: HistoryEntry): KeyRecord {
  const history = [...record.history, entry]
  if (history.length > LONGEST_HISTORY) {
    // Routine lines go first, so that a person still finds who decided what.
    const routine = history.findIndex((past) => !('by' in past) && past.type !== 'contradiction')
    history.splice(routine >= 0 && routine < LONGEST_HISTORY ? routine : 0, 1)
  }
  return { ...record, history }
}

/** An unknown or paused key outlasts a short retention, because forgetting it would let its work run again. */
export function heldLife(retentionMs: number): number {
  return Math.max(retentionMs, LEAST_HELD_LIFE)
}

function isDone({ state }: StepRecord): boolean {
  return state === 'done'
}

function heldExpiry({ attempt, expiresAt }: KeyRecord, now: number): number {
  return Math.max(expiresAt, now + heldLife(attempt?.terms.retentionMs ?? 0))
}

function closingExpiry({ state, attempt, expiresAt }: KeyRecord, now: number): number {
  if (!attempt) return expiresAt
  const { retentionMs, leaseMs } = attempt.terms
  if (state !== 'running') return now + retentionMs
  // Work that outlasts a short retention must still be found by those who waited for it.
  return Math.max(attempt.startedAt + retentionMs, now + Math.min(retentionMs, leaseMs))
}
