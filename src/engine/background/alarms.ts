/** Spares a short wait, or a batch whose items have ended, its time until a poll. If an alarm is lost, the poll still comes. */
import { type ItemCounts, isOpen, type KeyRecord, openWait, wakeTime } from '../../model/record.js'
import { type KeyId, nameOf } from '../storage/store.js'
import type { Resumer } from './resumer.js'
import type { Sweeper } from './sweeper.js'

/** A poll comes within this time. Beside a longer wait that is soon enough, and the key needs no timer. */
const SHORT_MS = 1000
/** Times are rounded, and a timer may fire a little early. */
const MARGIN_MS = 2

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
    const { runtime, settings } = sweeper.parts
    if (saved && !isOpen(saved)) for (const batch of saved.batches) this.countEnd({ tenant, key: batch.key })
    const id = { tenant, key }
    const name = nameOf(id)
    const watch = batches.get(name)
    batches.delete(name)
    if (saved?.state !== 'waiting' || !settings.background) return

    const wake = (): void => resumer.wake(id, 'begun')
    const dueInMs = Math.max(0, wakeTime(saved) - saved.writtenAt)
    const counts = openWait(saved)?.counts
    if (watch && counts) {
      // By then some process has made the next look.
      const cancel = runtime.after(dueInMs + SHORT_MS, () => batches.get(name) === watch && batches.delete(name), true)
      batches.set(name, watch)
      watch.open = openIn(counts)
      watch.hurry = () => {
        cancel()
        batches.delete(name)
        if (sweeper.mayStart) void sweeper.track(sweeper.hurry(id).then(wake))
      }
      if (watch.ended >= watch.open) watch.hurry()
    } else if (dueInMs <= SHORT_MS) runtime.after(dueInMs + MARGIN_MS, wake, true)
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
