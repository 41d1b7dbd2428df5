import type { FastifyInstance } from 'fastify'
import { OnceError } from 'unavez'
import { z } from 'zod'
import { ApiError } from './api-error.js'
import { rawBodyOf } from './auth.js'
import { label, parseBody } from './bodies.js'
import type { Ledger } from './ledger.js'
import type { Payments } from './payments.js'
import { isSignedWebhook } from './signatures.js'
import { isPayin } from './tables.js'

export const PROVIDER_WEBHOOK_PATH = '/webhooks/provider'

const paidEvent = z.object({ id: label, type: z.literal('payin.paid'), operationId: z.uuid(), amount: z.int() })

export function addProviderWebhook(app: FastifyInstance, payments: Payments, ledger: Ledger, secret: string): void {
  app.post(PROVIDER_WEBHOOK_PATH, { schema: { hide: true } }, async (request) => {
    const body = rawBodyOf(request)
    if (!isSignedWebhook(secret, body, request.headers['x-provider-signature']?.toString() ?? '')) {
      throw new ApiError(401, 'INVALID_SIGNATURE', 'The webhook is not signed by the provider, or is too old.')
    }
    const event = parseBody(paidEvent, body)
    const payment = await ledger.byProviderId(event.operationId)
    if (!payment || !isPayin(payment) || payment.amount !== event.amount) {
      request.log.error(
        { providerId: event.operationId },
        'the provider reports a pay-in that the ledger does not expect',
      )
      throw new ApiError(422, 'UNEXPECTED_PAYIN', 'No pay-in has this operation id and amount.')
    }
    try {
      await payments.credit(payment, event.operationId)
      return { id: payment.id, status: 'COMPLETED' }
    } catch (error) {
      // Any refusal makes the provider deliver it again.
      throw error instanceof OnceError ? new ApiError(409, error.code, error.message) : error
    }
  })
}
