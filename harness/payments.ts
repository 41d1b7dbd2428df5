import { randomUUID } from 'node:crypto'
import { once } from 'node:events'
import { renameSync } from 'node:fs'
import { createServer } from 'node:http'
import type { AddressInfo } from 'node:net'
import { join } from 'node:path'
import { text } from 'node:stream/consumers'
import { build } from 'esbuild'
import { sql } from 'kysely'
import { Webhook } from 'standardwebhooks'
import type { PaymentsClient } from '../apps/payments/client.js'
import { type Credentials, readCredentials } from '../apps/payments/credentials.js'
import { openDatabase } from '../apps/payments/database.js'
import { isPayin, isPayout, LEDGER, type Payment, type Tables } from '../apps/payments/tables.js'
import type { PaymentView } from '../apps/payments/views.js'
import { freePort, Process, ROOT, Server } from './processes.js'

export interface BookLine {
  readonly operationId: string
  readonly reference: string
  readonly amount: number
  readonly paid: boolean
}

const compiled = new Map<string, Promise<string>>()

/** The app's own code as one file, which starts in less than half the time that it takes through tsx. */
async function compile(checkout: string): Promise<string> {
  const file = join(checkout, '.cache', 'payments.js')
  const draft = `${file}.${randomUUID()}`
  const entryPoints = [join(checkout, 'apps/payments/main.ts')]
  await build({ entryPoints, outfile: draft, bundle: true, packages: 'external', platform: 'node', format: 'esm' })
  // Other processes may be starting from that file, and the rename is atomic.
  renameSync(draft, file)
  return file
}

/** The payments API, in a process of its own. `cwd` is the checkout to run. */
export async function startPayments(env: Record<string, string>, cwd = ROOT): Promise<Server> {
  const port = Number(env.PORT ?? (await freePort()))
  const compiling = compiled.get(cwd) ?? compile(cwd)
  compiled.set(cwd, compiling)
  const main = await compiling
  return new Server(`http://127.0.0.1:${port}`, port, async () => {
    const all = { DATABASE_URL: '', REDIS_URL: '', PORT: `${port}`, PROVIDER_PORT: '0', CONSOLE_PORT: '0', ...env }
    const started = new Process(process.execPath, [main], { env: all, cwd })
    await started.printed(/Payments API/)
    return started
  }).start()
}

export function partnersIn(dataDir: string): [Credentials, Credentials] {
  return readCredentials(join(dataDir, 'credentials.json')) as [Credentials, Credentials]
}

export async function bookAt(providerUrl: string): Promise<BookLine[]> {
  return (await fetch(`${providerUrl}/calls`)).json()
}

interface Received {
  readonly id: string
  readonly type: string
  readonly data: PaymentView
  /** What the partner answered. */
  readonly status: number
}

export interface Partner {
  /** Every delivery whose signature was good, the refused ones included. */
  readonly received: Received[]
  /** The status for the next delivery. */
  answer: () => number | Promise<number>
  close(): void
}

/** A partner's server, which it sets as its webhook. */
export async function startPartner(client: PaymentsClient): Promise<Partner> {
  const server = createServer(async (req, res) => {
    try {
      const event = new Webhook(await secret).verify(await text(req), req.headers as Record<string, string>)
      const status = await partner.answer()
      partner.received.push({ ...(event as Received), id: `${req.headers['webhook-id']}`, status })
      res.writeHead(status).end()
    } catch {
      res.writeHead(401).end()
    }
  })
  const partner: Partner = { received: [], answer: () => 200, close: () => server.close().closeAllConnections() }
  await once(server.listen(0, '127.0.0.1'), 'listening')
  const secret = client.setWebhook(`http://127.0.0.1:${(server.address() as AddressInfo).port}/events`)
  await secret
  return partner
}

/** Each final status must have reached its own partner, under one id of its own, and nothing else may have. */
export function auditEvents(payments: readonly Payment[], partners: ReadonlyMap<string, Partner>): string[] {
  const problems: string[] = []
  const deliveries = new Map<string, Received[]>()
  const subjects = new Map<string, string>()
  for (const [partnerId, { received }] of partners) {
    for (const event of received) {
      const subject = `${partnerId} ${event.data.id}`
      deliveries.set(subject, [...(deliveries.get(subject) ?? []), event])
      if ((subjects.get(event.id) ?? subject) !== subject) problems.push(`${event.id} tells of two payments`)
      subjects.set(event.id, subject)
    }
  }
  for (const { id, partner_id, status } of payments) {
    if (!partners.has(partner_id) || (status !== 'COMPLETED' && status !== 'FAILED')) continue
    const events = deliveries.get(`${partner_id} ${id}`) ?? []
    deliveries.delete(`${partner_id} ${id}`)
    if (!events.some((event) => event.status === 200)) problems.push(`the partner has not heard of ${id}`)
    if (new Set(events.map((event) => event.id)).size > 1) problems.push(`${id} came under several ids`)
    if (events.some(({ type, data }) => type !== `transaction.${status.toLowerCase()}` || data.status !== status))
      problems.push(`${id} is ${status}, and an event said otherwise`)
  }
  return [...problems, ...Array.from(deliveries.keys(), (subject) => `${subject} has an event, and no final status`)]
}

/** Everything in which a settled ledger disagrees with itself or with the provider's book. */
export async function auditLedger(
  location: string,
  book: readonly BookLine[],
): Promise<{ problems: string[]; payments: Payment[] }> {
  const db = await openDatabase<Tables>(location, LEDGER)
  const payments = await db.query.selectFrom('payments').selectAll().execute()
  const partners = await db.query.selectFrom('partners').selectAll().execute()
  const total = sql<number>`cast(sum(amount) as bigint)`
  const unbalanced = await db.query
    .selectFrom('entries')
    .select('operation_id')
    .groupBy(['operation_id', 'step'])
    .having(total, '!=', 0)
    .execute()
  const accounts = await db.query
    .selectFrom('entries')
    .select(['account', total.as('sum')])
    .groupBy('account')
    .execute()
  await db.close()

  const problems = unbalanced.map(({ operation_id }) => `the entries of ${operation_id} do not sum to zero`)
  const lines = new Map<string, BookLine>()
  for (const line of book) {
    if (lines.has(line.operationId)) problems.push(`the provider was called twice for ${line.operationId}`)
    lines.set(line.operationId, line)
  }
  const moved = new Map<string, number>()
  for (const payment of payments) {
    const providerId = payment.provider_id ?? ''
    const line = lines.get(providerId)
    lines.delete(providerId)
    const paid = line?.paid === true
    if (
      payment.status === 'UNCONFIRMED' ||
      paid !== (payment.status === 'COMPLETED') ||
      (line && line.amount !== payment.amount)
    ) {
      problems.push(
        `${payment.operation_id} is ${payment.status} in the ledger, and ${JSON.stringify(line)} in the book`,
      )
    }
    const change = isPayout(payment) ? -payment.amount : isPayin(payment) ? payment.amount : 0
    if (paid) moved.set(payment.partner_id, (moved.get(payment.partner_id) ?? 0) + change)
  }
  for (const { operationId } of lines.values()) problems.push(`${operationId} is in the book and not in the ledger`)
  const sumOf = (account: string): number => accounts.find((row) => row.account === account)?.sum ?? 0
  for (const { id, available, held } of partners) {
    if (held !== 0 || sumOf(`held:COP:${id}`) !== 0) problems.push(`${id} still has money held`)
    if (available !== sumOf(`available:COP:${id}`)) problems.push(`the balance of ${id} is not the sum of its entries`)
    if (available !== 100_000_000 + (moved.get(id) ?? 0))
      problems.push(`the balance of ${id} does not follow from the book`)
  }
  return { problems, payments }
}
