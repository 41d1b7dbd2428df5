/** Stores that the released 0.1.0 made, and still uses. */
import { randomUUID } from 'node:crypto'
import { afterAll, beforeAll, describe, expect, onTestFinished, test } from 'vitest'
import { sql, startPostgres } from '../../harness/postgres.js'
import { cleanUp, Process, until } from '../../harness/processes.js'
import { has } from '../../harness/programs.js'
import { redis } from '../../harness/redis.js'
import { releasedVersion } from '../../harness/released.js'
import { isInstalled, STORE_KINDS, startServers } from '../../harness/stores.js'
import { Events } from '../../src/engine/events.js'
import { systemRuntime } from '../../src/engine/runtime.js'
import { catchUp } from '../../src/engine/storage/catch-up.js'
import { Records } from '../../src/engine/storage/records.js'
import { createKeys } from '../../src/index.js'
import { openPostgres, postgresMigrations } from '../../src/stores/postgres/index.js'
import { rowName } from '../../src/stores/redis/layout.js'
import { post, silent, startGateway, startUpstream, unavez } from '../support/http.js'
import { LONG, quickOn } from '../support/long.js'
import { opened, row } from '../support/stores.js'

async function startOldGateway(upstream, store) {
  const flags = ['--upstream', upstream, '--tenant', 'fixed:shop', '--port', '0', '--store', store]
  const child = new Process(process.execPath, [`${await releasedVersion()}/dist/cli/main.js`, 'gateway', ...flags])
  onTestFinished(() => child.kill())
  return { url: await child.printed(/listening on (http:[^"]+)/) }
}

async function openOld(url) {
  const store = await (await import(`${await releasedVersion()}/dist/index.js`)).openStore(url)
  onTestFinished(() => store.close())
  return store
}

for (const kind of STORE_KINDS) {
  test.skipIf(!isInstalled(kind))(
    `${kind}: old keys replay and settle, and an old and a new gateway run no key twice`,
    quickOn(['sqlite'], kind),
    async () => {
      onTestFinished(cleanUp)
      const { url, servers } = await startServers(kind)
      const upstream = await startUpstream((req, res, { key }) =>
        key === 'unknown' ? req.socket.destroy() : res.writeHead(201).end(randomUUID()),
      )
      const old = await startOldGateway(upstream.url, url)
      const paid = await post(old.url, 'paid')
      await post(old.url, 'unknown')

      const current = await startGateway(upstream.url, ['--store', url])
      expect(await post(current.url, 'paid')).toMatchObject({ text: paid.text, replayed: true })
      expect((await post(current.url, 'unknown')).code).toBe('IDEMPOTENCY_CONFLICT')
      const verdict = [
        '--tenant',
        'shop',
        '--executed',
        '--status',
        '204',
        '--body-file',
        '/dev/null',
        '--reason',
        'paid',
      ]
      expect(await unavez(['keys', 'resolve', 'unknown', ...verdict, '--store', url])).toMatchObject({
        code: 0,
        stderr: '',
      })
      expect({ status: (await post(current.url, 'unknown')).status, runs: upstream.runs('unknown') }).toEqual({
        status: 204,
        runs: 1,
      })
      if (url.startsWith('redis:')) {
        const name = rowName({ tenant: 'shop', key: 'paid' })
        const ttls = await Promise.all(servers.map((server) => redis(server.url, 'PTTL', name).catch(() => [])))
        expect(ttls.flat()).toEqual([-1])
      }

      const keys = Array.from({ length: 40 }, () => randomUUID())
      for (const _round of ['at once', 'again']) {
        await Promise.all(
          keys.flatMap((key, index) => (index % 2 ? [old, current] : [current, old]).map((to) => post(to.url, key))),
        )
      }
      expect(new Set(keys.map(upstream.runs))).toEqual(new Set([1]))
      expect((await post(old.url, randomUUID())).status).toBe(201)
    },
  )
}

for (const kind of ['sqlite', 'postgres', 'redis']) {
  test.skipIf(!isInstalled(kind))(
    `${kind}: old keys are found by label, and filed a day after the upgrade`,
    quickOn(['sqlite'], kind),
    async () => {
      onTestFinished(cleanUp)
      const { url } = await startServers(kind)
      const released = await import(`${await releasedVersion()}/dist/index.js`)
      const oldOnce = released.createOnce({ store: await openOld(url), tenant: 'shop', logger: silent })
      const labelled = (order) => ({ labels: { order } })
      await Promise.all(
        Array.from({ length: 30 }, (_, order) => oldOnce(`paid-${order}`, {}, () => order, labelled(order))),
      )
      await oldOnce('unknown', {}, () => Promise.reject(new Error('No answer')), labelled(7)).catch(() => {})
      await oldOnce.close()

      const store = await opened(url)
      const id = { tenant: 'shop', key: 'paid-7' }
      const before = (await store.get(id)).row
      const keys = createKeys({ store, logger: silent })
      const found = async () => (await keys.list({ labels: { order: '7' } })).keys.map(({ key }) => key).sort()
      async function catchUpAfter(ms) {
        const list = (query) => store.list(query).then((page) => ({ ...page, now: page.now + ms }))
        const records = new Records({ ...store, list }, systemRuntime, new Events(Date.now, silent), 5000)
        for (;;) {
          const progress = await catchUp(records)
          if (progress !== 'more') return progress
        }
      }
      expect({ pass: await catchUpAfter(0), found: await found() }).toEqual({
        pass: 'later',
        found: ['paid-7', 'unknown'],
      })
      expect({ pass: await catchUpAfter(86_400_000), found: await found() }).toEqual({
        pass: 'done',
        found: ['paid-7', 'unknown'],
      })
      expect((await store.get(id)).row).toEqual(before)
    },
  )
}

test.skipIf(!has('redis-server'))(
  'Redis purges a row that lost its TTL, and keeps one whose life 0.1.0 has lengthened',
  LONG,
  async () => {
    const { url } = await startServers('redis')
    const old = await openOld(url)
    await old.insert(row('old', { lifetime: 1500, open: true }))
    const store = await opened(url)
    await store.insert(row('lengthened', { lifetime: 0 }))
    await old.swap(row('lengthened'), 1)
    await until('it is purged', () => store.purge(100))
    expect((await store.list({ limit: 100 })).rows.map(({ key }) => key)).toEqual(['lengthened'])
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
      await opened(url)
      const read = `'{}', '{}', '{}', '{}', '{k}', '{t}', '{null}', '{null}', '{null}', '{null}', '{null}', '{null}', '{null}', '{null}'`
      for (const role of ['anon', 'authenticated', 'viewer']) {
        for (const statement of [
          'select body from unavez_keys',
          'delete from unavez_keys',
          'truncate unavez_keys',
          'delete from unavez_migrations',
          'select key from unavez_lookups',
          `select unavez_batch(${read}, '{}', '{}', '{}', '{}')`,
          "select unavez_apply('{null,null,0,0,0,1,1,0}', 'kt')",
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
})
