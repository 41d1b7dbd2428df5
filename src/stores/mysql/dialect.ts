/** The statements that the store runs in the user's transaction. They send and select only text. */
import { messageOf } from '../../engine/events.js'
import {
  type Committed,
  commitInRounds,
  OtherDatabaseError,
  type Query,
  type Rounds,
  type SqlDialect,
  type WriteResult,
} from '../kit/index.js'
import { type Found, glimpseOf, idOf, NOW, writer } from './keys.js'
import { Statements } from './statements.js'

/** A copy or a replica has the store's rows and its identity, but not its server. */
const WHICH_DATABASE = "select concat_ws(' ', @@hostname, @@port, @@server_id, @@datadir, database())"
const WRITES = "show session status where variable_name regexp '^Com_(insert|update|delete|replace|load)'"
const LAST_OF_WRITES = 'Com_update_multi'
const NO_SUCH_SAVEPOINT = /\b1305\b|SAVEPOINT unavez does not exist/
/** How an XA transaction refuses each statement after a deadlock. */
const ROLLED_BACK = /XAER_RMFAIL|XA_RB/

const textOf = async (rows: ReturnType<Query>): Promise<string> => (await rows).map(Object.values).join()

/** `ownQuery` runs on a connection of the store's own. */
export function mysqlDialect(ownQuery: Query, isMariadb: boolean): SqlDialect {
  return {
    survivesFailures: true,
    async check(query) {
      if ((await textOf(query(WHICH_DATABASE))) !== (await textOf(ownQuery(WHICH_DATABASE))))
        throw new OtherDatabaseError()
      // This fails if the ORM's user may not write keys.
      await query('update unavez_keys set revision = 0 where false limit 1')
      // With this setting MariaDB takes a renewal of the lease, which changes the key's row, for a conflict.
      const isStrict = /,ON$/.test(await textOf(query("show variables like 'innodb_snapshot_isolation'")))
      return { forbidsRenewal: isStrict }
    },
    async enter(query) {
      const writesBefore = await writeCounts(query)
      await query('savepoint unavez')
      const statements = new Statements()
      /** The savepoint ends with its transaction, after which each statement would commit by itself. */
      async function assertInside(): Promise<void> {
        await statements.answered()
        await query('release savepoint unavez')
        await query('savepoint unavez')
      }
      let hasSwapped = false
      return {
        send: (text, run) => statements.send(text, run),
        async hasWritten() {
          try {
            await assertInside()
          } catch (error) {
            if (NO_SUCH_SAVEPOINT.test(messageOf(error))) return refusesStatements(query)
            throw error
          }
          return statements.hasFailed || (await writeCounts(query)) !== writesBefore
        },
        async beforeCommit() {
          if (!hasSwapped) await assertInside()
          statements.assertNoFailure()
        },
        async swap(write, expected) {
          await assertInside()
          statements.assertNoFailure()
          hasSwapped = true
          // This write is not watched for loss: if the database loses it, it loses the work's own writes with it.
          const batch = { partition: 0, conditions: [], calls: [{ id: write, write, expected }] }
          return ((await commitInRounds(lockingRounds(query, isMariadb), batch)) as Committed).answers[0] as WriteResult
        },
      }
    },
  }
}

/** How many statements of each kind of write the session has run. Its `sql_select_limit` may cut the list into pages. */
async function writeCounts(query: Query, after = 'Com'): Promise<string> {
  const counts = (await query(`${WRITES} and variable_name > '${after}'`)).map(Object.values)
  const [last = LAST_OF_WRITES] = counts.at(-1) ?? []
  return last === LAST_OF_WRITES ? `${counts}` : `${counts},${await writeCounts(query, last)}`
}

/**
 * The savepoint is gone. An XA transaction has then been rolled back by a deadlock, and has taken nothing since. After
 * any other, the work may have committed, and a rollback proves nothing.
 */
function refusesStatements(query: Query): Promise<boolean> {
  return query('select 1 from unavez_keys where false').then(
    () => false,
    (error) => ROLLED_BACK.test(messageOf(error)) || Promise.reject(error),
  )
}

/** Only a read that locks sees the latest row at every isolation level. The write that follows cannot lose. */
function lockingRounds(query: Query, isMariadb: boolean): Rounds<Found> {
  const statementsFor = writer(isMariadb)
  return {
    async read(ids) {
      const found = await textOf(
        query(`select concat_ws(' ', hex(id), hex(unavez_keys.body), revision, claimed_at, written_at, expires_at,
          ifnull(standing, ''), ifnull(lookups, '')) from unavez_keys where id in (${ids.map(idOf)}) for update`),
      )
      const now = Number(await textOf(query(`select concat(${NOW})`)))
      if (!found) return { now, rows: [] }
      const [id = '', body = '', revision, claimed, written, expires, standing, lookups] = found.split(' ')
      const row = glimpseOf({
        id: Buffer.from(id, 'hex'),
        body: Buffer.from(body, 'hex'),
        revision: Number(revision),
        claimed_at: Number(claimed),
        written_at: Number(written),
        expires_at: Number(expires),
        standing: standing ? Number(standing) : null,
        lookups: lookups || null,
      })
      return { now, rows: [row] }
    },
    async write(changes) {
      for (const statement of statementsFor(changes)) await query(statement)
      return [true]
    },
  }
}
