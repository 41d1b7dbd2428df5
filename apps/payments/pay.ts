import type { DefinedOperation, Once } from 'unavez'
import type { Ledger } from './ledger.js'
import type { Provider, ProviderAnswer, ProviderOrder } from './provider.js'
import { isPayin, isPayout, type Payment } from './tables.js'

/** What is known of a payment before the ledger has it. */
export type Draft = Omit<Payment, 'id' | 'status' | 'created_at' | 'provider_id'>

export type Pay = DefinedOperation<Draft, ProviderAnswer | 'insufficient-funds'>

interface PayOptions {
  readonly ledger: Ledger
  readonly provider: Provider
  /** How long a payment that the provider did not confirm waits before it is voided, if no retry comes. */
  readonly settleDelayMs: number
}

/** The ledger is unique on the operation id, so its steps can always be repeated. */
const REPEATABLE = { repeatable: '3650d' } as const

/**
 * One payment: hold the money, call the provider, then capture or return it. If its process dies, any other process
 * finishes it.
 */
export function definePay(once: Once, { ledger, provider, settleDelayMs }: PayOptions): Pay {
  // Held money must never wait for a person, however long the provider is down.
  const persistence = { maxAttempts: Infinity, backoff: settleDelayMs, maxBackoff: Math.max(settleDelayMs, 60_000) }

  return once.define(
    'pay',
    async (draft: Draft, { step, startOver }) => {
      const operationId = draft.operation_id
      // An order that has no id at the provider yet gets one that no step has, and so can never be sent.
      const closeOrder = () => ledger.fixProviderId(operationId, operationId)
      const voidIt = async () => provider.void(await closeOrder())
      // The operator's tools say to ask the provider about the step's id, so the order goes under that id or not at all.
      const sendAs = async (id: string) =>
        (await ledger.fixProviderId(operationId, id)) === id ? provider.send(orderOf(draft, id)) : undefined

      const hold = await step('hold', ({ id }) => ledger.open(paymentOf(draft, id)), REPEATABLE)
      if (hold === 'insufficient-funds') {
        // Nothing was written, so the same payment may be tried afresh once there is money.
        startOver()
        return hold
      }

      let answer: ProviderAnswer | undefined
      // Only the operation that opened a payment may send it, since the provider does not deduplicate.
      if (hold === 'opened') {
        answer = await step('provider', ({ id }) => sendAs(id), {
          reconcile: async () => ({ outcome: 'executed', value: await voidIt() }),
        })
      }
      // A person's verdict on that step may have a value that means nothing here.
      if (!isAnswer(answer)) {
        await step('void', closeOrder, REPEATABLE)
        // A void moves no money, and gives one answer for ever. In a step, its failure would be a doubt for a person.
        answer = await voidIt()
      }

      const status = statusAfter(answer, draft)
      await step(status === 'FAILED' ? 'return' : 'capture', () => ledger.advance(operationId, status), REPEATABLE)
      return answer
    },
    persistence,
  )
}

export function draftOf(payment: Payment): Draft {
  const { id: _id, status: _status, created_at: _createdAt, provider_id: _providerId, ...draft } = payment
  return draft
}

/** The id comes from the step's own, so a repeat of the step knows its payment from another operation's. */
function paymentOf(draft: Draft, stepId: string): Payment {
  const id = `${draft.type === 'CHARGE' ? 'ch' : 'txn'}_${stepId.replaceAll('-', '').slice(0, 24)}`
  return { ...draft, id, status: 'UNCONFIRMED', created_at: Date.now(), provider_id: null }
}

function orderOf(draft: Draft, stepId: string): Omit<ProviderOrder, 'webhookUrl'> {
  return {
    operationId: stepId,
    requestId: draft.operation_id,
    kind: isPayout(draft) ? 'payout' : isPayin(draft) ? 'payin' : 'charge',
    amount: draft.amount,
    currency: draft.currency,
    reference: draft.reference ?? draft.external_id,
    party: draft.phone_number ?? draft.breb_key,
  }
}

function isAnswer(value: unknown): value is ProviderAnswer {
  return value === 'accepted' || value === 'paid' || value === 'rejected' || value === 'voided'
}

function statusAfter(answer: ProviderAnswer, draft: Draft): 'PENDING' | 'COMPLETED' | 'FAILED' {
  if (answer === 'rejected' || answer === 'voided') return 'FAILED'
  // A pay-in that was accepted still waits for its payer.
  return answer === 'accepted' && isPayin(draft) ? 'PENDING' : 'COMPLETED'
}
