import { resolve } from 'node:path'
import { setImmediate as nextTurn, setTimeout as sleep } from 'node:timers/promises'
import {
  type Batch,
  type Committed,
  cannotOpen,
  type Driver,
  type DurableStore,
  LATER,
  type OpenOptions,
  reporterFor,
  SERVER_TIMEOUT_MS,
  storeOn,
} from '../kit/index.js'
import { findLibrary, isBusy, type Library } from './connection.js'
import { closeFile, leaveMovedFile, type OpenFile, openFile } from './file.js'
import { prepareStatements, type Statements } from './statements.js'

/** Another process may be migrating the file, which reads all of it. */
const OPEN_TIMEOUT_MS = 60_000

/**
 * The embedded store: a file of its own, which the processes of one machine can share. Each commit is synced.
 *
 * @example
 * const store = await openSqlite('keys.db')
 */
export async function openSqlite(file: string, options: OpenOptions = {}): Promise<DurableStore> {
  if (!file || file === ':memory:') throw new TypeError('openSqlite needs a file. For tests, use openMemory().')
  const path = resolve(file)
  let driver: Driver | undefined
  try {
    const library = await findLibrary()
    driver = await whenFree(() => driverFor(library, path, options), OPEN_TIMEOUT_MS)
    return await storeOn(driver, options)
  } catch (error) {
    await driver?.close()
    throw cannotOpen(`the SQLite store ${path}`, error, `sqlite:${path}`)
  }
}

function driverFor(library: Library, path: string, options: OpenOptions): Driver {
  const report = reporterFor(options)
  let file: OpenFile | undefined = openFile(library, path, options, report)
  let statements = prepareStatements(file.db)
  let closed = false

  /** Follows the path to whichever file is there now, and leaves it to the watch to judge that file. */
  function current(): Statements {
    if (closed) throw new Error('The store is closed')
    if (file?.hasMoved()) {
      leaveMovedFile(file)
      file = undefined
    }
    if (!file) {
      file = openFile(library, path, { ...options, create: false }, report)
      statements = prepareStatements(file.db)
    }
    return statements
  }

  function commit(batch: Batch): Committed | 'refused' {
    const committed = current().commit(batch)
    const answers = committed === 'refused' ? [] : committed.answers
    file?.checkpoints.wrote(answers.filter((answer) => answer !== LATER && answer.written).length)
    return committed
  }

  function purge(limit: number, until: number): number {
    const purged = current().purge(limit, until)
    file?.checkpoints.wrote(purged)
    return purged
  }

  return {
    lanes: 1,
    isAtomic: true,
    commit: (batch) => whenFree(() => commit(batch)),
    // Payments get a turn between the pages of a long listing.
    list: (query) => nextTurn().then(() => whenFree(() => current().list(query))),
    countTallies: (times) => whenFree(() => current().countTallies(times)),
    purge: (limit, until) => whenFree(() => purge(limit, until)),
    async close() {
      closed = true
      if (file) closeFile(file)
      file = undefined
    },
  }
}

/** SQLite's own wait for another process's lock would block the event loop. */
async function whenFree<T>(work: () => T, timeoutMs = SERVER_TIMEOUT_MS): Promise<T> {
  const deadline = performance.now() + timeoutMs
  for (let pause = 1; ; pause = Math.min(pause + 1, 10)) {
    try {
      return work()
    } catch (error) {
      if (!isBusy(error) || performance.now() > deadline) throw error
      await sleep(pause)
    }
  }
}
