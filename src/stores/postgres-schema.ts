import type { PoolClient } from 'pg'
import { checkSchemaVersion } from './schema-version.js'

/** The schema's version is its number of migrations. Add to the end; never edit. */
const MIGRATIONS: readonly string[] = [
  `create table unavez_keys (
  revision bigint not null,
  claimed_at bigint not null,
  written_at bigint not null,
  expires_at bigint not null,
  open boolean not null,
  key bytea not null,
  tenant text collate "C" not null,
  body bytea not null,
  primary key (key, tenant)
) with (autovacuum_vacuum_scale_factor = 0.02);
create index unavez_keys_open on unavez_keys (claimed_at, key, tenant) where open;
create index unavez_keys_expiry on unavez_keys (expires_at);
select set_config('search_path', quote_ident(current_schema()), true);

-- A batch of calls, in the order given. A null revision reads; a null expected revision inserts.
-- It returns a row for each call that did not write, and last a row with n = 0 whose written_at is the time.
-- In a function each statement sees the latest commits, and keeps its plan behind a transaction pooler.
create function unavez_apply(
  keys bytea[], tenants text[], expected bigint[], revisions bigint[],
  opens boolean[], claims bigint[], lifetimes bigint[], bodies bytea[]
) returns table (
  n int, revision bigint, open boolean, claimed_at bigint, written_at bigint, expires_at bigint, body bytea
) language plpgsql
set search_path from current set lock_timeout = '100ms' set enable_seqscan = off
as $$
declare
  at bigint := floor(extract(epoch from clock_timestamp()) * 1000);
begin
  if current_setting('synchronous_commit') in ('off', 'local') then
    perform set_config('synchronous_commit', 'on', true);
  end if;
  -- Copies are expanded in memory, so an element is found without walking the array.
  declare
    ks bytea[] := keys;
    ts text[] := tenants;
    bs bytea[] := bodies;
  begin
    for i in 1 .. cardinality(ks) loop
      if expected[i] is not null then
        update unavez_keys k
        set revision = revisions[i], open = opens[i], body = bs[i], written_at = at,
            claimed_at = coalesce(claims[i], at), expires_at = coalesce(claims[i], at) + lifetimes[i]
        where k.key = ks[i] and k.tenant = ts[i] and k.revision = expected[i];
        continue when found;
      elsif revisions[i] is not null then
        insert into unavez_keys
        values (revisions[i], coalesce(claims[i], at), at, coalesce(claims[i], at) + lifetimes[i],
                opens[i], ks[i], ts[i], bs[i])
        on conflict do nothing;
        continue when found;
      end if;
      n := i;
      select k.revision, k.open, k.claimed_at, k.written_at, k.expires_at, k.body
      into revision, open, claimed_at, written_at, expires_at, body
      from unavez_keys k where k.key = ks[i] and k.tenant = ts[i];
      return next;
    end loop;
  end;
  n := 0;
  written_at := at;
  body := null;
  return next;
end $$;`,
]

const VERSIONS = 'create table if not exists unavez_migrations (version int primary key);'

/**
 * The SQL that takes the schema from version `from` to the current one, for your own migration tool. Run it in one
 * transaction, then open the store with `migrate: false`.
 */
export function postgresMigrations(from = 0): string {
  const steps = MIGRATIONS.map((sql, index) => `${sql}\ninsert into unavez_migrations values (${index + 1});`)
  return `${[VERSIONS, ...steps.slice(from)].join('\n\n')}\n`
}

/** Refuses a server that could lose a key, and brings the schema up to date. Returns the schema's quoted name. */
export async function prepareDatabase(client: PoolClient, migrate: boolean): Promise<string> {
  const { rows } = await client.query(
    `select pg_is_in_recovery() as replica, current_setting('fsync') as fsync,
            current_setting('transaction_read_only') as read_only`,
  )
  if (rows[0].replica) throw new Error('it is a replica: connect to the primary')
  if (rows[0].read_only === 'on') throw new Error('it is read-only: set default_transaction_read_only = off')
  if (rows[0].fsync === 'off') throw new Error('it runs with fsync = off and could forget keys: set fsync = on')

  let found = await installed(client)
  if (found.version < MIGRATIONS.length) {
    if (!migrate) throw new Error(`its schema has version ${found.version}: apply postgresMigrations(${found.version})`)
    // A transaction's lock, since a pooler does not keep a session's.
    await client.query(
      "begin isolation level read committed; select pg_advisory_xact_lock(hashtext('unavez_migrations'))",
    )
    await client.query(postgresMigrations((await installed(client)).version))
    await client.query('commit')
    found = await installed(client)
  }
  checkSchemaVersion(found.version, MIGRATIONS.length)
  return found.schema
}

async function installed(client: PoolClient): Promise<{ version: number; schema: string }> {
  const { rows } = await client.query(
    `select quote_ident(nspname) as schema from pg_class join pg_namespace on pg_namespace.oid = relnamespace
     where relname = 'unavez_migrations' and nspname = any (current_schemas(false))
     order by array_position(current_schemas(false), nspname) limit 1`,
  )
  const schema: string | undefined = rows[0]?.schema
  if (!schema) return { version: 0, schema: '' }
  const versions = await client.query(`select coalesce(max(version), 0) as version from ${schema}.unavez_migrations`)
  return { version: versions.rows[0].version, schema }
}
