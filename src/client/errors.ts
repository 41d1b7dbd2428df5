/** The request may have taken effect. Send it again with the same key, or look it up. Never use a new key. */
export class UnknownOutcomeError extends Error {
  override readonly name = 'UnknownOutcomeError'

  constructor(
    readonly idempotencyKey: string,
    readonly attempts: number,
    /** The last response, if any came. It does not say what became of the request. */
    readonly response: Response | undefined,
    cause: unknown,
  ) {
    super(
      `The outcome is unknown after ${attempts} attempt(s). Retry with the same key, ${idempotencyKey}, or look it up.`,
      { cause },
    )
  }
}

/** No connection ever opened, so this call had no effect. */
export class NotSentError extends Error {
  override readonly name = 'NotSentError'

  constructor(
    readonly idempotencyKey: string,
    cause: unknown,
  ) {
    super('The request was never sent, because no connection opened.', { cause })
  }
}
