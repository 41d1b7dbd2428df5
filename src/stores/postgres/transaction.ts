import type pg from 'pg'
import { type Lender, ROLLBACK_WAIT_MS, transactionEnded } from '../kit/index.js'
import { IN_FAILED_TRANSACTION, LATCH } from './dialect.js'

/** `query`, in its promise form. It refuses once the transaction has ended. */
export interface PostgresClient {
  // biome-ignore lint/suspicious/noExplicitAny: the driver's own default
  query<Row extends pg.QueryResultRow = any>(
    query: string | pg.QueryConfig,
    values?: unknown[],
  ): Promise<pg.QueryResult<Row>>
}

const ignore = (): void => {}

/** Transactions on a `pg` pool. They are read committed, so that a lease can be renewed while one is open. */
export function pgLender(pool: pg.Pool, isShared: boolean): Lender<PostgresClient> {
  return {
    pool,
    poolSize: pool.options.max,
    isExclusive: !isShared,
    async transact(inside, assertOpen) {
      const session = new Session(await pool.connect())
      try {
        await session.send('begin isolation level read committed')
        await inside({
          client: {
            async query(query, values) {
              assertOpen()
              return session.send(query, values)
            },
          },
          query: async (text, values) => (await session.send(text, values && [...values])).rows,
        })
        await session.commit()
      } catch (error) {
        await session.rollback()
        throw error
      }
    },
  }
}

/** One connection, for the length of one transaction. */
class Session {
  private isReleased = false
  private last: Promise<unknown> = Promise.resolve()

  constructor(private readonly connection: pg.PoolClient) {
    connection.on('error', ignore)
  }

  /** One query at a time: after one that ends the transaction, the next would commit by itself. */
  send(query: string | pg.QueryConfig, values?: unknown[]): Promise<pg.QueryResult> {
    const result = this.last.then(() => this.query(query, values))
    this.last = result.then(
      (results) => ([results].flat().some(({ command }) => command === 'ROLLBACK') ? this.dropIfLeft() : undefined),
      () => this.dropIfLeft(),
    )
    return result
  }

  async commit(): Promise<void> {
    const { command } = await this.query('commit')
    this.release(false)
    if (command !== 'COMMIT') throw transactionEnded()
  }

  async rollback(): Promise<void> {
    // Closing the connection rolls back as well.
    const timer = setTimeout(() => this.release(true), ROLLBACK_WAIT_MS)
    await this.last
    await this.query('rollback').then(
      () => this.release(false),
      () => this.release(true),
    )
    clearTimeout(timer)
  }

  private query(query: string | pg.QueryConfig, values?: unknown[]): Promise<pg.QueryResult> {
    return this.isReleased ? Promise.reject(transactionEnded()) : this.connection.query(query, values)
  }

  private async dropIfLeft(): Promise<void> {
    const isInside = await this.query(`select from pg_cursors where name = '${LATCH}'`).then(
      ({ rowCount }) => rowCount === 1,
      (error: pg.DatabaseError) => error.code === IN_FAILED_TRANSACTION,
    )
    if (!isInside) this.release(true)
  }

  private release(destroy: boolean): void {
    if (this.isReleased) return
    this.isReleased = true
    if (!destroy) this.connection.off('error', ignore)
    this.connection.release(destroy)
  }
}
