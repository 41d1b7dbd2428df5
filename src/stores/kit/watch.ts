import { randomUUID } from 'node:crypto'
import { setTimeout as sleep } from 'node:timers/promises'
import { type Answered, type KeyId, StoreStoppedError } from '../../engine/storage/store.js'
import {
  type Anchor,
  type Hold,
  holdAfter,
  isNear,
  type Leap,
  leapAtStart,
  leapSince,
  localTime,
  TimeNote,
} from './clock.js'
import type { Call, Committed, Driver } from './driver.js'
import { QUICK_BATCH_MS } from './fence.js'
import { LossCheck } from './loss-check.js'
import { NoStoreError } from './opening.js'
import { partitionsOf } from './own-rows.js'
import {
  changed,
  dateOf,
  hasOtherOrigin,
  isOfCopy,
  isPause,
  newestState,
  readStateRows,
  type State,
  type StateRow,
  type Stop,
  stateIds,
  writeStateRows,
} from './state.js'

const MOST_TRIES = 5
const ANCHOR_EVERY_MS = 1000
/** A process that has had no answer for this long may have missed what others wrote. */
const OUT_OF_TOUCH_MS = 5000
/** The heartbeat checks the state more often than this, unless the process is frozen. A pause takes longer. */
const STATE_FRESH_MS = 1500

type Fenced = Committed & Pick<Answered, 'fence'>

/** What a review makes of a store. */
interface Judgement {
  /** The state that the store should have. */
  readonly next: State
  /** A stop for this process alone, which ends by itself once its doubt is gone. */
  readonly waiting?: Stop | undefined
}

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
  /** When the state was last seen: by the store's clock, and for the latest review by this machine's date. */
  private stateSeenAt = 0
  private reviewedAt = 0
  private lossChecks: readonly LossCheck[] = []
  private reviewing: Promise<void> | undefined
  private unvouched: UnvouchedOrigin | undefined
  private reported: Stop['cause'] | undefined
  private readonly stateIds: readonly KeyId[]
  private readonly timeNote: TimeNote

  /** A command judges the store like any process, but keeps its judgement to itself. */
  constructor(
    private readonly driver: Driver,
    readonly isCommand: boolean,
    private readonly onStop: (error: StoreStoppedError) => void,
  ) {
    this.stateIds = stateIds(driver)
    this.timeNote = new TimeNote(driver)
    this.startWitnesses()
  }

  /** A function that is frozen between its calls has had no heartbeat to tell it that a stop has ended. */
  async assertServingNow(): Promise<void> {
    if (Date.now() - this.reviewedAt > STATE_FRESH_MS) await this.review()
    this.assertServing()
  }

  /** For rows that were read at `now`, with no condition on the state. It may have changed while this process slept. */
  async catchUp(now: number): Promise<void> {
    if (Math.abs(now - this.stateSeenAt) > STATE_FRESH_MS) await this.review()
  }

  /** A batch with no calls is a heartbeat, which writes only its pulses. While the store is pausing, a claim only reads. */
  async commit(partition: number, calls: readonly Call[], alone = false): Promise<Fenced> {
    if (this.stopped) await this.assertServingNow()
    for (let tries = 0; tries < MOST_TRIES; tries++) {
      this.assertServing()
      const allowed = this.state?.pausingSince === undefined ? calls : calls.map(withoutClaim)
      const committed = await this.send(partition, allowed, alone)
      if (committed !== 'refused') return committed
      await this.review()
    }
    this.assertServing()
    throw new Error("The store's state keeps changing")
  }

  /** Rejects unless the store's clock can be believed when it says `now`. */
  async assertClockPlausible(now: number): Promise<void> {
    if (this.anchor && isNear(now, this.anchor.now)) return
    await this.review()
    if (this.stopped || !this.anchor || !isNear(now, this.anchor.now))
      throw new Error(`The store's clock leapt, or its answer is stale: it is dated ${dateOf(now)}`)
  }

  /** Reads the state, judges the store, and writes what has changed. Callers share a review that is under way. */
  review(): Promise<void> {
    this.reviewing ??= this.reviewUntilSettled().finally(() => {
      this.reviewing = undefined
      this.reviewedAt = Date.now()
    })
    return this.reviewing
  }

  /** The same, but it gives the running processes time to vouch for a failover. */
  async reviewPatiently(): Promise<void> {
    await this.review()
    while (this.unvouched?.isFresh) await this.unvouched.wait().then(() => this.review())
  }

  /** No batch is refused after a failover that lost nothing, so only this makes a running process vouch for it. */
  async checkOrigin(): Promise<void> {
    const origin = await this.driver.origin?.()
    if (origin !== undefined && origin !== this.state?.origin) await this.review()
  }

  async refreshTimeNote(): Promise<void> {
    const note = await this.timeNote.read()
    await this.assertClockPlausible(note.now)
    if (!this.stopped) await this.timeNote.write(note, note.now)
  }

  private assertServing(): void {
    if (this.stopped) throw new StoreStoppedError(this.stopped.cause, this.stopped.detail)
  }

  private async send(partition: number, calls: readonly Call[], alone: boolean): Promise<Fenced | 'refused'> {
    const { state, anchor } = this
    const startedAt = performance.now()
    const sinceAnchorMs = startedAt - this.anchoredAt
    if (!state || !anchor || sinceAnchorMs > OUT_OF_TOUCH_MS) return 'refused'
    const lossCheck = this.lossChecks[partition] as LossCheck
    const sameState = { id: this.stateIds[partition] as KeyId, least: state.revision, most: state.revision }
    const sentAt = sinceAnchorMs > ANCHOR_EVERY_MS ? localTime() : undefined
    const batch = { partition, conditions: [sameState], calls, alone }
    const committed = await (calls.length === 0
      ? lossCheck.beat(batch, anchor.now)
      : lossCheck.commit(batch, anchor.now))
    if (committed === 'refused') return committed
    this.stateSeenAt = committed.now
    const isFenced = this.driver.isAtomic || performance.now() - startedAt < QUICK_BATCH_MS
    const fence = isFenced ? state.revision : undefined
    await this.assertClockPlausible(committed.now)
    if (sentAt) this.anchorAt({ ...sentAt, now: committed.now })
    return { now: committed.now, answers: committed.answers, fence }
  }

  private async reviewUntilSettled(): Promise<void> {
    try {
      for (let tries = 0; tries < MOST_TRIES; tries++) if (await this.reviewOnce()) return
    } catch (error) {
      if (error instanceof NoStoreError && this.state && !isPause(this.stopped))
        this.setStopped({ cause: 'lost-writes', detail: `it is gone: ${error.message}`, at: Date.now() })
      // A stop stands even if it could not be written, and the next review tries again.
      if (!this.stopped) throw error
    }
  }

  /** False if another process changed the state meanwhile. */
  private async reviewOnce(): Promise<boolean> {
    const sentAt = localTime()
    const stateRows = await readStateRows(this.driver, this.stateIds)
    const found = newestState(stateRows)
    this.stateSeenAt = (stateRows[0] as StateRow).now
    if (found && this.isFreshStart(found)) {
      this.startWitnesses()
      this.anchor = undefined
      this.state = found
    }
    // A paused store may be in the middle of a restore. It is neither judged nor written until it is resumed.
    if (!found && isPause(this.state?.stopped)) return true
    if (found?.stopped && isPause(found.stopped) && !this.isBehind(found)) {
      this.state = found
      this.hold = found.hold
      this.unvouched = undefined
      this.setStopped(found.stopped)
      return true
    }

    // The note's server may be down, and the others must go on without it.
    const note = await this.timeNote.read().catch(() => undefined)
    // Each of a cluster's servers has its own clock, and the one that is furthest off decides.
    const noted = note?.row?.claimedAt
    const expected = this.anchor?.now ?? noted ?? sentAt.wall
    const now = stateRows
      .map((read) => read.now)
      .sort((a, b) => Math.abs(b - expected) - Math.abs(a - expected))[0] as number

    const { next, waiting } = await this.judge(stateRows, found, noted, now)
    const stop = next.stopped ?? waiting
    if (stop !== this.unvouched?.stop) this.unvouched = undefined
    this.state ??= found
    this.hold = next.hold
    if (stop) this.setStopped(stop)
    if (!this.isCommand) {
      if (!(await writeStateRows(this.driver, stateRows, next))) return false
      this.state = next
    } else if (found && (found === next || !stop)) {
      // A change that has reached only some partitions is finished, or the others would refuse every batch.
      if (!stop && !(await writeStateRows(this.driver, stateRows, found))) return false
      this.state = found
    }
    if (stop) return true
    if (note && !this.isCommand) await this.timeNote.write(note, now)
    this.anchorAt({ ...sentAt, now })
    this.stopped = this.reported = undefined
    return true
  }

  private async judge(
    stateRows: readonly StateRow[],
    found: State | undefined,
    noted: number | undefined,
    now: number,
  ): Promise<Judgement> {
    if (found?.stopped && !isPause(found.stopped)) return { next: found }
    const state = found ?? { id: randomUUID(), ...this.state, revision: this.state?.revision ?? 0 }
    // Read before the witnesses, so that they speak for this origin, and not for one that came before it.
    const origin = await this.originNow()
    const loss = await this.lossIn(stateRows, found)
    // A stop outlasts a restore, since a process that started after it has no witness to miss.
    const known = isPause(this.state?.stopped) ? undefined : this.state?.stopped
    const lost = known ?? (loss === undefined ? undefined : { cause: 'lost-writes' as const, detail: loss, at: now })
    if (!lost && hasOtherOrigin(state, origin) && !(await this.canVouch(state.origin, origin, noted, now))) {
      this.unvouched ??= new UnvouchedOrigin(now)
      return { next: state, waiting: this.unvouched.stop }
    }

    // A command's own hold is in no store.
    const earlier = this.isCommand && (this.hold?.to ?? 0) > (state.hold?.to ?? 0) ? this.hold : state.hold
    const leap = this.anchor
      ? leapSince(this.anchor, now, localTime(), { noted, hold: earlier })
      : leapAtStart(noted, now, localTime())
    const changes = {
      stopped: lost ?? (leap?.certain ? leapStop(leap) : undefined),
      hold: leap ? holdAfter(leap, earlier) : earlier,
      origin: lost ? state.origin : (origin ?? state.origin),
    }
    const isSame = !changes.stopped && changes.hold === state.hold && changes.origin === state.origin
    return {
      next: isSame ? state : changed(state, changes, now),
      waiting: leap?.isAhead ? aheadStop(leap) : undefined,
    }
  }

  /** One server that is down must not stop a process that has its witnesses to go by. */
  private async originNow(): Promise<string | undefined> {
    return this.driver.origin?.().catch((error) => (this.anchor ? undefined : Promise.reject(error)))
  }

  /**
   * This process was in touch for as long as any other was, and the store has all that it acknowledged to it. A dump
   * knows nothing of those that served after it, so only a failover excuses a gap since the last `noted` time.
   */
  private async canVouch(from = '', to = '', noted: number | undefined, now: number): Promise<boolean> {
    const othersServedUntil = this.driver.isFailover?.(from, to) ? (noted ?? 0) : now
    if (this.isCommand || !this.anchor || othersServedUntil > this.anchor.now + OUT_OF_TOUCH_MS) return false
    return (await Promise.all(this.lossChecks.map((lossCheck) => lossCheck.hasLatestBeat()))).every(Boolean)
  }

  /** A loss has been accepted, or a copy has ended, so what this process knew of the store no longer counts. */
  private isFreshStart({ accepted, revision, stopped }: State): boolean {
    const known = this.state
    if (!known || revision <= known.revision) return false
    const hasCopyEnded = isOfCopy(known.stopped) && !isOfCopy(stopped)
    return (accepted !== undefined && accepted.at !== known.accepted?.at) || hasCopyEnded
  }

  private isBehind({ id, revision }: State): boolean {
    return this.state !== undefined && (id !== this.state.id || revision < this.state.revision)
  }

  private async lossIn(stateRows: readonly StateRow[], found: State | undefined): Promise<string | undefined> {
    if (!found) return 'it has been emptied'
    if (stateRows.some(({ row }) => !row)) return 'a part of it has been emptied'
    if (this.state && found.id !== this.state.id) return `another store has taken the place of ${this.state.id}`
    if (isPause(found.stopped)) return 'it has gone back to a pause that has ended'
    if (isPause(this.state?.stopped) && this.isBehind(found)) return 'it has gone back to a time before its pause'
    const lost = await Promise.all(this.lossChecks.map((lossCheck) => lossCheck.anyLost()))
    return lost.includes(true) ? 'it lacks writes that it acknowledged, as after a failover or a restore' : undefined
  }

  private setStopped(stop: Stop): void {
    this.stopped = stop
    if (stop.cause === this.reported || this.unvouched?.isFresh) return
    this.reported = stop.cause
    this.onStop(new StoreStoppedError(stop.cause, stop.detail))
  }

  private anchorAt(anchor: Anchor): void {
    this.anchor = anchor
    this.anchoredAt = performance.now()
  }

  private startWitnesses(): void {
    this.lossChecks = partitionsOf(this.driver).map((partition) => new LossCheck(this.driver, partition))
  }
}

function withoutClaim(call: Call): Call {
  return call.write?.isClaim ? { id: call.id } : call
}

function leapStop({ from, to }: Leap): Stop {
  return { cause: 'clock-leap', detail: `its clock leapt from ${dateOf(from)} to ${dateOf(to)}`, at: to }
}

function aheadStop({ to }: Leap): Stop {
  const detail = `the store's clock says ${dateOf(to)}, and this machine's ${dateOf(Date.now())}`
  return { cause: 'clock-ahead', detail, at: to }
}

/** After a failover, a running process needs this long to give up on the old server and judge the new one. */
const VOUCHED_WITHIN_MS = 5000
const PAUSE_MS = 200

/**
 * Another origin than the state's means a restore or a failover. Only a process that ran through it can tell which, so
 * every other process stops until one has recorded the new origin. That stop is never written, since somebody still may.
 */
class UnvouchedOrigin {
  readonly stop: Stop
  private readonly deadline = performance.now() + VOUCHED_WITHIN_MS

  constructor(at: number) {
    const detail = 'it has been restored, or has failed over while no process ran, so it may lack its latest writes'
    this.stop = { cause: 'lost-writes', detail, at }
  }

  /** It is too early to tell anybody of the stop. */
  get isFresh(): boolean {
    return performance.now() < this.deadline
  }

  wait(): Promise<void> {
    return sleep(PAUSE_MS)
  }
}
