/**
 * Where the tenant is a credential, a caller who rotates it looks like a stranger. So each claim leaves a marker, found
 * by key and request alone, that names its tenant. The same key and request under another tenant must not run while
 * that tenant's key is taken.
 */
import { hash } from 'node:crypto'
import { uuidOf } from '../bytes.js'
import { current } from '../model/claims.js'
import type { KeyRecord } from '../model/record.js'
import { noteTenant } from '../storage/notes.js'
import type { Records } from '../storage/records.js'
import type { KeyId } from '../storage/store.js'
import { readFenced } from './aliases.js'
import type { WorkRequest } from './request.js'

const DAY = 86_400_000

type Rotation = NonNullable<WorkRequest['rotation']>

interface Marker {
  readonly tenant: string
  readonly isLasting: boolean
}

/** A marker that this process has written. */
export interface Mark {
  readonly id: KeyId
  readonly marker: Marker
  readonly revision: number | undefined
  readonly expiresAt: number
}

/** Marks a record that is already written. If another tenant has the same key and request, there is no mark. */
export async function mark(records: Records, own: KeyRecord, rotation: Rotation): Promise<Mark | 'taken' | undefined> {
  const name = hash('sha256', JSON.stringify([rotation.account, own.key, own.fingerprint]))
  // The stores keep a UUID in half the room of other text.
  const id = { tenant: noteTenant('marker'), key: uuidOf(name.slice(0, 32)) }
  const marker: Marker = { tenant: own.tenant, isLasting: rotation.isLasting }
  let expected: number | undefined
  for (;;) {
    // Even our own marker is written again, so that a rival who saw our key released cannot take it over.
    const seen = await records.writeNote(id, marker, own.expiresAt - own.writtenAt, expected)
    if (seen.written) return { id, marker, revision: seen.revision, expiresAt: own.expiresAt }
    if (seen.value && seen.value.tenant !== own.tenant) {
      const rival = current(await readFenced(records, { tenant: seen.value.tenant, key: own.key }))
      const isTaken = rival?.fingerprint === own.fingerprint && (rival.state !== 'released' || rival.pinned)
      // Two lasting tenants are known to be two callers.
      if (isTaken) return seen.value.isLasting && rotation.isLasting ? undefined : 'taken'
    }
    expected = seen.revision
  }
}

/** A marker is written to outlast an unknown key. Once its key is to expire much sooner, it need not. */
export async function shorten(
  records: Records,
  { id, marker, revision, expiresAt }: Mark,
  own: KeyRecord,
): Promise<void> {
  if (own.expiresAt < expiresAt - DAY) await records.writeNote(id, marker, own.expiresAt - own.writtenAt, revision)
}
