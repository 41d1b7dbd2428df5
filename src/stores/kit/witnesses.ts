import { randomUUID } from 'node:crypto'
import type { KeyId } from '../../core/storage/store.js'
import type { Call, Condition, Driver } from './driver.js'
import { callUnwatched, ownId } from './own-rows.js'

/** A witness expires like any row, so those of dead processes go away. It is used for only half of that time. */
const LIFETIME = 86_400_000
/** Behind a long transaction PostgreSQL keeps every version of a row, and has to walk through them. */
export const MOST_USES = 1000
const NO_BODY = new Uint8Array()

/** A row that this process writes together with a batch. Its revision counts those batches. */
interface Witness extends Condition {
  readonly createdAt: number
}

/**
 * This process's proof that one partition still has all that it acknowledged. A store loses its latest writes first,
 * so if it has a batch's witness, it has that batch and all that were acknowledged before that batch was sent.
 */
export class Witnesses {
  /** The witnesses that no later batch vouches for. There is about one for each batch that ran at once. */
  latest: readonly Witness[] = []
  /** The rows that no batch is writing, so that batches do not wait for each other's locks. */
  private free: Witness[] = []

  constructor(
    private readonly driver: Driver,
    private readonly partition: number,
  ) {}

  /** The witness for the next batch, and the call that writes it. One whose batch fails is never used again. */
  next(now: number): { readonly witness: Witness; readonly call: Call } {
    const last = this.free.pop()
    const reusable = last && last.least < MOST_USES && now - last.createdAt < LIFETIME / 2
    const id = reusable ? last.id : this.newId()
    const [revision, createdAt] = reusable ? [last.least + 1, last.createdAt] : [1, now]
    const { tenant, key } = id
    const write = { tenant, key, revision, open: false, body: NO_BODY, claimedAt: createdAt, lifetime: LIFETIME }
    return {
      witness: { id, least: revision, most: MOST_USES, createdAt },
      call: reusable ? { id, write, expected: last.least, isWitness: true } : { id, write },
    }
  }

  /** The store has acknowledged `witness`, in a batch that required `checked`. */
  acknowledge(witness: Witness, checked: readonly Witness[]): void {
    const vouchedFor = this.latest.filter((earlier) => checked.includes(earlier))
    // A driver may have checked on one server and written to its successor. Only a swap of the newest witness shows
    // that the successor has it, so after any other write the next batch requires that one again.
    if (vouchedFor.at(-1)?.id !== witness.id) vouchedFor.pop()
    this.latest = [...this.latest.filter((earlier) => !vouchedFor.includes(earlier)), witness]
    this.free.push(witness)
  }

  /** The batch wrote nothing, so its witness is as it was. */
  giveBack(witness: Witness): void {
    this.free.push({ ...witness, least: witness.least - 1 })
  }

  /** Whether the store lacks a witness that it acknowledged. One that expired while this process slept proves nothing. */
  async anyLost(): Promise<boolean> {
    for (const witness of this.latest) {
      const { row, now } = await callUnwatched(this.driver, { id: witness.id })
      if (row && row.revision >= witness.least) continue
      if (row || now < witness.createdAt + LIFETIME) return true
      this.latest = this.latest.filter((other) => other !== witness)
      this.free = []
    }
    return false
  }

  private newId(): KeyId {
    return ownId(this.driver, `witness ${randomUUID()}`, this.partition)
  }
}
