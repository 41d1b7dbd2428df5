import type { FastifyInstance } from 'fastify'
import type { Guard, Operation } from 'unavez'
import { idempotent } from 'unavez/fastify'
import type { Answer } from './answers.js'
import { ApiError } from './api-error.js'
import { type Auth, rawBodyOf } from './auth.js'
import { orderSchemas, parseBody } from './bodies.js'
import { type Description, describePayment } from './openapi.js'
import { PATHS } from './paths.js'
import type { Payments } from './payments.js'
import type { PaymentType } from './tables.js'
import { correctOldReplay } from './upgrade.js'

interface Guarded {
  readonly guard: Guard
  readonly payments: Payments
}

interface Services {
  readonly auth: Auth
  readonly transactions: Guarded
  readonly charges: Guarded
  readonly brebLimit: number
}

const DESCRIPTIONS: Record<PaymentType, Description> = {
  PAYIN_PUSH: { operationId: 'createPushPayin', summary: "Ask for a payment on the payer's phone" },
  PAYIN_QR: { operationId: 'createQrPayin', summary: 'Make a QR code to be paid' },
  BREB_PAYIN_QR: { operationId: 'createBrebQrPayin', summary: 'Make a Bre-B QR code to be paid' },
  BREB_PAYIN_KEY: { operationId: 'createBrebKeyPayin', summary: 'Make a Bre-B key to be paid to' },
  PAYOUT: { operationId: 'createPayout', summary: 'Pay out to a mobile number' },
  BREB_PAYOUT: { operationId: 'createBrebPayout', summary: 'Pay out to a Bre-B key' },
  CHARGE: { operationId: 'createCharge', summary: 'Make a charge' },
}

export function addPosts(app: FastifyInstance, { auth, transactions, charges, brebLimit }: Services): void {
  const schemas = orderSchemas(brebLimit)
  for (const [type, path] of Object.entries(PATHS) as [PaymentType, string][]) {
    const isCharge = type === 'CHARGE'
    const { guard, payments } = isCharge ? charges : transactions
    const route = idempotent(
      guard,
      {
        tenant: (request) => request.partnerId,
        resumable: true,
        labels: (_request, { amount, currency = 'COP', reference, externalId }) => ({
          type,
          amount,
          currency,
          reference,
          externalId,
        }),
      },
      {
        schema: describePayment(app, DESCRIPTIONS[type], schemas[type], type),
        preHandler: isCharge ? auth.byBearer : auth.bySignature,
        async handler(request, reply) {
          const operation = guard.operationOf(request)
          const readOrder = () => parseBody(schemas[type], rawBodyOf(request))
          const {
            status,
            headers = {},
            body,
          } = await payments.create(type, readOrder, operation).catch((error) => refuseBody(error, operation))
          return reply.code(status).headers(headers).send(body)
        },
      },
    )
    app.post(path, { ...route, onSend: [route.onSend ?? [], correctOldReplay].flat() })
  }
}

/** The `cord` profile would store a 400, and a corrected body must be able to use the key. */
function refuseBody(error: unknown, operation: Operation): Answer {
  if (!(error instanceof ApiError)) throw error
  operation.setOutcome('not-executed')
  return { status: error.status, body: error.body }
}
