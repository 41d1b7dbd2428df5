import { randomUUID } from 'node:crypto'
import { setTimeout as sleep } from 'node:timers/promises'
import type { Pool, PoolConnection } from 'mysql2/promise'
import { NoTransactionsError } from '../../engine/storage/store.js'
import { type Lender, ROLLBACK_WAIT_MS } from '../kit/index.js'
import { drop, keepsAlive } from './connections.js'

/** `query` and `execute`, as `mysql2/promise` has them. They refuse once the transaction has ended. */
export type MysqlClient = Pick<PoolConnection, 'query' | 'execute'>

const NOT_SUPPORTED = 1235

class NoXaError extends NoTransactionsError {
  constructor() {
    super()
    this.message =
      'transaction: true needs XA transactions, which Galera lacks. Wrap the store with withDrizzle or withKysely, ' +
      'whose transactions need no XA, or leave the option out'
    Error.captureStackTrace(this)
  }
}

/**
 * Transactions on a `mysql2` pool. They are XA transactions that commit in one phase, because in those the server
 * refuses a COMMIT from the work, a statement that would commit by itself, and any statement after a deadlock.
 */
export function mysqlLender(pool: Pool, isShared: boolean): Lender<MysqlClient> {
  return {
    pool,
    // A limit of 0 is none.
    poolSize: pool.pool.config.connectionLimit || Number.POSITIVE_INFINITY,
    isExclusive: !isShared,
    async transact(inside, assertOpen, send) {
      const [connection, name] = [await pool.getConnection(), `'unavez ${randomUUID()}'`]
      const guarded =
        (method: keyof MysqlClient) =>
        async (statement: string | { readonly sql: string }, ...values: unknown[]): Promise<never> => {
          assertOpen()
          const text = typeof statement === 'string' ? statement : statement.sql
          return send(text, () => Reflect.apply(connection[method], connection, [statement, ...values])) as never
        }
      const query = async (sql: string): Promise<[]> =>
        (await connection.query({ sql, rowsAsArray: true, nestTables: false }))[0] as []
      if (!isShared) keepsAlive(connection, true)
      try {
        await query('set transaction isolation level read committed')
        await query(`xa start ${name}`).catch((error) => {
          throw error.errno === NOT_SUPPORTED ? new NoXaError() : error
        })
        await inside({ client: { query: guarded('query'), execute: guarded('execute') }, query })
        await query(`xa end ${name}`)
        await query(`xa commit ${name} one phase`)
      } catch (error) {
        // A transaction that has failed cannot be ended, only rolled back. Closing the connection rolls back as well.
        const rollBack = (): Promise<boolean> => query(`xa rollback ${name}`).then(Boolean, () => false)
        const rolledBack = query(`xa end ${name}`).then(rollBack, rollBack)
        if (!(await Promise.race([rolledBack, sleep(ROLLBACK_WAIT_MS, false, { ref: false })]))) drop(connection)
        throw error
      } finally {
        if (!isShared) keepsAlive(connection, false)
        connection.release()
      }
    },
  }
}
