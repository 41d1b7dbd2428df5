/** Real processes and servers, under a clock that libfaketime moves. */
import { randomUUID } from 'node:crypto'
import Database from 'better-sqlite3'
import { describe, expect, onTestFinished, test } from 'vitest'
import { movableClock } from '../../harness/clock.js'
import { startMysql } from '../../harness/mysql.js'
import { startPostgres } from '../../harness/postgres.js'
import { CLI, Process, until } from '../../harness/processes.js'
import { has } from '../../harness/programs.js'
import { startRedis } from '../../harness/redis.js'
import { initStore, isInstalled, startStore } from '../../harness/stores.js'
import { held, leapAtStart, leapSince } from '../../src/stores/kit/clock.js'
import { post, startGateway, startUpstream, unavez } from '../support/http.js'
import { LONG, quickOn } from '../support/long.js'
import { acceptLoss, readinessOf, untilReady } from '../support/stores.js'

const [MINUTE, DAY] = [60, 86_400]
const YEAR = 365 * DAY

/** A store on a movable clock. SQLite's clock is that of the processes that use it. */
async function deployment(kind, ...flags) {
  const clock = movableClock()
  const start = {
    sqlite: () => startStore(kind),
    postgres: () => startPostgres({}, undefined, clock.env),
    redis: () => startRedis({}, clock.env),
    mariadb: () => startMysql('mariadb', {}, clock.env),
  }
  const [{ url }, upstream] = [await start[kind](), await startUpstream()]
  await initStore(url)
  const env = kind === 'sqlite' ? clock.env : {}
  const all = ['--store', url, '--admin-port', '0', '--sweep-interval', '50ms', ...flags]
  return { clock, url, upstream, env, gateway: () => startGateway(upstream.url, all, env) }
}

/** The status, and whether it was a replay. */
const answer = async ({ url }, key) => post(url, key).then(({ status, replayed }) => (replayed ? 'replay' : status))

for (const kind of ['sqlite', 'postgres', 'redis', 'mariadb']) {
  describe.skipIf(!isInstalled(kind) || !has('faketime'))(kind, quickOn(['sqlite'], kind), () => {
    test('a leap of a year, either way, stops the store and costs no key', async () => {
      const { clock, url, upstream, env, gateway } = await deployment(kind)
      const running = await gateway()
      for (const leap of [YEAR, -YEAR]) {
        const [key, fresh] = [randomUUID(), randomUUID()]
        await post(running.url, key)
        clock.set(leap)
        const during = {
          retry: await answer(running, key),
          fresh: await answer(running, fresh),
          ready: await readinessOf(running),
        }
        expect(during).toEqual({ retry: 503, fresh: 503, ready: 'store-clock-leap' })
        clock.set(0)
        expect(await answer(running, key)).toBe(503)
        await acceptLoss(url, { env })
        await untilReady(running)
        expect({ retry: await answer(running, key), runs: upstream.runs(key) }).toEqual({ retry: 'replay', runs: 1 })
      }
    })

    test('a process that starts during a leap takes no key for expired', async () => {
      const { clock, upstream, gateway } = await deployment(kind)
      const before = await gateway()
      await post(before.url, 'k')
      await before.process.terminate()
      clock.set(YEAR)
      const during = await gateway()
      // On one clock, this cannot be told from a service that was off for a year.
      expect(await answer(during, 'k')).toBe(kind === 'sqlite' ? 'replay' : 503)
      expect(upstream.runs('k')).toBe(1)
    })
  })
}

describe.skipIf(!has('faketime'))('leaps that are not plainly wrong', LONG, () => {
  test.skipIf(!has('postgres'))(
    'after a step of seconds a process serves, and after one past the grace period, on the server alone, it does not',
    async () => {
      const { clock, gateway } = await deployment('postgres')
      const running = await gateway()
      const statuses = {}
      for (const seconds of [5, -5, 10 * MINUTE]) {
        clock.set(seconds)
        statuses[seconds] = await answer(running, randomUUID())
      }
      expect(statuses).toEqual({ 5: 201, '-5': 201, 600: 503 })
    },
  )

  test('after a paused machine it serves on, expires nothing, and gives attempts their grace period again', async () => {
    const { clock, url, upstream, env, gateway } = await deployment('sqlite', '--retention', '1d')
    const running = await gateway()
    await post(running.url, 'paid')
    const held = upstream.hold('under-way')
    const underWay = post(running.url, 'under-way')
    await held.arrived
    const db = new Database(url.slice('sqlite:'.length))
    const revisionOfWitnesses = () =>
      db.prepare("select sum(revision) from unavez_keys where cast(key as text) like 'witness%'").pluck().get()

    clock.set(3 * DAY)
    expect({
      paid: await answer(running, 'paid'),
      underWay: (await post(running.url, 'under-way')).code,
      fresh: await answer(running, 'fresh'),
    }).toEqual({
      paid: 'replay',
      underWay: 'IDEMPOTENCY_IN_FLIGHT',
      fresh: 201,
    })
    held.release.open()
    await underWay
    const seen = revisionOfWitnesses()
    await until('a heartbeat has passed, and with it some purges', () => revisionOfWitnesses() > seen + 1)
    db.close()
    expect({ paid: await answer(running, 'paid'), underWay: await answer(running, 'under-way') }).toEqual({
      paid: 'replay',
      underWay: 'replay',
    })
    expect((await unavez(['store', 'status', '--store', url], { env })).stdout).toContain('No key expires until')
  })

  test('after such a leap, a verdict of "not executed" is still too early, and the claim keeps its time', async () => {
    const { clock, url, upstream, env, gateway } = await deployment('sqlite', '--timeout', '200ms')
    const running = await gateway()
    upstream.hold('k')
    expect((await post(running.url, 'k')).status).toBe(504)
    const keys = (...args) => unavez(['keys', ...args, 'k', '--tenant', 'shop', '--store', url], { env })
    const claimedAt = async () => JSON.parse((await keys('show', '--json')).stdout).claimedAt
    const before = await claimedAt()

    clock.set(20 * MINUTE)
    expect(await answer(running, 'fresh')).toBe(201)
    expect(await keys('resolve', '--not-executed', '--reason', 'not found')).toMatchObject({
      code: 1,
      stderr: expect.stringContaining('grace'),
    })
    // A `repeatable` window counts from the claim, and the provider's clock has not stood still.
    expect({ before, after: await claimedAt() }).toEqual({ before: expect.any(String), after: before })
  })

  test("a dead process's witnesses are purged, and a frozen one that wakes without its own raises no alarm", async () => {
    const { clock, url, gateway } = await deployment('sqlite')
    const [frozen, other] = [await gateway(), await gateway()]
    await post(frozen.url, 'k')
    const db = new Database(url.slice('sqlite:'.length))
    // It must not be frozen with the file's lock in its hands.
    db.exec('begin immediate')
    frozen.process.signal('SIGSTOP')
    db.exec('commit')
    const oldWitnesses = () =>
      db
        .prepare("select count(*) from unavez_keys where cast(key as text) like 'witness%' and claimed_at < ?")
        .pluck()
        .get(Date.now() + 1000)
    expect(oldWitnesses()).toBeGreaterThan(0)
    // Expiry is held back for as long as each step, so the next one outlasts the hold.
    for (const days of [2, 5]) {
      clock.set(days * DAY)
      expect(await answer(other, randomUUID())).toBe(201)
    }
    await until('the witnesses are purged', () => oldWitnesses() === 0)
    db.close()
    frozen.process.signal('SIGCONT')
    await untilReady(frozen)
    expect(await answer(frozen, 'k')).toBe('replay')
  })
})

// The store's clock moves on by 35 s, and the sleeper's clocks and uptime do not.
for (const kind of ['postgres', 'redis', 'mariadb']) {
  describe.skipIf(!isInstalled(kind) || !has('faketime'))(
    `a machine that slept, on ${kind}`,
    quickOn(['redis'], kind),
    () => {
      const statusOf = async (url, { env }) => (await unavez(['store', 'status', '--store', url], { env })).stdout

      test('stops nobody, and serves on the word of a process that was awake', async () => {
        const { clock, url, upstream, gateway } = await deployment(kind)
        const [sleeper, awake] = [await gateway(), await startGateway(upstream.url, ['--store', url], clock.env)]
        await post(sleeper.url, 'paid')
        sleeper.process.signal('SIGSTOP')
        clock.set(35)
        expect(await answer(awake, 'meanwhile')).toBe(201)
        sleeper.process.signal('SIGCONT')
        expect({
          sleeper: await answer(sleeper, 'paid'),
          awake: await answer(awake, 'later'),
          status: await statusOf(url, clock),
        }).toEqual({ sleeper: 'replay', awake: 201, status: expect.stringContaining('is ready') })
      })

      test('waits by itself until its clock is set, if nobody was awake', async () => {
        const [{ clock, url, upstream }, own] = [await deployment(kind), movableClock()]
        const sleeper = await startGateway(upstream.url, ['--store', url, '--admin-port', '0'], own.env)
        await post(sleeper.url, 'paid')
        clock.set(35)
        expect({
          sleeper: await answer(sleeper, 'paid'),
          ready: await readinessOf(sleeper),
          status: await statusOf(url, clock),
        }).toEqual({ sleeper: 503, ready: 'store-clock-ahead', status: expect.stringContaining('is ready') })
        own.set(35)
        await untilReady(sleeper)
        expect(await answer(sleeper, 'paid')).toBe('replay')
      })

      test.each([35, YEAR])('with an open console, stops nothing after %i s', async (seconds) => {
        const { clock, url } = await deployment(kind)
        const tool = new Process(process.execPath, [CLI, 'console', '--store', url, '--port', '0'])
        onTestFinished(() => tool.kill())
        const admin = await tool.printed(/is at (http:[^/]*\/\/[^/]+)/)
        clock.set(seconds)
        await until('the console has noticed', async () => (await readinessOf({ admin })).startsWith('store-clock'))
        expect(await statusOf(url, clock)).toContain('is ready')
      })
    },
  )
}

test('a leap is allowed for on an open row, however long ago its expiry was', () => {
  const hold = { from: 1_000_000, to: 2_000_000, until: 3_000_000, attempts: true }
  const leapOn = (open) => held({ open, claimedAt: 1, expiresAt: 2 }, hold).leap
  expect([leapOn(true), leapOn(false)]).toEqual([{ from: 1_000_000, to: 2_000_000 }, undefined])
})

describe('judging a clock', () => {
  const [start, day] = [1_800_000_000_000, DAY * 1000]
  const anchor = { now: start, uptime: 0, wall: start }
  const verdictOn = (leap) => (leap === undefined ? 'none' : leap.certain ? 'stop' : leap.isAhead ? 'wait' : 'hold')

  test.each([
    ['a laptop that slept for 40 days', { store: 40 * day, uptime: 40 * day, wall: 40 * day }, 'none'],
    ["a leap of the application's clock alone", { store: 1000, uptime: 1000, wall: 400 * day }, 'none'],
    ['a virtual machine that was paused for a night', { store: day / 2, uptime: 1000, wall: day / 2 }, 'hold'],
    ["an hour's leap of the server alone", { store: day / 24, uptime: 1000, wall: 1000 }, 'wait'],
    ["an hour's leap back of the server alone", { store: -day / 24, uptime: 1000, wall: 1000 }, 'stop'],
  ])('while running: %s', (_name, { store, uptime, wall }, verdict) => {
    expect(verdictOn(leapSince(anchor, start + store, { uptime, wall: start + wall }))).toBe(verdict)
  })

  test('a snapshot that wakes after 40 days goes by what other processes saw meanwhile', () => {
    const now = start + 40 * day
    const after = (others) => verdictOn(leapSince(anchor, now, { uptime: 1000, wall: now }, others))
    expect({
      busyService: after({ noted: now - 5000 }),
      quietService: after({ noted: now - day }),
      nobody: after({ noted: start }),
      onlyANewcomer: after({ noted: now, hold: { from: start, to: now, until: now + day, attempts: false } }),
    }).toEqual({ busyService: 'none', quietService: 'hold', nobody: 'stop', onlyANewcomer: 'stop' })
  })

  test.each([
    ['a service that was off for a month', { store: 31 * day, wall: 31 * day }, 'hold'],
    ["ten minutes off, and an application's clock that says 1970", { store: 600_000, wall: -start }, 'hold'],
    ['a machine that boots in 1970', { store: -start, wall: -start }, 'stop'],
  ])('at the start: %s', (_name, { store, wall }, verdict) => {
    expect(verdictOn(leapAtStart(start, start + store, { uptime: 0, wall: start + wall }))).toBe(verdict)
  })
})
