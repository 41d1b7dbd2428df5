import type { Schema } from './database.js'

export type PaymentType =
  'PAYIN_PUSH' | 'PAYIN_QR' | 'BREB_PAYIN_QR' | 'BREB_PAYIN_KEY' | 'PAYOUT' | 'BREB_PAYOUT' | 'CHARGE'

/** Every payment starts `UNCONFIRMED`, which is the truth if the process dies while it calls the provider. */
export type Status = 'UNCONFIRMED' | 'PENDING' | 'COMPLETED' | 'FAILED'

export interface Payment {
  id: string
  operation_id: string
  partner_id: string
  type: PaymentType
  status: Status
  amount: number
  currency: string
  external_id: string
  reference: string | null
  phone_number: string | null
  breb_key: string | null
  created_at: number
}

export interface Tables {
  /** `available` and `held` are the sums of the partner's entries, kept here for the check that stops an overdraft. */
  partners: { id: string; public_key: string; secret_key_hash: string; available: number; held: number }
  payments: Payment
  /** The entries of one step sum to zero. */
  entries: { operation_id: string; step: string; account: string; amount: number }
  nonces: { partner_id: string; nonce: string; key_hash: string; expires_at: number }
  service_secrets: { name: string; value: string }
}

export const LEDGER: Schema = {
  name: 'ledger',
  migrations: [
    [
      `create table partners (
        id text primary key, public_key text not null, secret_key_hash text not null unique,
        available bigint not null check (available >= 0), held bigint not null check (held >= 0))`,
      `create table payments (
        id text primary key, operation_id text not null unique, partner_id text not null, type text not null,
        status text not null, amount bigint not null check (amount > 0), currency text not null,
        external_id text not null, reference text, phone_number text, breb_key text, created_at bigint not null)`,
      'create index payments_by_external_id on payments (partner_id, external_id, created_at, id)',
      "create index payments_unconfirmed on payments (id) where status = 'UNCONFIRMED'",
      `create table entries (
        operation_id text not null, step text not null, account text not null, amount bigint not null,
        primary key (operation_id, step, account))`,
      `create table nonces (
        partner_id text not null, nonce text not null, key_hash text not null, expires_at bigint not null,
        primary key (partner_id, nonce))`,
      'create index nonces_by_expiry on nonces (expires_at)',
      'create table service_secrets (name text primary key, value text not null)',
    ],
  ],
}

export function isPayout({ type }: Pick<Payment, 'type'>): boolean {
  return type === 'PAYOUT' || type === 'BREB_PAYOUT'
}

export function isPayin({ type }: Pick<Payment, 'type'>): boolean {
  return type.includes('PAYIN')
}
