import type { Payment } from './tables.js'
import { type PaymentView, viewOf } from './views.js'

/** A response to a POST that moves money. A 2xx always means that the provider accepted. */
export interface Answer {
  readonly status: number
  readonly headers?: Record<string, string>
  readonly body: object
}

export const INSUFFICIENT_FUNDS: Answer = {
  status: 422,
  body: { code: 'INSUFFICIENT_FUNDS', message: 'The available balance is less than the amount.' },
}

export const IN_FLIGHT: Answer = {
  status: 409,
  headers: { 'retry-after': '1' },
  body: { code: 'IDEMPOTENCY_IN_FLIGHT', message: 'The payment is being closed. Retry with the same key.' },
}

export function replayed(answer: Answer): Answer {
  return { ...answer, headers: { 'idempotent-replayed': 'true' } }
}

export function created(payment: Payment): Answer {
  return { status: 201, body: success(payment, 'Transaction created') }
}

export function rejected(payment: Payment): Answer {
  if (payment.type === 'CHARGE') return notCharged(viewOf(payment), 'CARD_DECLINED', 'The charge was declined.')
  const message = 'The provider rejected the transaction.'
  return { status: 422, body: { code: 'PROVIDER_REJECTED', message, data: viewOf(payment) } }
}

export function unconfirmed(payment: Payment, hasAnswered = false): Answer {
  const [status, code] = hasAnswered ? [502, 'PROVIDER_ERROR'] : [504, 'PROVIDER_TIMEOUT']
  const message = 'The provider did not confirm, and may have paid. Retry with the same key, never a new one.'
  return { status, body: { code, message, data: viewOf(payment) } }
}

/** What a retry gets: what became of the payment that an earlier attempt made. */
export function answerToRetry(payment: Payment): Answer {
  if (payment.status === 'UNCONFIRMED') return unconfirmed(payment)
  if (payment.status === 'FAILED') return replayed(notPaid(viewOf(payment)))
  return replayed({ status: 200, body: success(payment, 'Transaction already exists (idempotent)') })
}

export function notPaid(payment: PaymentView): Answer {
  const message = 'The provider did not pay, and never will. This is final: to try again, use a new key.'
  if (payment.type === 'CHARGE') return notCharged(payment, 'CHARGE_FAILED', message)
  return { status: 409, body: { code: 'IDEMPOTENCY_CONFLICT', message, data: payment } }
}

function notCharged(payment: PaymentView, code: string, message: string): Answer {
  return { status: 402, body: { code, message, ...payment } }
}

/** A charge stands alone, and a Colombian transaction in an envelope. */
function success(payment: Payment, message: string): object {
  return payment.type === 'CHARGE' ? viewOf(payment) : { message, data: viewOf(payment) }
}
