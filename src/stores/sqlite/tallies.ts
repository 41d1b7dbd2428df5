/**
 * SQLite works in this process, where counting a million index entries would hold up payments. So triggers keep the
 * number of rows for each tally and span of claim times. There are long spans and short ones, so that the rows claimed
 * by any time are a few numbers of each kind, and the entries of one short span.
 */

import type { TallyCount } from '../kit/index.js'
import { type Connection, prepareTransactions, prepareValue } from './connection.js'

/** A span is the claim times that are equal without their last bits: about five hours, or one minute. */
const BITS = { long: 24, short: 16 } as const

function recount(row: 'old' | 'new', change: number): string {
  const statements = Object.values(BITS).map(
    (bits) => `insert into unavez_tallies
      select ${bits}, ${row}.tally, ${row}.claimed_at >> ${bits}, ${change} where ${row}.tally is not null
      on conflict do update set count = count + excluded.count;
      delete from unavez_tallies
      where bits = ${bits} and tally = ${row}.tally and span = ${row}.claimed_at >> ${bits} and count = 0;`,
  )
  return statements.join('\n')
}

/** No trigger runs for an insert, or for an update that does not name the tally. */
export const TALLY_SCHEMA = `create index unavez_keys_tally on unavez_keys (tally, claimed_at) where tally is not null;
  create table unavez_tallies (
    bits integer, tally text, span integer, count integer not null, primary key (bits, tally, span)
  ) strict, without rowid;
  create trigger unavez_retally after update of tally on unavez_keys begin ${recount('new', 1)} ${recount('old', -1)} end;
  create trigger unavez_untally after delete on unavez_keys when old.tally is not null begin ${recount('old', -1)} end;`

export function prepareCount(db: Connection): (times: readonly number[]) => TallyCount[] {
  const totals = db.prepare<Omit<TallyCount, 'claimedBy'>>(
    `select tally, sum(count) as count,
            (select min(claimed_at) from unavez_keys where tally = unavez_tallies.tally) as oldestClaim
     from unavez_tallies where bits = ${BITS.long} group by tally`,
  )
  const spans = (bits: number, from: string): string =>
    `select total(count) from unavez_tallies
     where bits = ${bits} and tally = :tally and span >= ${from} and span < :time >> ${bits}`
  const claimedBy = prepareValue<number>(
    db,
    `select (${spans(BITS.long, '0')})
            + (${spans(BITS.short, `:time >> ${BITS.long} << ${BITS.long - BITS.short}`)})
            + (select count(*) from unavez_keys
               where tally = :tally and claimed_at between :time >> ${BITS.short} << ${BITS.short} and :time)`,
  )
  const transact = prepareTransactions(db)
  return (times) =>
    transact('deferred', () =>
      totals.all().map((total) => ({
        ...total,
        claimedBy: times.map((time) => claimedBy({ tally: total.tally, time })),
      })),
    )
}
