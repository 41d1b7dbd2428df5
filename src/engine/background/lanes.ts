import type { KeyId } from '../storage/store.js'

/** Of one tenant's keys, those that somebody has just asked for go first, and those that have not begun go last. */
const RANKS = ['woken', 'begun', 'new'] as const
export type Rank = (typeof RANKS)[number]

/** Of one tenant and one rank. What does not fit stays in the store's queue, for a later poll. */
const MOST_WAITING = 50_000

export interface LaneLimits {
  readonly most: number
  readonly mostForATenant: number
}

type Line = Record<Rank, Set<string>>

/** Shares a number of lanes between tenants. After each run, a lane goes to the waiting tenant that has the fewest. */
export class Lanes {
  waiting = 0
  running = 0
  /** How many keys have had their work. */
  performed = 0
  /** The tenants that have keys waiting. The one that was served last is at the end. */
  private readonly lines = new Map<string, Line>()
  private readonly taken = new Map<string, number>()
  private idleListeners: (() => void)[] = []

  constructor(
    private readonly sweeper: { readonly mayStart: boolean; track(work: Promise<void>): unknown },
    private readonly limits: LaneLimits,
    /** False if the key needed none. It never rejects. */
    private readonly work: (id: KeyId) => Promise<boolean>,
  ) {}

  /** A key waits only once, at the best rank that it has been given. */
  add({ tenant, key }: KeyId, rank: Rank): void {
    const line = this.lines.get(tenant) ?? { woken: new Set(), begun: new Set(), new: new Set() }
    const present = RANKS.find((other) => line[other].has(key))
    if (line[rank].size >= MOST_WAITING || (present && RANKS.indexOf(present) <= RANKS.indexOf(rank))) return
    if (present) line[present].delete(key)
    else this.waiting++
    line[rank].add(key)
    this.lines.set(tenant, line)
  }

  /** Starts waiting keys for as long as there are lanes for them. */
  fill(): void {
    if (!this.sweeper.mayStart) {
      this.lines.clear()
      this.waiting = 0
    }
    for (let id = this.takeNext(); id; id = this.takeNext()) this.occupy(id.tenant, this.work(id))
  }

  hasRoomFor(tenant: string): boolean {
    const { most, mostForATenant } = this.limits
    return this.sweeper.mayStart && this.running < most && this.takenBy(tenant) < mostForATenant
  }

  /** Gives one of the tenant's lanes to work that has begun. */
  occupy(tenant: string, work: Promise<boolean>): void {
    this.count(tenant, 1)
    const leave = (wasNeeded: boolean): void => {
      if (wasNeeded) this.performed++
      this.count(tenant, -1)
      this.fill()
      if (this.running === 0) for (const listener of this.idleListeners.splice(0)) listener()
    }
    void this.sweeper.track(work.then(leave))
  }

  async idle(): Promise<void> {
    if (this.running > 0) await new Promise<void>((resolve) => this.idleListeners.push(resolve))
  }

  private takeNext(): KeyId | undefined {
    const tenant = this.running < this.limits.most ? this.nextTenant() : undefined
    if (tenant === undefined) return undefined
    const line = this.lines.get(tenant) as Line
    const keys = line[RANKS.find((rank) => line[rank].size > 0) as Rank]
    const key = keys.values().next().value as string
    keys.delete(key)
    this.waiting--
    this.lines.delete(tenant)
    if (RANKS.some((rank) => line[rank].size > 0)) this.lines.set(tenant, line)
    return { tenant, key }
  }

  /** It passes over no more tenants than there are lanes. */
  private nextTenant(): string | undefined {
    let [next, fewest] = [undefined as string | undefined, this.limits.mostForATenant]
    for (const tenant of this.lines.keys()) {
      const taken = this.takenBy(tenant)
      if (taken < fewest) [next, fewest] = [tenant, taken]
      if (fewest === 0) break
    }
    return next
  }

  private takenBy(tenant: string): number {
    return this.taken.get(tenant) ?? 0
  }

  private count(tenant: string, change: number): void {
    const taken = this.takenBy(tenant) + change
    this.running += change
    if (taken === 0) this.taken.delete(tenant)
    else this.taken.set(tenant, taken)
  }
}
