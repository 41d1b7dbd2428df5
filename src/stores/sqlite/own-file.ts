/** A store has its file to itself. Two SQLite libraries in one process do not see each other's locks, and lose keys. */
import { statSync } from 'node:fs'
import { join, parse } from 'node:path'
import { shellWord } from '../../engine/shell-word.js'
import { mayCreate, NoStoreError, type OpenOptions } from '../kit/index.js'
import type { Connection, Library } from './connection.js'
import { hasStore } from './schema.js'

/** The store's tables, SQLite's own, and those that Litestream writes from a process of its own. */
const ALLOWED = /^(unavez|sqlite|_litestream)_/
const MOST_NAMED = 3

/**
 * Connections to refused files stay open, one for each file. To close one would drop the locks of the application's
 * own SQLite, and delete the WAL that it is writing.
 */
const refused = new Map<string, Connection>()

/** Refuses a file with other tables. A command may open a store that is in one, since it has its process to itself. */
export function connectToOwnFile(library: Library, path: string, options: OpenOptions): Connection {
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
  if (options.isCommand && !mayCreate(options)) return undefined
  return new Error(
    `${problem}. Stop the service, move the keys with these commands, and start it on ${to}:\n` +
      `  npx unavez store pause --store ${from}\n  npx unavez store copy ${from} ${to}`,
  )
}
