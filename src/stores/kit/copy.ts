/**
 * Moves a service's keys to another store. At no moment can both stores serve: the target is stopped until it has been
 * verified, and a copy is final only from a source that was paused from its first reading on.
 */
import { randomUUID } from 'node:crypto'
import { setTimeout as sleep } from 'node:timers/promises'
import { copyOf } from '../../engine/storage/filing.js'
import { isNoteTenant } from '../../engine/storage/notes.js'
import type { Row } from '../../engine/storage/store.js'
import { isNear } from './clock.js'
import type { DurableStore } from './durable-store.js'
import { OWN_TENANT } from './own-rows.js'
import { CONDITIONS_LAST_MS } from './rounds.js'
import { hasOtherOrigin, isOfCopy, isPause, type State } from './state.js'
import { mayBeStale } from './stopping.js'
import type { Unwatched } from './unwatched.js'

const MOST_VERIFICATIONS = 3

export type CopyStage = 'copying' | 'verifying'

export interface Copied extends RowCounts {
  /** False unless the source was paused. It is then left as it was, and a later copy takes only what has changed. */
  readonly isMoved: boolean
}

/** Neither store serves this process afterwards. `onProgress` hears how many keys each stage has been through. */
export async function copyStore(
  sourceStore: DurableStore,
  targetStore: DurableStore,
  onProgress: (stage: CopyStage, keys: number) => void,
): Promise<Copied> {
  const [from, to] = [await sourceStore.retire(), await targetStore.retire()]
  const mirror = new Mirror(from, to)
  const source = await from.state()
  if (source.stopped && isPause(source.stopped) && hasOtherOrigin(source, await from.origin()))
    throw mayBeStale('copied', source.stopped)
  const { copyId, isResumed } = await closeTarget(from, to, source)
  const first = await mirror.pass((keys) => onProgress('copying', keys))

  const detail = 'its keys have been moved to another store'
  const last = await from.changeState(({ stopped, revision }, at) =>
    isPause(stopped) && revision === source.revision ? { stopped: { cause: 'moved', detail, at, copyId } } : undefined,
  )
  if (last.stopped?.copyId !== copyId) return { ...first, isMoved: false }
  // A batch that read the old state may still be on its way.
  await sleep(CONDITIONS_LAST_MS)
  if (isResumed) await mirror.dropExtras()
  for (let tries = 0; tries < MOST_VERIFICATIONS; tries++) {
    const verified = await mirror.pass((keys) => onProgress('verifying', keys))
    if (verified.written > 0) continue
    const { accepted, lossAcceptedAt, hold } = last
    const origin = await to.origin()
    await to.changeState((_state, reopenedAt) => ({
      stopped: undefined,
      reopenedAt,
      pausingSince: undefined,
      accepted,
      lossAcceptedAt,
      hold,
      origin,
    }))
    return { ...verified, written: first.written, isMoved: true }
  }
  throw new Error(
    'The two stores still differ, so both are stopped. End whatever else writes to either, and copy again',
  )
}

/** Stops the target, and gives it the source's identity, by which an application may know its keys. */
async function closeTarget(
  from: Unwatched,
  to: Unwatched,
  source: State,
): Promise<{ copyId: string; isResumed: boolean }> {
  const target = await to.state()
  if (!isNear(await from.now(), await to.now())) {
    throw new Error("The two stores' clocks are more than 30 s apart, which would cut leases and grace periods short")
  }
  const isResumed = target.id === source.id && isOfCopy(target.stopped)
  const copyId = (isResumed && target.stopped?.cause === 'copying' && target.stopped.copyId) || randomUUID()
  if (isOfCopy(source.stopped) && !(source.stopped?.cause === 'moved' && source.stopped.copyId === copyId)) {
    throw new Error(`FROM is not the store that has the service's keys: ${source.stopped?.detail}`)
  }
  if (!isResumed) await assertUnused(to, target, source)
  const detail = 'it is a copy that has not been finished'
  await to.changeState((_state, at) => ({ id: source.id, stopped: { cause: 'copying', detail, at, copyId } }))
  return { copyId, isResumed }
}

async function assertUnused(to: Unwatched, target: State, source: State): Promise<void> {
  if (target.id === source.id) throw new Error('TO is the same store as FROM, or a copy of it that has been in service')
  for await (const { rows } of to.pages()) {
    if (rows.some(({ tenant }) => tenant !== OWN_TENANT))
      throw new Error('TO has been used already: copy into a new store')
  }
}

interface RowCounts {
  readonly keys: number
  /** The rows beside the keys: parts of large responses, markers, and the like. */
  readonly notes: number
  /** How many of both the target lacked, or had otherwise. */
  readonly written: number
}

/** Makes one store's rows the same as another's, a page at a time. */
class Mirror {
  constructor(
    private readonly from: Unwatched,
    private readonly to: Unwatched,
  ) {}

  /** Compares every row, and writes those that differ. `onPage` hears how many keys it has been through. */
  async pass(onPage: (keys: number) => void): Promise<RowCounts> {
    const counts = { keys: 0, notes: 0, written: 0 }
    for await (const { rows, now } of this.from.pages()) {
      const copied = rows.filter(isCopied)
      const writes = await Promise.all(copied.map((row) => this.match(row, now)))
      for (const { tenant } of copied) counts[isNoteTenant(tenant) ? 'notes' : 'keys']++
      counts.written += writes.filter(Boolean).length
      onPage(counts.keys)
    }
    return counts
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

/** Each store has its own state and witnesses. */
function isCopied({ tenant }: Row): boolean {
  return tenant !== OWN_TENANT
}

function isSame(one: Row, other: Row): boolean {
  const fields = ['revision', 'open', 'claimedAt', 'writtenAt', 'expiresAt'] as const
  return fields.every((field) => one[field] === other[field]) && Buffer.compare(one.body, other.body) === 0
}
