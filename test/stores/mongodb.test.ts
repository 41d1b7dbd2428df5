import { randomUUID } from 'node:crypto'
import { cpSync, renameSync, rmSync } from 'node:fs'
import { afterAll, beforeAll, describe, expect, onTestFinished, test } from 'vitest'
import { startLink } from '../../harness/link.js'
import {
  adminCommand,
  inMongodb,
  moveKeys,
  primaryOf,
  rowsByShard,
  startReplicaSet,
  startServer,
  startShardedCluster,
} from '../../harness/mongodb.js'
import { cleanUp, scratchFolder, until } from '../../harness/processes.js'
import { initStore, isInstalled } from '../../harness/stores.js'
import { openStore } from '../../src/index.js'
import { LONG } from '../support/long.js'
import { racers } from '../support/racers.js'
import { acceptLoss, opened, row } from '../support/stores.js'

/** Inserts and swaps new keys until `event` is over. Gives the keys that were acknowledged, and the errors. */
async function underLoad(store, event) {
  const [keys, errors] = [[], []]
  let isOver = false
  const load = Array.from({ length: 16 }, async () => {
    while (!isOver) {
      const key = randomUUID()
      const pay = async () =>
        (await store.insert(row(key))).written && (await store.swap(row(key, { revision: 2 }), 1)).written
      await pay().then(
        (written) => (written ? keys.push(key) : errors.push('a new key lost')),
        (error) => errors.push(error.message),
      )
    }
  })
  await until('there is load', () => keys.length > 50)
  await event()
  const before = keys.length
  await until('the load goes on', () => keys.length > before + 50).finally(() => (isOver = true))
  await Promise.all(load)
  const revisions = await Promise.all(keys.map(async (key) => (await store.get(row(key))).row?.revision))
  return { errors, revisions: [...new Set(revisions)], stopped: (await store.status()).stopped }
}

describe.skipIf(!isInstalled('mongodb'))('a single server', LONG, () => {
  afterAll(cleanUp)

  test('the role readWrite is enough, and a dropped collection stops the store until it is made anew', async () => {
    const { url: anonymous } = await startServer('mongod', ['--auth'])
    const roles = [{ role: 'readWrite', db: 'payments' }]
    const urlOf = (user) => `${anonymous.replace('//', `//${user}:secret@`)}&authSource=admin`
    await adminCommand(anonymous, { createUser: 'owner', pwd: 'secret', roles: ['userAdminAnyDatabase'] })
    await adminCommand(urlOf('owner'), { createUser: 'app', pwd: 'secret', roles })
    const url = `${urlOf('app')}&w=0`
    await expect(openStore(url.replace('payments', ''))).rejects.toThrow(/names no database/)
    await initStore(url)
    const store = await opened(url)
    expect(await racers([store, await opened(url)])).toEqual({ inserts: 300, swaps: 300, misled: 0 })

    await inMongodb(urlOf('app'), (db) => db.dropCollection('unavez_keys'))
    await expect(store.insert(row('k'))).rejects.toMatchObject({ code: 'UNAVEZ_STORE_STOPPED' })
    await expect(openStore(url)).rejects.toMatchObject({ code: 'UNAVEZ_NO_STORE' })
    await initStore(url)
    expect(await acceptLoss(url, {}, '--restored')).toMatchObject({ code: 0 })
    await until('it serves again', () => store.insert(row('k', { open: true })))
    expect((await store.list({ open: true, limit: 9 })).rows).toHaveLength(1)

    await inMongodb(urlOf('app'), (db) => db.collection('unavez_keys').createIndex({ other: 1 }, { name: 'expiry_v9' }))
    await expect(openStore(url)).rejects.toThrow(/version 9.*upgrade unavez/)
  })

  test('a majority without a journal is refused, unless it is vouched for', async () => {
    const { url } = await startReplicaSet(1, { config: { writeConcernMajorityJournalDefault: false } })
    await expect(openStore(url)).rejects.toThrow(/writeConcernMajorityJournalDefault = false.*durability=vouched/)
    const store = await opened(`${url}&durability=vouched`, { create: true })
    expect(await store.insert(row('k'))).toMatchObject({ written: true })
  })

  test("the URL of an application with a larger pool than the store's works", async () => {
    const { url } = await startServer('mongod', [])
    const store = await opened(`${url}&minPoolSize=20`, { create: true })
    expect(await store.insert(row('k'))).toMatchObject({ written: true })
  })
})

describe.skipIf(!isInstalled('mongodb'))('a replica set of three', LONG, () => {
  let set
  beforeAll(async () => {
    set = await startReplicaSet(3, { args: ['--setParameter', 'enableTestCommands=1'] })
    await initStore(set.url)
  })
  afterAll(cleanUp)

  test('a row that no majority has is neither acknowledged, nor read, nor shown to a write that loses', async () => {
    const [writer, other] = [await opened(`${set.url}&w=1&readConcernLevel=local`), await opened(set.url)]
    const primary = await primaryOf(set)
    const secondaries = set.servers.filter((server) => server !== primary)
    const replicate = (mode) =>
      Promise.all(secondaries.map(({ url }) => adminCommand(url, { configureFailPoint: 'stopReplProducer', mode })))
    await replicate('alwaysOn')
    onTestFinished(() => replicate('off'))
    const outcomeOf = (call) =>
      call.then(
        ({ written, row }) => (written ? 'written' : row ? 'a row' : 'no row'),
        () => 'failed',
      )
    const written = outcomeOf(writer.insert(row('minority')))
    await until('the primary has it', () =>
      inMongodb(primary.url, (db) => db.collection('unavez_keys').findOne({ _id: 'minority\0t' })),
    )
    const [read, lost] = [
      await outcomeOf(writer.forOperator.get(row('minority'))),
      outcomeOf(other.insert(row('minority'))),
    ]
    expect({ written: await written, read, lost: await lost }).toEqual({
      written: 'failed',
      read: 'no row',
      lost: 'failed',
    })
  })

  test('a server that is behind, as a deposed primary is, is waited for and not taken for a loss', async () => {
    const primary = await primaryOf(set)
    const behind = set.servers.find((server) => server !== primary)
    let serving = primary
    const link = await startLink(() => serving.port)
    onTestFinished(() => link.close())
    const moveTo = (server) => {
      serving = server
      link.cut()
    }
    const store = await opened(`mongodb://127.0.0.1:${link.port}/payments?directConnection=true`)
    const replicate = (mode) => adminCommand(behind.url, { configureFailPoint: 'stopReplProducer', mode })
    await replicate('alwaysOn')
    await until('it is behind', async () => {
      const key = randomUUID()
      await store.insert(row(key))
      return !(await inMongodb(behind.url, (db) => db.collection('unavez_keys').findOne({ _id: `${key}\0t` })))
    })
    await store.insert(row('late'))
    moveTo(behind)
    const answer = await store.get(row('late')).catch((error) => error)
    await replicate('off')
    moveTo(primary)
    expect(answer).toBeInstanceOf(Error)
    expect(answer.code).not.toBe('UNAVEZ_STORE_STOPPED')
    expect((await until('it serves', () => store.get(row('late')))).row).toBeDefined()
  })

  test('a change of primary under load loses nothing and raises no alarm', async () => {
    const store = await opened(set.url)
    const { revisions, stopped } = await underLoad(store, async () => {
      const { url } = await primaryOf(set)
      await adminCommand(url, { replSetStepDown: 11, secondaryCatchUpPeriodSecs: 10 })
    })
    expect({ revisions, stopped }).toEqual({ revisions: [2], stopped: undefined })
  })

  test('a write whose answer is lost is recognised, and no call fails', async () => {
    const store = await opened(set.url)
    const { url } = await primaryOf(set)
    const data = { failCommands: ['bulkWrite'], writeConcernError: { code: 189, errmsg: 'stepped down' } }
    const outcome = await underLoad(store, () =>
      adminCommand(url, { configureFailPoint: 'failCommand', mode: { times: 3 }, data }),
    )
    expect(outcome).toEqual({ errors: [], revisions: [2], stopped: undefined })
  })
})

describe.skipIf(!isInstalled('sharded'))('two shards', LONG, () => {
  let cluster
  beforeAll(async () => {
    cluster = await startShardedCluster()
    await initStore(cluster.url)
  })
  afterAll(cleanUp)

  // These come first, while each shard has half of the names.
  test.each([0, 1])('shard %i, restored alone under steady retries, stops the store', async (index) => {
    const [[server], copy] = [cluster.shards[index].servers, scratchFolder()]
    // A store's own witness may lie on either shard, so one of several is all but sure to have it on the other.
    const stores = []
    while (stores.length < 4) stores.push(await opened(cluster.url))
    await adminCommand(server.url, { fsync: 1, lock: true })
    cpSync(server.folder, copy, { recursive: true })
    await adminCommand(server.url, { fsyncUnlock: 1 })
    const keys = Array.from({ length: 40 }, () => randomUUID())
    await until('keys are written', () => Promise.all(keys.map((key) => stores[0].insert(row(key)))))
    // A heartbeat starts only once the one before it has been answered.
    for (let beats = 0; beats < 2; beats++) {
      const since = { _id: /^witness/, writtenAt: { $gt: Date.now() } }
      const written = () => inMongodb(cluster.url, (db) => db.collection('unavez_keys').countDocuments(since))
      await until('a heartbeat has followed', async () => (await written()) >= 24 * stores.length)
    }

    // Each store has a batch under way as the shard dies, which the restored shard answers.
    let [takenAgain, servedAfterRestore, isRestored] = [0, 0, false]
    const retries = stores.map((store) =>
      until('the store stops', async () => {
        const isSentAfterRestore = isRestored
        const results = await Promise.allSettled(keys.map((key) => store.insert(row(key))))
        takenAgain += results.filter(({ value }) => value?.written).length
        if (isSentAfterRestore) servedAfterRestore += results.filter(({ value }) => value).length
        return results.some(({ reason }) => reason?.code === 'UNAVEZ_STORE_STOPPED')
      }),
    )
    await server.process.kill()
    rmSync(server.folder, { recursive: true })
    renameSync(copy, server.folder)
    isRestored = true
    await server.start()
    await Promise.all(retries)
    await until('the stop is written', async () => (await (await opened(cluster.url)).status()).stopped)
    await acceptLoss(cluster.url)
    expect({ takenAgain, servedAfterRestore }).toEqual({ takenAgain: 0, servedAfterRestore: 0 })
  })

  test("one tenant's keys spread over both, and keys that move under load are neither lost nor counted twice", async () => {
    const store = await opened(cluster.url)
    const tallied = Array.from({ length: 400 }, () =>
      row(randomUUID(), { open: true, tally: 'held', lifetime: 600_000 }),
    )
    await Promise.all(tallied.map((write) => store.insert(write)))
    expect(Math.min(...Object.values(await rowsByShard(cluster.url)))).toBeGreaterThan(150)
    // One of the two moves finds its keys there already. The other leaves orphans behind.
    const { revisions, stopped } = await underLoad(store, async () => {
      for (const from of [1 / 4, 3 / 4]) await moveKeys(cluster.url, from, cluster.shards[0])
    })
    const [{ count }] = await store.countTallies([])
    const listed = (await store.list({ open: true, limit: 1000 })).rows.length
    expect({ revisions, stopped, count, listed }).toEqual({
      revisions: [2],
      stopped: undefined,
      count: 400,
      listed: 400,
    })
  })
})
