import { readFile } from 'node:fs/promises'
import type { DurableStore, Query } from '../kit/index.js'
import { checkOrm, guarded, join, type OrmOptions, poolSizeOf } from './join.js'

interface PostgresJs<Client> {
  readonly options: { readonly max: number }
  begin(mode: string, work: (sql: Client) => Promise<unknown>): PromiseLike<unknown>
}

interface Executor {
  unsafe(text: string, values: readonly unknown[]): ReturnType<Query>
}

/**
 * The store, with the `sql` of a postgres.js transaction as each `transaction`.
 *
 * @example
 * const store = await withPostgresJs(await openPostgres(url), sql)
 */
export async function withPostgresJs<Client extends object>(
  store: DurableStore,
  sql: PostgresJs<Client>,
  options: OrmOptions = {},
): Promise<DurableStore<Client>> {
  checkOrm('withPostgresJs', sql, 'begin', options)
  const mode = options.isolationLevel ? `isolation level ${options.isolationLevel}` : ''
  return join<Client>(store, {
    pool: sql,
    poolSize: poolSizeOf('withPostgresJs', options, sql.options.max),
    transact: async (inside, assertOpen) =>
      sql.begin(mode, (tx) => inside({ client: guardedSql(tx, assertOpen), query: queryOn(tx) })),
  })
}

function queryOn(executor: object): Query {
  return async (text, values = []) => (executor as Executor).unsafe(text, [...values])
}

type Method = (...values: unknown[]) => unknown

/** A query is sent when it is awaited, which is when it calls its `handler`. */
interface LazyQuery {
  handler: Method
  strings: readonly string[]
  reject(error: unknown): void
}

/**
 * The `sql` of a transaction, with its queries and savepoints. All of them refuse once the work has ended. Before its
 * version 4, postgres.js would send them, to commit by themselves or in the transaction of whoever has the connection.
 */
export function guardedSql<Sql extends object>(sql: Sql, assertOpen: () => void): Sql {
  return new Proxy(guarded(sql, assertOpen), {
    apply: (target, self, values) => guardedQuery(Reflect.apply(target as Method, self, values), assertOpen),
    get(target, name) {
      const member = Reflect.get(target, name) as Method
      if (name === 'savepoint') return guardedSavepoint(member, assertOpen)
      if (name !== 'unsafe' && name !== 'file') return member
      const unsafe: Method = (...values) =>
        guardedQuery((Reflect.get(target, 'unsafe') as Method)(...values), assertOpen)
      return name === 'unsafe' ? unsafe : (path: string, ...values: unknown[]) => fromFile(unsafe('', ...values), path)
    },
  })
}

/** `sql.file` would read its file between the check and the sending. */
function fromFile(made: unknown, path: string): unknown {
  // A query that has no text yet is how postgres.js knows a file.
  const query = Object.assign(made as LazyQuery, { strings: [] as string[] })
  query.handler = new Proxy(query.handler, {
    apply: (send, self, values) =>
      readFile(path, 'utf8').then(
        (text) => {
          query.strings = [text.replace(/^\ufeff/, '')]
          Reflect.apply(send, self, values)
        },
        (error) => query.reject(error),
      ),
  })
  return query
}

/** `sql()` also makes identifiers and lists, which pass as they are. */
function guardedQuery(made: unknown, assertOpen: () => void): unknown {
  if (!(made instanceof Promise && 'handler' in made)) return made
  const query = made as unknown as LazyQuery
  query.handler = new Proxy(query.handler, {
    apply(send, self, values) {
      try {
        assertOpen()
      } catch (error) {
        return query.reject(error)
      }
      return Reflect.apply(send, self, values)
    },
  })
  return query
}

function guardedSavepoint(savepoint: Method, assertOpen: () => void): Method {
  return (...values) =>
    new Promise((resolve, reject) => {
      assertOpen()
      // A savepoint is given its work, perhaps after a name, or else one query as a tagged template.
      const isTemplate = Array.isArray(values[0])
      const work = isTemplate ? (sql: Method) => sql(...values) : values.at(-1)
      const name = isTemplate ? [] : values.slice(0, -1)
      async function guardedWork(sql: object): Promise<unknown> {
        try {
          const result = (work as Method)(guardedSql(sql, assertOpen))
          return await (Array.isArray(result) ? Promise.all(result) : result)
        } catch (error) {
          if (isOpen(assertOpen)) throw error
          // postgres.js must never hear of this error. Its `rollback to` would undo another operation's savepoint.
          reject(error)
          return new Promise(() => {})
        }
      }
      Promise.resolve(savepoint(...name, guardedWork)).then(resolve, reject)
    })
}

function isOpen(assertOpen: () => void): boolean {
  try {
    assertOpen()
    return true
  } catch {
    return false
  }
}
