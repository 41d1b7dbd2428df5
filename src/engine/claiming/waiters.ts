import { current } from '../../model/claims.js'
import type { Snapshot } from '../../model/record.js'
import type { Parts } from '../parts.js'
import { type KeyId, nameOf } from '../storage/store.js'

/** The pause between two looks at a key doubles, so that short work is not waited for much longer than it takes. */
const FIRST_PAUSE_MS = 3
const LONGEST_PAUSE_MS = 50
/** A tenant may have so many waiters for each place that it leaves free. Alone, it gets nine tenths of them. */
const TAKEN_FOR_EACH_LEFT = 9

/** The key once it has stopped running, or why the wait ended without that. */
type Awaited = Snapshot | 'gave-up' | 'store-failed'

interface Watch {
  readonly id: KeyId
  readonly waiters: Set<(awaited: Awaited) => void>
  polling: boolean
  cancelPoll?(): void
}

/** Duplicates that wait for a running key. A local owner wakes them; otherwise those of one key share a poll. */
export class Waiters {
  private readonly watches = new Map<string, Watch>()
  private readonly countByTenant = new Map<string, number>()
  private count = 0

  constructor(
    private readonly parts: Pick<Parts, 'settings' | 'runtime' | 'records'>,
    private readonly isRunningHere: (name: string) => boolean,
  ) {}

  get size(): number {
    return this.count
  }

  wait({ tenant, key }: KeyId, ms: number): Promise<Awaited> | 'gave-up' | 'no-room' {
    if (ms <= 0) return 'gave-up'
    if (!this.hasRoomFor(tenant)) return 'no-room'
    const name = nameOf({ tenant, key })
    const watch = this.watches.get(name) ?? { id: { tenant, key }, waiters: new Set(), polling: false }
    this.watches.set(name, watch)
    this.countIn(tenant, 1)
    if (watch.waiters.size === 0) this.pollAfter(FIRST_PAUSE_MS, name, watch)
    return new Promise((resolve) => {
      const wake = (awaited: Awaited): void => {
        cancel()
        watch.waiters.delete(wake)
        this.countIn(tenant, -1)
        if (watch.waiters.size === 0) {
          this.watches.delete(name)
          watch.cancelPoll?.()
        }
        resolve(awaited)
      }
      const cancel = this.parts.runtime.after(ms, () => wake('gave-up'))
      watch.waiters.add(wake)
    })
  }

  notify(name: string, seen: Snapshot): void {
    const watch = this.watches.get(name)
    if (watch) this.wake(watch, seen)
  }

  dismiss(): void {
    for (const watch of this.watches.values()) for (const wake of watch.waiters) wake('gave-up')
  }

  private hasRoomFor(tenant: string): boolean {
    const left = this.parts.settings.limits.waiters - this.count - 1
    const own = this.countByTenant.get(tenant) ?? 0
    return own === 0 ? left >= 0 : own < TAKEN_FOR_EACH_LEFT * left
  }

  private countIn(tenant: string, change: number): void {
    const own = (this.countByTenant.get(tenant) ?? 0) + change
    if (own === 0) this.countByTenant.delete(tenant)
    else this.countByTenant.set(tenant, own)
    this.count += change
  }

  private wake(watch: Watch, seen: Snapshot): void {
    const state = current(seen)?.state ?? 'released'
    if (state === 'running') return
    for (const wake of watch.waiters) {
      wake(seen)
      // Only one can claim a free key, so the rest go on waiting, for that one.
      if (state === 'released' || (state === 'paused' && !seen.record?.definition?.isHandedOver)) return
    }
  }

  private pollAfter(pauseMs: number, name: string, watch: Watch): void {
    watch.cancelPoll = this.parts.runtime.after(pauseMs, () => {
      this.pollAfter(Math.min(2 * pauseMs, LONGEST_PAUSE_MS), name, watch)
      if (!watch.polling && !this.isRunningHere(name)) void this.look(watch)
    })
  }

  private async look(watch: Watch): Promise<void> {
    watch.polling = true
    // Whoever joins during the read may know of a later record than it returns.
    const present = { ...watch, waiters: new Set(watch.waiters) }
    const awaited = await this.parts.records.read(watch.id).catch(() => 'store-failed' as const)
    watch.polling = false
    for (const wake of present.waiters) if (!watch.waiters.has(wake)) present.waiters.delete(wake)
    if (awaited === 'store-failed') for (const wake of present.waiters) wake(awaited)
    else this.wake(present, awaited)
  }
}
