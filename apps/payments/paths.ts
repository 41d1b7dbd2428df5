import type { PaymentType } from './tables.js'

/** The POSTs that move money. */
export const PATHS: Readonly<Record<PaymentType, string>> = {
  PAYIN_PUSH: '/v1/co/payin/push',
  PAYIN_QR: '/v1/co/payin/qr',
  BREB_PAYIN_QR: '/v1/co/breb/payin/qr',
  BREB_PAYIN_KEY: '/v1/co/breb/payin/key',
  PAYOUT: '/v1/co/payout/disburse',
  BREB_PAYOUT: '/v1/co/breb/payout',
  CHARGE: '/v1/charges',
}
