import type { Socket } from 'node:net'
import type { Pool, PoolConnection } from 'mysql2/promise'
import { type Durability, NoStoreError, SERVER_TIMEOUT_MS } from '../kit/index.js'
import type { Query } from './keys.js'
import { checkSettings } from './schema.js'

/** A lock timeout, a deadlock and a lost race leave the connection as good as it was. */
const HARMLESS = new Set([1205, 1213, 1690])
/** No such database or table. */
const GONE = new Set([1049, 1146])
/** Whatever defaults the server gives its sessions, the store's statements must mean the same. */
const SESSION = `set session transaction isolation level read committed;
  set autocommit = 1, completion_type = 'NO_CHAIN', sql_mode = 'STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION',
    sql_safe_updates = 0, sql_big_selects = 1, sql_select_limit = 2147483647,
    innodb_lock_wait_timeout = 1, lock_wait_timeout = 3;
  select 1 from information_schema.processlist where db = database() and state like '%semi-sync%' and time > 1`

const prepared = new WeakSet<object>()
const socketOf = ({ connection }: PoolConnection): Socket => (connection as unknown as { stream: Socket }).stream

export function keepsAlive(connection: PoolConnection, keeps: boolean): void {
  socketOf(connection)[keeps ? 'ref' : 'unref']?.()
}

/** The driver only half closes a connection, which a frozen server would keep open. */
export function drop(connection: PoolConnection): void {
  connection.destroy()
  socketOf(connection).destroy()
}

/** Statements on the store's own pool, each with a deadline. The server is checked at each new connection. */
export function queriesOn(pool: Pool, durability: Durability, timeoutMs = SERVER_TIMEOUT_MS): Query {
  async function prepare(connection: PoolConnection): Promise<void> {
    const query: Query = async (sql) => (await connection.query(sql))[0] as never
    // A commit that waits for a replica keeps its server thread even after we hang up. New connections would pile up
    // behind it until the server had none left.
    if ((await query<unknown[]>(SESSION)).at(-1)?.length)
      throw new Error('MySQL is waiting for a semi-synchronous replica')
    if (durability === 'check') await checkSettings(query)
    prepared.add(connection.connection)
    // The heartbeat never lets this connection rest, and it must not keep the process alive.
    keepsAlive(connection, false)
  }
  async function send(sql: string, turn: { connection?: PoolConnection; isOver?: true }): Promise<unknown> {
    const connection = await pool.getConnection()
    if (turn.isOver) return connection.release()
    turn.connection = connection
    try {
      if (!prepared.has(connection.connection)) await prepare(connection)
      return (await connection.query(sql))[0]
    } catch (error) {
      const { errno, message } = error as { errno: number; message: string }
      if (HARMLESS.has(errno)) await connection.query('rollback').catch(() => drop(connection))
      else drop(connection)
      // The driver's error holds the statement, and so the rows' bodies.
      throw Object.assign(GONE.has(errno) ? new NoStoreError(message) : new Error(message), { errno })
    } finally {
      connection.release()
    }
  }
  return (sql) =>
    new Promise((resolve, reject) => {
      const turn: Parameters<typeof send>[1] = {}
      const timer = setTimeout(() => {
        turn.isOver = true
        if (turn.connection) drop(turn.connection)
        reject(new Error(`MySQL did not answer within ${timeoutMs} ms`))
      }, timeoutMs)
      send(sql, turn)
        .then((rows) => resolve(rows as never), reject)
        .finally(() => clearTimeout(timer))
    })
}
