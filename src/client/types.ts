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
