import { once } from 'node:events'
import { PassThrough, pipeline, type Readable } from 'node:stream'
import type { DurableStore, Query } from '../kit/index.js'
import type { Send } from '../kit/transactions.js'
import { checkOrm, type IsolationLevel, join, type OrmOptions, poolSizeOf } from './join.js'
import { guardedSql } from './postgres-js.js'

/** A Drizzle database, on `pg`, postgres.js or `mysql2`. */
interface Drizzle<Client> {
  transaction(work: (tx: Client) => Promise<unknown>, config?: { isolationLevel: IsolationLevel }): Promise<unknown>
}

/** What a database and its transactions have in common. */
interface Executor {
  readonly session: { client: Connection }
  readonly $client?: Pool
  execute(query: unknown): PromiseLike<unknown>
}

/** That of `pg` or postgres.js has `options`. That of `mysql2` has `config`, or wraps a `pool` that has. */
interface Pool {
  readonly options?: { readonly max?: number }
  readonly config?: { readonly connectionLimit?: number }
  readonly pool?: Pool
}

interface Connection {
  on?(event: 'error', listener: () => void): unknown
  off?(event: 'error', listener: () => void): unknown
}

/** `mysql2`'s connection below its promises. Drizzle streams rows from it. */
interface Streamer {
  query(statement: Statement, values: unknown): NodeJS.EventEmitter & { stream(): Readable }
}

type Statement = string | { readonly text?: string; readonly sql?: string }

interface Guard {
  /** The statements of the store and of Drizzle, which come after the work has ended. */
  readonly own: ReadonlySet<string>
  assertOpen(): void
  readonly send: Send
}

const ignore = (): void => {}

/**
 * The store, with Drizzle's transaction as each `transaction`.
 *
 * @example
 * const store = await withDrizzle(await openPostgres(url), db)
 */
export async function withDrizzle<Client>(
  store: DurableStore,
  db: Drizzle<Client>,
  options: OrmOptions = {},
): Promise<DurableStore<Client>> {
  checkOrm('withDrizzle', db, 'execute', options)
  const { isolationLevel } = options
  const root = db as unknown as Executor
  return join<Client>(store, {
    pool: root.$client,
    // It is read after the first transaction, so a database with no pool is refused for that, and not asked for a size.
    get poolSize() {
      return poolSizeOf('withDrizzle', options, sizeOf(root.$client))
    },
    async transact(inside, assertOpen, send) {
      const own = new Set<string>()
      let connection: Connection | undefined
      const lend = (client: Client): Promise<void> => {
        const tx = client as Executor
        if (tx.session === root.session) {
          throw new TypeError('withDrizzle needs a database on a pool: on one connection, transactions would mix')
        }
        connection = tx.session.client
        // Drizzle has no listener for this, so a connection that breaks while the work waits would end the process.
        connection.on?.('error', ignore)
        tx.session.client = guardedConnection(connection, { own, assertOpen, send })
        const query: Query = async (sql, params = []) => {
          own.add(sql)
          return rowsOf(await tx.execute({ getSQL: () => ({ toQuery: () => ({ sql, params }) }) }))
        }
        return inside({ client, query }).finally(() => own.add('commit').add('rollback'))
      }
      await db.transaction(lend, isolationLevel && { isolationLevel }).finally(() => {
        own.clear()
        connection?.off?.('error', ignore)
      })
    },
  })
}

function sizeOf(pool: Pool | undefined): number | undefined {
  const limit = (pool?.pool ?? pool)?.config?.connectionLimit
  return limit === 0 ? Number.POSITIVE_INFINITY : (limit ?? pool?.options?.max)
}

/**
 * Drizzle's transaction goes on sending after it has ended, on a connection that may by then be in another's
 * transaction. Its query builders keep its session, so the check has to sit below that.
 */
function guardedConnection(connection: Connection, guard: Guard): Connection {
  const { own, assertOpen, send } = guard
  return new Proxy(connection, {
    get(target, name) {
      // On postgres.js, a nested transaction gets a client of its own.
      if (name === 'savepoint') return Reflect.get(guardedSql(target, assertOpen), name)
      const member: unknown = Reflect.get(target, name)
      if (name === 'connection') return guardedStreamer(member as Streamer, guard)
      if (typeof member !== 'function') return member
      if (name !== 'query' && name !== 'execute' && name !== 'unsafe') return member.bind(target)
      return (statement: Statement, ...values: unknown[]): unknown => {
        const run = (): Promise<unknown> => member.call(target, statement, ...values)
        if (own.has(textOf(statement))) return run()
        assertOpen()
        // A query of postgres.js is more than a promise.
        return name === 'unsafe' ? run() : send(textOf(statement), run)
      }
    },
  })
}

function guardedStreamer(streamer: Streamer, { assertOpen, send }: Guard): object {
  function stream(statement: Statement, values: unknown): Readable {
    assertOpen()
    const rows = new PassThrough({ objectMode: true })
    send(textOf(statement), () => {
      const query = streamer.query(statement, values)
      pipeline(query.stream(), rows, ignore)
      return once(query, 'end')
    }).catch((error) => rows.destroy(error))
    return rows
  }
  return { query: (statement: Statement, values: unknown) => ({ stream: () => stream(statement, values) }) }
}

function textOf(statement: Statement): string {
  return typeof statement === 'string' ? statement : (statement.text ?? statement.sql ?? '')
}

/** `pg` gives `{ rows }`, postgres.js gives the rows, and `mysql2` gives them or a header, and then the fields. */
function rowsOf(result: unknown): Awaited<ReturnType<Query>> {
  if (!Array.isArray(result)) return (result as { rows: [] }).rows
  if ('command' in result) return result
  return Array.isArray(result[0]) ? result[0] : []
}
