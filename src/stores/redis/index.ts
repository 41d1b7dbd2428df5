import { toLimit } from '../../core/duration.js'
import { messageOf } from '../../core/events.js'
import type { Store } from '../../core/storage/store.js'
import { type Answer, Batcher, batched, type Call } from '../kit/batcher.js'
import { checkSchemaVersion } from '../kit/schema-version.js'
import * as layout from './layout.js'
import type { Command, Link, Send } from './link.js'
import { listNames, readNames } from './list.js'
import { type Durability, Session } from './session.js'

/** The first two can also be query parameters of the URL. */
export interface RedisOptions {
  /** Default `check`. */
  readonly durability?: Durability | undefined
  /** How many replicas must have a write before it counts (WAIT). Default 0. */
  readonly replicas?: number | undefined
  /** False to refuse a database that unavez has never used. Default true. */
  readonly create?: boolean | undefined
}

const WAIT_MS = 1000

/**
 * Keys in Redis or Valkey. If the URL names a node of a cluster, the whole cluster is used.
 *
 * @example
 * const store = await openRedis('redis://localhost:6379')
 */
export async function openRedis(url: string, options: RedisOptions = {}): Promise<Store> {
  const { address, durability, replicas } = settingsOf(url, options)
  const session = new Session(address, durability)
  const cluster = await session
    .use((link) => checkSchema(link, options.create ?? true))
    .catch(async (error) => {
      await session.close()
      throw new Error(`Cannot open the Redis store: ${messageOf(error)}`, { cause: error })
    })
  // A script's keys must share a slot, so a cluster has a batch for each bucket. The driver pipelines them.
  const batchers = Array.from(
    { length: cluster ? layout.BUCKETS : 1 },
    () => new Batcher(cluster ? 1 : 8, (calls) => session.use((link) => apply(link, calls, replicas))),
  )
  const calls = batched((call) => (batchers[cluster ? layout.bucketOf(call.id) : 0] as Batcher).submit(call))

  return {
    ...calls,
    list: async (query) => readNames(await session.use((link) => listNames(link, query)), query, calls.get),
    async purge(limit) {
      let purged = 0
      for (let bucket = 0; bucket < layout.BUCKETS && purged < limit; bucket++) {
        purged += await session.use((link) => prune(link, layout.indexName(bucket), Math.min(limit - purged, 16)))
      }
      return purged
    },
    async close() {
      await Promise.all(batchers.map((batcher) => batcher.idle()))
      await session.close()
    },
  }
}

function settingsOf(url: string, options: RedisOptions): { address: string; durability: Durability; replicas: number } {
  if (!URL.canParse(url)) throw new TypeError('The Redis URL is malformed: write redis://user:password@host:6379')
  const address = new URL(url)
  const {
    durability = options.durability ?? 'check',
    replicas = options.replicas ?? 0,
    ...others
  } = Object.fromEntries(address.searchParams)
  const [other] = Object.keys(others)
  if (other) throw new RangeError(`The Redis URL has the parameter ${other}: it takes only durability and replicas`)
  if (durability !== 'check' && durability !== 'vouched' && durability !== 'accept-lost-keys') {
    throw new RangeError(`durability is ${durability}: write check, vouched or accept-lost-keys`)
  }
  address.search = ''
  return { address: address.href, durability, replicas: toLimit('replicas', Number(replicas), 100) }
}

async function checkSchema(link: Link, create: boolean): Promise<boolean> {
  const send = link.to(layout.SCHEMA_KEY)
  const found = await send<Buffer | null>(['GET', layout.SCHEMA_KEY])
  if (found) checkSchemaVersion(Number(`${found}`), layout.SCHEMA_VERSION)
  else if (!create) throw new Error('unavez has never used this database: check the host and the database number')
  else await send(['SET', layout.SCHEMA_KEY, `${layout.SCHEMA_VERSION}`, 'NX'])
  return link.cluster
}

async function apply(link: Link, calls: readonly Call[], replicas: number): Promise<Answer[]> {
  const names = calls.map(({ id }) => layout.rowName(id))
  const index = layout.indexName(layout.bucketOf((calls[0] as Call).id))
  // A cluster must know every key, or it could take one that is moving to another node for absent.
  const keys = link.cluster ? [index, ...names] : []
  const args = [`${keys.length}`, ...keys, layout.packCalls(calls, names), ...(replicas > 0 ? [index] : [])]
  const answers = await evaluate<Buffer>(link.to(index), layout.APPLY, args)
  const reached = replicas > 0 ? await link.wait(index, ['WAIT', `${replicas}`, `${WAIT_MS}`]) : 0
  if (reached < replicas) throw new Error(`The write reached ${reached} of the ${replicas} replicas that it needs`)
  return layout.unpackAnswers(calls, answers)
}

async function prune(link: Link, index: string, most: number): Promise<number> {
  const oldest = await link.to(index)<Buffer[]>(['ZRANGE', index, '0', `${most - 1}`])
  const keys = [index, ...oldest.map((entry) => entry.subarray(6))]
  return oldest.length === 0 ? 0 : evaluate(link.to(index), layout.PRUNE, [`${keys.length}`, ...keys, ...oldest])
}

async function evaluate<Reply>(send: Send, script: layout.Script, args: Command): Promise<Reply> {
  try {
    return await send(['EVALSHA', script.sha, ...args])
  } catch (error) {
    if (!messageOf(error).startsWith('NOSCRIPT')) throw error
    return send(['EVAL', script.source, ...args])
  }
}
