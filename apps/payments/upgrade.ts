/**
 * Finishes what versions 0.1.0 and 0.2.0 left in flight. There a request's key had no steps, and in 0.2.0 the payment ran
 * under a second key, whose name was the request's operation id.
 */
import type { FastifyReply, FastifyRequest } from 'fastify'
import type { Guard, KeyInfo, Keys, Verdict } from 'unavez'
import { type Answer, answerToRetry, notPaid } from './answers.js'
import type { Ledger } from './ledger.js'
import { isState, type Parts, paymentOf, REPEATABLE, statusAfter } from './pay.js'
import { type Draft, isPayin, type Payment, workTenantOf } from './tables.js'

/** Version 1 of `pay`, with the steps that 0.2.0 recorded. No new key runs it. */
export function defineOldPay(guard: Guard, { ledger, orders, persistence }: Parts): void {
  guard.define(
    'pay',
    async (draft: Draft, { step, startOver }) => {
      const operationId = draft.operation_id
      const voidIt = async () => (await orders.void(operationId)).state
      const open = async (payment: Payment) => {
        const opened = await ledger.open(payment)
        return !opened ? 'insufficient-funds' : opened === payment.id ? 'opened' : 'taken'
      }

      const hold = await step('hold', ({ id }) => open(paymentOf(draft, id)), REPEATABLE)
      if (hold === 'insufficient-funds') return void startOver()
      let state =
        hold === 'opened' &&
        (await step('provider', async ({ id }) => (await orders.send(draft, id))?.state, {
          reconcile: async () => ({ outcome: 'executed', value: await voidIt() }),
        }))
      if (!isState(state)) {
        await step('void', () => ledger.fixProviderId(operationId, operationId), REPEATABLE)
        state = await voidIt()
      }
      const status = state === 'accepted' && isPayin(draft) ? 'PENDING' : statusAfter({ state })
      await step(status === 'FAILED' ? 'return' : 'capture', () => ledger.advance(operationId, status), REPEATABLE)
      return state
    },
    { ...persistence, version: 1 },
  )
}

/** The guard asks its hooks only about keys with no steps, and all of those are an earlier version's. */
export class OldPayments {
  constructor(
    private readonly ledger: Ledger,
    private readonly keys: Keys,
  ) {}

  readonly lookup = async ({ operationId }: KeyInfo): Promise<Answer | undefined> => {
    const payment = await this.ledger.byOperation(operationId)
    return payment && answerToRetry(payment)
  }

  /** The operation settles the money, and the request's key follows the ledger. */
  readonly reconcile = async ({
    tenant,
    operationId,
  }: KeyInfo): Promise<(Verdict & { reason: string }) | undefined> => {
    const work = await this.keys.get({ tenant: workTenantOf(tenant), key: operationId })
    const payment = await this.ledger.byOperation(operationId)
    if (!payment) {
      // An operation that is queued will yet open it.
      if (work && work.state !== 'released' && work.state !== 'cancelled') return undefined
      return { outcome: 'not-executed', reason: 'The ledger has no payment, so the provider was not called.' }
    }
    if (payment.status === 'UNCONFIRMED') return undefined
    const reason = `The ledger has the payment as ${payment.status}.`
    return { outcome: 'executed', response: answerToRetry(payment), reason }
  }

  /**
   * Version 0.2.0 sent an order under its request's id, and never under a step's. So its step in doubt would have a
   * person ask about an id that the provider never got. Once that step is settled, the operation asks by the right id.
   */
  async settleStep({ operation_id, provider_id, partner_id }: Payment): Promise<void> {
    if (provider_id !== operation_id) return
    const reason = `Not confirmed. The provider knows this payment as ${provider_id}, and is asked about that id.`
    for (const key of [operation_id, `${operation_id}:adopted`]) {
      const id = { tenant: workTenantOf(partner_id), key }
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

/** Each of the provider's webhooks had a key. The ledger credits once, so one that was cut short is simply finished. */
export async function finishOldCredit(
  ledger: Ledger,
  { labels }: KeyInfo,
): Promise<{ outcome: 'executed' } | undefined> {
  if (!labels.payin) return undefined
  await ledger.advance(labels.payin, 'COMPLETED')
  return { outcome: 'executed' }
}

/** Version 0.1.0 stored a 200 for a payment that failed, and its replay must not pass for a success. */
export async function correctOldReplay(
  _request: FastifyRequest,
  reply: FastifyReply,
  payload: unknown,
): Promise<unknown> {
  if (reply.statusCode !== 200 || !(payload instanceof Uint8Array)) return payload
  const stored = JSON.parse(new TextDecoder().decode(payload))
  const payment = stored.data ?? stored
  if (payment.status !== 'FAILED') return payload
  const { status, body } = notPaid(payment)
  reply.code(status).removeHeader('content-length')
  return JSON.stringify(body)
}
