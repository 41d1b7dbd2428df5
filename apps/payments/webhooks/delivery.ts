import type { DefinedOperation, Logger, Once } from 'unavez'
import type { Database } from '../database.js'
import { type Tables, workTenantOf } from '../tables.js'
import { viewOf } from '../views.js'
import type { Sender } from './sender.js'

const HOUR = 3_600_000
const GIVE_UP_AFTER_MS = 72 * HOUR
const BATCH = 100

/** Takes the events that the ledger has saved to their partners. */
export class Deliveries {
  private readonly deliver: DefinedOperation<string, void>

  constructor(
    once: Once,
    private readonly db: Database<Tables>,
    private readonly sender: Sender,
    private readonly log: Logger,
  ) {
    this.deliver = once.define(
      'deliver-event',
      async (id: string, { step }) => {
        // A partner knows a repeat by its `webhook-id`, and a delivery that it did not acknowledge does not count.
        await step('send', () => this.send(id), { repeatable: '3650d', classifyError: () => 'not-executed' })
        await step('forget', () => this.forget(id), { repeatable: '3650d' })
      },
      // It gives up by age, and not by attempts, because a partner's dead server is nothing for our operator to settle.
      { maxAttempts: Infinity, retention: '7d' },
    )
  }

  /** An event stays due until its operation is durable, so a crash in between loses nothing. */
  async startDue(stopping: AbortSignal): Promise<void> {
    while (!stopping.aborted) {
      const due = await this.db.query
        .selectFrom('events')
        .selectAll()
        .where('due_at', '<=', Date.now())
        .orderBy('due_at')
        .limit(BATCH)
        .execute()
      if (due.length === 0) return
      await Promise.all(
        due.map(({ id, partner_id }) => this.deliver.start(id, id, { tenant: workTenantOf(partner_id) })),
      )
      // Starting it again changes nothing, unless the store has lost the operation.
      const ids = due.map(({ id }) => id)
      await this.db.query
        .updateTable('events')
        .set({ due_at: Date.now() + HOUR })
        .where('id', 'in', ids)
        .execute()
    }
  }

  /** Makes due at once each event whose delivery was last started before this time. */
  async restartBefore(time: number): Promise<void> {
    await this.db.query
      .updateTable('events')
      .set({ due_at: 0 })
      .where('due_at', '>', 0)
      .where('due_at', '<', time + HOUR)
      .execute()
  }

  private async forget(id: string): Promise<void> {
    await this.db.query.deleteFrom('events').where('id', '=', id).execute()
  }

  /** The address is read each time, so that a partner who corrects it gets what is waiting. */
  private async send(id: string): Promise<'delivered' | 'not-wanted' | 'given-up'> {
    const found = await this.db.query
      .selectFrom('events')
      .innerJoin('payments', 'payments.operation_id', 'events.operation_id')
      .innerJoin('webhooks', 'webhooks.partner_id', 'events.partner_id')
      .selectAll('payments')
      .select(['url', 'secret', 'events.created_at as saved_at'])
      .where('events.id', '=', id)
      .executeTakeFirst()
    if (!found) return 'not-wanted'
    const type = found.status === 'COMPLETED' ? 'transaction.completed' : 'transaction.failed'
    try {
      await this.sender.send(found, id, { type, data: viewOf(found) })
      return 'delivered'
    } catch (error) {
      if (Date.now() - found.saved_at < GIVE_UP_AFTER_MS) throw error
      this.log.error({ event: id, partner: found.partner_id, cause: (error as Error).message }, 'webhook given up')
      return 'given-up'
    }
  }
}
