/** A body up to this size is not counted and never waits. It costs about as much as its connection does. */
export const SMALL_BYTES = 16 * 1024

/** How long a request waits for room before it is refused. */
const PATIENCE_MS = 2000

/** Whose share a body counts against. Anybody can make up a stranger's name, so all strangers share one share. */
export interface Holder {
  readonly name: string
  readonly isStranger?: boolean | undefined
}

interface Waiter {
  readonly hold: Hold
  readonly bytes: number
  settle(isGranted: boolean): void
}

/** Bytes by holder. */
class Tally {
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

/** The room that one body takes. */
export class Hold {
  bytes = 0
  /** False where the body goes on its way with no room too, so that it must not wait for any. */
  isPatient = true
  /** Set once it is for a response to work that has run, which can wait but cannot be refused. */
  owedSince: number | undefined
  /** Called while a response waits for the room that this has. */
  onPressure: (() => void) | undefined

  constructor(
    private readonly budget: Budget,
    readonly holder: Holder,
  ) {}

  /** Grows to this size if room comes soon. False if it does not. */
  ask(bytes: number): boolean | Promise<boolean> {
    return this.isPatient ? this.budget.grow(this, bytes) : this.takeIfFree(bytes)
  }

  /** Grows to this size if there is room now. */
  takeIfFree(bytes: number): boolean {
    if (bytes > this.bytes && this.budget.fits(this, bytes)) this.set(bytes)
    return bytes <= this.bytes
  }

  /** Grows to this size, however long that takes. False if the hold is released meanwhile. */
  insist(bytes: number): boolean | Promise<boolean> {
    this.owedSince ??= this.budget.nextTicket()
    return this.budget.grow(this, bytes)
  }

  /** For bytes that are in memory already, with room or without. */
  set(bytes: number): void {
    this.budget.resize(this, bytes)
  }

  release(): void {
    this.budget.resize(this, 0)
  }
}

/** Shares a number of bytes between holders. Whoever finds no room waits, and responses go before requests. */
export class Budget {
  private readonly all = new Tally()
  private readonly strangers = new Tally()
  private readonly holds = new Set<Hold>()
  private readonly waiters = new Map<Hold, Waiter>()
  private tickets = 0

  constructor(readonly limit: number) {}

  get held(): number {
    return this.all.total
  }

  holdFor(holder: Holder): Hold {
    return new Hold(this, holder)
  }

  /** Whether this holder's handlers have made more than there is room for. Its new work should then wait. */
  isOverdrawnBy({ name }: Holder): boolean {
    return this.all.total > this.limit && this.all.of(name) > this.limit / 2
  }

  /** @internal */
  nextTicket(): number {
    return this.tickets++
  }

  /** @internal */
  grow(hold: Hold, bytes: number): boolean | Promise<boolean> {
    if (bytes <= hold.bytes) return true
    let answer: boolean | undefined
    const granted = new Promise<boolean>((resolve) => {
      const settle = (isGranted: boolean): void => {
        clearTimeout(timer)
        this.waiters.delete(hold)
        answer = isGranted
        resolve(isGranted)
      }
      const timer = hold.owedSince === undefined ? setTimeout(settle, PATIENCE_MS, false) : undefined
      this.waiters.set(hold, { hold, bytes, settle })
    })
    this.review()
    return answer ?? granted
  }

  /** @internal */
  resize(hold: Hold, bytes: number): void {
    if (this.waiters.size > 0) this.waiters.get(hold)?.settle(false)
    if (bytes === hold.bytes) return
    this.count(hold, bytes)
    this.review()
  }

  private count(hold: Hold, bytes: number): void {
    const { name, isStranger } = hold.holder
    this.all.add(name, bytes - hold.bytes)
    if (isStranger) this.strangers.add(name, bytes - hold.bytes)
    hold.bytes = bytes
    if (bytes > 0) this.holds.add(hold)
    else this.holds.delete(hold)
  }

  /** Gives room to those who wait for it, or else presses those who have it. */
  review(): void {
    if (this.waiters.size === 0) return
    const ticketOf = ({ hold }: Waiter): number => hold.owedSince ?? this.tickets
    // The responses that will give their room back without getting more first.
    const moving = new Tally()
    for (const hold of this.holds) {
      if (hold.owedSince !== undefined && !this.waiters.has(hold)) moving.add(hold.holder.name, hold.bytes)
    }
    const blocked = new Set<string>()
    for (const waiter of [...this.waiters.values()].sort((a, b) => ticketOf(a) - ticketOf(b))) {
      const { hold, bytes } = waiter
      const { name } = hold.holder
      const isOwed = hold.owedSince !== undefined
      // Requests keep their room until they are answered, and half-read responses theirs, so one response must get by.
      const getsBy = isOwed && moving.of(name) === 0 && (moving.total === 0 || moving.total + bytes <= this.limit)
      if (getsBy || (!blocked.has(name) && this.fits(hold, bytes))) {
        this.count(hold, bytes)
        if (isOwed) moving.add(name, bytes)
        waiter.settle(true)
      } else if (isOwed) blocked.add(name)
    }
    // A response that waits for its own tenant's share is no reason to hurry anybody else.
    const isFull = [...blocked].some((name) => moving.of(name) === 0)
    for (const hold of this.holds) if (isFull || blocked.has(hold.holder.name)) hold.onPressure?.()
  }

  /** Whether the hold would be within its holder's share at this size. */
  fits(hold: Hold, bytes: number): boolean {
    if (hold.holder.isStranger && !this.strangers.allows(hold, bytes, this.limit / 2)) return false
    return this.all.allows(hold, bytes, this.limit)
  }
}
