/** A planned stop loses nothing, and puts nothing in doubt. */
import { setTimeout as sleep } from 'node:timers/promises'
import Database from 'better-sqlite3'
import { afterEach, describe, expect, onTestFinished, test } from 'vitest'
import { backUp, dump } from '../../harness/losses.js'
import { sql } from '../../harness/postgres.js'
import { cleanUp, Process, ROOT, until } from '../../harness/processes.js'
import { ALL_STORE_KINDS, isInstalled, startStore } from '../../harness/stores.js'
import { createKeys, createOnce } from '../../src/index.js'
import { BEAT_MS } from '../../src/stores/kit/heartbeat.js'
import { latch, post, silent, startGateway, startUpstream, unavez } from '../support/http.js'
import { LONG, quickOn } from '../support/long.js'
import { queuePayouts, startPayouts } from '../support/payouts.js'
import { acceptLoss, opened, readinessOf, untilReady } from '../support/stores.js'

afterEach(cleanUp)

const command = (url, ...args) => unavez(['store', ...args, '--store', url])
const statusOf = async (url) => JSON.parse((await command(url, 'status', '--json')).stdout)

/** Every row's revision, the store's own among them. */
async function revisionsIn(url) {
  const revisions = {}
  for await (const { rows } of (await (await opened(url, { isCommand: true })).retire()).pages())
    for (const { tenant, key, revision } of rows) revisions[`${tenant} ${key}`] = revision
  return revisions
}

for (const kind of ALL_STORE_KINDS) {
  test.skipIf(!isInstalled(kind))(
    `${kind}: a pause refuses new work, lets running work save, and then ends all writes`,
    { ...quickOn(['sqlite'], kind), timeout: 120_000 },
    async () => {
      const [{ url }, upstream] = [await startStore(kind), await startUpstream()]
      const gateway = await startGateway(upstream.url, [
        '--store',
        url,
        '--admin-port',
        '0',
        '--sweep-interval',
        '50ms',
      ])
      await post(gateway.url, 'paid')
      const held = upstream.hold('running')
      const running = post(gateway.url, 'running')
      await held.arrived
      const pausing = command(url, 'pause')
      await until('it is pausing', async () => (await readinessOf(gateway)) === 'store-paused')
      expect({
        fresh: (await post(gateway.url, 'fresh')).status,
        isReplayed: (await post(gateway.url, 'paid')).replayed,
        status: (await statusOf(url)).status,
      }).toEqual({ fresh: 503, isReplayed: true, status: 'pausing' })
      held.release.open()
      expect((await running).status).toBe(201)
      expect(await pausing).toMatchObject({ code: 0, stdout: expect.stringContaining('has been paused since') })

      const before = await revisionsIn(url)
      const later = await startGateway(upstream.url, ['--store', url, '--admin-port', '0'])
      await sleep(2 * BEAT_MS)
      expect({
        fresh: (await post(later.url, 'fresh')).status,
        ready: await readinessOf(gateway),
        free: (await unavez(['keys', 'erase', 'paid', '--tenant', 'shop', '--reason', 'asked', '--store', url])).stderr,
        loss: (await acceptLoss(url)).stderr,
        revisions: await revisionsIn(url),
      }).toEqual({
        fresh: 503,
        ready: 'store-paused',
        free: expect.stringContaining('store resume'),
        loss: expect.stringContaining('which is no loss'),
        revisions: before,
      })
      const metrics = await (await fetch(`${gateway.admin}/metrics`)).text()
      expect(metrics.split('\n')).toEqual(expect.arrayContaining(['unavez_store_paused 1', 'unavez_store_stopped 0']))
      expect(metrics).not.toMatch(/faults_total.source="store". [1-9]/)
      expect(gateway.process.output).not.toContain('"level":"error"')

      expect(await command(url, 'resume')).toMatchObject({ code: 0, stdout: expect.stringContaining('is ready') })
      for (const one of [gateway, later]) await untilReady(one)
      expect({
        isReplayed: (await post(later.url, 'running')).replayed,
        fresh: (await post(gateway.url, 'fresh')).status,
        calls: upstream.calls.map(({ key }) => key),
      }).toEqual({ isReplayed: true, fresh: 201, calls: ['paid', 'running', 'fresh'] })
    },
  )
}

/** Starts a pause, and resolves once it waits for running work. */
async function beginPause(store) {
  const isWaiting = latch()
  const done = store.pause({ onWait: () => isWaiting.open() })
  await isWaiting
  return { done }
}

test('a running operation goes on through its further steps, and no queued one starts until the store resumes', async () => {
  const { url } = await startStore('sqlite')
  const bank = Object.assign(await queuePayouts(url, 3), { isDown: true })
  const [{ store, once, reaches }, effects, arrived, goOn] = [await startPayouts(url, bank), [], latch(), latch()]
  const running = once.define('two-steps', async (_input, { step }) => {
    await step('first', () => arrived.open() ?? goOn.then(() => effects.push('first')))
    await step('second', () => effects.push('second'))
  })('k', {})
  await arrived
  const { done } = await beginPause(await opened(url))
  bank.isDown = false
  goOn.open()
  await Promise.all([running, done])
  expect({ effects, paid: bank.paid }).toEqual({ effects: ['first', 'second'], paid: [] })
  await store.resume()
  await reaches('completed', 4)
  expect(bank.paid.length).toBe(3)
})

test('resume calls off a pause that still waits', async () => {
  const [store, arrived, goOn] = [await opened((await startStore('sqlite')).url), latch(), latch()]
  const once = createOnce({ store, tenant: 'shop', logger: silent })
  onTestFinished(() => once.close())
  const running = once('k', {}, () => arrived.open() ?? goOn.then(() => 'paid'))
  await arrived
  const { done } = await beginPause(store)
  await store.resume()
  await expect(done).rejects.toThrow('resumed meanwhile')
  goOn.open()
  expect([await running, await once('next', {}, () => 'ran')]).toEqual(['paid', 'ran'])
})

test(
  'a frozen process holds a pause up for its lease, writes nothing when it wakes, and saves after the resume',
  LONG,
  async () => {
    const [{ url }, upstream] = [await startStore('sqlite'), await startUpstream()]
    const frozen = await startGateway(upstream.url, ['--store', url, '--admin-port', '0', '--lease', '1s'])
    const held = upstream.hold('k')
    const running = post(frozen.url, 'k')
    await held.arrived
    // It must not be frozen with the file's lock in its hands.
    const db = new Database(url.slice('sqlite:'.length)).exec('begin immediate')
    frozen.process.signal('SIGSTOP')
    db.exec('commit').close()
    const store = await opened(url, { isCommand: true })
    await store.pause()
    const before = await revisionsIn(url)
    frozen.process.signal('SIGCONT')
    held.release.open()
    await running
    const stateOf = async () => (await createKeys({ store }).get({ tenant: 'shop', key: 'k' })).state
    expect({ state: await stateOf(), revisions: await revisionsIn(url) }).toEqual({
      state: 'unknown',
      revisions: before,
    })
    await store.resume()
    await until('the result is saved', async () => (await stateOf()) === 'completed')
    expect(upstream.runs('k')).toBe(1)
  },
)

test('a stopped store is neither paused nor resumed', async () => {
  const started = await startStore('sqlite')
  const restore = await backUp(started)
  const store = await opened(started.url)
  await restore()
  await until('it is stopped', async () => (await store.status()).stopped)
  for (const name of ['pause', 'resume'])
    expect(await command(started.url, name)).toMatchObject({ code: 1, stderr: expect.stringContaining('lacks writes') })
})

test.each([
  ['before the pause', false, 'a time before its pause'],
  ['a pause that has ended', true, 'a pause that has ended'],
])('a running process takes a store that has gone back to %s for a loss', async (_name, isOfPause, detail) => {
  const started = await startStore('sqlite')
  const store = await opened(started.url)
  if (isOfPause) await store.pause()
  const restore = await backUp(started)
  await (isOfPause ? store.resume() : store.pause())
  await restore()
  await expect(store.resume({ originalNeverResumed: true })).rejects.toThrow(detail)
})

describe.skipIf(!isInstalled('postgres'))('PostgreSQL', () => {
  test(
    'a planned dump and restore, beside an idle gateway, leaves none of 300 queued payouts in doubt',
    LONG,
    async () => {
      const [started, upstream] = [await startStore('postgres'), await startUpstream()]
      const { url } = started
      const bank = await queuePayouts(url, 300)
      const idle = await startGateway(upstream.url, ['--store', url, '--admin-port', '0'])
      await command(url, 'pause')
      await (await dump(started))(() => sleep(2 * BEAT_MS))

      const { stopped, isPausedCopy } = await statusOf(url)
      expect({ isPausedCopy, ...(await command(url, 'resume')) }).toMatchObject({
        isPausedCopy: true,
        code: 1,
        stderr: expect.stringMatching(`paused at ${stopped.at}.*--original-never-resumed`),
      })
      expect((await command(url, 'resume', '--original-never-resumed')).code).toBe(0)
      await untilReady(idle)
      await (await startPayouts(url, bank)).reaches('completed', 300)
      expect({ paid: bank.paid.length, accepted: (await statusOf(url)).accepted }).toEqual({
        paid: 300,
        accepted: null,
      })
    },
  )

  test('a stale dump of a paused store is a loss, and no copy of it is final', LONG, async () => {
    const started = await startStore('postgres')
    const { url } = started
    const bank = await queuePayouts(url, 5)
    await command(url, 'pause')
    const restore = await dump(started)
    await command(url, 'resume')
    const first = await startPayouts(url, bank)
    await first.reaches('completed', 5)
    await first.stop()
    await restore()

    const copy = await unavez(['store', 'copy', url, (await startStore('sqlite')).url])
    expect(copy).toMatchObject({ code: 1, stderr: expect.stringContaining('restored copy') })
    const second = await startPayouts(url, bank)
    expect((await acceptLoss(url)).code).toBe(0)
    await second.reaches('unknown', 5)
    expect(bank.paid.length).toBe(5)
  })

  test('a transaction whose process was frozen does not commit in the pause', LONG, async () => {
    const { url } = await startStore('postgres')
    await sql(url, 'create table ledger (amount int)')
    const program = `
      import { createOnce, openStore } from '${ROOT}/dist/index.js'
      const once = createOnce({ store: await openStore('${url}'), tenant: 'shop', lease: '1s' })
      async function work({ transaction }) {
        await transaction.query('insert into ledger values (1)')
        console.log('freezing')
        process.kill(process.pid, 'SIGSTOP')
      }
      console.log('ended:', await once('k', {}, work, { transaction: true }).then(() => 'paid', ({ code }) => code))`
    const frozen = new Process(process.execPath, ['--input-type=module', '--eval', program])
    await frozen.printed(/freezing/)
    await command(url, 'pause')
    frozen.signal('SIGCONT')
    await frozen.printed(/ended:/)
    expect(await sql(url, 'table ledger')).toEqual([])
  })
})
