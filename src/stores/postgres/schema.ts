/** Opening: what the server must be, its schema's version, and what to do about each refusal. */
import type { PoolClient, QueryResultRow } from 'pg'
import { messageOf } from '../../engine/events.js'
import { postgresUpgradeFrom } from '../../upgrade/postgres.js'
import { assertMayUpgrade, checkSchemaVersion, NoStoreError, type OpenOptions } from '../kit/index.js'
import { codeOf, OWN_TYPES } from './connections.js'
import { BATCH_FUNCTION, GRANTS, TABLES } from './tables.js'

const VERSION = 3

const VERSIONS = 'create table if not exists unavez_migrations (version int primary key);'
/** What is made from here on goes beside the keys, and the function keeps this path. */
const BESIDE_THE_KEYS =
  "select set_config('search_path', relnamespace::regnamespace::text, true) from pg_class where oid = 'unavez_keys'::regclass;"

/**
 * The SQL that takes the schema from version `from` to the current one, for your own migration tool. Run it in one
 * transaction, then open the store with `migrate: false`.
 */
export function postgresMigrations(from = 0): string {
  if (from >= VERSION) return `${VERSIONS}\n`
  const tables = from === 0 ? [VERSIONS, TABLES, BESIDE_THE_KEYS] : [BESIDE_THE_KEYS, ...postgresUpgradeFrom(from)]
  const versions = `insert into unavez_migrations select generate_series(${from + 1}, ${VERSION});`
  return `${[...tables, BATCH_FUNCTION, GRANTS, versions].join('\n\n')}\n`
}

export interface SchemaPermissions extends OpenOptions {
  readonly create: boolean
  readonly migrate: boolean
  /** Whether the server may run with `fsync = off`. */
  readonly skipSync: boolean
}

/** Refuses a server that could lose a key, and brings the schema up to date. Returns the schema's quoted name. */
export async function prepareDatabase(client: PoolClient, may: SchemaPermissions): Promise<string> {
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
  if (found.version < VERSION) {
    const { version } = found
    const byHand = `apply postgresMigrations(${version}), which "npx unavez migrations --from ${version}" prints`
    if (version === 0 && !may.migrate)
      throw new NoStoreError(`this database has no store in its search path: ${byHand}`)
    if (!may.migrate) throw new Error(`its schema has version ${version}: ${byHand}`)
    if (version === 0 && !may.create) throw new NoStoreError('this database has no store in its search path')
    if (version > 0) assertMayUpgrade(may)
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
  checkSchemaVersion(found.version, VERSION)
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

const UNKNOWN_AUTHORITY = /^(SELF_SIGNED_CERT_IN_CHAIN|DEPTH_ZERO_SELF_SIGNED_CERT|UNABLE_TO_(GET_ISSUER|VERIFY_LEAF))/
const INSUFFICIENT_PRIVILEGE = '42501'

const NEEDED_GRANTS =
  'grant usage on schema SCHEMA to ROLE; grant select, insert, update, delete on unavez_keys, unavez_lookups to ROLE; ' +
  'grant select on unavez_migrations to ROLE'

/** Adds what to set or to grant to an error from opening, where the server's or the driver's words do not say. */
export function withAdvice(error: unknown): unknown {
  const advice = adviceFor(codeOf(error), messageOf(error))
  return advice ? new Error(`${messageOf(error)}. ${advice}`, { cause: error }) : error
}

function adviceFor(code: string, message: string): string | undefined {
  if (UNKNOWN_AUTHORITY.test(code)) {
    return (
      "Unlike psql, the driver checks the server's certificate under sslmode=require too. " +
      "Get your host's CA certificate, and put sslmode=verify-full&sslrootcert=/path/to/ca.pem in the URL"
    )
  }
  if (code === 'ERR_TLS_CERT_ALTNAME_INVALID') {
    return 'Connect by a name that the certificate has, or check only its CA, with uselibpqcompat=true&sslmode=verify-ca'
  }
  if (code === '28000' && /no encryption|SSL off/.test(message))
    return 'If it needs TLS, put sslmode=verify-full in the URL'
  return code === INSUFFICIENT_PRIVILEGE ? `As the role that owns the tables, run: ${NEEDED_GRANTS}` : undefined
}
