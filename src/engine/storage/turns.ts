import { Semaphore } from '../semaphore.js'

/** So many bytes of large rows may be on their way to or from the store. A small call waits behind no more. */
const MOST_BYTES_UNDER_WAY = 1024 * 1024

/** Paces the calls that carry large rows. */
export class Turns {
  private readonly underWay = new Semaphore(MOST_BYTES_UNDER_WAY, 'all')
  private lastFailure: { readonly error: unknown } | undefined

  take<Result>(tenant: string, bytes: number, call: () => Promise<Result>): Promise<Result> {
    const failureBefore = this.lastFailure
    return this.underWay.run({ name: tenant }, bytes, async () => {
      // The store failed while this call waited. Those in line would wait out its timeout one after another.
      if (this.lastFailure !== failureBefore) throw this.lastFailure?.error
      try {
        return await call()
      } catch (error) {
        this.lastFailure = { error }
        throw error
      }
    })
  }
}
