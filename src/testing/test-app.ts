import { checkFunction, checkOptionNames, type Duration, toMilliseconds } from '../engine/options.js'
import { runtimesOfStores } from '../engine/runtime.js'
import { decodeRecord } from '../engine/storage/codec.js'
import { isNoteTenant } from '../engine/storage/notes.js'
import type { Store } from '../engine/storage/store.js'
import { isOpen, type KeyRecord } from '../model/record.js'
import { openMemory } from '../stores/memory/index.js'
import { TestClock } from './clock.js'
import { type BeginTransaction, MortalStore } from './mortal-store.js'
import { type CrashPoint, checkCrashPoint } from './points.js'
import { send, type TestRequest } from './request.js'
import { type Waking, wakingsOf } from './wakings.js'

/** Builds your app on this store, as its process would at start-up. It is called again after each crash. */
export type Start<App, Client = unknown> = (store: Store<Client>) => App | Promise<App>

export interface TestAppOptions<Client = unknown> {
  /** For work with `transaction: true`. */
  readonly begin?: BeginTransaction<Client> | undefined
}

/** What a call gets in place of its answer when the process crashes under it. */
export class CrashError extends Error {
  override readonly name = 'CrashError'

  constructor(readonly point: CrashPoint) {
    super(`The process crashed ${point}`)
  }
}

interface Process<App> {
  readonly started: Promise<App>
  /** Resolves once the next process has taken this one's place. */
  readonly crashed: Promise<CrashError>
}

/** A crash that has been asked for, and has yet to happen. */
interface Plan {
  readonly point: CrashPoint
  timesLeft: number
  /** Where in `reached` the points begin that have yet to be checked. Undefined if the planner checks them itself. */
  uncheckedFrom: number | undefined
}

/** Your app on the real engine, with a store in memory and a clock that moves only when it is told to. */
export class TestApp<App, Client = unknown> {
  /** The keys, which outlive a crash. Give it to `createKeys` to read or settle them. */
  readonly store: Store
  /** The crash points that have been reached, in order. */
  readonly reached: CrashPoint[] = []
  readonly #clock = new TestClock(Date.now())
  readonly #start: Start<App, Client>
  readonly #begin: BeginTransaction<Client> | undefined
  #process: Process<App> | undefined
  #plan: Plan | undefined
  #callsUnderWay = 0
  /** A key that a sweep has left as it was has no code in this process. */
  readonly #triedRevisions = new Set<number>()

  /** @internal */
  constructor(start: Start<App, Client>, begin: BeginTransaction<Client> | undefined) {
    if (typeof start !== 'function') throw new TypeError('Give a function that builds your app: (store) => app')
    checkFunction('begin', begin)
    this.#start = start
    this.#begin = begin
    this.store = openMemory({ now: () => this.#clock.now })
  }

  /** Sends a request to what `start` returned. See `send`. */
  request(path: string, init?: TestRequest): Promise<Response> {
    return this.run((app) => send(app, path, init))
  }

  /** Calls `work` with what `start` returned. It rejects with a `CrashError` if the process crashes meanwhile. */
  async run<Result>(work: (app: App) => Result | Promise<Result>): Promise<Result> {
    this.#process ??= this.#startProcess()
    const { started, crashed } = this.#process
    this.#callsUnderWay++
    try {
      return await Promise.race([started.then(work), crashed.then((error) => Promise.reject(error))])
    } finally {
      if (--this.#callsUnderWay === 0) await this.#checkPlan()
    }
  }

  /**
   * Moves the time of the store and the engine. Leases are renewed and timeouts fire. It sweeps only where a wait, a
   * sleep or a batch can go on.
   */
  async advance(duration: Duration): Promise<void> {
    const end = this.#clock.now + Math.ceil(toMilliseconds('advance', duration, 0))
    await this.#clock.advance(0)
    while (await this.wakeNext(({ at }) => at <= end));
    await this.#clock.advance(Math.max(end - this.#clock.now, 0))
  }

  /**
   * Reconciles, resumes defined operations and purges, and resolves when that work has ended. A batch whose items have
   * ended goes on too, and the clock moves to its next look at them.
   */
  async sweep(): Promise<void> {
    await this.run(() => this.#clock.runJobs())
    while (await this.wakeNext(({ at, isBatch }) => isBatch || at <= this.#clock.now));
  }

  /** @internal Moves the clock to the first such waking, and sweeps there. False if there is none. */
  async wakeNext(isWanted: (waking: Waking) => boolean): Promise<boolean> {
    const wakings = wakingsOf(await this.records(), this.#clock.now)
    const next = wakings.find((waking) => isWanted(waking) && !this.#triedRevisions.has(waking.revision))
    if (!next) return false
    await this.#clock.advance(Math.max(next.at - this.#clock.now, 0))
    await this.run(() => this.#clock.runJobs())
    for (const { at, revision } of wakings) if (at <= next.at) this.#triedRevisions.add(revision)
    return true
  }

  /**
   * Crashes the process when it next comes to `point`, or comes to it for the `nth` time from now. A call that ends its
   * operation without coming to the point rejects, and so does each later one.
   */
  crashAt(point: CrashPoint, nth = 1): void {
    checkCrashPoint(point)
    if (!Number.isInteger(nth) || nth < 1) throw new RangeError(`nth is ${nth}: write a whole number, from 1 up`)
    this.#plan = { point, timesLeft: nth, uncheckedFrom: this.reached.length }
  }

  /** @internal For a point that is known to come, though other operations may end before it. */
  crashWhenReached(point: CrashPoint, nth: number): void {
    this.#plan = { point, timesLeft: nth, uncheckedFrom: undefined }
  }

  /** @internal */
  async records(): Promise<KeyRecord[]> {
    const { rows } = await this.store.list({ limit: Number.MAX_SAFE_INTEGER })
    return rows.filter(({ tenant }) => !isNoteTenant(tenant)).map(decodeRecord)
  }

  /** A crash that never comes, as with a mistyped step, would leave a test that passes and proves nothing. */
  async #checkPlan(): Promise<void> {
    const plan = this.#plan
    if (plan?.uncheckedFrom === undefined) return
    const passed = this.reached.slice(plan.uncheckedFrom)
    if (passed.includes(plan.point)) plan.uncheckedFrom = this.reached.length
    if (passed.length === 0 || passed.includes(plan.point)) return
    if ((await this.records()).some((record) => isOpen(record) && record.state !== 'unknown')) return
    const points = [...new Set(passed)].map((point) => `"${point}"`).join(', ')
    throw new Error(
      `The app never came to "${plan.point}", so nothing crashed. It came to ${points}. ` +
        'Check the spelling, and call crashAt just before the call that is to crash.',
    )
  }

  #startProcess(): Process<App> {
    let report: (error: Promise<CrashError>) => void
    const crashed = new Promise<CrashError>((resolve) => (report = resolve))
    const onPoint = (point: CrashPoint): void => {
      this.reached.push(point)
      if (this.#plan?.point !== point || --this.#plan.timesLeft > 0) return
      this.#plan = undefined
      report(this.#crash(mortal).then(() => new CrashError(point)))
    }
    const mortal = new MortalStore(this.store, onPoint, this.#begin)
    const store = mortal.view
    runtimesOfStores.set(store, this.#clock.startProcess())
    const start = async (): Promise<App> => this.#start(store)
    return { started: start(), crashed }
  }

  /** Also lets the dead process's leases lapse. On a clock that stands still, a retry would wait for them for ever. */
  async #crash(mortal: MortalStore<Client>): Promise<void> {
    this.#clock.startProcess()
    await mortal.kill()
    const running = (await this.records()).filter(({ state }) => state === 'running')
    await this.#clock.advance(Math.max(0, ...running.map(({ attempt }) => (attempt?.terms.leaseMs ?? 0) + 1)))
    this.#triedRevisions.clear()
    this.#process = undefined
  }
}

/**
 * @example
 * const app = testApp((store) => createShop(createGuard({ store })))
 * app.crashAt('before end of charge')
 */
export function testApp<App, Client = unknown>(
  start: Start<App, Client>,
  options: TestAppOptions<Client> = {},
): TestApp<App, Client> {
  checkOptionNames('testApp', options, ['begin'])
  return new TestApp(start, options.begin)
}
