import { current } from '../../model/claims.js'
import { isDue, queueOf } from '../../model/follow-up.js'
import { type KeyRecord, leftNoTrace, openWait, type Snapshot, signalFor } from '../../model/record.js'
import type { KeyId, Row } from '../storage/store.js'
import { type LaneLimits, Lanes, type Rank } from './lanes.js'
import type { Served, Sweeper } from './sweeper.js'

const PAGE = 200
/** A write is dated before it commits, so a row can still appear among those that fell due this lately. */
const LAG_MS = 1000
/** A poll reads at full speed for this long, so that a key behind a backlog is found at once. */
const FREE_MS = 2000
/** A queue is read from its start again after this long for each key that waits here, for a row that came later still. */
const REREAD_AFTER_MS_FOR_EACH = 100
const REREAD_WITHIN_MS = 60_000
/** A queue that takes long to read is left for so many times as long besides. */
const REREAD_REST = 10

export interface DueWork extends LaneLimits {
  /** What `runDue` counts it as. */
  readonly kind: Served['work']['kind']
  readonly queues: readonly string[]
  readonly pollMs: number
  /** False if the key is no longer due. It rejects if the store fails. */
  perform(id: KeyId): Promise<boolean>
}

/**
 * Takes the keys that fall due in some queues to their lanes. It remembers those that must wait for one, and reads on
 * from where it was. So a backlog is read once, and hides no key behind it.
 */
export class DueKeys implements Served {
  readonly lanes: Lanes
  private cursors = new Map<string, string>()
  /** Undefined while one is under way. */
  private lastWholeRead: { endedAt: number; tookMs: number } | undefined = { endedAt: -Infinity, tookMs: 0 }
  /** A key is still due, and may lie before the cursor. */
  private hasDropped = false

  constructor(
    private readonly sweeper: Sweeper,
    readonly work: DueWork,
  ) {
    this.lanes = new Lanes(sweeper, work, (id) => this.perform(id))
    sweeper.serve(this)
  }

  async poll(): Promise<void> {
    if (this.needsWholeRead()) {
      if (this.lanes.waiting < PAGE) {
        this.cursors = new Map()
        return this.readWhole(this.cursors, FREE_MS)
      }
      // A long queue takes its time, and must not keep the polls from its end.
      void this.sweeper.track(this.readWhole(new Map(), 0))
    }
    for (const queue of this.work.queues) await this.read(queue, this.cursors, FREE_MS)
  }

  private needsWholeRead(): boolean {
    if (!this.lastWholeRead) return false
    const { endedAt, tookMs } = this.lastWholeRead
    const pauseMs = Math.min(REREAD_AFTER_MS_FOR_EACH * this.lanes.waiting, REREAD_WITHIN_MS + REREAD_REST * tookMs)
    return this.hasDropped || this.sweeper.parts.runtime.now() - endedAt >= pauseMs
  }

  private async readWhole(cursors: Map<string, string>, freeMs: number): Promise<void> {
    const { runtime } = this.sweeper.parts
    const startedAt = runtime.now()
    this.lastWholeRead = undefined
    this.hasDropped = false
    try {
      for (const queue of this.work.queues) await this.read(queue, cursors, freeMs)
    } catch (error) {
      this.hasDropped = true
      throw error
    } finally {
      this.lastWholeRead = { endedAt: runtime.now(), tookMs: runtime.now() - startedAt }
    }
  }

  private async read(queue: string, cursors: Map<string, string>, freeMs: number): Promise<void> {
    const { sweeper, lanes } = this
    let after = cursors.get(queue)
    let settledBy = Infinity
    const pages = sweeper.paced(() => sweeper.parts.records.list({ due: queue, after, limit: PAGE }), freeMs)
    for await (const { now, rows, next } of pages) {
      // One key that cannot be read or written must not hold up the others.
      const records = await Promise.all(rows.map((row) => this.confirm(row, now, queue).catch(() => undefined)))
      for (const record of records) if (record) lanes.add(record, rankOf(record))
      lanes.fill()
      settledBy = Math.min(settledBy, now - LAG_MS)
      const settled = rows.findLast(({ at }) => at !== undefined && at < settledBy)
      if (settled) cursors.set(queue, settled.cursor)
      after = next
      if (after === undefined) return
    }
  }

  /** A key whose lease has lapsed may not be due after all. It is then written as it stands, which files it anew. */
  private async confirm(row: Row, now: number, queue: string): Promise<KeyRecord | undefined> {
    const { records } = this.sweeper.parts
    const listed: Snapshot = { now, record: records.decode(row) }
    const record = current(listed)
    if (!record || record.state === 'running' || queueOf(record) !== queue) return undefined
    if (isDue(record, now)) return record
    await records.update(listed, (seen) => (seen === listed ? record : undefined))
    return undefined
  }

  private async perform(id: KeyId): Promise<boolean> {
    try {
      return await this.work.perform(id)
    } catch {
      // The fault is reported where it happens.
      this.hasDropped = true
      return false
    }
  }
}

function rankOf(record: KeyRecord): Rank {
  const wait = openWait(record)
  if (record.cancel || (wait && signalFor(record, wait))) return 'woken'
  return record.effects.every(leftNoTrace) ? 'new' : 'begun'
}
