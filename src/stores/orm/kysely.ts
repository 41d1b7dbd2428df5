import type { DurableStore, Query } from '../kit/index.js'
import type { Send } from '../kit/transactions.js'
import { checkOrm, type IsolationLevel, join, poolSizeOf, type SizedOrmOptions } from './join.js'

interface Kysely<Client> {
  transaction(): TransactionBuilder<Client>
}

interface TransactionBuilder<Client> {
  setIsolationLevel(level: IsolationLevel): TransactionBuilder<Client>
  execute(work: (trx: Client) => Promise<unknown>): Promise<unknown>
}

/** What a database and its transactions have in common. */
interface Database {
  getExecutor(): Executor
  withoutPlugins(): Database
  executeQuery(compiled: object): Promise<{ readonly rows: Awaited<ReturnType<Query>> }>
}

interface ConnectionProvider {
  provideConnection(consumer: (connection: Connection) => Promise<unknown>, ...options: unknown[]): Promise<unknown>
}

interface Executor extends ConnectionProvider {
  withConnectionProvider(provider: ConnectionProvider): Executor
}

interface Connection {
  executeQuery(compiled: { readonly sql: string }, ...options: unknown[]): Promise<unknown>
  streamQuery(compiled: { readonly sql: string }, ...options: unknown[]): AsyncIterableIterator<unknown>
}

/**
 * The store, with Kysely's transaction as each `transaction`.
 *
 * @example
 * const store = await withKysely(await openPostgres(url), db, { poolSize: 10 })
 */
export async function withKysely<Client>(
  store: DurableStore,
  db: Kysely<Client>,
  options: SizedOrmOptions,
): Promise<DurableStore<Client>> {
  checkOrm('withKysely', db, 'executeQuery', options)
  const poolSize = poolSizeOf('withKysely', options)
  const { isolationLevel } = options
  const root = db as unknown as Database
  return join<Client>(store, {
    pool: db,
    poolSize,
    transact(inside, assertOpen, send) {
      const builder = isolationLevel ? db.transaction().setIsolationLevel(isolationLevel) : db.transaction()
      return builder.execute((trx) =>
        inside({ client: guarded(root, trx as Database, assertOpen, send) as Client, query: queryOn(trx as Database) }),
      )
    },
  })
}

/**
 * The transaction, with a check on its way to the connection. A plug-in would miss each query that is compiled
 * already, or waiting for its turn, and Kysely before 0.28.11 sends those also after the transaction has ended.
 */
function guarded(root: Database, trx: Database, assertOpen: () => void, send: Send): Database {
  const executor = trx.getExecutor()
  const checked = root.getExecutor().withConnectionProvider({
    async provideConnection(consumer, ...options) {
      assertOpen()
      return executor.provideConnection((connection) => consumer(sendingBy(send, connection)), ...options)
    },
  })
  // A transaction takes another executor only from its own, so a spare copy's is made to give this one.
  const spare = trx.withoutPlugins()
  Object.assign(spare.getExecutor(), { withoutPlugins: () => checked })
  return spare.withoutPlugins()
}

function sendingBy(send: Send, connection: Connection): Connection {
  const senders: Connection = {
    executeQuery: (compiled, ...options) => send(compiled.sql, () => connection.executeQuery(compiled, ...options)),
    async *streamQuery(compiled, ...options) {
      const chunks = connection.streamQuery(compiled, ...options)
      const next = (): Promise<IteratorResult<unknown>> => send(compiled.sql, () => chunks.next())
      try {
        for (let chunk = await next(); !chunk.done; chunk = await next()) yield chunk.value
      } finally {
        await chunks.return?.()
      }
    },
  }
  return new Proxy(connection, {
    get(target, name) {
      const member: unknown = Reflect.get(Object.hasOwn(senders, name) ? senders : target, name)
      return typeof member === 'function' ? member.bind(target) : member
    },
  })
}

/** The user's plug-ins are left out, since they may rewrite a result. */
function queryOn(database: Database): Query {
  const plain = database.withoutPlugins()
  return async (sql, parameters = []) => {
    const query = { kind: 'RawNode', sqlFragments: [sql], parameters: [] }
    return (await plain.executeQuery({ sql, parameters, query, queryId: { queryId: 'unavez' } })).rows
  }
}
