import pg from 'pg'
import { messageOf } from '../../core/events.js'
import type { Store } from '../../core/storage/store.js'
import { type Answer, Batcher, batched, SERVER_TIMEOUT_MS } from '../kit/batcher.js'
import { pageOf } from '../kit/paging.js'
import { listClauses, rowOf, type SqlRow } from '../kit/sql.js'
import { apply, applyOne } from './apply.js'
import { prepareDatabase } from './schema.js'
import { begin, type PostgresClient } from './transaction.js'

export { postgresMigrations } from './schema.js'
export type { PostgresClient } from './transaction.js'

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
  const endPools = (): Promise<unknown> =>
    Promise.all([batches, chores, users].map((pool) => pool === source || pool.ending || pool.end()))
  const schema = await prepare(users, chores, options.migrate ?? true).catch(async (error) => {
    await endPools()
    throw new Error(`Cannot open the PostgreSQL store: ${messageOf(error)}`, { cause: error })
  })
  const table = `${schema}.unavez_keys`
  const writing = standbyWatch(chores)

  const batcher = new Batcher(2, async (calls): Promise<Answer[]> => {
    try {
      return await writing(() => apply(batches, schema, calls))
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
        rows.filter((row) => row.key).map((row) => ({ row: rowOf(row), at: Number(row.claimed_at) })),
        query.limit,
      )
    },
    async purge(limit) {
      const expired = `select ctid from ${table} where expires_at <= ${NOW} order by expires_at limit $1 for update skip locked`
      return (
        (await writing(() => chores.query(`delete from ${table} where ctid = any (array(${expired}))`, [limit])))
          .rowCount ?? 0
      )
    },
    begin: () => begin(users, schema),
    async close() {
      await batcher.idle()
      await endPools()
    },
  }
}

/** An idle connection that breaks is dropped by the pool; unheard, its error would end the process. */
function quiet(pool: pg.Pool): pg.Pool {
  return pool.on('error', () => {})
}

async function prepare(users: pg.Pool, own: pg.Pool, migrate: boolean): Promise<string> {
  const client = await users.connect()
  client.on('error', () => {})
  // Closed rather than returned, in case a failed migration left its transaction open.
  const schema = await prepareDatabase(client, migrate).finally(() => client.release(true))
  await own.query(`select from ${schema}.unavez_keys limit 0`).catch((error) => {
    throw new Error(
      `${messageOf(error)}. The store's own connections take the pool's settings, but not its 'connect' listeners`,
    )
  })
  return schema
}

/**
 * A commit that waits for a missing standby outlives its connection, and each new write would take one more of the
 * server's. So after a timeout, nothing is sent while such commits are waiting.
 */
function standbyWatch(pool: pg.Pool): <T>(write: () => Promise<T>) => Promise<T> {
  const stuck = `select from pg_stat_activity
    where wait_event = 'SyncRep' and query like '%.unavez\\_%' and query_start < now() - interval '1 s' limit 1`
  let suspect = false
  return async (write) => {
    if (suspect && (await pool.query(stuck)).rowCount)
      throw new Error('PostgreSQL is waiting for a synchronous standby')
    suspect = false
    return write().catch((error) => {
      suspect ||= !(error instanceof pg.DatabaseError)
      throw error
    })
  }
}
