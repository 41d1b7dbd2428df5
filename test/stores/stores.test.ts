import { existsSync, statSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import Database from 'better-sqlite3'
import pg from 'pg'
import { afterAll, beforeAll, describe, expect, onTestFinished, test } from 'vitest'
import { sql, startPgBouncer, startPostgres } from '../../harness/postgres.js'
import { cleanUp, scratchFolder, until } from '../../harness/processes.js'
import { has } from '../../harness/programs.js'
import { clusterIsUp, keysInSlot, redis, startCluster, startRedis } from '../../harness/redis.js'
import { ALL_STORE_KINDS, isInstalled, startStore } from '../../harness/stores.js'
import { openMemory, openStore } from '../../src/index.js'
import { listSelect } from '../../src/stores/kit/listing.js'
import { storeSuite } from '../../src/stores/kit/suite.js'
import { openPostgres, postgresMigrations } from '../../src/stores/postgres/index.js'
import { bucketOf, indexName, OPEN_INDEX, rowName } from '../../src/stores/redis/layout.js'
import { prepareStatements } from '../../src/stores/sqlite/statements.js'
import { guarded } from '../support/guarded.js'
import { LONG, quickOn } from '../support/long.js'
import { row } from '../support/stores.js'
import { settlesAStepAndResumes } from './features.js'

const CREATE = { create: true }

async function opened(opening) {
  const store = await opening
  onTestFinished(() => store.close())
  return store
}

for (const [name, installed, open] of [
  ['memory', true, openMemory],
  ...ALL_STORE_KINDS.map((kind) => [kind, isInstalled(kind), async () => openStore((await startStore(kind)).url)]),
  [
    'pgbouncer',
    has('postgres', 'pgbouncer'),
    async () => openStore((await startPgBouncer(await startPostgres())).url, CREATE),
  ],
]) {
  describe.skipIf(!installed)(
    `the store suite on ${name}`,
    quickOn(['memory', 'sqlite', 'postgres', 'redis'], name),
    () => {
      let store
      beforeAll(async () => {
        store = await open()
      })
      afterAll(() => store.close().then(cleanUp))
      test("steps, encryption, background work and the console's API work on it", () => settlesAStepAndResumes(store))
      for (const { name, run } of storeSuite) test(name, () => run(store))
    },
  )
}

test('the suite catches a store whose swap ignores the revision', async () => {
  const store = openMemory()
  const careless = { ...store, swap: async (write) => store.swap(write, (await store.get(write)).row?.revision) }
  const failures = await Promise.allSettled(
    storeSuite.filter(({ name }) => name.includes('swap')).map(({ run }) => run(careless)),
  )
  expect(failures.filter(({ status }) => status === 'rejected').length).toBeGreaterThanOrEqual(2)
})

describe('SQLite', () => {
  const newFile = () => join(scratchFolder(), 'keys.db')

  test('keeps its files private, in WAL mode', async () => {
    const file = newFile()
    await (await opened(openStore(`sqlite:${file}`, CREATE))).insert(row('k'))
    expect([file, `${file}-wal`].map((path) => statSync(path).mode & 0o777)).toEqual([0o600, 0o600])
  })

  test('refuses a newer schema, a file that is something else, and to invent a store for an operator', async () => {
    const [newer, other, absent] = [newFile(), newFile(), newFile()]
    await (await openStore(`sqlite:${newer}`, CREATE)).close()
    new Database(newer).exec('insert into unavez_migrations values (99)').close()
    writeFileSync(other, 'these are my notes, and they are long enough to be read as a header')
    await expect(openStore(`sqlite:${newer}`)).rejects.toThrow(/version 99.*upgrade unavez/)
    await expect(openStore(`sqlite:${other}`)).rejects.toThrow(/not a database/)
    await expect(openStore(`sqlite:${absent}`, { create: false })).rejects.toThrow(/no such file/)
    expect(existsSync(absent)).toBe(false)
  })

  test('lists open keys through their index', async () => {
    const file = newFile()
    await opened(openStore(`sqlite:${file}`, CREATE))
    const { text } = listSelect('unavez_keys', { open: true, tenant: 't', limit: 9 }, '0')
    const plan = new Database(file).prepare(`explain query plan ${text}`).all({ 1: 't', 2: 9 })
    const reads = plan.map(({ detail }) => detail).filter((detail) => detail.includes('unavez_keys'))
    expect(reads).toEqual(Array(2).fill(expect.stringMatching(/SEARCH .* USING INDEX unavez_keys_open/)))
  })

  test('purges through an index that has no open row', async () => {
    const file = newFile()
    await opened(openStore(`sqlite:${file}`, CREATE))
    const db = new Database(file)
    const statements = []
    prepareStatements({ prepare: (text) => statements.push(text) && db.prepare(text) })
    const plan = db.prepare(`explain query plan ${statements.find((text) => text.startsWith('delete'))}`).all(0, 9)
    expect(JSON.stringify(plan)).toMatch(/SEARCH unavez_keys USING (COVERING )?INDEX unavez_keys_closed_expiry/)
  })
})

describe.skipIf(!has('postgres'))('PostgreSQL', () => {
  let server
  let count = 0
  beforeAll(async () => {
    server = await startPostgres()
  })
  async function newDatabase() {
    const name = `db${++count}`
    await sql(server.url, `create database ${name}`)
    return server.url.replace(/postgres$/, name)
  }

  test('migrates once when many start together, and refuses a newer schema', async () => {
    const url = await newDatabase()
    await Promise.all(Array.from({ length: 6 }, () => opened(openPostgres(url, CREATE))))
    expect(await sql(url, 'select * from unavez_migrations')).toEqual([{ version: 1 }, { version: 2 }, { version: 3 }])
    await sql(url, 'insert into unavez_migrations values (4)')
    await expect(openPostgres(url)).rejects.toThrow(/upgrade unavez/)
  })

  test("takes its schema from the user's own migration tool", async () => {
    const url = await newDatabase()
    await expect(openPostgres(url, { migrate: false })).rejects.toMatchObject({
      code: 'UNAVEZ_NO_STORE',
      message: expect.stringContaining('apply postgresMigrations(0)'),
    })
    await sql(url, postgresMigrations())
    expect((await (await opened(openPostgres(url, { migrate: false }))).insert(row('k'))).written).toBe(true)
  })

  test("follows the schema of the user's pool, does not queue behind it, and leaves it open", async () => {
    const url = await newDatabase()
    await sql(url, 'create schema "My App"')
    const pool = new pg.Pool({ connectionString: url, max: 1, options: '-c search_path="My\\ App"' })
    const store = await openPostgres(pool, CREATE)
    const busy = await pool.connect()
    expect((await store.insert(row('k'))).written).toBe(true)
    busy.release()
    await store.close()
    expect((await pool.query('select tenant from "My App".unavez_keys where key = $1', ['k'])).rows).toEqual([
      { tenant: 't' },
    ])
    await pool.end()
  })

  test('refuses a replica, and a server without fsync', async () => {
    await expect(openPostgres((await startPostgres({}, server)).url)).rejects.toThrow(/replica/)
    await expect(openPostgres((await startPostgres({ fsync: 'off' })).url)).rejects.toThrow(/set fsync = on/)
  })

  test("refuses a database that cannot hold every tenant's name", async () => {
    await sql(server.url, "create database latin encoding 'LATIN1' template template0")
    await expect(openPostgres(server.url.replace(/postgres$/, 'latin'))).rejects.toThrow(/use a UTF8 database/)
  })

  test("does not use up the server's connections while a standby is missing", LONG, async () => {
    const { url } = await startPostgres()
    const store = await opened(openPostgres(url, CREATE))
    const standbys = (names) =>
      sql(url, `alter system set synchronous_standby_names = '${names}'`).then(() =>
        sql(url, 'select pg_reload_conf()'),
      )
    await standbys('absent')
    await until('a write times out', () =>
      store.insert(row(crypto.randomUUID())).then(
        () => false,
        () => true,
      ),
    )
    for (const key of ['a', 'b'])
      await expect(store.insert(row(key))).rejects.toThrow(/waiting for a synchronous standby/)
    // One is the write that timed out, and the other may be a heartbeat.
    const waiting = await sql(url, "select from pg_stat_activity where wait_event = 'SyncRep'")
    expect(waiting.length).toBeLessThanOrEqual(2)
    await standbys('')
    expect((await until('it serves again', () => store.insert(row('a')))).written).toBe(true)
  })

  test('syncs its commits on a server that would not', async () => {
    const url = await newDatabase()
    await sql(url, `alter database db${count} set synchronous_commit = off`)
    const store = await opened(openPostgres(url, CREATE))
    await sql(
      url,
      `create table seen (setting text);
       create function note() returns trigger language plpgsql as $$ begin insert into seen values (current_setting('synchronous_commit')); return null; end $$;
       create constraint trigger at_commit after insert on unavez_keys initially deferred for each row execute function note()`,
    )
    await store.insert(row('k'))
    expect(await sql(url, 'select distinct * from seen')).toEqual([{ setting: 'on' }])
  })

  test('one locked row fails alone', async () => {
    const url = await newDatabase()
    const store = await opened(openPostgres(url, CREATE))
    await store.insert(row('locked'))
    const locker = new pg.Client(url)
    await locker.connect()
    await locker.query("begin; select from unavez_keys where key = 'locked' for update")
    const results = await Promise.allSettled([
      store.swap(row('locked'), 1),
      store.insert(row('a')),
      store.insert(row('z')),
    ])
    await locker.end()
    expect(results.map(({ value }) => value?.written)).toEqual([undefined, true, true])
  })

  test('two processes that claim the same keys in opposite orders each win or lose cleanly', async () => {
    const url = await newDatabase()
    const [one, two] = [await opened(openPostgres(url, CREATE)), await opened(openPostgres(url, CREATE))]
    const keys = Array.from({ length: 100 }, (_, index) => `k${index}`)
    const results = await Promise.all([
      ...keys.map((key) => one.insert(row(key))),
      ...keys.toReversed().map((key) => two.insert(row(key))),
    ])
    expect([results.filter(({ written }) => written).length, results.filter((result) => result.row).length]).toEqual([
      100, 100,
    ])
  })

  test('lists open keys through their index', async () => {
    const url = await newDatabase()
    const store = await opened(openPostgres(url, CREATE))
    await Promise.all(Array.from({ length: 5000 }, (_, index) => store.insert(row(`k${index}`, { open: index < 5 }))))
    await sql(url, 'analyze')
    const { text, values } = listSelect('unavez_keys', { open: true, limit: 500 })
    expect(
      JSON.stringify(await sql(url, `explain ${text}`, values)).match(
        /using unavez_keys_open|on unavez_keys_open|Seq Scan/g,
      ),
    ).toEqual(Array(2).fill(expect.stringContaining('unavez_keys_open')))
  })

  test('a purge reads none of the open rows that have expired', async () => {
    const url = await newDatabase()
    const store = await openPostgres(url, CREATE)
    const expired = (index) => row(`k${index}`, { open: index > 0, claimedAt: 5000 - index })
    await Promise.all(Array.from({ length: 5000 }, (_, index) => store.insert(expired(index))))
    await sql(url, 'analyze')
    expect(await store.purge(100)).toBe(1)
    // A connection reports what it has read as it ends.
    await store.close()
    const reads = "select idx_tup_read::int as rows from pg_stat_user_indexes where indexrelname like 'unavez%expiry'"
    await expect.poll(async () => (await sql(url, reads))[0].rows).toBeGreaterThan(0)
    expect((await sql(url, reads))[0].rows).toBeLessThan(10)
  })
})

describe.skipIf(!has('redis-server'))('Redis', () => {
  test('refuses a server that can forget, and names the settings, unless the risk is accepted', async () => {
    const { url } = await startRedis({ appendonly: 'no', appendfsync: 'everysec', 'maxmemory-policy': 'volatile-lru' })
    await expect(openStore(url)).rejects.toThrow(
      /"appendonly yes".*"appendfsync always".*"maxmemory-policy noeviction".*accept-lost-keys/,
    )
    await expect(openStore(`${url}?durability=vouched`)).rejects.toThrow(/can forget/)
    expect(
      (await (await opened(openStore(`${url}?durability=accept-lost-keys`, CREATE))).insert(row('k'))).written,
    ).toBe(true)
  })

  test('needs vouching for where CONFIG is blocked', async () => {
    const { url } = await startRedis({ 'rename-command': 'CONFIG HIDDEN' })
    await expect(openStore(url)).rejects.toThrow(/durability=vouched/)
    expect((await (await opened(openStore(`${url}?durability=vouched`, CREATE))).insert(row('k'))).written).toBe(true)
  })

  test('checks the settings again after a restart', async () => {
    const server = await startRedis({ appendfsync: 'no' })
    await redis(server.url, 'CONFIG', 'SET', 'appendfsync', 'always')
    const store = await opened(openStore(server.url, CREATE))
    await server.crashAndRestart()
    await store.get(row('k')).catch(() => {})
    await expect(store.insert(row('k'))).rejects.toThrow(/appendfsync always/)
  })

  test('refuses a replica and a newer layout; with replicas=1, nothing runs until the replica has the claim', async () => {
    const primary = await startRedis()
    const replica = await startRedis({ replicaof: `127.0.0.1 ${primary.port}` })
    await expect(openStore(replica.url)).rejects.toThrow(/replica/)
    const { send, runs } = guarded({ store: await opened(openStore(`${primary.url}?replicas=1`, CREATE)) })
    await until('the replica has synced', async () => (await send('first')).status === 201)
    await replica.process.kill()
    expect([(await send('second')).status, runs.length]).toEqual([503, 1])
    await redis(primary.url, 'SET', 'unavez:schema', '4')
    await expect(openStore(primary.url)).rejects.toThrow(/upgrade unavez/)
  })

  test('opens for a restricted user, and is not invented for an operator', async () => {
    const { url, port } = await startRedis()
    await redis(url, 'ACL', 'SETUSER', 'app', 'on', '>secret', '~unavez:*', '+@all', '-@dangerous')
    await expect(openStore(`${url}/5`, { create: false })).rejects.toThrow(/never used/)
    const store = await opened(openStore(`redis://app:secret@127.0.0.1:${port}/5?durability=vouched`, CREATE))
    expect([
      (await store.insert(row('k', { open: true }))).written,
      (await store.list({ open: true, limit: 9 })).rows.length,
    ]).toEqual([true, 1])
  })

  test('a listing leaves no key out while others go', async () => {
    const { url } = await startRedis()
    const store = await opened(openStore(url, CREATE))
    const ids = (tenant) => Array.from({ length: 600 }, (_, index) => row(`k${index}`, { tenant }))
    await Promise.all([...ids('staying'), ...ids('going')].map((write) => store.insert(write)))
    const first = await store.list({ tenant: 'staying', limit: 100 })
    await redis(url, 'DEL', ...ids('going').slice(0, 400).map(rowName))
    const keys = new Set(first.rows.map(({ key }) => key))
    for (let page = first; page.next; ) {
      page = await store.list({ tenant: 'staying', limit: 100, after: page.next })
      for (const { key } of page.rows) keys.add(key)
    }
    expect(keys.size).toBe(600)
  })

  test('a slot that moves keeps its index, and its new node is checked', LONG, async () => {
    const nodes = await startCluster()
    const store = await opened(openStore(nodes[0].url, CREATE))
    await store.insert(row('k', { open: true }))
    const index = indexName(bucketOf(row('k'))) + OPEN_INDEX
    const slot = await redis(nodes[0].url, 'CLUSTER', 'KEYSLOT', index)
    const [from, to] = [
      nodes[Math.floor((slot * 3) / 16_384)],
      await startRedis({ 'cluster-enabled': 'yes', appendonly: 'no' }),
    ]
    const [fromId, toId] = await Promise.all([from, to].map(({ url }) => redis(url, 'CLUSTER', 'MYID')))
    const other = nodes.find((node) => node !== from)
    const otherId = await redis(other.url, 'CLUSTER', 'MYID')
    const setSlot = ({ url }, ...how) =>
      until('the nodes know each other', () => redis(url, 'CLUSTER', 'SETSLOT', `${slot}`, ...how))
    const migrate = (source, { port }, key) => redis(source.url, 'MIGRATE', '127.0.0.1', `${port}`, key, '0', '5000')
    const migrateRest = async (source, target) => {
      for (const name of await keysInSlot(source.url, slot)) await migrate(source, target, name)
    }

    await setSlot(other, 'IMPORTING', fromId)
    await setSlot(from, 'MIGRATING', otherId)
    await migrate(from, other, index)
    await store.purge(100).catch(() => {})
    await migrateRest(from, other)
    for (const node of [other, ...nodes]) await setSlot(node, 'NODE', otherId)
    expect((await store.list({ open: true, limit: 9 })).rows).toHaveLength(1)

    await redis(to.url, 'CLUSTER', 'MEET', '127.0.0.1', `${other.port}`)
    await clusterIsUp([to])
    await setSlot(to, 'IMPORTING', otherId)
    await setSlot(other, 'MIGRATING', toId)
    await migrateRest(other, to)
    for (const node of [to, other, ...nodes]) await setSlot(node, 'NODE', toId)
    await expect(store.swap(row('k'), 1)).rejects.toThrow(/can forget keys/)
  })

  test('an open row is in no expiry list, and its stale entries do not keep a purge from the rows behind', async () => {
    const { url } = await startRedis()
    const store = await opened(openStore(url, CREATE))
    const listed = async () => {
      const lists = await redis(url, 'KEYS', 'unavez:{*}expiry *')
      const entries = await Promise.all(lists.map((list) => redis(url, 'LRANGE', list, '0', '-1')))
      return entries.flat().filter((entry) => entry.startsWith('t\0')).length
    }
    await store.insert(row('distant', { open: true, lifetime: 2 ** 47 - Date.now() }))
    expect(await listed()).toBe(0)

    // Version 0.2.0 listed open rows too. An old row that is opened again leaves the same entry behind.
    const old = Array.from({ length: 2500 }, (_, index) => row(`k${index}`, { claimedAt: 1 }))
    const last = old.find((write) => bucketOf(write) === 127)
    await Promise.all(old.map((write) => store.insert(write)))
    await Promise.all(old.map((write) => store.swap({ ...write, open: write !== last }, 1)))
    expect(await listed()).toBe(2500)
    expect([await store.purge(2), await listed()]).toEqual([1, 0])
  })

  test('lists open keys without a scan', async () => {
    const { url } = await startRedis()
    const store = await opened(openStore(url, CREATE))
    await Promise.all(Array.from({ length: 2000 }, (_, index) => store.insert(row(`k${index}`, { open: index < 5 }))))
    await redis(url, 'CONFIG', 'RESETSTAT')
    expect((await store.list({ open: true, limit: 500 })).rows).toHaveLength(5)
    const calls = await redis(url, 'INFO', 'commandstats')
    expect(calls).not.toContain('scan')
    // Five rows, and perhaps a heartbeat's few.
    expect(Number(/cmdstat_get:calls=(\d+)/.exec(calls)[1])).toBeLessThan(25)
  })

  test("spreads one tenant's keys over a cluster, which serves on while one master is down", LONG, async () => {
    const nodes = await startCluster()
    const store = await opened(openStore(nodes[0].url, CREATE))
    const keys = Array.from({ length: 900 }, (_, index) => `k${index}`)
    await Promise.all(keys.map((key) => store.insert(row(key))))
    const sizes = await Promise.all(nodes.map(async ({ url }) => (await redis(url, 'KEYS', 'unavez:{*}t\0*')).length))
    for (const size of sizes) expect(size).toBeGreaterThan(220)
    await nodes[0].process.kill()
    await Promise.allSettled(keys.map((key) => store.get(row(key))))
    const reads = await Promise.allSettled(keys.map((key) => store.get(row(key))))
    expect(reads.filter(({ value }) => value?.row).length).toBeGreaterThanOrEqual(sizes[1] + sizes[2])
  })
})
