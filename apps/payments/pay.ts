import type { DefinedOperation, DefineOptions, Guard } from 'unavez'
import type { Ledger } from './ledger.js'
import type { Orders } from './orders.js'
import type { Reply } from './provider.js'
import { type Draft, isPayin, type Payment } from './tables.js'

export interface Parts {
  readonly ledger: Ledger
  readonly orders: Orders
  readonly persistence: DefineOptions
}

/** Its key is completed only if the payment was made. */
export type Pay = DefinedOperation<Draft, Reply | undefined>

/** The signal that a pay-in waits for. */
export const PAYER = 'payer'

/** Why a key is cancelled. */
export const DECLINED = 'Not paid: the provider declined it.'
const VOIDED = 'Not paid: it was voided at the provider.'
const EXPIRED = 'Not paid: the pay-in expired, and was voided at the provider.'

/** The ledger is unique on the operation id, so its steps can always be repeated. */
export const REPEATABLE = { repeatable: '3650d' } as const
const REVERSIBLE = { ...REPEATABLE, undo: 'unneeded' } as const
/** An undo that fails has moved no money, and is simply tried again. */
const UNDO = { ...REPEATABLE, classifyError: () => true } as const

/** One payment: hold the money, call the provider, wait for a payer, then capture or return it. Any process finishes it. */
export function definePay(guard: Guard, { ledger, orders, persistence }: Parts, payinExpiryMs: number): Pay {
  const pay: Pay = guard.define(
    'pay',
    async (draft: Draft, { tenant, key, step, waitFor, cancel, startOver }) => {
      const operationId = draft.operation_id
      let lastWord: Reply | undefined
      const voidIt = async (): Promise<Reply> => (lastWord ??= await orders.void(operationId))
      async function giveUp(): Promise<void> {
        const status = await ledger.advance(operationId, statusAfter(await voidIt()))
        // An operator may cancel a pay-in just as it is paid. This signal is late, so it lists the key as contradicted.
        if (status === 'COMPLETED') await pay.signal(key, 'paid after all', true, { tenant })
      }

      const paymentId = await step(
        'hold',
        async ({ id, setOutcome }) => {
          const opened = await ledger.open(paymentOf(draft, id))
          if (!opened) setOutcome('not-executed')
          return opened ?? false
        },
        { ...REPEATABLE, reference: String, undo: { ...UNDO, work: giveUp } },
      )
      // Nothing was written, so the same payment may be tried afresh once there is money.
      if (paymentId === false) return void startOver()

      // A void does not say whether the provider had taken a pay-in, and a late answer may say either. So a pay-in's
      // order always counts as an effect, which its undo voids.
      const isAlwaysEffect = isPayin(draft)
      const sent = await step(
        'provider',
        async ({ id, setOutcome }) => {
          const reply = await orders.send(draft, id)
          if (reply?.state !== 'accepted' && !isAlwaysEffect) setOutcome('not-executed')
          return reply
        },
        {
          reference: (reply) => reply?.id ?? operationId,
          async reconcile() {
            const reply = await voidIt()
            const reason = `The provider has ${reply.state} it.`
            return reply.state === 'paid' || isAlwaysEffect
              ? { outcome: 'executed', value: reply, reason }
              : { outcome: 'not-executed', voided: true, reason }
          },
          // Money that has left cannot be called back.
          undo: isPayin(draft) ? { ...UNDO, work: voidIt } : undefined,
        },
      )
      // The order may have been sent before, or a person's verdict may have a value that means nothing here.
      let reply = sent && isState(sent.state) ? sent : await voidIt()

      if (reply.state === 'accepted' && isPayin(draft)) {
        const status = await step('pending', () => ledger.advance(operationId, 'PENDING'), REVERSIBLE)
        // The provider's webhook may have come before its answer.
        const isPaid = status === 'PENDING' ? await waitFor(PAYER, { timeout: payinExpiryMs }) : status === 'COMPLETED'
        if (!isPaid) reply = await voidIt()
        if (reply.state === 'voided') return cancel(EXPIRED)
      }

      if (statusAfter(reply) === 'COMPLETED') {
        await step('capture', () => ledger.advance(operationId, 'COMPLETED'), REPEATABLE)
        return reply
      }
      lastWord = reply
      if (reply.state === 'voided') return cancel(VOIDED)
      // A charge keeps its decline, and a transaction's rejection frees its key.
      if (draft.type === 'CHARGE') return cancel(DECLINED)
      await step('return', () => ledger.advance(operationId, 'FAILED'), REVERSIBLE)
      return void startOver()
    },
    { ...persistence, version: 2 },
  )
  return pay
}

/** Ends a payment that has no operation of its own to end it. It never sends, so it does no harm beside one. */
export function defineVoid(guard: Guard, { ledger, orders, persistence }: Parts): DefinedOperation<string, Reply> {
  return guard.define(
    'void',
    async (operationId: string, { step, cancel }) => {
      const reply = await orders.void(operationId)
      await step('book', () => ledger.advance(operationId, statusAfter(reply)), REVERSIBLE)
      return reply.state === 'paid' ? reply : cancel(VOIDED)
    },
    persistence,
  )
}

/** The id comes from the step's own, so a repeat of the step makes the same payment. */
export function paymentOf(draft: Draft, stepId: string): Payment {
  const id = `${draft.type === 'CHARGE' ? 'ch' : 'txn'}_${stepId.replaceAll('-', '').slice(0, 24)}`
  return { ...draft, id, status: 'UNCONFIRMED', created_at: Date.now(), provider_id: null }
}

export function statusAfter({ state }: Pick<Reply, 'state'>): 'COMPLETED' | 'FAILED' {
  return state === 'rejected' || state === 'voided' ? 'FAILED' : 'COMPLETED'
}

export function isState(value: unknown): value is Reply['state'] {
  return value === 'accepted' || value === 'paid' || value === 'rejected' || value === 'voided'
}
