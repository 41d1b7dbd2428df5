/** The migration of stores that the released 0.1.0 and 0.2.0 made, and still use. */
import { randomUUID } from 'node:crypto'
import { join } from 'node:path'
import Database from 'better-sqlite3'
import { afterAll, beforeAll, describe, expect, onTestFinished, test } from 'vitest'
import { sql, startPostgres } from '../../harness/postgres.js'
import { cleanUp, Process, ROOT, scratchFolder, until } from '../../harness/processes.js'
import { has } from '../../harness/programs.js'
import { redis } from '../../harness/redis.js'
import { releasedVersion } from '../../harness/released.js'
import { ALL_STORE_KINDS, isInstalled, STORE_KINDS, startServers } from '../../harness/stores.js'
import { createKeys, createOnce } from '../../src/index.js'
import { openPostgres, postgresMigrations } from '../../src/stores/postgres/index.js'
import { rowName } from '../../src/stores/redis/layout.js'
import { latch, post, run, silent, startGateway, startUpstream, unavez } from '../support/http.js'
import { LONG, quickOn } from '../support/long.js'
import { acceptLoss, opened, row } from '../support/stores.js'

const KINDS = { '0.1.0': STORE_KINDS, '0.2.0': ALL_STORE_KINDS }
const VERSIONS = Object.keys(KINDS)

const released = async (version, file = 'index.js') => import(`${await releasedVersion(version)}/dist/${file}`)
const oldCli = async (version) => `${await releasedVersion(version)}/dist/cli/main.js`

async function openOld(url, version = '0.1.0') {
  const store = await (await released(version)).openStore(url, { create: true, logger: silent })
  onTestFinished(() => store.close())
  return store
}

async function startOldGateway(version, upstream, store) {
  const flags = `--upstream ${upstream} --tenant fixed:shop --port 0 --lease 3s --store`.split(' ')
  const child = new Process(process.execPath, [await oldCli(version), 'gateway', ...flags, store])
  onTestFinished(() => child.kill())
  return { url: await child.printed(/listening on (http:[^"]+)/) }
}

async function placeFor(kind) {
  onTestFinished(cleanUp)
  return startServers(kind)
}

/** So many paid keys, each with its number as value and label, and one that is unknown. */
async function payWith(version, store, count) {
  const once = (await released(version)).createOnce({ store, tenant: 'shop', logger: silent, sweepInterval: '1h' })
  const pay = (key, order, work) => once(key, {}, work, { labels: { order } })
  await Promise.all(Array.from({ length: count }, (_, order) => pay(`paid-${order}`, order, () => order)))
  await pay('unknown', 7, () => Promise.reject(new Error('No answer'))).catch(() => {})
  await once.close()
}

async function openAndHear(url) {
  const heard = []
  const store = await opened(url, {
    create: true,
    logger: { ...silent, warn: (_fields, message) => heard.push(message) },
  })
  return { store, heard }
}

const found = async (store, order) =>
  (await createKeys({ store, logger: silent }).list({ labels: { order: `${order}` } })).keys
    .map(({ key }) => key)
    .sort()

async function ttlsOf(servers, keys) {
  const [elsewhere, ttls] = [(error) => (/MOVED/.test(error.message) ? [] : Promise.reject(error)), []]
  for (const key of keys)
    for (const { url } of servers)
      ttls.push(await redis(url, 'PTTL', rowName({ tenant: 'shop', key })).catch(elsewhere))
  return ttls.flat()
}

for (const version of VERSIONS) {
  for (const kind of KINDS[version]) {
    const options = { ...quickOn(['sqlite'], kind), timeout: 180_000 }
    const isRedis = kind === 'redis' || kind === 'cluster'

    test.skipIf(!isInstalled(kind))(
      `${kind}: processes of ${version} that are still up start nothing, purge nothing, and run no key twice`,
      { ...options, ...quickOn(['0.2.0'], version) },
      async () => {
        const { url, servers } = await placeFor(kind)
        const [reached, answered] = [latch(), latch()]
        const upstream = await startUpstream(async (req, res, { key }) => {
          if (key === 'unknown') return req.socket.destroy()
          if (key === 'running') {
            reached.open()
            await answered
          }
          res.writeHead(201).end(randomUUID())
        })
        const oldStore = await openOld(url, version)
        const old = await startOldGateway(version, upstream.url, url)
        await post(old.url, 'unknown')
        const running = post(old.url, 'running')
        await reached

        // A look at the store upgrades nothing.
        for (const command of ['keys list', 'store status']) {
          expect(await unavez([...command.split(' '), '--store', url])).toMatchObject({
            code: 1,
            stderr: expect.stringMatching(/older unavez.*store init/),
          })
        }
        const paid = await post(old.url, 'paid')
        expect(paid.status).toBe(201)

        const current = await startGateway(upstream.url, ['--store', url])
        const store = await opened(url)
        answered.open()
        await running

        const overdue = row('overdue', { open: true, lifetime: 0 })
        await store.insert(overdue)
        await expect(oldStore.purge(100)).rejects.toThrow()
        if (version === '0.2.0') {
          await expect(oldStore.acceptLoss({ by: 'Ana', reason: 'stuck', otherStoreIsGone: true })).rejects.toThrow()
          const { copyStore } = await released(version, 'stores/kit/copy.js')
          const other = await openOld(`sqlite:${join(scratchFolder(), 'other.db')}`, version)
          await expect(copyStore(oldStore, other, () => {})).rejects.toThrow()
          await expect(copyStore(other, oldStore, () => {})).rejects.toThrow()
          expect(await store.status()).toMatchObject({ id: oldStore.id, stopped: undefined, accepted: undefined })
        }
        const restarted = await run(process.execPath, [await oldCli(version), 'keys', 'list', '--store', url])
        expect(restarted.stderr).toMatch(/upgrade unavez/)
        expect((await store.get(overdue)).row).toBeDefined()

        const [alone, raced] = [1, 2].map(() => Array.from({ length: 10 }, () => randomUUID()))
        const statuses = await Promise.all(alone.map(async (key) => (await post(old.url, key)).status))
        expect([new Set(statuses), new Set(alone.map(upstream.runs))]).toEqual([new Set([503]), new Set([0])])
        await Promise.all(raced.flatMap((key) => [old, current].map((to) => post(to.url, key))))
        for (const key of [...alone, ...raced]) {
          await until(`${key} is paid`, async () => (await post(current.url, key)).status === 201)
        }
        await Promise.all(raced.map((key) => post(old.url, key)))

        expect(await post(current.url, 'paid')).toMatchObject({ text: paid.text, replayed: true })
        const keys = createKeys({ store, logger: silent })
        const unknown = async () => (await keys.list({ state: 'unknown', tenant: 'shop' })).keys.map(({ key }) => key)
        await expect.poll(unknown, { timeout: 30_000 }).toEqual(['unknown', 'running'])
        for (const key of ['unknown', 'running'])
          expect((await post(current.url, key)).code).toBe('IDEMPOTENCY_CONFLICT')
        if (isRedis) expect(await ttlsOf(servers, ['paid', 'unknown', 'running', ...raced])).toEqual(Array(13).fill(-1))
        const verdict = '--tenant shop --executed --status 204 --body-file /dev/null --reason paid --store'.split(' ')
        expect(await unavez(['keys', 'resolve', 'unknown', ...verdict, url])).toMatchObject({ code: 0, stderr: '' })
        expect((await post(current.url, 'unknown')).status).toBe(204)
        expect(new Set(['paid', 'unknown', 'running', ...alone, ...raced].map(upstream.runs))).toEqual(new Set([1]))
      },
    )

    test.skipIf(!isInstalled(kind))(
      `${kind}: a store of ${version} opens whole after kills in mid-migration, in several processes at once`,
      options,
      async () => {
        const { url, servers } = await placeFor(kind)
        const old = await openOld(url, version)
        await payWith(version, old, 40)
        const before = (await old.get({ tenant: 'shop', key: 'paid-7' })).row

        /** The process kills itself as it logs this, so it gets no further. */
        async function killAt(text) {
          const program = `import { writeSync } from 'node:fs'
            import { openStore } from '${ROOT}/dist/index.js'
            const warn = (_, message) => message.includes('${text}') && writeSync(1, message) && process.kill(process.pid, 'SIGKILL')
            await openStore(process.argv[1], { logger: { info() {}, warn, error() {} } })
            process.exit()`
          const child = new Process(process.execPath, ['--input-type=module', '--eval', program, url])
          expect([await child.exited, child.output]).toEqual([null, expect.stringContaining(text)])
          return Number(/(\d+) keys? read/.exec(child.output)?.[1])
        }
        await killAt('older versions')
        const [first, second] = [await killAt('so far'), await killAt('so far')]
        // Redis reads from the start again.
        if (!isRedis) expect(second).toBeGreaterThan(first)
        expect((await unavez(['keys', 'list', '--store', url])).stderr).toMatch(/upgrade has not ended/)

        const inits = await Promise.all([1, 2, 3].map(() => unavez(['store', 'init', '--store', url])))
        expect(inits).toMatchObject(Array(3).fill({ code: 0, stdout: expect.stringMatching(/^Store \S+ is ready/) }))
        expect(inits.map(({ stderr }) => stderr).join()).toMatch(/Upgrading the store: done/)

        const { store, heard } = await openAndHear(url)
        expect(heard).toEqual([])
        const once = createOnce({ store, tenant: 'shop', logger: silent })
        onTestFinished(() => once.close())
        const orders = Array.from({ length: 40 }, (_, order) => order)
        expect(await Promise.all(orders.map((order) => once(`paid-${order}`, {}, () => 'again')))).toEqual(orders)
        await expect(once('unknown', {}, () => 'again')).rejects.toMatchObject({ code: 'IDEMPOTENCY_CONFLICT' })
        for (const order of orders)
          expect(await found(store, order)).toEqual(order === 7 ? ['paid-7', 'unknown'] : [`paid-${order}`])
        expect(await store.countTallies([])).toMatchObject([{ count: 1 }])
        const { claimedAt, writtenAt, expiresAt } = before
        expect((await store.get(before)).row).toMatchObject({ claimedAt, writtenAt, expiresAt })
        if (isRedis) {
          const ttls = await ttlsOf(servers, ['unknown', ...orders.map((order) => `paid-${order}`)])
          expect(ttls).toEqual(Array(41).fill(-1))
        }
      },
    )
  }

  test(`sqlite: the schema of ${version} becomes the very schema of a new store`, async () => {
    const [old, fresh] = [await placeFor('sqlite'), await placeFor('sqlite')]
    await openOld(old.url, version)
    async function schemaOf({ url }) {
      await opened(url, { create: true })
      const db = new Database(url.replace('sqlite:', ''))
      onTestFinished(() => db.close())
      const parts = db.prepare('select sql from sqlite_schema where sql is not null order by name').pluck().all()
      return parts.map((part) => part.replace(/\s/g, ''))
    }
    expect(await schemaOf(old)).toEqual(await schemaOf(fresh))
  })
}

test('a new store has nothing to upgrade', async () => {
  expect((await openAndHear((await placeFor('sqlite')).url)).heard).toEqual([])
})

test('where 0.2.0 has filed the closed keys of 0.1.0, only the open ones are read', async () => {
  const { url } = await placeFor('sqlite')
  await payWith('0.1.0', await openOld(url), 30)
  const store = await openOld(url, '0.2.0')
  // It files them a day after it first sees them.
  const [{ catchUp }, { Records }, { systemRuntime }, { Events }] = await Promise.all(
    ['storage/catch-up', 'storage/records', 'runtime', 'events'].map((file) => released('0.2.0', `core/${file}.js`)),
  )
  const list = (query) => store.list(query).then((page) => ({ ...page, now: page.now + 86_400_000 }))
  expect(await catchUp(new Records({ ...store, list }, systemRuntime, new Events(Date.now, silent), 5000))).toBe('done')

  const upgraded = await openAndHear(url)
  expect(upgraded.heard.at(-1)).toMatch(/done, after 1 key read/)
  expect(await found(upgraded.store, 7)).toEqual(['paid-7', 'unknown'])
})

describe('a store that 0.2.0 had stopped', () => {
  const LOST = { cause: 'lost-writes', detail: 'it lacks writes', at: 1 }
  async function stopped(stop, id = randomUUID()) {
    const { url } = await placeFor('sqlite')
    const old = await openOld(url, '0.2.0')
    await payWith('0.2.0', old, 1)
    await (await old.retire()).changeState(() => ({ id, stopped: stop }))
    return url
  }

  test('is upgraded, and stays stopped until a person accepts the loss', async () => {
    const url = await stopped(LOST)
    const store = await opened(url)
    await expect(store.insert(row('new'))).rejects.toMatchObject({ stopCause: 'lost-writes' })
    expect((await acceptLoss(url)).code).toBe(0)
    await until('it serves', () => store.insert(row('new')))
    expect(await found(store, 7)).toEqual(['unknown'])
  })

  test.each([
    ['is finished', undefined, 0],
    ['is not finished, if that would hide an earlier stop', LOST, 1],
  ])('in the middle of a copy: the copy %s', async (_what, before, code) => {
    const [id, stop] = [randomUUID(), { detail: 'of a copy', at: 1, copyId: 'one' }]
    const [from, to] = [
      await stopped({ ...stop, cause: 'moved', before }, id),
      await stopped({ ...stop, cause: 'copying' }, id),
    ]
    await opened(from)
    expect((await unavez(['store', 'copy', from, to])).code).toBe(code)
    expect((await (await opened(to)).status()).stopped?.cause).toBe(before && 'copying')
  })
})

test('a backup of a store of 0.2.0 upgrades neither, so that version can go back to it', async () => {
  const [{ url }, file] = [await placeFor('sqlite'), join(scratchFolder(), 'backup.db')]
  const old = await openOld(url, '0.2.0')
  expect((await unavez(['store', 'backup', file, '--store', url])).code).toBe(0)
  expect((await old.insert(row('later'))).written).toBe(true)
  expect((await (await openOld(`sqlite:${file}`, '0.2.0')).status()).stopped.detail).toMatch(/is a backup/)
})

test.skipIf(!has('redis-server'))(
  'a cluster of 0.2.0 that has lost a part of itself opens, stopped',
  LONG,
  async () => {
    const { url, servers } = await placeFor('cluster')
    await (await (await released('0.2.0')).openStore(url, { create: true, logger: silent })).close()
    const versions = await Promise.all(servers.map((one) => redis(one.url, 'GET', 'unavez:schema').catch(() => null)))
    await redis(servers[versions.indexOf(null)].url, 'FLUSHALL')
    expect((await (await opened(url)).status()).stopped.detail).toMatch(/a part of it has been emptied/)
  },
)

describe.skipIf(!has('postgres'))('PostgreSQL', LONG, () => {
  let server
  beforeAll(async () => {
    server = await startPostgres()
    await sql(server.url, 'create role anon; create role authenticated; create role viewer; create role app login')
    await sql(server.url, 'create role authenticator noinherit login in role anon, authenticated, viewer')
  })
  afterAll(cleanUp)

  /** With the default privileges that Supabase sets, and a role of the application's own. */
  async function hostedDatabase(name) {
    await sql(server.url, `create database ${name}`)
    const url = server.url.replace(/postgres$/, name)
    for (const objects of ['tables', 'functions'])
      await sql(
        url,
        `alter default privileges in schema public grant all on ${objects} to anon, authenticated, viewer, app`,
      )
    return url
  }
  const asApp = (url) => url.replace('postgres@', 'app@')

  test.each(['fresh', 'upgraded'])(
    "in a %s store, a data API's roles can neither read nor delete, and the app's works",
    async (name) => {
      const url = await hostedDatabase(name)
      if (name === 'upgraded') await openOld(url)
      await opened(url, { create: true })
      const read = `'{}', '{}', '{}', '{}', '{k}', '{t}', '{null}', '{null}', '{null}', '{null}', '{null}', '{null}', '{null}', '{null}'`
      for (const role of ['anon', 'authenticated', 'viewer']) {
        for (const statement of [
          'select body from unavez_keys',
          'delete from unavez_keys',
          'truncate unavez_keys',
          'delete from unavez_migrations',
          'select key from unavez_lookups',
          `select unavez_batch(${read}, '{}', '{}', '{}', '{}')`,
        ])
          await expect(sql(url, `set role ${role}; ${statement}`), `${role}: ${statement}`).rejects.toThrow(
            /permission denied/,
          )
      }
      expect((await (await opened(asApp(url))).insert(row('k', { lookups: [1, 2] }))).written).toBe(true)
    },
  )

  test('where the store may not migrate, the error says how, and the keys are kept', async () => {
    const url = await hostedDatabase('by_hand')
    await (await openOld(url)).insert(row('k'))
    await expect(openPostgres(url, { migrate: false })).rejects.toThrow(/apply postgresMigrations\(1\)/)
    await expect(openPostgres(asApp(url))).rejects.toThrow(/role that owns the tables.*store init/)
    await sql(url, postgresMigrations(1))
    expect((await (await opened(asApp(url), { create: false })).get(row('k'))).row).toBeDefined()
  })

  test.each(VERSIONS)('the schema of %s becomes the very schema of a new store', async (version) => {
    const suffix = version.replaceAll('.', '_')
    const [old, fresh] = [await hostedDatabase(`old_${suffix}`), await hostedDatabase(`new_${suffix}`)]
    await openOld(old, version)
    await Promise.all([opened(old), opened(fresh, { create: true })])
    const schemaOf = (url) =>
      sql(
        url,
        `select concat_ws(' ', table_name, column_name, data_type, is_nullable, collation_name) as part
         from information_schema.columns where table_schema = 'public'
         union select indexdef from pg_indexes where schemaname = 'public'
         union select pg_get_functiondef(oid) from pg_proc where proname like 'unavez%'
         union select version::text from unavez_migrations order by 1`,
      )
    expect(await schemaOf(old)).toEqual(await schemaOf(fresh))
  })

  test.each([
    ['0.1.0', 'rolls back, and its key runs once', 'failed', 'new'],
    ['0.2.0', 'commits together with its key', 'saved', 'old'],
  ])('a transaction that %s has under way %s', async (version, _what, ending, payer) => {
    const url = await hostedDatabase(`under_way_${ending}`)
    await sql(url, 'create table payments (by text)')
    const { createOnce: createOld } = await released(version)
    const settings = { tenant: 'shop', logger: silent, lease: '10s', storeTimeout: '2s' }
    const [oldOnce, started, upgraded] = [
      createOld({ store: await openOld(url, version), ...settings }),
      latch(),
      latch(),
    ]
    onTestFinished(() => oldOnce.close())
    const pay = (once, by, meanwhile = () => {}) =>
      once(
        'k',
        {},
        ({ transaction }) =>
          transaction
            .query('insert into payments values ($1)', [by])
            .then(meanwhile)
            .then(() => by),
        {
          transaction: true,
        },
      )
    const first = pay(oldOnce, 'old', () => {
      started.open()
      return upgraded
    }).catch(() => {})
    await started
    const once = createOnce({ store: await opened(url), ...settings })
    onTestFinished(() => once.close())
    upgraded.open()
    await first
    await until('the key runs', () => pay(once, 'new').then(() => true))
    expect(await sql(url, 'select * from payments')).toEqual([{ by: payer }])
  })
})
