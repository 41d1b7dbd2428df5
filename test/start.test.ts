/** Follows docs/start.md: each command is run as it stands, and must print what the page shows after it. */
import { mkdirSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs'
import { expect, onTestFinished, test } from 'vitest'
import { CLI, freePort, Process, ROOT, until } from '../harness/processes.js'
import { has } from '../harness/programs.js'
import { run } from './support/http.js'

const LEASE_MS = 600

/** The page's code blocks, with free ports, a short lease and this checkout's command. */
async function readPage() {
  const ports = { 3000: await freePort(), 4000: await freePort(), 8080: await freePort() }
  const page = readFileSync(`${ROOT}/docs/start.md`, 'utf8')
    .replace(/(?<=[ (:])(3000|4000|8080)\b/g, (port) => ports[port])
    .replace("lease: '5s'", `lease: ${LEASE_MS}`)
    .replaceAll('npx unavez', `node ${CLI}`)
  const blocks = [...page.matchAll(/^```(\w+)\n(.*?)^```/gms)].map(([, language, code]) => ({ language, code }))
  return { ports, blocks }
}

/** Ids and times differ from run to run, and `…` stands for any text. */
function patternOf(shown) {
  const source = shown
    .replace(/[0-9a-f]{8}-[0-9a-f-]{27}|\d{4}-\S+Z/g, '\0')
    .replace(/[$()*+.?[\\\]^{|}]/g, '\\$&')
    .replaceAll('\0', '\\S+')
    .replaceAll('…', '[^]*?')
  return new RegExp(`^${source}$`)
}

test.skipIf(!has('curl'))('the first walk prints what its page shows, and pays each thing once', async () => {
  const { ports, blocks } = await readPage()
  const indexOf = (text) => blocks.findIndex(({ code }) => code.includes(text))
  const codeWith = (text) => blocks[indexOf(text)].code
  // Inside the checkout, so that `unavez` is the built package.
  mkdirSync(`${ROOT}/.cache`, { recursive: true })
  const cwd = mkdtempSync(`${ROOT}/.cache/start-`)
  onTestFinished(() => rmSync(cwd, { recursive: true }))

  async function serve(port, command, env = {}) {
    const child = new Process('sh', ['-c', command], { cwd, env })
    onTestFinished(() => child.kill())
    await until('it listens', () => fetch(`http://localhost:${port}`))
    return child
  }
  async function follow(text) {
    const [command, next] = blocks.slice(indexOf(text))
    const { stdout } = await run('sh', ['-c', codeWith('send()') + command.code], { cwd })
    expect(stdout.replaceAll('\r', '')).toMatch(patternOf(next.language === 'text' ? next.code : ''))
  }

  writeFileSync(`${cwd}/server.mjs`, codeWith('createGuard') + codeWith('resumable'))
  await run('sh', ['-c', codeWith('store init --store sqlite:keys.db')], { cwd })
  const crashing = await serve(ports[3000], 'exec node server.mjs', { CRASH: '1' })
  await follow('order-1 999')
  await follow('cart-1 200')
  await crashing.exited
  const restarted = await serve(ports[3000], 'exec node server.mjs')
  await new Promise((lapsed) => setTimeout(lapsed, LEASE_MS))
  await follow('keys show')

  writeFileSync(`${cwd}/api.mjs`, codeWith("'/me'"))
  const api = await serve(ports[4000], 'exec node api.mjs')
  await serve(ports[8080], codeWith('gateway --store'), { UNAVEZ_PORT: `${ports[8080]}` })
  for (const text of ['order-2', 'order-3', 'keys list', 'keys resolve']) await follow(text)

  const effectsOf = ({ output }) => output.match(/^(payout|charge|transfer) \d+$/gm)
  expect({ crashing: effectsOf(crashing), restarted: effectsOf(restarted), api: effectsOf(api) }).toEqual({
    crashing: ['payout 100', 'charge 200'],
    restarted: ['transfer 200'],
    api: ['payout 100', 'payout 13'],
  })
})
