/** What a retry of a key would do, and what a person may do to it. The model is asked, so that no tool copies a rule. */

import { cancelAdvice } from '../../engine/cancels.js'
import { type KeyId, UnreadableRecordError } from '../../engine/storage/store.js'
import { callOff, objectionToCancel } from '../../model/cancels.js'
import { current, obstacleTo } from '../../model/claims.js'
import { dueAt } from '../../model/follow-up.js'
import { holdsData } from '../../model/overrides.js'
import { effectInDoubt, isOpen, type KeyRecord, mayRepeat, repeatEndOf, stepInDoubt } from '../../model/record.js'
import { type Objection, objectionTo, type Verdict } from '../../model/verdicts.js'
import { freeKey, type KeyParts, markKeyHandled, markKeyTaken } from './changes.js'
import { eraseKey } from './erasure.js'

export interface Outlook {
  /** What the next run of an open key does. `asks` is the reconciler of the step in doubt, and `held` is nothing. */
  readonly retry: 'resumes' | 'repeats' | 'asks' | 'held'
  /** With `repeats`: when the provider stops deduplicating, and the key is held. */
  readonly repeatsUntil: string | null
  /** Background work will look at the key with no retry. */
  readonly isFollowedUp: boolean
  /** What stands in the way of each verdict. Null for nothing. */
  readonly objections: Readonly<Record<'executed' | 'notExecuted' | 'forced' | 'newId', Objection | null>>
  /** Why each kind of cancel would be refused. Null if it would be taken. */
  readonly cancel: Readonly<Record<'undo' | 'noUndo', string | null>>
  /** The other changes that would be taken, by their paths in the API. */
  readonly changes: readonly Change[]
}

const CHANGES = { free: freeKey, 'mark-taken': markKeyTaken, 'mark-handled': markKeyHandled, erase: eraseKey }
type Change = keyof typeof CHANGES

const TRIAL = { by: 'nobody', reason: 'a dry run', dryRun: true }

export async function outlookOf(parts: KeyParts, id: KeyId): Promise<Outlook | undefined> {
  const seen = await parts.records.read(id)
  const record = current(seen)
  if (!record) return undefined
  const { now } = seen
  const retry = retryOf(record, now)
  const repeated = retry === 'repeats' ? effectInDoubt(record) : undefined
  const objection = (given: Partial<Verdict>): Objection | null =>
    objectionTo(record, { ...verdictOn(record, now), ...given }) ?? null
  return {
    retry,
    repeatsUntil: repeated ? new Date(repeatEndOf(record, repeated)).toISOString() : null,
    isFollowedUp: dueAt(record, now) !== undefined,
    objections: {
      executed: objection({ outcome: 'executed' }),
      notExecuted: objection({}),
      forced: objection({ force: true }),
      newId: objection({ newId: true }),
    },
    cancel: { undo: whyNoCancel(record, true, now), noUndo: whyNoCancel(record, false, now) },
    changes: await changesTo(parts, record),
  }
}

/** The retry is the same request, to a route or an operation that has the settings of the last attempt. */
function retryOf(record: KeyRecord, now: number): Outlook['retry'] {
  const { attempt, definition, fingerprint } = record
  if (!attempt) return 'held'
  const effect = effectInDoubt(record)
  const plan = { terms: attempt.terms, effect: attempt.terms.resumable ? undefined : effect, definition }
  if (obstacleTo(record, plan, { fingerprint, sameRequest: true, sameService: true }, now)) return 'held'
  if (!effect) return 'resumes'
  if (mayRepeat(record, effect, now)) return 'repeats'
  return effect.hasReconciler ? 'asks' : 'held'
}

function verdictOn(record: KeyRecord, askedAt: number): Verdict {
  const attemptId = record.doubt?.attemptId ?? record.attempt?.id ?? ''
  return { ...TRIAL, outcome: 'not-executed', step: stepInDoubt(record)?.name, attemptId, askedAt, force: false }
}

function whyNoCancel(record: KeyRecord, undoes: boolean, now: number): string | null {
  if (!isOpen(record)) return 'This key has ended'
  const objection = objectionToCancel(record, undoes)
  if (objection) return cancelAdvice(record, objection, 'no undo')
  return callOff(record, { ...TRIAL, undoes }, now) ? null : 'This key has that cancel already'
}

async function changesTo(parts: KeyParts, record: KeyRecord): Promise<Change[]> {
  async function isTaken(change: Change): Promise<boolean> {
    if (change === 'erase' && !holdsData(record)) return false
    try {
      return (await CHANGES[change](parts, record, TRIAL)).done
    } catch (error) {
      // Without its secret, nothing shows what status completed the key.
      if (error instanceof UnreadableRecordError) return false
      throw error
    }
  }
  const changes = Object.keys(CHANGES) as Change[]
  const taken = await Promise.all(changes.map(isTaken))
  return changes.filter((_change, index) => taken[index])
}
