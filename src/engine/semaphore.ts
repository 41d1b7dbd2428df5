/** Shares a number of bytes fairly between tenants. Whatever must not all be in memory, or under way, at once waits here. */

/** How long `ask` waits for room. */
const PATIENCE_MS = 2000

/** Whose share some bytes count against. Anybody can make up a stranger's name, so all strangers share one share. */
export interface Holder {
  readonly name: string
  readonly isStranger?: boolean | undefined
}

/** The room that one body takes. */
export class Hold {
  bytes = 0
  /** False where the body goes on its way with no room too, so that it must not wait for any. */
  isPatient = true
  /** Its place in line, once it is owed room. It keeps that place as it grows, so that the oldest is finished first. */
  turn: number | undefined
  /** Called while a hold that is owed room waits for the room that this one has. */
  onPressure: (() => void) | undefined

  constructor(
    private readonly semaphore: Semaphore,
    readonly holder: Holder,
  ) {}

  /** Grows to this size if there is room now. */
  takeIfFree(bytes: number): boolean {
    if (bytes > this.bytes && this.semaphore.fits(this, bytes)) this.set(bytes)
    return bytes <= this.bytes
  }

  /** Grows to this size if room comes soon. False if it does not. */
  ask(bytes: number): boolean | Promise<boolean> {
    return this.isPatient ? this.semaphore.grow(this, bytes) : this.takeIfFree(bytes)
  }

  /** For what is owed room, such as the response to work that has run. False only if the hold is released meanwhile. */
  waitForBytes(bytes: number): boolean | Promise<boolean> {
    this.turn ??= this.semaphore.nextTurnOf(this.holder)
    return this.semaphore.grow(this, bytes)
  }

  /** For bytes that are in memory already, with room or without. */
  set(bytes: number): void {
    this.semaphore.resize(this, bytes)
  }

  release(): void {
    this.set(0)
  }
}

interface Waiter {
  readonly hold: Hold
  readonly bytes: number
  /** Infinity for one that only asks, and so comes after all who are owed room. */
  readonly turn: number
  settle?: (isGranted: boolean) => void
}

export class Semaphore {
  private readonly all = new BytesByHolder()
  private readonly strangers = new BytesByHolder()
  private readonly holds = new Set<Hold>()
  /** In the order of their turns. */
  private waiters: Waiter[] = []
  private latestTurn = 0

  /** A holder's `share` is half of what the others leave. Where every hold is brief, taking turns is fair enough. */
  constructor(
    private readonly limit: number,
    private readonly share: 'half' | 'all' = 'half',
  ) {}

  get held(): number {
    return this.all.total
  }

  holdFor(holder: Holder): Hold {
    return new Hold(this, holder)
  }

  /** Holds the bytes while `work` runs, which starts when its turn has come. */
  async run<Result>(holder: Holder, bytes: number, work: () => Promise<Result>): Promise<Result> {
    const hold = this.holdFor(holder)
    const granted = hold.waitForBytes(bytes)
    if (granted !== true) await granted
    try {
      return await work()
    } finally {
      hold.release()
    }
  }

  /** Whether the hold would be within its holder's share at this size. */
  fits(hold: Hold, bytes: number): boolean {
    if (hold.holder.isStranger && !this.strangers.allows(hold, bytes, this.limit / 2)) return false
    return this.all.allows(hold, bytes, this.limit)
  }

  /** Whether this holder has put more into memory than there is room for. Its new work should then wait. */
  isOverdrawnBy({ name }: Holder): boolean {
    return this.all.total > this.limit && this.all.of(name) > this.limit / 2
  }

  /** Gives room to those who wait for it, or else presses those who have it. */
  review(): void {
    if (this.waiters.length === 0) return
    const moving = this.moving()
    const blocked = new Set<string>()
    const waiters = this.waiters
    this.waiters = []
    for (const waiter of waiters) {
      const { hold, bytes, turn } = waiter
      const { name } = hold.holder
      const isOwed = turn < Infinity
      if ((isOwed && this.mayOverdraw(waiter, moving)) || (!blocked.has(name) && this.fits(hold, bytes))) {
        this.count(hold, Math.max(bytes, hold.bytes))
        if (isOwed) moving.add(name, bytes)
        if (isOwed) this.latestTurn = Math.max(this.latestTurn, turn)
        waiter.settle?.(true)
      } else {
        this.waiters.push(waiter)
        if (isOwed) blocked.add(name)
      }
    }
    // One who waits for its own tenant's share is no reason to hurry anybody else.
    const isFull = [...blocked].some((name) => moving.of(name) === 0)
    for (const hold of this.holds) if (isFull || blocked.has(hold.holder.name)) hold.onPressure?.()
  }

  /**
   * After the holder's own waiters, but not after all of another's. So holders take turns.
   * @internal
   */
  nextTurnOf({ name }: Holder): number {
    const last = this.waiters.findLast(({ hold, turn }) => turn < Infinity && hold.holder.name === name)
    return Math.max(this.latestTurn, last?.turn ?? 0) + 1
  }

  /** @internal */
  grow(hold: Hold, bytes: number): boolean | Promise<boolean> {
    if (bytes <= hold.bytes) return true
    const waiter: Waiter = { hold, bytes, turn: hold.turn ?? Infinity }
    this.waiters.splice(this.waiters.findLastIndex(({ turn }) => turn <= waiter.turn) + 1, 0, waiter)
    this.review()
    if (bytes <= hold.bytes) return true
    return new Promise((resolve) => {
      const timer = hold.turn === undefined ? setTimeout(() => this.dismiss(hold), PATIENCE_MS) : undefined
      waiter.settle = (isGranted) => {
        clearTimeout(timer)
        resolve(isGranted)
      }
    })
  }

  /** @internal */
  resize(hold: Hold, bytes: number): void {
    const wasWaiting = this.dismiss(hold)
    if (bytes === hold.bytes && !wasWaiting) return
    this.count(hold, bytes)
    this.review()
  }

  /** Ends the hold's wait with no room. False if it was not waiting. */
  private dismiss(hold: Hold): boolean {
    const own = this.waiters.filter((waiter) => waiter.hold === hold)
    if (own.length > 0) this.waiters = this.waiters.filter((waiter) => waiter.hold !== hold)
    for (const { settle } of own) settle?.(false)
    return own.length > 0
  }

  /**
   * The overdraft rule. Requests keep their room until they are answered, and half-read responses theirs, so all could
   * wait for each other. So only the moving bytes count against a holder that has none of them.
   */
  private mayOverdraw({ hold, bytes }: Waiter, moving: BytesByHolder): boolean {
    if (this.share === 'all') return moving.total < this.limit
    return moving.of(hold.holder.name) === 0 && (moving.total === 0 || moving.total + bytes <= this.limit)
  }

  /** The bytes that were owed, and that will come back without waiting for more. */
  private moving(): BytesByHolder {
    const waiting = new Set(this.waiters.map(({ hold }) => hold))
    const moving = new BytesByHolder()
    for (const hold of this.holds) {
      if (hold.turn !== undefined && !waiting.has(hold)) moving.add(hold.holder.name, hold.bytes)
    }
    return moving
  }

  private count(hold: Hold, bytes: number): void {
    const { name, isStranger } = hold.holder
    this.all.add(name, bytes - hold.bytes)
    if (isStranger) this.strangers.add(name, bytes - hold.bytes)
    hold.bytes = bytes
    if (bytes > 0) this.holds.add(hold)
    else this.holds.delete(hold)
  }
}

class BytesByHolder {
  total = 0
  private readonly byName = new Map<string, number>()

  of(name: string): number {
    return this.byName.get(name) ?? 0
  }

  add(name: string, bytes: number): void {
    const sum = this.of(name) + bytes
    this.total += bytes
    if (sum === 0) this.byName.delete(name)
    else this.byName.set(name, sum)
  }

  /** Nobody gets more than it leaves free, so one holder gets half, the next a quarter. A first body need only fit. */
  allows(hold: Hold, bytes: number, limit: number): boolean {
    const others = this.total - hold.bytes
    const own = this.of(hold.holder.name) - hold.bytes
    return others === 0 || others + bytes + (own === 0 ? 0 : own + bytes) <= limit
  }
}
