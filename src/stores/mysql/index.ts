import '../../engine/bundled-require.js'
import type { Pool, PoolOptions } from 'mysql2/promise'
import {
  cannotOpen,
  commitInRounds,
  type Driver,
  type Durability,
  type DurableStore,
  missingDriver,
  type OpenOptions,
  SERVER_TIMEOUT_MS,
  storeOn,
  takeDurability,
  transactionsOn,
} from '../kit/index.js'
import { queriesOn } from './connections.js'
import { mysqlDialect } from './dialect.js'
import { roundsOn } from './keys.js'
import { countTallies, list, purge } from './list.js'
import { originOf, prepareDatabase } from './schema.js'
import { type MysqlClient, mysqlLender } from './transaction.js'

export type { MysqlClient } from './transaction.js'

export interface MysqlOptions extends OpenOptions {
  /** It can also be a parameter of the URL. Default `check`. */
  readonly durability?: Durability | undefined
}

const LOCK_TIMEOUT = 1205
/** What says where a pool connects, and as whom. Its other settings could change how rows are read. */
const ADDRESS =
  /^(host|port|socketPath|localAddress|stream|ssl|database|user|password.*|auth.*|.*Plugin|.*PublicKey.*)$/

/**
 * Keys in MySQL or MariaDB. A pool of yours serves `transaction: true` alone: the store opens a few connections to
 * the same place, so that no lease renewal queues behind your queries.
 *
 * @example
 * const store = await openMysql('mysql://app:secret@localhost/payments')
 */
export async function openMysql(source: string | Pool, options: MysqlOptions = {}): Promise<DurableStore<MysqlClient>> {
  const { url, durability } = takeDurability(typeof source === 'string' ? source : '', options.durability)
  const { createPool } = await loadDriver()
  if (url && !URL.canParse(url))
    throw new TypeError('The MySQL URL is malformed: write mysql://USER:PASSWORD@HOST/DATABASE')
  if (typeof source !== 'string' && !source?.pool?.config)
    throw new TypeError("openMysql takes a URL, or a pool from 'mysql2/promise'")
  const users = typeof source === 'string' ? createPool({ uri: url, connectTimeout: SERVER_TIMEOUT_MS }) : source
  const { connectionConfig } = users.pool.config as { connectionConfig: PoolOptions }
  const address = Object.fromEntries(Object.entries(connectionConfig).filter(([name]) => ADDRESS.test(name)))
  const ownPool = (connectionLimit: number): Pool =>
    createPool({
      ...address,
      connectionLimit,
      connectTimeout: SERVER_TIMEOUT_MS,
      multipleStatements: true,
      trace: false,
    })
  const [batchPool, chorePool] = [ownPool(2), ownPool(3)]
  const close = async (): Promise<void> =>
    void (await Promise.allSettled([batchPool, chorePool, users].map((pool) => pool === source || pool.end())))
  try {
    const [batches, chores] = [queriesOn(batchPool, durability), queriesOn(chorePool, durability)]
    const [server] = await chores<{ version: string }>('select version() as version')
    const isMariadb = /MariaDB/.test(server?.version ?? '')
    const [together, alone] = [roundsOn(batches, isMariadb), roundsOn(chores, isMariadb)]
    const dialect = mysqlDialect(chores, isMariadb)
    const driver: Driver = {
      lanes: 2,
      commit: (batch) => commitInRounds(batch.alone ? alone : together, batch),
      isContention: (error) => (error as { errno?: number }).errno === LOCK_TIMEOUT,
      list: (query) => list(chores, query),
      countTallies: (times) => countTallies(chores, times),
      origin: async () => (isMariadb ? undefined : originOf(chores)),
      // A promoted replica looks like any other server.
      isFailover: () => true,
      purge: (limit, until) => purge(chores, limit, until),
      close,
    }
    await prepareDatabase(queriesOn(chorePool, durability, 10 * SERVER_TIMEOUT_MS), driver, options)
    const begin = transactionsOn(mysqlLender(users, users === source), dialect)
    return Object.assign(await storeOn({ ...driver, begin }, options), { dialect })
  } catch (error) {
    await close()
    throw cannotOpen('the MySQL store', error)
  }
}

async function loadDriver(): Promise<typeof import('mysql2/promise')> {
  try {
    const driver = await import('mysql2/promise')
    // A bundler that splits its output gives a CommonJS package only a default export.
    return driver.default ?? driver
  } catch (error) {
    throw missingDriver('mysql2', error)
  }
}
