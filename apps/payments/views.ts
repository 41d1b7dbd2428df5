import { z } from 'zod'
import { qrPayload } from './qr.js'
import type { Payment } from './tables.js'

export const paymentView = z.object({
  id: z.string(),
  externalId: z.string(),
  type: z.enum(['PAYIN_PUSH', 'PAYIN_QR', 'BREB_PAYIN_QR', 'BREB_PAYIN_KEY', 'PAYOUT', 'BREB_PAYOUT', 'CHARGE']),
  status: z.enum(['UNCONFIRMED', 'PENDING', 'COMPLETED', 'FAILED']),
  amount: z.int(),
  currency: z.string(),
  reference: z.string().optional(),
  phoneNumber: z.string().optional(),
  brebKey: z.string().optional(),
  qr: z.string().optional(),
  createdAt: z.iso.datetime(),
})

export type PaymentView = z.infer<typeof paymentView>

export function viewOf(payment: Payment): PaymentView {
  const { id, type, status, amount, currency, breb_key } = payment
  const hasQr = type.endsWith('_QR') && breb_key !== null
  return {
    id,
    externalId: payment.external_id,
    type,
    status,
    amount,
    currency,
    reference: payment.reference ?? undefined,
    phoneNumber: payment.phone_number ?? undefined,
    brebKey: (!hasQr && breb_key) || undefined,
    qr: hasQr ? qrPayload(breb_key, amount, payment.partner_id) : undefined,
    createdAt: new Date(payment.created_at).toISOString(),
  }
}

/** A charge stands alone, and a Colombian transaction in an envelope. */
export function bodyOf(payment: Payment, message = 'Transaction created'): object {
  return payment.type === 'CHARGE' ? viewOf(payment) : { message, data: viewOf(payment) }
}
