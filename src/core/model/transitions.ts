/** A key's life, as pure functions. Each returns the record to write, or undefined for no change. */

import type { KeyId } from '../storage/store.js'
import {
  type AttemptTerms,
  type Cause,
  graceEndsAt,
  type HistoryEntry,
  isOpen,
  type KeyRecord,
  type Labels,
  type Snapshot,
} from './record.js'

const DAY = 86_400_000
const LEAST_UNKNOWN_LIFE = 90 * DAY
const LONGEST_HISTORY = 100

export type Ending =
  | { readonly outcome: 'executed'; readonly response: Uint8Array | undefined }
  | { readonly outcome: 'not-executed' }
  | { readonly outcome: 'unknown'; readonly cause: Cause; readonly response?: Uint8Array | undefined }

export interface Ruling {
  readonly ending: Exclude<Ending, { outcome: 'unknown' }>
  readonly attemptId: string
  /** When the question was put, which may be long before its answer came. */
  readonly askedAt: number
  readonly by: string
  readonly reason: string
  readonly force: boolean
}

export type Objection = 'not-unknown' | 'another-attempt' | 'too-early' | 'contradicted'

/** The record as it counts now: gone if expired, and no longer running if its lease has lapsed. */
export function current({ record, now }: Snapshot): KeyRecord | undefined {
  if (!record || now >= record.expiresAt) return undefined
  if (record.state !== 'running' || !record.attempt) return record
  const lapsedAt = record.writtenAt + record.attempt.leaseMs
  if (now < lapsedAt) return record
  // The next write fences a transaction's commit, which is proof of no effect. Nothing else is.
  return record.attempt.transactional ? release(record, lapsedAt) : hold(record, 'lease-lapsed', lapsedAt)
}

export function isClaimable(record: KeyRecord | undefined, fingerprint: string): boolean {
  return !record || (record.state === 'released' && (!record.pinned || record.fingerprint === fingerprint))
}

export function claim(
  previous: KeyRecord | undefined,
  request: KeyId & { readonly fingerprint: string; readonly labels: Labels },
  attempt: AttemptTerms,
  freshOperationId: string,
  now: number,
): KeyRecord {
  const record: KeyRecord = {
    tenant: request.tenant,
    key: request.key,
    state: 'running',
    fingerprint: request.fingerprint,
    operationId: previous?.pinned ? previous.operationId : freshOperationId,
    attempt,
    pinned: previous?.pinned ?? false,
    labels: request.labels,
    history: previous?.history ?? [],
    response: undefined,
    asked: undefined,
    revision: 0,
    claimedAt: now,
    writtenAt: now,
    // If the owner dies, nobody is left to extend this.
    expiresAt: now + attempt.timeoutMs + attempt.leaseMs + unknownLife(attempt),
  }
  return record.history.length > 0 ? note(record, { type: 'claimed-again', at: now, attemptId: attempt.id }) : record
}

export function isRunBy(record: KeyRecord | undefined, attemptId: string): boolean {
  return record?.state === 'running' && record.attempt?.id === attemptId
}

/** The owner's word on its attempt, however late. Saying it twice changes nothing. */
export function finish(
  record: KeyRecord,
  owner: { readonly attemptId: string; readonly operationId: string },
  ending: Ending,
  now: number,
): KeyRecord | undefined {
  const { attemptId } = owner
  const latest = record.attempt?.id === attemptId
  const past = record.history.filter((entry) => entry.attemptId === attemptId)
  if (past.some((entry) => entry.type === 'late-result' || entry.type === 'contradiction')) return undefined
  const verdict = past.findLast((entry) => entry.type === 'verdict')

  if (ending.outcome === 'unknown') {
    const said = past.some((entry) => entry.type === 'unknown' && entry.cause === ending.cause)
    // An owner that outlived its verdict may have acted after it, so the key is held again.
    if (said || !latest || !(isOpen(record) || verdict)) return undefined
    return { ...hold(record, ending.cause, now), response: ending.response ?? record.response }
  }

  const owned = latest && isOpen(record)
  if (owned && record.state === 'running') return conclude(record, ending, now)

  // With no verdict, another operation on this key means that the store forgot ours.
  const contradicts = verdict
    ? verdict.outcome !== ending.outcome
    : ending.outcome === 'executed' && record.operationId !== owner.operationId
  if (!owned && !verdict && !contradicts) return undefined
  const type = contradicts ? 'contradiction' : 'late-result'
  const noted = note(record, { type, at: now, attemptId, outcome: ending.outcome })
  if (owned) return conclude(noted, ending, now)
  if (ending.outcome !== 'executed' || record.state !== 'released') return noted
  return verdict ? conclude(noted, ending, now) : hold(noted, 'contradiction', now)
}

/** What stands in the way of a verdict, if anything. */
export function objectionTo(record: KeyRecord, ruling: Ruling): Objection | undefined {
  if (record.state !== 'unknown' || !record.attempt) return 'not-unknown'
  if (record.attempt.id !== ruling.attemptId) return 'another-attempt'
  if (ruling.ending.outcome === 'executed' || ruling.force) return undefined
  if (isContradicted(record)) return 'contradicted'
  return ruling.askedAt < graceEndsAt(record, record.attempt) ? 'too-early' : undefined
}

export function settle(record: KeyRecord, ruling: Ruling, now: number): KeyRecord | undefined {
  if (objectionTo(record, ruling)) return undefined
  const { ending, attemptId, by, reason } = ruling
  const forced = objectionTo(record, { ...ruling, force: false }) !== undefined
  const noted = note(record, { type: 'verdict', at: now, attemptId, outcome: ending.outcome, by, reason, forced })
  return conclude({ ...noted, pinned: record.pinned || ending.outcome === 'not-executed' }, ending, now)
}

export function erase(record: KeyRecord, by: string, reason: string, now: number): KeyRecord {
  return note({ ...record, labels: {}, response: undefined }, { type: 'erased', at: now, by, reason })
}

function conclude(record: KeyRecord, ending: Ruling['ending'], now: number): KeyRecord {
  if (ending.outcome === 'not-executed') return release(record, now)
  return {
    ...record,
    state: 'completed',
    attempt: undefined,
    asked: undefined,
    response: ending.response,
    expiresAt: closingExpiry(record, now),
  }
}

function release(record: KeyRecord, now: number): KeyRecord {
  // This attempt had no effect, but an earlier one has reported that it had.
  if (isContradicted(record)) return hold(record, 'contradiction', now)
  // With no history, a free key is as good as none, and callers who fail to log in must not fill the store.
  const expiresAt = Math.min(closingExpiry(record, now), record.history.length > 0 ? Infinity : now + DAY)
  return { ...record, state: 'released', asked: undefined, response: undefined, expiresAt }
}

function hold(record: KeyRecord, cause: Cause, at: number): KeyRecord {
  const expiresAt = Math.max(record.expiresAt, at + unknownLife(record.attempt))
  const attemptId = record.attempt?.id ?? ''
  return note({ ...record, state: 'unknown', expiresAt }, { type: 'unknown', at, attemptId, cause })
}

/** An attempt reported an effect, and nobody has overruled that since. */
function isContradicted({ history }: KeyRecord): boolean {
  const last = history.findLast(
    (entry) => entry.type === 'verdict' || (entry.type === 'contradiction' && entry.outcome === 'executed'),
  )
  return last?.type === 'contradiction'
}

function closingExpiry({ state, attempt, claimedAt, expiresAt }: KeyRecord, now: number): number {
  if (!attempt) return expiresAt
  if (state !== 'running') return now + attempt.retentionMs
  // Work that outlasts a short retention must still be found by those who waited for it.
  return Math.max(claimedAt + attempt.retentionMs, now + Math.min(attempt.retentionMs, attempt.leaseMs))
}

function unknownLife(attempt: AttemptTerms | undefined): number {
  return Math.max(attempt?.retentionMs ?? 0, LEAST_UNKNOWN_LIFE)
}

function note(record: KeyRecord, entry: HistoryEntry): KeyRecord {
  return { ...record, history: [...record.history, entry].slice(-LONGEST_HISTORY) }
}
