/** The third migration: open rows never expire, so they leave the purge's index. It may be built beforehand, concurrently. */
export const VERSION_3 = `select set_config('search_path', relnamespace::regnamespace::text, true) from pg_class where oid = 'unavez_keys'::regclass;
create index if not exists unavez_keys_closed_expiry on unavez_keys (expires_at) where not open;
drop index unavez_keys_expiry;`
