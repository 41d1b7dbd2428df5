/** Node 20 opens a file with better-sqlite3, and Node 24 with `node:sqlite`. */
import { execFile } from 'node:child_process'
import { cpSync, mkdirSync, symlinkSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { promisify } from 'node:util'
import { describe, expect, test } from 'vitest'
import { findCondaProgram } from '../../harness/conda.js'
import { ROOT, scratchFolder } from '../../harness/processes.js'
import { releasedVersion } from '../../harness/released.js'

const NODE_24 = findCondaProgram('node24', 'node')

async function evaluate(node, code) {
  const { stdout } = await promisify(execFile)(node, ['--input-type=module', '-e', code], { cwd: ROOT })
  return JSON.parse(stdout)
}

/** Calls each key, and gives who ran it. It ends with no `close`, so that its writes are still in the WAL. */
const callKeys = (root, file, who, keys) => `
  import { createOnce, openStore } from '${root}/dist/index.js'
  const once = createOnce({ store: await openStore('sqlite:${file}'), tenant: 'tienda-ñ' })
  const ranBy = {}
  for (const key of ${JSON.stringify(keys)}) ranBy[key] = await once(key, {}, () => '${who}')
  process.stdout.write(JSON.stringify(ranBy), () => process.kill(process.pid, 'SIGKILL'))`

const killed = (running) => running.catch(({ stdout, stderr }) => JSON.parse(stdout || JSON.stringify(stderr)))

describe.skipIf(!NODE_24)('the two SQLite libraries', () => {
  test('each replays what the other and version 0.1.0 wrote', async () => {
    const file = join(scratchFolder(), 'keys.db')
    const uuid = '0b5d2c0e-7a52-4c0b-9a55-0d3f3a1f6b11'
    const call = (node, root, who, keys) => killed(evaluate(node, callKeys(root, file, who, keys)))
    await call(process.execPath, await releasedVersion(), '0.1.0', [uuid])
    await call(NODE_24, ROOT, 'built-in', ['second'])
    const expected = { [uuid]: '0.1.0', second: 'built-in', third: 'addon' }
    expect(await call(process.execPath, ROOT, 'addon', Object.keys(expected))).toEqual(expected)
    expect(await call(NODE_24, ROOT, 'built-in', Object.keys(expected))).toEqual(expected)
  })

  test('each sets up its connection to sync every commit', async () => {
    const settingsUnder = (node) =>
      evaluate(
        node,
        `import { openFile } from './dist/stores/sqlite/file.js'
         import { findLibrary } from './dist/stores/sqlite/library.js'
         const { db } = openFile(await findLibrary(), '${join(scratchFolder(), 'keys.db')}', true, console.error)
         const names = ['journal_mode', 'synchronous', 'fullfsync', 'secure_delete', 'busy_timeout']
         const settings = Object.assign({}, ...names.map((name) => db.prepare('pragma ' + name).get()))
         console.log(JSON.stringify({ library: db.constructor.name, ...settings }))`,
      )
    const durable = { journal_mode: 'wal', synchronous: 2, fullfsync: 1, secure_delete: 2, timeout: 0 }
    expect(await settingsUnder(NODE_24)).toEqual({ library: 'DatabaseSync', ...durable })
    expect(await settingsUnder(process.execPath)).toMatchObject(durable)
  })

  test("the application's own better-sqlite3 comes before the runtime's library", async () => {
    const isOwn = await evaluate(
      process.execPath,
      `import Database from 'better-sqlite3'
       import { findLibrary } from './dist/stores/sqlite/library.js'
       process.getBuiltinModule = () => ({ DatabaseSync: class {} })
       console.log((await findLibrary()).connect(':memory:') instanceof Database)`,
    )
    expect(isOwn).toBe(true)
  })
})

test('an application that loads its own better-sqlite3 later, on the same file, loses no key', async () => {
  // A copy of the addon is a second SQLite in the process, as the runtime's is on Node 22.
  const app = scratchFolder()
  mkdirSync(join(app, 'node_modules'))
  for (const part of ['package.json', 'lib', 'build/Release/better_sqlite3.node']) {
    const path = join('node_modules/better-sqlite3', part)
    cpSync(join(ROOT, path), join(app, path), { recursive: true })
  }
  symlinkSync(join(ROOT, 'node_modules/bindings'), join(app, 'node_modules/bindings'))
  writeFileSync(join(app, 'package.json'), JSON.stringify({ dependencies: { 'better-sqlite3': '12' } }))
  const file = join(app, 'keys.db')
  writeFileSync(
    join(app, 'main.mjs'),
    `import { setTimeout as sleep } from 'node:timers/promises'
     import { createOnce, openStore } from '${ROOT}/dist/index.js'
     const once = createOnce({ store: await openStore('sqlite:${file}'), tenant: 'tienda-ñ' })
     const own = new (await import('better-sqlite3')).default('${file}')
     own.exec('begin immediate; create table orders (id); insert into orders values (1)')
     const paying = once('k', {}, () => 'first')
     await Promise.race([paying, sleep(200)])
     own.exec('commit')
     process.stdout.write(JSON.stringify(await paying), () => process.kill(process.pid, 'SIGKILL'))`,
  )
  const first = await killed(promisify(execFile)(process.execPath, [join(app, 'main.mjs')], { cwd: ROOT }))
  const retry = await killed(evaluate(process.execPath, callKeys(ROOT, file, 'again', ['k'])))
  expect({ first, retry }).toEqual({ first: 'first', retry: { k: 'first' } })
})
