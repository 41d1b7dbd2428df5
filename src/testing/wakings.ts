import { current } from '../model/claims.js'
import { dueAt } from '../model/follow-up.js'
import { isKept, isOpen, type KeyRecord, openWait } from '../model/record.js'

/** A time at which a sweep would take a wait, a sleep or a batch forward. */
export interface Waking {
  readonly at: number
  readonly isBatch: boolean
  /** Of its key, which has another once it has gone on. */
  readonly revision: number
}

/** Earliest first. A batch is left alone until one of its items has ended, so that days of waiting cost nothing. */
export function wakingsOf(stored: readonly KeyRecord[], now: number): Waking[] {
  const records = stored.filter(isKept).flatMap((record) => current({ record, now }) ?? [])
  const endedItems = records.filter((record) => !isOpen(record))
  const hasNews = (batch: KeyRecord): boolean =>
    endedItems.some(
      ({ batches, writtenAt }) => writtenAt >= batch.writtenAt && batches.some(({ key }) => key === batch.key),
    )
  const wakings = records.flatMap((record) => {
    const wait = openWait(record)
    const isBatch = wait?.kind === 'batch'
    const goesOn = isBatch ? !wait.counts || hasNews(record) : wait || record.batches.length > 0
    const at = goesOn && record.state !== 'running' ? dueAt(record, now) : undefined
    return at === undefined ? [] : [{ at: Math.max(at, now), isBatch, revision: record.revision }]
  })
  return wakings.sort((a, b) => a.at - b.at)
}
