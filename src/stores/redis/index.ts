import '../../engine/bundled-require.js'
import { upgradeRedis } from '../../upgrade/redis.js'
import {
  cannotOpen,
  checkSchemaVersion,
  createIdentity,
  type Driver,
  type DurableStore,
  hasIdentity,
  mayCreate,
  NoStoreError,
  reporterFor,
  storeOn,
} from '../kit/index.js'
import { applyBatch } from './batch.js'
import { loadClient } from './client.js'
import { BUCKETS, bucketGroups, bucketOf, indexName, SCHEMA_KEY, SCHEMA_VERSION } from './layout.js'
import { countTallies, listRows } from './list.js'
import { Replicas } from './replicas.js'
import { evaluate, PURGE } from './scripts.js'
import { Session } from './session.js'
import { type RedisOptions, settingsOf } from './settings.js'

export type { RedisOptions } from './settings.js'

/** In place of the layout's version, until a new store has its identity in every bucket. */
const BEING_CREATED = 'new'

/**
 * Keys in Redis or Valkey. If the URL names a node of a cluster, the whole cluster is used.
 *
 * @example
 * const store = await openRedis('redis://localhost:6379')
 */
export async function openRedis(url: string, options: RedisOptions = {}): Promise<DurableStore> {
  const settings = settingsOf(url, options)
  await loadClient()
  const session = new Session(settings.address, settings.durability, settings.tls)
  const spare = new Session(settings.address, settings.durability, settings.tls)
  const close = async (): Promise<void> => void (await Promise.all([session.close(), spare.close()]))
  try {
    const replicas = new Replicas(settings.replicas, spare, reporterFor(options))
    const driver = { ...driverOn(session, replicas, await session.use(async (link) => link.isSharded)), close }
    await prepareLayout(session, driver, options)
    return await storeOn(driver, options)
  } catch (error) {
    await close()
    throw cannotOpen('the Redis store', error)
  }
}

/** Creates the store or brings it up to date. Each step can be repeated, in case a process dies half-way. */
async function prepareLayout(session: Session, driver: Driver, options: RedisOptions): Promise<void> {
  const readVersion = async (): Promise<string> => `${(await session.command('GET', SCHEMA_KEY)) ?? 0}`
  // An identity with no version is what a flush has left, and the watch must find it as it is.
  if ((await readVersion()) === '0' && !(await hasIdentity(driver))) {
    if (!mayCreate(options))
      throw new NoStoreError('unavez has never used this database: check the host and the database number')
    await session.command('SET', SCHEMA_KEY, BEING_CREATED, 'NX')
  }
  const found = await readVersion()
  if (found === BEING_CREATED) await createIdentity(driver)
  else {
    checkSchemaVersion(Number(found), SCHEMA_VERSION)
    await upgradeRedis(session, driver, Number(found), options)
  }
  if (found !== `${SCHEMA_VERSION}`) await session.command('SET', SCHEMA_KEY, `${SCHEMA_VERSION}`)
}

function driverOn(session: Session, replicas: Replicas, isSharded: boolean): Omit<Driver, 'close'> {
  return {
    lanes: isSharded ? 1 : 8,
    isAtomic: true,
    // A script's keys must share a slot, so a sharded server has a batch for each bucket. The connection pipelines them.
    partitions: isSharded ? { count: BUCKETS, of: bucketOf } : undefined,
    commit: (batch) =>
      session.use(async (link) => {
        const index = indexName(batch.partition)
        // A batch with no conditions serves no payment, and a missing replica must not keep the store from opening.
        const needed = batch.conditions.length > 0 ? await replicas.neededFor(link, index) : 0
        const committed = await applyBatch(link, batch, needed > 0)
        if (needed > 0 && committed !== 'refused') await replicas.wait(link, index, needed)
        return committed
      }),
    list: (query) => session.use((link) => listRows(link, query)),
    countTallies: (times) => session.use((link) => countTallies(link, times)),
    async purge(limit, until) {
      let purged = 0
      for (const indexes of bucketGroups(isSharded)) {
        for (let hasMore = true; hasMore && purged < limit; ) {
          const args = [`${limit - purged}`, `${until}`]
          const [count, more] = await session.use((link) => evaluate<[number, number]>(link, PURGE, indexes, args))
          purged += count
          hasMore = more === 1
        }
      }
      return purged
    },
  }
}
