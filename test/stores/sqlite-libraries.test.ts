/** Node 20 opens a file with better-sqlite3, and Node 24 with `node:sqlite`. */
import { execFile } from 'node:child_process'
import { symlinkSync, writeFileSync } from 'node:fs'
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
  const once = createOnce({ store: await openStore('sqlite:${file}', { create: true }), tenant: 'tienda-ñ' })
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
         import { findLibrary } from './dist/stores/sqlite/connection.js'
         const { db } = openFile(await findLibrary(), '${join(scratchFolder(), 'keys.db')}', { create: true }, console.error)
         const names = ['journal_mode', 'synchronous', 'fullfsync', 'secure_delete', 'busy_timeout']
         const settings = Object.assign({}, ...names.map((name) => db.prepare('pragma ' + name).get()))
         console.log(JSON.stringify({ library: db.constructor.name, ...settings }))`,
      )
    const durable = { journal_mode: 'wal', synchronous: 2, fullfsync: 1, secure_delete: 2, timeout: 0 }
    expect(await settingsUnder(NODE_24)).toEqual({ library: 'DatabaseSync', ...durable })
    expect(await settingsUnder(process.execPath)).toMatchObject(durable)
  })

  test("the runtime's library is used, whatever the application has loaded or its package.json names", async () => {
    const folder = scratchFolder()
    writeFileSync(join(folder, 'package.json'), JSON.stringify({ dependencies: { 'better-sqlite3': '12' } }))
    symlinkSync(join(ROOT, 'node_modules'), join(folder, 'node_modules'))
    const library = await evaluate(
      process.execPath,
      `import 'better-sqlite3'
       import { findLibrary } from './dist/stores/sqlite/connection.js'
       process.chdir('${folder}')
       process.getBuiltinModule = () => ({ DatabaseSync: class {} })
       console.log(JSON.stringify((await findLibrary()).moduleName))`,
    )
    expect(library).toBe('node:sqlite')
  })
})
