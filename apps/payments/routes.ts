import type { FastifyInstance, FastifyRequest } from 'fastify'
import type { Guard, Operation } from 'unavez'
import { idempotent } from 'unavez/fastify'
import { z } from 'zod'
import { ApiError } from './api-error.js'
import { type Auth, rawBodyOf } from './auth.js'
import { check, label, orderSchemas, parseBody } from './bodies.js'
import { type Ledger, PAGE_SIZE } from './ledger.js'
import { describeGet, describePost, jsonSchema } from './openapi.js'
import { PATHS } from './paths.js'
import type { Payments } from './payments.js'
import type { Payment, PaymentType } from './tables.js'
import { paymentView, viewOf } from './views.js'

export interface Services {
  readonly auth: Auth
  readonly ledger: Ledger
  readonly payments: Payments
  readonly colombia: Guard
  readonly charges: Guard
  readonly brebLimit: number
}

const SUMMARIES: Record<PaymentType, string> = {
  PAYIN_PUSH: "Ask for a payment on the payer's phone",
  PAYIN_QR: 'Make a QR code to be paid',
  BREB_PAYIN_QR: 'Make a Bre-B QR code to be paid',
  BREB_PAYIN_KEY: 'Make a Bre-B key to be paid to',
  PAYOUT: 'Pay out to a mobile number',
  BREB_PAYOUT: 'Pay out to a Bre-B key',
  CHARGE: 'Make a charge',
}

export function addPosts(app: FastifyInstance, { auth, payments, colombia, charges, brebLimit }: Services): void {
  const schemas = orderSchemas(brebLimit)
  for (const [type, path] of Object.entries(PATHS) as [PaymentType, string][]) {
    const isCharge = type === 'CHARGE'
    const guard = isCharge ? charges : colombia
    const route = idempotent(
      guard,
      {
        tenant: (request) => request.partnerId,
        labels: (_request, { amount, currency = 'COP', reference, externalId }) => ({
          type,
          amount,
          currency,
          reference,
          externalId,
        }),
      },
      {
        schema: describePost(SUMMARIES[type], schemas[type], isCharge),
        preHandler: isCharge ? auth.byBearer : auth.bySignature,
        async handler(request, reply) {
          const operation = guard.operationOf(request)
          const order = beforeAnyEffect(() => parseBody(schemas[type], rawBodyOf(request)), operation)
          const { status, body } = await payments.create(type, order, operation)
          return reply.code(status).send(body)
        },
      },
    )
    app.post(path, route)
  }
}

/** A throw would hold the key, and the `cord` profile would store a 400. A corrected body must be able to use it. */
function beforeAnyEffect<T>(step: () => T, operation: Operation): T {
  try {
    return step()
  } catch (error) {
    operation.setOutcome('not-executed')
    throw error
  }
}

export function addGets(app: FastifyInstance, { auth, ledger }: Services): void {
  const signed = { preHandler: auth.bySignature }
  const find = async ({ partnerId }: FastifyRequest, id: string, isCharge: boolean): Promise<Payment> => {
    const payment = /^\w+$/.test(id) ? await ledger.byId(partnerId, id) : undefined
    if (payment && (payment.type === 'CHARGE') === isCharge) return payment
    throw new ApiError(404, 'NOT_FOUND', `You have no ${isCharge ? 'charge' : 'transaction'} with this id.`)
  }

  const balance = z.object({ data: z.object({ available: z.int(), held: z.int() }) })
  app.get(
    '/v1/co/balance',
    { ...signed, schema: describeGet('Read your balance, in pesos', balance) },
    async (request) => ({
      data: await ledger.balance(request.partnerId),
    }),
  )

  const search = z.object({ externalId: label, after: label.optional() })
  const page = z.object({
    data: z.array(paymentView),
    next: z.string().optional().describe('Send it as `after` for older ones.'),
  })
  const schema = {
    ...describeGet('Find transactions by your own id, newest first', page),
    querystring: jsonSchema(search),
  }
  app.get('/v1/co/transactions', { ...signed, schema }, async (request) => {
    const { externalId, after } = check(search, request.query)
    const found = await ledger.byExternalId(
      request.partnerId,
      externalId,
      after ? await find(request, after, false) : undefined,
    )
    return {
      data: found.slice(0, PAGE_SIZE).map(viewOf),
      next: found.length > PAGE_SIZE ? found[PAGE_SIZE - 1]?.id : undefined,
    }
  })

  app.get<{ Params: { id: string } }>(
    '/v1/co/transactions/:id',
    { ...signed, schema: describeGet('Read a transaction', z.object({ data: paymentView })) },
    async (request) => ({ data: viewOf(await find(request, request.params.id, false)) }),
  )
  app.get<{ Params: { id: string } }>(
    '/v1/charges/:id',
    { preHandler: auth.byBearer, schema: describeGet('Read a charge', paymentView, true) },
    async (request) => viewOf(await find(request, request.params.id, true)),
  )
}
