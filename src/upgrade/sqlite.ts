/** The SQL that takes SQLite's schemas 1 and 2, of versions 0.1.0 and 0.2.0, to today's. */
import { randomUUID } from 'node:crypto'

/** `indexes` makes those that schema 1 lacked. The state row is in the older form, so the rows are upgraded next. */
const from1 = (indexes: string): string => `alter table unavez_keys add column due_queue blob;
  alter table unavez_keys add column due_at integer;
  alter table unavez_keys add column tally text;
  alter table unavez_keys add column lookup integer;
  alter table unavez_keys add column more_lookups text;
  drop index unavez_keys_open;
  ${indexes}
  insert into unavez_keys (key, tenant, revision, open, claimed_at, written_at, expires_at, body)
  values (cast('state' as blob), char(1) || 'store', 1, 0, 0, 0, 140737488355328, cast('{"id":"${randomUUID()}"}' as blob));`

/** A process of 0.1.0 checks nothing before it writes or purges. Without its name for this column it can do neither. */
const FROM_2 = `drop index unavez_keys_expiry;
  alter table unavez_keys rename column expires_at to kept_until;
  create index unavez_keys_closed_expiry on unavez_keys (kept_until) where not open;`

export function sqliteUpgradeFrom(version: number, indexes: string, refile: string): string {
  return [from1(indexes), `${FROM_2}\ndrop trigger unavez_refile; ${refile}`].slice(version - 1).join('\n')
}
