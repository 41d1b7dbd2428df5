import { systemRuntime, within } from '../../engine/runtime.js'
import { decodeNote, encodeNote, NOTE_LIFETIME, noteTenant } from '../../engine/storage/notes.js'
import type { Store } from '../../engine/storage/store.js'
import type { Naming } from './namings.js'
import type { Survey } from './survey.js'

/** What the gateways on one store know of how its tenants are named. One row holds it all, so that each change is atomic. */
interface TenantNote {
  readonly namings: readonly Naming[]
  /** What the store held before it had this note. */
  readonly survey?: Survey | undefined
}

interface NoteReading {
  readonly note: TenantNote
  /** The store's time. */
  readonly now: number
}

const ID = { tenant: noteTenant('gateway'), key: 'tenants' }
const STORE_TIMEOUT_MS = 4000

/** Reads the note, and writes what `change` makes of it, if anything. If another write came first, it tries again. */
export async function updateNote(
  store: Store,
  change: (reading: NoteReading) => TenantNote | Promise<TenantNote>,
): Promise<NoteReading> {
  const inTime = <T>(call: Promise<T>): Promise<T> => within(systemRuntime, STORE_TIMEOUT_MS, 'The store', call)
  for (;;) {
    const { now, row } = await inTime(store.get(ID))
    const stored = row ? decodeNote<TenantNote>(row.body) : { namings: [] }
    const note = await change({ note: stored, now })
    if (JSON.stringify(note) === JSON.stringify(stored)) return { note, now }

    const write = {
      ...ID,
      revision: systemRuntime.revision(),
      open: false,
      body: encodeNote(note),
      claimedAt: undefined,
      lifetime: NOTE_LIFETIME,
    }
    const result = await inTime(row ? store.swap(write, row.revision) : store.insert(write))
    if (result.written) return { note, now: result.now }
  }
}

export function readNote(store: Store): Promise<NoteReading> {
  return updateNote(store, ({ note }) => note)
}
