/** What to make of a store's clock that has moved further than the time that has passed. */
import { uptime } from 'node:os'
import type { ClockLeap, KeyId, Reading, Row } from '../../engine/storage/store.js'
import type { Driver } from './driver.js'
import { callUnwatched, NEVER, ownId, replace } from './own-rows.js'

const DAY = 86_400_000
/** A step below this is an ordinary correction. */
const TOLERANCE_MS = 30_000
/** No virtual machine is paused for longer, and no hold lasts longer. */
const LONGEST_PAUSE = 30 * DAY
/** A hold must outlast the grace periods that it starts again. */
const RESTARTED_GRACE = 3_600_000

/** This machine's clocks. Its uptime cannot be set, and goes on while the machine is suspended. */
interface LocalTime {
  readonly uptime: number
  readonly wall: number
}

export function localTime(): LocalTime {
  return { uptime: uptime() * 1000, wall: Date.now() }
}

/** A reading of the store's clock that was believed, and this machine's clocks just before it was asked for. */
export interface Anchor extends LocalTime {
  readonly now: number
}

/** A leap that is still being allowed for. */
export interface Hold extends ClockLeap {
  /** Until then, no key expires that was alive at `from`. */
  readonly until: number
  /** A process was running, so the attempts that were under way start their lease and grace period again. */
  readonly attempts: boolean
}

export interface Leap extends ClockLeap {
  /** Whether the clock is plainly wrong. Otherwise a paused machine or a service that was off would explain it. */
  readonly certain: boolean
  /** It has run ahead of this machine's. Either it is wrong, or this machine slept and has yet to set its own. */
  readonly isAhead?: boolean
  readonly seenRunning: boolean
}

export function isNear(one: number, other: number): boolean {
  return Math.abs(one - other) <= TOLERANCE_MS
}

/** What other processes have left in the store: the last time that one of them believed, and the latest hold. */
interface Hearsay {
  readonly noted?: number | undefined
  readonly hold?: Hold | undefined
}

/** For a running process, which knows how much time has passed since its anchor. */
export function leapSince(anchor: Anchor, now: number, local: LocalTime, others: Hearsay = {}): Leap | undefined {
  const latest = anchor.now + (local.uptime - anchor.uptime)
  if (now >= anchor.now - TOLERANCE_MS && now <= latest + TOLERANCE_MS) return undefined
  // After a correction, and once a machine that slept has set its clock, the two agree at least as well as before.
  const strayed = Math.abs(now - local.wall) > Math.abs(anchor.now - anchor.wall) + TOLERANCE_MS / 2
  const leap = { from: anchor.now, to: now, certain: Math.abs(now - latest) > LONGEST_PAUSE, seenRunning: true }
  // No sleep makes the store's clock go back.
  if (now < anchor.now) return { ...leap, certain: leap.certain || strayed }

  const { noted = anchor.now, hold } = others
  if (noted <= anchor.now || noted > now + TOLERANCE_MS) return { ...leap, isAhead: strayed }
  // Other processes have run while this machine slept, so only the time that none of them saw is in doubt.
  // One that started after the leap saw nothing either, and its hold says so.
  const from = hold && hold.to > anchor.now && !hold.attempts && isNear(hold.to, now) ? hold.from : noted
  return isNear(from, now) ? undefined : { ...leap, from, certain: now - from > LONGEST_PAUSE, isAhead: strayed }
}

/** For a process that starts, which knows only the last time that any process noted in the store. */
export function leapAtStart(noted: number | undefined, now: number, local: LocalTime): Leap | undefined {
  if (noted === undefined || isNear(noted, now)) return undefined
  const [gap, skew] = [now - noted, now - local.wall]
  const strayed = Math.abs(gap) > DAY && Math.abs(skew) > DAY && Math.sign(gap) === Math.sign(skew)
  return { from: noted, to: now, certain: strayed || gap < -LONGEST_PAUSE, seenRunning: false }
}

/** A hold is void once the clock has come back. */
export function inForce(hold: Hold | undefined, now: number): Hold | undefined {
  return hold && now >= hold.to - TOLERANCE_MS && now < hold.until ? hold : undefined
}

/** The hold after a leap. A leap backwards needs none, since it ends nothing early. */
export function holdAfter({ from, to, seenRunning }: Leap, earlier: Hold | undefined): Hold | undefined {
  if (to < from) return earlier
  const standing = inForce(earlier, to)
  // A process that waits for the clocks to agree finds the same leap every second.
  if (standing?.attempts && standing.from <= from && Math.abs(to - standing.to) < TOLERANCE_MS / 6) return standing
  const length = Math.min(Math.max(to - from, seenRunning ? RESTARTED_GRACE : 0), LONGEST_PAUSE)
  return {
    from: Math.min(from, standing?.from ?? from),
    to,
    until: Math.max(to + length, standing?.until ?? 0),
    attempts: seenRunning || (standing?.attempts === true && isNear(standing.to, to)),
  }
}

/** The row as it counts under a hold that is in force. */
export function held<Found extends Row>(row: Found, hold: Hold): Found {
  const { from, to, until, attempts } = hold
  const hadExpired = !row.open && row.expiresAt <= from
  // A key that was claimed near `to` was claimed after the leap.
  if (hadExpired || row.claimedAt >= Math.max(to - TOLERANCE_MS, (from + to) / 2)) return row
  return { ...row, expiresAt: Math.max(row.expiresAt, until), leap: attempts && row.open ? { from, to } : undefined }
}

/** A row whose `claimedAt` is the last time that a process believed, for those that start or wake later. */
export class TimeNote {
  private readonly id: KeyId

  constructor(private readonly driver: Driver) {
    this.id = ownId(driver, 'time', 0)
  }

  read(): Promise<Reading> {
    return callUnwatched(this.driver, { id: this.id })
  }

  /** Keeps the noted time well within the tolerance. */
  async write(note: Reading, now: number): Promise<void> {
    if (note.row && Math.abs(now - note.row.claimedAt) < TOLERANCE_MS / 6) return
    const revision = (note.row?.revision ?? 0) + 1
    const row = { ...this.id, revision, open: false, body: new Uint8Array(), claimedAt: now, lifetime: NEVER }
    await replace(this.driver, row, note)
  }
}
