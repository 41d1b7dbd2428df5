import type { Watch } from './watch.js'

const BEAT_MS = 1000
const BEATS_PER_TIME_NOTE = 5
/** A server loses the latest writes of all its partitions together, so a sample of them is enough. */
const SAMPLE_EVERY = 8

/**
 * Lets an idle process notice a loss, and a stopped one its acceptance. Each beat writes a witness, so the process
 * also notices when the store has gone back to a time at which only other processes were writing keys.
 */
export class Heartbeat {
  private timer: NodeJS.Timeout | undefined
  private beating: Promise<void> | undefined
  private beats = 0
  /** The partitions with a batch that no beat has checked yet. */
  private readonly unchecked = new Set<number>()

  constructor(
    private readonly watch: Watch,
    private readonly partitions: readonly number[],
  ) {
    this.timer = setInterval(() => this.start(), BEAT_MS).unref()
  }

  sawBatch(partition: number): void {
    this.unchecked.add(partition)
  }

  async stop(): Promise<void> {
    clearInterval(this.timer)
    await this.beating
  }

  private start(): void {
    // An outage is reported by the calls that it fails.
    this.beating ??= this.beat()
      .catch(() => {})
      .finally(() => (this.beating = undefined))
  }

  private async beat(): Promise<void> {
    const { watch, partitions } = this
    if (watch.stopped) return watch.review()
    const inTurn = ++this.beats % partitions.length
    const due = partitions.filter(
      (partition) => this.unchecked.delete(partition) || partition % SAMPLE_EVERY === 0 || partition === inTurn,
    )
    await Promise.allSettled(due.map((partition) => watch.commit(partition, [])))
    if (this.beats % BEATS_PER_TIME_NOTE === 0 && !watch.stopped) await watch.refreshTimeNote()
  }
}
