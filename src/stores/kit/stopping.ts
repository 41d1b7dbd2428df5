/**
 * How a person stops a store, and lets it serve again. A pause is planned, and loses nothing: first no work starts, and
 * then nothing is written. To accept a loss is to give one's word that a stopped store may serve with what it has.
 */

import { randomUUID } from 'node:crypto'
import { setTimeout as sleep } from 'node:timers/promises'
import { isNoteTenant } from '../../engine/storage/notes.js'
import type { Records } from '../../engine/storage/records.js'
import { type RowQuery, remedyFor, UnreadableRecordError } from '../../engine/storage/store.js'
import { current } from '../../model/claims.js'
import { isOpen, type KeyRecord, type Snapshot } from '../../model/record.js'
import { holdAfter, leapAtStart, localTime, TimeNote } from './clock.js'
import type { Driver } from './driver.js'
import { BEAT_MS } from './heartbeat.js'
import { CONDITIONS_LAST_MS } from './rounds.js'
import {
  changed,
  dateOf,
  hasOtherOrigin,
  isOfCopy,
  isPause,
  newestState,
  pauseAt,
  readStateRows,
  type State,
  type Stop,
  writeStateRows,
} from './state.js'
import type { Unwatched } from './unwatched.js'
import type { Watch } from './watch.js'

const POLL_MS = 250

export interface PauseOptions {
  /** Hears, a few times a second, how many running keys the pause still waits for. */
  readonly onWait?: ((running: number) => void) | undefined
}

export interface ResumeOptions {
  /** Needed for a restored copy of a paused store: your word that the store it came from has served nothing since. */
  readonly originalNeverResumed?: boolean | undefined
}

/** It is safe to repeat, and finishes a pause that was cut short. */
export async function pause(watch: Watch, store: Unwatched, records: Records, options: PauseOptions): Promise<void> {
  await watch.reviewPatiently()
  assertNoOtherStop('paused', watch.stopped)
  const origin = await store.origin()
  const begun = await store.changeState((state, now) => {
    assertNoOtherStop('paused', state.stopped)
    return state.stopped ? undefined : { pausingSince: state.pausingSince ?? now, origin: state.origin ?? origin }
  })
  if (!begun.stopped) {
    // A claim that read the old state may still be on its way.
    await sleep(CONDITIONS_LAST_MS)
    await drain(watch, records, options)
    await store.changeState(({ stopped, pausingSince }, now) => {
      assertNoOtherStop('paused', stopped)
      if (stopped) return undefined
      if (pausingSince !== begun.pausingSince) throw new Error('The store is not paused: it was resumed meanwhile')
      return { stopped: pauseAt(now), pausingSince: undefined }
    })
  }
  // By then the last write has landed, and each process has heard of the pause, so it takes no restore for a loss.
  await sleep(BEAT_MS + CONDITIONS_LAST_MS)
  await watch.review()
}

/** It also calls off a pause that has not been finished. A store that serves is left as it is. */
export async function resume(watch: Watch, store: Unwatched, { originalNeverResumed }: ResumeOptions): Promise<void> {
  await watch.reviewPatiently()
  assertNoOtherStop('resumed', watch.stopped)
  const origin = await store.origin()
  await store.changeState((state, reopenedAt) => {
    assertNoOtherStop('resumed', state.stopped)
    if (!state.stopped) return state.pausingSince === undefined ? undefined : { pausingSince: undefined, reopenedAt }
    if (hasOtherOrigin(state, origin) && originalNeverResumed !== true) throw mayBeStale('resumed', state.stopped)
    return { stopped: undefined, reopenedAt, origin: origin ?? state.origin }
  })
  await watch.review()
}

/** Every copy of a paused store is paused, also one that the original has long since left behind. */
export function mayBeStale(verb: string, { at }: Stop): Error {
  return new Error(
    `Nothing was ${verb}: this is a restored copy of a store that was paused at ${dateOf(at)}. If the original has ` +
      'not served since then, and never will, run: npx unavez store resume --store URL --original-never-resumed. ' +
      `Otherwise this copy lacks keys, which would pay again. ${remedyFor('lost-writes')}`,
  )
}

/** Waits until no key is running. Each attempt ends by its timeout, or by its lease if its process is dead or frozen. */
async function drain(watch: Watch, records: Records, { onWait }: PauseOptions): Promise<void> {
  for (;;) {
    await watch.review()
    if (watch.stopped || watch.state?.pausingSince === undefined) return
    let running = 0
    for await (const seen of openKeys(records, { untallied: true })) {
      if ((await records.update(seen, lapsed)).record?.state === 'running') running++
    }
    if (running === 0) return
    onWait?.(running)
    await sleep(POLL_MS)
  }
}

/** A lapse is written down, because that alone keeps a frozen owner from committing its transaction in the pause. */
function lapsed(seen: Snapshot): KeyRecord | undefined {
  const record = current(seen)
  return seen.record?.state === 'running' && record?.state !== 'running' ? record : undefined
}

function assertNoOtherStop(verb: string, stop: Stop | undefined): void {
  if (!stop || isPause(stop)) return
  throw new Error(`Nothing was ${verb}: the store is stopped, because ${stop.detail}. ${remedyFor(stop.cause)}`)
}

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
    const stateRows = await readStateRows(driver)
    await watch.reviewPatiently()
    const [{ stopped }, origin, note] = [watch, await driver.origin?.(), await timeNote.read()]
    const found: State = newestState(stateRows) ?? { id: randomUUID(), revision: 0 }
    if (stopped && isOfCopy(stopped) && otherStoreIsGone !== true) throw notALoss(stopped)
    const isLoss =
      restored === true || hasOtherOrigin(found, origin) || stopped?.cause === 'lost-writes' || isOfCopy(stopped)
    if (!isLoss && stopped?.cause !== 'clock-leap') throw nothingToAccept(stopped, unfinished)

    const leap = leapAtStart(note.row?.claimedAt, note.now, localTime())
    const changes = {
      stopped: undefined,
      pausingSince: undefined,
      reopenedAt: note.now,
      accepted: { by, reason, at: note.now },
      lossAcceptedAt: isLoss ? note.now : found.lossAcceptedAt,
      hold: leap ? holdAfter(leap, found.hold) : found.hold,
      origin: origin ?? found.origin,
    }
    // The time goes first, or a process that resumes would find the same leap again.
    await timeNote.write(note, note.now)
    if (!(await writeStateRows(driver, stateRows, changed(found, changes, note.now)))) continue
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
  for await (const { record } of openKeys(records))
    if (record && isOpen(record) && record.attempt?.terms.resumable) count++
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

const PAGE = 200

/** The keys that do not expire, some of which have ended. A damaged one is left out, since nothing runs on it. */
async function* openKeys(records: Records, filter: Pick<RowQuery, 'untallied'> = {}): AsyncGenerator<Snapshot> {
  let after: string | undefined
  do {
    const { now, rows, next } = await records.list({ ...filter, open: true, keysOnly: true, after, limit: PAGE })
    for (const row of rows.filter(({ tenant }) => !isNoteTenant(tenant))) {
      try {
        yield { now, record: records.decode(row) }
      } catch (error) {
        if (!(error instanceof UnreadableRecordError)) throw error
      }
    }
    after = next
  } while (after !== undefined)
}
