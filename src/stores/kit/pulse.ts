import { type Committed, type Driver, LATER } from './driver.js'
import { fateOf, type Raising, raise, type Witness } from './witness-rows.js'

/**
 * The witness that each heartbeat raises. It shows a loss of other processes' writes too. It keeps to its row after
 * a failure: a slow restore locks the rows that it will replace, so a new row would survive the restore and hide it.
 */
export class Pulse {
  /** Its row as last acknowledged, and the row before it, in case a restore began just before the change of rows. */
  rows: readonly Witness[] = []
  /** The row as last seen. A beat whose answer was lost may have raised it. */
  private seen: Witness | undefined

  constructor(
    private readonly driver: Driver,
    private readonly partition: number,
  ) {}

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
