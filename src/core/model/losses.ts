/** A store that has lost writes may hold an old copy of a key, whose operation went on after the copy was made. */
import { graceEndOf, type KeyRecord, type StepRecord } from './record.js'
import { addHistory } from './states.js'
import type { StepTerms } from './steps.js'

/** The record as it counts once a person has accepted, at `acceptedAt`, that later writes to it may be lost. */
export function afterLoss(record: KeyRecord, acceptedAt: number): KeyRecord {
  const { attempt, doubt, lostRun, writtenAt } = record
  if (attempt?.terms.mode !== 'steps' || lostRun?.until === acceptedAt) return record
  // A run that the store has forgotten may have had a request under way until the store stopped.
  const restarted = { ...attempt, startedAt: acceptedAt }
  return {
    ...record,
    attempt: restarted,
    doubt: doubt && { ...doubt, graceEndsAt: Math.max(doubt.graceEndsAt, graceEndOf(restarted)) },
    lostRun: { from: lostRun?.from ?? writtenAt, until: acceptedAt, cleared: [] },
  }
}

/** A step that commits with the record was lost along with it, so it alone is known not to have had its effect. */
export function mayHaveRunUnseen({ lostRun }: KeyRecord, { name, transactional }: StepTerms): boolean {
  return lostRun !== undefined && !transactional && !lostRun.cleared.includes(name)
}

/** Puts a step in doubt that the record shows as free to start. From there it is settled like any other. */
export function doubtStep(record: KeyRecord, position: number, terms: StepTerms, now: number): KeyRecord | undefined {
  const { lostRun, attempt, steps } = record
  if (!lostRun || !attempt) return undefined
  const { name } = terms
  const earlier = steps[position]?.name === name ? steps[position] : undefined
  // No attempt of which the record knows may answer for this start.
  const attemptId = `lost-${attempt.id}-${position}`
  const firstStartedAt = Math.min(earlier?.firstStartedAt ?? Infinity, lostRun.from)
  const step: StepRecord = { ...terms, state: 'in-doubt', attemptId, firstStartedAt, repeats: false, wasFreed: false }
  const graceEndsAt = graceEndOf({ ...attempt, startedAt: lostRun.until })
  const doubted: KeyRecord = {
    ...record,
    steps: [...steps.slice(0, position), step],
    doubt: { cause: 'lost-writes', attemptId, since: now, graceEndsAt },
  }
  return addHistory(doubted, { type: 'unknown', at: now, attemptId, cause: 'lost-writes', step: name })
}
