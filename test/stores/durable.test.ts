/** The promise on each durable store: under races, crashes and outages. */
import { randomUUID } from 'node:crypto'
import Database from 'better-sqlite3'
import { afterAll, beforeAll, describe, expect, onTestFinished, test, vi } from 'vitest'
import { adminCommand } from '../../harness/mongodb.js'
import { mysql } from '../../harness/mysql.js'
import { sql } from '../../harness/postgres.js'
import { cleanUp, until } from '../../harness/processes.js'
import { clusterIsUp, redis } from '../../harness/redis.js'
import { ALL_STORE_KINDS, isInstalled, STORE_KINDS, startStore } from '../../harness/stores.js'
import { createKeys, createOnce, openStore } from '../../src/index.js'
import { guarded, intercepted } from '../support/guarded.js'
import { latch, post, silent, startGateway, startUpstream, unavez } from '../support/http.js'
import { LONG, quickOn } from '../support/long.js'

const down = () => Promise.reject(new Error('down'))
const onEach = (servers, act) => Promise.all(servers.map(act))

/** Each breaks the store, and returns what mends it. */
function outagesOf(kind) {
  if (kind === 'sqlite') {
    const locking = ({ url }) => {
      const db = new Database(url.slice('sqlite:'.length)).exec('begin immediate')
      return () => db.close()
    }
    return { 'locked by a frozen process': locking }
  }
  const configuring =
    (on, off) =>
    async ({ servers }) => {
      await onEach(servers, on)
      return () => onEach(servers, off)
    }
  const readOnly =
    (value) =>
    async ({ url }) => {
      await sql(url, `alter system set default_transaction_read_only = ${value}`)
      await sql(url, 'select pg_reload_conf()')
      await until(
        'it applies',
        async () => (await sql(url, 'show transaction_read_only'))[0].transaction_read_only === value,
      )
    }
  const config =
    (...setting) =>
    ({ url }) =>
      redis(url, 'CONFIG', 'SET', ...setting)
  const redisOutages = {
    full: configuring(config('maxmemory', '1'), config('maxmemory', '0')),
    'read-only': configuring(config('min-replicas-to-write', '1'), config('min-replicas-to-write', '0')),
  }
  const setReadOnly = (value) => (server) => mysql(server.url, `set global read_only = ${value}`)
  const mysqlOutages = { 'read-only': configuring(setReadOnly(1), setReadOnly(0)) }
  const mongodbOutages = {
    locked: configuring(
      ({ url }) => adminCommand(url, { fsync: 1, lock: true }),
      ({ url }) => adminCommand(url, { fsyncUnlock: 1 }),
    ),
  }
  return {
    down: configuring(
      (server) => server.process.kill(),
      (server) => server.start(),
    ),
    frozen: configuring(
      (server) => server.process.signal('SIGSTOP'),
      (server) => server.process.signal('SIGCONT'),
    ),
    ...{
      postgres: { 'read-only': configuring(readOnly('on'), readOnly('off')) },
      redis: redisOutages,
      cluster: redisOutages,
      mysql: mysqlOutages,
      mariadb: mysqlOutages,
      mongodb: mongodbOutages,
    }[kind],
  }
}

for (const kind of ALL_STORE_KINDS) {
  describe.skipIf(!isInstalled(kind))(kind, quickOn(['sqlite'], kind), () => {
    let started
    let store
    beforeAll(async () => {
      started = await startStore(kind)
      store = await openStore(started.url)
    })
    afterAll(async () => {
      await store.close()
      cleanUp()
    })
    const gateways = (upstream, count, ...flags) =>
      Promise.all(Array.from({ length: count }, () => startGateway(upstream.url, ['--store', started.url, ...flags])))
    const stateOf = async (key) => (await createKeys({ store, logger: silent }).get({ tenant: 'shop', key }))?.state
    const backUp = () =>
      until(
        'the store is back',
        async () =>
          (kind === 'cluster' && (await clusterIsUp(started.servers))) || store.get({ tenant: 't', key: 'k' }),
      )

    test('50 duplicates over two processes wait for one run, and another key does not wait', async () => {
      const [key, upstream] = [randomUUID(), await startUpstream()]
      const two = await gateways(upstream, 2, '--profile', 'cord')
      const held = upstream.hold(key)
      const duplicates = Promise.all(Array.from({ length: 50 }, (_, index) => post(two[index % 2].url, key)))
      await held.arrived
      for (const { url } of two) expect((await post(url, randomUUID())).status).toBe(201)
      held.release.open()
      const answers = await duplicates
      expect([
        new Set(answers.map(({ status, text }) => status + text)).size,
        answers[0].status,
        upstream.runs(key),
      ]).toEqual([1, 201, 1])
    })

    test('after kill -9 a retry is in flight, then unknown, and the operator sees the key', async () => {
      const [key, upstream] = [randomUUID(), await startUpstream()]
      const [victim, survivor] = await gateways(upstream, 2, '--lease', '3s')
      const held = upstream.hold(key)
      post(victim.url, key).catch(() => {})
      await held.arrived
      await victim.process.kill()
      expect((await post(survivor.url, key)).code).toBe('IDEMPOTENCY_IN_FLIGHT')
      await until('the lease lapses', async () => (await stateOf(key)) === 'unknown')
      const listed = await unavez(['keys', 'list', '--state', 'unknown', '--json', '--store', started.url])
      expect(JSON.parse(listed.stdout)).toContainEqual(
        expect.objectContaining({ tenant: 'shop', key, state: 'unknown', cause: 'lease-lapsed' }),
      )
      expect([(await post(survivor.url, key)).code, upstream.runs(key)]).toEqual(['IDEMPOTENCY_CONFLICT', 1])
    })

    test('work that outlasts its lease three times is still in flight, and is stored', async () => {
      const [key, finish] = [randomUUID(), latch()]
      const { send, events, runs } = guarded({ store, lease: 900 }, () => finish.then(() => new Response('done')))
      const first = send(key)
      await until('nine renewals', () => events.filter(({ call }) => call === 'swap').length >= 9)
      expect((await send(key)).code).toBe('IDEMPOTENCY_IN_FLIGHT')
      finish.open()
      await first
      expect([(await send(key)).text, runs.length]).toEqual(['done', 1])
    })

    test('a worker that pauses before its write, and wakes after another finished, loses and replays', async () => {
      const [key, paused, wake] = [randomUUID(), latch(), latch()]
      const owner = guarded(
        { store },
        (_operation, runs) => new Response('owner', { status: runs.length === 1 ? 429 : 201 }),
      )
      await owner.send(key)
      const sleeper = guarded({
        store: intercepted(store, (call, perform) =>
          call === 'swap' ? (paused.open() ?? wake.then(perform)) : perform(),
        ),
      })
      const late = sleeper.send(key)
      await paused
      await owner.send(key)
      wake.open()
      expect([await late, sleeper.runs]).toMatchObject([{ text: 'owner', replayed: true }, []])
    })

    test('a reconciler that read a lapsed lease, and wakes after the owner finished, changes nothing', async () => {
      const [key, finish, asked, wake] = [randomUUID(), latch(), latch(), latch()]
      let renewing = false
      const stalled = intercepted(store, (call, perform) => (call === 'swap' && !renewing ? down() : perform()))
      const owner = guarded({ store: stalled, name: key, lease: 60, grace: 0 }, () =>
        finish.then(() => new Response('owner')),
      )
      const verdict = { outcome: 'executed', response: { status: 200, body: 'reconciler' } }
      const other = guarded({
        store,
        name: key,
        sweepInterval: 10,
        reconcile: () => asked.open() ?? wake.then(() => verdict),
      })
      const first = owner.send(key)
      await asked
      renewing = true
      finish.open()
      await first
      wake.open()
      await other.guard.close()
      expect((await owner.send(key)).text).toBe('owner')
    })

    test('a resend at the moment of the first reply is a replay, however slow the last write', async () => {
      const slowly = intercepted(store, (call, perform) =>
        call === 'swap' ? store.list({ limit: 1 }).then(perform) : perform(),
      )
      const [key, one, two] = [randomUUID(), guarded({ store: slowly }), guarded({ store })]
      await one.send(key)
      expect((await two.send(key)).replayed).toBe(true)
    })

    test('if the store fails after the effect, the caller gets its response and the key is never freed', async () => {
      let failing = true
      const key = randomUUID()
      const owner = guarded({
        store: intercepted(store, (call, perform) => (call === 'swap' && failing ? down() : perform())),
        storeTimeout: 1000,
        lease: 500,
      })
      const other = guarded({ store })
      expect([(await owner.send(key)).status, (await other.send(key)).code]).toEqual([201, 'IDEMPOTENCY_CONFLICT'])
      failing = false
      await until('it is saved', async () => (await stateOf(key)) === 'completed')
      expect([(await other.send(key)).json, other.runs]).toEqual([{ id: 1 }, []])
    })

    test('lost acknowledgements do not make a request collide with itself', async () => {
      let calls = 0
      const key = randomUUID()
      const { send, runs, info } = guarded({
        store: intercepted(store, (_call, perform) =>
          ++calls === 1 || calls === 4 ? perform().then(down) : perform(),
        ),
      })
      expect([(await send(key)).status, (await send(key)).replayed, runs.length, (await info(key)).history]).toEqual([
        201,
        true,
        1,
        [],
      ])
    })

    test('a claim that commits after its request gave up is released', async () => {
      const [key, arrive] = [randomUUID(), latch()]
      let late
      const slow = intercepted(store, (_call, perform) => {
        late = (late ?? arrive).then(perform)
        return late
      })
      const [gaveUp, other] = [guarded({ store: slow, storeTimeout: 300 }), guarded({ store })]
      expect((await gaveUp.send(key)).status).toBe(503)
      arrive.open()
      await until('it is released', async () => (await stateOf(key)) === 'released')
      expect([(await other.send(key)).status, gaveUp.runs]).toEqual([201, []])
    })

    test.each([3_600_000, -3_600_000])(
      "leases and expiry hold with the application's clock off by %i ms",
      async (skew) => {
        const [key, running, finish] = [randomUUID(), latch(), latch()]
        const owner = guarded(
          { store, retention: '30m' },
          () => running.open() ?? finish.then(() => new Response('done')),
        )
        const first = owner.send(key)
        await running
        vi.useFakeTimers({ toFake: ['Date'], now: Date.now() + skew })
        onTestFinished(() => void vi.useRealTimers())
        expect((await guarded({ store }).send(key)).code).toBe('IDEMPOTENCY_IN_FLIGHT')
        finish.open()
        await first
        const { expiresAt } = await owner.info(key)
        expect([(await owner.send(key)).replayed, Math.round((expiresAt - vi.getRealSystemTime()) / 600_000)]).toEqual([
          true,
          3,
        ])
      },
    )

    test.each(Object.entries(outagesOf(kind)))(
      'a store that is %s gives 503 and runs nothing; then the same key works',
      async (_name, breakStore) => {
        const [key, upstream] = [randomUUID(), await startUpstream()]
        const [gateway] = await gateways(upstream, 1, '--admin-port', '0')
        const readiness = async () => (await fetch(`${gateway.admin}/readyz`)).status
        expect([(await post(gateway.url, randomUUID())).status, await readiness()]).toEqual([201, 200])
        const mend = await breakStore(started)
        // The contract's limit, as a deadline on the request.
        const refused = post(gateway.url, key, undefined, {}, { signal: AbortSignal.timeout(5000) })
        const answers = await Promise.all([refused, readiness(), fetch(`${gateway.admin}/healthz`)]).finally(mend)
        expect(answers).toMatchObject([{ status: 503, code: 'IDEMPOTENCY_STORE_UNAVAILABLE' }, 503, { status: 200 }])
        await backUp()
        await until('it is ready', async () => (await readiness()) === 200)
        // A gateway that could not even read its notes has made no claim.
        await until('the key is free', async () => ['released', undefined].includes(await stateOf(key)))
        expect(upstream.runs(key)).toBe(0)
        expect([(await post(gateway.url, key)).status, upstream.runs(key)]).toEqual([201, 1])
      },
    )

    test.skipIf(kind === 'sqlite')('kill -9 of the server under load loses no acknowledged key', async () => {
      const once = createOnce({ store, tenant: randomUUID(), logger: silent })
      const acknowledged = []
      let loading = true
      const load = Array.from({ length: 32 }, async () => {
        while (loading) {
          const key = randomUUID()
          await once(key, {}, () => 'first').then(
            () => acknowledged.push(key),
            () => {},
          )
        }
      })
      await until('there is load', () => acknowledged.length > 1500)
      await onEach(started.servers, (server) => server.process.kill())
      // What comes back from here on may have been saved after the restart, by a retry.
      const before = [...acknowledged]
      loading = false
      await onEach(started.servers, (server) => server.start())
      await Promise.all([backUp(), ...load])
      expect(new Set(await Promise.all(before.map((key) => once(key, {}, () => 'again'))))).toEqual(new Set(['first']))
      await once.close()
    })

    const many = STORE_KINDS.includes(kind) ? 100_000 : 5000
    test(`${many} keys expire and are purged, and nothing of them remains`, { ...LONG, timeout: 300_000 }, async () => {
      const timers = () => process.getActiveResourcesInfo().filter((name) => name === 'Timeout').length
      const { engine } = guarded({ store, sweepInterval: 50 }).guard
      const request = {
        tenant: randomUUID(),
        fingerprint: '0'.repeat(40),
        labels: {},
        route: 'test',
        wait: true,
        rules: undefined,
        terms: {
          resumable: false,
          transactional: false,
          timeoutMs: 120_000,
          graceMs: 0,
          retentionMs: 1,
          repeatableMs: 0,
        },
      }
      const before = timers()
      const pay = async (key) =>
        (await engine.decide({ ...request, key })).attempt?.finish({ outcome: 'executed', payload: undefined })
      let made = 0
      const worker = async () => {
        while (made < many) {
          const key = `k${made++}`
          await (made % 1000 === 0 ? Promise.all([pay(key), pay(key)]) : pay(key))
        }
      }
      await Promise.all(Array.from({ length: 400 }, worker))
      const anyRow = async (after?) => {
        const { rows, next } = await store.list({ tenant: request.tenant, after, limit: 10 })
        return rows.length > 0 || (next !== undefined && anyRow(next))
      }
      await until('all are purged', async () => !(await anyRow()), 120_000)
      expect([engine.load, engine.decider.running.size, engine.decider.waiters.watches.size]).toEqual([
        { attempts: 0, waiters: 0, unsaved: 0 },
        0,
        0,
      ])
      // A connection pool has a few idle timers of its own.
      expect(timers()).toBeLessThan(before + 10)
    })
  })
}
