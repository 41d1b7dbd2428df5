/** One call through the client: its options, its attempts, and how it can end. */

import { isPaused, isReplay, type Reading, readError, readResponse, retryAfterMs } from './reading.js'

export interface ClientOptions {
  /** The header that carries the key. Default `Idempotency-Key`. */
  readonly header?: string | undefined
  /** Default 10. */
  readonly maxAttempts?: number | undefined
  /** For the whole call. Default 60,000. */
  readonly deadlineMs?: number | undefined
  /** For each attempt, with its response's body, and for `lookup`. Default 20,000. */
  readonly attemptTimeoutMs?: number | undefined
  /** The first pause between attempts. It doubles, up to 8 s, with jitter. Default 250. */
  readonly backoffMs?: number | undefined
  /** Returns headers for one attempt, such as a fresh signature or token. */
  readonly sign?: ((attempt: Attempt) => HeadersInit | Promise<HeadersInit>) | undefined
  /** Asked before the call ends as unknown. Returns the operation's answer if it finds one: absence is no proof. */
  readonly lookup?: ((last: Attempt) => Promise<Response | undefined>) | undefined
  /**
   * Whether a response means that the request is still running, where the API says so in its own way. The call then
   * retries. It gets a copy, whose body it may read. If it throws, that response proves nothing either.
   */
  readonly inProgress?: ((response: Response) => boolean | Promise<boolean>) | undefined
  readonly fetch?: typeof fetch | undefined
}

export interface Attempt {
  readonly method: string
  readonly url: URL
  readonly headers: Headers
  /** The very bytes that are sent. */
  readonly body: Uint8Array<ArrayBuffer>
  readonly idempotencyKey: string
  /** From 1. */
  readonly number: number
  readonly signal: AbortSignal
}

/** Any of the client's options can be set for one call. */
export interface CallInit extends RequestInit, ClientOptions {
  readonly idempotencyKey?: string | undefined
}

/** `answer`: the API processed the request. `rejection`: it clearly refused. An unknown outcome is thrown instead. */
export interface KnownResponse extends Response {
  readonly ending: 'answer' | 'rejection'
  /** It is the response to an earlier attempt, or came from `lookup`. */
  readonly replayed: boolean
  readonly idempotencyKey: string
}

export type IdempotentFetch = (input: string | URL | Request, init?: CallInit) => Promise<KnownResponse>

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

const LONGEST_BACKOFF_MS = 8000
const IN_DOUBT: Reading = { says: 'doubt', retry: true }

/** One call: its fixed bytes, its one key, and its attempts. */
export class Call {
  private number = 0
  private response: Response | undefined

  constructor(
    private readonly request: Request,
    private readonly body: Uint8Array<ArrayBuffer>,
    private readonly key: string,
    private readonly options: CallInit,
  ) {}

  async sendOnce(): Promise<KnownResponse> {
    const { signal, redirect } = this.request
    this.number = 1
    const response = await this.send(await this.signed(signal), { signal, redirect })
    return this.known(response, false)
  }

  async run(): Promise<KnownResponse> {
    const { maxAttempts = 10, deadlineMs = 60_000, attemptTimeoutMs = 20_000, backoffMs = 250 } = this.options
    const { signal } = this.request
    const deadline = performance.now() + deadlineMs
    // A followed redirect turns the POST into a GET, whose answer would pass for the payment's.
    const redirect = this.options.redirect ?? 'manual'
    let doubt = false
    let cause: unknown

    try {
      for (;;) {
        signal.throwIfAborted()
        this.number++
        let reading: Reading
        let sent = false
        let arrived = false
        try {
          reading = await limited(signal, Math.min(attemptTimeoutMs, deadline - performance.now()), async (limit) => {
            const headers = await this.signed(limit)
            limit.throwIfAborted()
            sent = true
            const response = await this.send(headers, { signal: limit, redirect, body: this.body })
            // Read here, so that a response that breaks off is retried.
            const bytes = await response.clone().arrayBuffer()
            limit.throwIfAborted()
            this.response = response
            arrived = true
            return (await this.isInProgress(response)) ? IN_DOUBT : readResponse(response, bytes)
          })
          cause = undefined
        } catch (error) {
          if (!sent) throw error
          reading = arrived ? IN_DOUBT : readError(error, redirect)
          cause = error
        }
        if (reading.says === 'result' && this.response) return this.known(this.response, isReplay(this.response))
        doubt ||= reading.says === 'doubt'
        const backoff = Math.min(backoffMs * 2 ** (this.number - 1), LONGEST_BACKOFF_MS) * (0.5 + Math.random() / 2)
        const pause = backoff + (cause ? 0 : retryAfterMs(this.response))
        if (!reading.retry || this.number >= maxAttempts || performance.now() + pause >= deadline) break
        await wait(pause, signal)
        // An attempt with no time left would be cut off at once, and would turn a clear refusal into a doubt.
        if (performance.now() >= deadline) break
      }
    } catch (error) {
      if (!doubt) throw error
      cause = error
    }

    if (doubt) return this.lookUp(attemptTimeoutMs, cause)
    if (this.response && this.response.status < 500) return this.known(this.response, false, 'rejection')
    throw new UnavailableError(this.key, this.response, cause)
  }

  private async lookUp(timeoutMs: number, cause: unknown): Promise<KnownResponse> {
    // A look-up may find the payment of a paused request, and its later steps would then never run.
    const lookup = isPaused(this.response) ? undefined : this.options.lookup
    const found =
      lookup &&
      (await limited(this.request.signal, timeoutMs, async (limit) => {
        const response = await lookup(this.attempt(limit))
        await response?.clone().arrayBuffer()
        return response && (await this.isInProgress(response)) ? undefined : response
      }).catch(() => undefined))
    // A look-up that was itself refused, or found nothing, has learnt nothing.
    if (found?.ok) return this.known(found, true)
    throw new UnknownOutcomeError(this.key, this.number, this.response, cause)
  }

  private isInProgress(response: Response): boolean | Promise<boolean> {
    return this.options.inProgress?.(response.clone()) ?? false
  }

  private async signed(signal: AbortSignal): Promise<Headers> {
    const attempt = this.attempt(signal)
    new Headers(await this.options.sign?.(attempt)).forEach((value, name) => void attempt.headers.set(name, value))
    if (this.key) attempt.headers.set(this.options.header ?? 'Idempotency-Key', this.key)
    return attempt.headers
  }

  private attempt(signal: AbortSignal): Attempt {
    const { method, url, headers } = this.request
    return {
      method,
      url: new URL(url),
      headers: new Headers(headers),
      body: this.body,
      idempotencyKey: this.key,
      number: this.number,
      signal,
    }
  }

  private send(headers: Headers, init: RequestInit): Promise<Response> {
    const { url, method, credentials, mode, cache, keepalive, referrer, referrerPolicy } = this.request
    const { fetch: send = fetch, ...options } = this.options
    return send(url, {
      ...options,
      method,
      credentials,
      mode,
      cache,
      keepalive,
      referrer,
      referrerPolicy,
      headers,
      ...init,
    })
  }

  private known(
    response: Response,
    replayed: boolean,
    ending = response.status < 400 ? 'answer' : 'rejection',
  ): KnownResponse {
    return Object.assign(response, { ending, replayed, idempotencyKey: this.key }) as KnownResponse
  }
}

/** Ends `work` at the timeout or the caller's abort, even if it ignores its signal. */
async function limited<T>(outer: AbortSignal, ms: number, work: (signal: AbortSignal) => Promise<T>): Promise<T> {
  outer.throwIfAborted()
  const controller = new AbortController()
  const abort = (): void => controller.abort(outer.reason)
  const timer = setTimeout(
    () => controller.abort(new DOMException('The attempt timed out', 'TimeoutError')),
    Math.max(0, Math.min(ms, 2 ** 31 - 1)),
  )
  const aborted = new Promise<never>((_, reject) =>
    controller.signal.addEventListener('abort', () => reject(controller.signal.reason)),
  )
  outer.addEventListener('abort', abort)
  try {
    return await Promise.race([work(controller.signal), aborted])
  } finally {
    clearTimeout(timer)
    outer.removeEventListener('abort', abort)
  }
}

/** Resolves early at an abort. */
function wait(ms: number, signal: AbortSignal): Promise<void> {
  return limited(signal, ms, () => new Promise<void>(() => {})).catch(() => {})
}
