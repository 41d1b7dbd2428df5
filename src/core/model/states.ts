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

export const DAY = 86_400_000
/** An open key never expires. A store needs some lifetime for its row all the same. */
export const OPEN_LIFETIME = 36_500 * DAY
/** By how much the rows that an open key depends on are written to outlast its retention. */
export const PARTS_MARGIN_MS = 8 * DAY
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
    restarts: 0,
    earlierRequests: [],
    steps: [],
    hadEffect: record.hadEffect ?? (record.effectReported || record.steps.some(hadEffect) || undefined),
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
    restarts: 0,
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
    expiresAt: record.claimedAt + OPEN_LIFETIME,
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
  return addHistory(keepHeld({ ...record, doubt }), {
    type: 'unknown',
    at: now,
    attemptId,
    cause,
    ...(error && { error }),
    ...(step !== undefined && { step }),
  })
}

/** Holds the key for the doubt that it already has. */
export function keepHeld(record: KeyRecord): KeyRecord {
  return { ...record, state: 'unknown', expiresAt: record.claimedAt + OPEN_LIFETIME }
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

function hadEffect(step: StepRecord): boolean {
  return step.state === 'done' || step.hadEffect === true
}

function closingExpiry({ state, attempt, expiresAt }: KeyRecord, now: number): number {
  if (!attempt) return expiresAt
  const { retentionMs, leaseMs } = attempt.terms
  if (state !== 'running') return now + retentionMs
  // Work that outlasts a short retention must still be found by those who waited for it.
  return Math.max(attempt.startedAt + retentionMs, now + Math.min(retentionMs, leaseMs))
}
