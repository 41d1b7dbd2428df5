import assert from 'node:assert/strict'
import { readFileSync } from 'node:fs'
import { join } from 'node:path'
import { freePort, Process, ROOT, until } from '../../harness/processes.js'
import type { Project } from './project.js'

/** Follows the README: its first program, and then the gateway in front of that. */
export async function checkReadme(project: Project): Promise<void> {
  const { cwd, env } = project
  const [port, gatewayPort] = [await freePort(), await freePort()]
  const readme = readFileSync(join(ROOT, 'README.md'), 'utf8')
  const [, program = ''] = /```js\n(.*?)```/s.exec(readme) ?? []
  project.write('server.js', program.replace('3000', `${port}`))
  for (const command of new Set(readme.match(/unavez store init --store sqlite:\w+\.db/g))) {
    project.run('npx', ...command.split(' '))
  }
  const server = new Process('node', ['server.js'], { cwd, env })
  const [, line = ''] = /^npx unavez gateway (.*)/m.exec(readme) ?? []
  const flags = [...line.replace('3000', `${port}`).split(' '), '--port', `${gatewayPort}`]
  const gateway = new Process('npx', ['unavez', 'gateway', ...flags], { cwd, env })
  // npx runs it through a shell, so it is not our own child.
  const gatewayPid = Number(await gateway.printed(/"pid":(\d+).*listening/))
  try {
    for (const target of [port, gatewayPort]) await checkReplayAt(target)
  } finally {
    process.kill(gatewayPid)
    await Promise.all([server.kill(), gateway.exited])
  }
}

async function checkReplayAt(port: number): Promise<void> {
  const headers = { authorization: 'Bearer demo', 'idempotency-key': `key-${port}`, 'content-type': 'application/json' }
  const send = (): Promise<Response> =>
    fetch(`http://127.0.0.1:${port}/payouts`, { method: 'POST', headers, body: '{"amount":100}' })
  const [first, again] = [await until('it listens', send), await send()]
  assert.deepEqual(
    { status: first.status, replayed: again.headers.get('idempotent-replayed'), body: await again.text() },
    { status: 201, replayed: 'true', body: await first.text() },
  )
}
