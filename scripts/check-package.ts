// Uses the package as a newcomer would: installed in an empty folder, under each runtime and loader.
// --git installs it from a git URL. --no-compile takes better-sqlite3's binary from this checkout, which saves minutes.
import assert from 'node:assert/strict'
import { cpSync, existsSync, readdirSync } from 'node:fs'
import { join } from 'node:path'
import { condaProgram } from '../harness/conda.js'
import { freePort, ROOT, scratchFolder } from '../harness/processes.js'
import { bundle, checkEveryEntryLoads, checkLoadsLittle, checkTypes } from './package-check/loading.js'
import { checkNewestPeers, checkOldestDrivers } from './package-check/peers.js'
import { MANIFEST, Project } from './package-check/project.js'
import { checkReadme } from './package-check/readme.js'

const TOOLS = join(import.meta.dirname, 'package-check/tools/node_modules')
const ADDON_BINARY = 'node_modules/better-sqlite3/build/Release/better_sqlite3.node'
const CLI = 'node_modules/unavez/dist/ops/commands/main.js'
const NODE_24 = condaProgram('node24', 'node', 'nodejs=24')
const NPM_12 = join(TOOLS, 'npm/bin/npm-cli.js')
/** Where npm runs Bun's install script, that moves the binary. */
const BUN = [[binaryIn('@oven', 'bin/bun')].find(existsSync) ?? join(TOOLS, 'bun/bin/bun.exe'), '--no-install']
const DENO = [binaryIn('@deno', 'deno'), 'run', '--allow-all']
const OWN_NODE = `Node ${process.versions.node}`

/** Every runtime and bundle adds one key to this file, and must replay those of all before it. */
const sharedFile = join(scratchFolder(), 'keys.db')
const storedKeys: string[] = []

const own = new Project(process.execPath)
const modern = new Project(NODE_24)
const withPeers = new Project(NODE_24)
const tarball = join(own.cwd, `unavez-${MANIFEST.version}.tgz`)

await check('The tarball passes publint, and holds only the product', () => {
  own.run('npm', 'pack', '--silent', ROOT)
  own.run(join(ROOT, 'node_modules/.bin/publint'), '--strict', tarball)
  assert.doesNotMatch(own.run('tar', '-tf', tarball), /^package\/(apps|test|src|bench|proof)\//m)
})

await check(`It installs on ${OWN_NODE}`, () => {
  const source = process.argv.includes('--git') ? `git+file://${ROOT}` : tarball
  own.run('npm', 'install', source)
  console.log(`     ${own.megabytes()} MB`)
  for (const name of Object.keys(MANIFEST.peerDependencies)) {
    assert.ok(!existsSync(join(own.cwd, 'node_modules', name)), `${name} must stay optional`)
  }
  assert.equal(own.run('npx', 'unavez', '--version').trim(), MANIFEST.version)
})

await check('A store whose driver is not installed gives the command that installs it', () => {
  const drivers = { postgres: 'pg', redis: '@redis/client', mongodb: 'mongodb', mysql: 'mysql2' }
  const gateway = ['gateway', '--upstream', 'http://127.0.0.1:1', '--tenant', 'whoami:/me']
  for (const [scheme, name] of Object.entries(drivers)) {
    for (const command of [['store', 'status'], gateway]) {
      const args = [CLI, ...command, '--store', `${scheme}://127.0.0.1:1/0`]
      assert.throws(() => own.run('node', ...args), new RegExp(`not installed. Run: npm install ${name}`))
    }
  }
  assert.match(own.run('node', CLI, 'migrations'), /create table/i)
})

await check(`SQLite works on ${OWN_NODE}, once the advice of its errors is followed`, () => {
  const init = (): string => own.run('npx', 'unavez', 'store', 'init', '--store', `sqlite:${sharedFile}`)
  own.run('npm', 'install', 'express', '@types/express')
  if (!process.getBuiltinModule('node:sqlite')) {
    assert.throws(init, /npm install better-sqlite3@12/)
    own.run('npm', 'install', '--ignore-scripts', 'better-sqlite3@12')
    assert.throws(init, /npm install-scripts approve better-sqlite3/)
    if (process.argv.includes('--no-compile')) cpSync(join(ROOT, ADDON_BINARY), join(own.cwd, ADDON_BINARY))
    else own.run('npm', 'rebuild', 'better-sqlite3')
  }
  init()
})

await check('It installs on Node 24 with npm 12', () => {
  assert.match(modern.run('node', NPM_12, '--version'), /^12\./)
  modern.run('node', NPM_12, 'install', tarball)
  console.log(`     ${modern.megabytes()} MB`)
  modern.run('node', NPM_12, 'install', 'express')
})

for (const [name, project] of [[OWN_NODE, own] as const, ['Node 24', modern] as const]) {
  await check(`${name} loads every entry, replays a POST, and runs the README's program and the gateway`, () => {
    checkEveryEntryLoads(project)
    checkReplay(project, ['node', 'replay.js'])
    return checkReadme(project)
  })
}

for (const [name, runtime] of Object.entries({ 'Node 24': ['node'], Bun: BUN, Deno: DENO })) {
  await check(`${name} replays a POST and passes the store suite on its own SQLite`, () => {
    const [command = '', ...flags] = runtime
    checkReplay(modern, [...runtime, 'replay.js'])
    modern.run(command, ...flags, 'store-suite.js', join(scratchFolder(), 'suite.db'))
    modern.run(command, ...flags, 'checkpoints.js', join(scratchFolder(), 'busy.db'))
    modern.run(command, ...flags, 'one-copy.cjs')
  })
}

await check('The newest version of each peer installs beside it, and works on Node 24', () =>
  checkNewestPeers(withPeers, tarball),
)

await check('The oldest drivers for PostgreSQL and Redis pass the store suite', () =>
  checkOldestDrivers(new Project(NODE_24), tarball),
)

await check('It loads no driver until it is asked for, and its types need only the driver in use', () => {
  checkLoadsLittle(own)
  checkTypes(own)
})

await check(`Jest runs it as CommonJS on ${OWN_NODE}`, () => {
  const config = { transform: {}, testMatch: ['**/*.spec.cjs'], watchman: false }
  own.run('node', join(TOOLS, 'jest/bin/jest.js'), '--config', JSON.stringify(config))
})

for (const format of ['esm', 'cjs'] as const) {
  await check(
    `An esbuild bundle works as ${format}: alone on Node 24, and beside the addon on ${OWN_NODE}`,
    async () => {
      const alone = scratchFolder()
      checkReplay(modern, ['node', bundle(modern, 'replay.js', format, alone)])
      const port = `${await freePort()}`
      modern.run('node', bundle(modern, 'drivers.js', format, alone), port, 'absent')
      withPeers.run('node', bundle(withPeers, 'drivers.js', format, alone), port, 'installed')
      for (const program of ['all.js', 'one-copy.cjs']) modern.run('node', bundle(modern, program, format, alone))
      checkReplay(own, ['node', bundle(own, 'replay.js', format, own.cwd)])
    },
  )
}
process.exit(process.exitCode)

async function check(claim: string, prove: () => unknown): Promise<void> {
  try {
    await prove()
    console.log(`ok   ${claim}`)
  } catch (error) {
    const { message, stdout = '' } = error as Error & { stdout?: string }
    console.log(`FAIL ${claim}\n${message}\n${stdout}`)
    process.exitCode = 1
  }
}

function checkReplay(project: Project, [command = '', ...args]: readonly string[]): void {
  const key = `key-${storedKeys.length}`
  const keys = [...storedKeys, key]
  assert.deepEqual(JSON.parse(project.run(command, ...args, sharedFile, ...keys)), {
    ran: [key],
    answers: keys.flatMap((each) => [`201 paid ${each}`, `201 paid ${each}`]),
  })
  storedKeys.push(key)
}

/** The makers of Bun and Deno publish one package for each platform, and npm installs only those that fit. */
function binaryIn(scope: string, path: string): string {
  return join(TOOLS, scope, readdirSync(join(TOOLS, scope))[0] ?? '', path)
}
