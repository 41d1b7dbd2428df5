import type { FastifyInstance } from 'fastify'
import type { Guard, Operation } from 'unavez'
import { idempotent } from 'unavez/fastify'
import { type Auth, rawBodyOf } from './auth.js'
import { orderSchemas, parseBody } from './bodies.js'
import { type Description, describePayment } from './openapi.js'
import { PATHS } from './paths.js'
import type { Payments } from './payments.js'
import type { PaymentType } from './tables.js'

export interface Services {
  readonly auth: Auth
  readonly payments: Payments
  readonly colombia: Guard
  readonly charges: Guard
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
        schema: describePayment(app, DESCRIPTIONS[type], schemas[type], isCharge),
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
