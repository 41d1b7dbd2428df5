/** Each program in the manual is run as it stands. A comment after `console.log` is what it must print. */
import { existsSync, mkdirSync, mkdtempSync, readdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs'
import { dirname, join } from 'node:path'
import { expect, onTestFinished, test } from 'vitest'
import { startPostgres } from '../harness/postgres.js'
import { CLI, freePort, Process, ROOT, until } from '../harness/processes.js'
import { has } from '../harness/programs.js'
import { initStore } from '../harness/stores.js'
import { post, run, startGateway } from './support/http.js'
import { startDeployment } from './support/payments.js'

const PAGES = [
  'README.md',
  ...readdirSync(`${ROOT}/docs`)
    .filter((name) => name.endsWith('.md'))
    .map((name) => `docs/${name}`),
]
const read = (page) => readFileSync(join(ROOT, page), 'utf8')
const blocksOf = (page, languages) =>
  [...read(page).matchAll(new RegExp(`^\`\`\`(${languages})\\n([^]*?)^\`\`\``, 'gm'))].map(([, language, code]) => ({
    language,
    code,
  }))
const shellWith = (page, text) => blocksOf(page, 'sh').find(({ code }) => code.includes(text)).code

/** Inside the checkout, so that `unavez` is the built package. */
function folderWith(name, content) {
  mkdirSync(`${ROOT}/.cache`, { recursive: true })
  const cwd = mkdtempSync(`${ROOT}/.cache/docs-`)
  onTestFinished(() => rmSync(cwd, { recursive: true }))
  writeFileSync(join(cwd, name), content)
  writeFileSync(join(cwd, 'tsconfig.json'), '{ "compilerOptions": { "experimentalDecorators": true } }')
  return cwd
}

/** The manual has its reader run `unavez store init` first. */
async function start({ language, code }, env = {}) {
  const cwd = folderWith(`main.${language}`, code)
  if (code.includes('keys.db')) await initStore(`sqlite:${cwd}/keys.db`)
  if (env.DATABASE_URL) await initStore(env.DATABASE_URL)
  const child = new Process(process.execPath, [...(language === 'ts' ? ['--import', 'tsx'] : []), `main.${language}`], {
    cwd,
    env,
  })
  onTestFinished(() => child.kill())
  return child
}

async function serving(block = blocksOf('README.md', 'js')[0]) {
  const port = await freePort()
  await start({ ...block, code: block.code.replace('3000', port) })
  await until('it listens', () => fetch(`http://localhost:${port}`, { method: 'POST' }))
  return port
}

async function expectReplay(url) {
  const send = () => post(`${url}/payouts`, 'k', undefined, { authorization: 'Bearer demo' })
  const [first, again] = [await send(), await send()]
  expect([first.status, first.replayed, again.replayed, again.text]).toEqual([201, false, true, first.text])
}

for (const page of PAGES) {
  for (const [index, { language, code }] of blocksOf(page, 'js|ts').entries()) {
    const needsPostgres = code.includes('DATABASE_URL')
    test.skipIf(needsPostgres && !has('postgres'))(`${page}, program ${index + 1}`, async () => {
      const served = code.includes('export const POST')
        ? `${code};(await import('@hono/node-server')).serve({ fetch: POST, port: 3000 })`
        : code
      if (/listen\(3000|port: 3000/.test(served)) {
        const url = `http://localhost:${await serving({ language, code: served })}`
        await expectReplay(url)
        // The same key and body from a caller with no credential must not get that response.
        return expect(await post(`${url}/payouts`, 'k')).toMatchObject({ status: 401, replayed: false })
      }
      const env = {
        UNAVEZ_ADMIN_TOKEN: 'a-token-for-the-manual',
        DATABASE_URL: needsPostgres ? (await startPostgres()).url : '',
      }
      const child = await start(
        { language, code: code.includes(':3000') ? code.replace('3000', await serving()) : code },
        env,
      )
      const expected = [...code.matchAll(/console\.log.* \/\/ (.*)/g)].map(([, line]) => line)
      const exitCode = await child.exited
      expect([exitCode, child.output.split('\n').filter((line) => line && !line.includes('"level"'))]).toEqual([
        0,
        expected,
      ])
      expect(expected).not.toEqual([])
    })
  }

  test(`${page} links only to what exists`, () => {
    const broken = [...read(page).matchAll(/\]\(([^)]+)\)/g)]
      .map(([, link]) => link)
      .filter((link) => {
        const [file, anchor] = link.split('#')
        const target = file ? join(dirname(page), file) : page
        const anchors = () =>
          read(target)
            .match(/^#+ .*/gm)
            .map((title) =>
              title
                .toLowerCase()
                .replace(/^#+ |[^\w -]/g, '')
                .replaceAll(' ', '-'),
            )
        return !existsSync(join(ROOT, target)) || (anchor && !anchors().includes(anchor))
      })
    expect(broken).toEqual([])
  })
}

test("the gateway's line and its config file guard the README's server", async () => {
  const upstream = `http://localhost:${await serving()}`
  const line = shellWith('README.md', 'unavez gateway')
    .match(/npx unavez gateway.*/)[0]
    .replace('http://127.0.0.1:3000', upstream)
  await expectReplay((await startGateway(upstream, line.split(' ').slice(3))).url)
  const config = join(folderWith('unavez.yaml', blocksOf('docs/gateway.md', 'yaml')[0].code), 'unavez.yaml')
  await initStore(`sqlite:${dirname(config)}/keys.db`)
  const { url } = await startGateway(upstream, ['--config', config])
  expect((await post(`${url}/payouts`, undefined, '{}', { authorization: 'Bearer demo' })).code).toBe(
    'IDEMPOTENCY_KEY_REQUIRED',
  )
})

test.skipIf(!has('curl'))("the README's curl line replays, and the checker's line finds no fault", async () => {
  const port = await serving()
  const shell = (code) => run('sh', ['-c', code.replace('3000', port).replace('npx unavez', `node ${CLI}`)])
  await shell(shellWith('README.md', 'curl -i'))
  expect((await shell(shellWith('README.md', 'curl -i'))).stdout).toContain('idempotent-replayed: true')
  expect((await shell(shellWith('docs/check.md', 'unavez check'))).stdout).toMatch(
    /All that was tried holds|No fault was found/,
  )
})

test.skipIf(!has('curl'))("the README's commands pay, retry and look up a payout", async () => {
  const api = await startDeployment()
  const script = shellWith('README.md', 'ORDER=').replace('localhost:3001', api.providerUrl())
  const { stdout } = await run('sh', ['-c', script], {
    cwd: ROOT,
    env: { DATA_DIR: api.env.DATA_DIR, PORT: api.servers[0].port },
  })
  const [paid, again, found, calls] = stdout.split('\n')
  expect([
    paid.slice(0, 3),
    again.slice(0, 14),
    JSON.parse(found.slice(4)).data.length,
    JSON.parse(calls).length,
  ]).toEqual(['201', '200 (replayed)', 1, 1])
})
