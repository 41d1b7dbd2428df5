import type { Ledger } from './ledger.js'
import type { Provider, Reply } from './provider.js'
import { type Draft, isPayin, isPayout } from './tables.js'

/** A payment's order at the provider. That does not deduplicate, so the ledger lets each order out once, whoever asks. */
export class Orders {
  constructor(
    private readonly ledger: Ledger,
    private readonly provider: Provider,
  ) {}

  /** `id` is the step's, which is what the operator's tools name. Undefined if the order was sent or closed before. */
  async send(draft: Draft, id: string): Promise<Reply | undefined> {
    if (!(await this.ledger.fixProviderId(draft.operation_id, id))) return undefined
    return this.provider.send({
      operationId: id,
      requestId: draft.operation_id,
      kind: isPayout(draft) ? 'payout' : isPayin(draft) ? 'payin' : 'charge',
      amount: draft.amount,
      currency: draft.currency,
      reference: draft.reference ?? draft.external_id,
      party: draft.phone_number ?? draft.breb_key,
    })
  }

  /** It moves no money, and gives one answer for ever. So it needs no step, where its failure would be a doubt. */
  async void(operationId: string): Promise<Reply> {
    // An order that has no id yet gets one, and so can never be sent.
    await this.ledger.fixProviderId(operationId, operationId)
    const payment = await this.ledger.byOperation(operationId)
    return this.provider.void(payment?.provider_id ?? operationId)
  }
}
