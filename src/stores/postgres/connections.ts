/** The store's own connections. They behave the same whatever defaults the database or the application has set. */
import type pg from 'pg'
import { SERVER_TIMEOUT_MS } from '../kit/index.js'

const SERIALIZATION_FAILURE = '40001'

/** PostgreSQL's own ids for these types. */
const [BOOL, BYTEA, INT8, INT2, INT4, FLOAT8] = [16, 17, 20, 21, 23, 701]
const PARSERS: Readonly<Record<number, (text: string) => unknown>> = {
  [BOOL]: (text) => text === 't',
  [BYTEA]: bytesIn,
  [INT2]: Number,
  [INT4]: Number,
  [INT8]: Number,
  [FLOAT8]: Number,
}

/** For each of the store's queries, because an application can replace the driver's parsers, even for every pool. */
export const OWN_TYPES = { getTypeParser: (type: number) => PARSERS[type] ?? String } as pg.CustomTypesConfig

/** In either form that the setting `bytea_output` can choose. */
function bytesIn(text: string): Buffer {
  if (text.startsWith('\\x')) return Buffer.from(text.slice(2), 'hex')
  // A backslash is followed by another, or by three octal digits. A regular expression takes too long on a large row.
  const bytes = Buffer.from(text, 'latin1')
  const digit = (at: number): number => text.charCodeAt(at) & 7
  let length = 0
  for (let at = 0; at < text.length; at++) {
    if (text[at] === '\\' && text[++at] !== '\\') {
      bytes[length++] = 64 * digit(at) + 8 * digit(at + 1) + digit(at + 2)
      at += 2
    } else bytes[length++] = text.charCodeAt(at)
  }
  return bytes.subarray(0, length)
}

export function codeOf(error: unknown): string {
  return (error as pg.DatabaseError).code ?? ''
}

/** An idle connection that breaks is dropped by the pool; unheard, its error would end the process. */
export function quiet(pool: pg.Pool): pg.Pool {
  return pool.on('error', ignore)
}

/** A small pool, whose statements run at read committed. */
export class Connections {
  private readonly pool: pg.Pool
  /** A stricter level takes other batches for conflicts. A pooler keeps no setting, so each statement must ask. */
  private hasStricterDefault = false

  constructor(Pool: typeof pg.Pool, config: pg.PoolConfig, max: number) {
    this.pool = quiet(
      new Pool({
        ...config,
        min: 0,
        max,
        // The heartbeat never lets these connections time out, and they must not keep the process alive.
        allowExitOnIdle: true,
        connectionTimeoutMillis: SERVER_TIMEOUT_MS,
        query_timeout: SERVER_TIMEOUT_MS,
        types: OWN_TYPES,
      }),
    )
  }

  async query<Row extends pg.QueryResultRow>(query: pg.QueryConfig): Promise<pg.QueryResult<Row>> {
    if (!this.hasStricterDefault) {
      try {
        return await this.pool.query<Row>(query)
      } catch (error) {
        // Such a failure has written nothing.
        if (codeOf(error) !== SERIALIZATION_FAILURE) throw error
        this.hasStricterDefault = true
      }
    }
    return this.withClient(async (client) => {
      await client.query('begin isolation level read committed')
      const result = await client.query<Row>(query)
      await client.query('commit')
      return result
    })
  }

  /** A pooler may not keep a prepared statement. It is known by the made-up process id that it gives its clients. */
  isDirect(): Promise<boolean> {
    return this.withClient(async (client: pg.PoolClient & { processID?: number }) => {
      const { rows } = await client.query('select pg_backend_pid() as id')
      return rows[0].id === client.processID
    })
  }

  async end(): Promise<void> {
    if (!this.pool.ending) await this.pool.end()
  }

  /** After a failure the connection is closed, which ends any transaction that it has. */
  private async withClient<Result>(use: (client: pg.PoolClient) => Promise<Result>): Promise<Result> {
    const client = (await this.pool.connect()).on('error', ignore)
    try {
      const result = await use(client)
      client.off('error', ignore).release()
      return result
    } catch (error) {
      client.release(true)
      throw error
    }
  }
}

function ignore(): void {}
