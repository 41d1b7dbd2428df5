/**
 * Moves a service's keys to another store. At no moment can both stores serve: the target is stopped until it has been
 * verified, and the source from before its last reading.
 */
import { randomUUID } from 'node:crypto'
import { setTimeout as sleep } from 'node:timers/promises'
import { caughtUpRow } from '../../core/storage/catch-up.js'
import type { Row } from '../../core/storage/store.js'
import { isNear } from './clock.js'
import type { DurableStore } from './durable-store.js'
import { Mirror, type Tally } from './mirror.js'
import { OWN_TENANT } from './own-rows.js'
import { CONDITIONS_LAST_MS } from './rounds.js'
import { isOfCopy, type State } from './state.js'
import type { Unwatched } from './unwatched.js'
import { MOST_USES } from './witness-rows.js'

/** Each process that has a store open writes a witness once a second. */
const HEARD_WITHIN_MS = 2500
const MOST_VERIFICATIONS = 3

export type CopyStage = 'copying' | 'verifying'

export interface Copied extends Tally {
  /** False if the source is still in use. It then serves on, and a later copy takes only what has changed. */
  readonly isMoved: boolean
}

/** Neither store serves this process afterwards. `onProgress` hears how many keys each stage has been through. */
export async function copyStore(
  source: DurableStore,
  target: DurableStore,
  onProgress: (stage: CopyStage, keys: number) => void,
): Promise<Copied> {
  const [from, to] = [await source.retire(), await target.retire()]
  const mirror = new Mirror(from, to)
  const { copyId, isResumed } = await closeTarget(from, to)

  const startedAt = await from.now()
  const witnesses: Row[] = []
  let isInUse = false
  const first = await mirror.pass((rows, keys) => {
    witnesses.push(...rows.filter((row) => row.tenant === OWN_TENANT && row.revision < MOST_USES))
    isInUse ||= rows.some(({ writtenAt }) => writtenAt > startedAt)
    onProgress('copying', keys)
  })
  if (isInUse || (await isAnyWritten(from, witnesses))) return { ...first, isMoved: false }

  const detail = 'its keys have been moved to another store'
  const last = await from.changeState(({ stopped }, at) => ({
    stopped: stopped?.copyId === copyId ? stopped : { cause: 'moved', detail, at, copyId, before: stopped },
  }))
  // A batch that read the old state may still be on its way.
  await sleep(CONDITIONS_LAST_MS)
  if (isResumed) await mirror.dropExtras()
  for (let tries = 0; tries < MOST_VERIFICATIONS; tries++) {
    const verified = await mirror.pass((_rows, keys) => onProgress('verifying', keys))
    if (verified.written > 0) continue
    await to.put(caughtUpRow())
    const { stopped, accepted, lossAcceptedAt, hold } = last
    await to.changeState(() => ({ stopped: stopped?.before, accepted, lossAcceptedAt, hold }))
    return { ...verified, written: first.written, isMoved: true }
  }
  throw new Error(
    'The two stores still differ, so both are stopped. End every process of 0.1.0 that uses FROM, and copy again',
  )
}

/** Stops the target, and gives it the source's identity, by which an application may know its keys. */
async function closeTarget(from: Unwatched, to: Unwatched): Promise<{ copyId: string; isResumed: boolean }> {
  const [source, target] = [await from.state(), await to.state()]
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

async function isAnyWritten(from: Unwatched, witnesses: readonly Row[]): Promise<boolean> {
  await sleep(HEARD_WITHIN_MS)
  const readings = await Promise.all(witnesses.map((witness) => from.get(witness)))
  return readings.some(({ row }, index) => row?.revision !== witnesses[index]?.revision)
}
