import { statSync } from 'node:fs'
import type { Worker } from 'node:worker_threads'
import { DURABLE } from './connection.js'

const [IDLE, COPYING] = [0, 1]
const LONGEST_WAIT_MS = 10_000

/**
 * It is text, so that no bundler can leave it out. It opens the file for each copy, and so holds nothing when the
 * store closes or the file is replaced. A copy that fails is left to the store's own checkpoint.
 */
const SOURCE = `
const { statSync } = require('node:fs')
const { parentPort, workerData: { moduleName, path, inode, state } } = require('node:worker_threads')
function becomeIdle() {
  Atomics.store(state, 0, ${IDLE})
  Atomics.notify(state, 0)
}
process.on('exit', becomeIdle)
const library = require(moduleName)
const Database = library.DatabaseSync ?? library
const isSameFile = () => statSync(path).ino === inode

parentPort.on('message', () => {
  let db
  try {
    if (isSameFile()) db = new Database(path)
    if (isSameFile()) db.exec('pragma busy_timeout = 0; ${DURABLE}; pragma wal_checkpoint(passive)')
  } catch {
  } finally {
    db?.close()
    becomeIdle()
  }
})`

const alive = new Set<CheckpointThread>()

function stopAll(): void {
  for (const thread of alive) thread.stop()
}

/** Copies the WAL beside the event loop. In a large store those are writes all over the file. */
export class CheckpointThread {
  private readonly state = new Int32Array(new SharedArrayBuffer(4))
  private readonly worker: Worker

  /** `moduleName` must be the store's own library, because two copies of SQLite do not see each other's locks. */
  constructor(moduleName: string, path: string) {
    // A bundler would take an imported `Worker`'s argument for the name of a file.
    const threads = process.getBuiltinModule('node:worker_threads')
    const workerData = { moduleName, path, inode: statSync(path).ino, state: this.state }
    // The application's own flags could load its instrumentation a second time.
    this.worker = new threads.Worker(SOURCE, { eval: true, workerData, env: {}, execArgv: ['--no-warnings'] })
    this.worker.on('error', () => this.forget()).unref()
    if (alive.size === 0) process.on('exit', stopAll)
    alive.add(this)
  }

  get isAlive(): boolean {
    return alive.has(this)
  }

  /** Does nothing while a copy is under way. */
  copy(): void {
    if (this.isAlive && Atomics.compareExchange(this.state, 0, IDLE, COPYING) === IDLE) this.worker.postMessage(null)
  }

  /** It waits for a copy to end, since an addon can crash the process if its thread is ended in the middle of a call. */
  stop(): void {
    if (this.isAlive) Atomics.wait(this.state, 0, COPYING, LONGEST_WAIT_MS)
    this.forget()
    void this.worker.terminate()
  }

  private forget(): void {
    alive.delete(this)
    if (alive.size === 0) process.off('exit', stopAll)
  }
}
