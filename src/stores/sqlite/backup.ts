import { randomUUID } from 'node:crypto'
import { existsSync } from 'node:fs'
import { open, rename, rm, writeFile } from 'node:fs/promises'
import { dirname } from 'node:path'
import { isOfCopy } from '../kit/state.js'
import { openSqlite } from './index.js'
import { findLibrary } from './library.js'
import { assertHasStore } from './schema.js'

/**
 * Writes one moment of a store to a new file, while others go on using it. It blocks this process meanwhile.
 * The store is not migrated, so that a backup can be taken before an upgrade.
 */
export async function backUpSqlite(path: string, target: string): Promise<void> {
  if (!existsSync(path)) throw new Error(`There is no store at ${path}`)
  if (existsSync(target)) throw new Error(`${target} exists already: name a new file`)
  if (!existsSync(dirname(target))) throw new Error(`The folder of ${target} does not exist, so create that first`)
  // A backup that was cut short must not look like one.
  const partial = `${target}.${randomUUID()}.partial`
  await writeFile(partial, '', { mode: 0o600 })
  try {
    const takenAt = Date.now()
    if ((await snapshot(path, partial)) > 1) await markAsBackup(partial, takenAt)
    await sync(partial)
    await rename(partial, target)
    await sync(dirname(target))
  } finally {
    await Promise.all(['', '-wal', '-shm'].map((ending) => rm(partial + ending, { force: true })))
  }
}

/** Returns the schema's version. */
async function snapshot(path: string, target: string): Promise<number> {
  const db = (await findLibrary()).connect(path)
  try {
    db.exec('pragma busy_timeout = 5000')
    assertHasStore(db)
    db.prepare('vacuum into ?').run(target)
    return (db.prepare('select max(version) as version from unavez_migrations').get() as { version: number }).version
  } finally {
    db.close()
  }
}

/** No process may be left to notice that a restored file lacks the later keys, so the file says so itself. */
async function markAsBackup(path: string, at: number): Promise<void> {
  const store = await openSqlite(path, { create: false, isCommand: true, logger: { info() {}, warn() {}, error() {} } })
  try {
    const detail = `it is a backup, and lacks the keys that came after ${new Date(at).toISOString()}`
    await (await store.retire()).changeState(({ stopped }) => ({
      // Whoever ends a pause, or the stop for a clock's leap, is told that no key was lost.
      stopped: stopped?.cause === 'lost-writes' || isOfCopy(stopped) ? stopped : { cause: 'lost-writes', detail, at },
    }))
  } finally {
    await store.close()
  }
}

async function sync(path: string): Promise<void> {
  const file = await open(path)
  await file.sync().finally(() => file.close())
}
