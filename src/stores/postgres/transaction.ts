import type pg from 'pg'
import { type Committed, SERVER_TIMEOUT_MS, type Transaction, type WriteResult } from '../kit/index.js'
import { commitBatch } from './batch.js'

/** `query`, in its promise form. It refuses once the transaction has ended. */
export interface PostgresClient {
  // biome-ignore lint/suspicious/noExplicitAny: the driver's own default
  query<Row extends pg.QueryResultRow = any>(
    query: string | pg.QueryConfig,
    values?: unknown[],
  ): Promise<pg.QueryResult<Row>>
}

/**
 * A COMMIT from the work itself, which an ORM's own transaction would send, must not part the effect from the outcome.
 * PostgreSQL runs a held cursor at commit, so this one fails any commit until the store has closed it.
 */
const BEGIN = `begin isolation level read committed;
  declare unavez_latch cursor with hold for
  select (left(random()::text, 0) || 'only unavez may commit this transaction')::int`

const IN_FAILED_TRANSACTION = '25P02'
const ignore = (): void => {}

/** Read committed, because lease renewals change the key's row meanwhile, which a stricter level takes for a conflict. */
export async function begin(pool: pg.Pool, schema: string): Promise<Transaction<PostgresClient>> {
  const connection = await pool.connect()
  let working = true
  let latched = true
  let released = false
  let last: Promise<unknown> = Promise.resolve()

  function release(destroy: boolean): void {
    if (released) return
    released = true
    if (!destroy) connection.off('error', ignore)
    connection.release(destroy)
  }

  /** One query at a time: after one that ends the transaction, the next would commit by itself. */
  function send(query: string | pg.QueryConfig, values?: unknown[]): Promise<pg.QueryResult> {
    const result = last.then(() => (released ? Promise.reject(ended()) : connection.query(query, values)))
    last = result.then(
      (results) => ([results].flat().some(({ command }) => command === 'ROLLBACK') ? dropIfLeft() : undefined),
      dropIfLeft,
    )
    return result
  }

  async function dropIfLeft(): Promise<void> {
    if (released) return
    const inside = await connection.query("select from pg_cursors where name = 'unavez_latch'").then(
      ({ rowCount }) => rowCount === 1,
      (error: pg.DatabaseError) => error.code === IN_FAILED_TRANSACTION,
    )
    if (!inside) release(true)
  }

  connection.on('error', ignore)
  await connection.query(BEGIN).catch((error) => {
    release(true)
    throw error
  })

  return {
    client: { query: (query, values) => (working ? send(query, values) : Promise.reject(ended())) },
    async swap(write, expected) {
      working = false
      // From here the key's row is locked, and a frozen process must not keep it so.
      if (latched)
        await send(`close unavez_latch; set local idle_in_transaction_session_timeout = ${SERVER_TIMEOUT_MS}`)
      latched = false
      if (released) throw ended()
      // This write needs no witness: if the store loses it, the work's own writes are lost with it.
      const batch = { partition: 0, conditions: [], calls: [{ id: write, write, expected }] }
      return ((await commitBatch(connection, schema, batch)) as Committed).answers[0] as WriteResult
    },
    async commit() {
      if (released) throw ended()
      const { command } = await connection.query('commit')
      release(false)
      if (command !== 'COMMIT') throw ended()
    },
    async rollback() {
      working = false
      // A rollback queues behind a query that may never end. Closing the connection rolls back as well.
      const timer = setTimeout(release, 500, true)
      await last
      if (!released)
        await connection.query('rollback').then(
          () => release(false),
          () => release(true),
        )
      clearTimeout(timer)
    },
  }
}

function ended(): Error {
  return new Error("This operation's transaction has ended")
}
