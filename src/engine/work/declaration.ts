/** The ways in which the user's code says what became of its work. */

import { isOutcome, type Outcome } from '../../model/record.js'
import type { ReconcilerAnswer } from '../background/reconciler.js'
import type { Events } from '../events.js'
import type { KeyId } from '../storage/store.js'
import type { ClassifyError } from './policy.js'
import { encodeValue } from './values.js'

/** Keeps what `setOutcome` was last called with. */
export class Declaration {
  outcome: Outcome | undefined

  readonly set = (outcome: Outcome): void => {
    if (!isOutcome(outcome)) throw new TypeError("An outcome is 'executed', 'not-executed' or 'unknown'")
    this.outcome = outcome
  }
}

/** A classifier that fails proves nothing. */
export function provesNoEffect(
  classify: ClassifyError | undefined,
  error: unknown,
  events: Events,
  id: KeyId,
): boolean {
  try {
    const said: unknown = classify?.(error)
    if (said instanceof Promise) {
      said.catch(() => {})
      events.fault('classify', 'classifyError returned a promise: it must not be async', id)
    }
    return said === 'not-executed' || said === true
  } catch (failure) {
    events.fault('classify', failure, id)
    return false
  }
}

/** A reconciler's answer, checked. Undefined is "can't tell". */
export function findingOf<
  Verdict extends {
    readonly outcome: Outcome
    readonly reason?: string | undefined
    readonly newId?: boolean | undefined
    readonly voided?: boolean | undefined
  },
>(
  verdict: Verdict | undefined,
  payloadOf: (executed: Extract<Verdict, { outcome: 'executed' }>) => Uint8Array,
): ReconcilerAnswer | undefined {
  if (!verdict || verdict.outcome === 'unknown') return undefined
  const { outcome } = verdict
  if (!isOutcome(outcome)) {
    throw new TypeError("reconcile must give { outcome: 'executed', … }, { outcome: 'not-executed' } or undefined")
  }
  const payload = outcome === 'executed' ? payloadOf(verdict as Extract<Verdict, { outcome: 'executed' }>) : undefined
  const reason = String(verdict.reason ?? '').slice(0, 1000)
  return { outcome, payload, reason, newId: verdict.newId === true, voided: verdict.voided === true }
}

/** A value under another name, such as a guard's `response`, would be stored as undefined for good. */
export function valuePayloadOf(verdict: { readonly value?: unknown }): Uint8Array {
  const [other] = Object.keys(verdict).filter((name) => name !== 'outcome' && name !== 'reason')
  if (other === undefined || 'value' in verdict) return encodeValue(verdict.value)
  throw new TypeError(`reconcile gave ${other} and no value: write { outcome: 'executed', value }`)
}
