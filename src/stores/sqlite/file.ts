import { closeSync, existsSync, openSync, realpathSync, rmSync, statSync } from 'node:fs'
import { dirname } from 'node:path'
import { mayCreate, NoStoreError, type OpenOptions } from '../kit/index.js'
import { Checkpoints } from './checkpoints.js'
import { type Connection, DURABLE, type Library, prepareValue } from './connection.js'
import { connectToOwnFile } from './own-file.js'
import { assertHasStore, migrate } from './schema.js'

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
    migrate(db)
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
