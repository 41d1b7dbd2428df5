/**
 * The life cycle of an effect, which is the same for plain work, a transaction, a step and an observed duplicate.
 * An attempt starts it, and later reports a result, however late. Reporting a result twice changes nothing.
 */
import {
  awaitsNewId,
  type Effect,
  type EffectTerms,
  isMarkedTaken,
  isRunBy,
  type KeyRecord,
  type KnownOutcome,
  type Owner,
  type Reason,
  UNLISTED,
  WHOLE,
} from './record.js'
import { addHistory, complete, conclude, hold, raiseDoubt } from './states.js'

const MOST_STARTS = 32

/** What an attempt reports of an effect, or of its run as a whole. `payload` is a response or a value. */
export type Result =
  | {
      readonly outcome: 'executed'
      readonly payload: Uint8Array | undefined
      /** Its answer is an error. If a duplicate succeeds, that is the key's result. */
      readonly isRejection?: boolean | undefined
      /** The work itself says that it had an effect, though its answer is an error. */
      readonly hadEffect?: true | undefined
      /** Its answer is a decline, by its status alone. */
      readonly isDecline?: boolean | undefined
      /** A key that nothing else has happened to is kept no longer than this. */
      readonly keptMs?: number | undefined
      /** The provider's own id for a step. */
      readonly reference?: string | undefined
    }
  | {
      readonly outcome: 'not-executed'
      readonly payload?: Uint8Array | undefined
      readonly reason?: Reason | undefined
      /** The provider has given its last word on this operation id, so the same request needs a new one. */
      readonly spendsId?: boolean | undefined
      /** The work goes on elsewhere when this same request is sent again, so the key takes no other. */
      readonly pins?: boolean | undefined
      /** The handler has called `startOver`: nothing remains of its steps. */
      readonly startsOver?: boolean | undefined
      /** The work never ran, or its caller is nobody that we know. */
      readonly keptMs?: number | undefined
    }
  | {
      readonly outcome: 'unknown'
      readonly reason: Reason
      readonly payload?: Uint8Array | undefined
      /** All that is missing is its value. */
      readonly hadEffect?: true | undefined
    }

type Of<Outcome> = Extract<Result, { outcome: Outcome }>

/** `earlier` is the same effect as it stands. If that is unsettled, this start is a repeat or a duplicate. */
export function startEffect(earlier: Effect | undefined, terms: EffectTerms, attemptId: string, now: number): Effect {
  const others = earlier?.starts.filter((id) => id !== attemptId) ?? []
  const isRenewed = earlier !== undefined && awaitsNewId(earlier)
  return {
    name: terms.name,
    kind: terms.kind,
    // If it ever started as a point of no return, that start may yet prove to have had its effect.
    reversal: others.length > 0 && earlier?.reversal === 'none' ? 'none' : terms.reversal,
    state: 'running',
    starts: [...(others.length < MOST_STARTS ? others : [UNLISTED]), attemptId],
    firstStartedAt: (isRenewed ? undefined : earlier?.firstStartedAt) ?? (terms.name === WHOLE ? undefined : now),
    endedAt: undefined,
    reference: undefined,
    renewals: (earlier?.renewals ?? 0) + (isRenewed ? 1 : 0),
    needsNewId: false,
    wakesAt: undefined,
    counts: undefined,
    inputHash: terms.inputHash,
    transactional: terms.transactional,
    repeatableMs:
      earlier && others.length > 0 ? Math.min(earlier.repeatableMs, terms.repeatableMs) : terms.repeatableMs,
    hasReconciler: terms.hasReconciler,
    wasFreed: earlier?.wasFreed ?? false,
    wasRejected: earlier?.wasRejected ?? false,
    hadEffect: earlier?.hadEffect ?? false,
    value: undefined,
    error: undefined,
  }
}

export function wholeWork(transactional = false, repeatableMs = 0): EffectTerms {
  return {
    name: WHOLE,
    kind: 'step',
    reversal: 'none',
    inputHash: undefined,
    transactional,
    repeatableMs,
    hasReconciler: false,
  }
}

/** An effect that no attempt in the record has started. With `starts`, it is in doubt. */
export function unstarted(terms: EffectTerms, starts: readonly string[] = []): Effect {
  return { ...startEffect(undefined, terms, UNLISTED, 0), state: starts.length > 0 ? 'in-doubt' : 'no-effect', starts }
}

/** Returns the record to write, or undefined for no change. */
export function recordResult(
  record: KeyRecord,
  owner: Owner,
  name: string,
  result: Result,
  now: number,
): KeyRecord | undefined {
  const report = { record, owner, name, effect: effectOf(record, owner, name), now }
  if (result.outcome === 'executed') return recordEffect(report, result)
  return result.outcome === 'unknown' ? recordDoubt(report, result) : recordNoEffect(report, result)
}

/** Ends a run that has given no result. The effect that it left running is now in doubt. */
export function interrupt(record: KeyRecord, reason: Reason, now: number): KeyRecord {
  const last = record.effects.at(-1)
  if (last?.state !== 'running') return conclude(record, reason, now)
  // This very write fences a transaction's commit, which is proof of no effect. Nothing else is.
  if (last.transactional) return conclude(replaceEffect(record, withoutStart(last, record.attempt?.id)), reason, now)
  return conclude(raiseDoubt(replaceEffect(record, { ...last, state: 'in-doubt' }), reason, now), reason, now)
}

export function replaceEffect(record: KeyRecord, changed: Effect): KeyRecord {
  const { effects } = record
  const at = effects.findIndex(({ name }) => name === changed.name)
  return { ...record, effects: at < 0 ? [changed] : effects.with(at, changed) }
}

interface Report {
  readonly record: KeyRecord
  readonly owner: Owner
  readonly name: string
  /** Undefined if the record has gone on without it. */
  readonly effect: Effect | undefined
  readonly now: number
}

function effectOf(record: KeyRecord, { operationId }: Owner, name: string): Effect | undefined {
  // A payload is sealed for its own operation id alone.
  if (record.operationId !== operationId) return undefined
  if (record.state === 'released' && name === WHOLE) return unstarted(wholeWork())
  return record.effects.find((effect) => effect.name === name)
}

function recordEffect(report: Report, result: Of<'executed'>): KeyRecord | undefined {
  const { record, owner, effect, now } = report
  const isStart = effect?.starts.includes(owner.attemptId) ?? false
  if (effect && result.isRejection && (!result.hadEffect || record.attempt?.terms.observed)) {
    if (effect.wasRejected && !isStart) return undefined
    // A duplicate or a repeat may yet succeed, so the rejection waits until every run has been heard from.
    if (effect.starts.some((id) => id !== owner.attemptId) && isStart) {
      // A verdict that was looked up before this run knows nothing of its rejection, so it must be given anew.
      const isNews = record.doubt && record.attempt?.id === owner.attemptId
      const doubt = isNews ? { ...record.doubt, attemptId: owner.attemptId } : record.doubt
      const rejected = { ...record, payload: result.payload, doubt }
      return endStart({ ...report, record: rejected }, { ...effect, wasRejected: true }, 'executed', undefined)
    }
  }
  // Once the operation has gone on to another step, it cannot take this result.
  if (!effect || effect.state === 'done' || !isLast(record, effect)) return recordStrayEffect(report)
  // Nor can plain work that has been started anew, because its new caller is given that run's own answer.
  const isStartedAnew = !isStart && effect.starts.length > 0 && !effect.starts.includes(UNLISTED)
  if (effect.name === WHOLE && isStartedAnew) return recordStrayEffect(report)

  const noted = noteIfLate(report, 'executed', record.state === 'released')
  if (effect.name === WHOLE) return complete(noted, result.payload, now)
  const { payload: value, reference } = result
  const done: Effect = { ...effect, state: 'done', starts: [], endedAt: now, reference, value, error: undefined }
  // A finished step is progress, so the failures before it no longer count.
  return goOn(report, { ...replaceEffect(noted, done), doubt: undefined, followUp: undefined }, undefined)
}

function recordNoEffect(report: Report, result: Of<'not-executed'>): KeyRecord | undefined {
  const { record, owner, name, effect } = report
  if (!effect?.starts.includes(owner.attemptId)) return noteIfJudged(report, 'not-executed')
  if (effect.starts.length > 1) return endStart(report, effect, 'not-executed', result.reason)
  const pinned = result.pins && name === WHOLE ? { ...record, pinned: true } : record
  const failed = name === WHOLE ? effect : { ...effect, value: result.payload, error: result.reason?.error }
  return endStart({ ...report, record: pinned }, failed, 'not-executed', result.reason)
}

/** The owner's start is accounted for. The effect stays unsettled while it has another. */
function endStart(report: Report, effect: Effect, outcome: KnownOutcome, reason: Reason | undefined): KeyRecord {
  const { record, owner } = report
  const ended = withoutStart(effect, owner.attemptId)
  const isRunByAnother = effect.state === 'running' && !isRunBy(record, owner.attemptId)
  const next = replaceEffect(noteIfLate(report, outcome), isRunByAnother ? { ...ended, state: 'running' } : ended)
  const isCleared = ended.state === 'no-effect' && record.doubt
  return goOn(report, isCleared ? { ...next, doubt: undefined, followUp: undefined } : next, reason)
}

function recordDoubt(report: Report, { reason, payload, hadEffect }: Of<'unknown'>): KeyRecord | undefined {
  const { record, owner, effect, now } = report
  const { attemptId } = owner
  const isLatest = record.attempt?.id === attemptId
  if (!effect?.starts.includes(attemptId)) {
    if (hadEffect) return recordStrayEffect(report)
    // A key that a verdict or a lapse has freed is held again, because this owner may have acted since.
    const isFree = effect?.state === 'no-effect' && isLast(record, effect) && record.state !== 'running'
    if (!isFree || !(isLatest || verdictOn(record, owner) === 'not-executed')) return undefined
  } else if (!isLatest || (record.doubt?.attemptId === attemptId && record.doubt.cause === reason.cause)) {
    // Its start stays listed, so whatever the others say, the key is not freed.
    return hadEffect && !effect.hadEffect ? replaceEffect(record, { ...effect, hadEffect }) : undefined
  }
  const doubted: Effect = {
    ...effect,
    state: 'in-doubt',
    starts: effect.starts.length > 0 ? effect.starts : [attemptId],
    hadEffect: effect.hadEffect || hadEffect === true,
    value: undefined,
    error: undefined,
  }
  // One duplicate's error does not speak for the others.
  const isSavedError = payload && !effect.wasRejected && !(record.attempt?.terms.observed && doubted.starts.length > 1)
  const next = {
    ...record,
    verdicts: withoutVerdictOn(record, attemptId),
    payload: isSavedError ? payload : record.payload,
  }
  return goOn(report, raiseDoubt(replaceEffect(next, doubted), reason, now, attemptId), reason)
}

/** An effect that the record cannot take as a result. If that is news, only a person can free the key from now on. */
function recordStrayEffect(report: Report): KeyRecord | undefined {
  const { record, owner, name, effect, now } = report
  const verdict = verdictOn(record, owner)
  // A handler starts over only after it has seen every step finished. A person who marked the key has said the same.
  const isAccountedFor =
    record.startedOver.includes(owner.operationId) ||
    isMarkedTaken(record) ||
    record.trail.some((past) => past.state === 'done' && past.name === name && past.operationId === owner.operationId)
  const isSettled =
    effect?.state === 'done' || (record.state === 'completed' && record.operationId === owner.operationId)
  if (isSettled || (isAccountedFor && verdict !== 'not-executed')) return noteIfJudged(report, 'executed')
  if (record.effectReported && verdict === undefined) return undefined
  const noted = { ...recordLateResult(report, 'executed', true), effectReported: true }
  return ['released', 'paused', 'waiting'].includes(record.state) ? hold(noted, { cause: 'contradiction' }, now) : noted
}

/** The end of the whole work ends its run. After a step the run goes on, if there is one. */
function goOn({ record, owner, name, now }: Report, next: KeyRecord, reason: Reason | undefined): KeyRecord {
  const isRunning = record.state === 'running' && !(name === WHOLE && isRunBy(record, owner.attemptId))
  return isRunning ? next : conclude(next, record.doubt ?? reason ?? { cause: 'verdict' }, now)
}

function noteIfLate(report: Report, outcome: KnownOutcome, contradicts = false): KeyRecord {
  const { record, owner } = report
  return isRunBy(record, owner.attemptId) && !verdictOn(record, owner)
    ? record
    : recordLateResult(report, outcome, contradicts)
}

function noteIfJudged(report: Report, outcome: KnownOutcome): KeyRecord | undefined {
  return verdictOn(report.record, report.owner) && recordLateResult(report, outcome, false)
}

/** It is a contradiction if a verdict said the opposite. */
function recordLateResult({ record, owner, name, now }: Report, outcome: KnownOutcome, isSurprise: boolean): KeyRecord {
  const { attemptId } = owner
  const contradicts = isSurprise || (verdictOn(record, owner) ?? outcome) !== outcome
  const hadEffect = record.hadEffect || (outcome === 'executed' && contradicts)
  const type = contradicts ? 'contradiction' : 'late-result'
  return addHistory(
    { ...record, hadEffect, verdicts: withoutVerdictOn(record, attemptId) },
    { type, at: now, attemptId, outcome, ...(name !== WHOLE && { step: name }) },
  )
}

/** What a verdict said of this owner's start, unless the owner has been heard from since. */
function verdictOn(record: KeyRecord, { attemptId }: Owner): KnownOutcome | undefined {
  return record.verdicts.find((verdict) => verdict.attemptId === attemptId)?.outcome
}

function withoutVerdictOn(record: KeyRecord, attemptId: string): KeyRecord['verdicts'] {
  return record.verdicts.filter((verdict) => verdict.attemptId !== attemptId)
}

function withoutStart(effect: Effect, attemptId: string | undefined): Effect {
  const starts = effect.starts.filter((id) => id !== attemptId)
  return { ...effect, starts, state: starts.length > 0 ? 'in-doubt' : 'no-effect' }
}

function isLast({ effects }: KeyRecord, effect: Effect): boolean {
  return effect.name === WHOLE || effect === effects.at(-1)
}
