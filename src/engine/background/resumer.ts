import type { Attempt } from '../running/attempt.js'
import type { KeyId } from '../storage/store.js'
import { DueKeys } from './due-keys.js'
import type { Lanes, Rank } from './lanes.js'
import type { Sweeper } from './sweeper.js'

/** How soon after it has fallen due a defined operation is resumed. */
const POLL_MS = 500
const MOST_RUNNING = 256

interface Background<Client> {
  readonly queues: readonly string[]
  readonly mostForATenant: number
  /** Undefined if the key is no longer due. It rejects if the store fails. */
  claim(id: KeyId): Promise<Attempt<Client> | undefined>
  run(attempt: Attempt<Client>): Promise<unknown>
}

/** Runs one defined operation in the background. Each tenant has a share, so that a slow one delays no other. */
export class Resumer<Client = unknown> {
  private readonly lanes: Lanes

  constructor(
    private readonly sweeper: Sweeper,
    sweepIntervalMs: number,
    private readonly background: Background<Client>,
  ) {
    this.lanes = new DueKeys(sweeper, {
      kind: 'resumed',
      queues: background.queues,
      pollMs: Math.min(POLL_MS, sweepIntervalMs),
      most: MOST_RUNNING,
      mostForATenant: background.mostForATenant,
      perform: (id) => this.resume(id),
    }).lanes
  }

  /** Runs a new attempt now if its tenant's share has room. Otherwise its key is queued. */
  async take(attempt: Attempt<Client>): Promise<void> {
    const { claimed } = attempt
    if (this.lanes.hasRoomFor(claimed.tenant)) return this.lanes.occupy(claimed.tenant, this.run(attempt))
    await attempt.finish({ outcome: 'not-executed', reason: { cause: 'queued' } })
    this.wake(claimed, 'new')
  }

  /** This process knows that the key is due now, so it goes to its lane with no poll. */
  wake(id: KeyId, rank: Rank = 'woken'): void {
    this.lanes.add(id, rank)
    this.lanes.fill()
  }

  private async resume(id: KeyId): Promise<boolean> {
    const attempt = await this.background.claim(id)
    return attempt !== undefined && this.run(attempt)
  }

  /** How a run ends is in its record and its events. One that hangs gives up its lane at its timeout. */
  private async run(attempt: Attempt<Client>): Promise<true> {
    attempt.yieldWhen(() => !this.sweeper.mayStart)
    const timedOut = new Promise((resolve) => attempt.onTimeout(resolve))
    await Promise.race([this.background.run(attempt).catch(() => {}), timedOut])
    this.sweeper.noteRun(attempt.claimed)
    return true
  }
}
