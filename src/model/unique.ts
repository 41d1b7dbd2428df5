/** A route's `unique` names a value, such as an order's id, that may be paid once. One key at a time holds it. */
import { isKnownExecuted, type KeyRecord } from './record.js'

/** Whether a key that has taken its value still holds it. `status` is that of its stored response, if it has one. */
export function holdsValue(record: KeyRecord, status: number | undefined): boolean {
  switch (record.state) {
    case 'released':
      return false
    // A key that was closed by hand may have been paid by hand.
    case 'cancelled':
      return !record.cancel?.undoes || record.hadEffect || record.effectReported
    case 'completed':
      return !isDecline(status) || isKnownExecuted(record)
    default:
      return true
  }
}

/** Whether a key that has freed its value may hold it again with no new claim, by an owner's late result. */
export function awaitsLateResult({ state, attempt, pinned, verdicts }: KeyRecord): boolean {
  return pinned || verdicts.length > 0 || (state === 'released' && attempt?.ended === false)
}

/** A 409 may be a provider's "duplicate". */
export function isDecline(status: number | undefined): boolean {
  return status !== undefined && status >= 400 && status < 500 && status !== 409
}
