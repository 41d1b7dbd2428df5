/** A SQLite store has its file to itself. */
import { execFile } from 'node:child_process'
import { cpSync, existsSync, mkdirSync, readFileSync, renameSync, symlinkSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { promisify } from 'node:util'
import Database from 'better-sqlite3'
import { expect, test } from 'vitest'
import { ROOT, scratchFolder } from '../../harness/processes.js'
import { initStore } from '../../harness/stores.js'
import { openStore } from '../../src/index.js'
import { silent, unavez } from '../support/http.js'
import { opened, row } from '../support/stores.js'

const run = promisify(execFile)

async function storeWith(sql, folder = scratchFolder()) {
  const file = join(folder, 'app.db')
  const store = await openStore(`sqlite:${file}`, { create: true, logger: silent })
  await store.insert(row('paid', { lifetime: 3_600_000 }))
  await store.close()
  new Database(file).exec(sql).close()
  return { file, url: `sqlite:${file}` }
}

test('a file that has gained a table is refused, and the commands in the error move its keys out', async () => {
  const folder = join(scratchFolder(), "Ana's shop")
  mkdirSync(folder)
  const { file, url } = await storeWith('create table orders (id); insert into orders values (7)', folder)
  await expect(openStore(url, { create: true })).rejects.toThrow(/other tables \(orders\)/)
  const { message } = await openStore(url).catch((error) => error)
  const commands = [...message.matchAll(/^ +npx unavez (.*)$/gm)].map(([, command]) => command)
  expect(commands.map((command) => command.split(' ')[1])).toEqual(['pause', 'copy'])
  for (const command of commands)
    await run('sh', ['-c', `"${process.execPath}" ${ROOT}/dist/ops/commands/main.js ${command}`])

  const moved = await opened(`sqlite:${join(folder, 'app-keys.db')}`, { create: false })
  expect((await moved.get(row('paid'))).row).toBeDefined()
  expect((await moved.insert(row('new'))).written).toBe(true)
  expect(new Database(file).prepare('select id from orders').all()).toEqual([{ id: 7 }])
})

test('no command calls a store ready in a file that the service would refuse', async () => {
  const { url } = await storeWith('create table orders (id)')
  const store = (command) => unavez(['store', command, '--store', url])
  const refused = {
    code: 1,
    stdout: expect.not.stringContaining('ready'),
    stderr: expect.stringMatching(/other tables/),
  }
  for (const command of ['init', 'status']) expect(await store(command), command).toMatchObject(refused)
  expect((await store('pause')).code).toBe(0)
  expect((await store('status')).stdout).toMatch(/has been paused/)
  expect(await store('resume')).toMatchObject(refused)
})

test("no store is created in an application's file, which is left as it was", async () => {
  const { url: source } = await storeWith('')
  const file = join(scratchFolder(), 'shop.db')
  const url = `sqlite:${file}`
  new Database(file).exec('create table orders (id)').close()
  const before = readFileSync(file)
  const refusal = /other tables \(orders\).*a file of its own/
  await expect(openStore(url)).rejects.toMatchObject({ code: 'UNAVEZ_NO_STORE' })
  await expect(openStore(url, { create: true })).rejects.toThrow(refusal)
  for (const command of [
    ['init', '--store', url],
    ['copy', source, url],
  ]) {
    const { code, stderr } = await unavez(['store', ...command])
    expect({ failed: code !== 0, stderr }).toEqual({ failed: true, stderr: expect.stringMatching(refusal) })
  }
  expect({ isSame: readFileSync(file).equals(before), hasWal: existsSync(`${file}-wal`) }).toEqual({
    isSame: true,
    hasWal: false,
  })
})

test("SQLite's statistics, Litestream's tables and a view are no application's", async () => {
  const { url } = await storeWith(`analyze;
    create table _litestream_seq (id integer primary key, seq integer); create table _litestream_lock (id integer);
    create view open_keys as select * from unavez_keys where open`)
  expect((await (await opened(url)).get(row('paid'))).row).toBeDefined()
})

test('a table whose name only resembles those is refused, until it is dropped', async () => {
  const { file, url } = await storeWith('create table sqlitex (id); create table unavezed (id)')
  await expect(openStore(url)).rejects.toThrow(/other tables \(sqlitex, unavezed\)/)
  new Database(file).exec('drop table sqlitex; drop table unavezed').close()
  expect((await (await opened(url)).get(row('paid'))).row).toBeDefined()
})

test('a new file in the place of a refused one opens', async () => {
  const { file, url } = await storeWith('create table orders (id)')
  await expect(openStore(url)).rejects.toThrow(/other tables/)
  renameSync(file, `${file}.old`)
  await initStore(url)
  expect((await (await opened(url)).get(row('paid'))).row).toBeUndefined()
})

test("the refusal costs the application none of its writes through another SQLite, however often it's tried", async () => {
  // A copy of the addon is a second SQLite in the process, as the runtime's is on Node 22.
  const app = scratchFolder()
  mkdirSync(join(app, 'node_modules'))
  for (const part of ['package.json', 'lib', 'build/Release/better_sqlite3.node']) {
    const path = join('node_modules/better-sqlite3', part)
    cpSync(join(ROOT, path), join(app, path), { recursive: true })
  }
  symlinkSync(join(ROOT, 'node_modules/bindings'), join(app, 'node_modules/bindings'))
  const { file, url } = await storeWith('create table orders (id)', app)
  writeFileSync(
    join(app, 'main.mjs'),
    `import { execFileSync } from 'node:child_process'
     import { readdirSync } from 'node:fs'
     import Database from 'better-sqlite3'
     import { openStore } from '${ROOT}/dist/index.js'
     const own = new Database('${file}')
     const tries = []
     for (const id of [1, 2, 3]) {
       own.exec('insert into orders values (' + id + ')')
       const code = await openStore('${url}').then(() => 'opened', () => 'refused')
       tries.push(code + ' with ' + readdirSync('/dev/fd').length + ' files open')
     }
     // A command that finds no lock on the file takes its WAL away.
     execFileSync(process.execPath, ['${ROOT}/dist/ops/commands/main.js', 'keys', 'list', '--state', 'open', '--store', '${url}'])
     own.exec('insert into orders values (4)')
     process.stdout.write(JSON.stringify(tries), () => process.kill(process.pid, 'SIGKILL'))`,
  )
  const { stdout, stderr } = await run(process.execPath, [join(app, 'main.mjs')]).catch((killed) => killed)
  expect(stderr).toBe('')
  expect([...new Set(JSON.parse(stdout))]).toEqual([expect.stringContaining('refused')])
  expect(new Database(file).prepare('select id from orders').pluck().all()).toEqual([1, 2, 3, 4])
})
