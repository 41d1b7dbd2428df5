// Uses the package as a newcomer would: installed in an empty folder, from its tarball or, with --git, a git URL.
import assert from 'node:assert/strict'
import { execFileSync } from 'node:child_process'
import { existsSync, readFileSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { freePort, Process, ROOT, scratchFolder, until } from '../harness/processes.js'

const cwd = scratchFolder()
const run = (command: string, args: string[], where = cwd): string =>
  execFileSync(command, args, { cwd: where, encoding: 'utf8', stdio: ['ignore', 'pipe', 'inherit'] })
const write = (name: string, text: string): void => writeFileSync(join(cwd, name), text)
const { version, exports } = JSON.parse(readFileSync(join(ROOT, 'package.json'), 'utf8'))

const tarball = join(cwd, `unavez-${version}.tgz`)
run('npm', ['pack', '--silent', '--pack-destination', cwd], ROOT)
console.log(run('npx', ['publint', '--strict', tarball], ROOT))
assert.doesNotMatch(run('tar', ['-tf', tarball]), /^package\/(apps|test|src|bench|proof)\//m)
write('package.json', '{ "type": "module" }')
run('npm', ['install', process.argv.includes('--git') ? `git+file://${ROOT}` : tarball, 'express', '@types/express'])
assert.equal(run('npx', ['unavez', '--version']).trim(), version)
assert.match(run('npx', ['unavez', '--help']), /gateway/)
assert.ok(!existsSync(join(cwd, 'node_modules/fastify')), 'frameworks must stay optional')

// Nest's adapter needs Nest.
const entries = Object.keys(exports)
  .filter((path) => !/nest|json/.test(path))
  .map((path) => `unavez${path.slice(1)}`)
write('all.cjs', entries.map((entry) => `require('${entry}')`).join('\n'))
write('all.js', entries.map((entry) => `import '${entry}'`).join('\n'))
for (const file of ['all.cjs', 'all.js']) run('node', [file])

write(
  'hook.js',
  `import { writeSync } from 'node:fs'\nexport const load = (url, context, next) => (writeSync(1, url + '\\n'), next(url, context))`,
)
write(
  'light.js',
  `(await import('node:module')).register('./hook.js', import.meta.url)\nfor (const part of ['', '/express', '/client']) await import('unavez' + part)`,
)
const loaded = run('node', ['light.js'])
  .split('\n')
  .filter((url) => url.startsWith('file:'))
assert.ok(loaded.length > 10)
// No database driver, gateway or operator tool may load before it is asked for.
const LIGHT =
  /unavez\/dist\/(index\.|(core|fingerprint|work|once|keys|http|adapters|client)\/|stores\/(memory\/|kit\/|open\.))/
assert.deepEqual(
  loaded.filter((url) => !LIGHT.test(url) && !url.includes('structured-headers')),
  [],
)

const typed = `
import express from 'express'
import { createGuard, type Guard } from 'unavez'
import { createFetch } from 'unavez/client'
import { idempotent } from 'unavez/express'
import { openPostgres } from 'unavez/postgres'
export async function main(): Promise<Guard> {
  const guard = createGuard({ store: await openPostgres(''), lease: '30s' })
  express().post('/:id', idempotent(guard, { tenant: (req) => req.get('merchant'), transaction: true }, express.json(), async (req, res) => {
    const { transaction, setOutcome } = guard.operationOf(req)
    // @ts-expect-error: not an outcome
    setOutcome('paid')
    res.json((await transaction.query('select 1')).rows)
  }))
  ;(await createFetch()('')).ending satisfies 'answer' | 'rejection'
  return guard
}`
for (const file of ['typed.mts', 'typed.cts']) write(file, typed)
console.log(
  run(join(ROOT, 'node_modules/.bin/tsc'), [
    '--noEmit',
    '--strict',
    '--module',
    'nodenext',
    '--types',
    'node',
    'typed.mts',
    'typed.cts',
  ]),
)

const [port, gatewayPort] = [await freePort(), await freePort()]
write(
  'server.js',
  /```js\n(.*?)```/s.exec(readFileSync(join(ROOT, 'README.md'), 'utf8'))?.[1]?.replace('3000', `${port}`) ?? '',
)
new Process('node', ['server.js'], { cwd })
run('npx', ['unavez', 'store', 'init', '--store', 'sqlite:unavez.db'])
const gateway = new Process(
  'npx',
  ['unavez', 'gateway', '--upstream', `http://127.0.0.1:${port}`, '--tenant', 'whoami:/me', '--port', `${gatewayPort}`],
  { cwd },
)
// npx runs it through a shell, so it is not our own child.
const gatewayPid = Number(await gateway.printed(/"pid":(\d+).*listening/))
try {
  for (const target of [port, gatewayPort]) {
    const headers = {
      authorization: 'Bearer demo',
      'idempotency-key': `key-${target}`,
      'content-type': 'application/json',
    }
    const send = (): Promise<Response> =>
      fetch(`http://127.0.0.1:${target}/payouts`, { method: 'POST', headers, body: '{"amount":100}' })
    const [first, again] = [await until('it listens', send), await send()]
    assert.deepEqual(
      [first.status, again.headers.get('idempotent-replayed'), await again.text()],
      [201, 'true', await first.text()],
    )
  }
} finally {
  process.kill(gatewayPid)
}
console.log(
  "The package installs, loads from ESM and CommonJS with its types, and the README's snippet and the gateway replay.",
)
process.exit(0)
