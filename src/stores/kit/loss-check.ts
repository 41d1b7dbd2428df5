/**
 * The check for lost writes. A witness is a row that only one process writes, and each of its batches requires. If its
 * revision has gone back, the store has lost writes. Some are raised with the batches, and the pulses once a second.
 */
import { randomUUID } from 'node:crypto'
import { messageOf } from '../../engine/events.js'
import { type Batch, type Call, type Committed, type Condition, type Driver, isWritten, LATER } from './driver.js'
import { NoStoreError } from './opening.js'
import { absentId, callUnwatched, ownId } from './own-rows.js'

/** A witness expires like any row, so those of dead processes go away. It is written for only half of that time. */
const LIFETIME = 86_400_000
/** A purge may go by another server's clock, so a row can be gone a little before its time. */
const SURELY_KEPT_MS = LIFETIME - 3_600_000
/** Behind a long transaction PostgreSQL keeps every version of a row, and has to walk through them. */
export const MOST_USES = 1000
const NO_BODY = new Uint8Array()

interface Witness extends Condition {
  readonly createdAt: number
}

/** A call, and the witness that the store has once that call has written. */
interface Raising {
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

/** Whether any of these is lost. `onExpired` hears of each that is gone for its age. */
async function isAnyLost(
  driver: Driver,
  witnesses: readonly Witness[],
  onExpired: (witness: Witness) => void,
): Promise<boolean> {
  for (const witness of witnesses) {
    const fate = await fateOf(driver, witness)
    if (fate === 'lost') return true
    if (fate === 'expired') onExpired(witness)
  }
  return false
}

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
    return { call, witness: { sentAfter: this.acknowledged, ...witness } }
  }

  /**
   * The store has acknowledged `witness`, in a batch that required `checked`. A driver may check on one server and
   * write to its successor, so a witness stands in for earlier ones only once a batch has found them side by side.
   */
  acknowledge(witness: BatchWitness, checked: readonly Acknowledged[]): void {
    const vouchedFor = Math.max(0, ...checked.map(({ sentAfter }) => sentAfter))
    const others = this.latest.filter(({ id, place }) => id !== witness.id && place > vouchedFor)
    this.latest = [...others, { place: ++this.acknowledged, ...witness }]
    this.free.push(witness)
  }

  /** The batch wrote nothing, so its witness is as it was. */
  giveBack(witness: Witness): void {
    this.free.push({ ...witness, least: witness.least - 1 })
  }

  anyLost(): Promise<boolean> {
    return isAnyLost(this.driver, this.latest, (expired) => {
      this.latest = this.latest.filter((other) => other !== expired)
      this.free = []
    })
  }
}

/**
 * The witness that each heartbeat raises. It shows a loss of other processes' writes too. It keeps to its row after
 * a failure: a slow restore locks the rows that it will replace, so a new row would survive the restore and hide it.
 */
class Pulse {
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

  anyLost(): Promise<boolean> {
    return isAnyLost(this.driver, this.rows, (expired) => {
      this.rows = this.rows.filter((other) => other !== expired)
    })
  }
}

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
    const batch = { partition, conditions: [], calls: [{ id: absentId(driver, partition) }] }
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
