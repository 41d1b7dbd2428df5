/** Each program in the manual and in examples/ is run as it stands. A comment after `console.log` is what it must print. */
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
const EXAMPLES = readdirSync(`${ROOT}/examples`).map((name) => `examples/${name}`)
const PROGRAMS = [
  ...PAGES.flatMap((page) =>
    blocksOf(page, 'js|ts').map((block, index) => ({ ...block, title: `${page}, program ${index + 1}` })),
  ),
  ...EXAMPLES.map((file) => ({ language: file.slice(-2), code: read(file), title: file })),
]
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

async function startServer(block) {
  const port = await freePort()
  const child = await start({ ...block, code: block.code.replace('3000', port) })
  await until('it listens', () => fetch(`http://localhost:${port}`, { method: 'POST' }))
  return { port, child }
}
const serving = async (block = blocksOf('README.md', 'js')[0]) => (await startServer(block)).port

/** All of a page's code, as the one file that its reader has at the end. */
async function startPage(page) {
  const code = blocksOf(page, 'js|javascript').map((block) => block.code)
  const { port, child } = await startServer({ language: 'js', code: code.join('') })
  const send = async (path, key, body) => {
    const headers = { authorization: 'Bearer demo' }
    const { status, text } = await post(`http://localhost:${port}${path}`, key, JSON.stringify(body), headers)
    return { status, ...(text.startsWith('{') && JSON.parse(text)) }
  }
  const ending = (path, key, body) =>
    until(`${key} ends`, async () => {
      const answer = await send(path, key, body)
      return ['completed', 'cancelled'].includes(answer.state) && answer
    })
  return { port, child, send, ending }
}

async function expectReplay(url) {
  const send = () => post(`${url}/payouts`, 'k', undefined, { authorization: 'Bearer demo' })
  const [first, again] = [await send(), await send()]
  expect([first.status, first.replayed, again.replayed, again.text]).toEqual([201, false, true, first.text])
}

for (const { language, code, title } of PROGRAMS) {
  const needsPostgres = code.includes('DATABASE_URL')
  test.skipIf(needsPostgres && !has('postgres'))(title, async () => {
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

for (const page of [...PAGES, 'CHANGELOG.md']) {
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

test('each example is linked, and each excerpt is from one', () => {
  const manual = PAGES.map(read).join('')
  expect(EXAMPLES.filter((file) => !manual.includes(`(../${file})`))).toEqual([])
  const examples = EXAMPLES.map(read).join('').replace(/\s+/g, ' ')
  const runWhole = ['README.md', 'docs/start.md', 'docs/checkout.md', 'docs/stripe.md']
  const lines = PAGES.filter((page) => !runWhole.includes(page))
    .flatMap((page) => blocksOf(page, 'javascript'))
    .flatMap(({ code }) => code.split('\n'))
  expect(lines.filter((line) => !examples.includes(line.trim()))).toEqual([])
})

test("the README's checkout is paid or called off by its webhook", async () => {
  const { send, ending } = await startPage('README.md')
  const checkOut = async (key, status) => {
    const { meanwhile } = await send('/checkouts', key, {})
    await send('/webhook', undefined, { id: meanwhile.id, status })
    return ending('/checkouts', key, {})
  }
  expect(await checkOut('a', 'paid')).toMatchObject({ state: 'completed', value: { action: 'transfer' } })
  expect(await checkOut('b', 'declined')).toMatchObject({ state: 'cancelled' })
})

test.skipIf(!has('curl'))("the checkout's page pays, undoes, refunds and runs a batch, each once", async () => {
  const page = 'docs/checkout.md'
  const { port, child, send, ending } = await startPage(page)
  // The page's pause gives way to a wait for the checkout's end.
  const [paying, asking] = shellWith(page, 'send()').replace('3000', port).split('sleep 1;')
  const paid = await run('sh', ['-c', paying])
  await ending('/checkouts', 'cart-1', { total: 5000 })
  const asked = await run('sh', ['-c', `${paying.split('\n')[0]}\n${asking}`])
  expect(paid.stdout + asked.stdout).toBe(blocksOf(page, 'text')[0].code)

  const { meanwhile } = await send('/checkouts', 'cart-2', { total: 70 })
  await send('/webhook', undefined, { id: meanwhile.approve, status: 'declined' })
  expect(await ending('/checkouts', 'cart-2', { total: 70 })).toMatchObject({ status: 402 })
  const refund = async (key, cart) => (await send('/refunds', key, { cart })).status
  expect([await refund('r1', 'cart-1'), await refund('r2', 'cart-1'), await refund('r3', 'cart-2')]).toEqual([
    201, 201, 402,
  ])
  const salaries = [1, 2].map((employee) => ({ employee, amount: 9 }))
  expect((await ending('/payrolls', 'may', { month: 'may', salaries })).value).toEqual(['completed', 'completed'])

  const effects = () => child.output.match(/^\w+ \d+$/gm)
  await until('all is printed', () => effects().length >= 7)
  expect(effects().join()).toBe('charge 5000,transfer 5000,charge 70,refund 70,refund 5000,payout 9,payout 9')
})

test("the gateway's lines and its config file guard an API that knows nothing of unavez", async () => {
  const api = blocksOf('docs/start.md', 'javascript').find(({ code }) => code.includes("'/me'"))
  const upstream = `http://localhost:${await serving({ language: 'js', code: api.code.replace('4000', '3000') })}`
  for (const page of ['README.md', 'docs/gateway.md']) {
    const line = shellWith(page, 'unavez gateway')
      .match(/npx unavez gateway.*/)[0]
      .replace('http://127.0.0.1:3000', upstream)
    await expectReplay((await startGateway(upstream, line.split(' ').slice(3))).url)
  }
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
  expect((await shell(shellWith('docs/client.md', 'unavez check'))).stdout).toMatch(
    /All that was tried holds|No fault was found/,
  )
})

test.skipIf(!has('curl'))("the payments API's commands pay, retry and look up a payout", async () => {
  const api = await startDeployment()
  const script = shellWith('docs/payments.md', 'ORDER=').replace('localhost:3001', api.providerUrl())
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
