// Walks through each answer that the API can give, on a service of its own with throwaway data.
import { type ChildProcess, spawn } from 'node:child_process'
import { randomUUID } from 'node:crypto'
import { once } from 'node:events'
import { mkdtempSync, rmSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import { createInterface } from 'node:readline'
import { setTimeout as sleep } from 'node:timers/promises'
import Fastify from 'fastify'
import { createKeys, type Keys, openStore } from 'unavez'
import { keyFor } from 'unavez/client'
import { PaymentsClient } from './client.js'
import { type Credentials, credentialsFile, readCredentials } from './credentials.js'
import { reconcileStatement } from './demo-statement.js'
import { PATHS } from './paths.js'
import { startSandbox } from './sandbox/server.js'
import type { PaymentView } from './views.js'

const DATA_DIR = mkdtempSync(join(tmpdir(), 'unavez-demo-'))
const WEBHOOK_SECRET = randomUUID()
const sandbox = await startSandbox({ port: 0, book: join(DATA_DIR, 'provider.db'), webhookSecret: WEBHOOK_SECRET })

/** The service has a process of its own, so that it can be killed. */
async function startApi(settings = {}): Promise<{ url: string; child: ChildProcess }> {
  const quick = { PROVIDER_TIMEOUT_MS: '2500', LEASE_MS: '2000', SWEEP_INTERVAL_MS: '200', LOG_LEVEL: 'silent' }
  const env = {
    DATA_DIR,
    WEBHOOK_SECRET,
    PROVIDER_URL: sandbox.url,
    PORT: '0',
    CONSOLE_PORT: '0',
    ...quick,
    ...settings,
  }
  const child = spawn(process.execPath, [...process.execArgv, join(import.meta.dirname, 'main.ts')], {
    env,
    stdio: ['ignore', 'pipe', 'inherit'],
  })
  process.on('exit', () => child.kill('SIGKILL'))
  for await (const line of createInterface(child.stdout)) {
    const url = /^Payments API +(\S+)/.exec(line)?.[1]
    if (url) return { url, child }
  }
  throw new Error('The service did not start')
}

async function killApi(): Promise<void> {
  if (service.child.kill('SIGKILL')) await once(service.child, 'exit')
}

let service = await startApi()
const [ours, theirs] = readCredentials(credentialsFile({ DATA_DIR })) as [Credentials, Credentials]
const client = new PaymentsClient(service.url, ours)

/** On the same port, where the provider sends its webhooks. */
async function restartApi(settings = {}): Promise<void> {
  await killApi()
  service = await startApi({ PORT: new URL(service.url).port, ...settings })
}

type Order = { readonly reference: string } & Record<string, unknown>
const payout = (reference: string, phoneNumber = '+57 300 123 4567', amount = 50_000): Order => ({
  phoneNumber,
  amount,
  reference,
})

async function calls(reference: string): Promise<{ operationId: string; paid: boolean }[]> {
  const book: { operationId: string; reference: string; paid: boolean }[] = await (
    await fetch(`${sandbox.url}/calls`)
  ).json()
  return book.filter((call) => call.reference === reference)
}

async function print(situation: string, answer: string, reference: string): Promise<void> {
  const made = await calls(reference)
  console.log(
    `  ${situation.padEnd(46)}${answer.padEnd(60)}provider: ${made.length} called, ${made.filter(({ paid }) => paid).length} paid`,
  )
}

/** One attempt, with no retry, so that each answer shows. */
async function show(
  situation: string,
  expected: number,
  key: string | undefined,
  order: Order,
  { path = PATHS.PAYOUT, as = client } = {},
): Promise<void> {
  const body = JSON.stringify(order)
  const headers = as.authHeaders('POST', path, body)
  if (key !== undefined) headers[path === PATHS.CHARGE ? 'Idempotency-Key' : 'X-Idempotency-Key'] = key
  const response = await fetch(service.url + path, { method: 'POST', headers, body })
  const { code, message = '', data, status } = await response.json()
  const replayed = response.headers.has('idempotent-replayed') && !message ? '(replayed)' : ''
  await print(
    situation,
    [response.status, code, data?.status ?? (typeof status === 'string' && status), !code && message, replayed]
      .filter(Boolean)
      .join(' '),
    order.reference,
  )
  if (response.status !== expected) throw new Error(`Expected ${expected}`)
}

async function until(holds: () => Promise<boolean>): Promise<void> {
  for (let tries = 0; !(await holds()); tries++) {
    if (tries === 300) throw new Error('The service did not get there in time')
    await sleep(50)
  }
}

async function withKeys<Result>(use: (keys: Keys) => Promise<Result>): Promise<Result> {
  const store = await openStore(`sqlite:${join(DATA_DIR, 'keys.db')}`)
  return use(createKeys({ store })).finally(() => store.close())
}

/** An operator erases a key's stored response. The key stays taken. */
async function erase(key: string): Promise<void> {
  await withKeys((keys) => keys.erase({ tenant: ours.id, key }, { by: 'the demo', reason: 'to show the answer' }))
}

async function colombia(): Promise<void> {
  console.log(`\nPOST ${PATHS.PAYOUT}`)
  await show('No key', 400, undefined, payout('A'))
  await show('A malformed key', 400, 'not a key!', payout('A'))
  await show('A new key', 201, 'order-A', payout('A'))
  await show('The same key and body', 200, 'order-A', payout('A'))
  await show('The same, with the fields reordered', 200, 'order-A', {
    reference: 'A',
    amount: 50_000,
    phoneNumber: '+57 300 123 4567',
  })
  await show('The same key, another amount', 422, 'order-A', payout('A', undefined, 99_000))
  await show('The same key, from another partner', 201, 'order-A', payout('theirs'), {
    as: new PaymentsClient(service.url, theirs),
  })

  const slow = show('…and the first one finishes', 201, 'order-B', payout('B', '3000000202'))
  await until(async () => (await calls('B')).length > 0)
  await show('A retry while the first is in flight', 409, 'order-B', payout('B', '3000000202'))
  await slow
  await erase('order-B')
  await show('A key that is taken, with nothing to return', 409, 'order-B', payout('B', '3000000202'))
  await show('The provider rejects', 422, 'order-D', payout('D', '3000000400'))
  await show('…which frees the key', 201, 'order-D', payout('D'))

  console.log('\nA provider that does not confirm')
  await show('It pays, and never answers', 504, 'order-E', payout('E', '3000000504'))
  await print('The balance meanwhile', JSON.stringify(await client.balance()), 'E')
  await show('…and a retry settles it', 200, 'order-E', payout('E', '3000000504'))
  await show('It fails without paying', 502, 'order-C', payout('C', '3000000503'))
  await show('…and a retry settles it', 409, 'order-C', payout('C', '3000000503'))
}

async function charges(): Promise<void> {
  console.log(`\nPOST ${PATHS.CHARGE}`)
  const [key, path, order] = [randomUUID(), PATHS.CHARGE, { amount: 202, currency: 'usd', reference: 'F' }]
  await show('A new key', 201, randomUUID(), { ...order, amount: 5000, reference: 'G' }, { path })
  const slow = show('A slow charge', 201, key, order, { path })
  await until(async () => (await calls('F')).length > 0)
  await Promise.all([slow, show('…and a duplicate, which waited for it', 201, key, order, { path })])
  await show('The same key, once it has finished', 201, key, order, { path })
}

async function retryingClient(): Promise<void> {
  console.log('\nThe retrying client')
  const order = { phoneNumber: '3000000500', amount: 70_000, reference: 'H', externalId: 'H' }
  const ended = await client.create('PAYOUT', order, { idempotencyKey: keyFor('payout', 'H') })
  await print(
    'The provider pays, then answers 500',
    ended.ending === 'answer' ? `an answer: ${ended.payment.status}, replayed: ${ended.replayed}` : ended.code,
    'H',
  )
}

async function killedHalfWay(): Promise<void> {
  console.log('\nA payout that is killed half-way')
  const events: { type: string; data: PaymentView }[] = []
  const partner = Fastify({ forceCloseConnections: true })
  partner.post<{ Body: (typeof events)[number] }>('/', async ({ body }) => ({ received: events.push(body) }))
  await client.setWebhook(await partner.listen({ host: '127.0.0.1', port: 0 }))

  const order = payout('I', '3000000504')
  const cut = show('', 201, 'order-I', order).catch(() => {})
  await until(async () => (await calls('I')).some(({ paid }) => paid))
  await print('The money is held, and the provider pays', JSON.stringify(await client.balance()), 'I')
  await Promise.all([killApi(), cut])
  await print('kill -9, before the service hears of it', 'no answer', 'I')

  await restartApi()
  await until(async () => events.length > 0)
  await print('A new process finishes it, with no retry', `webhook: ${events[0]?.type}`, 'I')
  await print('The balance', JSON.stringify(await client.balance()), 'I')
  await show('A retry, afterwards', 200, 'order-I', order)
  await partner.close()
}

async function payins(): Promise<void> {
  const path = PATHS.PAYIN_QR
  async function showKey(situation: string, state: string, reference: string): Promise<void> {
    const id = { tenant: ours.id, key: `order-${reference}` }
    await withKeys((keys) => until(async () => (await keys.get(id))?.state === state))
    const [transaction] = await client.transactions(reference)
    await print(situation, `key: ${state}, transaction: ${transaction?.status}`, reference)
  }
  async function approve(reference: string): Promise<string> {
    const [call] = await calls(reference)
    const response = await fetch(`${sandbox.url}/orders/${call?.operationId}/approve`, { method: 'POST' })
    return `the provider says: ${(await response.json()).state}`
  }

  console.log('\nA pay-in that waits through a restart')
  const paid = { amount: 30_000, reference: 'J' }
  await show('A QR code is made', 201, 'order-J', paid, { path })
  await restartApi({ PAYIN_EXPIRY_MS: '1500' })
  await showKey('After kill -9 and a restart, it still waits', 'waiting', 'J')
  await approve('J')
  await showKey('The payer pays', 'completed', 'J')
  await show('A retry, afterwards', 200, 'order-J', paid, { path })

  console.log('\nA pay-in that expires, here after 1.5 s')
  const unpaid = { amount: 40_000, reference: 'K' }
  await show('A QR code is made', 201, 'order-K', unpaid, { path })
  await showKey('Nobody pays, so it is voided', 'cancelled', 'K')
  await print('The payer comes too late', await approve('K'), 'K')
  await show('A retry, afterwards', 409, 'order-K', unpaid, { path })
}

try {
  await colombia()
  await charges()
  await retryingClient()
  await killedHalfWay()
  await payins()
  await reconcileStatement(sandbox.url, DATA_DIR)
} finally {
  await killApi()
  await sandbox.close()
  rmSync(DATA_DIR, { recursive: true })
}
