/** The SQL that takes the tables of PostgreSQL's schemas 1 and 2, of versions 0.1.0 and 0.2.0, to today's. */
import { IS_TALLIED } from '../stores/kit/listing.js'

const FROM_1 = `alter table unavez_keys add column if not exists due_queue bytea, add column if not exists due_at bigint,
  add column if not exists tally text collate "C",
  add column if not exists lookup integer, add column if not exists more_lookups integer[];
create index if not exists unavez_keys_lookup on unavez_keys (lookup) where lookup is not null;
create index if not exists unavez_keys_due on unavez_keys (due_queue, due_at, key, tenant) where due_queue is not null;
create index if not exists unavez_keys_tally on unavez_keys (tally, claimed_at) where tally is not null;
create index if not exists unavez_keys_open_halves on unavez_keys (${IS_TALLIED}, claimed_at, key, tenant) where open;
drop index unavez_keys_open;
create table unavez_lookups (lookup integer, key bytea, tenant text collate "C", primary key (lookup, key, tenant));

-- The store's identity. Whichever process opens the store next upgrades its rows.
insert into unavez_keys (revision, claimed_at, written_at, expires_at, open, key, tenant, body)
values (1, 0, 0, 140737488355328, false, 'state', chr(1) || 'store',
        convert_to(json_build_object('id', md5(random()::text || clock_timestamp()::text)::uuid)::text, 'UTF8'));`

const FROM_2 = `-- Open rows never expire, so they leave the purge's index. It may be built beforehand, concurrently.
create index if not exists unavez_keys_closed_expiry on unavez_keys (expires_at) where not open;
drop index unavez_keys_expiry;

-- Today's function has other parameters, so this one would stay beside it.
drop function if exists unavez_batch;

-- A process of 0.1.0 checks nothing before it writes or purges. Without these two names it can do neither.
drop function if exists unavez_apply;
alter table unavez_keys rename column expires_at to kept_until;`

export function postgresUpgradeFrom(version: number): string[] {
  return [FROM_1, FROM_2].slice(version - 1)
}
