import { BoundedMap } from '../bounded-map.js'

/** Steps' names can come from the request, so the oldest are forgotten. */
const MOST_NAMES = 1000

/**
 * Which routes and steps have been seen to write through their transactions. One that has succeeded without ever doing
 * so is a suspect: it probably writes through another client, which no rollback undoes. Its starts are recorded as
 * having no transaction, so that a crash leaves it in doubt.
 */
export class TransactionUsage {
  private readonly writes = new BoundedMap<string, boolean>(MOST_NAMES)

  isSuspect(name: string): boolean {
    return this.writes.get(name) === false
  }

  sawWrite(name: string): void {
    this.writes.set(name, true)
  }

  /** True if this makes it a suspect. */
  sawSuccessWithNoWrite(name: string): boolean {
    if (this.writes.has(name)) return false
    this.writes.set(name, false)
    return true
  }
}
