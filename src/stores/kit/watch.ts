import { randomUUID } from 'node:crypto'
import { type KeyId, type Reading, remedyFor, StoreStoppedError } from '../../core/storage/store.js'
import {
  type Anchor,
  type Hold,
  holdAfter,
  isNear,
  type Leap,
  leapAtStart,
  leapSince,
  localTime,
  TOLERANCE_MS,
} from './clock.js'
import type { Call, Committed, Driver } from './driver.js'
import { LossCheck } from './loss-check.js'
import { NoStoreError } from './opening.js'
import { callUnwatched, ownId, partitionsOf, replace } from './own-rows.js'
import {
  type Copy,
  changed,
  isOfCopy,
  type LossAcceptance,
  NEVER,
  newestState,
  readCopies,
  type State,
  type Stop,
  stateIds,
  writeCopies,
} from './state.js'

const MOST_TRIES = 5
const ANCHOR_EVERY_MS = 1000

/**
 * Sends each batch on the conditions that the store's state is the one that this process knows, and that the store
 * still has this process's witnesses. When a batch is refused, or its time is a surprise, a review finds out why.
 */
export class Watch {
  /** As last read from the store, or written to it. */
  state: State | undefined
  /** These two apply at once, even if the store will not take the new state. */
  stopped: Stop | undefined
  hold: Hold | undefined

  private anchor: Anchor | undefined
  private anchoredAt = 0
  private lossChecks: readonly LossCheck[] = []
  private reviewing: Promise<void> | undefined
  private readonly stateIds: readonly KeyId[]
  /** A row whose `claimedAt` is the last time that a process believed, for the processes that start later. */
  private readonly timeNoteId: KeyId

  constructor(
    private readonly driver: Driver,
    private readonly onStop: (error: StoreStoppedError) => void,
  ) {
    this.stateIds = stateIds(driver)
    this.timeNoteId = ownId(driver, 'time', 0)
    this.startWitnesses()
  }

  assertServing(): void {
    if (this.stopped) throw new StoreStoppedError(this.stopped.cause, this.stopped.detail)
  }

  /** A batch with no calls is a heartbeat, which writes only its pulses. */
  async commit(partition: number, calls: readonly Call[], alone = false): Promise<Committed> {
    for (let tries = 0; tries < MOST_TRIES; tries++) {
      this.assertServing()
      const committed = await this.send(partition, calls, alone)
      if (committed !== 'refused') return committed
      await this.review()
    }
    this.assertServing()
    throw new Error("The store's state keeps changing")
  }

  /** Rejects unless the store's clock can be believed when it says `now`. */
  async believe(now: number): Promise<void> {
    if (this.anchor && isNear(now, this.anchor.now)) return
    await this.review()
    if (this.stopped || !this.anchor || !isNear(now, this.anchor.now))
      throw new Error(`The store's clock leapt, or its answer is stale: it is dated ${dateOf(now)}`)
  }

  /** Reads the state, judges the store, and writes what has changed. Callers share a review that is under way. */
  review(): Promise<void> {
    this.reviewing ??= this.reviewUntilSettled().finally(() => (this.reviewing = undefined))
    return this.reviewing
  }

  async acceptLoss({ by, reason, otherStoreIsGone }: LossAcceptance): Promise<void> {
    for (let tries = 0; tries < MOST_TRIES; tries++) {
      const copies = await readCopies(this.driver, this.stateIds)
      const note = await callUnwatched(this.driver, { id: this.timeNoteId })
      const found: State = newestState(copies) ?? { id: randomUUID(), revision: 0 }
      if (found.stopped && isOfCopy(found.stopped) && otherStoreIsGone !== true) throw notALoss(found.stopped)
      const leap = leapAtStart(note.row?.claimedAt, note.now, localTime())
      const hold = leap ? holdAfter(leap, found.hold) : found.hold
      const accepted = { by, reason, at: note.now }
      const cause = (this.stopped ?? found.stopped)?.cause
      const lossAcceptedAt = cause === 'clock-leap' ? found.lossAcceptedAt : note.now
      const next = changed(found, { stopped: undefined, accepted, lossAcceptedAt, hold }, note.now)
      // The time goes first, or a process that resumes would find the same leap again.
      await this.noteTime(note, note.now)
      if (await writeCopies(this.driver, copies, next)) return this.reviewUntilSettled()
    }
    throw new Error("The store's state keeps changing: try again")
  }

  /** Keeps the noted time well within the tolerance. */
  async refreshTimeNote(): Promise<void> {
    const note = await callUnwatched(this.driver, { id: this.timeNoteId })
    await this.believe(note.now)
    await this.noteTime(note, note.now)
  }

  private async send(partition: number, calls: readonly Call[], alone: boolean): Promise<Committed | 'refused'> {
    const { state, anchor } = this
    if (!state || !anchor) return 'refused'
    const lossCheck = this.lossChecks[partition] as LossCheck
    const sameState = { id: this.stateIds[partition] as KeyId, least: state.revision, most: state.revision }
    const sentAt = performance.now() - this.anchoredAt > ANCHOR_EVERY_MS ? localTime() : undefined
    const batch = { partition, conditions: [sameState], calls, alone }
    const committed = await (calls.length === 0
      ? lossCheck.beat(batch, anchor.now)
      : lossCheck.commit(batch, anchor.now))
    if (committed === 'refused') return committed
    await this.believe(committed.now)
    if (sentAt) this.anchorAt({ ...sentAt, now: committed.now })
    return committed
  }

  private async reviewUntilSettled(): Promise<void> {
    try {
      for (let tries = 0; tries < MOST_TRIES; tries++) if (await this.reviewOnce()) return
    } catch (error) {
      if (error instanceof NoStoreError && this.state)
        this.setStopped({ cause: 'lost-writes', detail: `it is gone: ${error.message}`, at: Date.now() })
      // A stop stands even if it could not be written, and the next review tries again.
      if (!this.stopped) throw error
    }
  }

  /** False if another process changed the state meanwhile. */
  private async reviewOnce(): Promise<boolean> {
    const sentAt = localTime()
    const copies = await readCopies(this.driver, this.stateIds)
    const found = newestState(copies)
    if (found && this.isFreshStart(found)) {
      this.startWitnesses()
      this.anchor = undefined
      this.state = found
    }
    // The note's server may be down, and the others must go on without it.
    const note = await callUnwatched(this.driver, { id: this.timeNoteId }).catch(() => undefined)
    // Each of a cluster's servers has its own clock, and the one that is furthest off decides.
    const noted = note?.row?.claimedAt
    const expected = this.anchor?.now ?? noted ?? sentAt.wall
    const now = copies
      .map((copy) => copy.now)
      .sort((a, b) => Math.abs(b - expected) - Math.abs(a - expected))[0] as number

    let next = found ?? { id: randomUUID(), ...this.state, revision: this.state?.revision ?? 0, stopped: undefined }
    if (!next.stopped) {
      const loss = await this.lossIn(copies, found)
      const leap = this.anchor
        ? leapSince(this.anchor, now, localTime(), { noted, hold: next.hold })
        : leapAtStart(noted, now, localTime())
      const hold = leap ? holdAfter(leap, next.hold) : next.hold
      // A stop outlasts a restore, since a process that started after it has no witness to miss.
      const stopped = this.state?.stopped ?? stopFor(loss, leap, now)
      if (stopped || hold !== next.hold) next = changed(next, { stopped, hold }, now)
    }
    this.state ??= found
    this.hold = next.hold
    if (next.stopped) this.setStopped(next.stopped)
    if (!(await writeCopies(this.driver, copies, next))) return false
    this.state = next
    if (next.stopped) return true
    if (note) await this.noteTime(note, now)
    this.anchorAt({ ...sentAt, now })
    this.stopped = undefined
    return true
  }

  /** A loss has been accepted, or a copy has ended, so what this process knew of the store no longer counts. */
  private isFreshStart({ accepted, revision, stopped }: State): boolean {
    const known = this.state
    if (!known || revision <= known.revision) return false
    return (accepted !== undefined && accepted.at !== known.accepted?.at) || (isOfCopy(known.stopped) && !stopped)
  }

  private async lossIn(copies: readonly Copy[], found: State | undefined): Promise<string | undefined> {
    if (!found) return 'it has been emptied'
    if (copies.some(({ row }) => !row)) return 'a part of it has been emptied'
    if (this.state && found.id !== this.state.id) return `another store has taken the place of ${this.state.id}`
    const lost = await Promise.all(this.lossChecks.map((lossCheck) => lossCheck.anyLost()))
    return lost.includes(true) ? 'it lacks writes that it acknowledged, as after a failover or a restore' : undefined
  }

  private async noteTime(note: Reading, now: number): Promise<void> {
    if (note.row && Math.abs(now - note.row.claimedAt) < TOLERANCE_MS / 6) return
    const revision = (note.row?.revision ?? 0) + 1
    const row = { ...this.timeNoteId, revision, open: false, body: new Uint8Array(), claimedAt: now, lifetime: NEVER }
    await replace(this.driver, row, note)
  }

  private setStopped(stop: Stop): void {
    if (!this.stopped) this.onStop(new StoreStoppedError(stop.cause, stop.detail))
    this.stopped = stop
  }

  private anchorAt(anchor: Anchor): void {
    this.anchor = anchor
    this.anchoredAt = performance.now()
  }

  private startWitnesses(): void {
    this.lossChecks = partitionsOf(this.driver).map((partition) => new LossCheck(this.driver, partition))
  }
}

function notALoss({ cause, detail }: Stop): Error {
  return new Error(
    `Nothing was accepted: the store is stopped because ${detail}. A key that only the other store has would pay ` +
      `twice here. ${remedyFor(cause)}. Only if the other store will never serve again, add --other-store-is-gone`,
  )
}

function stopFor(loss: string | undefined, leap: Leap | undefined, at: number): Stop | undefined {
  if (loss) return { cause: 'lost-writes', detail: loss, at }
  if (!leap?.certain) return undefined
  return { cause: 'clock-leap', detail: `its clock leapt from ${dateOf(leap.from)} to ${dateOf(leap.to)}`, at }
}

function dateOf(time: number): string {
  return new Date(time).toISOString()
}
