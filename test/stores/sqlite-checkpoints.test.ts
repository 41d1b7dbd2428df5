import { copyFileSync, renameSync, statSync, symlinkSync } from 'node:fs'
import { join } from 'node:path'
import Database from 'better-sqlite3'
import { describe, expect, onTestFinished, test } from 'vitest'
import { findCondaProgram } from '../../harness/conda.js'
import { Process, ROOT, scratchFolder, until } from '../../harness/processes.js'
import { findLibrary } from '../../src/stores/sqlite/connection.js'
import { closeFile, openFile } from '../../src/stores/sqlite/file.js'
import { openSqlite } from '../../src/stores/sqlite/index.js'
import { silent } from '../support/http.js'

const MIB = 1024 * 1024
const NODES = [
  ['better-sqlite3', process.execPath],
  ['node:sqlite', findCondaProgram('node24', 'node')],
].filter(([, node]) => node)

const newPath = () => join(scratchFolder(), 'keys.db')
const walBytes = (path) => statSync(`${path}-wal`).size

/** A file with a table of its own to fill, on a library that the test may have changed. */
function opened(library, path = newPath()) {
  const troubles = []
  const file = openFile(library, path, { create: true }, ({ message }) => troubles.push(message))
  onTestFinished(() => closeFile(file))
  file.db.exec('create table filler (bytes blob)')
  const write = (bytes, rows) => {
    file.db.exec(`insert into filler values (zeroblob(${bytes}))`)
    file.checkpoints.wrote(rows)
  }
  return { path, write, troubles }
}

function threadsStarted() {
  const threads = []
  const note = (thread) => threads.push(thread)
  process.on('worker', note)
  onTestFinished(() => void process.off('worker', note))
  return threads
}

/** The real library, which says that it has this version, and tells of each checkpoint just before it runs. */
function libraryOfVersion(version, beforeCheckpoint = (_path) => {}) {
  function connect(path) {
    const db = new Database(path).function('sqlite_version', () => version)
    db.exec = (sql) => {
      if (sql.includes('wal_checkpoint')) beforeCheckpoint(path)
      return Database.prototype.exec.call(db, sql)
    }
    return db
  }
  return { connect, moduleName: join(ROOT, 'node_modules/better-sqlite3') }
}

test('on a version that can lose a commit beside a checkpoint, nobody can commit during one', async () => {
  const othersTries = []
  const threads = threadsStarted()
  const tryToWrite = (path) => {
    const other = new Database(path, { timeout: 0 })
    try {
      other.exec('begin immediate')
      othersTries.push('got the lock')
    } catch (error) {
      othersTries.push(error.code)
    }
    other.close()
  }
  const { path, write } = opened(libraryOfVersion('3.51.2', tryToWrite))
  for (let count = 0; count < 12; count++) write(MIB, 1000)
  await new Promise(process.nextTick)

  expect(othersTries).toEqual(['SQLITE_BUSY', 'SQLITE_BUSY', 'SQLITE_BUSY'])
  expect(threads).toEqual([])
  expect(statSync(path).size).toBeGreaterThan(12 * MIB)
  expect(walBytes(path)).toBeLessThan(5 * MIB)
})

test('checkpoints that keep failing are reported once, and again after one has worked', () => {
  let isDiskFull = true
  const failIfFull = () => {
    if (isDiskFull) throw new Error('database or disk is full')
  }
  const { write, troubles } = opened(libraryOfVersion('3.51.2', failIfFull))
  const reportsSoFar = [true, false, true].map((isFull) => {
    isDiskFull = isFull
    for (let count = 0; count < 8; count++) write(MIB, 1)
    return troubles.length
  })
  expect(reportsSoFar).toEqual([1, 1, 2])
  expect(troubles[0]).toMatch(/WAL will grow.*disk is full/)
})

test('a thread copies the WAL once many rows are written, and the event loop does not', async () => {
  let ownCheckpoints = 0
  const { path, write } = opened(libraryOfVersion('3.51.3', () => ownCheckpoints++))
  write(MIB, 5000)
  await until('the file has the row', () => statSync(path).size > MIB)
  expect(ownCheckpoints).toBe(0)
})

test('the WAL stays small if the thread cannot load its library', async () => {
  const threads = threadsStarted()
  const { path, write } = opened({ ...(await findLibrary()), moduleName: 'no-such-module' })
  write(1, 5000)
  await until('the thread has ended', () => threads[0]?.threadId === -1)
  for (let count = 0; count < 12; count++) write(MIB, 1000)
  expect(walBytes(path)).toBeLessThan(5 * MIB)
})

test('the WAL stays small if the store is opened through a link to its file', async () => {
  const [path, link] = [newPath(), newPath()]
  await (await openSqlite(path, { create: true })).close()
  symlinkSync(path, link)
  const { write } = opened(await findLibrary(), link)
  for (let count = 0; count < 12; count++) write(MIB, 1)
  expect(walBytes(path)).toBeLessThan(5 * MIB)
})

test('a large WAL file that another process leaves behind is not taken for a full one at each commit', () => {
  let ownCheckpoints = 0
  const { path, write } = opened(libraryOfVersion('3.51.2', () => ownCheckpoints++))
  const other = new Database(path).exec('insert into filler values (zeroblob(9000000))')
  for (let count = 0; count < 10; count++) {
    other.exec('insert into filler values (null)')
    write(1, 1)
  }
  other.close()
  expect(ownCheckpoints).toBe(1)
})

test('a file that takes the place of a busy store is left whole, and the store stops', async () => {
  const [path, otherPath] = [newPath(), newPath()]
  const store = await openSqlite(path, { create: true, logger: silent })
  onTestFinished(() => store.close())
  await (await openSqlite(otherPath, { create: true })).close()
  const threads = threadsStarted()
  let count = 0
  const insertMany = () =>
    Promise.all(
      Array.from({ length: 500 }, () =>
        store.insert({
          tenant: 't',
          key: `k${count++}`,
          revision: 1,
          open: false,
          body: Buffer.alloc(99),
          lifetime: 1e6,
        }),
      ),
    )
  while (threads.length === 0) await insertMany()
  await insertMany()

  copyFileSync(otherPath, `${path}.new`)
  renameSync(`${path}.new`, path)
  await expect(insertMany()).rejects.toMatchObject({ code: 'UNAVEZ_STORE_STOPPED' })
  const db = new Database(path)
  expect(db.pragma('integrity_check', { simple: true })).toBe('ok')
  expect(db.prepare("select count(*) from unavez_keys where tenant = 't'").pluck().get()).toBe(0)
  db.close()
})

describe.each(NODES)('two busy processes on %s, each with its thread', (_library, node) => {
  const KEYS = 12_000
  const writer = (path, name, ending) => `
    import { openStore } from '${ROOT}/dist/index.js'
    const store = await openStore('sqlite:${path}')
    let [threads, next, acknowledged] = [0, 0, 0]
    process.on('worker', () => threads++)
    async function lane() {
      for (;;) {
        const row = { tenant: '${name}', key: 'k' + next++, revision: 1, open: false, lifetime: 1e6 }
        await store.insert({ ...row, body: Buffer.alloc(2000) })
        if (++acknowledged !== ${KEYS}) continue
        console.log('threads: ' + threads)
        ${ending}
      }
    }
    await Promise.all(Array.from({ length: 64 }, lane))`

  test('keep all that was acknowledged when one is killed and the other exits', async () => {
    const path = newPath()
    await (await openSqlite(path, { create: true })).close()
    const endings = { killed: "process.kill(process.pid, 'SIGKILL')", exits: 'process.exit(7)' }
    const [killed, exits] = Object.entries(endings).map(
      ([name, ending]) => new Process(node, ['--no-warnings', '--input-type=module', '-e', writer(path, name, ending)]),
    )
    expect(await Promise.all([killed.exited, exits.exited])).toEqual([null, 7])
    expect([killed.output, exits.output]).toEqual(['threads: 1\n', 'threads: 1\n'])

    const db = new Database(path)
    const count = db.prepare('select count(*) from unavez_keys where tenant = ?').pluck()
    expect(db.pragma('integrity_check', { simple: true })).toBe('ok')
    for (const name in endings) expect(count.get(name)).toBeGreaterThanOrEqual(KEYS)
    db.close()
  })
})
