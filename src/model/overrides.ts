/** What a person may do to a key, other than give a verdict. */
import { unclaimed } from './claims.js'
import {
  type AttemptRecord,
  hasUnhandledContradiction,
  isKnownExecuted,
  type KeyId,
  type KeyRecord,
  NO_FINGERPRINT,
  openWait,
} from './record.js'
import { addHistory, DAY, endRun, release } from './states.js'

/** Who acts, and why. It goes into the key's history in the same write. */
export interface Signature {
  readonly by: string
  readonly reason: string
}

interface Freeing extends Signature {
  /** Of the stored response. Undefined if the key has none. */
  readonly status: number | undefined
  /** A new id, for the attempt that stands in for the one that the completed key dropped. */
  readonly attemptId: string
  /** Names the secret that encrypted the response. Empty for none. */
  readonly secretId: string
}

/** Only a rejection can be stray, and only if nothing else on the record tells of an effect. */
function mayBeStray(record: KeyRecord, status: number): boolean {
  return record.state === 'completed' && !record.definition && status >= 400 && status < 500 && !isKnownExecuted(record)
}

/** The key is pinned, as after a verdict: only the same request runs, and with the same operation id. */
export function forceFree(record: KeyRecord, freeing: Freeing, now: number): KeyRecord | undefined {
  const { status, by, reason } = freeing
  if (status === undefined || !mayBeStray(record, status)) return undefined
  const noted = addHistory(record, { type: 'freed', at: now, status, by, reason })
  return release({ ...noted, attempt: standIn(record, freeing, now), pinned: true, keepsId: true }, now)
}

/** A late result can hold a released key again, and that needs an attempt with terms. */
function standIn(record: KeyRecord, { attemptId, secretId }: Freeing, now: number): AttemptRecord {
  const timing = { leaseMs: 0, timeoutMs: 0, graceMs: 0 }
  const retentionMs = record.expiresAt - record.claimedAt
  return {
    id: attemptId,
    terms: { kind: 'http', route: '', resumable: false, observed: false, ...timing, retentionMs, secretId, queue: '' },
    startedAt: now,
    continues: false,
    ended: true,
  }
}

interface Taking extends KeyId, Signature {
  /** For a key that has no record, and so no operation id of its own. */
  readonly operationId: string
  readonly retentionMs: number
}

/** A released key counts as forgotten too, because a request that the store has lost may have claimed it since. */
function mayBeMarked(record: KeyRecord | undefined): boolean {
  return !record || record.state === 'released'
}

/** Completes the key with no response and no fingerprint, so that every request under it is refused. */
export function markTaken(record: KeyRecord | undefined, taking: Taking, now: number): KeyRecord | undefined {
  if (!mayBeMarked(record)) return undefined
  const { by, reason } = taking
  const taken: KeyRecord = {
    ...endRun(record ?? unclaimed(taking, now), 'never-awaited', now),
    state: 'completed',
    service: '',
    fingerprint: NO_FINGERPRINT,
    // A record with no rules counts for every service, and under every naming of its tenant.
    rules: undefined,
    keepsId: true,
    earlierRequests: [],
    startedOver: [],
    pinned: false,
    attempt: undefined,
    definition: undefined,
    hadEffect: false,
    expiresAt: Math.max(record?.expiresAt ?? 0, now + taking.retentionMs),
  }
  return addHistory(taken, { type: 'marked-taken', at: now, by, reason })
}

/** Stands for the reason of a cancel, once that is erased. */
const ERASED = '(erased)'

/** Removes what the key holds for its callers, its labels and its path. It stays as taken as it was, and can still be resumed. */
export function erase(record: KeyRecord, { by, reason }: Signature, now: number): KeyRecord {
  return addHistory(erased(record), { type: 'erased', at: now, by, reason })
}

export function erased(record: KeyRecord): KeyRecord {
  const { state, attempt, cancel, effects, history } = record
  const wait = openWait(record)
  return {
    ...record,
    attempt: state === 'completed' ? undefined : attempt,
    labels: {},
    request: undefined,
    payload: undefined,
    answer: undefined,
    effects: wait?.kind === 'signal' ? effects.with(-1, { ...wait, value: undefined }) : effects,
    // A cancel's reason is written for the caller, and may quote the request or the provider.
    cancel: cancel && { ...cancel, reason: ERASED },
    history: history.map((entry) => (entry.type === 'cancel' ? { ...entry, reason: ERASED } : entry)),
  }
}

/** Whether `erased` would change it. A completed key with no response has an attempt, by which a verdict could give it one. */
export function holdsData(record: KeyRecord): boolean {
  const { state, attempt, payload, answer, labels, request, cancel } = record
  const wait = openWait(record)
  const isTold = payload || answer || (wait?.kind === 'signal' && wait.value) || (cancel && cancel.reason !== ERASED)
  return Boolean(isTold || request || Object.keys(labels).length > 0 || (state === 'completed' && attempt))
}

/** A late result went against a verdict or a rejection, so the work may have run twice. */
export function isContradicted({ history }: Pick<KeyRecord, 'history'>): boolean {
  return history.some(({ type }) => type === 'contradiction')
}

/** It changes only the history, so the key stays as taken as it was. Undefined if there is nothing to handle. */
export function markHandled(record: KeyRecord, { by, reason }: Signature, now: number): KeyRecord | undefined {
  if (!hasUnhandledContradiction(record)) return undefined
  // The key may have outlived its retention for this, and should not vanish before the eyes of whoever handles it.
  const expiresAt = Math.max(record.expiresAt, now + DAY)
  return addHistory({ ...record, expiresAt }, { type: 'handled', at: now, by, reason })
}
