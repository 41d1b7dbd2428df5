/** The first migration. Only processes of version 0.1.0 call its function, which stays for those that still run. */
export const VERSION_1 = `create table unavez_keys (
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
end $$;`
