import { cpSync, existsSync, readdirSync, rmSync } from 'node:fs'
import { join } from 'node:path'
import { describe, expect, onTestFinished, test } from 'vitest'
import { PATHS } from '../../apps/payments/paths.js'
import { openSqliteFile } from '../../apps/payments/sqlite.js'
import { emptyStore } from '../../harness/losses.js'
import { startPayments } from '../../harness/payments.js'
import { scratchFolder, until } from '../../harness/processes.js'
import { has } from '../../harness/programs.js'
import { startRedis } from '../../harness/redis.js'
import { releasedVersion } from '../../harness/released.js'
import { initStore } from '../../harness/stores.js'
import { unavez } from '../support/http.js'
import { LONG } from '../support/long.js'
import { startDeployment } from '../support/payments.js'

const payout = (phoneNumber, more = {}) => ({ phoneNumber, amount: 1000, ...more })
const stop = (api) => Promise.all(api.servers.map((server) => server.process.kill()))

/** Starts one process on the deployment's data, in place of those that it had. */
async function restart(api, changes = {}, checkout?) {
  await stop(api)
  const { port } = api.servers[0]
  api.servers.splice(0, Infinity, await startPayments({ ...api.env, PORT: `${port}`, ...changes }, checkout))
}

/** What the service says as it refuses to start. */
const refusalOf = (env) =>
  startPayments(env).then(
    () => 'it started',
    ({ message }) => message,
  )
const wayOn = (refusal) => ({ ACCEPT_LOST_KEYS: /ACCEPT_LOST_KEYS=(\w+)/.exec(refusal)[1] })

function removeKeys({ DATA_DIR }) {
  for (const name of readdirSync(DATA_DIR)) if (name.startsWith('keys.db')) rmSync(join(DATA_DIR, name))
}

test.for([
  ['sqlite', []],
  ['redis', ['postgres', 'redis-server']],
])('what 0.1.0 stored on %s opens, replays and settles', LONG, async ([kind, programs], { skip }) => {
  if (!has(...programs)) skip()
  const released = await releasedVersion()
  const api = await startDeployment(kind, { PROVIDER_TIMEOUT_MS: '1000', SETTLE_DELAY_MS: '1' }, released)
  const requests = {
    voided: [PATHS.PAYOUT, payout('3000000503')],
    voidedCharge: [PATHS.CHARGE, { amount: 503, currency: 'usd' }],
    paid: [PATHS.PAYOUT, payout('3001234567', { currency: 'USD' })],
    pending: [PATHS.PAYIN_QR, { amount: 7 }],
    charged: [PATHS.CHARGE, { amount: 5, currency: 'usd' }],
    maybePaid: [PATHS.PAYOUT, payout('3000000500')],
    maybeNot: [PATHS.PAYOUT, payout('3000000503')],
    maybeCharged: [PATHS.CHARGE, { amount: 500, currency: 'usd' }],
  }
  const send = (key) => api.send(requests[key][0], key, requests[key][1])
  const ids = {}
  const make = async (...keys) => {
    for (const key of keys) ids[key] = await send(key).then(({ json }) => (json.data ?? json).id)
  }
  await make('voided', 'voidedCharge')
  for (const key of ['voided', 'voidedCharge'])
    await until('0.1.0 has settled it', async () => !(await send(key)).headers['idempotency-status'])
  await restart(api, { SETTLE_DELAY_MS: '600000' }, released)
  await make('paid', 'pending', 'charged', 'maybePaid', 'maybeNot', 'maybeCharged')
  expect(await api.client().balance()).toEqual({ available: 99_997_000, held: 2000 })
  await stop(api)

  if (kind === 'sqlite') {
    const copy = { ...api.env, DATA_DIR: scratchFolder() }
    cpSync(api.env.DATA_DIR, copy.DATA_DIR, { recursive: true })
    removeKeys(copy)
    expect(await refusalOf(copy)).toMatch(/transactions are not in .*keys\.db/)
    await initStore(`sqlite:${copy.DATA_DIR}/keys.db`)
    expect(await refusalOf(copy)).toMatch(/transactions are not in .*keys\.db/)
  } else {
    expect(await refusalOf({ ...api.env, REDIS_URL: '' })).toMatch(
      /charges are not in the database.*\n.*Set REDIS_URL as it was/,
    )
  }

  await restart(api)
  // Its key may be settled by now or not, and neither may pass for a success.
  expect(await send('maybeNot')).toMatchObject({
    status: expect.toBeOneOf([409, 504]),
    json: { data: { id: ids.maybeNot } },
  })
  await until('every key is settled', async () => (await api.openKeys()).length === 0)
  await fetch(`${api.providerUrl()}/orders/${(await api.called('pending')).operationId}/approve`, { method: 'POST' })
  await until(
    'the pay-in is credited',
    async () => (await api.client().transaction(ids.pending)).status === 'COMPLETED',
  )

  const [retries, found] = [{}, {}]
  for (const [key, [path]] of Object.entries(requests)) {
    const { status, json } = await send(key)
    retries[key] = `${status} ${(json.data ?? json).status}`
    const listing = path === PATHS.CHARGE ? path : '/v1/co/transactions'
    found[key] = (await api.ask('GET', `${listing}?idempotencyKey=${key}`)).data[0]?.id
  }
  expect({ retries, found, balance: await api.client().balance(), problems: await api.audit() }).toEqual({
    retries: {
      voided: '409 FAILED',
      voidedCharge: '402 FAILED',
      paid: '200 COMPLETED',
      pending: '200 PENDING',
      charged: '201 COMPLETED',
      maybePaid: '200 COMPLETED',
      maybeNot: '409 FAILED',
      maybeCharged: '200 COMPLETED',
    },
    found: ids,
    balance: { available: 99_998_007, held: 0 },
    problems: [],
  })
})

test.for([
  ['sqlite', []],
  ['redis', ['postgres', 'redis-server']],
])(
  'payments that were in flight when 0.2.0 was killed on %s finish, and none pays twice',
  LONG,
  async ([kind, programs], { skip }) => {
    if (!has(...programs)) skip()
    const slow = { PROVIDER_TIMEOUT_MS: '60000', SETTLE_DELAY_MS: '600000' }
    const api = await startDeployment(kind, slow, await releasedVersion('0.2.0'))
    const requests = {
      // Its webhook goes to the process that took it, and only the first one's port is served after the restart.
      pending: [PATHS.PAYIN_QR, { amount: 7 }],
      paid: [PATHS.PAYOUT, payout('3001234567')],
      charged: [PATHS.CHARGE, { amount: 5, currency: 'usd' }],
      maybePaid: [PATHS.PAYOUT, payout('3000000500')],
      maybeNot: [PATHS.PAYOUT, payout('3000000503')],
      maybeCharged: [PATHS.CHARGE, { amount: 500, currency: 'usd' }],
      maybeCredited: [PATHS.PAYIN_PUSH, { phoneNumber: '3000000503', amount: 9 }],
      cutPayout: [PATHS.PAYOUT, payout('3000000504')],
      cutCharge: [PATHS.CHARGE, { amount: 504, currency: 'usd' }],
    }
    const send = (key) => api.send(requests[key][0], key, requests[key][1])
    for (const key of Object.keys(requests)) {
      if (key.startsWith('cut')) {
        send(key).catch(() => {})
        await until('the provider has paid', async () => (await api.called(key)).paid)
      } else await send(key)
    }
    expect(await api.client().balance()).toEqual({ available: 99_996_000, held: 3000 })

    await restart(api, { PROVIDER_TIMEOUT_MS: '3000', SETTLE_DELAY_MS: '100' })
    await until('every payout has finished with no retry', async () => (await api.client().balance()).held === 0)
    await fetch(`${api.providerUrl()}/orders/${(await api.called('pending')).operationId}/approve`, { method: 'POST' })
    const [retries, calls] = [{}, {}]
    for (const key of Object.keys(requests)) {
      const { status, json } = await until(`${key} has an answer`, async () => {
        const answer = await send(key)
        return !answer.headers['idempotency-status'] && answer.code !== 'IDEMPOTENCY_IN_FLIGHT' && answer
      })
      retries[key] = `${status} ${(json.data ?? json).status}`
      calls[key] = (await api.calls(key)).length
    }
    await until('every key is settled', async () => (await api.openKeys()).length === 0)
    expect({ retries, calls, balance: await api.client().balance(), problems: await api.audit() }).toEqual({
      retries: {
        paid: '200 COMPLETED',
        pending: '200 PENDING',
        charged: '201 COMPLETED',
        maybePaid: '200 COMPLETED',
        maybeNot: '409 FAILED',
        maybeCharged: '200 COMPLETED',
        maybeCredited: '409 FAILED',
        cutPayout: '200 COMPLETED',
        cutCharge: '200 COMPLETED',
      },
      calls: Object.fromEntries(Object.keys(requests).map((key) => [key, 1])),
      balance: { available: 99_997_007, held: 0 },
      problems: [],
    })
  },
)

test('what 0.2.0 left queued, paused or half booked finishes, and its pay-ins are paid or expire', LONG, async () => {
  const released = await releasedVersion('0.2.0')
  const api = await startDeployment('sqlite', { SETTLE_DELAY_MS: '600000' }, released)
  const ledger = await openSqliteFile(api.ledger)
  onTestFinished(() => ledger.close())
  const refusals = {
    holds: "insert on payments when new.external_id like 'queued%'",
    captures: "update on payments when new.external_id = 'uncaptured'",
  }
  for (const [name, when] of Object.entries(refusals))
    ledger.exec(`create trigger ${name} before ${when} begin select raise(abort, 'refused'); end`)
  const requests = {
    queued: [PATHS.PAYOUT, payout('3001234567')],
    queuedPayin: [PATHS.PAYIN_QR, { amount: 3 }],
    pausedPaid: [PATHS.PAYOUT, payout('3000000500')],
    pausedUnpaid: [PATHS.PAYOUT, payout('3000000503')],
    uncaptured: [PATHS.PAYOUT, payout('3001234567')],
    approved: [PATHS.PAYIN_QR, { amount: 7 }],
    forgotten: [PATHS.PAYIN_QR, { amount: 20 }],
  }
  const send = (key) => api.send(requests[key][0], key, requests[key][1])
  for (const key of Object.keys(requests)) await send(key)
  await stop(api)
  for (const name of Object.keys(refusals)) ledger.exec(`drop trigger ${name}`)

  const old = await import(join(released, 'dist/index.js'))
  const store = await old.openStore(api.keysUrl)
  const keys = old.createKeys({ store })
  for (const { tenant, key, stepInDoubt: step } of (await keys.list({ state: 'unknown' })).keys) {
    if (step) {
      const verdict = { step, by: 'a person', reason: 'a guess', force: true }
      await keys.resolve({ tenant, key }, { outcome: 'not-executed' }, verdict)
    }
  }
  expect((await keys.list({ state: 'paused' })).keys).toHaveLength(5)
  await store.close()

  const statuses = async () =>
    Object.fromEntries((await api.ask('GET', '/v1/co/transactions')).data.map((one) => [one.externalId, one.status]))
  await restart(api, { GRACE_MS: '1' })
  await until('every key is settled, with no retry', async () => (await api.openKeys()).length === 0)
  expect([await api.approve('approved'), await api.approve('queuedPayin')]).toEqual([200, 200])
  expect((await statuses()).forgotten).toBe('PENDING')
  await restart(api, { PAYIN_EXPIRY_MS: '1' })
  await until('the last pay-in has expired', async () => (await statuses()).forgotten === 'FAILED')

  const retries = {}
  for (const key of Object.keys(requests)) {
    const { status, json } = await send(key)
    retries[key] = `${status}, ${(await statuses())[key]}, ${(await api.calls(key)).length} call`
    expect(json.data.externalId).toBe(key)
  }
  expect({ retries, problems: await api.audit(), late: await api.approve('forgotten') }).toEqual({
    retries: {
      queued: '200, COMPLETED, 1 call',
      queuedPayin: '200, COMPLETED, 1 call',
      pausedPaid: '200, COMPLETED, 1 call',
      pausedUnpaid: '409, FAILED, 1 call',
      uncaptured: '200, COMPLETED, 1 call',
      approved: '200, COMPLETED, 1 call',
      // Its key has the answer that 0.2.0 stored.
      forgotten: '200, FAILED, 1 call',
    },
    problems: [],
    late: 410,
  })

  await until('its void has ended', async () => (await api.openKeys()).length === 0)
  expect([await api.tellPaid('forgotten'), (await statuses()).forgotten]).toEqual([200, 'COMPLETED'])
  expect((await api.withKeys((keys) => keys.list({ contradicted: true }))).keys).toMatchObject([
    { labels: { externalId: 'forgotten' } },
  ])
})

describe('a ledger whose keys are gone', () => {
  test('is refused until a person accepts that one loss, and then its held money is settled', async () => {
    const api = await startDeployment('sqlite', { NODE_ENV: 'production', SETTLE_DELAY_MS: '600000' })
    await api.send(PATHS.PAYOUT, 'k', payout('3000000500'))
    await stop(api)
    removeKeys(api.env)
    const refusal = await refusalOf(api.env)
    expect(refusal).toMatch(/could pay twice\.\nRestore the keys/)
    expect(await refusalOf({ ...api.env, ACCEPT_LOST_KEYS: 'true' })).toBe(refusal)
    expect(existsSync(join(api.env.DATA_DIR, 'keys.db'))).toBe(false)

    await restart(api, wayOn(refusal))
    await until('the payout is settled', async () => (await api.audit()).length === 0)
    await restart(api)
    await stop(api)
    removeKeys(api.env)
    await initStore(api.keysUrl)
    expect(await refusalOf({ ...api.env, ...wayOn(refusal) })).toMatch(/could pay twice/)
  })

  test('is taken once `unavez store accept-loss` has been run on the new store', async () => {
    const api = await startDeployment()
    await stop(api)
    removeKeys(api.env)
    await unavez(['store', 'init', '--store', api.keysUrl])
    await unavez(['store', 'accept-loss', '--store', api.keysUrl, '--restored', '--reason', 'The disk failed.'])
    await restart(api)
    expect((await api.send(PATHS.PAYOUT, 'k', payout('3001234567'))).status).toBe(201)
  })

  test.skipIf(!has('postgres'))(
    'is refused when its table in PostgreSQL was emptied, and serves once that is accepted',
    LONG,
    async () => {
      const api = await startDeployment('postgres')
      await stop(api)
      await emptyStore({ url: api.keysUrl, servers: [] })
      await restart(api, wayOn(await refusalOf(api.env)))
      expect((await api.send(PATHS.PAYOUT, 'k', payout('3001234567'))).status).toBe(201)
    },
  )

  test.skipIf(!has('redis-server'))('is refused when REDIS_URL is added, changed or dropped', LONG, async () => {
    const [api, redis, other] = await Promise.all([startDeployment(), startRedis(), startRedis()])
    await stop(api)
    const added = await refusalOf({ ...api.env, REDIS_URL: redis.url })
    expect(added).toMatch(/charges are not in the Redis at REDIS_URL/)
    await restart(api, { REDIS_URL: redis.url, ...wayOn(added) })
    await stop(api)
    await initStore(other.url)
    expect({
      changed: await refusalOf({ ...api.env, REDIS_URL: other.url }),
      dropped: await refusalOf(api.env),
    }).toEqual({
      changed: expect.stringMatching(/charges are not in the Redis/),
      dropped: expect.stringMatching(/charges are not in .*keys\.db/),
    })
  })
})
