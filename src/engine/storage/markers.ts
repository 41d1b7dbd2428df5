/**
 * Where the notes on unique values are, and the gateway's on tenants that are API keys. Any process must be able to find
 * them from a record alone, to renew those of an open key or to erase a tenant.
 */
import { hash } from 'node:crypto'
import { uuidOf } from '../../model/bytes.js'
import { isOpen, type KeyRecord } from '../../model/record.js'
import { PARTS_MARGIN_MS } from '../../model/states.js'
import { noteTenant } from './notes.js'
import type { KeyId } from './store.js'

/** The account is the part of a tenant's stored name that is not its credential. */
export function markerId(account: string, key: string, fingerprint: string): KeyId {
  const name = hash('sha256', JSON.stringify([account, key, fingerprint]))
  // The stores keep a UUID in half the room of other text.
  return { tenant: noteTenant('marker'), key: uuidOf(name.slice(0, 32)) }
}

/** Where a stored key has its marker, if it has one. */
export function markerOf(record: KeyRecord, sentKey: string): KeyId {
  return markerId(accountIn(record), sentKey, record.fingerprint)
}

function accountIn({ tenant, rules }: KeyRecord): string {
  if (rules?.naming === '') return ''
  const parts = tenant.replace(/^[^|]*(\|@[^|]*)?/, '')
  return parts.replace(/(\|host=[^|]+?)\.?(:443|:80|:)?(?=\||$)/, '$1')
}

/** The note that lists the keys which have taken this value. */
export function valueNoteOf(tenant: string, unique: string): KeyId {
  return { tenant: noteTenant('unique'), key: uuidOf(hash('sha256', `${unique} ${tenant}`).slice(0, 32)) }
}

/** For a note that leads to this key, and is written after it. */
export function lifetimeBeside(record: KeyRecord): number {
  return isOpen(record)
    ? (record.attempt?.terms.retentionMs ?? 0) + PARTS_MARGIN_MS
    : record.expiresAt - record.writtenAt
}

/** The note that says that the work has accepted this tenant. */
export function acceptanceOf(tenant: string): KeyId {
  return { tenant: noteTenant('accepted'), key: tenant }
}

/** Joins the key that a caller sent to the rest of a key that is derived from it. No built-in profile allows an arrow. */
export const DERIVED = ' → '

export function sentKeyOf(key: string): string {
  return key.split(DERIVED, 1)[0] as string
}

/** The rows through which a request under another key, credential or URL finds this key. */
export function rowsLeadingTo(record: KeyRecord): KeyId[] {
  const { tenant, unique, definition, attempt } = record
  const key = sentKeyOf(record.key)
  const notes = unique ? [valueNoteOf(tenant, unique)] : []
  const redirects = key === record.key ? [] : [{ tenant, key }]
  if (definition?.isHandedOver) return [...notes, ...redirects]
  return attempt?.terms.kind === 'http' ? [...notes, markerOf(record, key), ...redirects] : notes
}
