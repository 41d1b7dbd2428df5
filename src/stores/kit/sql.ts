/** What SQL stores have in common: the columns, and how they are listed. */
import type { Row, RowPage, RowQuery } from '../../engine/storage/store.js'
import { packKey, packQueue, unpackKey } from './packed-key.js'
import { pageOf, positionOf } from './paging.js'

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
  if (query.lookup !== undefined) {
    const [limit, lookup] = [`$${values.length}`, `$${values.push(query.lookup)}`]
    // The inner limit keeps a planner from walking the whole table for the sake of its order.
    const byFirst = `select * from (select * from ${table} where lookup = ${lookup} limit 1000000) found ${text}`
    const filed = `select key, tenant from ${table.replace(/keys$/, 'lookups')} where lookup = ${lookup}`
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
