/** The schema as it is today, in SQL. */
import { IS_TALLIED } from '../kit/index.js'

/** The error that undoes a batch whose conditions held at its start, but not at its end. */
export const NO_LONGER_MET = 'UV001'

const CALL_ARRAYS = `keys, tenants, revisions, expected_revisions, opens, claim_times, lifetimes, bodies, queues, delays,
      tallies, write_times, lookups, other_lookups, are_rough`
const CALL_COLUMNS = `key, tenant, revision, expected, open, claimed_at, lifetime, body, queue, delay,
      tally, written_at, lookup, more_lookups, is_rough`

/** An update that changes no indexed column writes to no index, so a rough time is rounded. */
const DUE_AT = 'now_ms + asked.delay - case when asked.is_rough then (now_ms + asked.delay) % 500 else 0 end'

export const TABLES = `create table unavez_keys (
  revision bigint not null,
  claimed_at bigint not null,
  written_at bigint not null,
  kept_until bigint not null,
  open boolean not null,
  key bytea not null,
  tenant text collate "C" not null,
  body bytea not null,
  due_queue bytea,
  due_at bigint,
  tally text collate "C",
  lookup integer,
  more_lookups integer[],
  primary key (key, tenant)
) with (autovacuum_vacuum_scale_factor = 0.02);
create index unavez_keys_closed_expiry on unavez_keys (kept_until) where not open;
create index unavez_keys_open_halves on unavez_keys (${IS_TALLIED}, claimed_at, key, tenant) where open;
create index unavez_keys_lookup on unavez_keys (lookup) where lookup is not null;
create index unavez_keys_due on unavez_keys (due_queue, due_at, key, tenant) where due_queue is not null;
create index unavez_keys_tally on unavez_keys (tally, claimed_at) where tally is not null;

-- A row's look-ups after its first.
create table unavez_lookups (lookup integer, key bytea, tenant text collate "C", primary key (lookup, key, tenant));

-- The store's identity. A table without this row has been emptied.
insert into unavez_keys (revision, claimed_at, written_at, kept_until, open, key, tenant, body)
values (1, 0, 0, 140737488355328, false, 'state', chr(1) || 'store',
        convert_to(json_build_object('identity', md5(random()::text || clock_timestamp()::text)::uuid)::text, 'UTF8'));`

export const BATCH_FUNCTION = `-- Applies a batch of calls, its inserts first, if each required row has a revision from its least to its most.
-- A call with no revision is a read, and one with no expected revision is an insert.
-- An array may be short of its last nulls. The call whose number is in witness is taken for a read if no call before it wrote.
-- It returns nothing if a condition fails. Otherwise it returns call 0 with the time in written_at, and then each call
-- that did not write, with the row that is there. A row that the answer has no room for comes without its body.
-- In a function each statement sees the latest commits, and keeps its plan behind a transaction pooler.
create function unavez_batch(
  required_keys bytea[], required_tenants text[], least_revisions bigint[], most_revisions bigint[],
  keys bytea[], tenants text[], revisions bigint[], expected_revisions bigint[], opens boolean[],
  claim_times bigint[], lifetimes bigint[], bodies bytea[], queues bytea[], delays bigint[], tallies text[],
  write_times bigint[], lookups bigint[], other_lookups text[], witness bigint default null,
  are_rough boolean[] default null
) returns table (
  call bigint, revision bigint, open boolean, claimed_at bigint, written_at bigint, expires_at bigint, body bytea
) language plpgsql
set search_path from current set lock_timeout = '100ms' set enable_seqscan = off set plan_cache_mode = force_generic_plan
as $$
#variable_conflict use_column
declare
  now_ms bigint := floor(date_part('epoch', clock_timestamp()) * 1000);
  room bigint := 4194304;
  unwritten bigint := 0;
  new_keys bytea[];
  new_tenants text[];
  next_new integer := 1;
  asked record;
  is_written boolean;
  filed integer[];
  wanted integer[];
begin
  for i in 1 .. cardinality(required_keys) loop
    perform from unavez_keys
    where key = required_keys[i] and tenant = required_tenants[i]
      and revision between least_revisions[i] and most_revisions[i];
    if not found then return; end if;
  end loop;
  if current_setting('synchronous_commit') in ('off', 'local') then
    perform set_config('synchronous_commit', 'on', true);
  end if;
  call := 0;
  written_at := now_ms;
  return next;

  -- Starting a statement costs more than a row, so one statement makes every insert. It returns them in their order.
  -- An update never waits for an insert, so batches that insert first, and are sorted, cannot deadlock.
  if cardinality(array_remove(revisions, null)) > cardinality(array_remove(expected_revisions, null)) then
    with inserted as (
      insert into unavez_keys (key, tenant, revision, open, body, written_at, claimed_at, kept_until, due_queue, due_at, tally,
                               lookup, more_lookups)
      select key, tenant, revision, open, body, coalesce(written_at, now_ms), coalesce(claimed_at, now_ms),
             coalesce(claimed_at, now_ms) + lifetime, queue, now_ms + delay, tally, lookup, more_lookups::integer[]
      from unnest(${CALL_ARRAYS})
      as calls (${CALL_COLUMNS})
      where revision is not null and expected is null
      on conflict do nothing
      returning key, tenant
    )
    select array_agg(key), array_agg(tenant) into new_keys, new_tenants from inserted;
  end if;

  for asked in
    select * from unnest(${CALL_ARRAYS})
    with ordinality as calls (${CALL_COLUMNS}, number)
  loop
    is_written := false;
    if asked.number = witness and unwritten = witness - 1 then
      null;
    elsif asked.expected is not null then
      -- An update cannot return what it replaced. A write with further look-ups reads the old ones first.
      if asked.more_lookups is not null then
        select more_lookups into filed from unavez_keys
        where key = asked.key and tenant = asked.tenant and revision = asked.expected;
      end if;
      update unavez_keys
      set revision = asked.revision, open = asked.open, body = asked.body, written_at = coalesce(asked.written_at, now_ms),
          claimed_at = coalesce(asked.claimed_at, now_ms), kept_until = coalesce(asked.claimed_at, now_ms) + asked.lifetime,
          due_queue = asked.queue, due_at = ${DUE_AT}, tally = asked.tally,
          lookup = asked.lookup, more_lookups = coalesce(asked.more_lookups::integer[], more_lookups)
      where key = asked.key and tenant = asked.tenant and revision = asked.expected
      returning more_lookups into wanted;
      is_written := found;
      -- Any other write has left them in the row, which seldom has any.
      if wanted is not null and asked.more_lookups is null then
        filed := wanted;
        wanted := '{}';
        update unavez_keys set more_lookups = null where key = asked.key and tenant = asked.tenant;
      end if;
      if wanted is not null and not filed <@ wanted then
        delete from unavez_lookups
        where lookup = any (filed) and lookup <> all (wanted) and key = asked.key and tenant = asked.tenant;
      end if;
      if wanted is not null and (filed is null or not wanted <@ filed) then
        insert into unavez_lookups select lookup, asked.key, asked.tenant from unnest(wanted) lookup
        where filed is null or lookup <> all (filed) on conflict do nothing;
      end if;
    elsif asked.revision is not null and asked.key = new_keys[next_new] and asked.tenant = new_tenants[next_new] then
      next_new := next_new + 1;
      is_written := true;
      if asked.more_lookups is not null then
        insert into unavez_lookups select unnest(asked.more_lookups::integer[]), asked.key, asked.tenant on conflict do nothing;
      end if;
    end if;
    continue when is_written;
    call := asked.number;
    unwritten := unwritten + 1;
    select revision, open, claimed_at, written_at, kept_until, case when room > 0 then body end
    into revision, open, claimed_at, written_at, expires_at, body
    from unavez_keys where key = asked.key and tenant = asked.tenant;
    room := room - coalesce(length(body), 0);
    return next;
  end loop;

  -- A write may have waited for the locks of a transaction that was emptying or restoring the table.
  if unwritten = cardinality(keys) then return; end if;
  for i in 1 .. cardinality(required_keys) loop
    perform from unavez_keys
    where key = required_keys[i] and tenant = required_tenants[i]
      and revision between least_revisions[i] and most_revisions[i];
    if not found then raise sqlstate '${NO_LONGER_MET}' using message = 'A row that the batch requires has changed'; end if;
  end loop;
end $$;`

export const GRANTS = `-- Hosts such as Supabase grant every new table to the roles that their data API gives to its callers. Those lose
-- their access. The functions run with their caller's rights, so they are of no use without the table.
do $$
declare
  its_role regrole;
begin
  revoke all on unavez_keys, unavez_lookups, unavez_migrations from public;
  for its_role in
    select oid from pg_roles
    where (rolname in ('anon', 'anonymous', 'web_anon', 'authenticated') or oid in (
        select roleid from pg_auth_members join pg_roles api on api.oid = member where api.rolname = 'authenticator'))
      and rolname <> current_user and oid <> (select relowner from pg_class where oid = 'unavez_keys'::regclass)
  loop
    execute format('revoke all on unavez_keys, unavez_lookups, unavez_migrations from %s', its_role);
    execute format('revoke all on function unavez_batch from %s', its_role);
  end loop;
  -- A role that could write or read keys before this migration can still do so.
  for its_role in
    select grantee from pg_class, aclexplode(relacl) where oid = 'unavez_keys'::regclass and privilege_type = 'INSERT'
  loop
    execute format('grant execute on function unavez_batch to %s', its_role);
    execute format('grant insert, delete on unavez_lookups to %s', its_role);
  end loop;
  for its_role in
    select grantee from pg_class, aclexplode(relacl) where oid = 'unavez_keys'::regclass and privilege_type = 'SELECT'
  loop
    execute format('grant select on unavez_lookups to %s', its_role);
  end loop;
end $$;`
