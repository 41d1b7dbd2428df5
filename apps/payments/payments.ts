import { hash } from 'node:crypto'
import type { KeyInfo, Keys, Logger, Operation, Verdict } from 'unavez'
import { type Answer, answerToRetry, created, INSUFFICIENT_FUNDS, rejected, unconfirmed } from './answers.js'
import type { Order } from './bodies.js'
import type { Ledger } from './ledger.js'
import { type Draft, draftOf, type Pay } from './pay.js'
import { isPayin, type Payment, type PaymentType, workTenantOf } from './tables.js'

/** Joins a request's key to the operation that pays for it, which has the request's operation id as its own key. */
export class Payments {
  constructor(
    private readonly ledger: Ledger,
    private readonly pay: Pay,
    private readonly keys: Keys,
    private readonly log: Logger,
  ) {}

  /** This can be repeated. The order is read only for a new payment, so that no later rule can refuse one that exists. */
  async create(type: PaymentType, readOrder: () => Order, operation: Operation): Promise<Answer> {
    const earlier = await this.ledger.byOperation(operation.id)
    if (earlier && earlier.status !== 'UNCONFIRMED') return finalAnswer(earlier, operation)

    const draft = earlier ? draftOf(earlier) : draftFor(type, readOrder(), operation)
    const [result] = await Promise.allSettled([this.pay(operation.id, draft, callOptions(draft))])
    const value = result.status === 'fulfilled' ? result.value : undefined
    const error = result.status === 'rejected' ? result.reason : undefined
    if (value === 'insufficient-funds') return INSUFFICIENT_FUNDS

    const payment = await this.ledger.byOperation(operation.id)
    if (!payment) throw new Error('The payment was not opened, and may yet be', { cause: error })
    if (payment.status === 'UNCONFIRMED') {
      this.log.warn(
        { operationId: operation.id, providerId: payment.provider_id, cause: error?.message },
        'payment not confirmed',
      )
      return earlier ? answerToRetry(payment) : unconfirmed(payment, error)
    }
    if (!earlier && payment.status !== 'FAILED') return created(payment)
    if (!earlier && value === 'rejected') return rejected(payment)
    return finalAnswer(payment, operation)
  }

  /** Answers a retry of an unknown key that is not repeatable, because version 0.1.0 claimed it. */
  readonly lookup = async ({ operationId }: KeyInfo): Promise<Answer | undefined> => {
    const payment = await this.ledger.byOperation(operationId)
    return payment && answerToRetry(payment)
  }

  /** Settles the key of a request that nobody retries. The operation settles the money, and the key follows the ledger. */
  readonly reconcile = async ({ operationId }: KeyInfo): Promise<(Verdict & { reason: string }) | undefined> => {
    const payment = await this.ledger.byOperation(operationId)
    // A straggler could still write it, but a retry would bring the same operation id, which the ledger takes once.
    if (!payment)
      return { outcome: 'not-executed', reason: 'The ledger has no payment, so the provider was not called.' }
    if (payment.status === 'UNCONFIRMED') return undefined
    return {
      outcome: 'executed',
      response: answerToRetry(payment),
      reason: `The ledger has the payment as ${payment.status}.`,
    }
  }

  /** Has a payment voided that may have no operation to finish it. A second operation never sends, so it does no harm. */
  adopt(payment: Payment): Promise<void> {
    const draft = draftOf(payment)
    return this.pay.start(adoptionKeyOf(payment), draft, callOptions(draft))
  }

  /**
   * Version 0.2.0 sent an order under its request's id, and never under a step's. So its step in doubt would have a
   * person ask about an id that the provider never got. Once that step is settled, the operation asks by the right id.
   */
  async settleOldStep(payment: Payment): Promise<void> {
    if (payment.provider_id !== payment.operation_id) return
    const reason = `Not confirmed. The provider knows this payment as ${payment.provider_id}, and is asked about that id.`
    for (const key of [payment.operation_id, adoptionKeyOf(payment)]) {
      const id = { tenant: workTenantOf(payment.partner_id), key }
      const step = (await this.keys.get(id))?.stepInDoubt
      if (step !== 'provider' && step !== 'void') continue
      await this.keys.resolve(
        id,
        { outcome: 'executed', value: 'unconfirmed' },
        { step, by: 'the payments API', reason },
      )
    }
  }
}

function adoptionKeyOf({ operation_id }: Payment): string {
  return `${operation_id}:adopted`
}

/** The profile would take a 409 for a doubt, and this one is final. */
function finalAnswer(payment: Payment, operation: Operation): Answer {
  operation.setOutcome('executed')
  return answerToRetry(payment)
}

function callOptions({ partner_id, idempotency_key, type, amount, currency, external_id }: Draft) {
  return {
    tenant: workTenantOf(partner_id),
    labels: { type, amount, currency, externalId: external_id, idempotencyKey: idempotency_key },
  }
}

/** Nothing in it is random, because each attempt must bring the operation the same input. */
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
