// Walks through each answer that the API can give, on a service of its own with throwaway data.
import { randomUUID } from 'node:crypto'
import { mkdtempSync, rmSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import { setTimeout as sleep } from 'node:timers/promises'
import { pino } from 'pino'
import { createGuard, openStore } from 'unavez'
import { keyFor } from 'unavez/client'
import { idempotent } from 'unavez/fetch'
import { PaymentsClient } from './client.js'
import { type Credentials, credentialsFile, readCredentials } from './credentials.js'
import { PATHS } from './paths.js'
import { startService } from './service.js'
import { readSettings } from './settings.js'

const DATA_DIR = mkdtempSync(join(tmpdir(), 'unavez-demo-'))
const quick = { PROVIDER_TIMEOUT_MS: '2500', SETTLE_DELAY_MS: '500', SWEEP_INTERVAL_MS: '200' }
const settings = readSettings({ DATA_DIR, PORT: '0', PROVIDER_PORT: '0', CONSOLE_PORT: '0', ...quick })
const silent = pino({ level: 'silent' })
const service = await startService(settings, silent)
const [ours, theirs] = readCredentials(credentialsFile(settings)) as [Credentials, Credentials]
const client = new PaymentsClient(service.url, ours)

type Order = { readonly reference: string } & Record<string, unknown>
const payout = (reference: string, phoneNumber = '+57 300 123 4567', amount = 50_000): Order => ({
  phoneNumber,
  amount,
  reference,
})

async function calls(reference: string): Promise<{ paid: boolean }[]> {
  const book: { reference: string; paid: boolean }[] = await (await fetch(`${service.providerUrl}/calls`)).json()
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
    `${response.status} ${code ?? `${data?.status ?? status} ${message}${replayed}`}`,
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

/** Leaves a key as a server that died before it wrote the transaction would: claimed, with no outcome. */
async function strand(key: string, order: Order): Promise<void> {
  const store = await openStore(`sqlite:${join(DATA_DIR, 'keys.db')}`)
  const guard = createGuard({ store, profile: 'colombia', logger: silent })
  const dying = idempotent(guard, { tenant: ours.id }, () => Promise.reject(new Error('died')))
  await dying(
    new Request(service.url + PATHS.PAYOUT, {
      method: 'POST',
      headers: { 'X-Idempotency-Key': key },
      body: JSON.stringify(order),
    }),
  ).catch(() => {})
  await guard.close()
  await store.close()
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
  await strand('order-C', payout('C'))
  await show('A key that is taken, with no transaction', 409, 'order-C', payout('C'))
  await show('The provider rejects', 422, 'order-D', payout('D', '3000000400'))
  await show('…which frees the key', 201, 'order-D', payout('D'))

  console.log('\nA timeout after payment')
  await show('The provider pays, and never answers', 504, 'order-E', payout('E', '3000000504'))
  await show('A retry', 200, 'order-E', payout('E', '3000000504'))
  await print('The balance meanwhile', JSON.stringify(await client.balance()), 'E')
  await until(async () => (await client.balance()).held === 0)
  await show('A retry, once it has settled by itself', 200, 'order-E', payout('E', '3000000504'))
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

try {
  await colombia()
  await charges()
  await retryingClient()
} finally {
  await service.close()
  rmSync(DATA_DIR, { recursive: true })
}
