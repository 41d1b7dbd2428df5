/** Makes one store's rows the same as another's, a page at a time. */
import { CATCH_UP_TENANT } from '../../engine/storage/catch-up.js'
import { copyOf } from '../../engine/storage/filing.js'
import { isNoteTenant } from '../../engine/storage/notes.js'
import type { Row } from '../../engine/storage/store.js'
import { OWN_TENANT } from './own-rows.js'
import type { Unwatched } from './unwatched.js'

export interface Tally {
  readonly keys: number
  /** The rows beside the keys: parts of large responses, markers, and the like. */
  readonly notes: number
  /** How many of both the target lacked, or had otherwise. */
  readonly written: number
}

export class Mirror {
  constructor(
    private readonly from: Unwatched,
    private readonly to: Unwatched,
  ) {}

  /** Compares every row, and writes those that differ. `onPage` hears how many keys it has been through. */
  async pass(onPage: (keys: number) => void): Promise<Tally> {
    const tally = { keys: 0, notes: 0, written: 0 }
    for await (const { rows, now } of this.from.pages()) {
      const copied = rows.filter(isCopied)
      const writes = await Promise.all(copied.map((row) => this.match(row, now)))
      for (const { tenant } of copied) tally[isNoteTenant(tenant) ? 'notes' : 'keys']++
      tally.written += writes.filter(Boolean).length
      onPage(tally.keys)
    }
    return tally
  }

  /** Ends the rows that an earlier pass copied, and that the source has purged since. */
  async dropExtras(): Promise<void> {
    for await (const { rows } of this.to.pages()) {
      const drop = async (row: Row): Promise<void> => {
        if ((await this.from.get(row)).row) return
        const { tenant, key, revision, body } = row
        await this.to.swap({ tenant, key, revision, body, open: false, claimedAt: 1, lifetime: 0 }, revision)
      }
      await Promise.all(rows.filter(isCopied).map(drop))
    }
  }

  /** True if it had to write. */
  private async match(row: Row, now: number): Promise<boolean> {
    const write = copyOf(row, now)
    const result = await this.to.insert(write)
    if (result.written) return true
    if (result.row && isSame(row, result.row)) return false
    await this.to.put(write)
    return true
  }
}

/** Each store has its own state and witnesses, and a cursor means nothing to another store. */
function isCopied({ tenant }: Row): boolean {
  return tenant !== OWN_TENANT && tenant !== CATCH_UP_TENANT
}

function isSame(one: Row, other: Row): boolean {
  const fields = ['revision', 'open', 'claimedAt', 'writtenAt', 'expiresAt'] as const
  return fields.every((field) => one[field] === other[field]) && Buffer.compare(one.body, other.body) === 0
}
