/** Chooses between the runtime's own SQLite and better-sqlite3, which Node 20 needs. Both read and write the same files. */
import { createRequire } from 'node:module'
import { messageOf } from '../../engine/events.js'
import type { Connection, Library } from './connection.js'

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
