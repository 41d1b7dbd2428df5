/** What is stored for one key. All times are Unix milliseconds on the store's clock. */

/** What names a key: the same key under two tenants is two keys. */
export interface KeyId {
  readonly tenant: string
  readonly key: string
}

export const STATES = ['running', 'completed', 'unknown', 'released', 'paused', 'waiting', 'cancelled'] as const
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
  | 'not-cancellable'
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

/** The settings that an attempt runs under. They are stored, so that tools without the service's settings obey them. */
export interface Terms {
  readonly kind: 'http' | 'once'
  readonly route: string
  /** Every effect is a step. Otherwise the whole work is one effect. */
  readonly resumable: boolean
  /** It ran in observe mode, so its effects may not bear its operation id, and no program may speak for them. */
  readonly observed: boolean
  readonly leaseMs: number
  readonly timeoutMs: number
  readonly graceMs: number
  readonly retentionMs: number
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
  /** It took over a key that was not free: it is a repeat, a resumed run or an observed duplicate. */
  readonly continues: boolean
  /** Its owner has reported its ending. A timeout is not one. */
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

/** The name of plain work's one effect, whose id is the operation id. No step has an empty name. */
export const WHOLE = ''

/** Stands for attempts that an effect does not list. Nobody answers for it, so only a success or a verdict ends it. */
export const UNLISTED = ''

/** The last three are waits: for a signal, for a time, and for the items of a batch. */
export const EFFECT_KINDS = ['step', 'undo', 'signal', 'sleep', 'batch'] as const
export type EffectKind = (typeof EFFECT_KINDS)[number]

/** What a cancel does about an effect. One with `none` is a point of no return. */
export const REVERSALS = ['none', 'undo', 'unneeded'] as const

/** An effect as the running code declares it. */
export interface EffectTerms {
  readonly name: string
  readonly kind: EffectKind
  readonly reversal: (typeof REVERSALS)[number]
  readonly inputHash: string | undefined
  /** It commits together with its result, or not at all. */
  readonly transactional: boolean
  /** For how long the provider deduplicates by its id. 0 if it does not. */
  readonly repeatableMs: number
  readonly hasReconciler: boolean
}

export const EFFECT_STATES = ['running', 'done', 'no-effect', 'in-doubt', 'waiting'] as const

/** One thing that must happen at most once: the whole of plain work, a step, an undo or a wait. */
export interface Effect extends EffectTerms {
  readonly state: (typeof EFFECT_STATES)[number]
  /** While it is unsettled, the attempts that have started it and may have had the effect. */
  readonly starts: readonly string[]
  /** Undefined for the whole work, which starts with the key's first claim. */
  readonly firstStartedAt: number | undefined
  /** When it was done. Of a batch that is waiting, when it last saw an item end. */
  readonly endedAt: number | undefined
  /** The provider's own id for it. */
  readonly reference: string | undefined
  /** How many ids it had before its present one. */
  readonly renewals: number
  /** A verdict has said that its next start needs a new id. */
  readonly needsNewId: boolean
  /** When a wait times out, a sleep ends, or a batch next looks at its items. */
  readonly wakesAt: number | undefined
  /** How many of a batch's items were in each state when it last looked. */
  readonly counts: ItemCounts | undefined
  /** A verdict once said that it was not executed. It keeps its place, in case a late result says otherwise. */
  readonly wasFreed: boolean
  /** One of its several starts was answered with a rejection, which the record keeps as its payload. */
  readonly wasRejected: boolean
  /** It is known to have happened, and is in doubt only because it has no value. */
  readonly hadEffect: boolean
  /**
   * Sealed. What a step returned or, beside `error`, what the handler caught before it went on. A wait for a signal has
   * its `meanwhile` here while it waits, and a batch the ends of its items.
   */
  readonly value: Uint8Array | undefined
  /** The kind of what a step threw, if it had no effect. */
  readonly error: ErrorKind | undefined
}

export type ItemCounts = Readonly<Partial<Record<State | 'refused', number>>>

/** What is kept of an effect once its run has ended. A run that another has replaced also leaves one named `WHOLE`. */
export interface Trace
  extends Pick<Effect, 'name' | 'kind' | 'state' | 'endedAt' | 'reference' | 'renewals' | 'counts'> {
  readonly operationId: string
  readonly startedAt: number
}

/** The defined operation that a key runs. */
export interface Definition {
  readonly name: string
  readonly version: number
  /** A route made the key, so its fingerprint is that of an HTTP request. */
  readonly isHandedOver: boolean
}

/** A value that was sent to an operation from outside. */
export interface Signal {
  readonly name: string
  /** Of its value, to tell a repeat from a conflict. */
  readonly hash: string
  readonly at: number
  /** `kept` until a wait has `taken` it, or it is `missed`. The other two were never delivered. */
  readonly fate: 'kept' | 'taken' | 'missed' | 'late' | 'conflicting'
  /** The run that it reached, or was meant for. Empty while it is kept for any run. */
  readonly operationId: string
  /** The step's id that it came with. Once a verdict has replaced that id, it counts as a run of its own. */
  readonly echo?: { readonly step: string; readonly id: string } | undefined
  /** Where background work finds the key if no operation comes for it. */
  readonly queue: string
  /** Sealed. It is dropped when the run ends. */
  readonly value: Uint8Array | undefined
}

/** Why a signal, which may say that money has arrived, has reached no wait. */
export type SignalProblem = 'late' | 'conflicting' | 'overtaken' | 'never-awaited' | 'no-operation'

export interface Cancel {
  readonly by: string
  readonly reason: string
  /** False if somebody has put things right by hand, so that nothing is undone. */
  readonly undoes: boolean
}

/** A batch that has yet to note the end of this item. It is in the same tenant. */
export interface BatchRef {
  readonly key: string
  /** The id of its `each`. */
  readonly id: string
}

/** The time in which a resumable operation may have run, although its store has no record of that. */
export interface LostRun {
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

/** A request that used the key, and had no effect. */
export interface EarlierRequest {
  readonly fingerprint: string
  readonly operationId: string
  readonly claimedAt: number
}

/** A provider's statement says that an effect of this run was paid twice, or that it was paid though the key says not. */
export interface StatementFinding {
  readonly result: 'paid-twice' | 'contradicts'
  readonly operationId: string
  readonly by: string
  readonly reason: string
}

/** History is for people. No transition reads a fact back out of it. */
export type HistoryEntry = { readonly at: number; readonly attemptId?: string; readonly step?: string } & (
  | ({ readonly type: 'unknown' | 'paused' } & Reason)
  | { readonly type: 'late-result'; readonly outcome: Outcome }
  /** With `problem`, `step` names a signal. */
  | {
      readonly type: 'contradiction'
      readonly outcome: Outcome
      readonly problem?: SignalProblem
      readonly statement?: StatementFinding
    }
  | ({ readonly type: 'cancel' } & Cancel)
  | {
      readonly type: 'verdict'
      readonly outcome: KnownOutcome
      readonly by: string
      readonly reason: string
      readonly forced: boolean
      readonly newId?: true
    }
  /** `ran-again`: a duplicate ran in observe mode. */
  | { readonly type: 'claimed-again' | 'started-over' | 'ran-again' }
  | { readonly type: 'erased' | 'marked-taken' | 'handled'; readonly by: string; readonly reason: string }
  | { readonly type: 'freed'; readonly status: number; readonly by: string; readonly reason: string }
)

/** Stands for the fingerprint of a key that a person marked as taken, whose request nobody knows. */
export const NO_FINGERPRINT = '0'.repeat(40)

/** Stands for the fingerprint of a key that a signal or a cancel came to before any request. */
export const UNREQUESTED = 'f'.repeat(40)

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
  /** The hash of the route and the value that its `unique` names, if it has one. */
  readonly unique: string | undefined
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
  /** An attempt has reported an effect that the record could not take as its result. No rejection frees the key now. */
  readonly effectReported: boolean
  /** Verdicts on attempts that have not been heard from since. A late result is checked against them. */
  readonly verdicts: readonly { readonly attemptId: string; readonly outcome: KnownOutcome }[]
  /** How often background work has tried this key, and when it may try next. */
  readonly followUp: { readonly times: number; readonly notBefore: number } | undefined
  /** How often a defined operation has started over and thrown. A finished step does not clear this count. */
  readonly restarts: number

  /** In order. When its run ends, they go to the trail. */
  readonly effects: readonly Effect[]
  readonly trail: readonly Trace[]
  /** Version 0.2.0 made the key, and a provider may know its steps by the ids that it gave them. */
  readonly hasOldStepIds: boolean
  readonly definition: Definition | undefined
  readonly signals: readonly Signal[]
  /** Once it is set, no step starts but an undo, and the key can only end as cancelled. */
  readonly cancel: Cancel | undefined
  readonly batches: readonly BatchRef[]
  /** A step, a verdict, a late result or the work's own word has told of an effect, whatever the response says. Nobody can force it free. */
  readonly hadEffect: boolean
  readonly lostRun: LostRun | undefined
  /** A defined operation's input, sealed. */
  readonly input: Uint8Array | undefined
  /** The response or value, sealed. On an open key it is the error that the first caller got, or a duplicate's rejection. */
  readonly payload: Uint8Array | undefined
  /** Sealed. The first response that a route gave after the end of the operation that it handed its key over to. */
  readonly answer: Uint8Array | undefined
  readonly labels: Labels
  /** The method and path, for people. Undefined outside HTTP, and where version 0.1.0 claimed the key. */
  readonly request: string | undefined
  readonly history: readonly HistoryEntry[]
  /** More has happened to it than one claim and that claim's result, so it is kept for the whole retention. */
  readonly isEventful: boolean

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
  readonly resumable: boolean
}

/** An open key still needs something to happen to it. */
export function isOpen({ state }: Pick<KeyRecord, 'state'>): boolean {
  return state === 'running' || state === 'unknown' || state === 'paused' || state === 'waiting'
}

/** A key does not expire while it is open, nor while a person, a wait or a batch has yet to learn something from it. */
export function isKept(record: KeyRecord): boolean {
  return (
    isOpen(record) ||
    record.batches.length > 0 ||
    record.signals.some(isKeptSignal) ||
    hasUnhandledContradiction(record)
  )
}

/** A contradiction stays in its key's history for good. Until a person has handled it, the key is also listed for it. */
export function hasUnhandledContradiction({ history }: Pick<KeyRecord, 'history'>): boolean {
  return history.findLast(({ type }) => type === 'contradiction' || type === 'handled')?.type === 'contradiction'
}

export function isKeptSignal({ fate }: Signal): boolean {
  return fate === 'kept'
}

export function isWait({ kind }: Pick<Effect, 'kind'>): boolean {
  return kind !== 'step' && kind !== 'undo'
}

/** The wait that the operation has come to, and has not passed. */
export function openWait({ effects }: KeyRecord): Effect | undefined {
  const last = effects.at(-1)
  return last?.state === 'waiting' ? last : undefined
}

/** The signal that this wait would take. */
export function signalFor({ signals }: KeyRecord, { kind, name }: EffectTerms): Signal | undefined {
  return kind === 'signal' ? signals.find((signal) => isKeptSignal(signal) && signal.name === name) : undefined
}

/** When the operation can go on past its open wait. */
export function wakeTime(record: KeyRecord): number {
  const wait = openWait(record)
  return !wait || signalFor(record, wait) ? 0 : (wait.wakesAt ?? 0)
}

export function undoNameOf(step: string): string {
  return `undo ${step}`
}

/** The finished steps that a cancel has yet to undo, in their order. */
export function stepsToUndo({ effects }: KeyRecord): readonly Effect[] {
  const undone = new Set(
    effects.filter(({ kind, state }) => kind === 'undo' && state === 'done').map(({ name }) => name),
  )
  return effects.filter(
    ({ name, state, reversal }) => state === 'done' && reversal !== 'unneeded' && !undone.has(undoNameOf(name)),
  )
}

/** Whether the handler has started over under the key's operation id, so that nothing more runs under it. */
export function hasStartedOver({ startedOver, operationId }: KeyRecord): boolean {
  return startedOver.includes(operationId)
}

/** Whether the work is one effect under the operation id, so that a reconciler or a look-up can speak for it. */
export function mayBeLookedUp({ resumable, observed }: Pick<Terms, 'resumable' | 'observed'>): boolean {
  return !resumable && !observed
}

export function isMarkedTaken({ fingerprint }: Pick<KeyRecord, 'fingerprint'>): boolean {
  return fingerprint === NO_FINGERPRINT
}

export function isRunBy(record: KeyRecord | undefined, attemptId: string): boolean {
  return record?.state === 'running' && record.attempt?.id === attemptId
}

/** A defined operation that has its input, and has come to no step. */
export function isUnstarted({ input, effects }: KeyRecord): boolean {
  return input !== undefined && effects.length === 0
}

export function isUnsettled({ state }: Effect): boolean {
  return state === 'running' || state === 'in-doubt'
}

export function leftNoTrace({ state, wasFreed }: Effect): boolean {
  return state === 'no-effect' && !wasFreed
}

/** A verdict has given up its id. A late result or doubt takes that back. */
export function awaitsNewId({ state, needsNewId }: Effect): boolean {
  return state === 'no-effect' && needsNewId
}

export function effectInDoubt(record: KeyRecord): Effect | undefined {
  return record.effects.find(({ state }) => state === 'in-doubt')
}

export function stepsOf({ effects }: KeyRecord): readonly Effect[] {
  return effects.filter(({ name }) => name !== WHOLE)
}

export function stepInDoubt(record: KeyRecord): Effect | undefined {
  const effect = effectInDoubt(record)
  return effect?.name === WHOLE ? undefined : effect
}

/**
 * Whether the provider would take another start at this time for the same one. The earlier starts must have been
 * repeatable too, or they may not have given the provider their id.
 */
export function mayRepeat(record: KeyRecord, effect: Effect, now: number, repeatableMs = Infinity): boolean {
  return now < repeatEndOf(record, effect, repeatableMs)
}

export function repeatEndOf(record: KeyRecord, effect: Effect, repeatableMs = Infinity): number {
  const windowMs = Math.min(effect.repeatableMs, repeatableMs)
  return windowMs > 0 ? (effect.firstStartedAt ?? record.claimedAt) + windowMs : -Infinity
}

/** Whether the running effect is a repeat that must not begin after all, because its window has closed by `now`. */
export function isLateRepeat(record: KeyRecord, now: number): boolean {
  const effect = record.effects.at(-1)
  const isRepeat = effect?.state === 'running' && effect.starts.length > 1 && !record.attempt?.terms.observed
  return isRepeat && !mayRepeat(record, effect, now)
}

/** Of a completed key, or of a step in doubt. No verdict and no force can then let it run again. */
export function isKnownExecuted(record: KeyRecord): boolean {
  if (record.state !== 'completed') return stepInDoubt(record)?.hadEffect ?? false
  return record.hadEffect || record.effectReported
}

export function graceEndOf({ startedAt, terms }: AttemptRecord): number {
  return startedAt + terms.timeoutMs + terms.graceMs
}
