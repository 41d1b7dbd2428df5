import type { Attempt } from '../running/attempt.js'
import type { KeyId } from '../storage/store.js'
import type { Sweeper } from './sweeper.js'

/** How soon after its lease has lapsed, or its pause has passed, a defined operation is resumed. */
const POLL_MS = 500
const MOST_RUNNING = 256
/** What does not fit stays in the store's queue, for a later poll. */
const MOST_WAITING_FOR_A_TENANT = 500

interface Background<Client> {
  readonly queues: readonly string[]
  readonly mostForATenant: number
  /** Undefined if the key is no longer due. */
  claim(id: KeyId): Promise<Attempt<Client> | undefined>
  run(attempt: Attempt<Client>): Promise<unknown>
}

interface Share {
  readonly waiting: Set<string>
  running: number
}

/** Runs one defined operation in the background. Each tenant has a share, so that a slow one delays no other. */
export class Resumer<Client = unknown> {
  private readonly shares = new Map<string, Share>()
  private running = 0

  constructor(
    private readonly sweeper: Sweeper,
    sweepIntervalMs: number,
    private readonly background: Background<Client>,
  ) {
    sweeper.repeat(Math.min(POLL_MS, sweepIntervalMs), () => this.poll())
  }

  /** Runs a new attempt now if its tenant's share has room. Otherwise its key is left in the queue. */
  async take(attempt: Attempt<Client>): Promise<void> {
    const { tenant } = attempt.claimed
    if (this.hasRoomFor(tenant)) void this.sweeper.track(this.work(tenant, attempt))
    else await attempt.finish({ outcome: 'not-executed', reason: { cause: 'queued' } })
  }

  private async poll(): Promise<void> {
    for await (const { tenant, key } of this.sweeper.due(this.background.queues)) {
      if (this.running >= MOST_RUNNING) return
      const { waiting } = this.shareOf(tenant)
      if (waiting.size < MOST_WAITING_FOR_A_TENANT) waiting.add(key)
      if (this.hasRoomFor(tenant)) void this.sweeper.track(this.work(tenant, undefined))
    }
  }

  /** One lane of a tenant's share. It ends when none of that tenant's keys is waiting. */
  private async work(tenant: string, first: Attempt<Client> | undefined): Promise<void> {
    const share = this.shareOf(tenant)
    share.running++
    this.running++
    if (first) await this.run(first)
    for (const key of share.waiting) {
      if (this.sweeper.isStopped) break
      share.waiting.delete(key)
      // A fault of the store is reported where it happens, and the key stays due.
      const attempt = await this.background.claim({ tenant, key }).catch(() => undefined)
      if (attempt) await this.run(attempt)
    }
    this.running--
    if (--share.running === 0) this.shares.delete(tenant)
  }

  /** How a run ends is in its record and its events. One that hangs gives up its lane at its timeout. */
  private async run(attempt: Attempt<Client>): Promise<void> {
    const timedOut = new Promise((resolve) => attempt.onTimeout(resolve))
    await Promise.race([this.background.run(attempt).catch(() => {}), timedOut])
  }

  private hasRoomFor(tenant: string): boolean {
    return this.running < MOST_RUNNING && (this.shares.get(tenant)?.running ?? 0) < this.background.mostForATenant
  }

  private shareOf(tenant: string): Share {
    const share = this.shares.get(tenant) ?? { waiting: new Set(), running: 0 }
    this.shares.set(tenant, share)
    return share
  }
}
