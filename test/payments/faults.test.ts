import { statSync } from 'node:fs'
import { join } from 'node:path'
import pg from 'pg'
import { beforeAll, describe, expect, onTestFinished, test } from 'vitest'
import { startSandbox } from '../../apps/payments/sandbox/server.js'
import { startPartner } from '../../harness/payments.js'
import { ROOT, scratchFolder, until } from '../../harness/processes.js'
import { has } from '../../harness/programs.js'
import { latch, run, serve } from '../support/http.js'
import { LONG } from '../support/long.js'
import { startDeployment, WEBHOOK_SECRET } from '../support/payments.js'

const PAYOUT = '/v1/co/payout/disburse'
const order = { phoneNumber: '3001234567', amount: 1000, reference: 'order' }

/** A sandbox behind a road on which the test can stop each request. `gate` may wait, and refuses by returning true. */
async function providerBehind(gate) {
  const sandbox = await startSandbox({ port: 0, book: join(scratchFolder(), 'book.db'), webhookSecret: WEBHOOK_SECRET })
  onTestFinished(() => sandbox.close())
  const answers = []
  const { url } = await serve(async (req, res) => {
    const body = req.method === 'POST' ? await new Response(req).text() : null
    if (await gate(req.url)) return res.destroy()
    const answer = await fetch(sandbox.url + req.url, {
      method: req.method,
      headers: { 'content-type': 'application/json' },
      body,
    })
    res.writeHead(answer.status).end(await answer.text())
    if (req.url === '/orders') answers.push(answer.status)
  })
  return { url, answers }
}

const allSettled = (api) => until('no key is left open', async () => (await api.openKeys()).length === 0)

test('a payout that is killed before the provider has its order is returned with no retry, and the order refused', async () => {
  const [arrived, wake] = [latch(), latch()]
  const provider = await providerBehind(async (path) => {
    if (path !== '/orders') return
    arrived.open()
    await wake
  })
  const api = await startDeployment('sqlite', { PROVIDER_URL: provider.url })
  api.send(PAYOUT, 'k', order).catch(() => {})
  await arrived
  expect((await api.client().balance()).held).toBe(1000)
  await api.servers[0].crashAndRestart()
  await allSettled(api)
  wake.open()
  expect({
    lateOrder: await until('the order is answered', () => provider.answers[0]),
    balance: await api.client().balance(),
    retry: await api.send(PAYOUT, 'k', order),
    problems: await api.audit(),
  }).toMatchObject({
    lateOrder: 410,
    balance: { available: 100_000_000, held: 0 },
    retry: { status: 409, json: { data: { status: 'FAILED' } } },
    problems: [],
  })
})

test('while the provider is out of reach a retry gets 504, and afterwards the payment settles with none', async () => {
  let down = true
  const provider = await providerBehind((path) => down && path.endsWith('/void'))
  const api = await startDeployment('sqlite', { PROVIDER_URL: provider.url, SETTLE_DELAY_MS: '100' })
  const payout = () => api.send(PAYOUT, 'k', { ...order, phoneNumber: '3000000500' })
  const charge = () => api.send('/v1/charges', 'c', { amount: 503, currency: 'usd' })
  const statuses = []
  for (const send of [payout, charge, payout, charge, payout]) {
    // The background may be asking the provider just then.
    const answered = () => send().then(({ code, status }) => code !== 'IDEMPOTENCY_IN_FLIGHT' && status)
    statuses.push(await until('the key is not running', answered))
  }
  expect({ statuses, held: (await api.client().balance()).held }).toEqual({
    statuses: [502, 502, 504, 504, 504],
    held: 1000,
  })
  down = false
  await allSettled(api)
  expect({ problems: await api.audit(), payout: (await payout()).status, charge: (await charge()).status }).toEqual({
    problems: [],
    payout: 200,
    charge: 402,
  })
})

test.each([{ outcome: 'not-executed' }, { outcome: 'executed', value: 'it went out' }])(
  "an operator's mistaken verdict, or one in words of their own, still pays once: $outcome",
  async (verdict) => {
    const api = await startDeployment('sqlite', { SETTLE_DELAY_MS: '600000' })
    const send = () => api.send(PAYOUT, 'k', { ...order, phoneNumber: '3000000500' })
    await send()
    const [{ tenant, key }, ...others] = await api.openKeys()
    const signature = { by: 'a person', reason: 'a guess' }
    const change = await api.withKeys((keys) => keys.resolve({ tenant, key }, verdict, { ...signature, force: true }))
    expect([change.done, others]).toEqual([true, []])
    await allSettled(api)
    expect({ retry: await send(), problems: await api.audit() }).toMatchObject({
      retry: { status: 200, json: { data: { status: 'COMPLETED' } } },
      problems: [],
    })
  },
)

describe.skipIf(!has('postgres'))('on PostgreSQL', LONG, () => {
  let api
  beforeAll(async () => {
    api = await startDeployment('postgres')
  })

  /** Kills the process that is writing this payout while a lock keeps it from the table. */
  async function killAt(table, key) {
    const locker = new pg.Client(api.ledger)
    await locker.connect()
    await locker.query(`begin; lock table ${table} in share mode`)
    api.send(PAYOUT, key, { ...order, reference: key }).catch(() => {})
    // The ledger's upkeep waits for this lock too, but it inserts nothing.
    const waiting = `select from pg_stat_activity where wait_event_type = 'Lock' and query like 'insert into "${table}"%'`
    await until('the ledger is waiting', async () => {
      await locker.query('select pg_stat_clear_snapshot()')
      return (await locker.query(waiting)).rowCount
    })
    await Promise.all(api.servers.map((server) => server.process.kill()))
    await locker.end()
    await Promise.all(api.servers.map((server) => server.start()))
  }

  test.each([
    ['before its hold', 'payments'],
    ['between the provider and its capture', 'events'],
  ])('a payout that is killed %s finishes with no retry', async (_when, table) => {
    const partner = await startPartner(api.client())
    onTestFinished(partner.close)
    await killAt(table, table)
    await until('the partner hears of it', () => partner.received.length > 0)
    await allSettled(api)
    expect({
      events: partner.received,
      retry: (await api.send(PAYOUT, table, { ...order, reference: table })).status,
      calls: await api.calls(table),
      problems: await api.audit(),
    }).toMatchObject({ events: [{ type: 'transaction.completed' }], retry: 200, calls: [{ paid: true }], problems: [] })
  })

  test('/readyz fails while the database is away, and /healthz does not', async () => {
    const status = async (path) => (await fetch(api.servers[0].url + path)).status
    expect(await status('/readyz')).toBe(200)
    await api.postgres.process.kill()
    await until('it is not ready', async () => (await status('/readyz')) === 503)
    expect(await status('/healthz')).toBe(200)
    await api.postgres.start()
    await until('it is ready again', async () => (await status('/readyz')) === 200)
  })
})

describe('npm start', () => {
  test.skipIf(!has('curl'))('prints a curl line that charges, and then replays', async () => {
    const api = await startDeployment()
    const line = await api.servers[0].process.printed(/^curl .*$/m)
    const [first, again] = [await run('sh', ['-c', line], { cwd: '/' }), await run('sh', ['-c', line], { cwd: '/' })]
    expect([first.stdout, again.stdout]).toEqual([
      expect.stringMatching(/^HTTP\/1.1 201/),
      expect.stringContaining('idempotent-replayed: true'),
    ])
    expect(statSync(join(api.env.DATA_DIR, 'credentials.json')).mode & 0o777).toBe(0o600)
  })

  test('serves its console, and drains on SIGTERM', async () => {
    const api = await startDeployment()
    const [{ process: server }] = api.servers
    expect(await (await fetch(await server.printed(/Console +(\S+)/))).text()).toContain('unavez console')
    const slow = api.send(PAYOUT, 'k', { ...order, phoneNumber: '3000000202' })
    await api.called('order')
    expect([await server.terminate(), (await slow).status]).toEqual([0, 201])
  })
})

test('npm run demo gets each answer that it expects', LONG, async () => {
  const demo = await run(process.execPath, ['--import', 'tsx', 'apps/payments/demo.ts'], { cwd: ROOT })
  expect(demo.stdout).toMatch(/still waits +key: waiting.*\n.*payer pays +key: completed.*1 paid/)
  expect(demo.stdout).toMatch(/Nobody pays.* +key: cancelled.*0 paid/)
  expect(demo).toMatchObject({
    code: 0,
    stdout: expect.stringMatching(/kill -9.*\n.*no retry +webhook: transaction.completed +provider: 1 called, 1 paid/),
  })
})
