/** Verdicts: what a person or a reconciler says of a key, or of a step, whose outcome is unknown. */
import { replaceEffect } from './effects.js'
import {
  awaitsNewId,
  type Effect,
  effectInDoubt,
  type KeyRecord,
  type KnownOutcome,
  stepInDoubt,
  stepsOf,
  UNLISTED,
} from './record.js'
import { addHistory, complete, pause, release } from './states.js'
import { retireSignals } from './waits.js'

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
  /** For `not-executed`: the provider remembers a failure under the old id, so the next run gets a new one. */
  readonly newId?: boolean | undefined
  /** For `not-executed`: the provider refuses the id for ever, so a request that is still on its way can have no effect. */
  readonly voided?: boolean | undefined
}

export type Objection =
  | 'not-unknown'
  | 'another-attempt'
  | 'another-step'
  | 'too-early'
  | 'contradicted'
  | 'had-effect'
  | 'no-step'
  | 'called-off'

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
  // A stored cancel beats completion, and some of the steps may be undone already.
  if (verdict.outcome === 'executed') return record.cancel && !step ? 'called-off' : undefined
  if (step?.hadEffect) return 'had-effect'
  // The steps of such a key keep their ids, so only one that is in doubt can get a new one.
  if (verdict.newId && !step && (record.input || stepsOf(record).length > 0)) return 'no-step'
  // Under a new id, the provider cannot tell a request that is still under way from the next one.
  if (verdict.newId && verdict.askedAt < doubt.graceEndsAt) return 'too-early'
  if (verdict.force || doubt.cause === 'keeps-failing') return undefined
  if (record.effectReported) return 'contradicted'
  return verdict.askedAt < doubt.graceEndsAt && !verdict.voided ? 'too-early' : undefined
}

export function settle(record: KeyRecord, verdict: Verdict, now: number): KeyRecord | undefined {
  if (objectionTo(record, verdict)) return undefined
  const { outcome, payload, step, attemptId, by, reason } = verdict
  const forced = objectionTo(record, { ...verdict, force: false }) !== undefined
  const newId = outcome === 'not-executed' && verdict.newId === true
  const entry = { type: 'verdict', at: now, attemptId, outcome, by, reason, forced, ...(newId && { newId }) } as const
  const effect = effectInDoubt(record)
  const starts = effect?.starts ?? [attemptId]
  // After a repeat, "executed" may speak of any one start, so no start's lack of effect can contradict it.
  const judged = outcome === 'executed' && starts.length > 1 ? [] : starts.filter((id) => id !== UNLISTED)
  const earlier = record.verdicts.filter((other) => !starts.includes(other.attemptId))
  const settled: KeyRecord = {
    ...addHistory(record, step === undefined ? entry : { ...entry, step }),
    doubt: undefined,
    effectReported: false,
    followUp: undefined,
    restarts: 0,
    verdicts: [...earlier, ...judged.map((id) => ({ attemptId: id, outcome }))].slice(-MOST_VERDICTS),
  }
  if (effect && step !== undefined) return settleStep(settled, effect, verdict, now)
  if (outcome === 'executed') return complete({ ...settled, hadEffect: true }, payload, now)
  // No verdict forgets a finished step, or the input that a defined operation needs.
  if (stepsOf(record).length > 0 || record.input) return pause(settled, { cause: 'verdict' }, now)
  return release({ ...settled, pinned: true, keepsId: !newId }, now)
}

function settleStep(
  record: KeyRecord,
  step: Effect,
  { outcome, payload, newId = false }: Verdict,
  now: number,
): KeyRecord {
  const judged: Effect =
    outcome === 'executed'
      ? { ...step, starts: [], state: 'done', endedAt: now, value: payload }
      : { ...step, starts: [], state: 'no-effect', wasFreed: true, needsNewId: newId }
  const lostRun = record.lostRun && { ...record.lostRun, cleared: [...record.lostRun.cleared, step.name] }
  const retired = awaitsNewId(judged) ? retireSignals(record, step.name, now) : record
  const settled = { ...replaceEffect(retired, judged), lostRun }
  return record.state === 'running' ? settled : pause(settled, { cause: 'verdict' }, now)
}
