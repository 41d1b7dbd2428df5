import { statSync } from 'node:fs'
import { join } from 'node:path'
import pg from 'pg'
import { describe, expect, onTestFinished, test } from 'vitest'
import { startSandbox } from '../../apps/payments/sandbox/server.js'
import { bookAt } from '../../harness/payments.js'
import { ROOT, scratchFolder, until } from '../../harness/processes.js'
import { has } from '../../harness/programs.js'
import { latch, run, serve, unavez } from '../support/http.js'
import { startDeployment, WEBHOOK_SECRET } from '../support/payments.js'

const PAYOUT = '/v1/co/payout/disburse'
const order = { phoneNumber: '3001234567', amount: 1000, reference: 'order' }

test('an order that reaches the provider after its payment was settled is refused', async () => {
  const sandbox = await startSandbox({ port: 0, book: join(scratchFolder(), 'book.db'), webhookSecret: WEBHOOK_SECRET })
  onTestFinished(() => sandbox.close())
  const [wake, refused] = [latch(), latch()]
  const slowRoad = await serve(async (req, res) => {
    const body = await new Response(req).text()
    if (req.url === '/orders') await wake
    const answer = await fetch(sandbox.url + req.url, {
      method: 'POST',
      headers: { 'content-type': 'application/json' },
      body,
    })
    res.writeHead(answer.status).end(await answer.text())
    if (req.url === '/orders') refused.open(answer.status)
  })
  const api = await startDeployment('sqlite', {
    PROVIDER_URL: slowRoad.url,
    PROVIDER_TIMEOUT_MS: '500',
    SETTLE_DELAY_MS: '1',
  })
  await api.send(PAYOUT, 'k', order)
  await until('it is settled', async () => (await api.send(PAYOUT, 'k', order)).json.data.status === 'FAILED')
  wake.open()
  expect([await refused, await bookAt(sandbox.url), await api.client().balance()]).toMatchObject([
    410,
    [{ paid: false }],
    { available: 100_000_000, held: 0 },
  ])
})

test('a key that an operator frees by mistake still pays once', async () => {
  const api = await startDeployment('sqlite', { SETTLE_DELAY_MS: '600000' })
  const send = () => api.send(PAYOUT, 'k', { ...order, phoneNumber: '3000000500' })
  await send()
  const freed = await unavez([
    'keys',
    'resolve',
    'k',
    '--tenant',
    api.partners[0].id,
    '--store',
    api.keysUrl,
    '--reason',
    'a guess',
    '--not-executed',
    '--force',
  ])
  expect([freed.code, (await send()).json.data.status, (await api.calls('order')).length]).toEqual([
    0,
    'UNCONFIRMED',
    1,
  ])
})

describe.skipIf(!has('postgres'))('on PostgreSQL', () => {
  test('a crash before the transaction exists gives 409 until it is settled, and then one payout', async () => {
    const api = await startDeployment('postgres', { GRACE_MS: '1', PROVIDER_TIMEOUT_MS: '500' })
    const locker = new pg.Client(api.ledger)
    await locker.connect()
    await locker.query('begin; lock table payments in share mode')
    api.send(PAYOUT, 'k', order).catch(() => {})
    await until(
      'the ledger is waiting',
      async () => (await locker.query('select from pg_locks where not granted')).rowCount,
    )
    await api.servers[0].crashAndRestart()
    await locker.end()
    await until('the lease lapses', async () => (await api.send(PAYOUT, 'k', order)).code === 'IDEMPOTENCY_CONFLICT')
    expect([await api.calls('order'), (await api.client().balance()).held]).toEqual([[], 0])
    await until('it is settled', async () => (await api.send(PAYOUT, 'k', order)).status === 201)
    expect([(await api.calls('order')).length, await api.audit()]).toEqual([1, []])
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

test('npm run demo gets each answer that it expects', async () => {
  expect(await run(process.execPath, ['--import', 'tsx', 'apps/payments/demo.ts'], { cwd: ROOT })).toMatchObject({
    code: 0,
    stdout: expect.stringContaining('504 PROVIDER_TIMEOUT'),
  })
})
