import type { PoolClient } from 'pg'
import { checkSchemaVersion } from '../kit/schema-version.js'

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

-- A batch of calls, in the order given. Each has eight numbers: the revision to write (null to read), the revision
-- expected (null to insert), open, the claim's time, the lifetime, and the lengths of its key, tenant and body in bytes.
-- It returns, in hex, the time, then for each call W (written), N (no row), L (later: no room), or R and the row that is there.
-- In a function each statement sees the latest commits, and keeps its plan behind a transaction pooler.
create function unavez_apply(numbers bigint[], bytes bytea) returns text language plpgsql
set search_path from current set lock_timeout = '100ms' set enable_seqscan = off
as $$
declare
  now_ms bigint := floor(date_part('epoch', clock_timestamp()) * 1000);
  answers text[] := array[encode(int8send(now_ms), 'hex')];
  at int := 1;
  its_key bytea;
  its_tenant text collate "C";
  its_body bytea;
  claim bigint;
  found_row bytea;
  size bigint := 0;
begin
  if current_setting('synchronous_commit') in ('off', 'local') then
    perform set_config('synchronous_commit', 'on', true);
  end if;
  for i in 1 .. cardinality(numbers) by 8 loop
    its_key := substr(bytes, at, numbers[i + 5]::int);
    its_tenant := convert_from(substr(bytes, at + numbers[i + 5]::int, numbers[i + 6]::int), 'UTF8');
    its_body := substr(bytes, at + (numbers[i + 5] + numbers[i + 6])::int, numbers[i + 7]::int);
    at := at + numbers[i + 5] + numbers[i + 6] + numbers[i + 7];
    claim := coalesce(numbers[i + 3], now_ms);
    if numbers[i + 1] is not null then
      update unavez_keys
      set revision = numbers[i], open = numbers[i + 2] = 1, body = its_body,
          claimed_at = claim, written_at = now_ms, expires_at = claim + numbers[i + 4]
      where key = its_key and tenant = its_tenant and revision = numbers[i + 1];
    elsif numbers[i] is not null then
      insert into unavez_keys
      values (numbers[i], claim, now_ms, claim + numbers[i + 4], numbers[i + 2] = 1, its_key, its_tenant, its_body)
      on conflict do nothing;
    end if;
    if numbers[i] is not null and found then
      answers := array_append(answers, '57');
    elsif size > 4194304 then
      answers := array_append(answers, '4c');
    else
      select 'R' || int8send(revision) || int8send(claimed_at) || int8send(written_at) || int8send(expires_at)
             || boolsend(open) || int4send(length(body)) || body
      into found_row from unavez_keys where key = its_key and tenant = its_tenant;
      size := size + coalesce(length(found_row), 0);
      answers := array_append(answers, encode(coalesce(found_row, 'N'), 'hex'));
    end if;
  end loop;
  return array_to_string(answers, '');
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
            current_setting('transaction_read_only') as read_only, current_setting('server_encoding') as encoding`,
  )
  if (rows[0].replica) throw new Error('it is a replica: connect to the primary')
  if (rows[0].read_only === 'on') throw new Error('it is read-only: set default_transaction_read_only = off')
  if (!['UTF8', 'SQL_ASCII'].includes(rows[0].encoding))
    throw new Error(`its encoding is ${rows[0].encoding}, which cannot hold every tenant's name: use a UTF8 database`)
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
