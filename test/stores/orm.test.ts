import { randomUUID } from 'node:crypto'
import { readFileSync } from 'node:fs'
import { setTimeout as sleep } from 'node:timers/promises'
import pg from 'pg'
import { createKeys, openMemory } from 'unavez'
import { withDrizzle, withKysely, withPostgresJs, withPrisma } from 'unavez/orm'
import { openPostgres } from 'unavez/postgres'
import { afterAll, beforeAll, describe, expect, onTestFinished, test } from 'vitest'
import { sql, startPgBouncer, startPostgres } from '../../harness/postgres.js'
import { Process, ROOT, until } from '../../harness/processes.js'
import { has } from '../../harness/programs.js'
import { waysOn } from '../fixtures/orm/ways.js'
import { latch, run, silent } from '../support/http.js'
import { quickOn } from '../support/long.js'
import { failing, settled } from '../support/once.js'
import { ALL_DONE, besideSlowTenant, generatePrismaClient } from '../support/orms.js'

const IN_THE_MANUAL = ['drizzle', 'kysely', 'prisma', 'postgres-js']
const ORMS = [...IN_THE_MANUAL, 'drizzle-postgres-js']
const WAYS = ['route', 'once', 'step']

/** The commit of a key that ends in "during" waits, inside the server, for as long as a test holds lock 1. */
const SCHEMA = `create table credits (id serial, key text);
  create function wait_at_commit() returns trigger language plpgsql
  as 'begin perform pg_advisory_xact_lock_shared(1); return null; end';
  create constraint trigger wait after insert on credits initially deferred
  for each row when (new.key like '%during') execute function wait_at_commit()`

const open = async (orm, url, poolSize?) => (await import(`../fixtures/orm/${orm}.ts`)).open(url, poolSize)

beforeAll(generatePrismaClient)

test("the manual's set-up lines are those of the applications below", () => {
  const manual = readFileSync(`${ROOT}/docs/transactions.md`, 'utf8')
  const example = readFileSync(`${ROOT}/examples/drizzle.js`, 'utf8')
  const [block] = /^import \{ withDrizzle \}.*\n.*openPostgres.*$/m.exec(example)
  const lastLines = [...manual.matchAll(/\| `await (\w+)\(store, ([^)]+)\)` \|/g)]
  const missing = lastLines.flatMap(([, name, client], index) => {
    const last = `const store = await ${name}(await openPostgres(url), ${client})`
    const source = readFileSync(`${ROOT}/test/fixtures/orm/${IN_THE_MANUAL[index]}.ts`, 'utf8')
    const imports = block.replaceAll('withDrizzle', name).split('\n')
    return [...imports, last].filter((line) => !source.includes(`${line}\n`))
  })
  expect({ orms: lastLines.length, missing }).toEqual({ orms: 4, missing: [] })
})

test("a transaction has its ORM's own type, and exists only where it is turned on", async () => {
  const flags = ['--ignoreConfig', '--noEmit', '--strict', '--skipLibCheck', '--module', 'nodenext', '--types', 'node']
  const files = ['typed-transactions', 'orm/ways', 'orm/pg', ...ORMS.map((orm) => `orm/${orm}`)]
  const tsc = ['node_modules/typescript/bin/tsc', ...flags, ...files.map((file) => `test/fixtures/${file}.ts`)]
  expect(await run(process.execPath, tsc, { cwd: ROOT })).toEqual({ code: 0, stdout: '', stderr: '' })
})

describe.skipIf(!has('postgres'))('on PostgreSQL', () => {
  let server
  let url
  beforeAll(async () => {
    server = await startPostgres()
    url = server.url
    await sql(url, SCHEMA)
    await (await openPostgres(url, { create: true })).close()
    // The copy has the store's identity too.
    await sql(url.replace(/postgres$/, 'template1'), 'create database copy template postgres')
  })

  const rowsOf = async (key) => (await sql(url, 'select from credits where key = $1', [key])).length
  const stateOf = async (store, key) => (await createKeys({ store }).get({ tenant: 'shop', key })).state
  function waysWith(store, options = {}, tenant?) {
    const ways = waysOn(store, { logger: silent, ...options }, tenant)
    onTestFinished(() => ways.close())
    return ways
  }
  async function victim(env, count) {
    const child = new Process(process.execPath, ['--import', 'tsx', 'test/fixtures/orm/victim.js'], {
      env: { DATABASE_URL: url, ...env },
    })
    onTestFinished(() => child.kill())
    await until('each operation is at its point', () => child.output.match(/^stays/gm)?.length === count, 60_000)
    return child
  }

  describe.each([...ORMS, 'pg'])('%s', (orm) => {
    const isOrm = orm !== 'pg'
    let app
    beforeAll(async () => {
      app = await open(orm, url)
    })
    afterAll(() => app.close())
    const credit = (key, then?) => (transaction) => app.credit(key, transaction).then(() => then?.(transaction))

    test('a kill before, during and after the commit leaves one row', quickOn(['drizzle', 'pg'], orm), async () => {
      const lock = new pg.Client(url)
      await lock.connect()
      await lock.query('select pg_advisory_lock(1)')
      const child = await victim({ ORM: orm }, 9)
      const waiting = "select from pg_stat_activity where wait_event = 'advisory' and query ilike 'commit%'"
      await until('three commits are under way', async () => (await sql(url, waiting)).length === 3)
      await child.kill()
      await lock.end()
      await until('those have ended', async () => (await sql(url, waiting)).length === 0)

      const ways = waysWith(app.store)
      for (const way of WAYS) {
        const found = {}
        for (const point of ['before', 'unsent', 'during', 'after']) {
          const key = `${orm}-${way}-${point}`
          let ranAgain = false
          const answer = await ways[way](
            key,
            credit(key, () => (ranAgain = true)),
          )
          found[point] = { answer, ranAgain, rows: await rowsOf(key) }
        }
        const one = { answer: 'done', rows: 1 }
        expect({ way, ...found }).toEqual({
          way,
          before: { ...one, ranAgain: true },
          unsent: { ...one, ranAgain: true },
          during: { ...one, ranAgain: false },
          after: { ...one, ranAgain: false },
        })
      }
    })

    test.each([
      ['throws', failing()],
      ['swallows an SQL error', (transaction) => settled(app.raw('select 1/0', transaction))],
      ['commits by itself', (transaction) => app.raw('commit', transaction)],
    ])('work that %s leaves no row', async (name, then) => {
      const ways = waysWith(app.store)
      for (const way of WAYS) {
        const key = randomUUID()
        const first = await settled(ways[way](key, credit(key, then)))
        // After a COMMIT, an ORM's later writes would stand by themselves.
        const state = isOrm && name === 'commits by itself' ? 'unknown' : 'released'
        expect({ way, first, rows: await rowsOf(key), state: await stateOf(app.store, key) }).toEqual({
          way,
          first: expect.any(Error),
          rows: 0,
          state,
        })
      }
    })

    test('a write through the usual client is not made twice after a throw', async () => {
      const ways = waysWith(app.store)
      for (const way of WAYS) {
        const key = randomUUID()
        const mistaken = (transaction) =>
          app
            .raw('select 1', transaction)
            .then(() => app.credit(key))
            .then(failing())
        await settled(ways[way](key, mistaken))
        await settled(ways[way](key, mistaken))
        const found = { way, rows: await rowsOf(key), state: await stateOf(app.store, key) }
        expect(found).toEqual({ way, rows: 1, state: 'unknown' })
      }
    })

    test('a query after the end is refused, also after the timeout', async () => {
      const [ways, key, finish] = [waysWith(app.store, { timeout: 500 }), randomUUID(), latch()]
      const late = (transaction) => finish.then(() => app.credit(key, transaction))
      const first = settled(ways.once(key, credit(key, late)))
      await until('it is released', async () => (await stateOf(app.store, key)) === 'released')
      finish.open()
      const error = await first
      expect({ error: (error.cause ?? error).message, rows: await rowsOf(key) }).toEqual({
        error: "This operation's transaction has ended",
        rows: 0,
      })
    })

    test('a connection that breaks while the work waits frees the key, and the process lives', async () => {
      const [ways, key] = [waysWith(app.store), randomUUID()]
      const breaking =
        "select pg_terminate_backend(pid, 5000) from pg_stat_activity where state = 'idle in transaction'"
      const first = await settled(
        ways.once(
          key,
          credit(key, () => sql(url, breaking)),
        ),
      )
      const retry = await ways.once(key, credit(key))
      expect({ first, retry, rows: await rowsOf(key) }).toMatchObject({
        first: { retryable: true },
        retry: 'done',
        rows: 1,
      })
    })

    test('thirty operations that also query their pool of ten do not freeze it', async () => {
      const waysOf = (tenant) => waysWith(app.store, { timeout: '20s', storeTimeout: '20s' }, tenant)
      const nine = latch()
      let [inside, most] = [0, 0]
      async function work() {
        most = Math.max(most, ++inside)
        // The pause lets a tenth in, if anything will.
        if (inside === 9) void sleep(100).then(nine.open)
        await nine
        await app.raw('select 1')
        inside--
      }
      const key = randomUUID()
      await Promise.all(
        Array.from({ length: 30 }, (_, n) => waysOf(`shop-${n}`)[WAYS[n % 3]](`${key}-${n}`, credit(key, work))),
      )
      expect({ most, rows: await rowsOf(key) }).toEqual({ most: 9, rows: 30 })
    })

    test("one tenant's slow transactions leave room for another tenant's", async () => {
      const { key, answers } = await besideSlowTenant(app.store, app.credit)
      expect({ answers, rows: await rowsOf(key) }).toEqual({ answers: ALL_DONE, rows: 15 })
    })

    test.skipIf(!isOrm || orm === 'kysely')('a nested transaction is a savepoint', async () => {
      const key = randomUUID()
      await waysWith(app.store).once(key, async (transaction) => {
        await app.nest(transaction, credit(key))
        await settled(
          app.nest(
            transaction,
            credit(key, (inner) => app.raw('select 1/0', inner)),
          ),
        )
      })
      expect(await rowsOf(key)).toBe(1)
    })

    test.skipIf(!isOrm).each(['read committed', 'serializable'])(
      'at %s, work commits after its lease was due for renewal',
      async (isolationLevel) => {
        const ways = waysWith(await app.join(app.store, { isolationLevel }), { lease: 300 })
        const check = `select 1 / (current_setting('transaction_isolation') = '${isolationLevel}')::int`
        for (const way of ['once', 'step']) {
          const key = randomUUID()
          const work = credit(key, (transaction) => sleep(150).then(() => app.raw(check, transaction)))
          expect({ answer: await ways[way](key, work), rows: await rowsOf(key) }).toEqual({ answer: 'done', rows: 1 })
        }
      },
    )

    test.skipIf(!isOrm)(
      'a store on another database is refused, though it is a copy',
      quickOn(['drizzle'], orm),
      async () => {
        const copy = await openPostgres(url.replace(/postgres$/, 'copy'), { logger: silent })
        onTestFinished(() => copy.close())
        expect(copy.id).toBe(app.store.id)
        await expect(app.join(copy)).rejects.toThrow(/not connected to the store's database/)
        await expect(app.join(openMemory())).rejects.toThrow(/need a PostgreSQL or MySQL store/)
      },
    )
  })

  test("one tenant's slow transactions leave room on a pool that the store made, too", async () => {
    const store = await openPostgres(url)
    onTestFinished(() => store.close())
    const credit = (key, transaction) => transaction.query('insert into credits (key) values ($1)', [key])
    const { key, answers } = await besideSlowTenant(store, credit)
    expect({ answers, rows: await rowsOf(key) }).toEqual({ answers: ALL_DONE, rows: 15 })
  })

  test.skipIf(!has('pgbouncer'))('each ORM commits and rolls back through PgBouncer', async () => {
    const bouncer = await startPgBouncer(server)
    for (const orm of ORMS) {
      const [app, key] = [await open(orm, bouncer.url, 3), randomUUID()]
      const ways = waysOn(app.store, { logger: silent })
      await settled(ways.once(key, (transaction) => app.credit(key, transaction).then(failing())))
      await Promise.all(WAYS.map((way) => ways[way](way + key, (transaction) => app.credit(key, transaction))))
      await ways.close().then(app.close)
      expect({ orm, rows: await rowsOf(key) }).toEqual({ orm, rows: 3 })
    }
  })

  test('a crash holds the key of work that has only ever written through the usual client', async () => {
    await (await victim({ ORM: 'pg', HABIT: '1' }, 3)).kill()
    const app = await open('pg', url)
    onTestFinished(app.close)
    const ways = waysWith(app.store)
    for (const way of WAYS) {
      const key = `habit-${way}`
      await settled(ways[way](key, () => app.credit(key)))
      const found = { way, rows: await rowsOf(key), state: await stateOf(app.store, key) }
      expect(found).toEqual({ way, rows: 1, state: 'unknown' })
    }
  })

  describe('an ORM that does not do as it is asked', () => {
    /** postgres.js, whose `begin` is replaced once the store has been joined. */
    async function withBegin(begin) {
      const { default: postgres } = await import('postgres')
      const [own, copy] = [postgres(url), postgres(url.replace(/postgres$/, 'copy'))]
      const orm = { options: own.options, begin: own.begin }
      const store = await withPostgresJs(await openPostgres(url), orm)
      onTestFinished(() => Promise.all([store.close(), own.end(), copy.end()]))
      orm.begin = (_mode, work) => begin({ own, copy }, work)
      return waysWith(store)
    }
    const rolledBack = (own, work) => settled(own.begin((transaction) => work(transaction).then(failing())))

    test.each([
      ['reports a commit that it rolled back', ({ own }, work) => rolledBack(own, work)],
      ['tries again by itself', ({ own }, work) => rolledBack(own, work).then(() => own.begin(work))],
      ['has moved to another database', ({ copy }, work) => copy.begin(work)],
    ])('and %s gives no success', async (_name, begin) => {
      const [ways, key] = [await withBegin(begin), randomUUID()]
      let runs = 0
      const first = await settled(ways.once(key, (tx) => tx`insert into credits (id, key) values (${++runs}, ${key})`))
      const inCopy = await sql(url.replace(/postgres$/, 'copy'), 'select from credits')
      expect({ first, runs, rows: await rowsOf(key), inCopy }).toMatchObject({
        first: { code: 'IDEMPOTENCY_STORE_UNAVAILABLE' },
        runs: 1,
        rows: 0,
        inCopy: [],
      })
    })
  })

  test('a wrong set-up is refused, with its cause', async () => {
    const { drizzle } = await import('drizzle-orm/node-postgres')
    const [store, client] = [await openPostgres(url), new pg.Client(url)]
    await client.connect()
    onTestFinished(() => Promise.all([store.close(), client.end()]))
    const db = drizzle(client)
    await expect(withDrizzle(store, db)).rejects.toThrow(/needs a database on a pool/)
    await expect(withKysely(store, db)).rejects.toThrow(/not of that ORM. Pass the store first/)
    await expect(withDrizzle(store, db, { isolationLevel: 'Serializable' })).rejects.toThrow(/write 'read committed'/)
    await expect(withDrizzle(store, db, { poolSize: '10' })).rejects.toThrow(/poolSize is "10": write a whole number/)
    await expect(withKysely(store, { executeQuery() {} })).rejects.toThrow(
      'withKysely(store, client, { poolSize: 10 })',
    )
    await expect(withPrisma(store, { $transaction() {} })).rejects.toThrow(
      'withPrisma(store, client, { poolSize: 10 })',
    )
  })
})
