import { sql, type Transaction } from 'kysely'
import type { Database } from './database.js'
import { isPayin, isPayout, type Payment, type Status, type Tables } from './tables.js'

type Pocket = 'available' | 'held' | 'charges' | 'provider' | 'funding'

interface Move {
  readonly step: string
  readonly from: Pocket
  readonly to: Pocket
}

const OPEN_STATUSES = ['UNCONFIRMED', 'PENDING'] as const

class InsufficientFunds extends Error {}

/** Payments and their double entries. Each change of status, its entries and its event are one transaction. */
export class Ledger {
  constructor(private readonly db: Database<Tables>) {}

  /** Writes the payment and its hold, unless its operation id has one. Gives that payment's id, or undefined for lack of funds. */
  async open(payment: Payment): Promise<string | undefined> {
    try {
      return await this.db.transact(async (tx) => {
        const inserted = await tx
          .insertInto('payments')
          .values(payment)
          .onConflict((conflict) => conflict.column('operation_id').doNothing())
          .returning('id')
          .executeTakeFirst()
        if (!inserted) return (await paymentIn(tx, payment.operation_id)).id
        if (isPayout(payment)) await post(tx, payment, { step: 'hold', from: 'available', to: 'held' })
        return payment.id
      })
    } catch (error) {
      if (error instanceof InsufficientFunds) return undefined
      throw error
    }
  }

  /** A payment has one id at the provider, for good. True if this call gave it that. */
  async fixProviderId(operationId: string, id: string): Promise<boolean> {
    const { numUpdatedRows } = await this.db.transact((tx) =>
      tx
        .updateTable('payments')
        .set({ provider_id: id })
        .where('operation_id', '=', operationId)
        .where('provider_id', 'is', null)
        .executeTakeFirstOrThrow(),
    )
    return numUpdatedRows > 0n
  }

  /** Changes a status that is one of `from`, and gives the status that the payment then has. So this can be repeated. */
  advance(
    operationId: string,
    status: Exclude<Status, 'UNCONFIRMED'>,
    from: readonly Status[] = OPEN_STATUSES,
  ): Promise<Status> {
    return this.db.transact(async (tx) => {
      const changed = await tx
        .updateTable('payments')
        .set({ status })
        .where('operation_id', '=', operationId)
        .where('status', 'in', from)
        .returningAll()
        .executeTakeFirst()
      if (!changed) return (await paymentIn(tx, operationId)).status
      if (status === 'PENDING') return status
      await saveEvent(tx, changed, from.includes('FAILED'))
      // This locks the partner's balance, so it comes last.
      const move = closingMove(changed)
      if (move) await post(tx, changed, move)
      return status
    })
  }

  /** Does nothing if the partner exists. */
  async addPartner(partner: Omit<Tables['partners'], 'available' | 'held'>, funds: number): Promise<void> {
    await this.db.transact(async (tx) => {
      const added = await tx
        .insertInto('partners')
        .values({ ...partner, available: 0, held: 0 })
        .onConflict((conflict) => conflict.doNothing())
        .returning('id')
        .executeTakeFirst()
      const funding = { operation_id: `funding:${partner.id}`, partner_id: partner.id, amount: funds, currency: 'COP' }
      if (added) await post(tx, funding, { step: 'fund', from: 'funding', to: 'available' })
    })
  }

  balance(partnerId: string): Promise<{ available: number; held: number }> {
    return this.db.query
      .selectFrom('partners')
      .select(['available', 'held'])
      .where('id', '=', partnerId)
      .executeTakeFirstOrThrow()
  }

  byOperation(operationId: string): Promise<Payment | undefined> {
    return this.db.query.selectFrom('payments').selectAll().where('operation_id', '=', operationId).executeTakeFirst()
  }

  byProviderId(providerId: string): Promise<Payment | undefined> {
    return this.db.query.selectFrom('payments').selectAll().where('provider_id', '=', providerId).executeTakeFirst()
  }

  byId(partnerId: string, id: string): Promise<Payment | undefined> {
    return this.db.query
      .selectFrom('payments')
      .selectAll()
      .where('partner_id', '=', partnerId)
      .where('id', '=', id)
      .executeTakeFirst()
  }

  async *withStatus(status: (typeof OPEN_STATUSES)[number], createdBefore: number): AsyncGenerator<Payment> {
    for (let last: Pick<Payment, 'created_at' | 'id'> | undefined = { created_at: 0, id: '' }; last; ) {
      const page: Payment[] = await this.db.query
        .selectFrom('payments')
        .selectAll()
        .where('status', '=', sql.lit(status))
        .where('created_at', '<', createdBefore)
        .where(sql<boolean>`(created_at, id) > (${last.created_at}, ${last.id})`)
        .orderBy('created_at')
        .orderBy('id')
        .limit(100)
        .execute()
      yield* page
      last = page.at(-1)
    }
  }
}

function paymentIn(tx: Transaction<Tables>, operationId: string): Promise<Payment> {
  return tx.selectFrom('payments').selectAll().where('operation_id', '=', operationId).executeTakeFirstOrThrow()
}

/** Only a partner who has a webhook gets events. One that corrects a failure takes its place, under an id of its own. */
async function saveEvent(tx: Transaction<Tables>, payment: Payment, isCorrection: boolean): Promise<void> {
  const { operation_id, partner_id } = payment
  const webhook = await tx.selectFrom('webhooks').select('url').where('partner_id', '=', partner_id).executeTakeFirst()
  if (!webhook) return
  const id = `evt_${payment.id}`
  if (isCorrection) await tx.deleteFrom('events').where('id', '=', id).execute()
  await tx
    .insertInto('events')
    .values({ id: isCorrection ? `${id}_late` : id, partner_id, operation_id, created_at: Date.now(), due_at: 0 })
    .execute()
}

function closingMove(payment: Payment): Move | undefined {
  if (payment.status === 'FAILED')
    return isPayout(payment) ? { step: 'close', from: 'held', to: 'available' } : undefined
  if (isPayout(payment)) return { step: 'close', from: 'held', to: 'provider' }
  return { step: 'close', from: 'provider', to: isPayin(payment) ? 'available' : 'charges' }
}

async function post(
  tx: Transaction<Tables>,
  { operation_id, partner_id, amount, currency }: Pick<Payment, 'operation_id' | 'partner_id' | 'amount' | 'currency'>,
  { step, from, to }: Move,
): Promise<void> {
  const account = (pocket: Pocket): string =>
    [pocket, currency.toUpperCase(), ...(pocket === 'provider' || pocket === 'funding' ? [] : [partner_id])].join(':')
  const change = (pocket: Pocket): number => (pocket === to ? amount : pocket === from ? -amount : 0)
  await tx
    .insertInto('entries')
    .values([from, to].map((pocket) => ({ operation_id, step, account: account(pocket), amount: change(pocket) })))
    .execute()
  if (to === 'charges') return
  // The check and the change are one statement, so simultaneous payouts cannot overdraw.
  const { numUpdatedRows } = await tx
    .updateTable('partners')
    .set((row) => ({ available: row('available', '+', change('available')), held: row('held', '+', change('held')) }))
    .where('id', '=', partner_id)
    .where('available', '>=', -change('available'))
    .executeTakeFirstOrThrow()
  if (numUpdatedRows === 0n) throw new InsufficientFunds()
}
