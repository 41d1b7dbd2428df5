/** Losses that come at the worst moment. Each test retries a paid key, which the store must not take again. */
import { createConnection } from 'mysql2/promise'
import pg from 'pg'
import { afterEach, describe, expect, onTestFinished, test, vi } from 'vitest'
import { startLink } from '../../harness/link.js'
import { backUp } from '../../harness/losses.js'
import { adminCommand, startReplicaSet } from '../../harness/mongodb.js'
import { mysql } from '../../harness/mysql.js'
import { sql } from '../../harness/postgres.js'
import { cleanUp, until } from '../../harness/processes.js'
import { redis } from '../../harness/redis.js'
import { isInstalled, startStore } from '../../harness/stores.js'
import { openMemory } from '../../src/index.js'
import { fateOf, LossCheck, MOST_USES, raise, Witnesses } from '../../src/stores/kit/loss-check.js'
import { bucketOf } from '../../src/stores/redis/layout.js'
import { latch } from '../support/http.js'
import { LONG } from '../support/long.js'
import { linkThatCanPause, opened, row } from '../support/stores.js'

const STOPPED = 'UNAVEZ_STORE_STOPPED'
const pay = (store, key) =>
  store.insert(row(key)).then(
    ({ written }) => (written ? 'taken' : 'known'),
    (error) => error.code ?? error.message,
  )

/** A new store, and a process that reaches it through a link. */
async function behindLink(kind) {
  const started = await startStore(kind)
  onTestFinished(cleanUp)
  const { port } = started.servers[0]
  const link = await linkThatCanPause(port)
  return { started, link, open: () => opened(started.url.replace(`:${port}`, `:${link.port}`)) }
}

/** After this, the stores that are opened beat only when the test says so. */
function takeOverHeartbeats() {
  vi.useFakeTimers({ toFake: ['setInterval', 'clearInterval'] })
  return () => vi.advanceTimersByTime(1000)
}
afterEach(() => vi.useRealTimers())

test('a process that has only just opened the store notices a loss of what another one wrote', async () => {
  const started = await startStore('sqlite')
  takeOverHeartbeats()
  const goBack = await backUp(started)
  await pay(await opened(started.url), 'paid')
  const young = await opened(started.url)
  await goBack()
  expect(await pay(young, 'paid')).toBe(STOPPED)
})

test('of two batches that ran at once, neither stands in for the other until a later one has found both', () => {
  const witnesses = new Witnesses({}, 0)
  const send = () => ({ checked: witnesses.latest, ...witnesses.next(0) })
  const acknowledge = ({ witness, checked }) => {
    witnesses.acknowledge(witness, checked)
    return witnesses.latest.length
  }
  const together = [send(), send()].map(acknowledge)
  const inTurn = [acknowledge(send()), acknowledge(send())]
  expect({ together, inTurn }).toEqual({ together: [1, 2], inTurn: [2, 1] })
})

test("a witness that another server's clock has purged a little early is no loss", async () => {
  const { witness } = raise({}, 0, undefined, 0)
  const fateAt = (now, row) => fateOf({ commit: async () => ({ answers: [{ written: false, now, row }] }) }, witness)
  const day = 86_400_000
  for (const gone of [undefined, { revision: 0 }])
    expect([await fateAt(day / 2, gone), await fateAt(day - 30_000, gone)]).toEqual(['lost', 'expired'])
})

describe('on a driver that fails on cue', () => {
  /** `around` is given each commit to run, and may fail before or after it. */
  function checkOnMemory() {
    const rows = openMemory()
    const server = { around: (_batch, commit) => commit() }
    async function commit({ conditions, calls }) {
      for (const { id, least } of conditions) if (!((await rows.get(id)).row?.revision >= least)) return 'refused'
      const apply = async ({ id, write, expected }) =>
        write ? rows.swap(write, expected) : { written: false, ...(await rows.get(id)) }
      return { now: 0, answers: await Promise.all(calls.map(apply)) }
    }
    const check = new LossCheck({ commit: (batch) => server.around(batch, () => commit(batch)) }, 0)
    const batchOf = (calls) => ({ partition: 0, conditions: [], calls })
    return {
      server,
      beat: () => check.beat(batchOf([]), Date.now()),
      insert: (key) => check.commit(batchOf([{ id: row(key), write: row(key) }]), Date.now()),
      witnesses: async () => (await rows.list({ limit: 9 })).rows.filter(({ key }) => key.startsWith('witness')),
      setBack: ({ tenant, key, revision }, to) => rows.swap(row(key, { tenant, revision: to }), revision),
    }
  }

  test('the beat after one whose answer was lost raises the pulse', async () => {
    const { server, beat, insert, witnesses, setBack } = checkOnMemory()
    await beat()
    const { around } = server
    server.around = (_batch, commit) => commit().then(() => Promise.reject(new Error('reset')))
    await expect(beat()).rejects.toThrow('reset')
    server.around = around
    await beat()
    await setBack((await witnesses())[0], 1)
    expect(await insert('paid')).toBe('refused')
  })

  test("a pulse's last row is still required once it has a new one", async () => {
    const { beat, insert, witnesses, setBack } = checkOnMemory()
    for (let count = 0; count < MOST_USES + 5; count++) await beat()
    const wornOut = (await witnesses()).find(({ revision }) => revision === MOST_USES)
    await setBack(wornOut, MOST_USES - 1)
    expect(await insert('paid')).toBe('refused')
  })

  test('a batch that overlaps a failed beat is checked again, and is not sent again if that check meets a lock', async () => {
    const { server, beat, insert } = checkOnMemory()
    server.around = async (_batch, commit) => {
      server.around = () => Promise.reject(Object.assign(new Error('lock timeout'), { code: '55P03' }))
      await beat().catch(() => {})
      return commit()
    }
    const { message, code } = await insert('k').catch((error) => error)
    expect({ message, code }).toEqual({ message: expect.stringMatching(/took a write.*lock timeout/), code: undefined })
  })
})

describe.skipIf(!isInstalled('postgres'))('PostgreSQL', LONG, () => {
  async function inOpenTransaction(url, text) {
    const client = new pg.Client(url).on('error', () => {})
    await client.connect()
    await client.query(`begin; ${text}`)
    return () => client.query('commit').finally(() => client.end())
  }
  const pulseOf = async (url) =>
    (await sql(url, "select sum(revision) from unavez_keys where position('witness' in key) = 1"))[0].sum
  /** Waits for two beats, because the second starts only once the first has been answered. */
  async function afterABeat(url, beat = () => {}) {
    for (let count = 0; count < 2; count++) {
      const before = await pulseOf(url)
      await until('a heartbeat has written', async () => {
        beat()
        return (await pulseOf(url)) !== before
      })
    }
  }

  test('a restore that deletes and inserts in one slow transaction stops the store', async () => {
    const { started, link, open } = await behindLink('postgres')
    const store = await open()
    await sql(started.url, 'create table backup as table unavez_keys')
    await pay(store, 'paid')
    await afterABeat(started.url)
    const commit = await inOpenTransaction(started.url, 'delete from unavez_keys; insert into unavez_keys table backup')
    // Meanwhile other payments go on, with witnesses that the restore knows nothing of.
    for (const key of ['a', 'b', 'c', 'd']) await link.before('witness', async () => {}).then(() => pay(store, key))
    await commit()
    expect(await pay(store, 'paid')).toBe(STOPPED)
  })

  test('a retry that waits for the locks of a transaction that empties the table is not taken', async () => {
    const { started, open } = await behindLink('postgres')
    const store = await open()
    await pay(store, 'paid')
    const commit = await inOpenTransaction(started.url, 'delete from unavez_keys')
    const outcomes = [await pay(store, 'paid')]
    const retries = (async () => {
      while (outcomes.at(-1) === '55P03') outcomes.push(await pay(store, 'paid'))
    })()
    const waiting = "select from pg_stat_activity where wait_event_type = 'Lock'"
    await until('a retry waits', async () => (await sql(started.url, waiting)).length)
    await commit()
    await retries
    expect(outcomes.at(-1)).toBe(STOPPED)
  })

  test('a claim that was held up on its way, while its twin paid and was lost, does not count', async () => {
    const { started, link, open } = await behindLink('postgres')
    const beat = takeOverHeartbeats()
    const [store, isHeld, release] = [await open(), latch(), latch()]
    const goBack = await backUp(started)
    void link.before('paid', async () => {
      isHeld.open()
      await release
    })
    const heldUp = pay(store, 'paid')
    await isHeld
    const twin = await pay(store, 'paid')
    await afterABeat(started.url, beat)
    await goBack()
    release.open()
    expect({ twin, isTakenAgain: (await heldUp) === 'taken' }).toEqual({ twin: 'taken', isTakenAgain: false })
  })

  test('a heartbeat whose answer is lost raises no alarm, and later ones still show a loss', async () => {
    const started = await startStore('postgres')
    onTestFinished(cleanUp)
    const [{ port }] = started.servers
    const fates = []
    const link = await startLink(
      () => port,
      (direction) => (direction === 'reply' && fates.shift()) || 'pass',
    )
    onTestFinished(() => link.close())
    const beat = takeOverHeartbeats()
    const store = await opened(started.url.replace(`:${port}`, `:${link.port}`))
    fates.push('reset')
    await afterABeat(started.url, beat)
    const goBack = await backUp(started)
    await afterABeat(started.url, beat)
    const { stopped } = await store.status()
    await goBack()
    expect({ stopped, after: await pay(store, 'paid') }).toEqual({ stopped: undefined, after: STOPPED })
  })
})

for (const kind of ['mysql', 'mariadb']) {
  describe.skipIf(!isInstalled(kind))(kind, LONG, () => {
    // A proxy can move to a replica that is behind between two statements, and close no connection.
    test("a loss between a batch's read and its write stops the store", async () => {
      const { started, link, open } = await behindLink(kind)
      takeOverHeartbeats()
      const store = await open()
      const goBack = await backUp(started)
      await pay(store, 'paid')
      await Promise.all([link.before('insert into', goBack), pay(store, 'meanwhile')])
      expect(await pay(store, 'paid')).toBe(STOPPED)
    })

    test('a write that waits for the locks of a restore does not put back the witness that it lost', async () => {
      const { started, open } = await behindLink(kind)
      takeOverHeartbeats()
      const [store, { url }] = [await open(), started.servers[0]]
      await mysql(url, 'create table backup like unavez_keys; insert into backup select * from unavez_keys')
      await pay(store, 'paid')
      const restorer = await createConnection({ uri: url, multipleStatements: true })
      await restorer.query('begin; delete from unavez_keys; insert into unavez_keys select * from backup')
      let isOver = false
      const meanwhile = pay(store, 'meanwhile').finally(() => (isOver = true))
      const writing = "select 1 from information_schema.processlist where info like 'insert into unavez_keys%'"
      await until('the write waits', async () => isOver || (await mysql(url, writing)).length)
      await restorer.query('commit').finally(() => restorer.end())
      await meanwhile
      expect(await pay(store, 'paid')).toBe(STOPPED)
    })
  })
}

describe.skipIf(!isInstalled('mongodb'))('MongoDB', LONG, () => {
  test("a loss between a batch's read and its write stops the store, also if that batch starts a new witness", async () => {
    const set = await startReplicaSet(1, { args: ['--setParameter', 'enableTestCommands=1'] })
    onTestFinished(cleanUp)
    const link = await linkThatCanPause(set.servers[0].port)
    takeOverHeartbeats()
    const store = await opened(`mongodb://127.0.0.1:${link.port}/payments?directConnection=true`, { create: true })
    const goBack = await backUp(set)
    await pay(store, 'paid')
    // The witness of a batch that fails is not used again.
    const data = { failCommands: ['bulkWrite'], errorCode: 8 }
    await adminCommand(set.url, { configureFailPoint: 'failCommand', mode: { times: 1 }, data })
    await pay(store, 'fails')
    await Promise.all([link.before('bulkWrite', goBack), pay(store, 'meanwhile')])
    expect(await pay(store, 'paid')).toBe(STOPPED)
  })
})

describe.skipIf(!isInstalled('cluster'))('a Redis Cluster', LONG, () => {
  // In a large cluster, a server may have only a few buckets.
  test('a loss in one bucket stops a process that has written no key there', async () => {
    const { url, servers } = await startStore('cluster')
    onTestFinished(cleanUp)
    takeOverHeartbeats()
    const pattern = `unavez:{${bucketOf(row('paid'))}}*`
    const namesOn = async (server) => (await redis(server.url, 'KEYS', pattern)).map(String)
    const backedUp = new Set((await Promise.all(servers.map(namesOn))).flat())
    const [writer, other] = [await opened(url), await opened(url)]
    await pay(writer, 'paid')
    for (const server of servers)
      for (const name of await namesOn(server)) if (!backedUp.has(name)) await redis(server.url, 'DEL', name)
    expect(await pay(other, 'paid')).toBe(STOPPED)
  })
})
