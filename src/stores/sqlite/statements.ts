import { asBuffer } from '../../model/bytes.js'
import {
  type Batch,
  type Call,
  type Committed,
  type Condition,
  listSelect,
  packKey,
  packQueue,
  type RowPage,
  type RowQuery,
  rowOf,
  type SqlRow,
  sqlPage,
  type TallyCount,
  type WriteResult,
} from '../kit/index.js'
import { type Connection, prepareTransactions, prepareValue } from './connection.js'
import { prepareCount } from './tallies.js'

/** A driver's work on one connection, done at once. */
export interface Statements {
  commit(batch: Batch): Committed | 'refused'
  list(query: RowQuery): RowPage
  countTallies(times: readonly number[]): TallyCount[]
  purge(limit: number, until: number): number
}

export function prepareStatements(db: Connection): Statements {
  const select = db.prepare<SqlRow>(
    'select key, revision, open, claimed_at, written_at, kept_until as expires_at, body from unavez_keys where key = ? and tenant = ?',
  )
  const selectIf = db.prepare('select 1 from unavez_keys where key = ? and tenant = ? and revision between ? and ?')
  const insert = db.prepare(
    `insert into unavez_keys (revision, open, claimed_at, written_at, kept_until, body, due_queue, due_at, lookup, key, tenant)
     values (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?) on conflict do nothing`,
  )
  const change = `revision = ?, open = ?, claimed_at = ?, written_at = ?, kept_until = ?, body = ?, due_queue = ?, due_at = ?,
     lookup = ? where key = ? and tenant = ? and revision = ?`
  // Most rows never have a tally or a second look-up, and this statement spares them the triggers.
  const updatePlain = db.prepare(`update unavez_keys set ${change} and tally is null and more_lookups is null`)
  const update = db.prepare(`update unavez_keys set tally = ?, more_lookups = ?, ${change}`)
  const addExtras = db.prepare('update unavez_keys set tally = ?, more_lookups = ? where key = ? and tenant = ?')
  const updateRevision = db.prepare('update unavez_keys set revision = ? where key = ? and tenant = ? and revision = ?')
  const purge = db.prepare(
    'delete from unavez_keys where rowid in (select rowid from unavez_keys where not open and kept_until <= ? limit ?)',
  )
  // This is SQLite's own clock, so it is the machine's whatever the application does to `Date`.
  const readClock = prepareValue<number>(db, "select cast(unixepoch('subsec') * 1000 as integer)")
  const transact = prepareTransactions(db)

  function holds({ id, least, most }: Condition): boolean {
    return selectIf.get(packKey(id.key), id.tenant, least, most) !== undefined
  }

  function apply({ id, write, expected, isWitness }: Call, now: number): WriteResult {
    const key = packKey(id.key)
    if (write && isWitness) {
      if (updateRevision.run(write.revision, key, id.tenant, expected).changes === 1) return { written: true, now }
    } else if (write) {
      const { revision, open, body, lifetime, due, lookups, tally = null, claimedAt = now, writtenAt = now } = write
      const [queue, dueAt] = due ? [packQueue(due.queue), now + due.inMs] : [null, null]
      const [expiresAt, lookup] = [claimedAt + lifetime, lookups?.[0] ?? null]
      const values = [revision, +open, claimedAt, writtenAt, expiresAt, body, queue, dueAt, lookup, key, id.tenant]
      const more = lookups && lookups.length > 1 ? JSON.stringify(lookups.slice(1)) : null
      if (expected !== undefined) {
        const isPlain = !tally && !more && updatePlain.run(...values, expected).changes === 1
        if (isPlain || update.run(tally, more, ...values, expected).changes === 1) return { written: true, now }
      } else if (insert.run(...values).changes === 1) {
        if (tally || more) addExtras.run(tally, more, key, id.tenant)
        return { written: true, now }
      }
    }
    const found = select.get(key, id.tenant)
    return { written: false, now, row: found && rowOf(withBuffers(found), id.key, id.tenant) }
  }

  function applyAll({ conditions, calls }: Batch): Committed | 'refused' {
    if (!conditions.every(holds)) return 'refused'
    const now = readClock()
    const answers: WriteResult[] = []
    for (const call of calls) {
      const isNeedless = call.isWitness && answers.length > 0 && !answers.some(({ written }) => written)
      answers.push(apply(isNeedless ? { id: call.id } : call, now))
    }
    return { now, answers }
  }

  return {
    commit: (batch) =>
      transact(batch.calls.some(({ write }) => write) ? 'immediate' : 'deferred', () => applyAll(batch)),
    list(query) {
      const now = readClock()
      const { text, values } = listSelect('unavez_keys', query, `${now}`)
      const named = Object.fromEntries(values.map((value, index) => [index + 1, value]))
      const found = db.prepare<SqlRow & { kept_until: number }>(text).all(named)
      return sqlPage(
        now,
        found.map((row) => withBuffers({ ...row, expires_at: row.kept_until })),
        query,
      )
    },
    countTallies: prepareCount(db),
    purge: (limit, until) => purge.run(until, limit).changes,
  }
}

/** `node:sqlite` gives a blob as a plain `Uint8Array`. */
function withBuffers(row: SqlRow): SqlRow {
  return { ...row, key: asBuffer(row.key), body: asBuffer(row.body) }
}
