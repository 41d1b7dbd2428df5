import type pg from 'pg'
import { nameOf, type WriteResult } from '../core/store.js'
import type { Call } from './batcher.js'
import { packKey } from './packed-key.js'
import { rowOf, type SqlRow } from './sql.js'

/** Any number of calls as one statement, so one round trip and one commit. */
export async function apply(
  via: pg.Pool | pg.PoolClient,
  schema: string,
  calls: readonly Call[],
): Promise<WriteResult[]> {
  // Two batches that lock their rows in the same order cannot deadlock.
  const sorted = calls
    .map((call, index) => ({ ...call, index, name: nameOf(call.id) }))
    .sort((a, b) => Number(a.name > b.name) - Number(a.name < b.name))
  const { rows } = await via.query<SqlRow & { n: number }>(
    `select * from ${schema}.unavez_apply($1, $2, $3, $4, $5, $6, $7, $8)`,
    [
      sorted.map(({ id }) => packKey(id.key)),
      sorted.map(({ id }) => id.tenant),
      sorted.map(({ expected }) => expected),
      sorted.map(({ write }) => write?.revision),
      sorted.map(({ write }) => write?.open),
      sorted.map(({ write }) => write?.claimedAt),
      sorted.map(({ write }) => write?.lifetime),
      sorted.map(({ write }) => write?.body),
    ],
  )
  const now = Number(rows.pop()?.written_at)
  const results = calls.map((): WriteResult => ({ written: true, now }))
  for (const row of rows) {
    const { id, index } = sorted[row.n - 1] as (typeof sorted)[number]
    results[index] = { written: false, now, row: row.body ? rowOf(row, id.key, id.tenant) : undefined }
  }
  return results
}

export async function applyOne(via: pg.Pool | pg.PoolClient, schema: string, call: Call): Promise<WriteResult> {
  const [result] = await apply(via, schema, [call])
  return result as WriteResult
}
