import { type Committed, type Driver, LATER } from './driver.js'
import { fateOf, type Raising, raise, type Witness } from './witness-rows.js'

/**
 * The witness that each heartbeat raises. It shows a loss of other processes' writes too. It keeps to its row after
 * a failure: a slow restore locks the rows that it will replace, and would spare one that was started meanwhile.
 */
export class Pulse {
  /** Its row as last acknowledged, and then the row before it, which a slow restore may have started with. */
  rows: readonly Witness[] = []
  /** The row as last seen. A beat whose answer was lost may have raised it. */
  private seen: Witness | undefined

  constructor(
    private readonly driver: Driver,
    private readonly partition: number,
  ) {}

  /** What a batch requires. A new row could have been written after a loss, so it does not yet stand alone. */
  get required(): readonly Witness[] {
    return this.rows[0]?.least === 1 ? this.rows : this.rows.slice(0, 1)
  }

  next(now: number): Raising {
    return raise(this.driver, this.partition, this.seen, now)
  }

  hear({ witness }: Raising, answer: Committed['answers'][number] | undefined): void {
    if (answer === undefined || answer === LATER) return
    if (answer.written) {
      this.rows = [witness, ...this.rows.filter(({ id }) => id !== witness.id).slice(0, 1)]
      this.seen = witness
    } else this.seen = answer.row && { ...witness, least: answer.row.revision }
  }

  async anyLost(): Promise<boolean> {
    for (const witness of this.rows) {
      const fate = await fateOf(this.driver, witness)
      if (fate === 'lost') return true
      if (fate === 'expired') this.rows = this.rows.filter((other) => other !== witness)
    }
    return false
  }
}
