/** A key's state follows from its effects. Each transition in the other files ends in one of these. */
import {
  type Doubt,
  type Effect,
  effectInDoubt,
  graceEndOf,
  type HistoryEntry,
  isKeptSignal,
  isOpen,
  isUnsettled,
  isWait,
  type KeyRecord,
  leftNoTrace,
  mayRepeat,
  openWait,
  type Reason,
  type Signal,
  type SignalProblem,
  stepInDoubt,
  stepsToUndo,
  type Trace,
  WHOLE,
  wakeTime,
} from './record.js'

export const DAY = 86_400_000
/** An open key never expires. A store needs some lifetime for its row all the same. */
export const OPEN_LIFETIME = 36_500 * DAY
/** By how much the rows that an open key depends on are written to outlast its retention. */
export const PARTS_MARGIN_MS = 8 * DAY
const LONGEST_HISTORY = 100
/** Two runs of the most steps, each with its undo. Earlier runs drop off first. */
const LONGEST_TRAIL = 400

/** Gives a key on which nothing is running the state that its effects call for. `reason` is why its run stopped. */
export function conclude(record: KeyRecord, reason: Reason, now: number): KeyRecord {
  if (effectInDoubt(record)) {
    // With no doubt yet, the effect is in doubt because another duplicate has not been heard from.
    return backOff(record.doubt ? keepHeld(record) : hold(record, { cause: 'duplicate' }, now), reason, now)
  }
  if (record.effects[0]?.wasRejected) return complete(record, record.payload, now)
  if (record.effectReported) return hold(record, { cause: 'contradiction' }, now)
  if (!record.input && record.effects.every(leftNoTrace)) return release(record, now)
  // A run that failed on its way to a wait that is due must back off, like any other.
  if (openWait(record) && (reason.cause === 'queued' || now < wakeTime(record))) {
    return { ...record, state: 'waiting', doubt: undefined, followUp: undefined }
  }
  return backOff(pause(record, reason, now), reason, now)
}

/** Drops what only a run needs. Its effects go to the trail, and a signal that it has not taken is a contradiction. */
export function endRun(record: KeyRecord, problem: SignalProblem, now: number): KeyRecord {
  if (record.signals.length === 0) return withTrail(record)
  const missed = missSignals(record, problem, now)
  const signals = missed.signals.map((signal) => ({ ...signal, value: undefined }))
  return { ...withTrail(missed), signals }
}

/** Each kept signal that `isMissed` becomes a contradiction. */
export function missSignals(
  record: KeyRecord,
  problem: SignalProblem,
  now: number,
  isMissed: (signal: Signal) => boolean = () => true,
): KeyRecord {
  const missed = record.signals.filter((one) => isKeptSignal(one) && isMissed(one))
  if (missed.length === 0) return record
  const { operationId } = record
  const signals = record.signals.map((one) =>
    missed.includes(one) ? { ...one, fate: 'missed' as const, operationId, value: undefined } : one,
  )
  return missed.reduce<KeyRecord>((noted, { name }) => contradictSignal(noted, name, problem, now), {
    ...record,
    signals,
  })
}

export function contradictSignal(record: KeyRecord, step: string, problem: SignalProblem, now: number): KeyRecord {
  return addHistory(record, { type: 'contradiction', at: now, outcome: 'unknown', step, problem })
}

/** Plain work is traced by its key, unless a cancel closes it in doubt. */
function withTrail(record: KeyRecord): KeyRecord {
  const { operationId, claimedAt, effects } = record
  if (effects.length === 0 || (effects[0]?.name === WHOLE && !record.cancel)) return record
  const traces = effects.map(({ name, kind, state, firstStartedAt, endedAt, reference, renewals, counts }) => {
    const startedAt = firstStartedAt ?? claimedAt
    return { name, kind, state, operationId, startedAt, endedAt, reference, renewals, counts }
  })
  return { ...record, effects: [], trail: traced(record.trail, traces) }
}

/** A run that keeps its id after a release may come to the same steps again. */
export function traced(trail: readonly Trace[], traces: readonly Trace[]): readonly Trace[] {
  const isReplaced = (old: Trace): boolean =>
    traces.some(({ name, operationId }) => name === old.name && operationId === old.operationId)
  return [...trail.filter((old) => !isReplaced(old)), ...traces].slice(-LONGEST_TRAIL)
}

/** Ends a key that has a cancel. Nothing runs under it again. */
export function close(record: KeyRecord, now: number): KeyRecord {
  return {
    ...endRun(record, 'overtaken', now),
    state: 'cancelled',
    doubt: undefined,
    effectReported: false,
    followUp: undefined,
    restarts: 0,
    earlierRequests: [],
    effects: [],
    lostRun: undefined,
    input: undefined,
    payload: undefined,
    expiresAt: now + (record.attempt?.terms.retentionMs ?? 0),
  }
}

export function complete(record: KeyRecord, payload: Uint8Array | undefined, now: number): KeyRecord {
  return {
    ...endRun(record, 'never-awaited', now),
    state: 'completed',
    cancel: undefined,
    attempt: payload ? undefined : record.attempt,
    doubt: undefined,
    effectReported: false,
    followUp: undefined,
    restarts: 0,
    earlierRequests: [],
    effects: [],
    hadEffect: record.hadEffect || record.effectReported || record.effects.some(hadEffect),
    lostRun: undefined,
    input: undefined,
    payload,
    expiresAt: closingExpiry(record, now),
  }
}

export function release(record: KeyRecord, now: number): KeyRecord {
  // This attempt had no effect, but an earlier one has reported that it had.
  if (record.effectReported) return hold(record, { cause: 'contradiction' }, now)
  if (record.cancel) return close(record, now)
  return {
    // A signal is still kept for whatever operation comes next, unless it was meant for this run.
    ...withTrail(missSignals(record, 'never-awaited', now, isForOneRun)),
    state: 'released',
    // The steps of an id that started over were undone, and a provider would report each of them as done.
    keepsId: record.keepsId && !record.startedOver.includes(record.operationId),
    doubt: undefined,
    followUp: undefined,
    restarts: 0,
    effects: [],
    lostRun: undefined,
    input: undefined,
    payload: undefined,
    expiresAt: closingExpiry(record, now),
  }
}

/** Callers who fail to log in must not fill the store. But an id that a provider may know must stay findable. */
export function shorten(record: KeyRecord, keptMs: number | undefined, now: number): KeyRecord {
  if (keptMs === undefined || isOpen(record) || record.pinned || record.isEventful) return record
  return { ...record, expiresAt: Math.min(record.expiresAt, now + keptMs) }
}

export function pause(record: KeyRecord, { cause, error }: Reason, now: number): KeyRecord {
  if (record.cancel && stepsToUndo(record).length === 0 && !record.effects.some(isUnsettled)) return close(record, now)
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
export function hold(record: KeyRecord, reason: Reason, now: number): KeyRecord {
  return keepHeld(raiseDoubt(record, reason, now))
}

/** It leaves the state, since a run may go on beside a step in doubt. */
export function raiseDoubt(
  record: KeyRecord,
  { cause, error }: Reason,
  now: number,
  attemptId = record.attempt?.id ?? '',
): KeyRecord {
  const graceEndsAt = Math.max(record.attempt ? graceEndOf(record.attempt) : now, record.doubt?.graceEndsAt ?? 0)
  const doubt: Doubt = { cause, error, attemptId, since: record.doubt?.since ?? now, graceEndsAt }
  const step = stepInDoubt(record)?.name
  return addHistory(
    { ...record, doubt },
    {
      type: 'unknown',
      at: now,
      attemptId,
      cause,
      ...(error && { error }),
      ...(step !== undefined && { step }),
    },
  )
}

/** Holds the key for the doubt that it already has. */
function keepHeld(record: KeyRecord): KeyRecord {
  return { ...record, state: 'unknown', expiresAt: record.claimedAt + OPEN_LIFETIME }
}

/** Sets when a defined operation that has stopped is resumed, or puts it before a person if it keeps failing. */
export function backOff(record: KeyRecord, reason: Reason, now: number): KeyRecord {
  const retries = record.attempt?.terms.retries
  if (!retries || !isOpen(record)) return record
  const times = record.followUp?.times ?? 0
  // A run that only made way has not failed, so its turn does not count.
  if (reason.cause === 'queued')
    return times > 0 ? { ...record, followUp: { times: times - 1, notBefore: now } } : record
  const failures = times + record.restarts
  if (record.state === 'paused' && failures + 1 >= retries.maxAttempts) {
    return hold(record, { cause: 'keeps-failing', error: reason.error }, now)
  }
  // After a first crash, the lease has been wait enough.
  const isFirstCrash = reason.cause === 'lease-lapsed' && times === 0
  const pauseMs = isFirstCrash ? 0 : Math.min(retries.backoffMs * 2 ** failures, retries.maxBackoffMs)
  // Each repeat starts a new grace period. A pause that ended with it would leave no moment for a verdict.
  const step = stepInDoubt(record)
  const notBefore = step && mayRepeat(record, step, now) ? now + pauseMs : notPastGrace(record, now + pauseMs, now)
  return { ...record, followUp: { times, notBefore } }
}

/** No pause runs past the end of the grace period, because from then on a reconciler's "not executed" counts. */
export function notPastGrace({ doubt }: KeyRecord, wanted: number, now: number): number {
  return doubt && now < doubt.graceEndsAt ? Math.min(wanted, doubt.graceEndsAt) : wanted
}

export function addHistory(record: KeyRecord, entry: HistoryEntry): KeyRecord {
  const history = [...record.history, entry]
  if (history.length > LONGEST_HISTORY) {
    // Routine lines go first, so that a person still finds who decided what.
    const routine = history.findIndex((past) => !('by' in past) && past.type !== 'contradiction')
    history.splice(routine >= 0 && routine < LONGEST_HISTORY ? routine : 0, 1)
  }
  return { ...record, history, isEventful: true }
}

function isForOneRun({ operationId }: Signal): boolean {
  return operationId !== ''
}

function hadEffect(effect: Effect): boolean {
  return (effect.state === 'done' && !isWait(effect)) || effect.hadEffect
}

function closingExpiry({ state, attempt, expiresAt }: KeyRecord, now: number): number {
  if (!attempt) return expiresAt
  const { retentionMs, leaseMs } = attempt.terms
  if (state !== 'running') return now + retentionMs
  // Work that outlasts a short retention must still be found by those who waited for it.
  return Math.max(attempt.startedAt + retentionMs, now + Math.min(retentionMs, leaseMs))
}
