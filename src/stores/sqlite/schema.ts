import { sqliteUpgradeFrom } from '../../upgrade/sqlite.js'
import {
  assertMayUpgrade,
  checkSchemaVersion,
  IS_TALLIED,
  identityRow,
  NoStoreError,
  type OpenOptions,
  packKey,
} from '../kit/index.js'
import { type Connection, prepareTransactions, prepareValue } from './connection.js'
import { TALLY_SCHEMA } from './tallies.js'

const VERSION = 3

const KEYS_TABLE = `create table unavez_keys (
    key blob not null,
    tenant text not null,
    revision integer not null,
    open integer not null,
    claimed_at integer not null,
    written_at integer not null,
    kept_until integer not null,
    body blob not null,
    due_queue blob,
    due_at integer,
    tally text,
    lookup integer,
    more_lookups text
  ) strict;
  create unique index unavez_keys_id on unavez_keys (key, tenant);
  create index unavez_keys_closed_expiry on unavez_keys (kept_until) where not open;`

const OLD = 'select value from json_each(old.more_lookups)'
const NEW = 'select value from json_each(new.more_lookups)'
const unfile = (lookups: string): string =>
  `delete from unavez_lookups where lookup in (${lookups}) and key = old.key and tenant = old.tenant;`

/** It writes only the difference, since each step adds to a row's look-ups. */
const REFILE = `create trigger unavez_refile after update of more_lookups on unavez_keys when old.more_lookups is not new.more_lookups begin
    ${unfile(`${OLD} except ${NEW}`)}
    insert into unavez_lookups select value, new.key, new.tenant from (${NEW} except ${OLD});
  end;`

/** No trigger runs for an insert, or for an update that does not name `more_lookups`. */
const LOOKUP_SCHEMA = `create index unavez_keys_lookup on unavez_keys (lookup) where lookup is not null;
  create table unavez_lookups (lookup integer, key blob, tenant text, primary key (lookup, key, tenant)) strict, without rowid;
  ${REFILE}
  create trigger unavez_unfile after delete on unavez_keys when old.more_lookups is not null begin ${unfile(OLD)} end;`

/** What finds and counts keys without reading the others. */
const INDEXES = `create index unavez_keys_open_halves on unavez_keys (${IS_TALLIED}, claimed_at, key, tenant) where open;
  create index unavez_keys_due on unavez_keys (due_queue, due_at, key, tenant) where due_queue is not null;
  ${TALLY_SCHEMA}
  ${LOOKUP_SCHEMA}`

export function hasStore(db: Connection): boolean {
  return db.prepare("select 1 from sqlite_schema where name = 'unavez_keys'").get() !== undefined
}

/** It reads only, so a file that is not ours is left as it was. */
export function assertHasStore(db: Connection): void {
  if (!hasStore(db)) throw new NoStoreError('the file holds no store')
}

/** Creates the schema, or brings it up to date. */
export function migrate(db: Connection, options: OpenOptions): void {
  // The version is in a table, which a dump keeps, unlike `user_version`.
  db.exec('create table if not exists unavez_migrations (version integer primary key)')
  const version = prepareValue<number>(db, 'select coalesce(max(version), 0) from unavez_migrations')
  checkSchemaVersion(version(), VERSION)
  if (version() === VERSION) return
  if (version() > 0) assertMayUpgrade(options)
  prepareTransactions(db)('immediate', () => {
    // Another process may have held the lock first.
    const found = version()
    if (found === 0) create(db)
    else db.exec(sqliteUpgradeFrom(found, INDEXES, REFILE))
    db.exec(`insert or ignore into unavez_migrations values (${VERSION})`)
  })
}

function create(db: Connection): void {
  db.exec(KEYS_TABLE + INDEXES)
  const { key, tenant, revision, lifetime, body } = identityRow()
  db.prepare(
    `insert into unavez_keys (key, tenant, revision, open, claimed_at, written_at, kept_until, body)
     values (?, ?, ?, 0, 0, 0, ?, ?)`,
  ).run(packKey(key), tenant, revision, lifetime, body)
}
