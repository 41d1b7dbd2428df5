import { randomUUID } from 'node:crypto'
import { sql, type Transaction } from 'kysely'
import { type Database, openDatabase, type Schema } from '../database.js'
import type { ProviderOrder } from '../provider.js'

export interface Call {
  id: string
  received_at: number
  operation_id: string
  request_id: string | null
  kind: string
  reference: string
  amount: number
  paid: number
  /** Set while a pay-in's webhook is still to be delivered. */
  webhook_url: string | null
}

interface Tables {
  sandbox_calls: Call
  /** The first word on an id stands. This is what makes paying and voiding exclude each other. */
  sandbox_fates: { operation_id: string; fate: 'paid' | 'voided' }
}

const BOOK: Schema = {
  name: 'sandbox',
  migrations: [
    [
      `create table sandbox_calls (
        id text primary key, received_at bigint not null, operation_id text not null, kind text not null,
        reference text not null, amount bigint not null, paid integer not null, webhook_url text)`,
      'create index sandbox_calls_by_operation on sandbox_calls (operation_id)',
      'create index sandbox_calls_undelivered on sandbox_calls (id) where paid = 1 and webhook_url is not null',
      'create table sandbox_fates (operation_id text primary key, fate text not null)',
    ],
    ['alter table sandbox_calls add column request_id text'],
  ],
}

/** `open` is false for a pay-in that was turned away, which no payer can then approve. */
export function callFor(order: ProviderOrder, open: boolean): Call {
  const { operationId, requestId, kind, reference, amount, webhookUrl } = order
  return {
    id: randomUUID(),
    received_at: Math.round((performance.timeOrigin + performance.now()) * 1000),
    operation_id: operationId,
    request_id: requestId ?? null,
    kind,
    reference,
    amount,
    paid: 0,
    webhook_url: kind === 'payin' && open ? webhookUrl : null,
  }
}

/** Each id by which the provider can be asked about an order. */
export function idsOf({ operation_id, request_id }: Call): string[] {
  return request_id === null ? [operation_id] : [operation_id, request_id]
}

/** Rolls a payment back. */
class Voided extends Error {}

/** The public methods of a book. */
export type Bookkeeping = Pick<Book, keyof Book>

/** The provider's own record. It never deduplicates, so that a second call shows. */
export class Book {
  private constructor(private readonly db: Database<Tables>) {}

  static async open(location: string): Promise<Book> {
    return new Book(await openDatabase(location, BOOK))
  }

  async receive(order: ProviderOrder, open: boolean): Promise<Call> {
    const call = callFor(order, open)
    await this.db.query.insertInto('sandbox_calls').values(call).execute()
    return call
  }

  /** False if either of the order's ids was voided. */
  async pay(call: Call): Promise<boolean> {
    try {
      await this.db.transact(async (tx) => {
        for (const id of idsOf(call)) if ((await decide(tx, id, 'paid')) === 'voided') throw new Voided()
        await tx.updateTable('sandbox_calls').set({ paid: 1 }).where('id', '=', call.id).execute()
      })
      return true
    } catch (error) {
      if (error instanceof Voided) return false
      throw error
    }
  }

  void(operationId: string): Promise<'paid' | 'voided'> {
    return this.db.transact((tx) => decide(tx, operationId, 'voided'))
  }

  async isVoided(operationId: string): Promise<boolean> {
    const found = await this.db.query
      .selectFrom('sandbox_fates')
      .select('fate')
      .where('operation_id', '=', operationId)
      .executeTakeFirst()
    return found?.fate === 'voided'
  }

  calls(operationId?: string): Promise<Call[]> {
    const all = this.db.query.selectFrom('sandbox_calls').selectAll().orderBy('received_at')
    return (operationId === undefined ? all : all.where('operation_id', '=', operationId)).execute()
  }

  undelivered(): Promise<Call[]> {
    return this.db.query
      .selectFrom('sandbox_calls')
      .selectAll()
      .where(sql<boolean>`paid = 1 and webhook_url is not null`)
      .execute()
  }

  async delivered({ id }: Call): Promise<void> {
    await this.db.query.updateTable('sandbox_calls').set({ webhook_url: null }).where('id', '=', id).execute()
  }

  close(): Promise<void> {
    return this.db.close()
  }
}

async function decide(tx: Transaction<Tables>, id: string, wanted: 'paid' | 'voided'): Promise<'paid' | 'voided'> {
  const { fate } = await tx
    .insertInto('sandbox_fates')
    .values({ operation_id: id, fate: wanted })
    .onConflict((conflict) => conflict.column('operation_id').doUpdateSet({ operation_id: id }))
    .returning('fate')
    .executeTakeFirstOrThrow()
  return fate
}
