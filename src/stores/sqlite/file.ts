/** A store has its file to itself. Two SQLite libraries in one process do not see each other's locks, and lose keys. */
import { closeSync, existsSync, openSync, realpathSync, rmSync, statSync } from 'node:fs'
import { dirname, join, parse } from 'node:path'
import { shellWord } from '../../engine/shell-word.js'
import { mayCreate, NoStoreError, type OpenOptions } from '../kit/index.js'
import { Checkpoints } from './checkpoints.js'
import { type Connection, DURABLE, type Library, prepareValue } from './connection.js'
import { assertHasStore, hasStore, migrate } from './schema.js'

export interface OpenFile {
  readonly db: Connection
  readonly checkpoints: Checkpoints
  /** SQLite goes on writing to a file that was deleted or replaced, where no other process will look. */
  hasMoved(): boolean
}

export function openFile(
  library: Library,
  path: string,
  options: OpenOptions,
  report: (trouble: Error) => void,
): OpenFile {
  const create = mayCreate(options)
  if (!existsSync(path)) {
    if (!create) throw new NoStoreError('there is no such file')
    createFile(path)
  }
  const db = connectToOwnFile(library, path, options)
  try {
    if (!create) assertHasStore(db)
    if (prepareValue(db, 'pragma journal_mode = wal')() !== 'wal') throw new Error('its file system cannot hold a WAL')
    db.exec(`${DURABLE}; pragma secure_delete = fast; pragma wal_autocheckpoint = 0`)
    migrate(db, options)
    const realPath = realpathSync(path)
    const files = [path, `${realPath}-wal`].map((name) => ({ name, inode: inodeOf(name) }))
    const hasMoved = (): boolean => files.some(({ name, inode }) => inodeOf(name) !== inode)
    return { db, checkpoints: new Checkpoints(library, realPath, db, report), hasMoved }
  } catch (error) {
    db.close()
    throw error
  }
}

export function closeFile({ db, checkpoints }: OpenFile): void {
  checkpoints.close()
  db.close()
}

/** Empties the WAL into the file that it belongs to. Left behind, it would be laid over that file's replacement. */
export function leaveMovedFile(file: OpenFile): void {
  if (prepareValue(file.db, 'pragma wal_checkpoint(truncate)')() !== 0)
    throw Object.assign(new Error('the file has moved, and another process is still using it'), { code: 'SQLITE_BUSY' })
  closeFile(file)
}

function createFile(path: string): void {
  if (!existsSync(dirname(path))) throw new Error('its folder does not exist, so create that first')
  // A process may still have the WAL of a deleted file open, and the new file must not share it.
  const leftovers = [`${path}-wal`, `${path}-shm`].filter((name) => existsSync(name))
  try {
    // SQLite gives its WAL the mode of this file.
    closeSync(openSync(path, 'wx', 0o600))
  } catch (error) {
    if ((error as NodeJS.ErrnoException).code === 'EEXIST') return
    throw error
  }
  for (const name of leftovers) rmSync(name, { force: true })
}

function inodeOf(path: string): number | undefined {
  return statSync(path, { throwIfNoEntry: false })?.ino
}

/** The store's tables, SQLite's own, and those that Litestream writes from a process of its own. */
const ALLOWED = /^(unavez|sqlite|_litestream)_/
const MOST_NAMED = 3

/**
 * Connections to refused files stay open, one for each file. To close one would drop the locks of the application's
 * own SQLite, and delete the WAL that it is writing.
 */
const refused = new Map<string, Connection>()

/** Refuses a file with other tables. A command may open a store that is in one, since it has its process to itself. */
function connectToOwnFile(library: Library, path: string, options: OpenOptions): Connection {
  const { dev, ino } = statSync(path, { bigint: true })
  const identity = `${dev} ${ino}`
  const db = refused.get(identity) ?? library.connect(path)
  refused.delete(identity)
  let refusal: Error | undefined
  try {
    // The two libraries have different defaults for these.
    db.exec('pragma busy_timeout = 0; pragma cache_size = -16000')
    refusal = refusalOf(db, path, options)
  } catch (error) {
    db.close()
    throw error
  }
  if (!refusal) return db
  refused.set(identity, db)
  throw refusal
}

function refusalOf(db: Connection, path: string, options: OpenOptions): Error | undefined {
  const tables = db.prepare<{ name: string }>("select name from sqlite_schema where type = 'table' order by name").all()
  const others = tables.map(({ name }) => name).filter((name) => !ALLOWED.test(name))
  if (others.length === 0) return undefined
  const named = others.slice(0, MOST_NAMED).join(', ') + (others.length > MOST_NAMED ? ', …' : '')
  const problem = `the file has other tables (${named}), and a store needs a file of its own`
  const { dir, name } = parse(path)
  const [from, to] = [path, join(dir, `${name}-keys.db`)].map((file) => shellWord(`sqlite:${file}`))
  if (!hasStore(db)) {
    return mayCreate(options) ? new Error(`${problem}, such as ${to}`) : new NoStoreError(`${problem}. It holds none`)
  }
  if (options.isCommand && !options.needsOwnFile && !mayCreate(options)) return undefined
  return new Error(
    `${problem}. Stop the service, move the keys with these commands, and start it on ${to}:\n` +
      `  npx unavez store pause --store ${from}\n  npx unavez store copy ${from} ${to}`,
  )
}
