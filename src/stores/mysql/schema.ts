import {
  assertMayUpgrade,
  checkSchemaVersion,
  createIdentity,
  type Driver,
  mayCreate,
  mayForget,
  NoStoreError,
  type OpenOptions,
} from '../kit/index.js'
import type { Query } from './keys.js'

const VERSION = 2
const LEAST_PACKET = 16 * 1024 * 1024

/** `standing` is null for a closed row, and else 1 with a tally or 0 without. `replaces` serves only a swap's check. */
const TABLES = `create table if not exists unavez_keys (
    id varbinary(1531) primary key, revision bigint not null, replaces bigint,
    claimed_at bigint not null, written_at bigint not null, expires_at bigint not null,
    standing tinyint, tally varbinary(1000), due_queue varbinary(16), due_at bigint,
    lookup int, lookups varchar(400) character set ascii, body longblob not null,
    index expiry (expires_at), index open (standing, claimed_at, id, tally), index due (due_queue, due_at), index lookup (lookup)
  ) engine = InnoDB row_format = dynamic;
  create table if not exists unavez_lookups (lookup int, id varbinary(1531), primary key (lookup, id), index (id))
    engine = InnoDB row_format = dynamic;
  create table if not exists unavez_migrations (version int primary key) engine = InnoDB`

/** Refuses a server that could lose a commit. A setting that it does not have is no fault. */
export async function checkSettings(query: Query): Promise<void> {
  const names = "'innodb_flush_log_at_trx_commit', 'innodb_flush_method', 'log_bin', 'sync_binlog'"
  const rows = [
    ...(await query<object>(`show global variables where variable_name in (${names})`)),
    ...(await query<object>("show global status like 'Innodb_redo_log_enabled'")),
  ]
  const settings: Record<string, string> = Object.fromEntries(rows.map(Object.values))
  const refuse = (name: string, wanted: string): never => {
    throw mayForget(`${name} = ${settings[name]}`, wanted)
  }
  if (/^[02]$/.test(settings.innodb_flush_log_at_trx_commit ?? '')) refuse('innodb_flush_log_at_trx_commit', 'it to 1')
  // The binary log must be synced too: after a crash, MySQL rolls back each transaction that the log lacks.
  if (settings.log_bin === 'ON' && settings.sync_binlog !== '1') refuse('sync_binlog', 'it to 1')
  if (/^(no|little)sync$/.test(settings.innodb_flush_method ?? '')) refuse('innodb_flush_method', 'it to O_DIRECT')
  if (settings.Innodb_redo_log_enabled === 'OFF') refuse('Innodb_redo_log_enabled', 'it on, with ALTER INSTANCE')
}

/** MySQL creates no table inside a transaction. So each step is safe to repeat, and the version comes last. */
export async function prepareDatabase(query: Query, driver: Driver, options: OpenOptions): Promise<void> {
  const [server] = await query<{ name: string | null; packet: number }>(
    'select database() as name, @@max_allowed_packet as packet',
  )
  if (!server?.name) throw new Error('it names no database: write mysql://USER:PASSWORD@HOST/DATABASE')
  if (server.packet < LEAST_PACKET) throw new Error('its max_allowed_packet is too small: set it to 16M or more')
  const tables = await query<{ name: string; engine: string }>(
    `select table_name as name, engine as engine from information_schema.tables
     where table_schema = database() and table_name in ('unavez_keys', 'unavez_lookups', 'unavez_migrations')`,
  )
  const unsafe = tables.find(({ engine }) => engine !== 'InnoDB')
  if (unsafe) throw new Error(`its table could forget keys: run "alter table ${unsafe.name} engine = InnoDB"`)
  const [found] =
    tables.length < 3 ? [] : await query<{ version: number }>('select max(version) as version from unavez_migrations')
  const version = found?.version ?? 0
  checkSchemaVersion(version, VERSION)
  if (version === VERSION) return
  if (version > 0) assertMayUpgrade(options)
  else if (mayCreate(options)) await query(TABLES).then(() => createIdentity(driver))
  else throw new NoStoreError('this database has no store, or this user may not read its three tables')
  // Every version so far has these same tables. A higher number keeps an older unavez from starting on them.
  await query(`insert ignore into unavez_migrations values (${VERSION})`)
}

/**
 * MySQL keeps an identifier with its data, and MariaDB has none. Neither has one for a table: its id and its time of
 * creation change with OPTIMIZE TABLE. So a dump that is restored over its own database does not show.
 */
export async function originOf(query: Query): Promise<string | undefined> {
  const [found] = await query<{ server: string; name: string }>('select @@server_uuid as server, database() as name')
  return found && `server ${found.server}, database ${found.name}`
}
