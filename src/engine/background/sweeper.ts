import { current } from '../../model/claims.js'
import { isDue } from '../../model/follow-up.js'
import type { KeyRecord, Snapshot } from '../../model/record.js'
import type { Parts } from '../parts.js'
import type { Row } from '../storage/store.js'
import { RENEWAL_INTERVAL_MS, renewOpenKeys } from './open-keys.js'

const PAGE = 200
const PURGE_STEP = 250
/** Long work rests between its calls, so that payments get most of the store's time. */
const REST_FOR_EACH_MS = 4
const LONGEST_REST_MS = 4000

/** Runs the background jobs, each on its own timer, and finds the keys that are due for them. It purges by itself. */
export class Sweeper {
  isStopped = false
  private renewedAt = Number.NEGATIVE_INFINITY
  private readonly timers = new Set<() => void>()
  private readonly rounds = new Set<Promise<void>>()

  constructor(private readonly parts: Pick<Parts, 'settings' | 'runtime' | 'records' | 'payloads'>) {
    this.repeat(parts.settings.sweepIntervalMs, async () => {
      // A build that only imports the guard must not open a lazy store.
      if (!parts.records.isOpen) return
      await this.renew()
      await this.purge()
    })
  }

  /** Runs `job` after each pause of `pauseMs`, until the sweeper stops. */
  repeat(pauseMs: number, job: () => Promise<void>): void {
    if (this.isStopped) return
    const run = (): void => {
      this.timers.delete(cancel)
      void this.track(job()).then(() => this.repeat(pauseMs, job))
    }
    const cancel = this.parts.runtime.after(pauseMs, run, true)
    this.timers.add(cancel)
  }

  /** Makes `stop` wait for this work. */
  track(work: Promise<unknown>): Promise<void> {
    // The store's faults are reported where they happen, and the next round tries again.
    const done = (): void => void this.rounds.delete(round)
    const round = work.then(done, done)
    this.rounds.add(round)
    this.parts.runtime.track?.(round)
    return round
  }

  async stop(): Promise<void> {
    this.isStopped = true
    for (const cancel of this.timers) cancel()
    await Promise.all(this.rounds)
  }

  /** The keys that are due in these queues, from the store's index. */
  async *due(queues: readonly string[]): AsyncGenerator<KeyRecord> {
    const { records } = this.parts
    for (const queue of queues) {
      let after: string | undefined
      for await (const page of this.paced(() => records.list({ due: queue, after, limit: PAGE }))) {
        for (const row of page.rows) {
          if (this.isStopped) return
          // One key that cannot be read or written must not hold up the others.
          const record = await this.confirm(row, page.now, queue).catch(() => undefined)
          if (record) yield record
        }
        after = page.next
        if (after === undefined) break
      }
    }
  }

  /** A key whose lease has lapsed may not be due after all. It is then written as it stands, which files it anew. */
  private async confirm(row: Row, now: number, queue: string): Promise<KeyRecord | undefined> {
    const { records } = this.parts
    const listed: Snapshot = { now, record: records.decode(row) }
    const record = current(listed)
    if (!record || record.state === 'running' || record.attempt?.terms.queue !== queue) return undefined
    if (isDue(record, now)) return record
    await records.update(listed, (seen) => (seen === listed ? record : undefined))
    return undefined
  }

  private async renew(): Promise<void> {
    const startedAt = this.parts.runtime.now()
    if (startedAt - this.renewedAt < RENEWAL_INTERVAL_MS) return
    const pages = renewOpenKeys(this.parts)
    for await (const { done } of this.paced(() => pages.next())) if (done) break
    this.renewedAt = startedAt
  }

  private async purge(): Promise<void> {
    for await (const purged of this.paced(() => this.parts.records.purge(PURGE_STEP))) {
      if (purged !== PURGE_STEP) return
    }
  }

  /** The results of `call`, made again and again until the sweeper stops. Each call earns a rest before the next. */
  private async *paced<Result>(call: () => Promise<Result>): AsyncGenerator<Result> {
    const { runtime } = this.parts
    while (!this.isStopped) {
      const startedAt = runtime.now()
      const result = await call()
      const tookMs = runtime.now() - startedAt
      yield result
      // A call can seem to take hours, if the process was frozen in it.
      await this.rest(Math.min(REST_FOR_EACH_MS * tookMs, LONGEST_REST_MS))
    }
  }

  /** It ends early if the sweeper stops. */
  private rest(ms: number): Promise<void> {
    const { runtime } = this.parts
    if (runtime.skip || this.isStopped) return Promise.resolve()
    return new Promise((resolve) => {
      let cancel: (() => void) | undefined
      const end = (): void => {
        cancel?.()
        this.timers.delete(end)
        resolve()
      }
      this.timers.add(end)
      cancel = runtime.after(ms, end)
    })
  }
}
