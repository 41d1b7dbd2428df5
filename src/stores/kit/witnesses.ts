import type { Driver } from './driver.js'
import { fateOf, type Raising, raise, type Witness } from './witness-rows.js'

interface BatchWitness extends Witness {
  /** How many batches had been acknowledged when its own was sent. It vouches for those. */
  readonly sentAfter: number
}

interface Acknowledged extends BatchWitness {
  /** Its place among the acknowledged batches, from 1. */
  readonly place: number
}

/**
 * The witnesses that are written together with batches. A store loses its latest writes first, so if it has a batch's
 * witness, it has that batch and all that were acknowledged before that batch was sent.
 */
export class Witnesses {
  /** The witnesses that the next batch requires. There is about one for each batch that ran at once. */
  latest: readonly Acknowledged[] = []
  /** The rows that no batch is writing, so that batches do not wait for each other's locks. */
  private free: Witness[] = []
  private acknowledged = 0

  constructor(
    private readonly driver: Driver,
    private readonly partition: number,
  ) {}

  /** The witness for the next batch. One whose batch fails is never used again. */
  next(now: number): Raising & { readonly witness: BatchWitness } {
    const { call, witness } = raise(this.driver, this.partition, this.free.pop(), now)
    return { call, witness: { ...witness, sentAfter: this.acknowledged } }
  }

  /**
   * The store has acknowledged `witness`, in a batch that required `checked`. A driver may check on one server and
   * write to its successor, so a witness stands in for earlier ones only once a batch has found them side by side.
   */
  acknowledge(witness: BatchWitness, checked: readonly Acknowledged[]): void {
    const vouchedFor = Math.max(0, ...checked.map(({ sentAfter }) => sentAfter))
    const others = this.latest.filter(({ id, place }) => id !== witness.id && place > vouchedFor)
    this.latest = [...others, { ...witness, place: ++this.acknowledged }]
    this.free.push(witness)
  }

  /** The batch wrote nothing, so its witness is as it was. */
  giveBack(witness: Witness): void {
    this.free.push({ ...witness, least: witness.least - 1 })
  }

  async anyLost(): Promise<boolean> {
    for (const witness of this.latest) {
      const fate = await fateOf(this.driver, witness)
      if (fate === 'lost') return true
      if (fate === 'kept') continue
      this.latest = this.latest.filter((other) => other !== witness)
      this.free = []
    }
    return false
  }
}
