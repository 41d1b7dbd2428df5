import { randomInt, randomUUID } from 'node:crypto'

/** Time and randomness, which a simulation replaces. */
export interface Runtime {
  /** Monotonic milliseconds. The date is the store's business. */
  now(): number
  /** Returns what cancels the call. A `background` timer does not keep the process alive. */
  after(ms: number, call: () => void, background?: boolean): () => void
  uuid(): string
  revision(): number
  /** For a clock that stands still: passes a pause by moving on. */
  skip?(ms: number): Promise<void>
  /** Is shown each piece of background work, so that a test can wait for it. */
  track?(work: Promise<void>): void
  /** Is given what a scheduler would call, where there are no background timers, so that a test can call it. */
  schedule?(runDue: () => Promise<unknown>): void
}

export const systemRuntime: Runtime = {
  now: () => performance.now(),
  after(ms, call, background) {
    // Node keeps one list per duration, so whole numbers are cheaper; past 2^31 it would fire at once.
    const timer = setTimeout(call, Math.min(Math.ceil(ms), 2 ** 31 - 1))
    if (background) timer.unref()
    return () => clearTimeout(timer)
  },
  uuid: timedUuid,
  revision: () => randomInt(2 ** 48 - 1),
}

/**
 * `rrrrrrrr-TTTT-4TTr-rrrr-rrrrrrrrrrrr`: 98 random bits, and the time in quarters of a second. Stores index an
 * operation id by that time, so new keys share a few pages, and expired ones leave together. Both ends are random,
 * for whoever cuts a short reference from one. It is marked as version 4, because some providers take no other.
 */
function timedUuid(): string {
  const random = randomUUID()
  const time = (Date.now() >>> 8).toString(16).padStart(6, '0')
  return `${random.slice(0, 9)}${time.slice(0, 4)}-4${time.slice(4)}${random.slice(17)}`
}

/** The stores of `unavez/testing` bring their own time to whatever is built on them. */
export const runtimesOfStores = new WeakMap<object, Runtime>()

export function sleep(runtime: Runtime, ms: number, background?: boolean): Promise<void> {
  if (runtime.skip && !background) return runtime.skip(ms)
  return new Promise((resolve) => runtime.after(ms, resolve, background))
}

/** Stops waiting for `promise` after `ms`. What it stands for carries on. */
export function within<T>(runtime: Runtime, ms: number, what: string, promise: Promise<T>): Promise<T> {
  return new Promise((resolve, reject) => {
    const cancel = runtime.after(Math.max(ms, 0), () => reject(new Error(`${what} did not answer in time`)))
    promise.then(
      (value) => {
        cancel()
        resolve(value)
      },
      (error: unknown) => {
        cancel()
        reject(error)
      },
    )
  })
}

interface Deadline {
  readonly at: number
  expire(): void
}

/** One timer for many deadlines, of which nearly all are met. */
export class Deadlines {
  private readonly waiting = new Set<Deadline>()
  private timer: { readonly at: number; cancel(): void } | undefined

  constructor(private readonly runtime: Runtime) {}

  add(deadline: Deadline, now: number): void {
    this.waiting.add(deadline)
    if (!this.timer || deadline.at < this.timer.at) this.setTimer(deadline.at, now)
  }

  /** False if it has expired. */
  meet(deadline: Deadline): boolean {
    const wasWaiting = this.waiting.delete(deadline)
    if (this.waiting.size === 0) {
      this.timer?.cancel()
      this.timer = undefined
    }
    return wasWaiting
  }

  private setTimer(at: number, now: number): void {
    this.timer?.cancel()
    this.timer = { at, cancel: this.runtime.after(Math.max(at - now, 0), () => this.expireUntil(at)) }
  }

  /** A timer may fire a little before its time, and after a freeze long after it. */
  private expireUntil(due: number): void {
    const now = this.runtime.now()
    let next = Infinity
    this.timer = undefined
    for (const deadline of this.waiting) {
      if (deadline.at > Math.max(due, now)) next = Math.min(next, deadline.at)
      else if (this.waiting.delete(deadline)) deadline.expire()
    }
    if (next < Infinity) this.setTimer(next, now)
  }
}
