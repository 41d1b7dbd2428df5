/**
 * The state remembers where the database said that its rows came from. Another origin means a restore or a failover.
 * Only a process that ran through it can tell which, so the store serves nobody else until one has recorded the new origin.
 */
import { setTimeout as sleep } from 'node:timers/promises'
import type { State, Stop } from './state.js'

/** After a failover, a running process needs this long to give up on the old server and judge the new one. */
const VOUCHED_WITHIN_MS = 5000
const PAUSE_MS = 200

/** A state with no origin adopts the present one, and a database that shows none is taken at its word. */
export function hasOtherOrigin(state: State | undefined, origin: string | undefined): boolean {
  return origin !== undefined && state?.origin !== undefined && state.origin !== origin
}

/** A process's stop for an origin that nobody has vouched for. It is never written, since somebody still may. */
export class UnvouchedOrigin {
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
