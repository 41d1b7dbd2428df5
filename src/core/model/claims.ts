/** Whether a request may claim a key, and the record that its claim writes. */
import type { KeyId } from '../storage/store.js'
import { finish } from './endings.js'
import type { EarlierRequest, KeyRecord, Labels, Rules, Snapshot, Terms } from './record.js'
import { isMarkedTaken, isOpen, isUnstarted, stepInDoubt } from './record.js'
import { addHistory, hold, OPEN_LIFETIME, release } from './states.js'
import { interrupt } from './steps.js'

/** So many different requests can be released from one key and keep their operation ids. The next one is refused. */
const MOST_EARLIER_REQUESTS = 16

interface Claim extends KeyId {
  readonly service: string
  readonly fingerprint: string
  readonly rules: Rules | undefined
  readonly labels: Labels
  readonly methodAndPath?: string | undefined
  readonly terms: Terms
}

/** How a request stands to the record that it found. */
interface Kinship {
  readonly fingerprint: string
  readonly sameRequest: boolean
  readonly sameService: boolean
}

/** Why a request may not claim its key. */
export type Obstacle = 'different-request' | 'other-service' | 'running' | 'completed' | 'unknown' | 'paused'

/** The record as it counts now: gone if it has ended and expired, and no longer running if its lease has lapsed. */
export function current({ record, now }: Snapshot): KeyRecord | undefined {
  if (!record || (now >= record.expiresAt && !isOpen(record))) return undefined
  if (record.state !== 'running' || !record.attempt) return record
  const { leaseMs, mode } = record.attempt.terms
  const lapsedAt = record.writtenAt + leaseMs
  if (now < lapsedAt) return record
  if (mode === 'steps') return interrupt(record, { cause: 'lease-lapsed' }, lapsedAt)
  // The next write fences a transaction's commit, which is proof of no effect. Nothing else is.
  return mode === 'transaction' ? release(record, lapsedAt) : hold(record, { cause: 'lease-lapsed' }, lapsedAt)
}

/** Undefined if the request may claim the key. */
export function obstacleTo(record: KeyRecord, terms: Terms, kinship: Kinship, now: number): Obstacle | undefined {
  if (isMarkedTaken(record)) return 'completed'
  if (record.state === 'released' && !record.pinned) {
    // With this operation id, a provider would take the one service's call for the other's.
    if (kinship.sameRequest && record.keepsId && !kinship.sameService) return 'other-service'
    const isKnown = kinship.sameRequest || record.earlierRequests.some(hasFingerprint(kinship.fingerprint))
    return isKnown || releasedRequests(record).length <= MOST_EARLIER_REQUESTS ? undefined : 'different-request'
  }
  if (!kinship.sameRequest) return 'different-request'
  if (!kinship.sameService) return 'other-service'
  switch (record.state) {
    case 'released':
      return undefined
    // Code without steps would do again what the finished steps did.
    case 'paused':
      return terms.mode === 'steps' ? undefined : 'paused'
    case 'unknown':
      return mayResume(record, terms) || now < repeatableUntil(record, terms) ? undefined : 'unknown'
    default:
      return record.state
  }
}

/** A run that meets the step in doubt asks that step's options to settle it. */
function mayResume(record: KeyRecord, terms: Terms): boolean {
  return terms.mode === 'steps' && (stepInDoubt(record) !== undefined || record.doubt?.cause === 'keeps-failing')
}

/** The attempt in doubt must have been repeatable too, or it may not have given the provider its operation id. */
export function repeatableUntil(record: KeyRecord, terms: Terms): number {
  const windowMs = Math.min(terms.repeatableMs, record.attempt?.terms.repeatableMs ?? 0)
  return windowMs > 0 ? record.claimedAt + windowMs : Number.NEGATIVE_INFINITY
}

/** `previous` is the record that is there, which must have no obstacle. */
export function claim(
  previous: KeyRecord | undefined,
  request: Claim,
  sameRequest: boolean,
  ids: { readonly attemptId: string; readonly operationId: string },
  now: number,
): KeyRecord {
  const { terms } = request
  const continues = previous !== undefined && previous.state !== 'released'
  const attempt = { id: ids.attemptId, terms, startedAt: now, continues, ended: false }

  if (continues) {
    const doubt = previous.doubt?.cause === 'keeps-failing' ? undefined : previous.doubt
    const resumed: KeyRecord = {
      ...previous,
      state: 'running',
      service: request.service,
      operationId: previous.startedOver.includes(previous.operationId) ? ids.operationId : previous.operationId,
      attempt,
      doubt,
      expiresAt: previous.claimedAt + OPEN_LIFETIME,
    }
    return terms.mode === 'steps'
      ? resumed
      : addHistory(resumed, { type: 'claimed-again', at: now, attemptId: attempt.id })
  }

  const released = previous ? releasedRequests(previous) : []
  const own = sameRequest && previous?.keepsId ? released.at(-1) : released.find(hasFingerprint(request.fingerprint))
  const claimedAt = own?.claimedAt ?? now
  const record: KeyRecord = {
    tenant: request.tenant,
    key: request.key,
    state: 'running',
    service: request.service,
    // What was sealed for a late result is bound to the fingerprint, so a pinned key keeps the one that it has.
    fingerprint: previous?.pinned ? previous.fingerprint : request.fingerprint,
    rules: previous?.pinned ? previous.rules : request.rules,
    operationId: own?.operationId ?? ids.operationId,
    keepsId: true,
    earlierRequests: released.filter((earlier) => earlier !== own),
    startedOver: previous?.startedOver ?? [],
    pinned: previous?.pinned ?? false,
    attempt,
    doubt: undefined,
    overlap: undefined,
    effectReported: false,
    verdicts: previous?.verdicts ?? [],
    followUp: undefined,
    restarts: 0,
    input: undefined,
    steps: [],
    hadEffect: undefined,
    lostRun: undefined,
    payload: undefined,
    labels: request.labels,
    request: request.methodAndPath,
    history: previous?.history ?? [],
    revision: 0,
    claimedAt,
    writtenAt: now,
    expiresAt: claimedAt + OPEN_LIFETIME,
  }
  return record.history.length > 0
    ? addHistory(record, { type: 'claimed-again', at: now, attemptId: attempt.id })
    : record
}

/**
 * Takes back a claim whose work never started. Undefined if the record no longer has that claim. A defined operation
 * stays paused, because another call of `start` may have found its input stored, and said so.
 */
export function withdraw(record: KeyRecord, attemptId: string, now: number): KeyRecord | undefined {
  if (record.attempt?.id !== attemptId) return undefined
  const owner = { attemptId, operationId: record.operationId, mode: record.attempt.terms.mode }
  return finish(record, owner, { outcome: 'not-executed' }, now)
}

/** The same, but it drops a defined operation's input, which nobody has seen or which is kept under another name. */
export function discard(record: KeyRecord, attemptId: string, now: number): KeyRecord | undefined {
  if (record.attempt?.id !== attemptId || !isUnstarted(record)) return withdraw(record, attemptId, now)
  return release({ ...record, attempt: { ...record.attempt, ended: true } }, now)
}

function releasedRequests(record: KeyRecord): readonly EarlierRequest[] {
  const { earlierRequests, keepsId, fingerprint, operationId, claimedAt } = record
  return keepsId ? [...earlierRequests, { fingerprint, operationId, claimedAt }] : earlierRequests
}

function hasFingerprint(wanted: string): (request: EarlierRequest) => boolean {
  return ({ fingerprint }) => fingerprint === wanted
}
