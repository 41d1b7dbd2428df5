/** Work that outlasts its timeout goes on. Whatever it sends then must not follow the rollback, and commit by itself. */
import { execFileSync } from 'node:child_process'
import { randomUUID } from 'node:crypto'
import { writeFile } from 'node:fs/promises'
import { join } from 'node:path'
import { drizzle } from 'drizzle-orm/node-postgres'
import * as kysely from 'kysely'
import * as oldKysely from 'kysely0.27'
import pg from 'pg'
import postgres from 'postgres'
import oldPostgres from 'postgres3'
import { withDrizzle, withKysely, withPostgresJs } from 'unavez/orm'
import { openPostgres } from 'unavez/postgres'
import { beforeAll, describe, expect, onTestFinished, test } from 'vitest'
import { sql, startPostgres } from '../../harness/postgres.js'
import { scratchFolder, until } from '../../harness/processes.js'
import { has } from '../../harness/programs.js'
import { initStore } from '../../harness/stores.js'
import { latch } from '../support/http.js'
import { LONG, quickOn } from '../support/long.js'
import { onceWith, settled } from '../support/once.js'
import { generatePrismaClient } from '../support/orms.js'

const insertOf = (key) => `insert into credits (key) values ('${key}')`
/** It waits inside the server until the work has timed out. */
const SLOW = 'select pg_advisory_xact_lock_shared(1)'

describe.skipIf(!has('postgres'))('after the timeout', () => {
  let url
  beforeAll(async () => {
    url = (await startPostgres()).url
    await initStore(url)
    await sql(url, 'create table credits (id serial primary key, key text)')
  })
  const rowsOf = async (key) => (await sql(url, 'select from credits where key = $1', [key])).length

  async function joined(wrap, client, end, options?) {
    const store = await wrap(await openPostgres(url), client, options)
    onTestFinished(() => Promise.all([store.close(), end()]))
    return store
  }

  /** Runs `work` until its key is free, lets it go on, and counts the rows that it leaves. */
  async function rowsLeftBy(store, work, lock = 'select pg_advisory_lock(1)') {
    const [{ once, info }, key, timedOut] = [
      onceWith({ store, transaction: true, timeout: 300 }),
      randomUUID(),
      latch(),
    ]
    const holder = new pg.Client(url)
    await holder.connect()
    await holder.query(lock)
    let runs = 0
    const first = settled(once(key, {}, ({ transaction }) => ++runs && work(transaction, key, timedOut)))
    await until('it is released', async () => (await info(key))?.state === 'released').finally(() => holder.end())
    timedOut.open()
    await first
    expect(runs).toBe(1)
    const busy =
      "select from pg_stat_activity where backend_type = 'client backend' and query ~ '^(insert into|INSERT)'"
    await until('no insert is under way', async () => (await sql(url, `${busy} and state <> 'idle'`)).length === 0)
    return rowsOf(key)
  }

  describe.each([
    ['0.28', kysely],
    ['0.27', oldKysely],
  ])('Kysely %s', (version, { Kysely, PostgresDialect, CompiledQuery }) => {
    const raw = (trx, text) => trx.executeQuery(CompiledQuery.raw(text))
    const insert = (trx, key) => trx.insertInto('credits').values({ key }).execute()

    test.each([
      ['is compiled already', (trx, key, timedOut) => timedOut.then(() => raw(trx, insertOf(key)))],
      ['goes without plug-ins', (trx, key, timedOut) => timedOut.then(() => insert(trx.withoutPlugins(), key))],
      ['waits behind a slow one', (trx, key) => Promise.all([raw(trx, SLOW), insert(trx, key)])],
    ])('sends no query that %s', quickOn(['0.28'], version), async (_how, late) => {
      const db = new Kysely({ dialect: new PostgresDialect({ pool: new pg.Pool({ connectionString: url }) }) })
      const store = await joined(withKysely, db, () => db.destroy(), { poolSize: 10 })
      expect(await rowsLeftBy(store, (trx, ...rest) => insert(trx, rest[0]).then(() => late(trx, ...rest)))).toBe(0)
    })
  })

  describe.each([
    ['4', postgres],
    ['3', oldPostgres],
  ])('postgres.js %s', (version, connect) => {
    function store() {
      const client = connect(url, { max: 1, onnotice() {} })
      return joined(withPostgresJs, client, () => client.end())
    }

    test('sends no query from a file that was slow to read', async () => {
      const file = join(scratchFolder(), 'credit.sql')
      execFileSync('mkfifo', [file])
      async function work(tx, key, timedOut) {
        await tx.unsafe(insertOf(key))
        await Promise.all([tx.file(file), timedOut.then(() => writeFile(file, insertOf(key)))])
      }
      expect(await rowsLeftBy(await store(), work)).toBe(0)
    })

    test(
      'sends no query that is a savepoint of its own, and waits behind a slow one',
      quickOn(['4'], version),
      async () => {
        const work = (tx, key) =>
          Promise.all([tx.unsafe(SLOW).execute(), tx.savepoint`insert into credits (key) values (${key})`])
        expect(await rowsLeftBy(await store(), work)).toBe(0)
      },
    )

    test('has sent both kinds of query if they came in time', async () => {
      const [file, key] = [join(scratchFolder(), 'credit.sql'), randomUUID()]
      await writeFile(file, 'insert into credits (key) values ($1)')
      await onceWith({ store: await store(), transaction: true }).once(key, {}, async ({ transaction }) => {
        await transaction.file(file, [key])
        await transaction.savepoint`insert into credits (key) values (${key})`
      })
      expect(await rowsOf(key)).toBe(2)
    })
  })

  test("Drizzle sends no commit into the next operation's transaction", async () => {
    const db = drizzle(new pg.Pool({ connectionString: url, max: 1 }))
    const [store, key] = [await joined(withDrizzle, db, () => db.$client.end()), randomUUID()]
    const { once } = onceWith({ store, transaction: true })
    const kept = []
    await once('earlier', {}, ({ transaction }) => kept.push(transaction))
    await once(key, {}, async ({ transaction }) => {
      await transaction.execute(insertOf(key))
      for (const text of ['commit', 'rollback']) await settled(kept[0].execute(text))
    })
    expect(await rowsOf(key)).toBe(1)
  })

  test('Prisma does not send the rest of an operation of several statements', LONG, async () => {
    await generatePrismaClient()
    const app = await (await import('../fixtures/orm/prisma.ts')).open(url)
    onTestFinished(app.close)
    // With nothing to update, an upsert reads first, and the lock holds up that read.
    const upsert = (tx, key) => tx.credit.upsert({ where: { id: -1 }, create: { key }, update: {} })
    expect(await rowsLeftBy(app.store, upsert, 'begin; lock table credits')).toBe(0)
  })
})
