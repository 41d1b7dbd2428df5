/** What the SQLite and PostgreSQL stores have in common: the columns, and how they are listed. */
import type { Row, RowQuery } from '../../core/storage/store.js'
import { packKey, unpackKey } from './packed-key.js'
import { positionOf } from './paging.js'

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

/** The `where`, `order by` and `limit` of a listing, with `$1`-style parameters. Both orders are those of an index. */
export function listClauses({ open, tenant, key, after, limit }: RowQuery): { text: string; values: unknown[] } {
  const values: unknown[] = []
  const bind = (value: unknown): string => `$${values.push(value)}`
  const order = open ? 'claimed_at, key, tenant' : 'key, tenant'
  const conditions = [open ? 'open' : 'true']
  if (tenant !== undefined) conditions.push(`tenant = ${bind(tenant)}`)
  if (key !== undefined) conditions.push(`key = ${bind(packKey(key))}`)
  if (after !== undefined) {
    const from = positionOf(after)
    const position = [...(open ? [from.at] : []), packKey(from.key), from.tenant]
    conditions.push(`(${order}) > (${position.map(bind).join(', ')})`)
  }
  return { text: `where ${conditions.join(' and ')} order by ${order} limit ${bind(limit)}`, values }
}
