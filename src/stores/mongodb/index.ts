import '../../engine/bundled-require.js'
import type { IndexDescription, MongoClient } from 'mongodb'
import { messageOf } from '../../engine/events.js'
import { upgradeMongodb } from '../../upgrade/mongodb.js'
import {
  assertMayUpgrade,
  cannotOpen,
  checkSchemaVersion,
  commitInRounds,
  createIdentity,
  type Driver,
  type Durability,
  type DurableStore,
  mayCreate,
  mayForget,
  missingDriver,
  NoStoreError,
  type OpenOptions,
  SERVER_TIMEOUT_MS,
  storeOn,
  takeDurability,
} from '../kit/index.js'
import { Keys } from './keys.js'
import { countTallies, list, purge } from './list.js'

export interface MongodbOptions extends OpenOptions {
  /** It can also be a parameter of the URL. Default `check`. */
  readonly durability?: Durability | undefined
}

const VERSION = 2
/** The wire version of MongoDB 8.0, whose `bulkWrite` is the first command to answer each write of a batch. */
const LOWEST_WIRE_VERSION = 25
/** One index's name holds the schema's version, so a collection that a stray write has made is no store. */
const INDEXES: IndexDescription[] = [
  { name: `expiry_v${VERSION}`, key: { standing: 1, expiresAt: 1 } },
  { name: 'lookups', key: { lookups: 1, _id: 1 } },
  { name: 'open', key: { standing: 1, claimedAt: 1, _id: 1 }, partialFilterExpression: { standing: { $gte: 0 } } },
  { name: 'due', key: { dueQueue: 1, dueAt: 1, _id: 1 }, partialFilterExpression: { dueAt: { $exists: true } } },
  { name: 'tally', key: { tally: 1, claimedAt: 1, _id: 1 }, partialFilterExpression: { tally: { $gte: '' } } },
]

/**
 * Keys in MongoDB: a replica set, or a sharded cluster that spreads them over all its shards.
 *
 * @example
 * const store = await openMongodb('mongodb://db1,db2,db3/payments?replicaSet=main')
 */
export async function openMongodb(source: string, options: MongodbOptions = {}): Promise<DurableStore> {
  const { url, durability } = takeDurability(source, options.durability)
  const { MongoClient } = await loadDriver()
  let client: MongoClient | undefined
  try {
    if (!/:\/\/[^/]+\/[^?]/.test(url)) throw new Error('its URL names no database: write mongodb://HOST/DATABASE')
    // These options overrule any that the URL has.
    client = new MongoClient(url, {
      readPreference: 'primary',
      readConcernLevel: 'majority',
      connectTimeoutMS: SERVER_TIMEOUT_MS,
      socketTimeoutMS: SERVER_TIMEOUT_MS,
      waitQueueTimeoutMS: SERVER_TIMEOUT_MS,
      serverSelectionTimeoutMS: SERVER_TIMEOUT_MS,
      minPoolSize: 0,
      maxPoolSize: 10,
      promoteBuffers: true,
    })
    const isSharded = await checkServer(await client.connect(), durability)
    const keys = new Keys(client, isSharded)
    const driver: Driver = {
      // A command costs MongoDB as much as a dozen writes, on every member of every shard, so few large batches do best.
      lanes: 1,
      commit: (batch) => commitInRounds(keys, batch),
      list: (query) => list(keys, query),
      countTallies: (times) => countTallies(keys, times),
      origin: () => originOf(keys),
      purge: (limit, until) => purge(keys, limit, until),
      close: () => keys.client.close(),
    }
    const version = await versionOf(keys)
    checkSchemaVersion(version, VERSION)
    if (version === 0 && !mayCreate(options)) throw new NoStoreError('this database has no store')
    if (version < VERSION) {
      if (version > 0) assertMayUpgrade(options)
      // Sharding a collection, or building an index, can take longer than a payment may wait.
      const patient = new Keys(new MongoClient(url, { w: 'majority' }), isSharded)
      const prepared = version === 0 ? create(patient, driver, isSharded) : upgradeMongodb(patient, INDEXES)
      await prepared.finally(() => patient.client.close())
    }
    const shards = isSharded ? await keys.collection.aggregate([{ $collStats: { count: {} } }]).toArray() : []
    return await storeOn({ ...driver, spreadOver: shards.length }, options)
  } catch (error) {
    await client?.close()
    throw cannotOpen('the MongoDB store', error)
  }
}

async function loadDriver(): Promise<typeof import('mongodb')> {
  try {
    const driver = await import('mongodb')
    // A bundler that splits its output gives a CommonJS package only a default export.
    return driver.default ?? driver
  } catch (error) {
    throw missingDriver('mongodb', error)
  }
}

/** Refuses a server that could lose a key. True for a sharded cluster. */
async function checkServer(client: MongoClient, durability: Durability): Promise<boolean> {
  const admin = client.db('admin')
  const { maxWireVersion, setName, msg } = await admin.command({ hello: 1 })
  if (maxWireVersion < LOWEST_WIRE_VERSION) throw new Error('it is older than MongoDB 8.0: upgrade it')
  // Without this setting, a read could see a write that is in no journal yet. Few users have the right to read the
  // configuration, so a refusal to show it is passed over.
  const reply = setName && durability === 'check' && (await admin.command({ replSetGetConfig: 1 }).catch(() => {}))
  if (reply?.config?.writeConcernMajorityJournalDefault === false)
    throw mayForget('writeConcernMajorityJournalDefault = false', 'it to true')
  return msg === 'isdbgrid'
}

async function versionOf(keys: Keys): Promise<number> {
  const indexes = await keys
    .inOrder((options) => keys.collection.indexes(options))
    .catch((error) => (error.codeName === 'NamespaceNotFound' ? [] : Promise.reject(error)))
  return Math.max(0, ...indexes.map(({ name }) => Number(name?.match(/^expiry_v(\d+)$/)?.[1] ?? 0)))
}

/** A collection has one UUID on every member and shard, and `mongorestore` gives it a new one. */
async function originOf({ client, collection }: Keys): Promise<string | undefined> {
  const found = await client.db().listCollections({ name: collection.collectionName }, { nameOnly: false }).next()
  return found?.info?.uuid && `collection ${found.info.uuid.toString('hex')}`
}

/** Each step is safe to repeat, and the one that makes it a store comes last. */
async function create({ client, collection }: Keys, driver: Driver, isSharded: boolean): Promise<void> {
  if (isSharded) {
    const key = { _id: 'hashed' } as const
    await collection.createIndex(key)
    await client
      .db('admin')
      .command({ shardCollection: collection.namespace, key })
      .catch((cause) => {
        const advice = 'Run "npx unavez store init" as a user with the action enableSharding'
        throw new Error(`its collection could not be sharded (${messageOf(cause)}). ${advice}`, { cause })
      })
  }
  await createIdentity(driver)
  await collection.createIndexes(INDEXES)
}
