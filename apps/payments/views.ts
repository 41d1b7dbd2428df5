import { z } from 'zod'
import { qrPayload } from './qr.js'
import { type Payment, STATUSES, TRANSACTION_TYPES } from './tables.js'

export const paymentView = z
  .object({
    id: z.string(),
    externalId: z.string(),
    idempotencyKey: z.string().optional(),
    type: z.enum([...TRANSACTION_TYPES, 'CHARGE']),
    status: z.enum(STATUSES),
    amount: z.int(),
    currency: z.string(),
    reference: z.string().optional(),
    phoneNumber: z.string().optional(),
    brebKey: z.string().optional(),
    qr: z.string().optional(),
    createdAt: z.iso.datetime(),
  })
  .meta({
    example: {
      id: 'txn_5f0c2a9be1d34c7a8b6e0d41',
      externalId: 'order-1',
      idempotencyKey: '550e8400-e29b-41d4-a716-446655440000',
      type: 'PAYOUT',
      status: 'COMPLETED',
      amount: 50_000,
      currency: 'COP',
      phoneNumber: '3001234567',
      createdAt: '2026-03-01T13:00:00.000Z',
    },
  })

export type PaymentView = z.infer<typeof paymentView>

export function viewOf(payment: Payment): PaymentView {
  const { id, type, status, amount, currency, breb_key } = payment
  const hasQr = type.endsWith('_QR') && breb_key !== null
  return {
    id,
    externalId: payment.external_id,
    idempotencyKey: payment.idempotency_key ?? undefined,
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
