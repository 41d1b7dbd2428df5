import { hash, randomUUID } from 'node:crypto'
import { symlinkSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { CompiledQuery } from 'kysely'
import { beforeAll, describe, expect, onTestFinished, test } from 'vitest'
import { openDatabase } from '../../apps/payments/database.js'
import { matching } from '../../apps/payments/listing.js'
import { PATHS } from '../../apps/payments/paths.js'
import { LEDGER } from '../../apps/payments/tables.js'
import { ROOT, scratchFolder } from '../../harness/processes.js'
import { has } from '../../harness/programs.js'
import { launchBrowser } from '../support/browser.js'
import { run, unavez } from '../support/http.js'
import { quickOn } from '../support/long.js'
import { startDeployment } from '../support/payments.js'

let api
beforeAll(async () => {
  api = await startDeployment()
})

describe.each(has('postgres') ? ['sqlite', 'postgres'] : ['sqlite'])('listings on %s', (kind) => {
  let own
  const made = {}
  const list = async (query, path = '/v1/co/transactions', partner = 0) => {
    const { data, next } = await own.ask('GET', `${path}?${query}`, undefined, partner)
    return { keys: data.map(({ idempotencyKey }) => idempotencyKey).join(''), next }
  }
  beforeAll(async () => {
    own = kind === 'sqlite' ? api : await startDeployment(kind)
    for (const [key, path, order] of [
      ['a', PATHS.PAYOUT, { phoneNumber: '3001234567', externalId: 'shared' }],
      ['b', PATHS.PAYOUT, { phoneNumber: '3000000400', externalId: 'shared' }],
      ['c', PATHS.PAYIN_QR, {}],
      ['d', PATHS.BREB_PAYOUT, { brebKey: '@ana' }],
      ['x', PATHS.CHARGE, { currency: 'usd' }],
      ['y', PATHS.CHARGE, { currency: 'usd', amount: 400 }],
    ])
      made[key] = (await own.send(path, key, { amount: 10, ...order })).json.data
  })

  test('each filter, alone and with others, newest first, for one partner', async () => {
    const inColombia = new Date(Date.parse(made.c.createdAt) - 5 * 3_600_000).toISOString().replace('Z', '-05:00')
    const expected = {
      '': 'dcba',
      'status=COMPLETED': 'da',
      'type=payout': 'ba',
      'type=PAYOUT&status=FAILED': 'b',
      'externalId=shared': 'ba',
      'externalId=shared&status=COMPLETED&type=PAYOUT': 'a',
      'idempotencyKey=c': 'c',
      'idempotencyKey=x': '',
      [`createdFrom=${made.b.createdAt}&createdBefore=${made.d.createdAt}`]: 'cb',
      [`createdFrom=${inColombia}`]: 'dc',
      [`createdFrom=${made.c.createdAt.replace('Z', '+00:00')}`]: 'dc',
      'createdBefore=2020-01-01': '',
    }
    const found = {}
    for (const query of Object.keys(expected)) found[query] = (await list(query)).keys
    expect(found).toEqual(expected)
    expect({
      charges: (await list('', PATHS.CHARGE)).keys,
      declined: (await list('status=FAILED', PATHS.CHARGE)).keys,
      others: (await list('', undefined, 1)).keys,
    }).toEqual({ charges: 'yx', declined: 'y', others: '' })
  })

  test('pages follow one another, within a filter too', async () => {
    const first = await list('limit=2&createdBefore=2999-01-01')
    expect([first, await list(`limit=2&createdBefore=2999-01-01&after=${first.next}`)]).toEqual([
      { keys: 'dc', next: made.c.id },
      { keys: 'ba', next: undefined },
    ])
    expect((await list(`after=${made.d.id}&createdBefore=${made.b.createdAt}`)).keys).toBe('a')
  })

  test.each([
    'status=PAID',
    'type=CHARGE',
    'createdFrom=03/01/2026',
    'createdFrom=2026-02-30',
    'limit=0',
    'external_id=a',
  ])('%s is refused by name', async (query) => {
    expect(await own.ask('GET', `/v1/co/transactions?${query}`)).toMatchObject({
      status: 400,
      field: query.split('=')[0],
    })
  })
})

test('every combination of filters is read from its index, with no sorting', async () => {
  const db = await openDatabase(api.ledger, LEDGER)
  onTestFinished(() => db.close())
  const bounds = { createdFrom: 1, createdBefore: 9, after: { created_at: 5, id: 'a' } }
  for (const [filter, index] of [
    [{}, 'transactions_by_time'],
    [{ status: 'FAILED' }, 'transactions_by_status'],
    [{ type: 'CHARGE' }, 'payments_by_type'],
    [{ type: 'PAYOUT', status: 'FAILED' }, 'payments_by_type_and_status'],
    [{ externalId: 'a', type: 'PAYOUT', status: 'FAILED' }, 'payments_by_external_id'],
    [{ idempotencyKey: 'a', status: 'FAILED' }, 'payments_by_key'],
  ]) {
    for (const all of [filter, { ...filter, ...bounds }]) {
      const { sql, parameters } = matching(db, 'partner', all).compile()
      const plan = await db.query.executeQuery(CompiledQuery.raw(`explain query plan ${sql}`, parameters))
      expect(plan.rows.map(({ detail }) => detail)).toEqual([expect.stringContaining(`USING INDEX ${index} (`)])
    }
  }
})

test('a client that is generated from the OpenAPI document compiles, and makes a payout given a signer', async () => {
  const folder = scratchFolder()
  const bin = (name) => join(ROOT, 'node_modules/.bin', name)
  symlinkSync(join(ROOT, 'node_modules'), join(folder, 'node_modules'))
  writeFileSync(join(folder, 'openapi.json'), await (await fetch(`${api.nextUrl()}/openapi.json`)).text())
  writeFileSync(
    join(folder, 'pay.ts'),
    `import { createPayout, type Payment } from './api.js'
    export async function pay(key: string, options: { baseUrl: string; fetch: typeof fetch }) {
      const answer = await createPayout(key, { phoneNumber: '3001234567', amount: 900, reference: key }, options)
      const payment: Payment | undefined = answer.status === 201 || answer.status === 200 ? answer.data.data : undefined
      return { status: answer.status, payment: payment?.status }
    }`,
  )
  expect(await run(bin('oazapfts'), ['openapi.json', 'api.ts'], { cwd: folder })).toMatchObject({ code: 0 })
  const strictly = ['--noEmit', '--strict', '--skipLibCheck', '--module', 'preserve', 'pay.ts']
  expect(await run(bin('tsc'), strictly, { cwd: folder })).toMatchObject({ code: 0, stdout: '' })

  const signing = (url, init) => {
    const headers = new Headers(init.headers)
    for (const header of Object.entries(api.client().authHeaders(init.method, new URL(url).pathname, init.body)))
      headers.set(...header)
    return fetch(url, { ...init, headers })
  }
  const { pay } = await import(join(folder, 'pay.ts'))
  const [key, options] = [randomUUID(), { baseUrl: api.nextUrl(), fetch: signing }]
  expect({
    first: await pay(key, options),
    retry: await pay(key, options),
    calls: (await api.calls(key)).length,
  }).toEqual({
    first: { status: 201, payment: 'COMPLETED' },
    retry: { status: 200, payment: 'COMPLETED' },
    calls: 1,
  })
})

test('the OpenAPI document names each operation and body, and gives the idempotency headers', async () => {
  const { paths } = await (await fetch(`${api.nextUrl()}/openapi.json`)).json()
  const operations = Object.values(paths).flatMap(Object.values)
  expect(new Set(operations.map(({ operationId }) => operationId).filter(Boolean)).size).toBe(operations.length)
  for (const path of Object.values(PATHS)) {
    expect(paths[path].post).toMatchObject({
      parameters: [{ name: path === PATHS.CHARGE ? 'Idempotency-Key' : 'X-Idempotency-Key', required: true }],
      requestBody: { content: { 'application/json': { schema: { $ref: expect.stringMatching(/\/\w+Request$/) } } } },
      responses: { 200: { headers: { 'Idempotent-Replayed': {} } }, 504: { headers: { 'Idempotency-Status': {} } } },
    })
  }
})

test.skipIf(!has('chromium'))(
  '/docs/ is enough for a first payout, fits a phone, and loads nothing from elsewhere',
  async () => {
    const browser = await launchBrowser()
    onTestFinished(() => browser.close())
    const page = await browser.newPage({ viewport: { width: 360, height: 640 } })
    const [origins, errors] = [new Set(), []]
    page.on('request', (request) => origins.add(new URL(request.url()).origin))
    page.on('console', (message) => message.type() === 'error' && errors.push(message.text()))
    await page.goto(`${api.nextUrl()}/docs/`)
    await page.getByText('Join five lines with a line feed').waitFor()
    const [body, signed, program] = await page.locator('.renderedMarkdown pre').allInnerTexts()
    expect(signed.trimEnd().split('\n').at(-1)).toBe(hash('sha256', body.trimEnd()))
    const folder = scratchFolder()
    symlinkSync(api.env.DATA_DIR, join(folder, 'data'))
    writeFileSync(join(folder, 'payout.mjs'), program)
    const pay = async () =>
      (await run(process.execPath, ['payout.mjs', api.nextUrl(), 'from-docs'], { cwd: folder })).stdout
    expect([await pay(), await pay()]).toEqual([
      expect.stringMatching(/^201 .*COMPLETED/),
      expect.stringMatching(/^200 /),
    ])

    await page.getByText('Make a charge').click()
    await page.getByPlaceholder('Idempotency-Key').waitFor()
    await page.locator('.responses-table pre').first().waitFor()
    expect({
      types: new Set((await page.locator('.responses-table').innerText()).match(/"type": "\w+"/g)),
      width: await page.evaluate('document.documentElement.scrollWidth'),
      origins: [...origins],
      errors,
    }).toEqual({ types: new Set(['"type": "CHARGE"']), width: 360, origins: [api.nextUrl()], errors: [] })
  },
)

for (const [path, order] of [
  [PATHS.PAYIN_PUSH, { phoneNumber: '3001234567' }],
  [PATHS.PAYIN_QR, {}],
  [PATHS.BREB_PAYIN_QR, {}],
  [PATHS.BREB_PAYIN_KEY, {}],
  [PATHS.PAYOUT, { phoneNumber: '3001234567' }],
  [PATHS.BREB_PAYOUT, { brebKey: '@ana' }],
  [PATHS.CHARGE, { currency: 'usd' }],
]) {
  // The checker starts a signer for each request.
  test.concurrent(`unavez check passes on ${path}`, quickOn([PATHS.CHARGE], path), async () => {
    const [ours, theirs] = api.partners.map(({ secretKey }) => `Authorization: Bearer ${secretKey}`)
    const credentials =
      path === PATHS.CHARGE
        ? ['--profile', 'cord', '--header', ours, '--other-header', theirs]
        : [
            '--profile',
            'colombia',
            '--sign',
            'node apps/payments/sign.js',
            '--other-sign',
            'node apps/payments/sign.js 2',
          ]
    const body = JSON.stringify({ amount: 100, ...order })
    const { code, stdout } = await unavez(['check', api.nextUrl() + path, '--body', body, ...credentials, '--json'], {
      cwd: ROOT,
      env: { DATA_DIR: api.env.DATA_DIR },
    })
    expect({ code, others: JSON.parse(stdout).findings.filter(({ result }) => result !== 'holds') }).toEqual({
      code: 0,
      others: [],
    })
  })
}
