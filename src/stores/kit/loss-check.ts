import { type Batch, type Call, type Committed, type Condition, type Driver, isWritten } from './driver.js'
import { NoStoreError } from './opening.js'
import { ownId } from './own-rows.js'
import { Pulse } from './pulse.js'
import { Witnesses } from './witnesses.js'

/** A server with its share of the rows then has none of them for fewer than one process in 2,900. */
const PULSES_FOR_EACH_SERVER = 8

/**
 * Commits one partition's batches on the condition that it still has all that it acknowledged to this process.
 * No check is trusted for any length of time, because a batch can wait while a server is restored or replaced.
 */
export class LossCheck {
  private readonly witnesses: Witnesses
  private readonly pulses: readonly Pulse[]
  private beats = 0

  constructor(
    private readonly driver: Driver,
    private readonly partition: number,
  ) {
    this.witnesses = new Witnesses(driver, partition)
    // Where a store spreads rows by itself, their random names put some on each server, and on one that is added.
    const count = driver.spreadOver ? PULSES_FOR_EACH_SERVER * (driver.spreadOver + 1) : 1
    this.pulses = Array.from({ length: count }, () => new Pulse(driver, partition))
  }

  async commit(batch: Batch, now: number): Promise<Committed | 'refused'> {
    const { witnesses, beats } = this
    const checked = witnesses.latest
    const next = batch.calls.some(({ write }) => write) ? witnesses.next(now) : undefined
    const committed = await this.send(batch, this.required(), next ? [...batch.calls, next.call] : batch.calls)
    if (committed === 'refused' || !next) return committed
    if (!committed.answers.some(isWritten)) {
      witnesses.giveBack(next.witness)
      return committed
    }
    if (!isWritten(committed.answers.at(-1))) throw lostMeanwhile()
    witnesses.acknowledge(next.witness, checked)
    // A batch that was held up on its way did not require what the store has acknowledged since.
    if (this.beats !== beats) await this.checkAgain()
    return committed
  }

  /** Raises the pulses, in a batch that has no calls of its own. */
  async beat(batch: Batch, now: number): Promise<Committed | 'refused'> {
    const raisings = this.pulses.map((pulse) => ({ pulse, ...pulse.next(now) }))
    // Only the last call of a batch may be marked as a witness.
    const calls = raisings.map(({ call }) => (raisings.length > 1 ? { ...call, isWitness: false } : call))
    const required = [...this.witnesses.latest, ...this.pulses.flatMap(({ rows }) => rows)]
    const committed = await this.send(batch, required, calls)
    if (committed === 'refused') return committed
    for (const [index, raising] of raisings.entries()) raising.pulse.hear(raising, committed.answers[index])
    this.beats++
    return committed
  }

  /** A witness that cannot be read now is checked by the next batch. */
  async anyLost(): Promise<boolean> {
    const lost = await Promise.all([this.witnesses, ...this.pulses].map((one) => one.anyLost().catch(() => false)))
    return lost.includes(true)
  }

  private required(): Condition[] {
    return [...this.witnesses.latest, ...this.pulses.flatMap(({ required }) => required)]
  }

  private send(batch: Batch, required: readonly Condition[], calls: readonly Call[]): Promise<Committed | 'refused'> {
    return this.driver
      .commit({ ...batch, conditions: [...batch.conditions, ...required], calls })
      .catch((error) => (error instanceof NoStoreError ? 'refused' : Promise.reject(error)))
  }

  private async checkAgain(): Promise<void> {
    const { driver, partition } = this
    const batch = { partition, conditions: [], calls: [{ id: ownId(driver, 'absent', partition) }] }
    if ((await this.send(batch, this.required(), batch.calls)) === 'refused') throw lostMeanwhile()
  }
}

function lostMeanwhile(): Error {
  return new Error('The store lost a row in the middle of a write')
}
