/** Chooses between the runtime's own SQLite and better-sqlite3, which Node 20 needs. Both read and write the same files. */
import { readFileSync } from 'node:fs'
import { createRequire } from 'node:module'
import { dirname, join, resolve } from 'node:path'
import { messageOf } from '../../core/events.js'
import type { Connection, Library } from './connection.js'

type BuiltIn = { DatabaseSync: new (path: string) => Connection }
type Addon = new (path: string, options?: { fileMustExist: boolean }) => Connection

const ADDON = 'better-sqlite3'

export async function findLibrary(): Promise<Library> {
  // The application may keep tables in the store's file, and two copies of SQLite do not see each other's locks.
  const ownOfApp = addonInUse() ?? declaredAddon()
  if (ownOfApp) return ownOfApp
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

/** The application's own better-sqlite3, if it has loaded one. */
function addonInUse(): Library | undefined {
  const [entry] = loadedAddons()
  try {
    return entry ? libraryOf(entry.exports) : undefined
  } catch {
    // It has no binary for this runtime, so the application cannot be using it.
    return undefined
  }
}

function loadedAddons(): NodeJS.Module[] {
  const { cache } = createRequire(process.execPath)
  const entries = Object.keys(cache).filter((path) => /[\\/]better-sqlite3[\\/]lib[\\/]index\.js$/.test(path))
  return entries.flatMap((path) => cache[path] ?? [])
}

/** The better-sqlite3 that the application may load later: its `package.json` names it, or an ORM's adapter for it. */
function declaredAddon(): Library | undefined {
  // An addon that was built for Node can end these runtimes' process.
  if (process.versions.bun || process.versions.deno) return undefined
  for (const manifest of manifestsOfApp()) {
    try {
      const { dependencies = {} } = JSON.parse(readFileSync(manifest, 'utf8'))
      if (Object.keys(dependencies).some((name) => name.endsWith(ADDON)))
        return libraryOf(createRequire(manifest)(ADDON))
    } catch {
      // The folder has no package, or the addon does not load, and so the application cannot use it either.
    }
  }
  return undefined
}

/** Each place for a `package.json`: upwards from the main script, and then from the working folder. */
function manifestsOfApp(): string[] {
  const starts = [dirname(process.argv[1] ?? '.'), '.'].map((start) => resolve(start))
  return starts.flatMap(withParents).map((folder) => join(folder, 'package.json'))
}

function withParents(folder: string): string[] {
  return folder === dirname(folder) ? [folder] : [folder, ...withParents(dirname(folder))]
}

/** Throws if the addon's binary is missing, which shows only at the first connection. */
function libraryOf(Database: Addon): Library {
  new Database(':memory:').close()
  return {
    connect: (path) => new Database(path, { fileMustExist: true }),
    moduleName: loadedAddons().find(({ exports }) => exports === Database)?.filename,
  }
}

/** An addon cannot find its binary from inside a bundle, so bundlers are not shown its name. */
function importUnbundled(name: string): Promise<{ default: Addon }> {
  return import(/* webpackIgnore: true */ /* @vite-ignore */ name)
}
