import { hash } from 'node:crypto'
import type { DefinedOperation, KeyInfo, Keys, Logger, Operation } from 'unavez'
import {
  type Answer,
  answerToRetry,
  created,
  IN_FLIGHT,
  INSUFFICIENT_FUNDS,
  rejected,
  replayed,
  unconfirmed,
} from './answers.js'
import { ApiError } from './api-error.js'
import type { Order } from './bodies.js'
import type { Ledger } from './ledger.js'
import { DECLINED, PAYER, type Pay } from './pay.js'
import type { Reply } from './provider.js'
import { type Draft, isPayin, type Payment, type PaymentType, workTenantOf } from './tables.js'

interface Operations {
  readonly pay: Pay
  readonly voidIt: DefinedOperation<string, Reply>
}

/** What a request, the provider's webhook and the ledger's upkeep ask of a payment's operation. */
export class Payments {
  constructor(
    private readonly ledger: Ledger,
    private readonly operations: Operations,
    private readonly keys: Keys,
    private readonly log: Logger,
  ) {}

  /** The order is read only for a new payment, so that no later rule can refuse one that exists. */
  async create(type: PaymentType, readOrder: () => Order, operation: Operation): Promise<Answer> {
    const earlier = await this.ledger.byOperation(operation.id)
    const draft = earlier ?? draftFor(type, readOrder(), operation)
    const { state, value, reason, started } = await operation.handOver(this.operations.pay, draft)
    const isFirst = started && !earlier

    const payment = await this.ledger.byOperation(operation.id)
    if (!payment && state === 'released') return INSUFFICIENT_FUNDS
    if (!payment && state === 'cancelled') throw new ApiError(409, 'IDEMPOTENCY_CONFLICT', 'This key was cancelled.')
    if (!payment) throw new Error('The payment was not opened, and may yet be')
    if (payment.status === 'UNCONFIRMED') return this.notConfirmed(payment, isFirst)
    if (payment.status === 'FAILED') {
      if (state === 'released' || reason === DECLINED) return isFirst ? rejected(payment) : replayed(rejected(payment))
      // Until the key has ended, a rejection may yet free it, so no failure is final.
      return state === 'cancelled' ? answerToRetry(payment) : IN_FLIGHT
    }
    if (isFirst) return created(payment)
    // A duplicate that waited may get here before the first request's answer is stored, and must get the same.
    return value?.state === 'accepted' ? replayed(created(payment)) : answerToRetry(payment)
  }

  /** Books a pay-in that the provider says was paid, whatever has become of its operation. This can be repeated. */
  async credit(payment: Payment, providerId: string): Promise<void> {
    const operationId = payment.operation_id
    // An operation that has yet to come to its wait finds the payment booked, and needs no signal.
    const status = await this.ledger.advance(operationId, 'COMPLETED', ['UNCONFIRMED'])
    if (status === 'COMPLETED') return

    // The signal comes first, so that a crash loses neither. If it is late, its key is listed as contradicted.
    const { pay, voidIt } = this.operations
    const own = await this.keyOf(payment)
    if (own) await pay.signal(own.key, PAYER, true, { tenant: own.tenant, id: providerId })
    else if (status === 'FAILED')
      await voidIt.signal(voidKeyOf(payment), PAYER, true, { tenant: workTenantOf(payment.partner_id) })

    if ((await this.ledger.advance(operationId, 'COMPLETED')) === 'COMPLETED') return
    await this.ledger.advance(operationId, 'COMPLETED', ['FAILED'])
    this.log.error({ operationId, providerId }, 'a pay-in that had failed was paid after all, and is credited')
  }

  /** Has an overdue payment voided, unless its own operation is still going to end it. */
  async adopt(payment: Payment): Promise<void> {
    const own = await this.keyOf(payment)
    if (own?.state === 'running' || own?.resumesAt !== undefined) return
    const { operation_id, partner_id, idempotency_key, type, amount, currency, external_id } = payment
    await this.operations.voidIt.start(voidKeyOf(payment), operation_id, {
      tenant: workTenantOf(partner_id),
      labels: { type, amount, currency, externalId: external_id, idempotencyKey: idempotency_key },
    })
  }

  private async notConfirmed(payment: Payment, isFirst: boolean): Promise<Answer> {
    const cause = (await this.keyOf(payment).catch(() => undefined))?.error?.name
    this.log.warn(
      { operationId: payment.operation_id, providerId: payment.provider_id, cause },
      'payment not confirmed',
    )
    return unconfirmed(payment, isFirst && cause === 'ProviderError')
  }

  /** The key under which `pay` ran for this payment. Undefined if it was lost, or is an earlier version's. */
  private async keyOf({ partner_id, idempotency_key, operation_id }: Payment): Promise<KeyInfo | undefined> {
    const key = idempotency_key === null ? undefined : await this.keys.get({ tenant: partner_id, key: idempotency_key })
    const run = key && [key, ...key.earlierRuns].find(({ operationId }) => operationId === operation_id)
    return run?.steps.length ? key : undefined
  }
}

function voidKeyOf({ operation_id }: Payment): string {
  return `${operation_id}:void`
}

function draftFor(type: PaymentType, order: Order, { id, tenant, key }: Operation): Draft {
  const needsOwnKey = isPayin({ type }) && type !== 'PAYIN_PUSH'
  return {
    operation_id: id,
    partner_id: tenant,
    idempotency_key: key,
    type,
    amount: order.amount,
    currency: order.currency ?? 'COP',
    external_id: order.externalId ?? order.reference ?? key,
    reference: order.reference ?? null,
    phone_number: order.phoneNumber ?? null,
    breb_key: needsOwnKey ? `@UV${hash('sha256', id).slice(0, 16).toUpperCase()}` : (order.brebKey ?? null),
  }
}
