/**
 * A durable store's fence is the revision of its state. Every batch requires that revision, so a process whose batch
 * is answered knows of every change that came before it.
 *
 * Unless its driver is atomic, a server checks a batch's conditions a moment before its writes can be seen, and the
 * state can change in between. So a slow batch reports no fence, and whoever raises it waits out the quick ones.
 */
import { setTimeout as sleep } from 'node:timers/promises'
import { RAISING_FENCE_MS } from '../../engine/storage/store.js'
import type { Driver } from './driver.js'
import { Unwatched } from './unwatched.js'

/** Half the raiser's wait, since two clocks measure the two. */
export const QUICK_BATCH_MS = RAISING_FENCE_MS / 2

export async function raiseFence(driver: Driver): Promise<void> {
  let first: number | undefined
  await new Unwatched(driver).changeState(({ revision, stopped }) => {
    // This is no `StoreStoppedError`, which would say that nothing was written.
    if (stopped) throw new Error(`The store stopped during a write, because ${stopped.detail}`)
    first ??= revision
    // Another process's change serves as well as ours.
    return revision === first ? {} : undefined
  })
  if (!driver.isAtomic) await sleep(RAISING_FENCE_MS)
}
