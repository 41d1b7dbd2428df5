/**
 * An open key never expires, but the rows that it depends on have lifetimes of their own: its marker, the chunks of its
 * payloads, and the key that leads to it. They are written to outlast it by a margin. So only a key that has been
 * open for days needs any care, and each process renews those before it purges.
 */
import { current } from '../../model/claims.js'
import { isOpen, type KeyRecord } from '../../model/record.js'
import { DAY, PARTS_MARGIN_MS } from '../../model/states.js'
import { sentKeyOf } from '../claiming/request.js'
import type { Parts } from '../parts.js'
import { markerOf } from '../storage/markers.js'
import type { KeyId, Row } from '../storage/store.js'
import { FIRST_PAGE_SIZE, nextPageSize, UnreadableRecordError } from '../storage/store.js'

export const RENEWAL_INTERVAL_MS = DAY
const LEAST_MARGIN_MS = 2 * RENEWAL_INTERVAL_MS
const RENEWED_MARGIN_MS = 30 * DAY

type Tools = Pick<Parts, 'records' | 'payloads'>

/** Yields after each page of keys. */
export async function* renewOpenKeys(tools: Tools): AsyncGenerator<void> {
  let after: string | undefined
  let limit = FIRST_PAGE_SIZE
  do {
    const { now, rows, next } = await tools.records.list({ open: true, after, limit })
    const old = rows.filter(({ claimedAt }) => claimedAt < now - (PARTS_MARGIN_MS - LEAST_MARGIN_MS))
    await Promise.all(old.map((row) => renew(tools, row, now).catch(unlessUnreadable)))
    if (old.length < rows.length) return
    after = next
    limit = nextPageSize(limit, rows)
    yield
  } while (after !== undefined)
}

async function renew({ records, payloads }: Tools, row: Row, now: number): Promise<void> {
  // A lapse that frees its key must be written down, or the row would stay open for good.
  const { record } = await records.update({ now, record: records.decode(row) }, (seen) => {
    const latest = current(seen)
    return seen.record?.state === 'running' && latest && !isOpen(latest) ? latest : undefined
  })
  if (!record?.attempt || !isOpen(record)) return
  // Were the key to end now, it would last until then.
  const end = now + record.attempt.terms.retentionMs
  const keep = (id: KeyId): Promise<void> => records.extend(id, end + LEAST_MARGIN_MS, end + RENEWED_MARGIN_MS)
  for (const id of [...rowsLeadingTo(record), ...payloads.chunksOf(record)]) await keep(id)
}

function rowsLeadingTo(record: KeyRecord): KeyId[] {
  if (record.attempt?.terms.kind !== 'http') return []
  const key = sentKeyOf(record.key)
  return key === record.key ? [markerOf(record, key)] : [markerOf(record, key), { tenant: record.tenant, key }]
}

/** One damaged key must not hold up the others. */
function unlessUnreadable(error: unknown): void {
  if (!(error instanceof UnreadableRecordError)) throw error
}
