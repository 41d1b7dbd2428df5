/** A payment is one key, and a pay-in's key waits for its payer. */
import { parse } from 'csv-parse/sync'
import { beforeAll, describe, expect, onTestFinished, test } from 'vitest'
import { PATHS } from '../../apps/payments/paths.js'
import { startPartner } from '../../harness/payments.js'
import { freePort, until } from '../../harness/processes.js'
import { has } from '../../harness/programs.js'
import { latch, serve } from '../support/http.js'
import { quickOn } from '../support/long.js'
import { startDeployment } from '../support/payments.js'

const operator = { by: 'ana', reason: 'The order was withdrawn.' }

async function deployment(kind, settings?) {
  const api = await startDeployment(kind, settings)
  const idOf = (key) => ({ tenant: api.partners[0].id, key })
  const info = (key) => api.withKeys((keys) => keys.get(idOf(key)))
  return {
    ...api,
    info,
    payin: (key, amount = 700) => api.send(PATHS.PAYIN_QR, key, { amount }),
    status: async (key) => (await api.client().transactions(key))[0].status,
    reaches: (key, state) => until(`${key} is ${state}`, () => info(key).then((one) => one.state === state && one)),
    cancel: (key, undo) => api.withKeys((keys) => keys.cancel(idOf(key), { ...operator, undo })),
    contradicted: async () =>
      (await api.withKeys((keys) => keys.list({ contradicted: true }))).keys.map(({ key }) => key),
  }
}

const stepsOf = ({ steps }) => steps.map(({ name, state }) => `${name}: ${state}`)

for (const kind of ['sqlite', 'postgres']) {
  describe.skipIf(kind === 'postgres' && !has(kind))(`on ${kind}`, quickOn(['sqlite'], kind), () => {
    test('a pay-in waits through a restart, and its payer ends it', async () => {
      const api = await deployment(kind)
      const first = await api.payin('k')
      await Promise.all(api.servers.map((server) => server.crashAndRestart()))
      const { state, steps } = await api.info('k')
      expect([state, steps.at(-1).wakesAt - steps.at(-1).startedAt]).toEqual(['waiting', 86_400_000])
      expect([first.status, await api.payin('k')]).toMatchObject([
        201,
        { status: 200, json: { data: first.json.data } },
      ])

      await api.approve('k')
      await api.reaches('k', 'completed')
      expect({
        again: await api.tellPaid('k'),
        retry: await api.payin('k'),
        keys: (await api.withKeys((keys) => keys.list({}))).keys.length,
        contradicted: await api.contradicted(),
        problems: await api.audit(),
      }).toMatchObject({
        again: 200,
        retry: { status: 200, json: { data: { status: 'COMPLETED' } } },
        keys: 1,
        contradicted: [],
        problems: [],
      })
    })

    test('a pay-in that expires is voided and fails, and money that still comes is booked once and shown', async () => {
      const api = await deployment(kind, { PAYIN_EXPIRY_MS: '200' })
      const partner = await startPartner(api.client())
      onTestFinished(partner.close)
      await api.payin('k')
      expect((await api.reaches('k', 'cancelled')).cancel.reason).toMatch(/expired/)
      await until('the partner hears of it', () => partner.received.length > 0)
      expect([await api.approve('k'), await api.payin('k'), await api.audit()]).toMatchObject([
        410,
        { status: 409, json: { data: { status: 'FAILED' } } },
        [],
      ])

      expect(await Promise.all([api.tellPaid('k'), api.tellPaid('k')])).toEqual([200, 200])
      await until('the partner hears of the money', () => partner.received.length > 1)
      expect({
        status: await api.status('k'),
        balance: (await api.client().balance()).available,
        contradicted: await api.contradicted(),
        events: partner.received.map(({ type }) => type),
        eventIds: new Set(partner.received.map(({ id }) => id)).size,
      }).toEqual({
        status: 'COMPLETED',
        balance: 100_000_700,
        contradicted: ['k'],
        events: ['transaction.failed', 'transaction.completed'],
        eventIds: 2,
      })
    })
  })
}

test('a pay-in whose webhook never came completes when its void says that it was paid', async () => {
  const closedDoor = await serve((_req, res) => res.writeHead(503).end())
  const api = await deployment('sqlite', { PAYIN_EXPIRY_MS: '2000', PUBLIC_URL: closedDoor.url })
  await api.payin('k')
  expect([await api.approve('k'), await api.status('k')]).toEqual([200, 'PENDING'])
  await api.reaches('k', 'completed')
  expect([await api.status('k'), await api.tellPaid('k'), await api.contradicted(), await api.audit()]).toEqual([
    'COMPLETED',
    200,
    [],
    [],
  ])
})

test.skipIf(!has('postgres')).each([
  ['took', 200],
  ['rejected', 400],
])(
  'a pay-in that was voided while its process froze stays failed, when that process hears that the provider %s it',
  quickOn([], 'postgres'),
  async (_answer, status) => {
    const [ordered, frozen] = [latch(), latch()]
    const provider = await serve(async (req, res) => {
      if (req.url !== '/orders') return res.end('{"state":"voided"}')
      ordered.open()
      await frozen
      res.writeHead(status).end('{"state":"pending"}')
    })
    const api = await deployment('postgres', { PROVIDER_URL: provider.url, PROVIDER_TIMEOUT_MS: '60000' })
    const first = api.payin('k')
    await ordered
    api.servers[0].process.signal('SIGSTOP')
    frozen.open()
    await api.reaches('k', 'cancelled').finally(() => api.servers[0].process.signal('SIGCONT'))
    await first
    expect([await api.contradicted(), (await api.info('k')).state, await api.payin('k')]).toMatchObject([
      [],
      'cancelled',
      { status: 409, json: { code: 'IDEMPOTENCY_CONFLICT', data: { status: 'FAILED' } } },
    ])
  },
)

describe('for the operator', () => {
  let api
  beforeAll(async () => {
    const closedDoor = `http://127.0.0.1:${await freePort()}`
    api = await deployment('sqlite', { SETTLE_DELAY_MS: '600000', PROVIDER_TIMEOUT_MS: '1000', PUBLIC_URL: closedDoor })
  })
  const payout = (key, phoneNumber) => api.send(PATHS.PAYOUT, key, { phoneNumber, amount: 1000 })

  test("only a payment that was made has a completed key, with the ledger's id and the provider's", async () => {
    const phones = { paid: '3001234567', found: '3000000504', unpaid: '3000000503', rejected: '3000000400' }
    for (const [key, phone] of Object.entries(phones)) await payout(key, phone)
    expect((await api.info('found')).error.name).toBe('TimeoutError')
    for (const key of ['found', 'unpaid']) await payout(key, phones[key])
    await api.send(PATHS.CHARGE, 'declined', { amount: 400, currency: 'usd' })

    const ends = {}
    for (const key of [...Object.keys(phones), 'declined']) {
      const info = await api.info(key)
      ends[key] = [info.state, ...stepsOf(info)].join(', ')
    }
    expect(ends).toEqual({
      paid: 'completed, hold: done, provider: done, capture: done',
      found: 'completed, hold: done, provider: done, capture: done',
      unpaid: 'cancelled, hold: done, provider: no-effect, undo hold: done',
      declined: 'cancelled, hold: done, provider: no-effect, undo hold: done',
      rejected: 'released, hold: done, provider: no-effect, return: done',
    })

    const statement = parse(await (await fetch(`${api.providerUrl()}/statement`)).text(), { relaxColumnCount: true })
    for (const key of ['paid', 'found']) {
      const [hold, provider] = (await api.info(key)).steps
      expect([hold.reference, provider.reference]).toEqual([
        (await api.client().transactions(key))[0].id,
        statement.find((line) => line[2] === provider.id)[0],
      ])
    }
  })

  test('a cancel voids a pay-in, books one that was paid meanwhile, and is refused for a payout that may have left', async () => {
    for (const key of ['withdrawn', 'overtaken']) await api.payin(key)
    await api.approve('overtaken')
    for (const key of ['withdrawn', 'overtaken']) {
      await api.cancel(key, true)
      await api.reaches(key, 'cancelled')
    }
    await payout('doubted', '3000000500')
    expect({
      withdrawn: [await api.status('withdrawn'), await api.approve('withdrawn')],
      overtaken: [await api.status('overtaken'), await api.tellPaid('overtaken')],
      contradicted: await api.contradicted(),
      doubted: [await api.cancel('doubted', true), (await payout('doubted', '3000000500')).status],
      problems: await api.audit(),
    }).toMatchObject({
      withdrawn: ['FAILED', 410],
      overtaken: ['COMPLETED', 200],
      contradicted: ['overtaken'],
      doubted: [{ done: false }, 200],
      problems: [],
    })
  })
})
