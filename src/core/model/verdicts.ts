/** Verdicts: what a person or a reconciler says of a key, or of a step, whose outcome is unknown. */
import { isMarkedTaken, type KeyRecord, type KnownOutcome, type Owner, stepInDoubt } from './record.js'
import { addHistory, complete, hold, pause, release } from './states.js'

/** A verdict that drops off this list costs only the report of a contradiction on a key that has since completed. */
const MOST_VERDICTS = 50

export interface Verdict {
  readonly outcome: KnownOutcome
  /** For `executed`: the key's response or value, or the step's value. Sealed. */
  readonly payload?: Uint8Array | undefined
  /** The step that was looked into, on a key that has one in doubt. */
  readonly step?: string | undefined
  /** The attempt that was looked into. */
  readonly attemptId: string
  /** When the question was put, which may be long before its answer came. */
  readonly askedAt: number
  readonly by: string
  readonly reason: string
  readonly force: boolean
}

export type Objection = 'not-unknown' | 'another-attempt' | 'another-step' | 'too-early' | 'contradicted' | 'had-effect'

/** What stands in the way of a verdict, if anything. */
export function objectionTo(record: KeyRecord, verdict: Verdict): Objection | undefined {
  const { state, doubt, attempt } = record
  if (state === 'completed' && attempt && verdict.outcome === 'executed' && verdict.step === undefined) {
    // The key's payload was too large to store, or could not be stored at all. The verdict supplies one.
    return attempt.id === verdict.attemptId ? undefined : 'another-attempt'
  }
  // A step stays in doubt while a new run is on its way to it, and can be settled all the same.
  const step = stepInDoubt(record)
  if (!doubt || (state !== 'unknown' && !step)) return 'not-unknown'
  if (doubt.attemptId !== verdict.attemptId) return 'another-attempt'
  if (step?.name !== verdict.step) return 'another-step'
  if (verdict.outcome === 'executed') return undefined
  if (step?.hadEffect) return 'had-effect'
  if (verdict.force || doubt.cause === 'keeps-failing') return undefined
  if (record.effectReported) return 'contradicted'
  return verdict.askedAt < doubt.graceEndsAt ? 'too-early' : undefined
}

export function settle(record: KeyRecord, verdict: Verdict, now: number): KeyRecord | undefined {
  if (objectionTo(record, verdict)) return undefined
  const { outcome, payload, step, attemptId, by, reason } = verdict
  const forced = objectionTo(record, { ...verdict, force: false }) !== undefined
  const entry = { type: 'verdict', at: now, attemptId, outcome, by, reason, forced } as const
  // After a repeat, "executed" may speak of an earlier start, so this attempt's lack of effect cannot contradict it.
  const wasRepeated = step === undefined ? record.attempt?.continues : stepInDoubt(record)?.repeats
  const remembered = outcome === 'executed' && wasRepeated ? [] : [{ attemptId, outcome }]
  const settled: KeyRecord = {
    ...addHistory(record, step === undefined ? entry : { ...entry, step }),
    doubt: undefined,
    effectReported: false,
    followUp: undefined,
    restarts: 0,
    verdicts: [...withoutVerdictOn(record, attemptId), ...remembered].slice(-MOST_VERDICTS),
  }
  if (step !== undefined) return settleStep(settled, step, verdict, now)
  if (outcome === 'executed') return complete({ ...settled, hadEffect: true }, payload, now)
  // No verdict forgets a finished step, or the input that a defined operation needs.
  if (record.steps.length > 0 || record.input) return pause(settled, { cause: 'verdict' }, now)
  return release({ ...settled, pinned: true, keepsId: true }, now)
}

function settleStep(record: KeyRecord, name: string, { outcome, payload }: Verdict, now: number): KeyRecord {
  const change =
    outcome === 'executed'
      ? ({ state: 'done', value: payload, error: undefined } as const)
      : ({ state: 'no-effect', wasFreed: true } as const)
  const steps = record.steps.map((step) => (step.name === name ? { ...step, ...change, repeats: false } : step))
  const lostRun = record.lostRun && { ...record.lostRun, cleared: [...record.lostRun.cleared, name] }
  const settled = { ...record, steps, lostRun }
  return record.state === 'running' ? settled : pause(settled, { cause: 'verdict' }, now)
}

/** What a verdict said of this owner's attempt, unless the owner has been heard from since. */
export function verdictOn(record: KeyRecord, { attemptId }: Owner): KnownOutcome | undefined {
  return record.verdicts.find((verdict) => verdict.attemptId === attemptId)?.outcome
}

/** Notes a late result, as a contradiction if a verdict said the opposite. */
export function hearFrom(
  record: KeyRecord,
  owner: Owner,
  outcome: KnownOutcome,
  now: number,
  { step, contradicts = (verdictOn(record, owner) ?? outcome) !== outcome }: LateDetails = {},
): KeyRecord {
  const { attemptId } = owner
  const type = contradicts ? 'contradiction' : 'late-result'
  const hadEffect = record.hadEffect ?? (outcome === 'executed' && contradicts ? true : undefined)
  const heard = { ...record, hadEffect, verdicts: withoutVerdictOn(record, attemptId) }
  return addHistory(heard, { type, at: now, attemptId, outcome, ...(step !== undefined && { step }) })
}

interface LateDetails {
  readonly step?: string | undefined
  readonly contradicts?: boolean
}

/** An effect took place that the record cannot take as its result. From now on only a person can free the key. */
export function reportEffect(record: KeyRecord, owner: Owner, now: number, step?: string): KeyRecord | undefined {
  // The person who marked the key has said the same.
  if (isMarkedTaken(record) && verdictOn(record, owner) !== 'not-executed') return undefined
  if (record.effectReported && verdictOn(record, owner) === undefined) return undefined
  const noted = { ...hearFrom(record, owner, 'executed', now, { step, contradicts: true }), effectReported: true }
  const isFree = record.state === 'released' || record.state === 'paused'
  return isFree ? hold(noted, { cause: 'contradiction' }, now) : noted
}

/** Removes the payload, the labels and the path. The key stays as taken as it was, and can still be resumed. */
export function erase(record: KeyRecord, by: string, reason: string, now: number): KeyRecord {
  const attempt = record.state === 'completed' ? undefined : record.attempt
  return addHistory(
    { ...record, attempt, labels: {}, request: undefined, payload: undefined },
    { type: 'erased', at: now, by, reason },
  )
}

function withoutVerdictOn(record: KeyRecord, attemptId: string): KeyRecord['verdicts'] {
  return record.verdicts.filter((verdict) => verdict.attemptId !== attemptId)
}
