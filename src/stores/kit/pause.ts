/** A planned stop, which loses nothing. It has two stages: first no work starts, and then nothing is written. */
import { setTimeout as sleep } from 'node:timers/promises'
import type { Records } from '../../engine/storage/records.js'
import { remedyFor } from '../../engine/storage/store.js'
import { current } from '../../model/claims.js'
import type { KeyRecord, Snapshot } from '../../model/record.js'
import { BEAT_MS } from './heartbeat.js'
import { openKeys } from './open-keys.js'
import { hasOtherOrigin } from './origin.js'
import { CONDITIONS_LAST_MS } from './rounds.js'
import { dateOf, isPause, pauseAt, type Stop } from './state.js'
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
  await store.changeState((state) => {
    assertNoOtherStop('resumed', state.stopped)
    if (!state.stopped) return state.pausingSince === undefined ? undefined : { pausingSince: undefined }
    if (hasOtherOrigin(state, origin) && originalNeverResumed !== true) throw mayBeStale('resumed', state.stopped)
    return { stopped: undefined, origin: origin ?? state.origin }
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
