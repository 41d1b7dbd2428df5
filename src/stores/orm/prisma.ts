import type { DurableStore, Query, SqlDialect } from '../kit/index.js'
import type { Send } from '../kit/transactions.js'
import { checkOrm, guarded, join, poolSizeOf, type SizedOrmOptions } from './join.js'

interface Prisma<Client> {
  $transaction(work: (tx: Client) => Promise<unknown>, options?: object): Promise<unknown>
}

interface Operation {
  readonly args: unknown
  query(args: unknown): Promise<unknown>
}

interface Extendable<Client> {
  $extends(extension: { query: { $allOperations(operation: Operation): Promise<unknown> } }): Prisma<Client>
}

interface Executor {
  $queryRawUnsafe(text: string, ...values: unknown[]): ReturnType<Query>
}

const LEVELS = {
  'read committed': 'ReadCommitted',
  'repeatable read': 'RepeatableRead',
  serializable: 'Serializable',
} as const

/** The attempt's own timeout ends a transaction, and `storeTimeout` the wait for one. Prisma's 5 s and 2 s would come first. */
const LIMITS = { timeout: 2 ** 31 - 1, maxWait: 60_000 }

/**
 * The store, with Prisma's interactive transaction as each `transaction`.
 *
 * @example
 * const store = await withPrisma(await openPostgres(url), prisma, { poolSize: 10 })
 */
export async function withPrisma<Client extends object>(
  store: DurableStore,
  prisma: Prisma<Client>,
  options: SizedOrmOptions,
): Promise<DurableStore<Client>> {
  checkOrm('withPrisma', prisma, '$transaction', options)
  if ((store as { readonly dialect?: SqlDialect } | undefined)?.dialect?.survivesFailures) {
    throw new TypeError(
      'withPrisma needs a PostgreSQL store. MySQL commits the rest of a transaction after a failed statement, and Prisma ' +
        "does not show its statements. Use the store's own transactions, withDrizzle or withKysely",
    )
  }
  const poolSize = poolSizeOf('withPrisma', options)
  const { isolationLevel } = options
  const settings = isolationLevel ? { ...LIMITS, isolationLevel: LEVELS[isolationLevel] } : LIMITS
  return join<Client>(store, {
    pool: prisma,
    poolSize,
    transact(inside, assertOpen, send) {
      const { client, finished } = tracked(prisma as unknown as Extendable<Client>, send)
      return client.$transaction((tx) => {
        const query: Query = (text, values) => finished().then(() => queryOn(tx)(text, values))
        return inside({ client: guarded(tx, assertOpen), query }).finally(finished)
      }, settings)
    },
  })
}

/**
 * One operation, such as a nested write, can be several statements. Prisma checks its transaction only before the
 * first, so the others would follow a rollback and commit by themselves. `finished` waits for those under way.
 */
function tracked<Client>(
  prisma: Extendable<Client>,
  send: Send,
): { readonly client: Prisma<Client>; finished(): Promise<unknown> } {
  const running = new Set<Promise<unknown>>()
  function $allOperations({ args, query }: Operation): Promise<unknown> {
    const result = send('', () => query(args)).finally(() => running.delete(result))
    running.add(result)
    return result
  }
  return { client: prisma.$extends({ query: { $allOperations } }), finished: () => Promise.allSettled(running) }
}

function queryOn(executor: object): Query {
  return async (text, values = []) => (executor as Executor).$queryRawUnsafe(text, ...values)
}
