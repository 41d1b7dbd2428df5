import { Random } from '../../harness/random.js'
import type { Runtime } from '../../src/engine/runtime.js'
import { Clock } from './clock.js'

/** Short, so that leases lapse and grace periods end within one run. */
export const TIMING = {
  lease: 1500,
  timeout: 4000,
  grace: 6000,
  storeTimeout: 800,
  sweepInterval: 1500,
  hookTimeout: 1500,
}
export const FAULTS_END = 25_000
/** The `repeatable` of a route or a step. It is short, so that many retries come after it. */
export const WINDOW = 3000

/**
 * What keeps a straggler from paying twice.
 * `grace`: no order reaches the provider after the grace period. It deduplicates only what is repeatable, in its window.
 * `operation-id`: orders can be any time late and operators force verdicts, but the provider always deduplicates.
 * `transaction`: the effect commits with the outcome.
 */
export type Mode = 'grace' | 'operation-id' | 'transaction'

/**
 * What is guarded. `route`, `once` and `defined` are checkouts of several steps: behind a route, a `once` call or
 * `once.define`. Every third seed runs `operations`, which also wait, are undone and come in batches.
 */
export type Work = 'payment' | 'repeatable payment' | 'route' | 'once' | 'defined' | 'operations'

const WORKS = ['payment', 'payment', 'payment', 'repeatable payment', 'route', 'route', 'once', 'defined'] as const

/**
 * What differs between the old release and the new, which run side by side. With `credential`, callers differ
 * instead. With `rollout`, the old release is in observe mode.
 */
export type Change = 'nothing' | 'steps' | 'namespace' | 'account header' | 'credential' | 'rollout'

/** One run's time, chance and trace. Each seed has fault rates of its own, so that some runs are calm and some wild. */
export class World {
  readonly clock = new Clock()
  readonly random: Random
  readonly work: Work
  readonly hasSteps: boolean
  readonly mode: Mode
  readonly change: Change
  /** Without one, all work has a reconciler or a transaction, and must settle with no person. */
  readonly hasOperator: boolean
  readonly rates: Readonly<Record<'crash' | 'pause' | 'store' | 'provider' | 'handler' | 'network', number>>
  readonly counts: Record<string, number> = {}
  /** If set, the operator leaves then, and comes back only once more than the retention has passed. */
  readonly operatorLeavesAt: number | undefined
  /** Time that has passed on every clock, and in which nothing happened. */
  skipped = 0

  constructor(
    seed: number,
    private readonly trace: string[] | undefined,
  ) {
    const random = new Random(seed)
    this.random = random
    this.work = seed % 3 === 0 ? 'operations' : random.pick(WORKS)
    this.hasSteps = this.work !== 'payment' && this.work !== 'repeatable payment'
    const isTransaction = this.work === 'payment' && random.chance(0.3)
    // An undo relies on the verdict that the step after it was not executed.
    const modes: Mode[] = this.work === 'operations' ? ['grace'] : ['grace', 'grace', 'operation-id']
    this.mode = isTransaction ? 'transaction' : random.pick(modes)

    const isHttp = this.work !== 'once' && this.work !== 'defined'
    const settings: Change = isHttp ? random.pick(['namespace', 'account header', 'credential']) : 'namespace'
    const code = this.hasSteps ? 'steps' : 'nothing'
    const change = random.pick<Change>(['nothing', code, this.work === 'operations' ? 'nothing' : settings])
    // A key that verdicts free under two names has two operation ids, so only the grace period stops a straggler.
    const needsGrace = change === 'namespace' || change === 'account header'
    // A source of its own, so that the other choices of a seed do not depend on these.
    const extra = new Random(-seed)
    const leavesAt = extra.chance(0.25) ? extra.between(0, extra.pick([1, FAULTS_END])) : undefined
    // An observed duplicate has an id of its own, and nothing fences its commit, so only the grace period protects it.
    const isRollout = !this.hasSteps && this.mode === 'grace' && change === 'nothing' && extra.chance(0.6)
    this.change = isRollout ? 'rollout' : needsGrace && this.mode === 'operation-id' ? 'nothing' : change
    this.operatorLeavesAt = isRollout ? undefined : leavesAt

    this.hasOperator = this.mode === 'operation-id' || random.chance(0.7) || isRollout

    const rate = (most: number): number => most * random.pick([0, 0.1, 0.4, 1])
    this.rates = {
      crash: rate(0.02),
      pause: rate(0.03),
      store: rate(0.4),
      provider: rate(0.9),
      handler: rate(0.5),
      network: rate(0.3),
    }
    this.note('world', () => `${this.work}, mode ${this.mode}, change ${this.change}, ${JSON.stringify(this.rates)}`)
  }

  /** Whether one caller's key can be stored under two names. */
  get hasTwoNames(): boolean {
    return !['nothing', 'steps', 'rollout'].includes(this.change)
  }

  strikes(fault: keyof World['rates']): boolean {
    return this.clock.now < FAULTS_END && this.random.chance(this.rates[fault])
  }

  count(what: string): void {
    this.counts[what] = (this.counts[what] ?? 0) + 1
  }

  note(who: string, what: () => string): void {
    this.trace?.push(`${(this.clock.now / 1000).toFixed(3).padStart(8)}  ${who.padEnd(10)} ${what()}`)
  }
}

/** One life of a process. All that it awaits comes through `wake`, so it can die or pause at any of those awaits. */
export class Machine {
  dead = false
  onDeath: (() => void) | undefined
  readonly runtime: Runtime
  private pausedUntil = 0

  constructor(
    private readonly world: World,
    readonly name: string,
    private readonly fallible = true,
  ) {
    const { clock, random } = world
    const [offset, speed] = [random.between(-3_600_000, 3_600_000), 0.95 + random.next() / 10]
    const hex = (): string =>
      random
        .between(0, 2 ** 32 - 1)
        .toString(16)
        .padStart(8, '0')
    this.runtime = {
      now: () => offset + world.skipped + clock.now * speed,
      after: (ms, call) => this.wake(Math.ceil(ms / speed), call),
      uuid: () => `${hex()}-0000-4000-8000-0000${hex()}`,
      revision: () => random.between(1, 2 ** 32 - 1),
    }
  }

  /** Runs `call` in this process after `ms`, or when its pause ends, or never. */
  wake(ms: number, call: () => void): () => void {
    const { world } = this
    const { clock } = world
    const attempt = (): void => {
      if (this.dead) return
      if (this.fallible && clock.now >= this.pausedUntil) {
        if (world.strikes('crash')) return this.crash()
        if (world.strikes('pause')) this.pause(world.random.pick([300, 1000, 2500, 6000, 14_000]))
      }
      // What piled up during a pause comes in any order.
      if (clock.now < this.pausedUntil)
        cancel = clock.after(this.pausedUntil - clock.now + world.random.between(0, 3), attempt)
      else call()
    }
    let cancel = clock.after(ms, attempt)
    return () => cancel()
  }

  sleep(ms: number): Promise<void> {
    return new Promise((resolve) => this.wake(ms, resolve))
  }

  private pause(ms: number): void {
    this.pausedUntil = this.world.clock.now + ms
    this.world.count('pauses')
    this.world.note(this.name, () => `PAUSES for ${ms} ms`)
  }

  private crash(): void {
    this.dead = true
    this.world.count('crashes')
    this.world.note(this.name, () => 'CRASHES')
    this.onDeath?.()
  }
}
