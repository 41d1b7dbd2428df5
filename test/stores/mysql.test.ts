import { randomUUID } from 'node:crypto'
import { existsSync } from 'node:fs'
import { sql as drizzleSql } from 'drizzle-orm'
import { drizzle } from 'drizzle-orm/mysql2'
import { Kysely, MysqlDialect } from 'kysely'
import { createPool } from 'mysql2/promise'
import { afterAll, beforeAll, describe, expect, onTestFinished, test } from 'vitest'
import { backUp } from '../../harness/losses.js'
import { GALERA_LIBRARY, mysql, startGalera } from '../../harness/mysql.js'
import { cleanUp, until } from '../../harness/processes.js'
import { initStore, isInstalled, startStore } from '../../harness/stores.js'
import { createKeys, createOnce, openStore } from '../../src/index.js'
import { openMysql } from '../../src/stores/mysql/index.js'
import { withDrizzle, withKysely } from '../../src/stores/orm/index.js'
import { latch, silent } from '../support/http.js'
import { LONG } from '../support/long.js'
import { onceWith, settled } from '../support/once.js'
import { racers } from '../support/racers.js'
import { opened, row } from '../support/stores.js'

for (const kind of ['mysql', 'mariadb']) {
  describe.skipIf(!isInstalled(kind))(kind, LONG, () => {
    let started
    let url
    const asRoot = (text, values?) => mysql(started.servers[0].url, text, values)
    beforeAll(async () => {
      started = await startStore(kind)
      url = started.url
      await asRoot('create table transfers (name char(40) primary key, amount int)')
    })
    afterAll(cleanUp)

    async function changed(change, undo) {
      await asRoot(change)
      onTestFinished(() => asRoot(undo))
    }
    function poolOf(options = {}) {
      const pool = createPool({ uri: url, ...options })
      onTestFinished(() => pool.end())
      return pool
    }

    test('a server that could lose a commit is refused, unless it is vouched for', async () => {
      await changed('set global innodb_flush_log_at_trx_commit = 2', 'set global innodb_flush_log_at_trx_commit = 1')
      await expect(openStore(url)).rejects.toThrow(/innodb_flush_log_at_trx_commit = 2.*durability=vouched/)
      await expect(openStore(`${url}?durability=trust`)).rejects.toThrow(/durability is trust/)
      expect(await (await opened(`${url}?durability=vouched`)).insert(row(randomUUID()))).toMatchObject({
        written: true,
      })
    })

    test.runIf(kind === 'mysql')('a binary log that is not synced is refused', async () => {
      await changed('set global sync_binlog = 0', 'set global sync_binlog = 1')
      await expect(openStore(url)).rejects.toThrow(/sync_binlog = 0/)
    })

    test('a table of another engine, a newer schema and a URL without a database are refused', async () => {
      await expect(openStore(url.replace('payments', ''))).rejects.toThrow(/names no database/)
      await changed('insert into unavez_migrations values (9)', 'delete from unavez_migrations where version = 9')
      await expect(openStore(url)).rejects.toThrow(/version 9.*upgrade unavez/)
      await changed('alter table unavez_migrations engine = MyISAM', 'alter table unavez_migrations engine = InnoDB')
      await expect(openStore(url)).rejects.toThrow(/alter table unavez_migrations engine = InnoDB/)
    })

    test('of two processes that race for many keys, one wins each, in any SQL mode', async () => {
      await changed("set global sql_mode = 'ANSI,NO_BACKSLASH_ESCAPES'", 'set global sql_mode = default')
      expect(await racers([await opened(url), await opened(url)])).toEqual({ inserts: 300, swaps: 300, misled: 0 })
    })

    test('a locked row fails no other call of its batch', async () => {
      const [store, locked, holder] = [await opened(url), row('locked'), await poolOf().getConnection()]
      await store.insert(locked)
      await holder.query('begin')
      await holder.query("select 1 from unavez_keys where id = concat('locked', x'00', 't') for update")
      const [stuck, other] = await Promise.allSettled([store.swap(locked, 1), store.insert(row('other'))])
      holder.destroy()
      expect({ stuck: stuck.status, other }).toMatchObject({ stuck: 'rejected', other: { value: { written: true } } })
    })

    test('a replica that has not caught up is not taken for a loss', async () => {
      const store = await opened(url)
      const goBack = await backUp(started)
      await store.insert(row('late'))
      await asRoot('set global read_only = 1')
      await asRoot('create table ahead like unavez_keys; insert into ahead select * from unavez_keys')
      await goBack()
      await expect(store.insert(row('late'))).rejects.toThrow(/read-only/)
      await asRoot('drop table unavez_keys; rename table ahead to unavez_keys; set global read_only = 0')
      expect(await until('it serves', () => store.insert(row('late')))).toMatchObject({ written: false })
    })

    describe("in the user's transaction", () => {
      const count = async (key) => (await asRoot('select 1 from transfers where name = ?', [key])).length
      const transfer = ({ transaction, key }) => transaction.execute('insert into transfers values (?, 0)', [key])
      const outcomeOf = (call) => call.catch((error) => error.code ?? error.message)
      function onceOn(store, options = {}) {
        const once = createOnce({ store, tenant: 'queue', transaction: true, logger: silent, ...options })
        onTestFinished(() => once.close())
        return once
      }
      async function storeOn(pool) {
        const store = await openMysql(pool, { logger: silent })
        onTestFinished(() => store.close())
        return store
      }

      const lenders = {
        'a URL': async () => [await opened(url), transfer],
        'a pool that reads rows in its own way': async () => [
          await storeOn(poolOf({ rowsAsArray: true, bigNumberStrings: true, supportBigNumbers: true })),
          transfer,
        ],
        Drizzle: async () => [
          await withDrizzle(await opened(url), drizzle(poolOf())),
          ({ transaction, key }) => transaction.execute(drizzleSql`insert into transfers values (${key}, 0)`),
        ],
        Kysely: async () => [
          await withKysely(await opened(url), new Kysely({ dialect: new MysqlDialect({ pool: poolOf().pool }) }), {
            poolSize: 10,
          }),
          ({ transaction, key }) => transaction.insertInto('transfers').values({ name: key }).execute(),
        ],
      }
      test.each(Object.keys(lenders))(
        'on %s, the effect and its outcome commit together or not at all',
        async (name) => {
          const [store, write] = await lenders[name]()
          const [once, key] = [onceOn(store, { lease: 600 }), randomUUID()]
          const failed = await outcomeOf(
            once(key, {}, (operation) => write(operation).then(() => Promise.reject(new Error('no')))),
          )
          const afterFailure = await count(key)
          const id = { tenant: 'queue', key }
          const paid = await once(
            key,
            {},
            async (operation) => {
              await write(operation)
              // A renewal changes the key's row after this transaction has taken its snapshot.
              const { revision } = (await store.get(id)).row
              await until('the lease is renewed', async () => (await store.get(id)).row.revision !== revision)
              return 'paid'
            },
            { labels: { order: key } },
          )
          const replay = await once(key, {}, () => 'again')
          const found = (await createKeys({ store, logger: silent }).list({ labels: { order: key } })).keys.length
          expect({ failed, afterFailure, paid, replay, found, rows: await count(key) }).toEqual({
            failed: 'no',
            afterFailure: 0,
            paid: 'paid',
            replay: 'paid',
            found: 1,
            rows: 1,
          })
        },
      )

      test.each([
        'sql_safe_updates = 1',
        'completion_type = 1',
        'completion_type = 2',
        'autocommit = 0',
        'sql_select_limit = 1',
        'max_join_size = 5',
        ...(kind === 'mariadb' ? ["sql_mode = 'ORACLE'"] : []),
      ])('with %s as the default of every session, keys are written, listed and purged', async (setting) => {
        const root = await poolOf({ uri: started.servers[0].url }).getConnection()
        const [name] = setting.split(' ')
        const [[{ usual }]] = await root.query(`select @@global.${name} as usual`)
        await root.query(`set global ${setting}`)
        onTestFinished(() =>
          root.query(`set global ${name} = ${/_(limit|size)$/.test(name) ? 'default' : '?'}`, [usual]),
        )

        const [store, tenant] = [await opened(url), `shop ${randomUUID()}`]
        const filed = (key, changes) => row(key, { tenant, lookups: [1, 2], ...changes })
        for (const key of 'abcdefgh') await store.insert(filed(key))
        for (const key of 'abc') await store.swap(filed(key, { revision: 2, lookups: [1, 3], lifetime: 0 }), 1)
        // This write is one statement, with no commit of its own, and follows one that had a commit.
        await store.insert(row(tenant))
        const [committed] = await root.query("select 1 from unavez_keys where id = concat(?, x'00', 't')", [tenant])
        while ((await store.purge(2)) === 2);
        const left = (await store.list({ tenant, limit: 9 })).rows.map(({ key }) => key).join('')
        const { stopped } = await store.status()
        expect({ left, committed: committed.length, stopped }).toEqual({ left: 'defgh', committed: 1 })

        // So low a bound makes the server refuse SHOW in the user's own sessions.
        if (name === 'max_join_size') return
        for (const [lender, lend] of Object.entries(lenders)) {
          // In Oracle mode, an ORM's own `begin` is no statement.
          if (name === 'sql_mode' && !lender.startsWith('a ')) continue
          const [joined, write] = await lend()
          const [once, key] = [onceOn(joined), randomUUID()]
          const call = (end) =>
            outcomeOf(once(key, {}, (operation) => write(operation).then(end), { labels: { order: key, shop: key } }))
          const outcomes = [await call(() => Promise.reject(new Error('no'))), await call(() => 'paid')]
          const [rows] = await root.query('select 1 from transfers where name = ?', [key])
          expect({ lender, outcomes, rows: rows.length }).toEqual({ lender, outcomes: ['no', 'paid'], rows: 1 })
        }
      })

      test.each(['commit', 'begin', 'create table other (id int)'])(
        '"%s" from the work commits nothing',
        async (text) => {
          const [once, key] = [onceOn(await opened(url)), randomUUID()]
          const outcome = await outcomeOf(
            once(key, {}, (operation) => transfer(operation).then(() => operation.transaction.query(text))),
          )
          expect({ outcome, rows: await count(key) }).toEqual({ outcome: 'ER_XAER_RMFAIL', rows: 0 })
        },
      )

      test('a query after the work has ended is refused', async () => {
        const [once, key] = [onceOn(await opened(url)), randomUUID()]
        const kept = []
        await once(key, {}, ({ transaction }) => kept.push(transaction))
        await expect(kept[0].query('select 1')).rejects.toThrow(/transaction has ended/)
      })

      test('work that swallows a deadlock commits nothing more', async () => {
        const [once, keys, ready] = [onceOn(await opened(url)), [randomUUID(), randomUUID()], [latch(), latch()]]
        await asRoot("insert into transfers values ('0', 0), ('1', 0)")
        const work = (me) => async (operation) => {
          const add = (name) =>
            operation.transaction.query('update transfers set amount = amount + 1 where name = ?', [name])
          await add(`${me}`)
          ready[me].open()
          await Promise.all(ready)
          await add(`${1 - me}`).catch(() => {})
          await transfer(operation).catch(() => {})
          return 'paid'
        }
        const outcomes = await Promise.all(keys.map((key, me) => outcomeOf(once(key, {}, work(me)))))
        const rows = await Promise.all(keys.map(count))
        expect({ paid: outcomes.map((one) => Number(one === 'paid')), all: rows[0] + rows[1] }).toEqual({
          paid: rows,
          all: 1,
        })
        expect(await Promise.all(keys.map((key) => outcomeOf(once(key, {}, () => 'paid'))))).toEqual(['paid', 'paid'])
      })

      test('a broken connection holds the key of work that has only ever written through another client', async () => {
        const [once, key] = [onceOn(await opened(url)), randomUUID()]
        await once(randomUUID(), {}, () => asRoot('select 1').then(() => 'paid'))
        let runs = 0
        async function mistaken({ transaction }) {
          runs++
          const [[{ id }]] = await transaction.query('select connection_id() as id')
          await asRoot(`kill ${id}`)
          await until('it is broken', () => transaction.query('select 1').then(() => false, Boolean))
        }
        await outcomeOf(once(key, {}, mistaken))
        await outcomeOf(once(key, {}, mistaken))
        expect({ runs }).toEqual({ runs: 1 })
      })

      test('a transaction that ended under the work does not commit, also with no key to write', async () => {
        const [store] = await lenders.Drizzle()
        const transaction = await store.begin()
        onTestFinished(() => transaction.rollback())
        // A deadlock ends it in the same way.
        await transaction.client.execute(drizzleSql`rollback`)
        await expect(transaction.commit()).rejects.toThrow(/SAVEPOINT unavez does not exist/)
      })

      test('an ORM on another database is refused', async () => {
        const elsewhere = drizzle(poolOf({ uri: started.servers[0].url.replace('payments', 'mysql') }))
        await expect(withDrizzle(await opened(url), elsewhere)).rejects.toThrow(/not connected to the store's database/)
      })
    })
  })
}

// Under CI, a missing package must fail the run.
describe.skipIf(!process.env.CI && !(isInstalled('mariadb') && existsSync(GALERA_LIBRARY)))('Galera', LONG, () => {
  afterAll(cleanUp)

  test("transaction: true says that XA is missing, and work without it or in an ORM's transaction runs", async () => {
    const { url } = await startGalera()
    await initStore(url)
    await mysql(url, 'create table transfers (name char(40) primary key)')
    const [store, pool] = [await opened(url), createPool({ uri: url })]
    onTestFinished(() => pool.end())
    const { once } = onceWith({ store })
    const error = await settled(once('a', {}, () => 'ran', { transaction: true }))
    expect(error).toBeInstanceOf(TypeError)
    expect(error.message).toMatch(/XA transactions, which Galera lacks/)
    expect(await once('a', {}, () => 'paid')).toBe('paid')

    const joined = onceWith({ store: await withDrizzle(store, drizzle(pool)), transaction: true })
    const transfer = async ({ transaction }) => void (await transaction.execute("insert into transfers values ('b')"))
    await joined.once('b', {}, transfer)
    await joined.once('b', {}, transfer)
    expect(await mysql(url, 'select name from transfers')).toEqual([{ name: 'b' }])
  })
})
