import pg from 'pg'
import { messageOf } from '../core/events.js'
import type { Store } from '../core/store.js'
import { type Answer, Batcher, batched, SERVER_TIMEOUT_MS } from './batcher.js'
import { pageOf } from './paging.js'
import { apply, applyOne } from './postgres-apply.js'
import { prepareDatabase } from './postgres-schema.js'
import { begin, type PostgresClient } from './postgres-transaction.js'
import { listClauses, rowOf, type SqlRow } from './sql.js'

export { postgresMigrations } from './postgres-schema.js'
export type { PostgresClient } from './postgres-transaction.js'

export interface PostgresOptions {
  /** False if your own tool applies `postgresMigrations()`. Default true. */
  readonly migrate?: boolean
}

const NOW = 'floor(extract(epoch from statement_timestamp()) * 1000)::bigint'
/** A lock timeout, a deadlock, a serialisation failure: one row's trouble, not the server's. */
const CONTENTION = new Set(['55P03', '40P01', '40001'])

/**
 * Keys in PostgreSQL, for any number of machines. A pool of yours serves `transaction: true` alone: the store opens
 * a few connections with the same settings, so that no lease renewal queues behind your queries.
 *
 * @example
 * const store = await openPostgres('postgres://localhost/payments')
 */
export async function openPostgres(
  source: string | pg.Pool,
  options: PostgresOptions = {},
): Promise<Store<PostgresClient>> {
  // The pool hides its password from a spread.
  const config =
    typeof source === 'string' ? { connectionString: source } : { ...source.options, password: source.options.password }
  const users =
    typeof source === 'string' ? quiet(new pg.Pool({ ...config, connectionTimeoutMillis: SERVER_TIMEOUT_MS })) : source
  const schema = await prepare(users, options.migrate ?? true).catch(async (error) => {
    if (users !== source) await users.end()
    throw new Error(`Cannot open the PostgreSQL store: ${messageOf(error)}`, { cause: error })
  })
  const ownPool = (max: number): pg.Pool =>
    quiet(
      new pg.Pool({
        ...config,
        min: 0,
        max,
        connectionTimeoutMillis: SERVER_TIMEOUT_MS,
        query_timeout: SERVER_TIMEOUT_MS,
      }),
    )
  const [batches, chores] = [ownPool(2), ownPool(3)]
  const table = `${schema}.unavez_keys`

  const batcher = new Batcher(2, async (calls): Promise<Answer[]> => {
    try {
      return await apply(batches, schema, calls)
    } catch (error) {
      if (calls.length === 1 || !CONTENTION.has((error as pg.DatabaseError).code ?? '')) throw error
      // One locked row must not fail its whole batch, nor hold up the next.
      return calls.map((call) => applyOne(chores, schema, call))
    }
  })

  return {
    ...batched((call) => batcher.submit(call)),
    async list(query) {
      const { text, values } = listClauses(query)
      const { rows } = await chores.query<SqlRow & { now: string }>(
        `select clock.now, found.* from (select ${NOW} as now) clock left join (select * from ${table} ${text}) found on true`,
        values,
      )
      return pageOf(
        Number(rows[0]?.now),
        rows.filter((row) => row.key).map((row) => rowOf(row)),
        query.limit,
      )
    },
    async purge(limit) {
      const expired = `select ctid from ${table} where expires_at <= ${NOW} order by expires_at limit $1 for update skip locked`
      return (await chores.query(`delete from ${table} where ctid = any (array(${expired}))`, [limit])).rowCount ?? 0
    },
    begin: () => begin(users, schema),
    async close() {
      await batcher.idle()
      await Promise.all([batches, chores, users].map((pool) => pool === source || pool.ending || pool.end()))
    },
  }
}

/** An idle connection that breaks is dropped by the pool; unheard, its error would end the process. */
function quiet(pool: pg.Pool): pg.Pool {
  return pool.on('error', () => {})
}

async function prepare(pool: pg.Pool, migrate: boolean): Promise<string> {
  const client = await pool.connect()
  client.on('error', () => {})
  try {
    return await prepareDatabase(client, migrate)
  } finally {
    // Closed rather than returned, in case a failed migration left its transaction open.
    client.release(true)
  }
}
