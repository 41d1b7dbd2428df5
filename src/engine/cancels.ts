/** What follows a cancel from outside, once it is stored. The rules are in `model/cancels.ts`. */
import { type CancelObjection, callOff, pointOfNoReturn } from '../model/cancels.js'
import { current, leaveBatch } from '../model/claims.js'
import { type Cancel, type Effect, type KeyRecord, leftNoTrace, type Snapshot } from '../model/record.js'
import type { Parts } from './parts.js'
import { lookupOfItems } from './storage/filing.js'
import { idOf } from './trail.js'

const PAGE = 200

/** Says why a key cannot be cancelled, and what can be done instead. `noUndo` is how the reader asks for no undo. */
export function cancelAdvice(record: KeyRecord, objection: CancelObjection, noUndo: string): string {
  const byHand = `Once you have put it right by hand, close it with ${noUndo}`
  switch (objection) {
    case 'completed': {
      const last = record.trail.findLast(
        ({ operationId, state }) => operationId === record.operationId && state === 'done',
      )
      return `This key is completed${last ? `, with "${last.name}" as its last step` : ''}, so it cannot be cancelled`
    }
    case 'running':
      return 'This key is running: try again once its work has stopped'
    case 'not-defined':
      return `This key is not a defined operation's, so nothing can undo it. ${byHand}`
    case 'no-return':
      return `The step "${pointOfNoReturn(record)?.name}" has started and has no undo, so this key is past its point of no return. ${byHand}`
    case 'lost-writes':
      return `The store has lost writes, so this key may be past its point of no return. ${byHand}`
  }
}

/** `isNew` is false for a repeat, which finishes what the first may have left. Rejects if the store fails. */
export async function afterCancel(
  parts: Pick<Parts, 'records' | 'events'>,
  record: KeyRecord,
  isNew: boolean,
): Promise<void> {
  const { tenant, key, operationId, cancel } = record
  if (!cancel) return
  if (isNew) parts.events.emit({ type: 'cancel', tenant, key, operationId, by: cancel.by, undoes: cancel.undoes })
  const batchId = closedBatchIn(record)
  if (batchId) await cancelItems(parts, batchId, cancel)
}

/**
 * An item's claim can land after its batch was closed, or be too new to be listed then. So an item that has not begun
 * asks for itself. Rejects if the store fails.
 */
export async function heedClosedBatches({ records }: Pick<Parts, 'records'>, item: KeyRecord): Promise<void> {
  for (const { key, id } of hasOnly(item, leftNoTrace) ? item.batches : []) {
    const batch = current(await records.read({ tenant: item.tenant, key }))
    if (batch?.cancel && closedBatchIn(batch) === id)
      await records.update(await records.read(item), cancelItem(id, batch.cancel))
  }
}

/** The id of the `each` that was waiting when this key was closed. */
function closedBatchIn(record: KeyRecord): string | undefined {
  const batch = record.trail.findLast(({ kind, state }) => kind === 'batch' && state === 'waiting')
  return batch && idOf(record, batch)
}

async function cancelItems({ records }: Pick<Parts, 'records'>, batchId: string, cancel: Cancel): Promise<void> {
  let after: string | undefined
  do {
    const { now, rows, next } = await records.list({ lookup: lookupOfItems(batchId), after, limit: PAGE })
    const updates = rows.map(async (row) =>
      records.update({ now, record: records.decode(row) }, cancelItem(batchId, cancel)),
    )
    await Promise.all(updates)
    after = next
  } while (after !== undefined)
}

/** An item that has begun goes on, and so does one that another batch still waits for. */
function cancelItem(batchId: string, cancel: Cancel): (seen: Snapshot) => KeyRecord | undefined {
  return (seen) => {
    const record = current(seen)
    // Its step may yet prove to have had no effect. So it stays in the batch, and asks before it tries again.
    if (record?.effects.at(-1)?.state === 'running' && hasOnly(record, isTry)) return undefined
    const left = record && leaveBatch(record, batchId)
    if (!left || !hasOnly(left, leftNoTrace) || left.batches.length > 0) return left
    return callOff(left, { ...cancel, undoes: true }, seen.now) ?? left
  }
}

/** An open item has not begun while each of its steps has left no trace. */
function hasOnly({ input, effects }: KeyRecord, isOfKind: (effect: Effect) => boolean): boolean {
  return input !== undefined && effects.every(isOfKind)
}

function isTry(effect: Effect): boolean {
  return effect.state === 'running' || leftNoTrace(effect)
}
