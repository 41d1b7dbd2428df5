import { setTimeout as sleep } from 'node:timers/promises'
import { toLimit } from '../../core/duration.js'
import {
  cannotOpen,
  type Driver,
  type DurableStore,
  mayCreate,
  type OpenOptions,
  reporterFor,
  storeOn,
} from '../kit/index.js'
import { applyBatch } from './batch.js'
import { BUCKETS, bucketGroups, bucketOf, indexName } from './layout.js'
import { countTallies, listRows } from './list.js'
import { Replicas } from './replicas.js'
import { prepareLayout, removeTtls } from './schema.js'
import { evaluate, PURGE } from './scripts.js'
import { type Durability, Session } from './session.js'

/** `durability` and `replicas` can also be query parameters of the URL. */
export interface RedisOptions extends OpenOptions {
  /** Default `check`. */
  readonly durability?: Durability | undefined
  /** How many replicas must have a write before it counts (WAIT). Default: those that are attached. */
  readonly replicas?: number | undefined
}

interface Settings {
  readonly address: string
  readonly durability: Durability
  readonly replicas: number | undefined
}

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
  const session = new Session(settings.address, settings.durability)
  const spare = new Session(settings.address, settings.durability)
  const close = async (): Promise<void> => void (await Promise.all([session.close(), spare.close()]))
  try {
    const replicas = new Replicas(settings.replicas, spare, reporterFor(options))
    const driver = { ...driverOn(session, replicas, await session.use(async (link) => link.cluster)), close }
    await prepareLayout(session, driver, mayCreate(options))
    // If this fails, the next process that starts does it again.
    await Promise.race([removeTtls(session).catch(() => {}), sleep(TTL_WAIT_MS, undefined, { ref: false })])
    return await storeOn(driver, options)
  } catch (error) {
    await close()
    throw cannotOpen('the Redis store', error)
  }
}

function driverOn(session: Session, replicas: Replicas, cluster: boolean): Omit<Driver, 'close'> {
  return {
    lanes: cluster ? 1 : 8,
    // A script's keys must share a slot, so a cluster has a batch for each bucket. The connection pipelines them.
    partitions: cluster ? { count: BUCKETS, of: bucketOf } : undefined,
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
      for (const indexes of bucketGroups(cluster)) {
        if (purged === limit) break
        purged += await session.use((link) => evaluate<number>(link, PURGE, indexes, [`${limit - purged}`, `${until}`]))
      }
      return purged
    },
  }
}

function settingsOf(url: string, options: RedisOptions): Settings {
  if (!URL.canParse(url)) throw new TypeError('The Redis URL is malformed: write redis://user:password@host:6379')
  const address = new URL(url)
  const {
    durability = options.durability ?? 'check',
    replicas = options.replicas,
    ...others
  } = Object.fromEntries(address.searchParams)
  const [other] = Object.keys(others)
  if (other) throw new RangeError(`The Redis URL has the parameter ${other}: it takes only durability and replicas`)
  if (durability !== 'check' && durability !== 'vouched' && durability !== 'accept-lost-keys') {
    throw new RangeError(`durability is ${durability}: write check, vouched or accept-lost-keys`)
  }
  // A blank must not pass for 0, which would turn the wait off.
  const count =
    replicas === undefined ? undefined : toLimit('replicas', replicas === '' ? Number.NaN : Number(replicas), 100)
  address.search = ''
  return { address: address.href, durability, replicas: count }
}
