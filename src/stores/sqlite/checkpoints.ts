/** Copies the WAL into the store's file, in place of SQLite's own automatic checkpoints. */
import { statSync } from 'node:fs'
import { messageOf } from '../../engine/events.js'
import { CheckpointThread } from './checkpoint-thread.js'
import { type Connection, DURABLE, isBusy, type Library, prepareTransactions, prepareValue } from './connection.js'

const MIB = 1024 * 1024
/** The WAL starts again once it is larger than this. With a thread, most of it has been copied by then. */
const WAL_BYTES = { alone: 4 * MIB, withThread: 32 * MIB }
/** A command that writes a few rows starts no thread. */
const ROWS_BEFORE_THREAD = 5000
const ROWS_FOR_EACH_COPY = 200
/** Before this version, a checkpoint that starts just as another connection commits can lose that commit. */
const SAFE_BESIDE_WRITES = '3.51.3'

export class Checkpoints {
  /** A connection cannot run a checkpoint inside its own transaction. */
  private readonly second: Connection
  private thread: CheckpointThread | undefined
  private mayStartThread: boolean
  private rowsUntilCopy = ROWS_BEFORE_THREAD
  private mostBytes = 0
  private walBytes = 0
  private isFailing = false

  /** `path` must have no link in it, since SQLite keeps the WAL beside the file itself. */
  constructor(
    private readonly library: Library,
    private readonly path: string,
    private readonly db: Connection,
    private readonly report: (trouble: Error) => void,
  ) {
    const version = prepareValue<string>(db, 'select sqlite_version()')()
    this.mayStartThread = version.localeCompare(SAFE_BESIDE_WRITES, 'en', { numeric: true }) >= 0
    this.setLimit(WAL_BYTES.alone)
    this.second = library.connect(path)
    try {
      this.second.exec(`pragma busy_timeout = 0; ${DURABLE}`)
    } catch (error) {
      this.second.close()
      throw error
    }
  }

  /** Call it after each commit. It never throws, because those rows are durable already. */
  wrote(rows: number): void {
    if (rows === 0) return
    this.rowsUntilCopy -= rows
    try {
      const { size } = statSync(`${this.path}-wal`)
      // Another process may keep the file at a larger limit, so it is full only if it has also grown.
      const isFull = size > this.mostBytes && size > this.walBytes
      this.walBytes = size
      if (isFull) this.copyAll()
      else if (this.rowsUntilCopy <= 0) this.copyInBackground()
    } catch (error) {
      // The rows stay in the WAL, and the next commit tries again.
      if (isBusy(error) || this.isFailing) return
      this.isFailing = true
      this.report(new Error(`SQLite's WAL will grow until it can be copied into its file: ${messageOf(error)}`))
    }
  }

  close(): void {
    this.thread?.stop()
    this.second.close()
  }

  /** Under the write lock no commit can come between, so this is safe on every version. */
  private copyAll(): void {
    prepareTransactions(this.db)('immediate', () => this.second.exec('pragma wal_checkpoint(passive)'))
    this.isFailing = false
  }

  private copyInBackground(): void {
    this.rowsUntilCopy = ROWS_FOR_EACH_COPY
    if (this.mayStartThread && this.library.moduleName) {
      this.mayStartThread = false
      this.thread = new CheckpointThread(this.library.moduleName, this.path)
    }
    this.setLimit(this.thread?.isAlive ? WAL_BYTES.withThread : WAL_BYTES.alone)
    this.thread?.copy()
  }

  /** SQLite cuts the file back to the limit when the WAL starts again, so only a full WAL is larger. */
  private setLimit(bytes: number): void {
    if (bytes !== this.mostBytes) this.db.exec(`pragma journal_size_limit = ${bytes}`)
    this.mostBytes = bytes
  }
}
