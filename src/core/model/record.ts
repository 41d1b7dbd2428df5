/** What is stored for one key. All times are Unix milliseconds on the store's clock. */
import type { KeyId } from '../storage/store.js'

export const STATES = ['running', 'completed', 'unknown', 'released', 'paused'] as const
export type State = (typeof STATES)[number]

/** What is known of the effect of some work. */
export type Outcome = 'executed' | 'not-executed' | 'unknown'
export type KnownOutcome = Exclude<Outcome, 'unknown'>

export function isOutcome(value: unknown): value is Outcome {
  return value === 'executed' || value === 'not-executed' || value === 'unknown'
}

/** Why a key is unknown or paused. */
export type Cause =
  | 'lease-lapsed'
  | 'timeout'
  | 'throw'
  | 'connection-lost'
  | 'declared'
  | 'hook-failed'
  | 'contradiction'
  | 'duplicate'
  | 'value-not-stored'
  | 'steps-changed'
  | 'keeps-failing'
  | 'queued'
  | 'lost-writes'
  | 'verdict'
  | `status-${number}`

/** All that is kept of an error. Its message is left out, because it may quote the request. */
export interface ErrorKind {
  readonly name: string
  readonly code?: string | undefined
}

export interface Reason {
  readonly cause: Cause
  readonly error?: ErrorKind | undefined
}

export type Labels = Readonly<Record<string, string>>

/**
 * How an attempt has its effects. `whole`: the work is one effect. `transaction`: that effect commits together with the
 * outcome, or not at all. `steps`: every effect is inside a step. `observed`: it ran in observe mode, so its effects
 * may not bear its operation id, and no program may speak for them.
 */
type Mode = 'whole' | 'transaction' | 'steps' | 'observed'

/** The settings that an attempt runs under. They are stored, so that tools without the service's settings obey them. */
export interface Terms {
  readonly kind: 'http' | 'once'
  readonly route: string
  readonly mode: Mode
  readonly leaseMs: number
  readonly timeoutMs: number
  readonly graceMs: number
  readonly retentionMs: number
  /** For how long the provider deduplicates by operation id. 0 if it does not. */
  readonly repeatableMs: number
  /** Names the secret that encrypts the key's payloads. Empty for none. */
  readonly secretId: string
  /** The queue in which background work finds the key. Empty for none. */
  readonly queue: string
  /** How a defined operation is resumed in the background. */
  readonly retries?: Retries | undefined
}

export interface Retries {
  /** So many runs in a row that finish no step put the key before a person. */
  readonly maxAttempts: number
  readonly backoffMs: number
  readonly maxBackoffMs: number
}

/** One claim on a key, by one process. */
export interface AttemptRecord {
  readonly id: string
  readonly terms: Terms
  readonly startedAt: number
  /** It took over an unknown or paused key, so its own lack of effect proves nothing about the key. */
  readonly continues: boolean
  /** Its owner has given its last word. A timeout is not one. */
  readonly ended: boolean
}

/** Why the key is held. It stays on the record while a later attempt tries to settle it. */
export interface Doubt extends Reason {
  /** The attempt whose effect is not known. */
  readonly attemptId: string
  readonly since: number
  /** Until then, that attempt's request may still be under way. */
  readonly graceEndsAt: number
}

export interface StepRecord {
  readonly name: string
  readonly state: 'running' | 'done' | 'no-effect' | 'in-doubt'
  /** The attempt that last started it. */
  readonly attemptId: string
  readonly firstStartedAt: number
  readonly inputHash?: string | undefined
  readonly transactional: boolean
  readonly repeatableMs: number
  readonly hasReconciler: boolean
  /** Its last start repeated one that is in doubt. */
  readonly repeats: boolean
  /** A verdict once said that it was not executed. It keeps its place, in case a late result says otherwise. */
  readonly wasFreed: boolean
  /** It is known to have had its effect, and is in doubt only because it has no value. */
  readonly hadEffect?: true | undefined
  /** Sealed. What it returned or, beside `error`, what the handler caught before it went on. */
  readonly value?: Uint8Array | undefined
  /** The kind of what it threw, if it had no effect. */
  readonly error?: ErrorKind | undefined
}

/** The time in which a resumable operation may have run, although its store has no record of that. */
interface LostRun {
  readonly from: number
  readonly until: number
  /** The steps on which a verdict has been given since. */
  readonly cleared: readonly string[]
}

/** The settings that shaped a record's tenant and fingerprint, so that it is still recognised after they change. */
export interface Rules {
  readonly naming: string
  readonly ignore: readonly string[]
  /** The names of the headers that are part of the request, if any are. */
  readonly headers?: readonly string[] | undefined
}

/** What is known of the attempts that ran side by side, or one after another, because observe mode stopped none. */
export interface Overlap {
  /** Those that may have had an effect. */
  readonly unheard: readonly string[]
  /** One of the others was answered with a rejection, which the record keeps as its payload. */
  readonly wasRejected: boolean
}

/** A request that used the key, and had no effect. */
export interface EarlierRequest {
  readonly fingerprint: string
  readonly operationId: string
  readonly claimedAt: number
}

/** History is for people. No transition reads a fact back out of it. */
export type HistoryEntry = { readonly at: number; readonly attemptId?: string; readonly step?: string } & (
  | ({ readonly type: 'unknown' | 'paused' } & Reason)
  | { readonly type: 'late-result' | 'contradiction'; readonly outcome: Outcome }
  | {
      readonly type: 'verdict'
      readonly outcome: KnownOutcome
      readonly by: string
      readonly reason: string
      readonly forced: boolean
    }
  | { readonly type: 'claimed-again' | 'started-over' }
  | { readonly type: 'erased' | 'marked-taken' | 'handled'; readonly by: string; readonly reason: string }
  | { readonly type: 'freed'; readonly status: number; readonly by: string; readonly reason: string }
)

/** Stands for the fingerprint of a key that a person marked as taken, whose request nobody knows. */
export const NO_FINGERPRINT = '0'.repeat(40)

/**
 * No member is optional. A spread that adds one gives each record a hidden class of its own in V8, and every later
 * read of that record is then slow.
 */
export interface KeyRecord extends KeyId {
  readonly state: State
  /** The name of the service that claimed the key. Empty where version 0.1.0 did not keep it. */
  readonly service: string
  /** The hash of the request, in hex. */
  readonly fingerprint: string
  /** Undefined for a request that version 0.1.0 hashed. */
  readonly rules: Rules | undefined
  readonly operationId: string
  /** Whether the same request gets this operation id again after a release. */
  readonly keepsId: boolean
  /** Other requests that were released, and get their own operation id back if they come again. */
  readonly earlierRequests: readonly EarlierRequest[]
  /** The latest operation ids whose handler started over. Each of their steps was accounted for by then. */
  readonly startedOver: readonly string[]
  /**
   * The key takes no other request, and keeps its operation id: a verdict or a paused upstream once freed it, or another
   * request ran under it in observe mode.
   */
  readonly pinned: boolean

  /** The latest attempt. A completed key drops it, unless its payload is missing and a verdict may yet give one. */
  readonly attempt: AttemptRecord | undefined
  readonly doubt: Doubt | undefined
  readonly overlap: Overlap | undefined
  /** An attempt has reported an effect that the record could not take as its result. No rejection frees the key now. */
  readonly effectReported: boolean
  /** Verdicts on attempts that have not been heard from since. A late result is checked against them. */
  readonly verdicts: readonly { readonly attemptId: string; readonly outcome: KnownOutcome }[]
  /** How often background work has tried this key, and when it may try next. */
  readonly followUp: { readonly times: number; readonly notBefore: number } | undefined
  /** How often a defined operation has started over and thrown. A finished step does not clear this count. */
  readonly restarts: number

  readonly steps: readonly StepRecord[]
  /** A step, a verdict, a late result or the work's own word has told of an effect, whatever the response says. Nobody can force it free. */
  readonly hadEffect: true | undefined
  readonly lostRun: LostRun | undefined
  /** A defined operation's input, sealed. */
  readonly input: Uint8Array | undefined
  /** The response or value, sealed. On an unknown key it is the error that the first caller got. */
  readonly payload: Uint8Array | undefined
  readonly labels: Labels
  /** The method and path, for people. Undefined outside HTTP, and where version 0.1.0 claimed the key. */
  readonly request: string | undefined
  readonly history: readonly HistoryEntry[]

  readonly revision: number
  /** The first claim under this operation id. */
  readonly claimedAt: number
  readonly writtenAt: number
  readonly expiresAt: number
}

/** A record as it is stored, even if it has lapsed or expired, and the store's time when it was seen. */
export interface Snapshot {
  readonly now: number
  readonly record: KeyRecord | undefined
}

/** The process that made a claim. */
export interface Owner {
  readonly attemptId: string
  readonly operationId: string
  readonly mode: Mode
}

/** An open key still needs something to happen to it. */
export function isOpen({ state }: KeyRecord): boolean {
  return state === 'running' || state === 'unknown' || state === 'paused'
}

/** Whether the work is one effect under the operation id, so that a reconciler or a look-up can speak for it. */
export function isOneEffect({ mode }: Pick<Terms, 'mode'>): boolean {
  return mode === 'whole' || mode === 'transaction'
}

export function isMarkedTaken({ fingerprint }: Pick<KeyRecord, 'fingerprint'>): boolean {
  return fingerprint === NO_FINGERPRINT
}

export function isRunBy(record: KeyRecord | undefined, attemptId: string): boolean {
  return record?.state === 'running' && record.attempt?.id === attemptId
}

/** A defined operation that has its input, and has come to no step. */
export function isUnstarted({ input, steps }: KeyRecord): boolean {
  return input !== undefined && steps.length === 0
}

/** A late result went against a verdict or a rejection, so the work may have run twice. */
export function isContradicted({ history }: Pick<KeyRecord, 'history'>): boolean {
  return history.some(({ type }) => type === 'contradiction')
}

export function stepInDoubt(record: KeyRecord): StepRecord | undefined {
  return record.steps.find(({ state }) => state === 'in-doubt')
}

/** Of a completed key, or of a step in doubt. No verdict and no force can then let it run again. */
export function isKnownExecuted(record: KeyRecord): boolean {
  if (record.state !== 'completed') return stepInDoubt(record)?.hadEffect ?? false
  return record.hadEffect ?? record.effectReported
}

export function graceEndOf({ startedAt, terms }: AttemptRecord): number {
  return startedAt + terms.timeoutMs + terms.graceMs
}
