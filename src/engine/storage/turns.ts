/** So many bytes of large rows may be on their way to or from the store. A small call waits behind no more. */
const MOST_BYTES_UNDER_WAY = 1024 * 1024

interface Waiting {
  start(): void
  fail(error: unknown): void
}

/** Paces the calls that carry large rows. Tenants take turns, and each tenant's calls keep their order. */
export class Turns {
  /** A map keeps its order, so the tenant that has waited longest for a turn is first. */
  private readonly lines = new Map<string, Waiting[]>()
  private bytesUnderWay = 0

  take<Result>(tenant: string, bytes: number, call: () => Promise<Result>): Promise<Result> {
    return new Promise((resolve, fail) => {
      const line = this.lines.get(tenant) ?? []
      line.push({ fail, start: () => void this.run(bytes, call).then(resolve, fail) })
      this.lines.set(tenant, line)
      this.startNext()
    })
  }

  private async run<Result>(bytes: number, call: () => Promise<Result>): Promise<Result> {
    this.bytesUnderWay += bytes
    try {
      return await call()
    } catch (error) {
      // The store is failing. Those in line would otherwise wait out its timeout one after another.
      for (const line of this.lines.values()) for (const { fail } of line) fail(error)
      this.lines.clear()
      throw error
    } finally {
      this.bytesUnderWay -= bytes
      this.startNext()
    }
  }

  private startNext(): void {
    for (const [tenant, line] of this.lines) {
      if (this.bytesUnderWay >= MOST_BYTES_UNDER_WAY) return
      const next = line.shift()
      this.lines.delete(tenant)
      if (line.length > 0) this.lines.set(tenant, line)
      next?.start()
    }
  }
}
