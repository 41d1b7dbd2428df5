/** The runtime's own SQLite, or better-sqlite3, which Node 20 needs. Both read and write the same files. */
import { createRequire } from 'node:module'
import { messageOf } from '../../engine/events.js'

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

type BuiltIn = { DatabaseSync: new (path: string) => Connection }
type Addon = new (path: string, options?: { fileMustExist: boolean }) => Connection

const ADDON = 'better-sqlite3'

export async function findLibrary(): Promise<Library> {
  const builtIn = process.getBuiltinModule('node:sqlite') as BuiltIn | undefined
  if (builtIn) return { connect: (path) => new builtIn.DatabaseSync(path), moduleName: 'node:sqlite' }
  try {
    return libraryOf((await importUnbundled(ADDON)).default)
  } catch (cause) {
    // The rest of the message lists every path that was tried.
    const [problem] = messageOf(cause).split(/\. Tried:|\n/)
    throw new Error(
      `Node ${process.versions.node} has no SQLite of its own, and ${ADDON} did not load (${problem}). ` +
        `Use Node 22.13 or later, or run: npm install ${ADDON}@12. npm 12 does not build it until you also run: ` +
        `npm install-scripts approve ${ADDON} && npm rebuild ${ADDON}`,
      { cause },
    )
  }
}

/** Throws if the addon's binary is missing, which shows only at the first connection. */
function libraryOf(Database: Addon): Library {
  new Database(':memory:').close()
  return {
    connect: (path) => new Database(path, { fileMustExist: true }),
    moduleName: fileThatExports(Database),
  }
}

function fileThatExports(Database: Addon): string | undefined {
  return Object.values(createRequire(process.execPath).cache).find((loaded) => loaded?.exports === Database)?.filename
}

/** An addon cannot find its binary from inside a bundle, so bundlers are not shown its name. */
function importUnbundled(name: string): Promise<{ default: Addon }> {
  return import(/* webpackIgnore: true */ /* @vite-ignore */ name)
}
