/** A person's word that a stopped store may serve again, with whatever it has forgotten. */
import { randomUUID } from 'node:crypto'
import type { Records } from '../../engine/storage/records.js'
import { remedyFor } from '../../engine/storage/store.js'
import { holdAfter, leapAtStart, localTime } from './clock.js'
import type { Driver } from './driver.js'
import { openKeys } from './open-keys.js'
import { hasOtherOrigin } from './origin.js'
import { changed, isOfCopy, newestState, readCopies, type State, type Stop, stateIds, writeCopies } from './state.js'
import { TimeNote } from './time-note.js'
import type { Watch } from './watch.js'

const MOST_TRIES = 5

export interface LossAcceptance {
  readonly by: string
  readonly reason: string
  /** Needed for a store that is not stopped: it has been restored or replaced, and unavez could not see that. */
  readonly restored?: boolean | undefined
  /** Needed for a store that `store copy` has stopped: the other store of that copy will never serve again. */
  readonly otherStoreIsGone?: boolean | undefined
}

export interface AcceptedLoss {
  /** The unfinished operations with steps. Each may have gone on in the lost time, so its next step is in doubt. */
  readonly operationsInDoubt: number
}

export async function acceptLoss(
  watch: Watch,
  driver: Driver,
  records: Records,
  { by, reason, restored, otherStoreIsGone }: LossAcceptance,
): Promise<AcceptedLoss> {
  const timeNote = new TimeNote(driver)
  for (let tries = 0; tries < MOST_TRIES; tries++) {
    const unfinished = await countUnfinished(records)
    // Read before the review, so that the write below loses if the store has changed since it was judged.
    const copies = await readCopies(driver, stateIds(driver))
    await watch.reviewPatiently()
    const [{ stopped }, origin, note] = [watch, await driver.origin?.(), await timeNote.read()]
    const found: State = newestState(copies) ?? { id: randomUUID(), revision: 0 }
    if (stopped && isOfCopy(stopped) && otherStoreIsGone !== true) throw notALoss(stopped)
    const isLoss =
      restored === true || hasOtherOrigin(found, origin) || stopped?.cause === 'lost-writes' || isOfCopy(stopped)
    if (!isLoss && stopped?.cause !== 'clock-leap') throw nothingToAccept(stopped, unfinished)

    const leap = leapAtStart(note.row?.claimedAt, note.now, localTime())
    const changes = {
      stopped: undefined,
      pausingSince: undefined,
      accepted: { by, reason, at: note.now },
      lossAcceptedAt: isLoss ? note.now : found.lossAcceptedAt,
      hold: leap ? holdAfter(leap, found.hold) : found.hold,
      origin: origin ?? found.origin,
    }
    // The time goes first, or a process that resumes would find the same leap again.
    await timeNote.write(note, note.now)
    if (!(await writeCopies(driver, copies, changed(found, changes, note.now)))) continue
    // A review that is under way may have read the old state.
    await watch.review().then(() => watch.review())
    return { operationsInDoubt: isLoss ? unfinished : 0 }
  }
  throw new Error("The store's state keeps changing: try again")
}

export function unfinishedOperations(count: number): string {
  return `${count.toLocaleString('en')} unfinished ${count === 1 ? 'operation' : 'operations'}`
}

async function countUnfinished(records: Records): Promise<number> {
  let count = 0
  for await (const { record } of openKeys(records)) if (record?.attempt?.terms.resumable) count++
  return count
}

function nothingToAccept(stop: Stop | undefined, unfinished: number): Error {
  const standing = stop ? `${stop.detail}, which is no loss. ${remedyFor(stop.cause)}` : 'the store is not stopped'
  return new Error(
    `Nothing was accepted: ${standing}. Only if it has been restored or replaced, and so lacks writes, add ` +
      `--restored (restored: true). That will put ${unfinishedOperations(unfinished)} in doubt`,
  )
}

function notALoss({ cause, detail }: Stop): Error {
  return new Error(
    `Nothing was accepted: the store is stopped because ${detail}. A key that only the other store has would pay ` +
      `twice here. ${remedyFor(cause)}. Only if the other store will never serve again, add --other-store-is-gone`,
  )
}
