import type { ProviderOrder } from '../../apps/payments/provider.js'
import { type Bookkeeping, type Call, callFor } from '../../apps/payments/sandbox/book.js'

/** The sandbox's book, in memory. The provider is never killed, and its file would cost two commits for each order. */
export class MemoryBook implements Bookkeeping {
  private readonly all: Call[] = []
  private readonly fates = new Map<string, 'paid' | 'voided'>()
  private readonly ids = new Map<string, string>()
  private readonly toDeliver = new Set<Call>()

  async receive(order: ProviderOrder, open: boolean): Promise<Call> {
    const call = callFor(order, open)
    this.all.push(call)
    this.ids.set(order.reference, order.operationId)
    return call
  }

  /** The operation id of the latest order with this reference. */
  idOf(reference: string): string | undefined {
    return this.ids.get(reference)
  }

  async pay(call: Call): Promise<boolean> {
    if (this.decide(call.operation_id, 'paid') === 'voided') return false
    call.paid = 1
    if (call.webhook_url) this.toDeliver.add(call)
    return true
  }

  async void(operationId: string): Promise<'paid' | 'voided'> {
    return this.decide(operationId, 'voided')
  }

  async isVoided(operationId: string): Promise<boolean> {
    return this.fates.get(operationId) === 'voided'
  }

  async calls(operationId?: string): Promise<Call[]> {
    return this.all.filter((call) => operationId === undefined || call.operation_id === operationId)
  }

  async undelivered(): Promise<Call[]> {
    return [...this.toDeliver]
  }

  async delivered(call: Call): Promise<void> {
    call.webhook_url = null
    this.toDeliver.delete(call)
  }

  async close(): Promise<void> {}

  /** The first word on an operation id stands. */
  private decide(operationId: string, wanted: 'paid' | 'voided'): 'paid' | 'voided' {
    const fate = this.fates.get(operationId) ?? wanted
    this.fates.set(operationId, fate)
    return fate
  }
}
