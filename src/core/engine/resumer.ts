import type { KeyId } from '../storage/store.js'
import type { Sweeper } from './sweeper.js'

/** How soon after its lease has lapsed, or its pause has passed, a defined operation is resumed. */
const POLL_MS = 500
const MOST_RUNNING = 256
/** What does not fit stays in the store's queue, for a later poll. */
const MOST_WAITING_FOR_A_TENANT = 500

interface TenantQueue {
  readonly waiting: Set<string>
  readonly running: Set<string>
}

/** Resumes the due keys of one defined operation. Each tenant has a share, so that a slow one delays no other. */
export class Resumer {
  private readonly tenants = new Map<string, TenantQueue>()
  private running = 0

  constructor(
    private readonly sweeper: Sweeper,
    private readonly queues: readonly string[],
    private readonly mostForATenant: number,
    sweepIntervalMs: number,
    private readonly resume: (id: KeyId) => Promise<void>,
  ) {
    sweeper.repeat(Math.min(POLL_MS, sweepIntervalMs), () => this.poll())
  }

  private async poll(): Promise<void> {
    for await (const { tenant, key } of this.sweeper.due(this.queues)) {
      if (this.running >= MOST_RUNNING) return
      const queue = this.tenants.get(tenant) ?? { waiting: new Set(), running: new Set() }
      this.tenants.set(tenant, queue)
      if (!queue.running.has(key) && queue.waiting.size < MOST_WAITING_FOR_A_TENANT) queue.waiting.add(key)
      if (queue.running.size < this.mostForATenant) void this.sweeper.track(this.work(tenant, queue))
    }
  }

  private async work(tenant: string, queue: TenantQueue): Promise<void> {
    this.running++
    for (const key of queue.waiting) {
      if (this.sweeper.isStopped) break
      queue.waiting.delete(key)
      queue.running.add(key)
      // How the run ended is in its record and its events.
      await this.resume({ tenant, key }).catch(() => {})
      queue.running.delete(key)
    }
    this.running--
    if (queue.running.size === 0) this.tenants.delete(tenant)
  }
}
