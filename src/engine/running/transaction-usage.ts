/** Steps' names can come from the request, so the oldest are forgotten. */
const MOST_NAMES = 1000

/**
 * Which routes and steps have been seen to write through their transactions. One that has succeeded without ever doing
 * so is a suspect: it probably writes through another client, which no rollback undoes. Its starts are recorded as
 * having no transaction, so that a crash leaves it in doubt.
 */
export class TransactionUsage {
  private readonly writes = new Map<string, boolean>()

  isSuspect(name: string): boolean {
    return this.writes.get(name) === false
  }

  sawWrite(name: string): void {
    this.note(name, true)
  }

  /** True if this makes it a suspect. */
  sawSuccessWithNoWrite(name: string): boolean {
    if (this.writes.has(name)) return false
    this.note(name, false)
    return true
  }

  private note(name: string, writes: boolean): void {
    this.writes.set(name, writes)
    const [oldest] = this.writes.keys()
    if (this.writes.size > MOST_NAMES && oldest !== undefined) this.writes.delete(oldest)
  }
}
