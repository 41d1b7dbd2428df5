import { setImmediate as nextTurn } from 'node:timers/promises'
import { type Runtime, systemRuntime } from '../engine/runtime.js'

interface Timer {
  readonly at: number
  readonly call: () => void
}

/** Time that stands still until it is moved, and the timers of the process that is running on it. */
export class TestClock {
  private timers = new Set<Timer>()
  /** Background jobs run only when they are asked for, so that a move of months costs nothing. */
  private jobs = new Set<Timer>()
  /** The `runDue` of each guard and `once` that has no background timers. */
  private scheduled: (() => Promise<unknown>)[] = []
  private backgroundWork = new Set<Promise<void>>()

  constructor(public now: number) {}

  /** Ends the process that was running: none of its timers will fire. Gives the runtime of the next. */
  startProcess(): Runtime {
    const [timers, jobs, backgroundWork] = [new Set<Timer>(), new Set<Timer>(), new Set<Promise<void>>()]
    const scheduled: typeof this.scheduled = []
    this.scheduled = scheduled
    this.timers = timers
    this.jobs = jobs
    this.backgroundWork = backgroundWork
    return {
      ...systemRuntime,
      now: () => this.now,
      after: (ms, call, background) => {
        const [timer, set] = [{ at: this.now + ms, call }, background ? jobs : timers]
        set.add(timer)
        return () => void set.delete(timer)
      },
      schedule: (runDue) => void scheduled.push(runDue),
      skip: (ms) => this.advance(ms),
      track(work) {
        backgroundWork.add(work)
        void work.then(() => backgroundWork.delete(work))
      },
    }
  }

  async advance(ms: number): Promise<void> {
    const end = this.now + Math.ceil(ms)
    for (;;) {
      // What one timer starts, such as a write, ends before the next fires.
      await nextTurn()
      const [next] = [...this.timers].sort((a, b) => a.at - b.at)
      if (!next || next.at > end) break
      this.timers.delete(next)
      this.now = Math.max(this.now, Math.ceil(next.at))
      next.call()
    }
    this.now = Math.max(this.now, end)
  }

  /** Runs each background job once, and waits for all that they start. */
  async runJobs(): Promise<void> {
    const { jobs, scheduled, backgroundWork } = this
    for (const job of [...jobs]) {
      jobs.delete(job)
      job.call()
    }
    // One that has been closed refuses.
    await Promise.allSettled(scheduled.map((runDue) => runDue()))
    while (backgroundWork.size > 0) await Promise.all(backgroundWork)
    // By then each job has set its next timer.
    await nextTurn()
  }
}
