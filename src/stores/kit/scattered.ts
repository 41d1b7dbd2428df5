import { type Call, type Committed, type Condition, type Driver, isWritten } from './driver.js'
import { Witnesses } from './witnesses.js'

/** A server with its share of the rows then has none of them for fewer than one process in 2,900. */
const FOR_EACH_SERVER = 8

/** What one batch adds for the scattered witnesses. */
interface Addition {
  readonly conditions: readonly Condition[]
  readonly calls: readonly Call[]
  /** Takes the answers to `calls`, once the batch has committed. */
  acknowledge(answers: Committed['answers']): void
}

/**
 * Where a store spreads rows over its servers by itself, a batch's witness vouches for one server only. So each
 * heartbeat also writes witnesses under many random names, and each server gets some, wherever rows move.
 */
export class ScatteredWitnesses {
  readonly all: readonly Witnesses[]

  /** There are enough for one more server than the store has now. */
  constructor(driver: Driver, servers: number) {
    this.all = Array.from({ length: FOR_EACH_SERVER * (servers + 1) }, () => new Witnesses(driver, 0))
  }

  /** Every batch requires them all. However recent the last check was, a batch can wait while a server is restored. */
  addTo(isHeartbeat: boolean, now: number): Addition {
    const conditions = this.all.flatMap(({ latest }) => latest)
    const writes = isHeartbeat ? this.all.map((witnesses) => ({ witnesses, ...witnesses.next(now) })) : []
    return {
      conditions,
      calls: writes.map(({ call }) => ({ ...call, isWitness: false })),
      acknowledge: (answers) => {
        for (const [index, { witnesses, witness }] of writes.entries())
          if (isWritten(answers[index])) witnesses.acknowledge(witness, conditions)
      },
    }
  }
}
