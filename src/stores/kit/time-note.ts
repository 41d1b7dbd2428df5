import type { KeyId, Reading } from '../../engine/storage/store.js'
import { TOLERANCE_MS } from './clock.js'
import type { Driver } from './driver.js'
import { callUnwatched, ownId, replace } from './own-rows.js'
import { NEVER } from './state.js'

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
