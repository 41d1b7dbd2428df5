/** A witness is a row that only one process writes. If its revision has gone back, the store has lost writes. */
import { randomUUID } from 'node:crypto'
import type { Call, Condition, Driver } from './driver.js'
import { callUnwatched, ownId } from './own-rows.js'

/** A witness expires like any row, so those of dead processes go away. It is written for only half of that time. */
const LIFETIME = 86_400_000
/** A purge may go by another server's clock, so a row can be gone a little before its time. */
const SURELY_KEPT_MS = LIFETIME - 3_600_000
/** Behind a long transaction PostgreSQL keeps every version of a row, and has to walk through them. */
export const MOST_USES = 1000
const NO_BODY = new Uint8Array()

export interface Witness extends Condition {
  readonly createdAt: number
}

/** A call, and the witness that the store has once that call has written. */
export interface Raising {
  readonly call: Call
  readonly witness: Witness
}

/** Raises `last` by one, or starts a new row if there is none or it is worn out. */
export function raise(driver: Driver, partition: number, last: Witness | undefined, now: number): Raising {
  const reusable = last && last.least < MOST_USES && now - last.createdAt < LIFETIME / 2
  const id = reusable ? last.id : ownId(driver, `witness ${randomUUID()}`, partition)
  const [revision, createdAt] = reusable ? [last.least + 1, last.createdAt] : [1, now]
  const { tenant, key } = id
  const write = { tenant, key, revision, open: false, body: NO_BODY, claimedAt: createdAt, lifetime: LIFETIME }
  return {
    witness: { id, least: revision, most: MOST_USES, createdAt },
    call: reusable ? { id, write, expected: last.least, isWitness: true } : { id, write },
  }
}

/** A row that expired while this process was idle or asleep proves nothing. */
export async function fateOf(driver: Driver, witness: Witness): Promise<'kept' | 'lost' | 'expired'> {
  const { row, now } = await callUnwatched(driver, { id: witness.id })
  // A driver may put back a missing row with the revision 0.
  if (row && row.revision > 0) return row.revision >= witness.least ? 'kept' : 'lost'
  return now < witness.createdAt + SURELY_KEPT_MS ? 'lost' : 'expired'
}
