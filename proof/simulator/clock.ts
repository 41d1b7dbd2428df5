interface Scheduled {
  readonly at: number
  call: (() => void) | undefined
}

/** Virtual time. Between two events every promise settles, so a run depends on nothing but its seed. */
export class Clock {
  now = 0
  /** Latest first. Of two at one instant, the one scheduled first is nearer the end. */
  private readonly queue: Scheduled[] = []

  after(ms: number, call: () => void): () => void {
    const scheduled: Scheduled = { at: this.now + Math.max(0, ms), call }
    let [low, high] = [0, this.queue.length]
    while (low < high) {
      const middle = (low + high) >> 1
      if ((this.queue[middle] as Scheduled).at > scheduled.at) low = middle + 1
      else high = middle
    }
    this.queue.splice(low, 0, scheduled)
    return () => {
      scheduled.call = undefined
    }
  }

  sleep(ms: number): Promise<void> {
    return new Promise((resolve) => this.after(ms, resolve))
  }

  async runUntil(end: number): Promise<void> {
    for (;;) {
      // A tick queued from a microtask runs only when no microtask is left.
      await new Promise((resolve) => queueMicrotask(() => process.nextTick(resolve)))
      while (this.queue.length > 0 && !this.queue.at(-1)?.call) this.queue.pop()
      const next = this.queue.at(-1)
      if (!next || next.at > end) break
      this.queue.pop()
      this.now = next.at
      next.call?.()
    }
    this.now = end
  }
}
