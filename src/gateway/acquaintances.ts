const MOST_NAMES = 20_000

/**
 * The callers that the upstream or the forward-auth endpoint has accepted lately. Anybody can make up a credential or
 * an address, so until then a caller's bodies count against the one share that all strangers have.
 */
export class Acquaintances {
  private readonly names = new Set<string>()

  has(name: string): boolean {
    return this.names.has(name)
  }

  add(name: string): void {
    this.names.delete(name)
    this.names.add(name)
    if (this.names.size > MOST_NAMES) this.names.delete(this.names.values().next().value as string)
  }
}
