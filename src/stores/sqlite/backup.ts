import { randomUUID } from 'node:crypto'
import { existsSync } from 'node:fs'
import { open, rename, rm, writeFile } from 'node:fs/promises'
import { dirname } from 'node:path'
import { packKey } from '../kit/packed-key.js'
import { changed, dateOf, identityRow, isOfCopy, type State } from '../kit/state.js'
import { findLibrary } from './connection.js'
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
    await snapshot(path, partial)
    await markAsBackup(partial, takenAt)
    await sync(partial)
    await rename(partial, target)
    await sync(dirname(target))
  } finally {
    await Promise.all(['', '-wal', '-shm'].map((ending) => rm(partial + ending, { force: true })))
  }
}

async function snapshot(path: string, target: string): Promise<void> {
  const db = (await findLibrary()).connect(path)
  try {
    db.exec('pragma busy_timeout = 5000')
    assertHasStore(db)
    db.prepare('vacuum into ?').run(target)
  } finally {
    db.close()
  }
}

/**
 * No process may be left to notice that a restored file lacks the later keys, so the file says so itself. It is not
 * opened as a store, which would upgrade it.
 */
async function markAsBackup(path: string, at: number): Promise<void> {
  const db = (await findLibrary()).connect(path)
  try {
    const isState = 'key = ? and tenant = ?'
    const { key, tenant } = identityRow()
    const row = db
      .prepare<{ revision: number; body: Uint8Array }>(`select revision, body from unavez_keys where ${isState}`)
      .get(packKey(key), tenant)
    if (!row) return
    const state: State = { ...JSON.parse(Buffer.from(row.body).toString()), revision: row.revision }
    // Whoever ends a pause, or the stop for a clock's leap, is told that no key was lost. These two say otherwise.
    if (state.stopped?.cause === 'lost-writes' || isOfCopy(state.stopped)) return
    const detail = `it is a backup, and lacks the keys that came after ${dateOf(at)}`
    const { revision, ...marked } = changed(state, { stopped: { cause: 'lost-writes', detail, at } }, at)
    const update = db.prepare(`update unavez_keys set revision = ?, body = ? where ${isState}`)
    update.run(revision, Buffer.from(JSON.stringify(marked)), packKey(key), tenant)
  } finally {
    db.close()
  }
}

async function sync(path: string): Promise<void> {
  const file = await open(path)
  await file.sync().finally(() => file.close())
}
