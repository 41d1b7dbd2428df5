import { randomBytes } from 'node:crypto'
import type { KeyInfo, Logger, Operation, ResponseInput, Verdict } from 'unavez'
import type { Order } from './bodies.js'
import type { Ledger } from './ledger.js'
import type { Provider } from './provider.js'
import { isPayin, isPayout, type Payment, type PaymentType } from './tables.js'
import { bodyOf, viewOf } from './views.js'

/** Moves money, and finds out afterwards what became of a payment that was left unconfirmed. */
export class Payments {
  /** Set once the server listens. */
  webhookUrl = ''

  /** `settleAfterMs` only spares payments that are still under way. Voiding is safe at any time. */
  constructor(
    private readonly ledger: Ledger,
    private readonly provider: Provider,
    private readonly settleAfterMs: number,
    private readonly log: Logger,
  ) {}

  async create(type: PaymentType, order: Order, operation: Operation): Promise<ResponseInput> {
    const payment = paymentFor(type, order, operation)
    const opened = await this.ledger.open(payment)
    if (opened === 'insufficient-funds') {
      return {
        status: 422,
        body: { code: 'INSUFFICIENT_FUNDS', message: 'The available balance is less than the amount.' },
      }
    }
    if (opened === 'exists') {
      // A verdict freed the key, but its earlier attempt got this far. Only that one may call the provider.
      const earlier = await this.ledger.byOperation(operation.id)
      if (!earlier || earlier.status === 'UNCONFIRMED') operation.setOutcome('unknown')
      return asItStands(earlier ?? payment)
    }

    const answer = await this.provider.send({
      operationId: operation.id,
      kind: isPayout(payment) ? 'payout' : isPayin(payment) ? 'payin' : 'charge',
      amount: payment.amount,
      currency: payment.currency,
      reference: payment.reference ?? payment.external_id,
      party: payment.phone_number ?? payment.breb_key,
      webhookUrl: this.webhookUrl,
    })
    if (answer === 'accepted') {
      return {
        status: 201,
        body: bodyOf(await this.ledger.advance(operation.id, isPayin(payment) ? 'PENDING' : 'COMPLETED')),
      }
    }
    if (answer === 'voided') return asItStands(await this.ledger.advance(operation.id, 'FAILED'))
    if (answer === 'rejected') {
      const failed = viewOf(await this.ledger.advance(operation.id, 'FAILED'))
      if (type === 'CHARGE')
        return { status: 402, body: { code: 'CARD_DECLINED', message: 'The charge was declined.', ...failed } }
      return {
        status: 422,
        body: { code: 'PROVIDER_REJECTED', message: 'The provider rejected the transaction.', data: failed },
      }
    }
    const [status, code] = answer === 'timed-out' ? [504, 'PROVIDER_TIMEOUT'] : [502, 'PROVIDER_ERROR']
    const message = 'The provider did not confirm, and may have paid. Retry with the same key, never a new one.'
    return { status, body: { code, message, data: viewOf(payment) } }
  }

  /** What a retry of an unknown key gets meanwhile. */
  readonly lookup = async ({ operationId }: KeyInfo): Promise<ResponseInput | undefined> => {
    const payment = await this.ledger.byOperation(operationId)
    return payment && asItStands(payment)
  }

  /** The ledger's own sweep settles the money. The key follows it. */
  readonly reconcile = async ({ operationId }: KeyInfo): Promise<(Verdict & { reason: string }) | undefined> => {
    const payment = await this.ledger.byOperation(operationId)
    // A straggler could still write it, but the retry would bring the same operation id, which the ledger takes once.
    if (!payment)
      return { outcome: 'not-executed', reason: 'The ledger has no payment, so the provider was not called.' }
    if (payment.status === 'UNCONFIRMED') return undefined
    return {
      outcome: 'executed',
      response: asItStands(payment),
      reason: `The ledger has the payment as ${payment.status}.`,
    }
  }

  /** Voids every overdue unconfirmed payment, whatever became of its key. */
  async settleOverdue(stopping: AbortSignal): Promise<void> {
    const before = Date.now() - this.settleAfterMs
    for (let page = await this.ledger.unconfirmed(before, ''); page.length > 0 && !stopping.aborted; ) {
      await Promise.all(page.map((payment) => this.settle(payment)))
      page = await this.ledger.unconfirmed(before, page.at(-1)?.id ?? '')
    }
  }

  private async settle({ operation_id: operationId }: Payment): Promise<void> {
    try {
      const paid = (await this.provider.void(operationId)) === 'paid'
      const { status } = await this.ledger.advance(operationId, paid ? 'COMPLETED' : 'FAILED')
      this.log.info({ operationId, status }, 'payment settled')
    } catch (error) {
      this.log.warn({ operationId, cause: (error as Error).message }, 'payment not settled yet')
    }
  }
}

function asItStands(payment: Payment): ResponseInput {
  return { status: 200, body: bodyOf(payment, 'Transaction already exists (idempotent)') }
}

function paymentFor(type: PaymentType, order: Order, { id, tenant, key }: Operation): Payment {
  const needsOwnKey = isPayin({ type }) && type !== 'PAYIN_PUSH'
  return {
    id: `${type === 'CHARGE' ? 'ch' : 'txn'}_${randomBytes(12).toString('hex')}`,
    operation_id: id,
    partner_id: tenant,
    type,
    status: 'UNCONFIRMED',
    amount: order.amount,
    currency: order.currency ?? 'COP',
    external_id: order.externalId ?? order.reference ?? key,
    reference: order.reference ?? null,
    phone_number: order.phoneNumber ?? null,
    breb_key: needsOwnKey ? `@UV${randomBytes(8).toString('hex').toUpperCase()}` : (order.brebKey ?? null),
    created_at: Date.now(),
    idempotency_key: key,
  }
}
