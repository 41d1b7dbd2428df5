/** The steps of a resumable operation. Each runs at most once, unless it had no effect or is repeatable. */
import { backOff } from './follow-up.js'
import { mayHaveRunUnseen } from './losses.js'
import { type ErrorKind, type KeyRecord, type Owner, type Reason, type StepRecord, stepInDoubt } from './record.js'
import { hold, keepHeld, pause, release } from './states.js'
import { hearFrom, reportEffect, verdictOn } from './verdicts.js'

/** A step as the running code declares it. */
export type StepTerms = Pick<StepRecord, 'name' | 'inputHash' | 'transactional' | 'repeatableMs' | 'hasReconciler'>

/** What became of a step. One whose outcome is unknown stays running, and is in doubt once its run ends. */
export type StepResult = { readonly name: string } & (
  | { readonly outcome: 'executed'; readonly value: Uint8Array }
  | {
      readonly outcome: 'not-executed'
      readonly value?: Uint8Array | undefined
      readonly error?: ErrorKind | undefined
    }
  /** With `hadEffect`, all that is missing is its value. */
  | { readonly outcome: 'unknown'; readonly hadEffect?: true | undefined }
)

/** What a run must do with the step that it has come to. */
type NextMove =
  | { readonly move: 'start' }
  /** Give what the step gave before. */
  | { readonly move: 'recall'; readonly step: StepRecord }
  /** The step is in doubt, and its options cannot make it run again. */
  | { readonly move: 'ask'; readonly step: StepRecord }
  | { readonly move: 'mismatch'; readonly step: StepRecord }
  /** The store has lost writes, and one of them may have been this step's. */
  | { readonly move: 'doubt' }

/** `position` counts the steps that the run has passed. */
export function nextMove(record: KeyRecord, position: number, wanted: StepTerms, now: number): NextMove {
  const step = record.steps[position]
  const begin = { move: mayHaveRunUnseen(record, wanted) ? 'doubt' : 'start' } as const
  if (!step) return begin
  const isLast = position === record.steps.length - 1
  // Nothing came of this step and nothing followed it, so the run is free to go another way.
  if (isLast && leftNoTrace(step)) return begin
  if (step.name !== wanted.name || step.inputHash !== wanted.inputHash) return { move: 'mismatch', step }
  if (step.state === 'done') return { move: 'recall', step }
  // Later steps were chosen because this one failed, so it must fail for every later run too.
  if (step.state === 'no-effect') return isLast ? begin : { move: 'recall', step }
  return mayRepeatStep(step, wanted, now) ? { move: 'start' } : { move: 'ask', step }
}

/** The start in doubt must have been repeatable too, or it may not have given the provider its id. */
export function mayRepeatStep(step: StepRecord, wanted: StepTerms, now: number): boolean {
  const windowMs = Math.min(step.repeatableMs, wanted.repeatableMs)
  return windowMs > 0 && now < step.firstStartedAt + windowMs
}

/** The first recorded step that a run has not come to, and must come to before it may end the operation. */
export function stepPassedOver(record: KeyRecord, position: number): StepRecord | undefined {
  return record.steps.slice(position).find((step) => step.state !== 'no-effect')
}

/** The move at `position` must be `start`, and the record must be running under `attemptId`. */
export function startStep(
  record: KeyRecord,
  position: number,
  terms: StepTerms,
  attemptId: string,
  now: number,
): KeyRecord {
  const earlier = record.steps[position]?.name === terms.name ? record.steps[position] : undefined
  const step: StepRecord = {
    name: terms.name,
    inputHash: terms.inputHash,
    transactional: terms.transactional,
    repeatableMs: terms.repeatableMs,
    hasReconciler: terms.hasReconciler,
    state: 'running',
    attemptId,
    firstStartedAt: earlier?.firstStartedAt ?? now,
    repeats: earlier?.state === 'in-doubt',
    wasFreed: earlier?.wasFreed ?? false,
    hadEffect: earlier?.hadEffect,
    value: undefined,
    error: undefined,
  }
  return { ...record, steps: [...record.steps.slice(0, position), step] }
}

/** Keeps what the handler caught from the step before `position`, because later runs must take the same path. */
export function keepCaught(record: KeyRecord, position: number, caught: Uint8Array | undefined): KeyRecord {
  const failed = record.steps[position - 1]
  return caught && failed?.error && !failed.value ? replaceStep(record, { ...failed, value: caught }) : record
}

/** An owner's word on a step that it started, however late. Returns undefined for no change. */
export function finishStep(record: KeyRecord, owner: Owner, result: StepResult, now: number): KeyRecord | undefined {
  const { name } = result
  const isSameOperation = record.operationId === owner.operationId
  const step = isSameOperation ? record.steps.find((recorded) => recorded.name === name) : undefined
  const isOurs = step?.attemptId === owner.attemptId
  if (result.outcome === 'unknown' && !result.hadEffect) {
    // The step says that it had an effect outside its transaction, so a rollback no longer proves anything.
    return step && isOurs && step.transactional ? replaceStep(record, { ...step, transactional: false }) : undefined
  }

  const outcome = result.outcome === 'not-executed' ? result.outcome : 'executed'
  const wasJudged = verdictOn(record, owner) !== undefined
  const heard = (): KeyRecord => hearFrom(record, owner, outcome, now, { step: name })

  if (result.outcome === 'unknown' && (step?.state === 'running' || step?.state === 'in-doubt') && !wasJudged) {
    return step.hadEffect ? undefined : replaceStep(record, { ...step, transactional: false, hadEffect: true })
  }
  if (result.outcome !== 'unknown' && step && isOurs && step.state === 'running') {
    return applyResult(record, step, result, now)
  }
  if (result.outcome === 'not-executed') {
    if (step && isOurs && step.state === 'in-doubt' && !step.repeats) return applyResult(heard(), step, result, now)
    return wasJudged ? heard() : undefined
  }

  // A handler starts over only after it has seen every step finished, so this value is no news. It is news if a
  // verdict had said that this start of the step was not executed.
  const wasUndone = record.startedOver.includes(owner.operationId) && verdictOn(record, owner) !== 'not-executed'
  if (step?.state === 'done' || wasUndone || (isSameOperation && record.state === 'completed')) {
    return wasJudged ? heard() : undefined
  }
  // Only the last step can take a late value. Once another has started, the operation has gone on without this one.
  if (result.outcome === 'executed' && step && step === record.steps.at(-1))
    return applyResult(heard(), step, result, now)
  return reportEffect(record, owner, now, name)
}

type KnownResult = Exclude<StepResult, { outcome: 'unknown' }>

function applyResult(record: KeyRecord, step: StepRecord, result: KnownResult, now: number): KeyRecord {
  if (result.outcome === 'not-executed' && step.repeats) return replaceStep(record, { ...step, state: 'in-doubt' })
  const ended: StepRecord =
    result.outcome === 'executed'
      ? { ...step, state: 'done', value: result.value, error: undefined, repeats: false }
      : { ...step, state: 'no-effect', value: result.value, error: result.error }
  // A finished step is progress, so the failures before it no longer count.
  const followUp = result.outcome === 'executed' || record.doubt ? undefined : record.followUp
  const settled = { ...replaceStep(record, ended), doubt: undefined, followUp }
  return record.state === 'running' ? settled : stop(settled, record.doubt ?? { cause: 'verdict' }, now)
}

/** Ends a run that gave no final answer. A step that it left running is now in doubt. */
export function interrupt(record: KeyRecord, reason: Reason, now: number): KeyRecord {
  const last = record.steps.at(-1)
  if (last?.state !== 'running') return stop(record, reason, now)
  // This very write fences the commit of a step's transaction, which is proof that the step had no effect.
  if (last.transactional) {
    return stop(replaceStep(record, { ...last, state: last.repeats ? 'in-doubt' : 'no-effect' }), reason, now)
  }
  return backOff(hold(replaceStep(record, { ...last, state: 'in-doubt' }), reason, now), reason, now)
}

/** Gives a key on which no step is running the state that its steps call for. */
function stop(record: KeyRecord, reason: Reason, now: number): KeyRecord {
  if (stepInDoubt(record)) return backOff(keepHeld(record), reason, now)
  if (record.effectReported) return hold(record, { cause: 'contradiction' }, now)
  if (!record.input && record.steps.every(leftNoTrace)) return release(record, now)
  return backOff(pause(record, reason, now), reason, now)
}

function leftNoTrace({ state, wasFreed }: StepRecord): boolean {
  return state === 'no-effect' && !wasFreed
}

function replaceStep(record: KeyRecord, changed: StepRecord): KeyRecord {
  return { ...record, steps: record.steps.map((step) => (step.name === changed.name ? changed : step)) }
}
