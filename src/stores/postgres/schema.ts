import type { PoolClient, QueryResultRow } from 'pg'
import { messageOf } from '../../engine/events.js'
import { checkSchemaVersion, NoStoreError } from '../kit/index.js'
import { OWN_TYPES } from './connections.js'
import { VERSION_1 } from './version-1.js'
import { VERSION_2 } from './version-2.js'
import { VERSION_3 } from './version-3.js'

/** The schema's version is its number of migrations. Add to the end; never edit. */
const MIGRATIONS: readonly string[] = [VERSION_1, VERSION_2, VERSION_3]

const VERSIONS = 'create table if not exists unavez_migrations (version int primary key);'

/**
 * The SQL that takes the schema from version `from` to the current one, for your own migration tool. Run it in one
 * transaction, then open the store with `migrate: false`.
 */
export function postgresMigrations(from = 0): string {
  const steps = MIGRATIONS.map((sql, index) => `${sql}\ninsert into unavez_migrations values (${index + 1});`)
  return `${[VERSIONS, ...steps.slice(from)].join('\n\n')}\n`
}

export interface Leave {
  readonly create: boolean
  readonly migrate: boolean
  /** Whether the server may run with `fsync = off`. */
  readonly skipSync: boolean
}

/** Refuses a server that could lose a key, and brings the schema up to date. Returns the schema's quoted name. */
export async function prepareDatabase(client: PoolClient, may: Leave): Promise<string> {
  const server = await firstRow(
    client,
    `select pg_is_in_recovery() as replica, current_setting('fsync') as fsync,
            current_setting('transaction_read_only') as read_only, current_setting('server_encoding') as encoding`,
  )
  if (server.replica) throw new Error('it is a replica: connect to the primary')
  if (server.read_only === 'on') throw new Error('it is read-only: set default_transaction_read_only = off')
  if (!['UTF8', 'SQL_ASCII'].includes(server.encoding))
    throw new Error(`its encoding is ${server.encoding}, which cannot hold every tenant's name: use a UTF8 database`)
  if (server.fsync === 'off' && !may.skipSync) {
    throw new Error(
      'it runs with fsync = off and could forget keys: set fsync = on. ' +
        'If its storage keeps every commit by other means, as Neon does, say so with durability=vouched in the URL',
    )
  }

  let found = await installed(client)
  if (found.version < MIGRATIONS.length) {
    const { version } = found
    const byHand = `apply postgresMigrations(${version}), which "npx unavez migrations --from ${version}" prints`
    if (version === 0 && !may.migrate)
      throw new NoStoreError(`this database has no store in its search path: ${byHand}`)
    if (!may.migrate) throw new Error(`its schema has version ${version}: ${byHand}`)
    if (version === 0 && !may.create) throw new NoStoreError('this database has no store in its search path')
    await migrate(client).catch((cause) => {
      const advice =
        version === 0
          ? `Run "grant usage, create on schema SCHEMA to ROLE", or, as a role that may create tables, ${byHand}`
          : `As the role that owns the tables, run "npx unavez store init --store URL", or ${byHand}`
      throw new Error(`its schema could not be brought up from version ${version} (${messageOf(cause)}). ${advice}`, {
        cause,
      })
    })
    found = await installed(client)
  }
  checkSchemaVersion(found.version, MIGRATIONS.length)
  return found.schema
}

async function migrate(client: PoolClient): Promise<void> {
  // The lock is a transaction's, since a pooler does not keep a session's.
  await client.query(
    "begin isolation level read committed; select pg_advisory_xact_lock(hashtext('unavez_migrations'))",
  )
  const { version, schema } = await installed(client)
  if (schema) await client.query("select set_config('search_path', $1, true)", [schema])
  // While this waits for the table, as behind a backup, the payments of running processes wait behind it.
  await client.query("set local lock_timeout = '2s'; set local statement_timeout = 0")
  await client.query(postgresMigrations(version))
  await client.query('commit')
}

async function installed(client: PoolClient): Promise<{ version: number; schema: string }> {
  const { schema } = await firstRow(
    client,
    `select quote_ident(nspname) as schema from pg_class join pg_namespace on pg_namespace.oid = relnamespace
     where relname = 'unavez_migrations' and nspname = any (current_schemas(false))
     order by array_position(current_schemas(false), nspname) limit 1`,
  )
  if (!schema) return { version: 0, schema: '' }
  const { version } = await firstRow(
    client,
    `select coalesce(max(version), 0) as version from ${schema}.unavez_migrations`,
  )
  return { version, schema }
}

async function firstRow(client: PoolClient, text: string): Promise<QueryResultRow> {
  return (await client.query({ text, types: OWN_TYPES })).rows[0] ?? {}
}
