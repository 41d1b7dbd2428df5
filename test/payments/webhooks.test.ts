import { randomUUID } from 'node:crypto'
import Sqlite from 'better-sqlite3'
import { beforeAll, expect, onTestFinished, test } from 'vitest'
import { PATHS } from '../../apps/payments/paths.js'
import { auditEvents, auditLedger, startPartner } from '../../harness/payments.js'
import { until } from '../../harness/processes.js'
import { latch, post } from '../support/http.js'
import { startDeployment } from '../support/payments.js'

const WEBHOOK = '/v1/co/webhook'
let api
beforeAll(async () => {
  api = await startDeployment('sqlite', { SETTLE_DELAY_MS: '100' })
})

async function listening(number = 0) {
  const partner = await startPartner(api.client(number))
  onTestFinished(async () => {
    await api.ask('DELETE', WEBHOOK, undefined, number)
    partner.close()
  })
  return partner
}

const pay = async (phoneNumber = '3001234567', partner = 0) =>
  (await api.send(PATHS.PAYOUT, randomUUID(), { phoneNumber, amount: 10 }, { partner })).json.data

/** Waits until the partner has every final status of the payments that were made since `startedAt`. */
async function allHeard(partner, startedAt) {
  const problems = async () => {
    const unsettled = await api.audit()
    const recent = (await auditLedger(api.ledger, [])).payments.filter(({ created_at }) => created_at >= startedAt)
    return [...unsettled, ...auditEvents(recent, new Map([[api.partners[0].id, partner]]))]
  }
  await until('the partner has heard', async () => (await problems()).length === 0).catch(() => {})
  expect(await problems()).toEqual([])
}

function inLedger(statement) {
  const ledger = new Sqlite(api.ledger)
  const prepared = ledger.prepare(statement)
  const result = prepared.reader ? prepared.all() : prepared.run()
  ledger.close()
  return result
}

test('the secret stays until the webhook is removed, and each partner has its own', async () => {
  const set = async (url, partner = 0) => (await api.ask('PUT', WEBHOOK, { url }, partner)).data
  const first = await set(' http://127.0.0.1:1/a ')
  expect(first).toEqual({ url: 'http://127.0.0.1:1/a', secret: expect.stringMatching(/^whsec_/) })
  expect(await set('http://127.0.0.1:1/b')).toEqual({ url: 'http://127.0.0.1:1/b', secret: first.secret })
  expect((await set(first.url, 1)).secret).not.toBe(first.secret)
  expect((await api.ask('DELETE', WEBHOOK)).status).toBe(204)
  expect((await set(first.url)).secret).not.toBe(first.secret)
  for (const partner of [0, 1]) await api.ask('DELETE', WEBHOOK, undefined, partner)
  expect(api.servers[0].process.output).not.toContain('whsec_')
})

test.each(['partner.example/hook', 'ftp://127.0.0.1/', 'http://user:word@127.0.0.1/', '', 7, undefined])(
  'the url %j is refused by name',
  async (url) => expect(await api.ask('PUT', WEBHOOK, { url })).toMatchObject({ status: 400, field: 'url' }),
)

test('an unsigned request, or a copy of a signed one, is not told the secret', async () => {
  const body = '{"url":"http://127.0.0.1:1/"}'
  const put = async (headers) =>
    (await post(api.nextUrl() + WEBHOOK, undefined, body, headers, { method: 'PUT' })).status
  const signed = api.client().authHeaders('PUT', WEBHOOK, body)
  expect({ unsigned: await put({}), first: await put(signed), copy: await put(signed) }).toEqual({
    unsigned: 401,
    first: 200,
    copy: 401,
  })
  await api.ask('DELETE', WEBHOOK)
})

test('a service that others can call refuses a loopback address', async () => {
  // The name is only text here: the provider would use it for a pay-in, and this test makes none.
  const exposed = await startDeployment('sqlite', { PUBLIC_URL: 'https://api.invalid' })
  expect(await exposed.ask('PUT', WEBHOOK, { url: 'http://127.0.0.1:1/' })).toMatchObject({
    status: 400,
    message: 'url must lead to a public address',
  })
})

test('each final status is sent once, signed, and a pending pay-in sends nothing until it is paid', async () => {
  const [partner, startedAt] = [await listening(), Date.now()]
  const { data: payin } = (await api.send(PATHS.PAYIN_QR, 'payin', { amount: 5 })).json
  const paid = await pay()
  for (const phoneNumber of ['3000000400', '3000000500', '3000000503']) await pay(phoneNumber)
  await api.send(PATHS.CHARGE, 'charge', { amount: 5, currency: 'usd' })
  await allHeard(partner, startedAt)
  expect(partner.received).toHaveLength(5)
  expect(partner.received).toContainEqual({
    id: expect.any(String),
    type: 'transaction.completed',
    data: paid,
    status: 200,
  })

  await fetch(`${api.providerUrl()}/orders/${(await api.called('payin')).operationId}/approve`, { method: 'POST' })
  await allHeard(partner, startedAt)
  expect(partner.received.slice(5)).toMatchObject([{ data: { ...payin, status: 'COMPLETED' } }])
})

test('a partner that never answers delays no other', async () => {
  const [slow, quick] = [await listening(1), await listening(0)]
  const [stalled, wake] = [latch(), latch()]
  let waiting = 0
  slow.answer = () => {
    waiting++
    stalled.open()
    return wake
  }
  await Promise.all(Array.from({ length: 80 }, () => pay(undefined, 1)))
  await stalled
  await pay()
  // This is well short of the time after which a stalled delivery gives up its place.
  await until('the other partner has heard', () => quick.received.length === 1, 4000)
  expect(waiting).toBeLessThan(40)
  wake.open(200)
  await until('the slow partner has heard', () => new Set(slow.received.map(({ id }) => id)).size === 80)
})

test('with the partner down and the service killed, every final status arrives, each under one id', async () => {
  const [partner, startedAt] = [await listening(), Date.now()]
  const [inFlight, killed] = [latch(), latch()]
  partner.answer = () => 503
  await Promise.all([pay(), pay('3000000400'), pay('3000000503')])
  await until('each has been refused twice', () => partner.received.length >= 6)
  // One delivery is under way at the kill, and one payout is at the provider.
  partner.answer = () => {
    inFlight.open()
    return killed
  }
  api.send(PATHS.PAYOUT, 'cut', { phoneNumber: '3000000504', amount: 10 }).catch(() => {})
  await api.called('cut')
  await pay()
  await inFlight
  await api.servers[0].process.kill()
  killed.open(503)
  partner.answer = () => 200
  await api.servers[0].start()
  await allHeard(partner, startedAt)
  expect(new Set(partner.received.map(({ id }) => id)).size).toBe(5)
})

test('an event that was saved, and whose delivery had not started at the kill, is delivered', async () => {
  const [partner, startedAt] = [await listening(), Date.now()]
  // The trigger keeps the event from this process, as if the kill had come right after the ledger's commit.
  inLedger('create trigger hide after insert on events begin update events set due_at = 9e15 where id = new.id; end')
  await pay()
  await api.servers[0].process.kill()
  inLedger('drop trigger hide')
  expect({
    saved: inLedger('update events set due_at = 0 where due_at = 9e15').changes,
    received: partner.received,
  }).toEqual({ saved: 1, received: [] })
  await api.servers[0].start()
  await allHeard(partner, startedAt)
})

test('an event that is still refused after three days is given up, and leaves nothing for a person', async () => {
  const partner = await listening()
  partner.answer = () => 500
  await pay()
  await until('it is refused', () => partner.received.length > 0)
  expect((await api.openKeys()).filter(({ state }) => state === 'unknown')).toEqual([])
  inLedger(`update events set created_at = created_at - ${72 * 3_600_000}`)
  await api.servers[0].process.printed(/webhook given up/)
  await until('nothing is left', async () => (await api.openKeys()).length === 0)
  expect(inLedger('select * from events')).toEqual([])
})
