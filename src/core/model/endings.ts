/** What an owner's word on its attempt does to the record, however late it comes. Saying it twice changes nothing. */
import { backOff } from './follow-up.js'
import { finishOverlapping } from './overlaps.js'
import { isOpen, type KeyRecord, type Owner, type Reason, stepInDoubt } from './record.js'
import { addHistory, complete, hold, keepHeld, pause, release } from './states.js'
import { interrupt } from './steps.js'
import { hearFrom, reportEffect, verdictOn } from './verdicts.js'

/** A late result of an operation that drops off this list holds the key for a person. */
const MOST_STARTS_OVER = 16

export type Ending =
  | {
      readonly outcome: 'executed'
      readonly payload: Uint8Array | undefined
      /** A key that nothing else has happened to is kept no longer than this. */
      readonly keptMs?: number | undefined
      /** Its answer is an error. If a duplicate succeeds, that is the key's result. */
      readonly isRejection?: boolean | undefined
      /** The work itself says that it had an effect, though its answer is an error. */
      readonly hadEffect?: true | undefined
    }
  | {
      readonly outcome: 'not-executed'
      /** The provider has given its last word on this operation id, so the same request needs a new one. */
      readonly spendsId?: boolean | undefined
      /** The work goes on elsewhere when this same request is sent again, so the key takes no other. */
      readonly pins?: boolean | undefined
      /** The handler has called `startOver`: nothing remains of its steps. */
      readonly startsOver?: boolean | undefined
      /** Why a run with steps stopped short. */
      readonly reason?: Reason | undefined
    }
  | { readonly outcome: 'unknown'; readonly reason: Reason; readonly payload?: Uint8Array | undefined }

/** Returns the record to write, or undefined for no change. */
export function finish(record: KeyRecord, owner: Owner, ending: Ending, now: number): KeyRecord | undefined {
  const next = applyEnding(record, owner, ending, now)
  return next && ending.outcome === 'executed' && ending.hadEffect ? { ...next, hadEffect: true } : next
}

function applyEnding(record: KeyRecord, owner: Owner, ending: Ending, now: number): KeyRecord | undefined {
  const { attempt, overlap } = record
  if (overlap) return finishOverlapping(record, overlap, owner, ending, now)
  if (attempt?.id !== owner.attemptId) return finishOvertaken(record, owner, ending, now)
  if (attempt.ended) return undefined
  const isTimeout = ending.outcome === 'unknown' && ending.reason.cause === 'timeout'
  const ended = isTimeout ? record : { ...record, attempt: { ...attempt, ended: true } }
  if (record.state === 'completed') return finishOvertaken(ended, owner, ending, now)
  if (attempt.terms.mode === 'steps') return finishSteps(ended, ending, now)

  if (ending.outcome === 'unknown') {
    if (record.doubt?.attemptId === attempt.id && record.doubt.cause === ending.reason.cause) return undefined
    // Even a key that a verdict has freed is held again, because this owner may have acted since.
    return { ...hold(ended, ending.reason, now), payload: ending.payload ?? record.payload }
  }
  // A transaction whose lease has lapsed reads as released, while its commit can still land on the stored revision.
  // Writing `ended` changes that revision, so from then on the commit fails.
  if (record.state === 'released') return finishOvertaken(ended, owner, ending, now) ?? ended

  const isLate = record.state !== 'running'
  const heard = isLate ? hearFrom(ended, owner, ending.outcome, now) : ended
  if (ending.outcome === 'executed') return shortened(complete(heard, ending.payload, now), ending.keptMs, now)
  if (attempt.continues) return keepHeld(heard)
  if (ending.pins) return release({ ...heard, pinned: true }, now)
  return release(ending.spendsId ? spendId(heard) : heard, now)
}

/** The steps hold the facts, so a run that stops short says nothing of the key. */
function finishSteps(record: KeyRecord, ending: Ending, now: number): KeyRecord | undefined {
  const isCertain = !record.steps.some(({ state }) => state === 'running') && !stepInDoubt(record)
  // A run that lapsed before its first step left its key free, and a retry may have run under an alias since.
  // Its answer must not complete the key here as well.
  const hasKeptKey = record.state === 'running' || record.steps.length > 0
  if (isCertain && hasKeptKey && ending.outcome === 'executed') return complete(record, ending.payload, now)
  if (isCertain && ending.outcome === 'unknown' && ending.reason.cause === 'declared') {
    return hold(record, ending.reason, now)
  }
  if (isCertain && ending.outcome === 'not-executed' && ending.startsOver && hasKeptKey) {
    return startOver(record, ending.reason, now)
  }

  const reason = (ending.outcome !== 'executed' && ending.reason) || { cause: 'declared' as const }
  const stopped = record.state === 'running' ? interrupt(record, reason, now) : record
  if (stopped === record && !record.attempt?.ended) return undefined
  if (stopped.state === 'unknown' && ending.outcome === 'unknown') {
    return { ...stopped, payload: stopped.payload ?? ending.payload }
  }
  return stopped.state === 'released' && ending.outcome === 'not-executed' && ending.spendsId
    ? spendId(stopped)
    : stopped
}

/** The next run gets a new operation id. A defined operation that threw keeps its input, and is run again. */
function startOver(record: KeyRecord, reason: Reason | undefined, now: number): KeyRecord {
  const startedOver = [...record.startedOver, record.operationId].slice(-MOST_STARTS_OVER)
  const noted = addHistory({ ...record, startedOver }, { type: 'started-over', at: now })
  if (!record.input || !reason || record.effectReported) return release(noted, now)
  const paused = pause({ ...noted, steps: [], followUp: undefined }, reason, now)
  return { ...backOff(paused, reason, now), restarts: record.restarts + 1 }
}

/** A verdict, another attempt or a loss of data has moved the key on since this owner claimed it. */
function finishOvertaken(record: KeyRecord, owner: Owner, ending: Ending, now: number): KeyRecord | undefined {
  // Such a run has reported each of its effects as a step.
  if (owner.mode === 'steps') return undefined
  if (ending.outcome === 'unknown') {
    const wasFreedByVerdict = record.state === 'released' && verdictOn(record, owner) === 'not-executed'
    return wasFreedByVerdict ? hold(record, ending.reason, now) : undefined
  }
  const wasJudged = verdictOn(record, owner) !== undefined
  if (ending.outcome === 'not-executed') return wasJudged ? hearFrom(record, owner, ending.outcome, now) : undefined

  // Another operation id on this key means that the store forgot ours. Our payload is sealed for ours alone.
  if (record.operationId !== owner.operationId) return reportEffect(record, owner, now)
  if (record.state === 'completed') return wasJudged ? hearFrom(record, owner, ending.outcome, now) : undefined
  if (record.attempt?.continues && isOpen(record)) {
    return complete(hearFrom(record, owner, ending.outcome, now), ending.payload, now)
  }
  if (record.state === 'released') {
    return complete(hearFrom(record, owner, ending.outcome, now, { contradicts: true }), ending.payload, now)
  }
  return reportEffect(record, owner, now)
}

function shortened(record: KeyRecord, keptMs: number | undefined, now: number): KeyRecord {
  if (keptMs === undefined || record.pinned || record.history.length > 0) return record
  return { ...record, expiresAt: Math.min(record.expiresAt, now + keptMs) }
}

/** The same request gets a new operation id next time, unless a verdict has pinned this one. */
function spendId(record: KeyRecord): KeyRecord {
  return { ...record, keepsId: record.pinned }
}
