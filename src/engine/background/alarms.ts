/** Spares a batch or a short wait its time until the next poll. The store's queue stays in charge, so an alarm may be lost. */
import { type ItemCounts, isOpen, type KeyRecord, openWait, wakeTime } from '../../model/record.js'
import { type KeyId, nameOf } from '../storage/store.js'
import type { Resumer } from './resumer.js'
import type { Sweeper } from './sweeper.js'

/** Beside a longer wait a poll is soon enough, and the key needs no timer. A batch never waits for over a minute. */
const SHORT_MS = 1000

/** A batch whose last look was made by this process. */
interface Watch {
  /** Its items that have ended here since that look began. */
  ended: number
  /** Those that the look found open. Undefined while it is under way. */
  open?: number
  hurry?(): void
}

export class Alarms {
  private readonly batches = new Map<string, Watch>()

  constructor(private readonly sweeper: Sweeper) {}

  beforeLook(batch: KeyId): void {
    this.batches.set(nameOf(batch), { ended: 0 })
  }

  /** `saved` is how a run has left its key. */
  afterRun({ tenant, key }: KeyId, saved: KeyRecord | undefined, resumer: Pick<Resumer, 'wake'>): void {
    const { batches, sweeper } = this
    if (saved && !isOpen(saved)) for (const batch of saved.batches) this.countEnd({ tenant, key: batch.key })
    const id = { tenant, key }
    const name = nameOf(id)
    const watch = batches.get(name)
    batches.delete(name)
    if (saved?.state !== 'waiting' || !sweeper.parts.settings.background) return
    const counts = openWait(saved)?.counts
    const dueInMs = (wakeTime(saved) ?? Infinity) - saved.writtenAt
    if (!counts && dueInMs > SHORT_MS) return

    const ring = (): void => {
      cancel()
      if (batches.get(name) === watch) batches.delete(name)
      resumer.wake(id, 'begun')
    }
    // The times are rounded, and a timer may fire a little early.
    const cancel = sweeper.parts.runtime.after(Math.max(0, dueInMs) + 2, ring, true)
    if (!watch || !counts) return
    batches.set(name, watch)
    watch.open = openIn(counts)
    watch.hurry = () => void (sweeper.mayStart && sweeper.track(sweeper.hurry(id).then(ring)))
    if (watch.ended >= watch.open) watch.hurry()
  }

  /** A look reads every open item. So it comes early only after as many have ended, and adds no more than a read to each. */
  private countEnd(batch: KeyId): void {
    const watch = this.batches.get(nameOf(batch))
    if (watch && ++watch.ended === watch.open) watch.hurry?.()
  }
}

function openIn({ running = 0, paused = 0, waiting = 0, unknown = 0 }: ItemCounts): number {
  return running + paused + waiting + unknown
}
