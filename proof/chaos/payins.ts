/** Pay-ins that wait for their payer. Each is then paid, cancelled by an operator, or left to expire. */
import type { KeyInfo } from 'unavez'
import type { MemoryBook } from './book.js'
import type { Fleet } from './fleet.js'
import type { Operation } from './load.js'

const REASON = 'The crash test calls it off'

interface Scene {
  readonly fleet: Fleet
  readonly book: MemoryBook
  readonly providerUrl: string
}

/** Does what the operation's `sequel` says. False if that must be tried again. */
export async function followUp(operation: Operation, { fleet, book, providerUrl }: Scene): Promise<boolean> {
  const { sequel, order, ending, tenant } = operation
  if (ending?.payment?.status !== 'PENDING') return true
  if (sequel === 'pay') {
    // The provider answers only after its webhook, which a frozen process holds up.
    const approved = await fetch(`${providerUrl}/orders/${book.idOf(order.reference)}/approve`, { method: 'POST' })
    await approved.body?.cancel()
  }
  if (sequel !== 'cancel') return true
  const cancel = { tenant, key: order.reference, undo: true, by: 'an operator', reason: REASON }
  const answer = await fleet.askConsole<Partial<KeyInfo>>('cancel', cancel).catch(() => undefined)
  operation.trouble = answer && answer.status < 500 ? undefined : `its cancel got ${JSON.stringify(answer)}`
  if (!answer || operation.trouble) return false
  if (answer.status === 400) throw new Error(`The console refused a cancel: ${JSON.stringify(answer.body)}`)
  // The pay-in may have expired first.
  operation.wasCancelled = answer.body.cancel?.reason === REASON
  return true
}

/**
 * What is wrong with the key of a pay-in that has ended. The pay-in's own expiry would hide a lost cancel, so the key
 * must still have that one.
 */
export function faultIn(key: KeyInfo, { wasCancelled, lastWord }: Operation): string | undefined {
  if (wasCancelled && key.cancel?.reason !== REASON) return `${key.key} has lost its cancel`
  const status = lastWord?.payment?.status
  if (key.state !== (status === 'COMPLETED' ? 'completed' : 'cancelled'))
    return `${key.key} is ${key.state}, and ${status}`
  const done = new Set(key.steps.filter(({ state }) => state === 'done').map(({ name }) => name))
  const skipped = ['hold', 'provider'].find((step) => key.cancel && done.has(step) && !done.has(`undo ${step}`))
  return skipped && `${key.key} is cancelled, and its ${skipped} was not undone`
}
