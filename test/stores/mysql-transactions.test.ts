/** MySQL undoes only a statement that fails. The work must see what it would on PostgreSQL. */
import { randomUUID } from 'node:crypto'
import { sql as drizzleSql } from 'drizzle-orm'
import { char, mysqlTable } from 'drizzle-orm/mysql-core'
import { drizzle } from 'drizzle-orm/mysql2'
import * as kysely from 'kysely'
import * as oldKysely from 'kysely0.27'
import { createPool } from 'mysql2/promise'
import { createGuard, createKeys } from 'unavez'
import { idempotent } from 'unavez/fetch'
import { openMysql } from 'unavez/mysql'
import { withDrizzle, withKysely, withPrisma } from 'unavez/orm'
import { afterAll, beforeAll, describe, expect, onTestFinished, test } from 'vitest'
import { mysql } from '../../harness/mysql.js'
import { cleanUp } from '../../harness/processes.js'
import { isInstalled, startStore } from '../../harness/stores.js'
import { waysOn } from '../fixtures/orm/ways.js'
import { silent } from '../support/http.js'
import { quickOn } from '../support/long.js'
import { settled } from '../support/once.js'
import { ALL_DONE, besideSlowTenant } from '../support/orms.js'

const entries = mysqlTable('entries', { name: char({ length: 40 }) })
const creditOf = (key) => `insert into entries values ('${key}', 100)`
const DEBIT = "insert into entries values ('overdrawn', -100)"

async function all(stream) {
  const rows = []
  for await (const row of stream) rows.push(row)
  return rows
}

const onKysely = ({ Kysely, MysqlDialect, sql }) => ({
  join: (store, pool) =>
    withKysely(store, new Kysely({ dialect: new MysqlDialect({ pool: pool.pool }) }), { poolSize: 10 }),
  send: (trx, text) => sql.raw(text).execute(trx),
  stream: (trx, table) => all(trx.selectFrom(table).select('name').stream()),
  compiled: (trx) => trx.executeQuery(sql.raw(DEBIT).compile(trx)),
})

const CLIENTS = {
  query: { join: (store) => store, send: (transaction, text) => transaction.query(text) },
  execute: {
    join: (store) => store,
    // MySQL does not prepare the statements of savepoints.
    send: (transaction, sql) => transaction[sql.includes('savepoint') ? 'query' : 'execute']({ sql }),
  },
  Drizzle: {
    join: (store, pool) => withDrizzle(store, drizzle(pool)),
    send: async (tx, text) => tx.execute(text),
    stream: (tx, table) => all(tx.select({ name: drizzleSql`name` }).from(drizzleSql.raw(table)).iterator()),
    compiled: (tx) => tx.insert(entries).values({ name: null }).prepare().execute(),
  },
  Kysely: onKysely(kysely),
  'Kysely 0.27': onKysely(oldKysely),
}

for (const kind of ['mariadb', 'mysql']) {
  describe.skipIf(!isInstalled(kind))(`transactions on ${kind}`, quickOn(['mariadb'], kind), () => {
    let url
    let pool
    let own
    beforeAll(async () => {
      url = (await startStore(kind)).url
      await mysql(url, 'create table entries (name char(40) not null, amount int default 0 check (amount >= 0))')
      await mysql(url, "create table shops (name char(40)); insert into shops values ('a'), ('b')")
      pool = createPool({ uri: url })
      own = await openMysql(pool, { logger: silent })
    })
    afterAll(() => Promise.all([own.close(), pool.end()]).then(cleanUp))
    const rowsOf = async (key) => (await pool.query('select 1 from entries where name = ?', [key]))[0].length

    describe.each(Object.entries(CLIENTS))(
      'a statement that fails through %s',
      (name, { join, send, stream, compiled }) => {
        let store
        beforeAll(async () => {
          store = await join(own, pool)
        })

        /** What a route, `once` and a step each make of a credit that is followed by `then`. */
        async function endingsOf(then) {
          const ways = waysOn(store, { logger: silent })
          onTestFinished(() => ways.close())
          const endings = []
          for (const way of ['route', 'once', 'step']) {
            const key = randomUUID()
            const answer = await ways[way](key, (tx) => send(tx, creditOf(key)).then(() => then(tx, key))).catch(
              (error) => (error.retryable || /503/.test(error.message) ? 'try again' : error),
            )
            const { state } = await createKeys({ store }).get({ tenant: 'shop', key })
            endings.push({ answer, state, rows: await rowsOf(key) })
          }
          return endings
        }
        const NOTHING = Array(3).fill({ answer: 'try again', state: 'released', rows: 0 })
        const committed = (rows) => Array(3).fill({ answer: 'done', state: 'completed', rows })
        async function eachOf(tx, ...texts) {
          for (const text of texts) await settled(send(tx, text))
        }

        test.each([
          ['is caught', (tx) => eachOf(tx, DEBIT)],
          ['is no SQL', (tx) => eachOf(tx, 'debit 100')],
          ['is not awaited', (tx) => void settled(send(tx, DEBIT))],
          ['is followed by a commit', (tx) => eachOf(tx, DEBIT, 'commit')],
          ['is in a savepoint that is released', (tx) => eachOf(tx, 'savepoint a', DEBIT, 'release savepoint a')],
          ['comes before the savepoint', (tx) => eachOf(tx, DEBIT, 'savepoint a', 'rollback to savepoint a')],
          [
            'is sent together with the savepoint after it',
            (tx) => Promise.all([DEBIT, 'savepoint a', 'rollback to savepoint a'].map((text) => eachOf(tx, text))),
          ],
          ...(compiled ? [['was compiled beforehand', (tx) => settled(compiled(tx))]] : []),
          ...(stream ? [['is streamed', (tx) => settled(stream(tx, 'missing'))]] : []),
        ])('and %s commits nothing, and frees the key', async (_how, then) => {
          expect(await endingsOf(then)).toEqual(NOTHING)
        })

        test.each(['rollback to savepoint a', '/* undo */ ROLLBACK WORK\nTO savepoint a'])(
          'is taken back by %j',
          async (undo) => {
            expect(await endingsOf((tx, key) => eachOf(tx, 'savepoint a', DEBIT, undo, creditOf(key)))).toEqual(
              committed(2),
            )
          },
        )

        test.runIf(name === 'Drizzle')('is taken back with its nested transaction', async () => {
          const nested = (tx, key) => settled(tx.transaction((inner) => eachOf(inner, creditOf(key), DEBIT)))
          expect(await endingsOf(nested)).toEqual(committed(1))
        })

        test.runIf(stream)('is not confused with a stream that ends, and no stream starts after the work', async () => {
          const seen = []
          const read = async (tx) => void seen.push({ tx, rows: await stream(tx, 'shops') })
          expect(await endingsOf(read)).toEqual(committed(1))
          expect(seen[0].rows).toEqual([{ name: 'a' }, { name: 'b' }])
          await expect(stream(seen[0].tx, 'shops')).rejects.toThrow(/transaction has ended/)
        })

        test('and is answered with 422 gives 503, and the retry runs', async () => {
          const [guard, key] = [createGuard({ store, logger: silent }), randomUUID()]
          onTestFinished(() => guard.close())
          const transfer = idempotent(guard, { tenant: 'shop', transaction: true }, async (request) => {
            await send(guard.transactionOf(request), creditOf(key))
            const debit = send(guard.transactionOf(request), statuses.length === 0 ? DEBIT : 'select 1')
            return new Response(null, { status: await debit.then(() => 201).catch(() => 422) })
          })
          const [statuses, rows] = [[], []]
          while (statuses.length < 2) {
            const headers = { 'Idempotency-Key': key }
            statuses.push((await transfer(new Request('http://shop.test', { method: 'POST', headers }))).status)
            rows.push(await rowsOf(key))
          }
          expect({ statuses, rows }).toEqual({ statuses: [503, 201], rows: [0, 1] })
        })
      },
    )

    test.each([
      ["the application's pool", () => own, CLIENTS.query],
      ["the store's own pool", () => opened(), CLIENTS.query],
      ['Drizzle', () => withDrizzle(own, drizzle(pool)), CLIENTS.Drizzle],
      ['Drizzle on a pool of callbacks', () => withDrizzle(own, drizzle(pool.pool)), CLIENTS.Drizzle],
      ['Kysely', () => CLIENTS.Kysely.join(own, pool), CLIENTS.Kysely],
    ])("with %s, one tenant's slow transactions leave room for another tenant's", async (_how, storeOf, { send }) => {
      const { key, answers } = await besideSlowTenant(await storeOf(), (key, tx) => send(tx, creditOf(key)))
      expect({ answers, rows: await rowsOf(key) }).toEqual({ answers: ALL_DONE, rows: 15 })
    })

    async function opened() {
      const store = await openMysql(url, { logger: silent })
      onTestFinished(() => store.close())
      return store
    }

    test('a statement that fails would go unseen under Prisma, which is refused', async () => {
      await expect(withPrisma(own, { async $transaction() {} })).rejects.toThrow(/withPrisma needs a PostgreSQL store/)
    })
  })
}
