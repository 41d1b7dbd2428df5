import '../../engine/bundled-require.js'
import { setTimeout as sleep } from 'node:timers/promises'
import { cannotOpen, type Driver, type DurableStore, mayCreate, reporterFor, storeOn } from '../kit/index.js'
import { applyBatch } from './batch.js'
import { BUCKETS, bucketGroups, bucketOf, indexName } from './layout.js'
import { countTallies, listRows } from './list.js'
import { Replicas } from './replicas.js'
import { prepareLayout, removeTtls } from './schema.js'
import { evaluate, PURGE } from './scripts.js'
import { Session } from './session.js'
import { type RedisOptions, settingsOf } from './settings.js'

export type { RedisOptions } from './settings.js'

/** Opening waits so long for old rows to lose their TTLs. A large store's go on in the background. */
const TTL_WAIT_MS = 2000

/**
 * Keys in Redis or Valkey. If the URL names a node of a cluster, the whole cluster is used.
 *
 * @example
 * const store = await openRedis('redis://localhost:6379')
 */
export async function openRedis(url: string, options: RedisOptions = {}): Promise<DurableStore> {
  const settings = settingsOf(url, options)
  const session = new Session(settings.address, settings.durability, settings.tls)
  const spare = new Session(settings.address, settings.durability, settings.tls)
  const close = async (): Promise<void> => void (await Promise.all([session.close(), spare.close()]))
  try {
    const replicas = new Replicas(settings.replicas, spare, reporterFor(options))
    const driver = { ...driverOn(session, replicas, await session.use(async (link) => link.isSharded)), close }
    await prepareLayout(session, driver, mayCreate(options))
    // If this fails, the next process that starts does it again.
    await Promise.race([removeTtls(session).catch(() => {}), sleep(TTL_WAIT_MS, undefined, { ref: false })])
    return await storeOn(driver, options)
  } catch (error) {
    await close()
    throw cannotOpen('the Redis store', error)
  }
}

function driverOn(session: Session, replicas: Replicas, isSharded: boolean): Omit<Driver, 'close'> {
  return {
    lanes: isSharded ? 1 : 8,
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
