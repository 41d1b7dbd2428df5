import type { KeyRecord } from '../../model/record.js'
import { hurryLook } from '../../model/waits.js'
import { checkOptionNames, type Duration, toMilliseconds } from '../options.js'
import type { Parts } from '../parts.js'
import { type KeyId, nameOf } from '../storage/store.js'
import type { Lanes } from './lanes.js'
import { RENEWAL_INTERVAL_MS, renewOpenKeys } from './open-keys.js'

const PURGE_STEP = 250
/** Long work rests between its calls, so that payments get most of the store's time. */
const REST_FOR_EACH_MS = 4
const LONGEST_REST_MS = 4000
/** The rest of the time of `runDue` is for the steps that are running to end and be saved. */
const SHARE_FOR_STARTING = 0.8

export interface RunDueOptions {
  /** The time that the process has. No step starts in the last fifth of it. */
  readonly within: Duration
}

/** What this process did during a call of `runDue`. */
export interface RunDueResult {
  /** Runs of defined operations. */
  readonly resumed: number
  /** Unknown keys that were put to `reconcile`. */
  readonly reconciled: number
  /** Expired rows that were deleted. */
  readonly purged: number
  /** It stopped for lack of time, so more may be due. */
  readonly timeUp: boolean
}

/** Work on the keys that fall due. A poll brings them to the lanes. */
export interface Served {
  readonly work: { readonly kind: 'resumed' | 'reconciled'; readonly pollMs: number }
  readonly lanes: Lanes
  poll(): Promise<void>
}

/** Runs the background jobs: each on its own timer, or all together when `runDue` is called. It purges by itself. */
export class Sweeper {
  private isStopped = false
  private renewedAt = Number.NEGATIVE_INFINITY
  private purged = 0
  private readonly served: Served[] = []
  private readonly chores: (() => Promise<void>)[] = []
  /** The calls of `runDue` that are under way. */
  private readonly calls = new Set<{ readonly startsUntil: number }>()
  /** The batches whose items have run in those calls. */
  private readonly batches = new Map<string, KeyId>()
  private readonly timers = new Set<() => void>()
  private readonly rests = new Set<() => void>()
  private readonly rounds = new Set<Promise<void>>()

  constructor(readonly parts: Pick<Parts, 'settings' | 'runtime' | 'records' | 'payloads'>) {
    this.chores.push(() => this.tidy())
    if (!parts.settings.background) parts.runtime.schedule?.(() => this.runDue({ within: '1h' }))
    // A build that only imports the guard must not open a lazy store.
    this.repeat(parts.settings.sweepIntervalMs, async () => void (parts.records.isOpen && (await this.tidy())))
  }

  /** Whether background work may take up anything more: a key, a step, or a page of a walk. */
  get mayStart(): boolean {
    const { runtime, settings } = this.parts
    if (this.isStopped) return false
    if (this.calls.size === 0) return settings.background
    return [...this.calls].some(({ startsUntil }) => runtime.now() < startsUntil)
  }

  serve(keys: Served): void {
    this.served.push(keys)
    this.repeat(keys.work.pollMs, () => keys.poll())
  }

  /** A chore is done at each sweep, and once in each `runDue`. */
  addChore(chore: () => Promise<void>): void {
    this.chores.push(chore)
    this.repeat(this.parts.settings.sweepIntervalMs, chore)
  }

  /** `runDue` does not wait for a batch's next look at its items, so it must hear that one of them has run. */
  noteRun({ tenant, batches }: KeyRecord): void {
    if (this.calls.size > 0) for (const { key } of batches) this.batches.set(nameOf({ tenant, key }), { tenant, key })
  }

  /** Makes a batch due now. Rejects if the store fails. */
  async hurry(batch: KeyId): Promise<void> {
    const { records } = this.parts
    await records.update(await records.read(batch), ({ record, now }) => record && hurryLook(record, now))
  }

  /** Makes `stop` wait for this work. */
  track(work: Promise<unknown>): Promise<void> {
    // The store's faults are reported where they happen, and the next round tries again.
    const done = (): void => void this.rounds.delete(round)
    const round = work.then(done, done)
    this.rounds.add(round)
    this.parts.runtime.track?.(round)
    return round
  }

  /** It resolves by the end of its time, even if a step is still running. It rejects if the store fails. */
  async runDue(options: RunDueOptions): Promise<RunDueResult> {
    if (options?.within === undefined) throw new TypeError("runDue needs its time: write runDue({ within: '50s' })")
    checkOptionNames('runDue', options, ['within'])
    const withinMs = toMilliseconds('within', options.within)
    if (this.isStopped) throw new Error('runDue was called after close()')
    const { runtime } = this.parts
    const call = { startsUntil: runtime.now() + SHARE_FOR_STARTING * withinMs }
    const hasTime = (): boolean => this.mayStart && runtime.now() < call.startsUntil
    const before = this.counts()
    const cancels = [runtime.after(SHARE_FOR_STARTING * withinMs, () => this.endRests())]
    const timeUp = new Promise<false>((resolve) => cancels.push(runtime.after(withinMs, () => resolve(false))))
    this.calls.add(call)
    try {
      const working = this.workOff(hasTime)
      void this.track(working)
      const isDone = await Promise.race([working, timeUp])
      const { resumed, reconciled, purged } = this.counts()
      return {
        resumed: resumed - before.resumed,
        reconciled: reconciled - before.reconciled,
        purged: purged - before.purged,
        timeUp: !isDone,
      }
    } finally {
      this.calls.delete(call)
      for (const cancel of cancels) cancel()
    }
  }

  async stop(): Promise<void> {
    this.isStopped = true
    for (const cancel of this.timers) cancel()
    this.endRests()
    await Promise.all(this.rounds)
  }

  /**
   * The results of `call`, made again and again while work may start. Once the calls have taken `freeMs` together, each
   * earns a rest before the next.
   */
  async *paced<Result>(call: () => Promise<Result>, freeMs = 0): AsyncGenerator<Result> {
    const { runtime } = this.parts
    let spentMs = 0
    while (this.mayStart) {
      const startedAt = runtime.now()
      const result = await call()
      const tookMs = runtime.now() - startedAt
      yield result
      spentMs += tookMs
      // A call can seem to take hours, if the process was frozen in it.
      if (spentMs >= freeMs && !runtime.skip) await this.rest(Math.min(REST_FOR_EACH_MS * tookMs, LONGEST_REST_MS))
    }
  }

  /** Runs `job` after each pause of `pauseMs`, until the sweeper stops. */
  private repeat(pauseMs: number, job: () => Promise<void>): void {
    if (this.isStopped || !this.parts.settings.background) return
    const run = (): void => {
      this.timers.delete(cancel)
      void this.track(job()).then(() => this.repeat(pauseMs, job))
    }
    const cancel = this.parts.runtime.after(pauseMs, run, true)
    this.timers.add(cancel)
  }

  /** True once nothing is due. A run or a chore can make another key due, so only a round that does nothing shows that. */
  private async workOff(hasTime: () => boolean): Promise<boolean> {
    const performed = (): number => this.served.reduce((sum, { lanes }) => sum + lanes.performed, 0)
    let chores = this.chores
    while (hasTime()) {
      const before = performed()
      // Whatever fails, the steps that are running get their time.
      const results = await Promise.allSettled([this.round(hasTime), ...chores.map((chore) => chore())])
      await Promise.all(this.served.map(({ lanes }) => lanes.idle()))
      for (const result of results) if (result.status === 'rejected') throw result.reason
      await this.hurryBatches()
      if (chores.length === 0 && performed() === before) return hasTime()
      chores = []
    }
    return false
  }

  /** Polls until the lanes are idle, so that one slow run keeps no other key waiting. */
  private async round(hasTime: () => boolean): Promise<void> {
    const { served } = this
    do {
      await Promise.all(served.map((keys) => keys.poll()))
      const pauseMs = Math.min(...served.map(({ work }) => work.pollMs))
      await this.rest(pauseMs, Promise.all(served.map(({ lanes }) => lanes.idle())))
    } while (hasTime() && served.some(({ lanes }) => lanes.running > 0))
  }

  private async hurryBatches(): Promise<void> {
    for (const [name, id] of this.batches) {
      this.batches.delete(name)
      await this.hurry(id)
    }
  }

  private counts(): Omit<RunDueResult, 'timeUp'> {
    const counts = { resumed: 0, reconciled: 0, purged: this.purged }
    for (const { work, lanes } of this.served) counts[work.kind] += lanes.performed
    return counts
  }

  private async tidy(): Promise<void> {
    if (!(await this.isRenewed())) return
    // A walk or a purge can itself last for days, and the next sweep then walks again.
    const purge = async (): Promise<number> => (this.isRenewalFresh ? this.parts.records.purge(PURGE_STEP) : 0)
    for await (const purged of this.paced(purge)) {
      this.purged += purged
      if (purged !== PURGE_STEP) return
    }
  }

  private get isRenewalFresh(): boolean {
    return this.parts.runtime.now() - this.renewedAt < RENEWAL_INTERVAL_MS
  }

  /** Whether the rows that kept keys depend on have been renewed lately, by this process or another. */
  private async isRenewed(): Promise<boolean> {
    if (this.isRenewalFresh) return true
    const now = this.parts.runtime.now()
    const pages = renewOpenKeys(this.parts)
    for await (const page of this.paced(() => pages.next())) {
      if (!page.done) continue
      if (page.value !== undefined) this.renewedAt = now - page.value
      return page.value !== undefined
    }
    return false
  }

  /** It ends early when no more work may start, or when `cutShort` resolves. */
  private rest(ms: number, cutShort?: Promise<unknown>): Promise<void> {
    if (!this.mayStart || ms === 0) return Promise.resolve()
    return new Promise((resolve) => {
      let cancel: (() => void) | undefined
      const end = (): void => {
        cancel?.()
        this.rests.delete(end)
        resolve()
      }
      this.rests.add(end)
      cancel = this.parts.runtime.after(ms, end)
      void cutShort?.then(end)
    })
  }

  private endRests(): void {
    for (const end of this.rests) end()
  }
}
