import '../../engine/bundled-require.js'
import { hash } from 'node:crypto'
import type pg from 'pg'
import { messageOf } from '../../engine/events.js'
import {
  cannotOpen,
  type DurableStore,
  listSelect,
  mayCreate,
  missingDriver,
  NoStoreError,
  type OpenOptions,
  SERVER_TIMEOUT_MS,
  type SqlRow,
  sqlPage,
  storeOn,
  type TallyCount,
  transactionsOn,
} from '../kit/index.js'
import { commitBatch } from './batch.js'
import { Connections, codeOf, quiet } from './connections.js'
import { postgresDialect } from './dialect.js'
import { isFailover, originReader } from './origin.js'
import { prepareDatabase, type SchemaPermissions, withAdvice } from './schema.js'
import { type PostgresClient, pgLender } from './transaction.js'

export { postgresMigrations } from './schema.js'
export type { PostgresClient } from './transaction.js'

export interface PostgresOptions extends OpenOptions {
  /** False if your own tool applies `postgresMigrations()`. Default true. */
  readonly migrate?: boolean
  /** `vouched` is your word that a server with `fsync = off` keeps every commit, as Neon does. Also a URL parameter. */
  readonly durability?: 'check' | 'vouched' | undefined
}

const NOW = 'floor(extract(epoch from statement_timestamp()) * 1000)::bigint'
/** A lock timeout or a deadlock: one row's trouble, not the server's. */
const CONTENTION = new Set(['55P03', '40P01'])
/** No such table, function, schema or database. */
const GONE = new Set(['42P01', '42883', '3F000', '3D000'])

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
): Promise<DurableStore<PostgresClient>> {
  // The pool hides its password from a spread.
  const config =
    typeof source === 'string' ? { connectionString: source } : { ...source.options, password: source.options.password }
  const may = {
    ...options,
    create: mayCreate(options),
    migrate: options.migrate ?? true,
    skipSync: durabilityOf(config.connectionString, options) === 'vouched',
  }
  const { Pool, DatabaseError } = await loadDriver()
  const users =
    typeof source === 'string' ? quiet(new Pool({ ...config, connectionTimeoutMillis: SERVER_TIMEOUT_MS })) : source
  const [batches, chores] = [new Connections(Pool, config, 2), new Connections(Pool, config, 3)]
  const endPools = (): Promise<unknown> =>
    Promise.all([batches.end(), chores.end(), users === source || users.ending || users.end()])
  const writing = standbyWatch(chores, DatabaseError)

  try {
    const schema = await prepare(users, chores, may)
    const isDirect = await batches.isDirect()
    const statement = isDirect ? 'unavez_batch' : undefined
    const table = `${schema}.unavez_keys`
    const dialect = postgresDialect(schema, async (text) => (await chores.query({ text })).rows)
    const readOrigin = originReader(chores, table)
    const store = await storeOn(
      {
        lanes: 2,
        isFailover,
        commit: (batch) =>
          writing(() => commitBatch(batch.alone ? chores : batches, schema, batch, statement)).catch(nameIfGone),
        origin: () => readOrigin().catch(nameIfGone),
        isContention: (error) => CONTENTION.has(codeOf(error)),
        async list(query) {
          const { text, values } = listSelect(table, query, NOW)
          // Planning takes longer than finding one id. A later page is of a common look-up, and needs its own plan.
          const isKept = isDirect && query.lookup !== undefined && query.after === undefined
          // The join brings the time even when no row is found.
          const { rows } = await chores.query<SqlRow & { now: number }>({
            ...(isKept && { name: `unavez_${hash('sha256', text, 'base64url')}` }),
            text: `select clock.now, found.*, kept_until as expires_at from (select ${NOW} as now) clock left join (${text}) found on true`,
            values,
          })
          return sqlPage(
            Number(rows[0]?.now),
            rows.filter((row) => row.key),
            query,
          )
        },
        async countTallies(times) {
          const claimedBy = times.map((_, index) => `count(*) filter (where claimed_at <= $${index + 1})`)
          const { rows } = await chores.query<Omit<TallyCount, 'claimedBy'> & { counts: string }>({
            text: `select tally, count(*), min(claimed_at) as "oldestClaim", json_build_array(${claimedBy}) as counts
                   from ${table} where tally is not null group by tally`,
            values: [...times],
          })
          return rows.map(({ counts, ...tally }) => ({ ...tally, claimedBy: JSON.parse(counts) }))
        },
        async purge(limit, until) {
          const expired = `select ctid from ${table} where not open and kept_until <= $2
            order by kept_until limit $1 for update skip locked`
          const purge = `with gone as (
              delete from ${table} where ctid = any (array(${expired})) returning key, tenant, more_lookups
            ), unfiled as (
              delete from ${schema}.unavez_lookups
              where (lookup, key, tenant) in (select unnest(more_lookups), key, tenant from gone)
            ) select count(*)::int from gone`
          return (await writing(() => chores.query({ text: purge, values: [limit, until] }))).rows[0]?.count
        },
        begin: transactionsOn(pgLender(users, users === source), dialect),
        close: async () => void (await endPools()),
      },
      options,
    )
    return Object.assign(store, { dialect })
  } catch (error) {
    await endPools()
    throw cannotOpen('the PostgreSQL store', withAdvice(error))
  }
}

async function loadDriver(): Promise<typeof pg> {
  try {
    return (await import('pg')).default
  } catch (error) {
    throw missingDriver('pg', error)
  }
}

function nameIfGone(error: unknown): never {
  throw GONE.has(codeOf(error)) ? new NoStoreError(messageOf(error)) : error
}

function durabilityOf(url: string | undefined, options: PostgresOptions): 'check' | 'vouched' {
  const durability = /[?&]durability=([^&#]*)/.exec(url ?? '')?.[1] ?? options.durability ?? 'check'
  if (durability === 'check' || durability === 'vouched') return durability
  throw new RangeError(`durability is ${durability}: write check or vouched`)
}

async function prepare(users: pg.Pool, own: Connections, may: SchemaPermissions): Promise<string> {
  const client = await users.connect()
  client.on('error', () => {})
  // The connection is closed rather than returned, in case a failed migration left its transaction open.
  const schema = await prepareDatabase(client, may).finally(() => client.release(true))
  // The plan is checked against the role's rights, and is not run.
  const text = `explain with purged as (delete from ${schema}.unavez_lookups) select from ${schema}.unavez_keys for update`
  await own.query({ text }).catch((cause) => {
    const advice = "The store's own connections take a pool's settings, but not its 'connect' listeners"
    throw Object.assign(new Error(`${messageOf(cause)}. ${advice}`, { cause }), { code: codeOf(cause) })
  })
  return schema
}

/**
 * A commit that waits for a missing standby outlives its connection, and each new write would take one more of the
 * server's. So after a timeout, nothing is sent while such commits are waiting.
 */
function standbyWatch(
  connections: Connections,
  ServerError: typeof pg.DatabaseError,
): <T>(write: () => Promise<T>) => Promise<T> {
  const stuck = `select from pg_stat_activity
    where wait_event = 'SyncRep' and query like '%.unavez\\_%' and query_start < now() - interval '1 s' limit 1`
  let suspect = false
  return async (write) => {
    if (suspect && (await connections.query({ text: stuck })).rowCount)
      throw new Error('PostgreSQL is waiting for a synchronous standby')
    suspect = false
    return write().catch((error) => {
      suspect ||= !(error instanceof ServerError)
      throw error
    })
  }
}
