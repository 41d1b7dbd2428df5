/**
 * Shares the connections of one pool between the transactions of all tenants. The last free seat is kept for a tenant
 * that has none, so one tenant's slow work cannot shut out the others.
 */
export class Seats {
  private readonly taken = new Map<string, number>()
  /** Each tenant's queue. The tenant that was served longest ago comes first. */
  private readonly waiting = new Map<string, (() => void)[]>()

  constructor(private free: number) {}

  /** Resolves once the tenant has a seat. */
  take(tenant: string): Promise<void> {
    return new Promise((admit) => {
      const queue = this.waiting.get(tenant) ?? []
      queue.push(admit)
      this.waiting.set(tenant, queue)
      this.admitWaiting()
    })
  }

  giveBack(tenant: string): void {
    this.count(tenant, -1)
    this.admitWaiting()
  }

  private admitWaiting(): void {
    for (let tenant = this.next(); tenant !== undefined; tenant = this.next()) {
      const queue = this.waiting.get(tenant) ?? []
      this.count(tenant, 1)
      queue.shift()?.()
      this.waiting.delete(tenant)
      if (queue.length > 0) this.waiting.set(tenant, queue)
    }
  }

  /** The waiting tenant that has the fewest seats, if it may have another. */
  private next(): string | undefined {
    if (this.free === 0) return undefined
    let next: string | undefined
    let fewest = Number.POSITIVE_INFINITY
    for (const tenant of this.waiting.keys()) {
      const seats = this.taken.get(tenant) ?? 0
      if (seats === 0) return tenant
      if (seats < fewest) [next, fewest] = [tenant, seats]
    }
    return this.free > 1 ? next : undefined
  }

  private count(tenant: string, change: number): void {
    const seats = (this.taken.get(tenant) ?? 0) + change
    this.free -= change
    if (seats === 0) this.taken.delete(tenant)
    else this.taken.set(tenant, seats)
  }
}
