import { messageOf } from '../../engine/events.js'
import { type Batch, type Call, type Committed, type Driver, isWritten } from './driver.js'
import { NoStoreError } from './opening.js'
import { ownId } from './own-rows.js'
import { Pulse } from './pulse.js'
import { fateOf } from './witness-rows.js'
import { Witnesses } from './witnesses.js'

/** A server with its share of the rows then has none of them for fewer than one process in 2,900. */
const PULSES_FOR_EACH_SERVER = 8

/**
 * Commits one partition's batches on the condition that it still has all that it acknowledged to this process.
 * Every batch requires every witness, however recent the last check was: it can wait while a server is restored.
 */
export class LossCheck {
  private readonly witnesses: Witnesses
  private readonly pulses: readonly Pulse[]
  /** Counts the starts and the ends of beats. */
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
    const committed = await this.send(batch, next ? [...batch.calls, next.call] : batch.calls)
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
    this.beats++
    try {
      const first = await this.raisePulses(batch, now)
      // A swap loses to an earlier beat that landed unheard. It has now seen that row, so a second try wins.
      return first === 'refused' || first.answers.every(isWritten) ? first : await this.raisePulses(batch, now)
    } finally {
      this.beats++
    }
  }

  /** A witness that cannot be read now is checked by the next batch. */
  async anyLost(): Promise<boolean> {
    const lost = await Promise.all([this.witnesses, ...this.pulses].map((one) => one.anyLost().catch(() => false)))
    return lost.includes(true)
  }

  /** Whether the store is seen to have this process's latest beat. It rejects if that cannot be read. */
  async hasLatestBeat(): Promise<boolean> {
    const fates = this.pulses.map(({ rows: [latest] }) => latest && fateOf(this.driver, latest))
    return (await Promise.all(fates)).every((fate) => fate === 'kept')
  }

  private async raisePulses(batch: Batch, now: number): Promise<Committed | 'refused'> {
    const raisings = this.pulses.map((pulse) => ({ pulse, ...pulse.next(now) }))
    // Only the last call of a batch may be marked as a witness.
    const calls = raisings.map(({ call }) => (raisings.length > 1 ? { ...call, isWitness: false } : call))
    const committed = await this.send(batch, calls)
    if (committed === 'refused') return committed
    for (const [index, raising] of raisings.entries()) raising.pulse.hear(raising, committed.answers[index])
    return committed
  }

  private send(batch: Batch, calls: readonly Call[]): Promise<Committed | 'refused'> {
    const conditions = [...batch.conditions, ...this.witnesses.latest, ...this.pulses.flatMap(({ rows }) => rows)]
    return this.driver
      .commit({ ...batch, conditions, calls })
      .catch((error) => (error instanceof NoStoreError ? 'refused' : Promise.reject(error)))
  }

  private async checkAgain(): Promise<void> {
    const { driver, partition } = this
    const batch = { partition, conditions: [], calls: [{ id: ownId(driver, 'absent', partition) }] }
    const checked = await this.send(batch, batch.calls).catch((cause) => {
      // The driver's own error could pass for one after which the batch may be sent again.
      throw new Error(`The store took a write, but could not then be checked: ${messageOf(cause)}`, { cause })
    })
    if (checked === 'refused') throw lostMeanwhile()
  }
}

function lostMeanwhile(): Error {
  return new Error('The store lost a row in the middle of a write')
}
