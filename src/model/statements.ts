/** What a provider's statement proves against a key. */
import { isOpen, type KeyRecord, type StatementFinding } from './record.js'
import { addHistory, hold } from './states.js'

/** A finding, and the step that it is about. */
export interface Proof extends StatementFinding {
  readonly step: string | undefined
  /** The key knows of this effect, so only a second payment is news. */
  readonly isKnown: boolean
}

export function hasProof({ history }: KeyRecord, proof: Pick<Proof, 'result' | 'operationId' | 'step'>): boolean {
  return history.some(
    (entry) =>
      entry.type === 'contradiction' &&
      entry.step === proof.step &&
      entry.statement?.result === proof.result &&
      entry.statement.operationId === proof.operationId,
  )
}

/** It counts as a late success that the record cannot take, so a key that could pay again is held for a person. */
export function contradict(record: KeyRecord, proof: Proof, now: number): KeyRecord {
  if (hasProof(record, proof)) return record
  const { step, isKnown, ...statement } = proof
  const about = step === undefined ? {} : { step }
  const noted = addHistory(record, { type: 'contradiction', at: now, outcome: 'executed', ...about, statement })
  if (isKnown) return noted
  // A key that has ended keeps its unique value from now on, and cannot be forced free.
  if (!isOpen(record) && record.state !== 'released') return { ...noted, hadEffect: true }
  const reported = { ...noted, effectReported: true }
  return record.state === 'unknown' ? reported : hold(reported, { cause: 'contradiction' }, now)
}
