import { isPaused } from './reading.js'

/** The request may have taken effect. Send it again with the same key, or look it up. Never use a new key. */
export class UnknownOutcomeError extends Error {
  override readonly name = 'UnknownOutcomeError'
  /** The last response said that the request is partly done. Only a retry with the same key finishes it. */
  readonly paused: boolean

  constructor(
    readonly idempotencyKey: string,
    readonly attempts: number,
    /** The last response, if any came. It does not say what became of the request. */
    readonly response: Response | undefined,
    cause: unknown,
  ) {
    const paused = isPaused(response)
    super(
      paused
        ? `The request is partly done after ${attempts} attempt(s). Retry with the same key, ${idempotencyKey}, to finish it.`
        : `The outcome is unknown after ${attempts} attempt(s). Retry with the same key, ${idempotencyKey}, or look it up.`,
      { cause },
    )
    this.paused = paused
  }
}

/** The API could not be reached, or could not serve. This call had no effect; an earlier one with its key may have. */
export class UnavailableError extends Error {
  override readonly name = 'UnavailableError'

  constructor(
    readonly idempotencyKey: string,
    /** The last response, if any came. */
    readonly response: Response | undefined,
    cause: unknown,
  ) {
    super(`The API is unavailable, and this call had no effect. Try later with the same key, ${idempotencyKey}.`, {
      cause,
    })
  }
}
