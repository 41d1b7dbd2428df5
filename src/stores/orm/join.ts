import { checkOptionNames } from '../../engine/options.js'
import {
  type DurableStore,
  type Lender,
  OtherDatabaseError,
  type RowWrite,
  type SqlDialect,
  type Transaction,
  transactionsOn,
  withPlainErrors,
} from '../kit/index.js'

const ISOLATION_LEVELS = ['read committed', 'repeatable read', 'serializable'] as const

export type IsolationLevel = (typeof ISOLATION_LEVELS)[number]

export interface OrmOptions {
  /** Default: what the ORM's own transactions get. */
  readonly isolationLevel?: IsolationLevel | undefined
  /** The most connections that the ORM's pool opens. Default: what the pool says, where the ORM shows it. */
  readonly poolSize?: number | undefined
}

/** For an ORM that hides its pool. */
export interface SizedOrmOptions extends OrmOptions {
  readonly poolSize: number
}

/** The same store, whose transactions are now the lender's. It is refused unless the two are on one database. */
export async function join<Client>(store: DurableStore, lender: Lender<Client>): Promise<DurableStore<Client>> {
  const { dialect } = (store ?? {}) as { readonly dialect?: SqlDialect }
  if (!dialect) {
    throw new TypeError("An ORM's transactions need a PostgreSQL or MySQL store: pass one first, and mind the await")
  }
  let forbidsRenewal = false
  await lender.transact(
    async ({ query }) => {
      forbidsRenewal = (await dialect.check(withPlainErrors(query))).forbidsRenewal
    },
    () => {},
    (_text, run) => run(),
  )
  const borrow = transactionsOn(lender, dialect)
  const begin = async (tenant?: string): Promise<Transaction<Client>> => ({
    ...verified(await borrow(tenant), store),
    forbidsRenewal,
  })
  return {
    ...store,
    get id() {
      return store.id
    },
    // The cast is safe, because only `begin` depends on the client, and the operator tools never call it.
    forOperator: store.forOperator as DurableStore<Client>['forOperator'],
    begin,
  }
}

/**
 * Takes the store's word for a commit, and not the ORM's. Some report success when the server answers COMMIT with
 * ROLLBACK, and an ORM may have been sent to another database since it was checked.
 */
function verified<Client>(transaction: Transaction<Client>, store: DurableStore): Transaction<Client> {
  let written: RowWrite | undefined
  return {
    ...transaction,
    async swap(write, expected) {
      const result = await transaction.swap(write, expected)
      if (result.written) written = write
      else if (!result.row && (await store.get(write)).row) throw new OtherDatabaseError()
      return result
    },
    async commit() {
      await transaction.commit()
      if (!written) return
      const { row } = await store.get(written)
      // Another revision means a lost commit, or a later write such as a renewal. The engine reads the key to tell.
      if (row?.revision !== written.revision) throw new Error("The ORM's commit could not be confirmed in the store")
    },
  }
}

/** Checks what a `with…` function was given. `method` is one that the ORM's own object has. */
export function checkOrm(owner: string, orm: unknown, method: string, options: OrmOptions = {}): void {
  checkOptionNames(owner, options, ['isolationLevel', 'poolSize'])
  const { isolationLevel, poolSize } = options
  if (poolSize !== undefined && !(Number.isInteger(poolSize) && poolSize >= 1)) {
    throw new RangeError(`poolSize is ${JSON.stringify(poolSize)}: write a whole number from 1`)
  }
  if (isolationLevel !== undefined && !ISOLATION_LEVELS.includes(isolationLevel)) {
    throw new RangeError(
      `isolationLevel is ${JSON.stringify(isolationLevel)}: write '${ISOLATION_LEVELS.join("', '")}'`,
    )
  }
  if (typeof (orm as Record<string, unknown> | undefined)?.[method] !== 'function') {
    throw new TypeError(
      `${owner}(store, client): this client has no ${method}(), so it is not of that ORM. ` +
        "Pass the store first, and then the ORM's own object, not the pool under it",
    )
  }
}

/** A guess could let transactions take every connection, and their work would then wait for one for ever. */
export function poolSizeOf(owner: string, options: OrmOptions | undefined, shown?: number): number {
  const poolSize = options?.poolSize ?? shown
  if (poolSize !== undefined) return poolSize
  throw new TypeError(
    `${owner} cannot see how many connections your pool opens. Write ${owner}(store, client, { poolSize: 10 }), with ` +
      "your pool's max or connectionLimit. That is 10 on pg and mysql2, unless you have set it",
  )
}

/** The client, which refuses to be called or read once the work has ended. */
export function guarded<Client extends object>(client: Client, assertOpen: () => void): Client {
  return new Proxy(client, {
    apply(target, self, values) {
      assertOpen()
      return Reflect.apply(target as () => unknown, self, values)
    },
    get(target, name) {
      // Awaiting the client reads `then`, and logging it reads symbols. Both are harmless after the transaction.
      if (typeof name === 'string' && name !== 'then') assertOpen()
      return Reflect.get(target, name)
    },
  })
}
