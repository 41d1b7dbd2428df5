/** Version 0.1.0 filed no look-ups. One pass through the store files its closed keys, and a note keeps the place. */
import { isFormat1 } from './codec.js'
import { encodeNote, isNoteTenant, NOTE_LIFETIME, noteTenant } from './notes.js'
import { FIRST_PAGE_SIZE, nextPageSize } from './pages.js'
import type { Records } from './records.js'
import type { RowWrite } from './store.js'

export const CATCH_UP_TENANT = noteTenant('filing')
const NOTE = { tenant: CATCH_UP_TENANT, key: 'look-ups' }
/** For so long after the upgrade, processes of 0.1.0 may still be writing keys, and reading them. */
const ROLL_OUT_MS = 86_400_000
const MOST_PAGES_AT_ONCE = 8

interface Progress {
  readonly startedAt: number
  readonly after?: string | undefined
  readonly isDone?: boolean
}

/** The note for a store that needs no pass, because each of its keys was filed as it was copied there. */
export function caughtUpRow(): RowWrite {
  const body = encodeNote({ startedAt: 0, isDone: true } satisfies Progress)
  return { ...NOTE, revision: 0, open: false, body, claimedAt: undefined, lifetime: NOTE_LIFETIME }
}

/** Whether the store's look-ups find every closed key. */
export async function hasCaughtUp(records: Records): Promise<boolean> {
  return (await records.readNote<Progress>(NOTE)).value?.isDone === true
}

/** Takes the pass a few pages on. `later`: it must wait for the roll-out, or another process is at it. */
export async function catchUp(records: Records): Promise<'done' | 'more' | 'later'> {
  const note = await records.readNote<Progress>(NOTE)
  if (note.value?.isDone) return 'done'
  const startedAt = note.value?.startedAt ?? note.now
  let after = note.value?.after
  let isDone = false
  for (let page = 0, limit = FIRST_PAGE_SIZE; page < MOST_PAGES_AT_ONCE && !isDone; page++) {
    const { now, rows, next } = await records.list({ after, limit, keysOnly: true })
    const old = rows.filter((row) => !isNoteTenant(row.tenant) && isFormat1(row))
    if (old.length > 0 && now < startedAt + ROLL_OUT_MS) break
    await Promise.all(old.filter(({ open }) => !open).map((row) => records.refile(row, now)))
    after = next
    isDone = next === undefined
    limit = nextPageSize(limit, rows)
  }
  if (note.value && !isDone && after === note.value.after) return 'later'
  const { written } = await records.writeNote(NOTE, { startedAt, after, isDone }, NOTE_LIFETIME, note.revision)
  return !written ? 'later' : isDone ? 'done' : 'more'
}
