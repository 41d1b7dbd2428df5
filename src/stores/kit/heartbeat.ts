import type { Watch } from './watch.js'

export const BEAT_MS = 1000
const BEATS_PER_TIME_NOTE = 5

/**
 * Lets an idle process notice a loss, and a stopped one its acceptance. Each beat raises a pulse in every partition,
 * so the process also notices when a server has gone back to a time at which only other processes were writing keys.
 * A command's beat writes nothing, and only looks for the end of a stop.
 */
export class Heartbeat {
  private readonly timer: NodeJS.Timeout
  private beating: Promise<void> | undefined
  private beats = 0

  constructor(
    private readonly watch: Watch,
    private readonly partitions: readonly number[],
  ) {
    this.timer = setInterval(() => void this.beatNow(), BEAT_MS).unref()
  }

  /** It never rejects: an outage is reported by the calls that it fails. */
  beatNow(): Promise<void> {
    this.beating ??= this.beat()
      .catch(() => {})
      .finally(() => (this.beating = undefined))
    return this.beating
  }

  async stop(): Promise<void> {
    clearInterval(this.timer)
    await this.beating
  }

  private async beat(): Promise<void> {
    const { watch, partitions } = this
    if (watch.stopped) await watch.review()
    if (watch.stopped || watch.isCommand) return
    await Promise.allSettled(partitions.map((partition) => watch.commit(partition, [])))
    if (++this.beats % BEATS_PER_TIME_NOTE === 0 && !watch.stopped) await watch.refreshTimeNote()
    if (!watch.stopped) await watch.checkOrigin()
  }
}
