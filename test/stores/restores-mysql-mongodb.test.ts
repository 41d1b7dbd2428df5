/** What MySQL and MongoDB show of a restore to a service that was not running, and what they must not take for one. */
import { afterEach, describe, expect, test } from 'vitest'
import {
  adminCommand,
  inMongodb,
  moveKeys,
  primaryOf,
  startReplicaSet,
  startServer,
  startShardedCluster,
} from '../../harness/mongodb.js'
import { mysql } from '../../harness/mysql.js'
import { cleanUp, until } from '../../harness/processes.js'
import { initStore, isInstalled, startServers, startStore } from '../../harness/stores.js'
import { openStore } from '../../src/index.js'
import { silent } from '../support/http.js'
import { LONG } from '../support/long.js'
import { row } from '../support/stores.js'

afterEach(cleanUp)

/** Starts a service, has it write, and ends it. */
async function servesAt(url) {
  const store = await until('it opens', () => openStore(url, { logger: silent }))
  return store
    .insert(row('k'))
    .then(
      () => true,
      (error) => (error.code === 'UNAVEZ_STORE_STOPPED' ? false : Promise.reject(error)),
    )
    .finally(() => store.close())
}

const TABLES = ['unavez_keys', 'unavez_lookups', 'unavez_migrations']

/** What mysqldump and its restore do: each table's definition, and then its rows. */
async function copyTables(from, to) {
  for (const table of TABLES) {
    const [{ 'Create Table': definition }] = await mysql(from, `show create table ${table}`)
    await mysql(to, definition)
    for (const one of await mysql(from, `select * from ${table}`))
      await mysql(to, `insert into ${table} values (?)`, [Object.values(one)])
  }
}

for (const kind of ['mysql', 'mariadb']) {
  describe.skipIf(!isInstalled(kind))(kind, LONG, () => {
    test('OPTIMIZE TABLE and a crash stop nothing', async () => {
      const { url, servers } = await startStore(kind)
      expect(await servesAt(url)).toBe(true)
      await mysql(servers[0].url, `optimize table ${TABLES}`)
      await servers[0].crashAndRestart()
      expect(await servesAt(url)).toBe(true)
    })

    test.runIf(kind === 'mysql')('a dump in another server or database starts stopped', async () => {
      const [{ url, servers }, other] = [await startStore(kind), await startServers(kind)]
      expect(await servesAt(url)).toBe(true)
      await mysql(servers[0].url, 'create database restored')
      const places = [other.url, servers[0].url.replace('payments', 'restored')]
      for (const place of places) await copyTables(url, place)
      expect(await Promise.all([url, ...places].map(servesAt))).toEqual([true, false, false])
    })
  })
}

/** What mongodump and `mongorestore --drop` do. */
const restoreCollection = (url) =>
  inMongodb(url, async (db) => {
    const keys = db.collection('unavez_keys')
    const [documents, indexes] = [await keys.find().toArray(), await keys.indexes()]
    await keys.drop()
    await keys.insertMany(documents)
    await keys.createIndexes(indexes.filter(({ name }) => name !== '_id_'))
  })

describe.skipIf(!isInstalled('mongodb'))('MongoDB', LONG, () => {
  test('with the role readWrite, compact and a crash stop nothing, and a restored dump does', async () => {
    const server = await startServer('mongod', ['--auth'])
    const urlOf = (user) => `${server.url.replace('//', `//${user}:secret@`)}&authSource=admin`
    await adminCommand(server.url, { createUser: 'owner', pwd: 'secret', roles: ['root'] })
    const roles = [{ role: 'readWrite', db: 'payments' }]
    await adminCommand(urlOf('owner'), { createUser: 'app', pwd: 'secret', roles })
    await initStore(urlOf('app'))
    expect(await servesAt(urlOf('app'))).toBe(true)
    await inMongodb(urlOf('owner'), (db) => db.command({ compact: 'unavez_keys' }))
    await server.crashAndRestart()
    expect(await servesAt(urlOf('app'))).toBe(true)
    await restoreCollection(urlOf('owner'))
    expect(await servesAt(urlOf('app'))).toBe(false)
  })

  test('an election stops nothing', async () => {
    const set = await startReplicaSet(3)
    await initStore(set.url)
    expect(await servesAt(set.url)).toBe(true)
    const deposed = await primaryOf(set)
    await adminCommand(deposed.url, { replSetStepDown: 60, secondaryCatchUpPeriodSecs: 10 })
    expect((await primaryOf(set)).port).not.toBe(deposed.port)
    expect(await servesAt(set.url)).toBe(true)
  })

  test('sharding the collection and moving its keys stop nothing', async () => {
    const { url, shards } = await startShardedCluster()
    await initStore(url)
    // A restore leaves the collection unsharded, as it is where a replica set has become a shard.
    await restoreCollection(url)
    expect(await servesAt(url)).toBe(false)
    const store = await openStore(url, { logger: silent })
    await store.acceptLoss({ by: 'Ana', reason: 'restored' }).finally(() => store.close())
    await adminCommand(url, { shardCollection: 'payments.unavez_keys', key: { _id: 'hashed' } })
    for (const [index, shard] of shards.entries()) await moveKeys(url, (2 - index) / 4, shard)
    expect(await servesAt(url)).toBe(true)
  })
})
