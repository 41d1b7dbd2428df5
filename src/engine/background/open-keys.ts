/**
 * A kept key never expires, but the rows that it depends on have lifetimes of their own: its marker, the note of its
 * unique value, the chunks of its payloads, and the key that leads to it. They are written to outlast it by a margin. So
 * only a key that has such rows, and has been kept for days, needs any care. A walk renews those each day, and no
 * process purges before it has ended.
 */
import { current, leaveBatch } from '../../model/claims.js'
import { isKept, isOpen, type KeyRecord } from '../../model/record.js'
import { DAY, PARTS_MARGIN_MS } from '../../model/states.js'
import type { Parts } from '../parts.js'
import { stepIdOf } from '../step-id.js'
import { HAS_PARTS } from '../storage/filing.js'
import { rowsLeadingTo } from '../storage/markers.js'
import { noteTenant } from '../storage/notes.js'
import type { KeyId, Row } from '../storage/store.js'
import { FIRST_PAGE_SIZE, nextPageSize, UnreadableRecordError } from '../storage/store.js'

export const RENEWAL_INTERVAL_MS = DAY
const LEAST_MARGIN_MS = 2 * RENEWAL_INTERVAL_MS
const RENEWED_MARGIN_MS = 30 * DAY
/** Another process goes on with a walk whose note has not been written for this long. */
const TURN_MS = 60_000
const WALK_NOTE = { tenant: noteTenant('renewal'), key: 'walk' }

/** A running key has no tally, and is not filed for its parts. */
const LISTINGS = [{ open: true, untallied: true }, { lookup: HAS_PARTS }] as const

/** How far a walk has come. It is noted only if it takes more than a page, so that one process does it for all. */
interface Walk {
  readonly startedAt: number
  readonly notedAt: number
  readonly listing: number
  readonly after?: string | undefined
}

type Tools = Pick<Parts, 'records' | 'payloads'>

/** Yields after each page. Returns how long ago the finished walk began, or undefined while another process is at it. */
export async function* renewOpenKeys(tools: Tools): AsyncGenerator<void, number | undefined> {
  const { records } = tools
  let note = await records.readNote<Walk>(WALK_NOTE)
  const latest = note.value && Math.abs(note.now - note.value.startedAt) < RENEWAL_INTERVAL_MS ? note.value : undefined
  if (latest && latest.listing < LISTINGS.length && note.now < latest.notedAt + TURN_MS) return undefined

  let walk = latest ?? { startedAt: note.now, notedAt: note.now, listing: 0 }
  let isNoted = latest !== undefined
  let limit = FIRST_PAGE_SIZE
  while (walk.listing < LISTINGS.length) {
    const { now, rows, next } = await records.list({ ...LISTINGS[walk.listing], after: walk.after, limit })
    await Promise.all(rows.map((row) => row.open && renew(tools, row, now).catch(unlessUnreadable)))
    walk = { ...walk, notedAt: now, listing: walk.listing + Number(next === undefined), after: next }
    isNoted ||= next !== undefined
    if (isNoted) {
      const written = await records.writeNote(WALK_NOTE, walk, RENEWED_MARGIN_MS, note.revision)
      if (!written.written) return undefined
      note = written
    }
    limit = next === undefined ? FIRST_PAGE_SIZE : nextPageSize(limit, rows)
    yield
  }
  return note.now - walk.startedAt
}

async function renew({ records, payloads }: Tools, row: Row, now: number): Promise<void> {
  const listed = records.decode(row)
  if (isOpen(listed) && row.claimedAt >= now - (PARTS_MARGIN_MS - LEAST_MARGIN_MS)) return
  const gone = await batchesThatAreOver(records, listed)
  // A lapse that frees its key must be written down, or the row would stay open for good.
  const { record } = await records.update({ now, record: listed }, (seen) => {
    const latest = current(seen)
    if (latest && gone.length > 0) return gone.reduce((item, id) => leaveBatch(item, id) ?? item, latest)
    return seen.record?.state === 'running' && latest && !isOpen(latest) ? latest : undefined
  })
  if (!record || !isKept(record)) return
  // Were the key to end now, it would last until then.
  const end = Math.max(now + (record.attempt?.terms.retentionMs ?? 0), isOpen(record) ? 0 : record.expiresAt)
  const keep = (id: KeyId): Promise<void> => records.extend(id, end + LEAST_MARGIN_MS, end + RENEWED_MARGIN_MS)
  for (const id of [...rowsLeadingTo(record), ...payloads.chunksOf(record)]) await keep(id)
}

/** A batch lets an item go once it has saved its end, unless it dies between the two, or is cancelled first. */
async function batchesThatAreOver(records: Tools['records'], item: KeyRecord): Promise<string[]> {
  const over: string[] = []
  for (const { key, id } of isOpen(item) ? [] : item.batches) {
    const batch = current(await records.read({ tenant: item.tenant, key }))
    const isPassed = batch?.effects.some(({ name, state }) => state === 'done' && stepIdOf(batch, name) === id)
    if (!batch || !isOpen(batch) || isPassed) over.push(id)
  }
  return over
}

/** One damaged key must not hold up the others. */
function unlessUnreadable(error: unknown): void {
  if (!(error instanceof UnreadableRecordError)) throw error
}
