/** The part of their interface that `node:sqlite` and better-sqlite3 share. */
export interface Connection {
  exec(sql: string): unknown
  prepare<Row = unknown>(sql: string): Statement<Row>
  close(): unknown
}

interface Statement<Row> {
  run(...values: unknown[]): { readonly changes: number }
  get(...values: unknown[]): Row | undefined
  all(...values: unknown[]): Row[]
}

export interface Library {
  connect(path: string): Connection
  /** What another thread must `require` to get this very library, if that is known. */
  readonly moduleName: string | undefined
}

/** WAL mode would default to NORMAL, which loses commits on power failure. On macOS only fullfsync reaches the disk. */
export const DURABLE = 'pragma synchronous = full; pragma fullfsync = on'

const SQLITE_BUSY = 5

/** Whether another connection holds a lock, so that the same call may succeed later. */
export function isBusy(error: unknown): boolean {
  const { code, errcode = 0 } = error as { code?: unknown; errcode?: number }
  // The upper bits of an extended code say which lock it was.
  return String(code).startsWith('SQLITE_BUSY') || (errcode & 0xff) === SQLITE_BUSY
}

/** Prepares a statement that gives one value, and returns the function that runs it. */
export function prepareValue<Value>(db: Connection, sql: string): (...values: unknown[]) => Value {
  const statement = db.prepare<Record<string, Value>>(sql)
  return (...values) => Object.values(statement.get(...values) ?? {})[0] as Value
}

/** `immediate` takes the write lock at once. A transaction that has read first could not wait for it. */
type Transact = <Result>(kind: 'immediate' | 'deferred', work: () => Result) => Result

export function prepareTransactions(db: Connection): Transact {
  const begin = { immediate: db.prepare('begin immediate'), deferred: db.prepare('begin deferred') }
  const commit = db.prepare('commit')
  return (kind, work) => {
    try {
      begin[kind].run()
      const result = work()
      commit.run()
      return result
    } catch (error) {
      try {
        db.exec('rollback')
      } catch {
        // The transaction never began, or SQLite has ended it already, as it does on a full disk.
      }
      throw error
    }
  }
}
