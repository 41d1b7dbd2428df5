import { dueAt } from '../model/follow-up.js'
import {
  type Cancel,
  type Cause,
  type Definition,
  type Effect,
  type ErrorKind,
  graceEndOf,
  type HistoryEntry,
  isKept,
  isKnownExecuted,
  isMarkedTaken,
  isOpen,
  type KeyRecord,
  type Labels,
  type Signal,
  type State,
  stepInDoubt,
  type Trace,
  WHOLE,
} from '../model/record.js'
import type { KeyId } from './storage/store.js'
import { secretIdOf } from './storage/vault.js'
import { idOf, tracesOf } from './trail.js'

/** A key as hooks and operators see it. Times are Unix milliseconds on the store's clock. */
export interface KeyInfo extends KeyId {
  readonly state: State
  readonly operationId: string
  readonly labels: Labels
  /** The method and the path, without the query: `POST /v1/orders/42/pay`. Undefined for a key of `once`. */
  readonly request: string | undefined
  /** The first claim under this operation id. */
  readonly claimedAt: number
  /** Infinity while the key is open, or has a contradiction that nobody has handled. */
  readonly expiresAt: number
  /** New at every write. Give it with a change, to be refused if the key is no longer as you saw it. */
  readonly revision: number
  /** A person marked it as taken, so it refuses every request. */
  readonly markedTaken: boolean
  /** The work, or its step in doubt, is known to have had its effect, so nobody can free it. */
  readonly hadEffect: boolean
  readonly history: readonly HistoryEntry[]
  /** Whether a response is stored, and how. On an unknown key it is the saved error. */
  readonly stored: 'nothing' | 'plain' | 'encrypted'
  /** The attempt that is in doubt, or else the latest. A key that is completed with its response has none. */
  readonly attempt:
    | {
        readonly id: string
        readonly kind: 'http' | 'once'
        /** The name of the service that made it. */
        readonly source: string
        readonly route: string
        /** It runs a defined operation, which is resumed in the background with no retry. */
        readonly isDefined: boolean
        /** It ran in observe mode, so its provider may never have got the operation id. */
        readonly wasObserved: boolean
        /** The start of the latest attempt. */
        readonly startedAt: number
        /** "Not executed" counts only from then on. */
        readonly graceEndsAt: number
      }
    | undefined
  /** Why the key is unknown or paused. */
  readonly cause: Cause | undefined
  /** The class and code of the error behind that, if there was one. */
  readonly error: ErrorKind | undefined
  readonly unknownSince: number | undefined
  /** The steps, waits and undos of the present run, in order. They stay when the key ends. */
  readonly steps: readonly StepInfo[]
  /** The runs that were released or started over, oldest first. */
  readonly earlierRuns: readonly { readonly operationId: string; readonly steps: readonly StepInfo[] }[]
  /** The defined operation that the key runs, and the version that it began with. */
  readonly definition: Definition | undefined
  readonly signals: readonly Pick<Signal, 'name' | 'at' | 'fate'>[]
  /** On an open key, its steps are being undone. */
  readonly cancel: Cancel | undefined
  /** The keys of the batches that wait for this one. */
  readonly batches: readonly string[]
  /** The name of the step that a verdict on this key would settle. */
  readonly stepInDoubt: string | undefined
  /** When a defined operation is next resumed in the background. */
  readonly resumesAt: number | undefined
}

export interface StepInfo {
  readonly name: string
  /** What its provider got as the idempotency key. */
  readonly id: string
  /** The ids that it had before a verdict gave it a new one. */
  readonly formerIds: readonly string[]
  readonly kind: Effect['kind']
  readonly state: Effect['state']
  /** Its first start. */
  readonly startedAt: number
  readonly endedAt: number | undefined
  /** When a wait times out, or a sleep ends. */
  readonly wakesAt: number | undefined
  /** The provider's own id for it. */
  readonly reference: string | undefined
  /** How many of a batch's items were in each state when it last looked. */
  readonly counts: Effect['counts']
  /** The class and code of what it threw, if it had no effect. */
  readonly error: ErrorKind | undefined
}

export function infoOf(record: KeyRecord): KeyInfo {
  const { tenant, key, state, operationId, labels, claimedAt, history, attempt, doubt } = record
  const payload = record.payload ?? record.answer
  const pause = state === 'paused' ? history.findLast((entry) => entry.type === 'paused') : undefined
  const reason = doubt ?? (pause?.type === 'paused' ? pause : undefined)
  const traces = tracesOf(record)
  const stepsIn = (run: string): StepInfo[] =>
    traces.filter((one) => one.operationId === run && one.name !== WHOLE).map((trace) => stepInfoOf(record, trace))
  const runs = new Set(traces.map((trace) => trace.operationId))
  runs.delete(operationId)
  const isDefined = attempt?.terms.retries !== undefined
  return {
    tenant,
    key,
    state,
    operationId,
    labels,
    request: record.request,
    claimedAt,
    expiresAt: isKept(record) ? Infinity : record.expiresAt,
    revision: record.revision,
    markedTaken: isMarkedTaken(record),
    hadEffect: isKnownExecuted(record),
    history,
    stored: payload ? (secretIdOf(payload) ? 'encrypted' : 'plain') : 'nothing',
    attempt: attempt && {
      id: doubt?.attemptId ?? attempt.id,
      kind: attempt.terms.kind,
      source: record.service,
      route: attempt.terms.route,
      isDefined,
      wasObserved: attempt.terms.observed,
      startedAt: attempt.startedAt,
      graceEndsAt: doubt?.graceEndsAt ?? graceEndOf(attempt),
    },
    cause: reason?.cause,
    error: reason?.error,
    unknownSince: doubt?.since,
    steps: stepsIn(operationId),
    earlierRuns: [...runs].map((run) => ({ operationId: run, steps: stepsIn(run) })),
    definition: record.definition,
    signals: record.signals.map(({ name, at, fate }) => ({ name, at, fate })),
    cancel: record.cancel,
    batches: record.batches.map((batch) => batch.key),
    stepInDoubt: stepInDoubt(record)?.name,
    resumesAt: isDefined && isOpen(record) && state !== 'running' ? resumeTime(record) : undefined,
  }
}

function resumeTime(record: KeyRecord): number | undefined {
  const due = dueAt(record, record.writtenAt)
  return due === undefined ? undefined : Math.max(due, record.writtenAt)
}

function stepInfoOf(record: KeyRecord, trace: Trace & Partial<Pick<Effect, 'error' | 'wakesAt'>>): StepInfo {
  const { name, kind, state, startedAt, reference, counts, error } = trace
  const formerIds = Array.from({ length: trace.renewals }, (_, renewals) => idOf(record, { ...trace, renewals }))
  const endedAt = state === 'done' ? trace.endedAt : undefined
  const wakesAt = kind === 'batch' ? undefined : trace.wakesAt
  return {
    name,
    id: idOf(record, trace),
    formerIds,
    kind,
    state,
    startedAt,
    endedAt,
    wakesAt,
    reference,
    counts,
    error,
  }
}
