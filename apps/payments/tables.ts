import type { Schema } from './database.js'

export const TRANSACTION_TYPES = [
  'PAYIN_PUSH',
  'PAYIN_QR',
  'BREB_PAYIN_QR',
  'BREB_PAYIN_KEY',
  'PAYOUT',
  'BREB_PAYOUT',
] as const

/** A payment is a Colombian transaction or a charge. */
export type PaymentType = (typeof TRANSACTION_TYPES)[number] | 'CHARGE'

/** Every payment starts `UNCONFIRMED`, which is the truth if the process dies while it calls the provider. */
export const STATUSES = ['UNCONFIRMED', 'PENDING', 'COMPLETED', 'FAILED'] as const

export type Status = (typeof STATUSES)[number]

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
  /** Null only for a payment from version 1 of the ledger whose key had gone by the upgrade. */
  idempotency_key: string | null
  /** The id under which the provider has the order. Null until it is sent or voided. */
  provider_id: string | null
}

/** What is known of a payment before the ledger has it. */
export type Draft = Omit<Payment, 'id' | 'status' | 'created_at' | 'provider_id'>

/** A final status that its partner has yet to hear of. The row is removed when the delivery ends. */
interface PaymentEvent {
  id: string
  partner_id: string
  operation_id: string
  created_at: number
  /** When to make sure that its delivery has been started. */
  due_at: number
}

export interface Tables {
  /** `available` and `held` are the sums of the partner's entries, kept here for the check that stops an overdraft. */
  partners: { id: string; public_key: string; secret_key_hash: string; available: number; held: number }
  payments: Payment
  /** The entries of one step sum to zero. */
  entries: { operation_id: string; step: string; account: string; amount: number }
  nonces: { partner_id: string; nonce: string; key_hash: string; expires_at: number }
  service_secrets: { name: string; value: string }
  webhooks: { partner_id: string; url: string; secret: string }
  events: PaymentEvent
  /** The identity of the store that has each kind of payment's idempotency keys. */
  key_stores: { kind: 'transactions' | 'charges'; store_id: string; bound_at: number }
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
    [
      'alter table payments add column idempotency_key text',
      'create index payments_by_key on payments (partner_id, idempotency_key, created_at, id)',
      'create index payments_by_type on payments (partner_id, type, created_at, id)',
      'create index payments_by_type_and_status on payments (partner_id, type, status, created_at, id)',
      "create index transactions_by_time on payments (partner_id, created_at, id) where type <> 'CHARGE'",
      "create index transactions_by_status on payments (partner_id, status, created_at, id) where type <> 'CHARGE'",
      'create table webhooks (partner_id text primary key, url text not null, secret text not null)',
      `create table events (
        id text primary key, partner_id text not null, operation_id text not null,
        created_at bigint not null, due_at bigint not null)`,
      'create index events_by_due_time on events (due_at)',
      'create table key_stores (kind text primary key, store_id text not null, bound_at bigint not null)',
    ],
    [
      'alter table payments add column provider_id text',
      // Until now an order was sent under its operation id.
      'update payments set provider_id = operation_id',
      'create unique index payments_by_provider_id on payments (provider_id)',
      'drop index payments_unconfirmed',
      "create index payments_unconfirmed on payments (created_at, id) where status = 'UNCONFIRMED'",
      "create index payments_pending on payments (created_at, id) where status = 'PENDING'",
    ],
  ],
}

export function isPayout({ type }: Pick<Payment, 'type'>): boolean {
  return type === 'PAYOUT' || type === 'BREB_PAYOUT'
}

export function isPayin({ type }: Pick<Payment, 'type'>): boolean {
  return type.includes('PAYIN')
}

/** The tenant of the background work for a partner. It is not the partner's own, whose keys the partner chooses. */
export function workTenantOf(partnerId: string): string {
  return `work:${partnerId}`
}
