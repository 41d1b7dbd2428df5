/** The few kept keys that background work must find, although they are in no queue of their own. */
import { isKept, isOpen, type KeyRecord, mayBeLookedUp } from '../../model/record.js'
import { isOfNoService } from '../claiming/service.js'
import { extentOf } from './chunks.js'
import { DERIVED } from './markers.js'
import { payloadsOf } from './slots.js'

/**
 * Whether the key may depend on rows that expire: chunks, a marker, the note of its value, or the key that leads to it.
 * An item that has ended needs a look too, since its batch may never let it go.
 */
export function needsRenewal(record: KeyRecord): boolean {
  if (!isKept(record)) return false
  if (record.unique !== undefined || (!isOpen(record) && record.batches.length > 0)) return true
  const isFromRoute = record.attempt?.terms.kind === 'http'
  const isRedirected = record.definition?.isHandedOver && record.key.includes(DERIVED)
  return isFromRoute || isRedirected || payloadsOf(record).some(([, stored]) => extentOf(stored))
}

/** An orphan was claimed while its service had no reconciler, and could be put to one. */
export function isOrphan(record: KeyRecord): boolean {
  const terms = record.attempt?.terms
  return terms?.queue === '' && mayBeLookedUp(terms) && !isOfNoService(record)
}

/** Where a service's orphans are found once they are unknown. */
export function queueOfOrphans(service: string): string {
  return `${service}\nadopt`
}
