/** Listings: their cursors and pages, and for the SQL stores their columns and statements. */
import { type KeyId, lookupsIn, type Row, type RowPage, type RowQuery } from '../../engine/storage/store.js'
import { packKey, packQueue, unpackKey } from './packed-key.js'

/** Where a row stands in a listing. `at` is the time that the listing is ordered by: the claim's, or the due time. */
interface Position extends KeyId {
  readonly at: number
}

/** A row that a listing has found, and the time of its position. */
export interface Listed<Found extends KeyId = Row> {
  readonly row: Found
  readonly at: number
}

export function encodeCursor(parts: readonly (string | number)[]): string {
  return Buffer.from(JSON.stringify(parts)).toString('base64url')
}

/** `shape` is a sample of the parts, whose types must match. */
export function decodeCursor<Parts extends (string | number)[]>(cursor: string, ...shape: Parts): Parts {
  try {
    const parts = JSON.parse(Buffer.from(cursor, 'base64url').toString())
    const fits = (sample: unknown, at: number): boolean => typeof parts[at] === typeof sample && isStorable(parts[at])
    if (Array.isArray(parts) && shape.every(fits)) return parts as Parts
  } catch {
    // Reported below, as any other cursor that is not ours.
  }
  throw new RangeError('after is not the cursor of an earlier page')
}

/** A database would fail on any other part, and the store would be blamed for it. */
function isStorable(part: string | number): boolean {
  return typeof part === 'number' ? Math.abs(part) <= Number.MAX_SAFE_INTEGER : !part.includes('\0')
}

export function positionOf(cursor: string): Position {
  const [at, key, tenant] = decodeCursor<[number, string, string]>(cursor, 0, '', '')
  return { at, key, tenant }
}

/** How many rows a page looks through for one tenant's, which no index has together. */
export const MOST_SCANNED = 10_000

/** A page of a listing that is ordered by position. If its search ended at a row, `scannedTo`, the next starts there. */
export function pageOf(now: number, found: readonly Listed[], limit: number, scannedTo?: KeyId): RowPage {
  const rows = found.map(({ row, at }) => ({ at, cursor: encodeCursor([at, row.key, row.tenant]), ...row }))
  const rest = scannedTo && encodeCursor([0, scannedTo.key, scannedTo.tenant])
  return { now, rows, next: rows.length === limit ? rows.at(-1)?.cursor : rest }
}

/** PostgreSQL's driver gives 64-bit numbers as strings. */
type Integer = number | string

export interface SqlRow {
  readonly key: Buffer
  readonly tenant: string
  readonly revision: Integer
  readonly open: boolean | number
  readonly body: Buffer
  readonly claimed_at: Integer
  readonly written_at: Integer
  readonly expires_at: Integer
  readonly due_at?: Integer | null
}

export function rowOf(row: SqlRow, key = unpackKey(row.key), tenant = row.tenant): Row {
  return {
    tenant,
    key,
    revision: Number(row.revision),
    open: Boolean(row.open),
    body: row.body,
    claimedAt: Number(row.claimed_at),
    writtenAt: Number(row.written_at),
    expiresAt: Number(row.expires_at),
  }
}

/** The rows that a listing selected, as its page. */
export function sqlPage(now: number, found: readonly SqlRow[], query: RowQuery): RowPage {
  const timeOf = (row: SqlRow): number => Number(query.due === undefined ? row.claimed_at : row.due_at)
  return pageOf(
    now,
    found.map((row) => ({ row: rowOf(row), at: timeOf(row) })),
    query.limit,
  )
}

/**
 * The `where`, `order by` and `limit` of a listing, with `$1`-style parameters. Each order is that of an index.
 * `now` is the SQL for the store's time.
 */
export function listClauses(query: RowQuery, now: string): { text: string; values: unknown[] } {
  const { open, due, tenant, key, after, limit } = query
  const values: unknown[] = []
  const bind = (value: unknown): string => `$${values.push(value)}`
  const timeColumn = due !== undefined ? 'due_at' : open ? 'claimed_at' : undefined
  const order = timeColumn ? `${timeColumn}, key, tenant` : 'key, tenant'
  const conditions = [open ? 'open' : 'true']
  if (due !== undefined) conditions.push(`due_queue = ${bind(packQueue(due))}`, `due_at <= ${now}`)
  // Every store orders tenants by their bytes, and those of notes start with U+0001.
  if (query.keysOnly && !open) conditions.push(`tenant >= ${bind('\x02')}`)
  if (tenant !== undefined) conditions.push(`tenant = ${bind(tenant)}`)
  if (key !== undefined) conditions.push(`key = ${bind(packKey(key))}`)
  if (after !== undefined) {
    const from = positionOf(after)
    const position = [...(timeColumn ? [Math.floor(from.at)] : []), packKey(from.key), from.tenant]
    conditions.push(`(${order}) > (${position.map(bind).join(', ')})`)
  }
  return { text: `where ${conditions.join(' and ')} order by ${order} limit ${bind(limit)}`, values }
}

/** The first column of the index of open rows, for a store with tallies: 1 for a row that has one, and else 0. */
export const IS_TALLIED = '(case when tally is null then 0 else 1 end)'

/**
 * The whole statement of a listing, for a table with tallies and look-ups. Open rows come from the two halves of their
 * index. A row's first look-up is in its own column, and its others are in the table `unavez_lookups` beside it.
 */
export function listSelect(table: string, query: RowQuery, now: string): { text: string; values: unknown[] } {
  const { text, values } = listClauses(query, now)
  const lookups = lookupsIn(query)
  if (lookups) {
    const limit = `$${values.length}`
    // With one look-up the text is always the same, so its plan can be kept.
    const isFiled = lookups.length === 1 ? `lookup = $${values.push(lookups[0])}` : `lookup in (${lookups.map(Number)})`
    // The inner limit keeps a planner from walking the whole table for the sake of its order.
    const byFirst = `select * from (select * from ${table} where ${isFiled} limit 1000000) found ${text}`
    const filed = `select key, tenant from ${table.replace(/keys$/, 'lookups')} where ${isFiled}`
    const byOthers = `select found.* from (select * from (${filed}) filed ${text}) page join ${table} found using (key, tenant)`
    const both = `select * from (${byFirst}) by_first union all select * from (${byOthers}) by_others`
    return { text: `${both} order by key, tenant limit ${limit}`, values }
  }
  if (!query.open) return { text: `select * from ${table} ${text}`, values }
  const half = (isTallied: number): string =>
    `select * from (select * from ${table} where ${IS_TALLIED} = ${isTallied}) half ${text}`
  if (query.untallied) return { text: half(0), values }
  const both = `select * from (${half(0)}) untallied union all select * from (${half(1)}) tallied`
  return { text: `${both} order by claimed_at, key, tenant limit $${values.length}`, values }
}
