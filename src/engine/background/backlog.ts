import { type Runtime, sleep } from '../runtime.js'
import type { LazyStore } from '../storage/lazy-store.js'
import { UnreadableRecordError } from '../storage/store.js'

/** Writes that the store did not take at once. Each is tried again until it is taken or the engine closes. */
export class Backlog {
  private readonly pending = new Set<Promise<unknown>>()
  private stopped = false

  constructor(
    private readonly runtime: Runtime,
    private readonly lazyStore?: Pick<LazyStore<unknown>, 'giveUpUnlessOpen'>,
  ) {}

  get size(): number {
    return this.pending.size
  }

  /** Resolves with undefined if it has to give up. */
  add<T>(write: () => Promise<T>): Promise<T | undefined> {
    const done = this.retry(write).finally(() => this.pending.delete(done))
    this.pending.add(done)
    return done
  }

  /** For closing. A store that never opened holds none of our claims, so it is not waited for. */
  async drained(): Promise<void> {
    if (this.lazyStore?.giveUpUnlessOpen()) return
    while (this.pending.size > 0) await Promise.all(this.pending)
  }

  stop(): void {
    this.stopped = true
  }

  private async retry<T>(write: () => Promise<T>): Promise<T | undefined> {
    for (let pause = 25; !this.stopped; pause = Math.min(pause * 2, 1000)) {
      try {
        return await write()
      } catch (error) {
        if (error instanceof UnreadableRecordError) break
        // In the background, so that a closed store cannot keep the process alive. `close` on the engine waits for it.
        await sleep(this.runtime, pause, true)
      }
    }
    return undefined
  }
}
