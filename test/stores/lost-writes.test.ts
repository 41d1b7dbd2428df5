/** A store that has forgotten must not pass for a new one. */
import { randomUUID } from 'node:crypto'
import { existsSync } from 'node:fs'
import Database from 'better-sqlite3'
import { afterAll, beforeAll, describe, expect, onTestFinished, test } from 'vitest'
import { startLink } from '../../harness/link.js'
import { backUp, emptyStore } from '../../harness/losses.js'
import { inMongodb } from '../../harness/mongodb.js'
import { mysql } from '../../harness/mysql.js'
import { sql, startPostgres } from '../../harness/postgres.js'
import { CLI, cleanUp, Process, scratchFolder, until } from '../../harness/processes.js'
import { has } from '../../harness/programs.js'
import { redis, startCluster } from '../../harness/redis.js'
import { ALL_STORE_KINDS, initStore, isInstalled, startServers, startStore } from '../../harness/stores.js'
import { createKeys, createOnce, openStore } from '../../src/index.js'
import { guarded } from '../support/guarded.js'
import { latch, post, silent, startGateway, startUpstream, unavez } from '../support/http.js'
import { LONG, quickOn } from '../support/long.js'
import { acceptLoss, opened, readinessOf, row, untilReady } from '../support/stores.js'

for (const kind of ALL_STORE_KINDS) {
  describe.skipIf(!isInstalled(kind))(kind, quickOn(['sqlite'], kind), () => {
    let started
    beforeAll(async () => {
      started = await startServers(kind)
    })
    afterAll(cleanUp)
    const command = async (name) => {
      const { code, stdout } = await unavez(['store', name, '--json', '--store', started.url])
      return { code, ...JSON.parse(stdout) }
    }

    test('neither the gateway nor the library creates a store, and "store init" does so once', async () => {
      const flags = ['--upstream', 'http://127.0.0.1:1', '--tenant', 'fixed:shop', '--port', '0']
      expect(await unavez(['gateway', ...flags, '--store', started.url], { timeout: 20_000 })).toMatchObject({
        code: 1,
        stderr: expect.stringContaining('npx unavez store init --store'),
      })
      await expect(openStore(started.url)).rejects.toMatchObject({ code: 'UNAVEZ_NO_STORE' })

      const first = await command('init')
      expect(first).toMatchObject({ code: 0, status: 'serving', id: expect.stringMatching(/^[0-9a-f-]{36}$/) })
      expect({ again: (await command('init')).id, opened: (await opened(started.url)).id }).toEqual({
        again: first.id,
        opened: first.id,
      })
    })

    test('emptied under running gateways, it stops them all until the loss is accepted', async () => {
      await initStore(started.url)
      const [key, upstream] = [randomUUID(), await startUpstream()]
      const start = () => startGateway(upstream.url, ['--store', started.url, '--admin-port', '0'])
      const [busy, idle] = await Promise.all([start(), start()])
      const first = await post(busy.url, key)
      await emptyStore(started)
      const retry = await post(busy.url, key)
      expect({ first: first.status, retry: retry.status, runs: upstream.runs(key) }).toEqual({
        first: 201,
        retry: 503,
        runs: 1,
      })

      await idle.process.printed(/"level":"error".*The store is stopped/)
      expect(await readinessOf(idle)).toBe('store-lost-writes')
      expect(await (await fetch(`${idle.admin}/metrics`)).text()).toMatch(/^unavez_store_stopped 1$/m)
      // A deleted file is not there to be marked. Creating it again must not end the stop.
      await initStore(started.url)
      await until('it is marked', async () => (await command('status')).code === 1)
      expect(await command('init')).toMatchObject({ code: 1, status: 'lost-writes' })
      const later = await start()
      expect({ later: (await post(later.url, key)).status, runs: upstream.runs(key) }).toEqual({ later: 503, runs: 1 })

      expect((await acceptLoss(started.url)).stdout).toMatch(/is ready.\nAna accepted a loss at .*: reconciled by hand/)
      for (const gateway of [busy, idle, later]) {
        await untilReady(gateway)
        expect((await post(gateway.url, randomUUID())).status).toBe(201)
      }
    })

    test.skipIf(kind === 'cluster' || kind === 'sharded')(
      'a batch of replays writes no witness, and so needs no sync',
      async () => {
        const [store, key] = [await opened(started.url), randomUUID()]
        const counters = 'select sum(revision) as writes from unavez_keys where length(body) = 0 and revision <= 1000'
        const onMysql = async () => (await mysql(started.url, counters))[0].writes
        const writes = {
          mysql: onMysql,
          mariadb: onMysql,
          mongodb: () =>
            inMongodb(started.url, async (db) => (await db.command({ serverStatus: 1 })).metrics.document.updated),
          sqlite: () => new Database(started.url.slice('sqlite:'.length)).prepare(counters).get().writes,
          postgres: async () => (await sql(started.url, counters))[0].writes,
          redis: async () => /rdb_changes_since_last_save:(\d+)/.exec(await redis(started.url, 'INFO'))[1],
        }[kind]
        await store.insert(row(key))
        const before = await writes()
        for (let replay = 0; replay < 400; replay++) await store.insert(row(key))
        // The heartbeat still writes one a second.
        expect((await writes()) - before).toBeLessThan(200)
        expect(await store.insert(row(randomUUID()))).toMatchObject({ written: true })
      },
    )

    test('restored from a backup, it stops; verdicts still work, and held outcomes are saved after acceptance', async () => {
      const [unknown, paid, running] = [randomUUID(), randomUUID(), randomUUID()]
      const [arrived, finish] = [latch(), latch()]
      const store = await opened(started.url)
      const { send, runs, info } = guarded({ store, storeTimeout: 1000 }, (operation) => {
        if (operation.key === unknown) throw new Error('the provider hung up')
        if (operation.key === running) return arrived.open() ?? finish.then(() => new Response('late', { status: 201 }))
        return new Response('paid', { status: 201 })
      })
      await send(unknown).catch(() => {})
      const restore = await backUp(started)
      await send(paid)
      const underWay = send(running)
      await arrived
      await restore()
      expect({ retry: (await send(paid)).status, runs: runs.length }).toEqual({ retry: 503, runs: 3 })
      await until('it is stopped', async () => (await store.status()).stopped)
      finish.open()
      expect((await underWay).text).toBe('late')

      const verdict = [
        'keys',
        'resolve',
        unknown,
        '--tenant',
        'shop',
        '--not-executed',
        '--force',
        '--reason',
        'voided',
      ]
      expect(await unavez([...verdict, '--store', started.url])).toMatchObject({ code: 0 })
      await acceptLoss(started.url)
      await until('the outcome is saved', async () => (await info(running))?.state === 'completed')
      expect({ settled: (await info(unknown)).state, replay: (await send(running)).text, runs: runs.length }).toEqual({
        settled: 'released',
        replay: 'late',
        runs: 3,
      })
    })

    test('restored from a backup, it puts in doubt each step that a paused operation may have run since', async () => {
      const store = await opened(started.url)
      const once = createOnce({ store, logger: silent, name: 'payouts', tenant: 'shop' })
      onTestFinished(() => once.close())
      const [keys, effects] = [createKeys({ store }), []]
      const [manual, asked] = [randomUUID(), randomUUID()]
      let isBankDown = true
      const payOut = once.define(
        'pay-out',
        async (_input, { key, step }) => {
          const send = (name) => () => {
            if (isBankDown) throw new Error('refused')
            return effects.push(`${key} ${name}`)
          }
          const reconcile = key === asked ? () => ({ outcome: 'executed', value: 0 }) : undefined
          await step('send', send('send'), { classifyError: () => true, reconcile })
          await step('notify', send('notify'), { reconcile })
        },
        { backoff: 50, maxBackoff: 50, maxAttempts: Infinity },
      )
      const info = (key) => keys.get({ tenant: 'shop', key })
      const reaches = (key, wanted) => until(`it is ${wanted}`, async () => (await info(key))?.state === wanted)
      for (const key of [manual, asked]) await payOut(key, {}).catch(() => {})
      const restore = await backUp(started)
      isBankDown = false
      for (const key of [manual, asked]) await reaches(key, 'completed')
      await restore()
      await until('it is stopped', async () => (await store.status()).stopped)
      await acceptLoss(started.url)

      await reaches(asked, 'completed')
      await reaches(manual, 'unknown')
      const resolve = (verdict, options) =>
        keys.resolve({ tenant: 'shop', key: manual }, verdict, { by: 'Ana', reason: 'asked the bank', ...options })
      expect(await resolve({ outcome: 'not-executed' }, { step: 'send' })).toMatchObject({ refusal: 'too-early' })
      await resolve({ outcome: 'executed', value: 1 }, { step: 'send' })
      await until('the next step is in doubt', async () => {
        const { state, steps } = await info(manual)
        return state === 'unknown' && steps.length === 2
      })
      expect({ cause: (await info(manual)).cause, effects: effects.length }).toEqual({
        cause: 'lost-writes',
        effects: 4,
      })
      await resolve({ outcome: 'not-executed' }, { step: 'notify', force: true })
      await reaches(manual, 'completed')
      expect(effects.slice(4)).toEqual([`${manual} notify`])
    })

    test.skipIf(kind === 'redis')('emptied while no process ran, it opens stopped', async () => {
      if (kind === 'sqlite') new Database(started.url.slice('sqlite:'.length)).exec('delete from unavez_keys').close()
      // Of a cluster, one server is flushed. A single Redis keeps no schema, and is refused as no store at all.
      else await emptyStore({ ...started, servers: started.servers.slice(0, 1) })
      const { send, runs } = guarded({ store: await opened(started.url, { create: true }) })
      expect({ status: (await send('k')).status, runs }).toEqual({ status: 503, runs: [] })
      expect(await command('status')).toMatchObject({
        code: 1,
        stopped: { detail: expect.stringContaining('emptied') },
      })
    })
  })
}

test('the gateway, started in another folder, leaves no file there', async () => {
  const cwd = scratchFolder()
  const { stderr } = await unavez(['gateway', '--upstream', 'http://127.0.0.1:1', '--tenant', 'fixed:a'], { cwd })
  expect(stderr).toContain(`npx unavez store init --store sqlite:${cwd}/unavez.db`)
  expect(existsSync(`${cwd}/unavez.db`)).toBe(false)
})

test.each([['store', 'init'], ['keys', 'list'], ['console']])('%s names a blank store setting', async (...command) => {
  const { code, stderr } = await unavez(command, { env: { UNAVEZ_STORE: ' ' } })
  expect({ code, stderr }).toEqual({ code: 1, stderr: expect.stringMatching(/UNAVEZ_STORE.*blank/) })
})

test('a process that started during a stop stays stopped when a backup from before it is restored', async () => {
  const started = await startServers('sqlite')
  await initStore(started.url)
  const restore = await backUp(started)
  new Database(started.url.slice('sqlite:'.length)).exec("update unavez_keys set tenant = 'gone'").close()
  const store = await opened(started.url)
  await restore()
  expect((await store.status()).stopped).toMatchObject({ cause: 'lost-writes' })
})

test('a deleted SQLite file is made again only by "store init", and then its loss is accepted', async () => {
  const started = await startStore('sqlite')
  const store = await opened(started.url)
  await emptyStore(started)
  await expect(store.insert(row('k'))).rejects.toMatchObject({ code: 'UNAVEZ_STORE_STOPPED' })
  expect(await acceptLoss(started.url)).toMatchObject({ code: 1, stderr: expect.stringContaining('store init') })
  await unavez(['store', 'init', '--store', started.url])
  await acceptLoss(started.url, {}, '--restored')
  await until('it serves again', () => store.insert(row('k')))
  expect((await (await opened(started.url)).get(row('k'))).row).toBeDefined()
})

test('a console that sees a loss shows it, and no tool that only reads stops the store', async () => {
  const started = await startStore('sqlite')
  const restore = await backUp(started)
  const tool = new Process(process.execPath, [CLI, 'console', '--store', started.url, '--port', '0'])
  onTestFinished(() => tool.kill())
  const admin = await tool.printed(/is at (http:[^/]*\/\/[^/]+)/)
  await readinessOf({ admin })
  await restore()
  expect(await readinessOf({ admin })).toBe('store-lost-writes')
  const db = new Database(started.url.slice('sqlite:'.length))
  const stops = db.prepare("select count(*) from unavez_keys where cast(body as text) like '%stopped%'").pluck()
  const afterConsole = stops.get()
  db.exec('delete from unavez_keys')
  for (const command of [['store', 'status'], ['keys', 'list'], ['report']])
    await unavez([...command, '--store', started.url])
  expect({ afterConsole, afterCommands: stops.get() }).toEqual({ afterConsole: 0, afterCommands: 0 })
  db.close()
})

test.skipIf(!has('postgres'))(
  'a failover to a PostgreSQL standby that is behind runs none of 20 retries',
  LONG,
  async () => {
    const primary = await startPostgres()
    let behind = false
    const replication = await startLink(
      () => primary.port,
      () => (behind ? 'drop' : 'pass'),
    )
    const standby = await startPostgres({}, { url: primary.url.replace(`${primary.port}`, `${replication.port}`) })
    let serving = primary
    const address = await startLink(() => serving.port)
    onTestFinished(() => [replication, address].forEach((link) => void link.close()))
    const store = await opened(`postgres://postgres@127.0.0.1:${address.port}/postgres`, { create: true })
    await until('the standby has the store', () => sql(standby.url, 'select from unavez_keys'))
    const { send, runs } = guarded({ store, logger: silent })
    const sendAll = async () =>
      new Set((await Promise.all(Array.from({ length: 20 }, (_, key) => send(`${key}`)))).map(({ status }) => status))

    behind = true
    const first = await sendAll()
    await primary.process.kill()
    await sql(standby.url, 'select pg_promote()')
    serving = standby
    expect({ first, retries: await sendAll(), runs: runs.length }).toEqual({
      first: new Set([201]),
      retries: new Set([503]),
      runs: 20,
    })
    expect((await (await opened(standby.url)).status()).stopped.detail).toContain('lacks writes')
  },
)

test.skipIf(!has('redis-server'))("one flushed server stops a cluster's other servers too", LONG, async () => {
  const nodes = await startCluster()
  const store = await opened(nodes[0].url, { create: true })
  await redis(nodes[2].url, 'FLUSHALL')
  const writeAll = (to) => Promise.allSettled(Array.from({ length: 60 }, () => to.insert(row(randomUUID()))))
  await writeAll(store)
  const results = await writeAll(await opened(nodes[0].url))
  expect(new Set(results.map(({ reason }) => reason?.code))).toEqual(new Set(['UNAVEZ_STORE_STOPPED']))
})
