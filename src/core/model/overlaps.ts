/**
 * In observe mode a duplicate runs, where it would have been stopped. Its key then stands for several attempts, and the
 * record gives the gravest of their outcomes: a success, then a doubt, then a rejection, and last no effect.
 */
import type { Ending } from './endings.js'
import { isOpen, type KeyRecord, type Overlap, type Owner, type Reason, type Terms } from './record.js'
import { addHistory, complete, hold, OPEN_LIFETIME, release } from './states.js'
import { hearFrom, reportEffect, verdictOn } from './verdicts.js'

const MOST_UNHEARD = 32

/** Stands for attempts that are not listed. Nobody answers for it, so only a success or a verdict settles its key. */
const OTHERS = ''

/**
 * Whether a duplicate's outcome could change this key. Nothing changes a success, and a record with steps can follow
 * only one run. `isRejection` is whether a completed key's response is one.
 */
export function mayJoin(record: KeyRecord, isRejection: (record: KeyRecord) => boolean): boolean {
  return record.state === 'completed' ? isRejection(record) : isOpen(record) && record.attempt?.terms.mode !== 'steps'
}

/** The claim of a duplicate. It is written before the duplicate runs, so that a crash leaves the key held. */
export function join(record: KeyRecord, terms: Terms, attemptId: string, now: number): KeyRecord {
  const earlier = unheardIn(record).filter((id) => id !== attemptId)
  const listed = earlier.length < MOST_UNHEARD ? earlier : [OTHERS]
  const joined: KeyRecord = {
    ...record,
    state: 'running',
    attempt: { id: attemptId, terms, startedAt: now, continues: true, ended: false },
    overlap: {
      unheard: [...listed, attemptId],
      wasRejected: record.overlap?.wasRejected ?? record.state === 'completed',
    },
    followUp: undefined,
    expiresAt: record.claimedAt + OPEN_LIFETIME,
  }
  return addHistory(joined, { type: 'claimed-again', at: now, attemptId })
}

function unheardIn({ overlap, state, attempt }: KeyRecord): readonly string[] {
  if (overlap) return overlap.unheard
  if (state === 'completed' || !attempt) return []
  return attempt.continues ? [OTHERS, attempt.id] : [attempt.id]
}

/** What one of the overlapping attempts' endings does to the record. Undefined for no change. */
export function finishOverlapping(
  record: KeyRecord,
  overlap: Overlap,
  owner: Owner,
  ending: Ending,
  now: number,
): KeyRecord | undefined {
  if (ending.outcome === 'executed' && !ending.isRejection) return succeed(record, owner, ending.payload, now)
  const { attempt } = record
  const isLatest = attempt?.id === owner.attemptId
  if (!attempt || !overlap.unheard.includes(owner.attemptId) || (isLatest && attempt.ended)) return undefined

  if (ending.outcome === 'unknown') {
    // It stays among the unheard, so whatever the others say, the key is not freed.
    const isSaid = record.doubt?.attemptId === attempt.id && record.doubt.cause === ending.reason.cause
    if (!isLatest || isSaid) return undefined
    const ended = ending.reason.cause !== 'timeout'
    return hold({ ...record, attempt: { ...attempt, ended } }, ending.reason, now)
  }

  const isRejection = ending.outcome === 'executed'
  const unheard = overlap.unheard.filter((id) => id !== owner.attemptId)
  const heard: KeyRecord = {
    ...record,
    attempt: isLatest ? { ...attempt, ended: true } : attempt,
    overlap: { unheard, wasRejected: overlap.wasRejected || isRejection },
    payload: isRejection ? ending.payload : record.payload,
  }
  if (unheard.length > 0) return isLatest && record.state === 'running' ? hold(heard, whyHeld(record), now) : heard
  if (isRejection || overlap.wasRejected) return complete(heard, heard.payload, now)
  return release(ending.spendsId ? { ...heard, keepsId: heard.pinned } : heard, now)
}

function succeed(record: KeyRecord, owner: Owner, payload: Uint8Array | undefined, now: number): KeyRecord | undefined {
  // A payload is sealed for its own operation id alone.
  if (record.operationId !== owner.operationId) return reportEffect(record, owner, now)
  return complete(verdictOn(record, owner) ? hearFrom(record, owner, 'executed', now) : record, payload, now)
}

function whyHeld({ doubt }: KeyRecord): Reason {
  return doubt ?? { cause: 'duplicate' }
}

/**
 * Another request is about to run under this key, with a record of its own that is found only through this one. So this
 * one must not be freed for it, nor expire much before it. The slack spares a write for each reuse.
 */
export function pin(record: KeyRecord, retentionMs: number, now: number): KeyRecord | undefined {
  if (record.pinned && record.expiresAt >= now + 0.99 * retentionMs) return undefined
  return { ...record, pinned: true, expiresAt: Math.max(record.expiresAt, now + retentionMs) }
}

/** A duplicate is about to run beside a key's steps, which cannot record it. Only a person may free the key now. */
export function passBy(record: KeyRecord, now: number): KeyRecord | undefined {
  if (!isOpen(record) || record.effectReported) return undefined
  const marked = { ...record, effectReported: true }
  return record.state === 'paused' ? hold(marked, { cause: 'duplicate' }, now) : marked
}
