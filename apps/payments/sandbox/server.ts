import { setTimeout as sleep } from 'node:timers/promises'
import Fastify from 'fastify'
import { z } from 'zod'
import type { ProviderOrder } from '../provider.js'
import { repeat } from '../repeat.js'
import { signWebhook } from '../signatures.js'
import { Book, type Bookkeeping, type Call, idsOf } from './book.js'
import { statementOf } from './statement.js'

interface SandboxOptions {
  readonly port: number
  /** A file, a PostgreSQL URL, or a book that is open already. */
  readonly book: string | Bookkeeping
  readonly webhookSecret: string
}

const orderSchema = z.object({
  operationId: z.string(),
  requestId: z.string().optional(),
  kind: z.enum(['payout', 'payin', 'charge']),
  amount: z.int(),
  currency: z.string(),
  reference: z.string(),
  party: z.string().nullable(),
  webhookUrl: z.string(),
})

/** 400 rejects; 500 pays and fails; 503 fails without paying; 504 pays and never answers; 202 pays after 2 s. */
function steeringOf({ kind, amount, party, reference }: ProviderOrder): number | undefined {
  // A QR or key pay-in has no phone number, so its reference steers it.
  const spelled = kind === 'charge' ? `3000000${amount}` : party?.startsWith('@UV') ? reference : party
  return [400, 500, 503, 504, 202].find((code) => spelled === `3000000${code}`)
}

/** A payment provider that moves no money, and can be told to misbehave. */
export async function startSandbox(options: SandboxOptions): Promise<{ url: string; close(): Promise<void> }> {
  const book = typeof options.book === 'string' ? await Book.open(options.book) : options.book
  const app = Fastify({ forceCloseConnections: true })
  const VOIDED = { state: 'voided' }

  async function deliver(call: Call): Promise<void> {
    if (!call.webhook_url) return
    const body = JSON.stringify({
      id: `evt_${call.id}`,
      type: 'payin.paid',
      operationId: call.operation_id,
      amount: call.amount,
    })
    const headers = {
      'content-type': 'application/json',
      'x-provider-signature': signWebhook(options.webhookSecret, body),
    }
    const response = await fetch(call.webhook_url, {
      method: 'POST',
      headers,
      body,
      signal: AbortSignal.timeout(5000),
    }).catch(() => undefined)
    await response?.body?.cancel()
    if (response?.ok) await book.delivered(call)
  }

  app.post('/orders', async (request, reply) => {
    const { data: order } = orderSchema.safeParse(request.body)
    if (!order) return reply.code(400).send({ state: 'malformed' })
    const steering = steeringOf(order)
    const turnedAway = steering === 400 || steering === 503
    const call = await book.receive(order, !turnedAway)
    if (turnedAway) return reply.code(steering).send({ state: 'refused' })
    if (order.kind === 'payin' && !steering) {
      const voided = await Promise.all(idsOf(call).map((id) => book.isVoided(id)))
      return voided.includes(true) ? reply.code(410).send(VOIDED) : { state: 'pending', id: call.id }
    }
    if (steering === 202) await sleep(2000)
    if (!(await book.pay(call))) return reply.code(410).send(VOIDED)
    // The webhook is sent first, so that it arrives before the answer does.
    if (steering === 202) await deliver(call)
    if (steering === 504) return reply.hijack()
    return steering === 500 ? reply.code(500).send({ state: 'error' }) : { state: 'paid', id: call.id }
  })

  type ByOperation = { Params: { operationId: string } }
  app.post<ByOperation>('/orders/:operationId/void', async ({ params }) => {
    const state = await book.void(params.operationId)
    const calls = state === 'paid' ? await book.calls(params.operationId) : []
    return { state, id: calls.find(({ paid }) => paid)?.id }
  })

  /** The payer's approval of a pay-in. */
  app.post<ByOperation>('/orders/:operationId/approve', async ({ params }, reply) => {
    const call = (await book.calls(params.operationId)).find(
      ({ kind, paid, webhook_url }) => kind === 'payin' && (paid || webhook_url),
    )
    if (!call) return reply.code(404).send({ state: 'no-such-payin' })
    if (!(await book.pay(call))) return reply.code(410).send(VOIDED)
    await deliver(call)
    return { state: 'paid' }
  })

  app.get('/calls', async () =>
    (await book.calls()).map(({ operation_id, request_id, reference, amount, paid }) => ({
      operationId: operation_id,
      requestId: request_id,
      reference,
      amount,
      paid: paid === 1,
    })),
  )

  app.get('/statement', async (_request, reply) => reply.type('text/csv').send(statementOf(await book.calls())))

  const url = await app.listen({ port: options.port, host: '127.0.0.1' })
  const redeliver = async (stopping: AbortSignal): Promise<void> => {
    for (const call of await book.undelivered()) if (!stopping.aborted) await deliver(call)
  }
  const stop = repeat(1000, redeliver, () => {})
  return {
    url,
    async close() {
      await Promise.all([app.close(), stop()])
      await book.close()
    },
  }
}
