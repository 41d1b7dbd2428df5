import { dueAt } from '../model/follow-up.js'
import {
  type Cause,
  type Effect,
  type ErrorKind,
  graceEndOf,
  type HistoryEntry,
  isKnownExecuted,
  isMarkedTaken,
  isOpen,
  type KeyRecord,
  type Labels,
  type State,
  stepInDoubt,
  stepsOf,
} from '../model/record.js'
import { stepIdOf } from './step-id.js'
import type { KeyId } from './storage/store.js'
import { secretIdOf } from './storage/vault.js'

/** A key as hooks and operators see it. Times are Unix milliseconds on the store's clock. */
export interface KeyInfo extends KeyId {
  readonly state: State
  readonly operationId: string
  readonly labels: Labels
  /** The method and the path, without the query: `POST /v1/orders/42/pay`. Undefined for a key of `once`. */
  readonly request: string | undefined
  /** The first claim under this operation id. */
  readonly claimedAt: number
  /** Infinity while the key is open. */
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
  /** In order. They are dropped when the key completes. */
  readonly steps: readonly StepInfo[]
  /** The name of the step that a verdict on this key would settle. */
  readonly stepInDoubt: string | undefined
  /** When a defined operation is next resumed in the background. */
  readonly resumesAt: number | undefined
}

export interface StepInfo {
  readonly name: string
  /** What its provider got as the idempotency key. */
  readonly id: string
  readonly state: Effect['state']
  /** Its first start. */
  readonly startedAt: number
  /** The class and code of what it threw, if it had no effect. */
  readonly error: ErrorKind | undefined
}

export function infoOf(record: KeyRecord): KeyInfo {
  const { tenant, key, state, operationId, labels, claimedAt, history, attempt, doubt, payload } = record
  const pause = state === 'paused' ? history.findLast((entry) => entry.type === 'paused') : undefined
  const reason = doubt ?? (pause?.type === 'paused' ? pause : undefined)
  const isDefined = attempt?.terms.retries !== undefined
  return {
    tenant,
    key,
    state,
    operationId,
    labels,
    request: record.request,
    claimedAt,
    expiresAt: isOpen(record) ? Infinity : record.expiresAt,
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
    steps: stepsOf(record).map(({ name, state, firstStartedAt, error }) => ({
      name,
      id: stepIdOf(operationId, name),
      state,
      startedAt: firstStartedAt ?? claimedAt,
      error,
    })),
    stepInDoubt: stepInDoubt(record)?.name,
    resumesAt: isDefined && state !== 'running' ? dueAt(record, record.writtenAt) : undefined,
  }
}
