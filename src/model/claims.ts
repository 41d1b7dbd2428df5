/** Whether a request may claim a key, and the record that its claim writes. */
import { interrupt, startEffect, unstarted, wholeWork } from './effects.js'
import { finish } from './endings.js'
import {
  type BatchRef,
  type Definition,
  type EarlierRequest,
  type Effect,
  type EffectTerms,
  effectInDoubt,
  hasStartedOver,
  isKept,
  isKeptSignal,
  isMarkedTaken,
  isOpen,
  isUnstarted,
  type KeyId,
  type KeyRecord,
  type Labels,
  mayRepeat,
  type Rules,
  type Signal,
  type Snapshot,
  type State,
  stepInDoubt,
  type Terms,
  type Trace,
  UNLISTED,
  UNREQUESTED,
  WHOLE,
  wakeTime,
} from './record.js'
import { addHistory, DAY, hold, OPEN_LIFETIME, raiseDoubt, release, shorten, traced } from './states.js'

/** So many different requests can be released from one key and keep their operation ids. The next one is refused. */
const MOST_EARLIER_REQUESTS = 16

/** A caller that sends one request under one key for ever must not cost a write each time. */
const MOST_DUPLICATES_NOTED = 50

const NONE: readonly never[] = []

/** What a claim asks to run. */
export interface Plan {
  readonly terms: Terms
  /** The effect that the claim starts. Undefined if the work has steps. */
  readonly effect: EffectTerms | undefined
  readonly definition?: Definition | undefined
  /** The attempt of the route that hands its key over to this defined operation. */
  readonly takesOver?: string | undefined
}

interface Claim extends KeyId, Plan {
  readonly service: string
  readonly fingerprint: string
  readonly rules: Rules | undefined
  readonly labels: Labels
  readonly methodAndPath?: string | undefined
  readonly unique?: string | undefined
}

/** How a request stands to the record that it found. */
interface Kinship {
  readonly fingerprint: string
  readonly sameRequest: boolean
  readonly sameService: boolean
}

/** Why a request may not claim its key. With `handed-over`, its route runs all the same, to ask the operation. */
export type Obstacle =
  'different-request' | 'other-service' | 'other-version' | 'handed-over' | Exclude<State, 'released'>

/** The record as it counts now: gone if it has ended and expired, and no longer running if its lease has lapsed. */
export function current({ record, now }: Snapshot): KeyRecord | undefined {
  if (!record || (now >= record.expiresAt && !isKept(record))) return undefined
  if (record.state !== 'running' || !record.attempt) return record
  const lapsedAt = record.writtenAt + record.attempt.terms.leaseMs
  if (now < lapsedAt) return record
  const lapsed = interrupt(record, { cause: 'lease-lapsed' }, lapsedAt)
  if (lapsed.state !== 'cancelled') return lapsed
  // Its owner may yet come back, or its commit land. So only a write closes a key, and that is left to the next run.
  return { ...interrupt({ ...record, cancel: undefined }, { cause: 'queued' }, lapsedAt), cancel: record.cancel }
}

/** Undefined if the request may claim the key. */
export function obstacleTo(record: KeyRecord, plan: Plan, kinship: Kinship, now: number): Obstacle | undefined {
  if (isMarkedTaken(record)) return 'completed'
  if (record.state === 'cancelled' && record.fingerprint === UNREQUESTED && kinship.sameService) return 'cancelled'
  if (record.state === 'released' && !record.pinned) {
    // With this operation id, a provider would take the one service's call for the other's.
    if (kinship.sameRequest && record.keepsId && !kinship.sameService) return 'other-service'
    const isKnown = kinship.sameRequest || record.earlierRequests.some(hasFingerprint(kinship.fingerprint))
    return isKnown || releasedRequests(record).length <= MOST_EARLIER_REQUESTS ? undefined : 'different-request'
  }
  if (!kinship.sameRequest) return 'different-request'
  if (!kinship.sameService) return 'other-service'
  if (record.state === 'released') return undefined
  const { definition } = record
  if (definition?.isHandedOver && !plan.definition && record.state !== 'running') {
    if (record.answer) return 'completed'
    // An operation that is done, and has no value, has nothing to tell its route.
    if (plan.terms.resumable && (record.state !== 'completed' || record.payload)) return 'handed-over'
  }
  const obstacle = obstacleIn(record, record.state, plan, now)
  const isOtherVersion = definition && plan.definition && definition.version !== plan.definition.version
  return obstacle ?? (isOtherVersion ? 'other-version' : undefined)
}

function obstacleIn(
  record: KeyRecord,
  state: Exclude<State, 'released'>,
  plan: Plan,
  now: number,
): Obstacle | undefined {
  switch (state) {
    case 'running':
      return plan.takesOver === record.attempt?.id ? undefined : 'running'
    case 'waiting':
      return plan.definition && wakeTime(record) <= now ? undefined : 'waiting'
    // Code without steps would do again what the finished steps did.
    case 'paused':
      return plan.terms.resumable ? undefined : 'paused'
    case 'unknown':
      return mayContinue(record, plan, now) ? undefined : 'unknown'
    default:
      return state
  }
}

/** Plain work in doubt may be repeated. A run that meets a step in doubt asks that step's options to settle it. */
function mayContinue(record: KeyRecord, { effect }: Plan, now: number): boolean {
  if (!effect) return stepInDoubt(record) !== undefined || record.doubt?.cause === 'keeps-failing'
  const inDoubt = effectInDoubt(record)
  return inDoubt?.name === WHOLE && mayRepeat(record, inDoubt, now, effect.repeatableMs)
}

/** `previous` is the record that is there, which must have no obstacle. */
export function claim(
  previous: KeyRecord | undefined,
  request: Claim,
  sameRequest: boolean,
  ids: { readonly attemptId: string; readonly operationId: string },
  now: number,
): KeyRecord {
  const { terms, effect } = request
  const started = (earlier?: Effect): Effect[] => (effect ? [startEffect(earlier, effect, ids.attemptId, now)] : [])
  const continues = previous !== undefined && previous.state !== 'released'
  const attempt = { id: ids.attemptId, terms, startedAt: now, continues, ended: false }

  if (continues) {
    const doubt = previous.doubt?.cause === 'keeps-failing' ? undefined : previous.doubt
    const resumed: KeyRecord = {
      ...previous,
      state: 'running',
      service: request.service,
      unique: previous.unique ?? request.unique,
      operationId: hasStartedOver(previous) ? ids.operationId : previous.operationId,
      trail: hasStartedOver(previous) ? withFormerRun(previous) : previous.trail,
      definition: previous.definition ?? request.definition,
      attempt,
      doubt,
      effects: terms.resumable ? previous.effects : started(previous.effects[0]),
      expiresAt: previous.claimedAt + OPEN_LIFETIME,
    }
    return terms.resumable ? resumed : addHistory(resumed, { type: 'claimed-again', at: now, attemptId: attempt.id })
  }

  const released = previous ? releasedRequests(previous) : []
  const own = sameRequest && previous?.keepsId ? released.at(-1) : released.find(hasFingerprint(request.fingerprint))
  const claimedAt = own?.claimedAt ?? now
  const operationId = own?.operationId ?? ids.operationId
  const record: KeyRecord = {
    tenant: request.tenant,
    key: request.key,
    state: 'running',
    service: request.service,
    // What was sealed for a late result is bound to the fingerprint, so a pinned key keeps the one that it has.
    fingerprint: previous?.pinned ? previous.fingerprint : request.fingerprint,
    rules: previous?.pinned ? previous.rules : request.rules,
    unique: (previous?.pinned ? previous.unique : undefined) ?? request.unique,
    operationId,
    keepsId: true,
    earlierRequests: released.filter((earlier) => earlier !== own),
    startedOver: previous?.startedOver ?? [],
    pinned: previous?.pinned ?? false,
    attempt,
    doubt: undefined,
    effectReported: false,
    verdicts: previous?.verdicts ?? [],
    followUp: undefined,
    restarts: 0,
    input: undefined,
    effects: started(),
    trail: previous && previous.operationId !== operationId ? withFormerRun(previous) : (previous?.trail ?? NONE),
    hasOldStepIds: previous?.hasOldStepIds ?? false,
    definition: request.definition,
    signals: previous ? signalsFor(operationId, previous) : NONE,
    cancel: undefined,
    batches: previous?.batches ?? NONE,
    hadEffect: false,
    lostRun: undefined,
    payload: undefined,
    answer: undefined,
    labels: request.labels,
    request: request.methodAndPath,
    history: previous?.history ?? [],
    // An earlier run that was to be kept for long must not be cut short by how this one ends.
    isEventful: previous !== undefined && (previous.isEventful || previous.expiresAt > previous.writtenAt + DAY),
    revision: 0,
    claimedAt,
    writtenAt: now,
    expiresAt: claimedAt + OPEN_LIFETIME,
  }
  return record.history.length > 0
    ? addHistory(record, { type: 'claimed-again', at: now, attemptId: attempt.id })
    : record
}

/** A kept signal goes to the run that takes the key. So do those that conflict with it, or their repeats would be news. */
function signalsFor(operationId: string, released: KeyRecord): readonly Signal[] {
  const { signals } = released
  const goesAlong = (signal: Signal): boolean =>
    signal.fate === 'conflicting' &&
    signal.operationId === released.operationId &&
    signals.some((other) => isKeptSignal(other) && other.name === signal.name)
  return signals.map((signal) => (goesAlong(signal) ? { ...signal, operationId } : signal))
}

/** A provider may know the id of a run that was released, and a statement may yet say that it was paid. */
function withFormerRun({ trail, operationId, fingerprint, claimedAt, writtenAt }: KeyRecord): readonly Trace[] {
  if (fingerprint === UNREQUESTED) return trail
  const times = { startedAt: claimedAt, endedAt: writtenAt }
  return traced(trail, [
    {
      name: WHOLE,
      kind: 'step',
      state: 'no-effect',
      operationId,
      ...times,
      reference: undefined,
      renewals: 0,
      counts: undefined,
    },
  ])
}

/** What a signal, a cancel or a person knows of a key that no request has claimed. */
export interface Unclaimed extends KeyId {
  readonly operationId: string
  readonly service?: string
  readonly rules?: Rules | undefined
  /** Those of the defined operation that is expected. */
  readonly terms?: Terms
}

/** A free key with a record, for something that comes before any request. */
export function unclaimed({ tenant, key, operationId, service = '', rules, terms }: Unclaimed, now: number): KeyRecord {
  const request = { tenant, key, service, fingerprint: UNREQUESTED, rules, labels: {}, effect: undefined }
  const record = claim(
    undefined,
    { ...request, terms: terms as Terms },
    false,
    { attemptId: operationId, operationId },
    now,
  )
  const attempt = terms && { id: operationId, terms, startedAt: now, continues: false, ended: true }
  return { ...record, state: 'released', keepsId: false, attempt, expiresAt: now + (terms?.retentionMs ?? 0) }
}

/** A key that was handed over keeps the first response that its route gives after its end. An erased one keeps none. */
export function keepAnswer(record: KeyRecord, answer: Uint8Array): KeyRecord | undefined {
  const hasEnded = record.state === 'cancelled' || (record.state === 'completed' && record.payload !== undefined)
  return hasEnded && record.definition?.isHandedOver && !record.answer ? { ...record, answer } : undefined
}

/** The item does not expire until this batch has noted its end, so the batch can never take it for one that is new. */
export function joinBatch(record: KeyRecord, batch: BatchRef): KeyRecord | undefined {
  return record.batches.some(({ id }) => id === batch.id)
    ? undefined
    : { ...record, batches: [...record.batches, batch] }
}

export function leaveBatch(record: KeyRecord, batchId: string): KeyRecord | undefined {
  const batches = record.batches.filter(({ id }) => id !== batchId)
  return batches.length < record.batches.length ? { ...record, batches } : undefined
}

/**
 * Whether an observed duplicate's outcome could change this key. Nothing changes a success, and a record with steps can
 * follow only one run. `isRejection` is whether a completed key's response is one.
 */
export function mayJoin(record: KeyRecord, isRejection: (record: KeyRecord) => boolean): boolean {
  return record.state === 'completed'
    ? !record.definition && isRejection(record)
    : isOpen(record) && !record.attempt?.terms.resumable
}

/** An observed duplicate is one more start of the key's effect. It is written first, so that a crash holds the key. */
export function join(record: KeyRecord, terms: Terms, attemptId: string, now: number): KeyRecord {
  const wasRejected = record.state === 'completed'
  const earlier = record.effects[0] ?? { ...unstarted(wholeWork(), wasRejected ? [] : [UNLISTED]), wasRejected }
  // The run that it overtakes may still be under way, so an older doubt must not be settled without it.
  const overtaken = record.state === 'running' && record.doubt ? raiseDoubt(record, record.doubt, now) : record
  const joined: KeyRecord = {
    ...overtaken,
    state: 'running',
    attempt: { id: attemptId, terms, startedAt: now, continues: true, ended: false },
    effects: [startEffect(earlier, wholeWork(), attemptId, now)],
    payload: earlier.wasRejected ? record.payload : undefined,
    followUp: undefined,
    expiresAt: record.claimedAt + OPEN_LIFETIME,
  }
  return addHistory(joined, { type: 'ran-again', at: now, attemptId })
}

/** An observed duplicate that cannot join its key still leaves a line, so that a person finds each of its runs. */
export function noteDuplicate(record: KeyRecord, attemptId: string, now: number): KeyRecord | undefined {
  const noted = record.history.filter(({ type }) => type === 'ran-again')
  if (noted.length >= MOST_DUPLICATES_NOTED || noted.some((entry) => entry.attemptId === attemptId)) return undefined
  return addHistory(record, { type: 'ran-again', at: now, attemptId })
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
export function recordUntrackedRun(record: KeyRecord, now: number): KeyRecord | undefined {
  if (!isOpen(record) || record.effectReported) return undefined
  const marked = { ...record, effectReported: true }
  return record.state === 'paused' || record.state === 'waiting' ? hold(marked, { cause: 'duplicate' }, now) : marked
}

/**
 * Takes back a claim whose work never started. Undefined if the record no longer has that claim. A defined operation
 * stays paused, because another call of `start` may have found its input stored, and said so.
 */
export function withdraw(record: KeyRecord, attemptId: string, now: number, keptMs = DAY): KeyRecord | undefined {
  if (record.attempt?.id !== attemptId) return undefined
  const owner = { attemptId, operationId: record.operationId, resumable: record.attempt.terms.resumable }
  return finish(record, owner, { outcome: 'not-executed', keptMs }, now)
}

/** The same, but it drops a defined operation's input, which nobody has seen or which is kept under another name. */
export function discard(record: KeyRecord, attemptId: string, now: number): KeyRecord | undefined {
  if (record.attempt?.id !== attemptId || !isUnstarted(record)) return withdraw(record, attemptId, now)
  return shorten(release({ ...record, attempt: { ...record.attempt, ended: true } }, now), DAY, now)
}

function releasedRequests(record: KeyRecord): readonly EarlierRequest[] {
  const { earlierRequests, keepsId, fingerprint, operationId, claimedAt } = record
  return keepsId ? [...earlierRequests, { fingerprint, operationId, claimedAt }] : earlierRequests
}

function hasFingerprint(wanted: string): (request: EarlierRequest) => boolean {
  return ({ fingerprint }) => fingerprint === wanted
}
