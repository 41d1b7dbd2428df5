import { sql, type Transaction } from 'kysely'
import type { Database } from './database.js'
import { isPayin, isPayout, type Payment, type Status, type Tables } from './tables.js'

type Pocket = 'available' | 'held' | 'charges' | 'provider' | 'funding'

interface Move {
  readonly step: string
  readonly from: Pocket
  readonly to: Pocket
}

class InsufficientFunds extends Error {}

/** Payments and their double entries. Each change of status, its entries and its event are one transaction. */
export class Ledger {
  constructor(private readonly db: Database<Tables>) {}

  /** Writes the payment and its hold. `taken` means that the operation id has a payment with another id. */
  async open(payment: Payment): Promise<'opened' | 'taken' | 'insufficient-funds'> {
    try {
      return await this.db.transact(async (tx) => {
        const inserted = await tx
          .insertInto('payments')
          .values(payment)
          .onConflict((conflict) => conflict.column('operation_id').doNothing())
          .returning('id')
          .executeTakeFirst()
        if (!inserted) {
          const { id } = await tx
            .selectFrom('payments')
            .select('id')
            .where('operation_id', '=', payment.operation_id)
            .executeTakeFirstOrThrow()
          return id === payment.id ? 'opened' : 'taken'
        }
        if (isPayout(payment)) await post(tx, payment, { step: 'hold', from: 'available', to: 'held' })
        return 'opened'
      })
    } catch (error) {
      if (error instanceof InsufficientFunds) return 'insufficient-funds'
      throw error
    }
  }

  /** A payment has one id at the provider, for good. This gives that id, which is `wanted` if it had none yet. */
  async fixProviderId(operationId: string, wanted: string): Promise<string> {
    const { provider_id } = await this.db.transact((tx) =>
      tx
        .updateTable('payments')
        .set((row) => ({ provider_id: row.fn.coalesce('provider_id', row.val(wanted)) }))
        .where('operation_id', '=', operationId)
        .returning('provider_id')
        .$narrowType<{ provider_id: string }>()
        .executeTakeFirstOrThrow(),
    )
    return provider_id
  }

  /** A final status never changes, so this can be repeated. */
  async advance(operationId: string, status: Exclude<Status, 'UNCONFIRMED'>): Promise<void> {
    await this.db.transact(async (tx) => {
      const changed = await tx
        .updateTable('payments')
        .set({ status })
        .where('operation_id', '=', operationId)
        .where('status', 'in', ['UNCONFIRMED', 'PENDING'])
        .returningAll()
        .executeTakeFirst()
      if (!changed || changed.status === 'PENDING') return
      await saveEvent(tx, changed)
      // This locks the partner's balance, so it comes last.
      const move = closingMove(changed)
      if (move) await post(tx, changed, move)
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

  async *unconfirmed(): AsyncGenerator<Payment> {
    for (let afterId: string | undefined = ''; afterId !== undefined; ) {
      const page: Payment[] = await this.db.query
        .selectFrom('payments')
        .selectAll()
        .where('status', '=', sql.lit('UNCONFIRMED' as const))
        .where('id', '>', afterId)
        .orderBy('id')
        .limit(100)
        .execute()
      yield* page
      afterId = page.at(-1)?.id
    }
  }
}

/** Only a partner who has a webhook gets events. */
async function saveEvent(tx: Transaction<Tables>, { id, operation_id, partner_id }: Payment): Promise<void> {
  const webhook = await tx.selectFrom('webhooks').select('url').where('partner_id', '=', partner_id).executeTakeFirst()
  if (!webhook) return
  await tx
    .insertInto('events')
    .values({ id: `evt_${id}`, partner_id, operation_id, created_at: Date.now(), due_at: 0 })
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
