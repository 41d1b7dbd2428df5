/** What the end of a run does to its key. For plain work, that is the result of its one effect. */
import { interrupt, type Result, recordResult } from './effects.js'
import { type Cause, isUnsettled, type KeyRecord, type Owner, type Reason, WHOLE } from './record.js'
import { addHistory, backOff, complete, endRun, hold, pause, release, shorten } from './states.js'

/** A late result of an operation that drops off this list holds the key for a person. */
const MOST_STARTS_OVER = 16

const HELD_BY_HANDLER: readonly Cause[] = ['declared', 'not-cancellable']

/** Returns the record to write, or undefined for no change. */
export function finish(record: KeyRecord, owner: Owner, ending: Result, now: number): KeyRecord | undefined {
  const attempt = record.attempt?.id === owner.attemptId ? record.attempt : undefined
  const isClosed = record.state === 'completed' || record.state === 'cancelled'
  if (attempt?.ended || (owner.resumable && (!attempt || isClosed))) return undefined
  const isTimeout = ending.outcome === 'unknown' && ending.reason.cause === 'timeout'
  const ended = attempt && !isTimeout ? { ...record, attempt: { ...attempt, ended: true } } : record
  const next = owner.resumable ? finishSteps(ended, ending, now) : recordResult(ended, owner, WHOLE, ending, now)
  if (next) return withOptions(next, ending, now)
  // A transaction whose lease has lapsed reads as released, while its commit can still land on the stored revision.
  // Writing `ended` changes that revision, so from then on the commit fails.
  return ended === record ? undefined : ended
}

function withOptions(record: KeyRecord, ending: Result, now: number): KeyRecord {
  if (ending.outcome === 'not-executed') {
    if (record.state !== 'released') return record
    // A step that has started has given its id to a provider, whatever the caller is told.
    const kept = record.trail.some(({ name }) => name !== WHOLE) ? record : shorten(record, ending.keptMs, now)
    // A verdict's pin keeps the operation id.
    return ending.spendsId ? { ...kept, keepsId: record.pinned } : kept
  }
  if (ending.outcome === 'unknown') return record
  if (ending.hadEffect) {
    // A transaction may commit its record of a decline. That key stays taken, but its order may have another card.
    const freesValue = ending.isDecline && record.state === 'completed' && !record.hadEffect
    return { ...record, hadEffect: true, unique: freesValue ? undefined : record.unique }
  }
  return shorten(record, ending.keptMs, now)
}

/** The steps hold the facts, so a run that stops short says nothing of the key. */
function finishSteps(record: KeyRecord, ending: Result, now: number): KeyRecord | undefined {
  // A run that lapsed before its first step left its key free, and a retry may have run under an alias since.
  // Its answer must not complete the key here as well.
  const hasKeptKey = record.state === 'running' || record.effects.length > 0
  if (!record.effects.some(isUnsettled)) {
    if (ending.outcome === 'executed' && hasKeptKey && !record.cancel) return complete(record, ending.payload, now)
    if (ending.outcome === 'unknown' && HELD_BY_HANDLER.includes(ending.reason.cause))
      return hold(record, ending.reason, now)
    if (ending.outcome === 'not-executed' && ending.startsOver && hasKeptKey)
      return startOver(record, ending.reason, now)
  }
  // A run that a cancel has overtaken did not fail, and the next one undoes its steps at once.
  const reason: Reason = (ending.outcome !== 'executed' && ending.reason) || {
    cause: record.cancel ? 'queued' : 'declared',
  }
  const stopped = record.state === 'running' ? interrupt(record, reason, now) : record
  if (stopped === record && !record.attempt?.ended) return undefined
  const isSavedError = stopped.state === 'unknown' && ending.outcome === 'unknown'
  return isSavedError ? { ...stopped, payload: stopped.payload ?? ending.payload } : stopped
}

/** The next run gets a new operation id. A defined operation that threw keeps its input, and is run again. */
function startOver(record: KeyRecord, reason: Reason | undefined, now: number): KeyRecord {
  const startedOver = [...record.startedOver, record.operationId].slice(-MOST_STARTS_OVER)
  const noted = addHistory({ ...record, startedOver }, { type: 'started-over', at: now })
  if (record.effectReported) return release(noted, now)
  const ended = endRun(noted, 'never-awaited', now)
  if (!record.input || !reason) return release(ended, now)
  // A run that the store has lost may have started over too, and run these steps under their new ids.
  const lostRun = record.lostRun && { ...record.lostRun, cleared: [] }
  const paused = pause({ ...ended, effects: [], followUp: undefined, lostRun }, reason, now)
  return { ...backOff(paused, reason, now), restarts: record.restarts + 1 }
}
