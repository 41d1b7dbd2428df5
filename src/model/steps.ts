/** The order of a resumable operation's effects: what a run must do with each step that it comes to. */
import { replaceEffect, startEffect, unstarted } from './effects.js'
import {
  type Effect,
  type EffectTerms,
  graceEndOf,
  isWait,
  type KeyRecord,
  leftNoTrace,
  mayRepeat,
  UNLISTED,
} from './record.js'
import { addHistory } from './states.js'

type NextMove =
  | { readonly move: 'start' }
  /** Give what the step gave before. */
  | { readonly move: 'recall'; readonly step: Effect }
  /** The step is in doubt, and its options cannot make it run again. */
  | { readonly move: 'ask'; readonly step: Effect }
  | { readonly move: 'mismatch'; readonly step: Effect }
  /** The store has lost writes, and one of them may have been this step's. */
  | { readonly move: 'doubt' }
  /** The operation came to this wait before, and has not passed it. */
  | { readonly move: 'wait' }
  /** The key has a cancel, and the run has come past all that there is to undo or to settle. */
  | { readonly move: 'cancel' }

/** `position` counts the steps that the run has passed. */
export function nextMove(record: KeyRecord, position: number, wanted: EffectTerms, now: number): NextMove {
  const step = record.effects[position]
  if (record.cancel && wanted.kind !== 'undo' && !stepPassedOver(record, position)) return { move: 'cancel' }
  const begin = { move: !isWait(wanted) && mayHaveRunUnseen(record, wanted) ? 'doubt' : 'start' } as const
  if (!step) return begin
  const isLast = position === record.effects.length - 1
  // Nothing came of this step and nothing followed it, so the run is free to go another way.
  if (isLast && leftNoTrace(step)) return begin
  const isSame = step.name === wanted.name && step.kind === wanted.kind && step.inputHash === wanted.inputHash
  if (!isSame) return { move: 'mismatch', step }
  if (step.state === 'waiting') return { move: 'wait' }
  if (step.state === 'done') return { move: 'recall', step }
  // Later steps were chosen because this one failed, so it must fail for every later run too.
  if (step.state === 'no-effect') return isLast ? begin : { move: 'recall', step }
  return mayRepeat(record, step, now, wanted.repeatableMs) ? { move: 'start' } : { move: 'ask', step }
}

/** The first recorded step that a run has not come to, and must come to before it may end the operation. */
export function stepPassedOver(record: KeyRecord, position: number): Effect | undefined {
  return record.effects.slice(position).find((step) => step.state !== 'no-effect' && step.kind !== 'undo')
}

/** The move at `position` must be `start`, and the record must be running under `attemptId`. */
export function startStep(
  record: KeyRecord,
  position: number,
  terms: EffectTerms,
  attemptId: string,
  now: number,
): KeyRecord {
  const started = withStep(record, position, startEffect(earlierStep(record, position, terms), terms, attemptId, now))
  const { attempt } = record
  // No request waits for a defined operation, so each of its steps has the whole timeout, and a grace period after that.
  return attempt && record.definition ? { ...started, attempt: { ...attempt, startedAt: now } } : started
}

/** For a step whose value came from a verdict, which cannot know what the code takes for its reference. */
export function keepReference(record: KeyRecord, name: string, reference: string): KeyRecord | undefined {
  const step = record.effects.find((effect) => effect.name === name)
  return step?.state === 'done' && step.reference === undefined
    ? replaceEffect(record, { ...step, reference })
    : undefined
}

/** Keeps what the handler caught from the step before `position`, because later runs must take the same path. */
export function keepCaught(record: KeyRecord, position: number, caught: Uint8Array | undefined): KeyRecord {
  const failed = record.effects[position - 1]
  return caught && failed?.error && !failed.value ? replaceEffect(record, { ...failed, value: caught }) : record
}

/** The move at `position` must be `doubt`. From there the step is settled like any other. */
export function doubtStep(record: KeyRecord, position: number, terms: EffectTerms, now: number): KeyRecord | undefined {
  const { lostRun, attempt } = record
  if (!lostRun || !attempt) return undefined
  const earlier = earlierStep(record, position, terms)
  const firstStartedAt = Math.min(earlier?.firstStartedAt ?? Infinity, lostRun.from)
  const { renewals } = startEffect(earlier, terms, UNLISTED, now)
  const attemptId = `lost-${attempt.id}-${position}`
  const graceEndsAt = graceEndOf({ ...attempt, startedAt: lostRun.until })
  const doubted: KeyRecord = {
    ...withStep(record, position, { ...unstarted(terms, [UNLISTED]), firstStartedAt, renewals }),
    doubt: { cause: 'lost-writes', attemptId, since: now, graceEndsAt },
  }
  return addHistory(doubted, { type: 'unknown', at: now, attemptId, cause: 'lost-writes', step: terms.name })
}

/** A step that commits with the record was lost along with it, so it alone is known not to have had its effect. */
export function mayHaveRunUnseen({ lostRun }: KeyRecord, { name, transactional }: EffectTerms): boolean {
  return lostRun !== undefined && !transactional && !lostRun.cleared.includes(name)
}

function earlierStep({ effects }: KeyRecord, position: number, { name }: EffectTerms): Effect | undefined {
  return effects[position]?.name === name ? effects[position] : undefined
}

export function withStep(record: KeyRecord, position: number, step: Effect): KeyRecord {
  return { ...record, effects: [...record.effects.slice(0, position), step] }
}
