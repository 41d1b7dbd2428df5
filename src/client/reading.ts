/** What one attempt's response or error says about the request. */
export interface Reading {
  /**
   * `result`: the key's own final response. `refused`: this attempt had no effect, which says nothing of earlier ones.
   * `doubt`: the request may have taken effect.
   */
  readonly says: 'result' | 'refused' | 'doubt'
  readonly retry: boolean
}

/** Errors with which unavez says that nothing was passed on. */
const NO_EFFECT =
  /^(IDEMPOTENCY_STORE_UNAVAILABLE|IDEMPOTENCY_REQUEST_INCOMPLETE|UPSTREAM_(UNREACHABLE|UNAVAILABLE)|(IDEMPOTENCY|GATEWAY)_BUSY|AUTH_UNAVAILABLE)$/i
/** Errors with which unavez says that the key is taken, and that no retry just now can tell more. */
const TAKEN = /^IDEMPOTENCY_(CONFLICT|OTHER_SERVICE|CANCELLED)$/i
const NEVER_CONNECTED =
  /^(ECONNREFUSED|ENOTFOUND|EAI_AGAIN|UND_ERR_CONNECT_TIMEOUT|CERT_HAS_EXPIRED|ERR_TLS_CERT_ALTNAME_INVALID|UNABLE_TO_VERIFY_LEAF_SIGNATURE|(DEPTH_ZERO_)?SELF_SIGNED_CERT(_IN_CHAIN)?)$/

export function isReplay({ headers }: Response): boolean {
  return headers.get('idempotent-replayed') === 'true'
}

/** Some of the request's steps are finished, and a retry goes on from there. */
export function isPaused(response: Response | undefined): boolean {
  return response?.headers.get('idempotency-paused') === 'true'
}

export function readResponse(response: Response, body: ArrayBuffer): Reading {
  const reading = readStatus(response, response.ok ? '' : codeIn(body))
  const told = response.headers.get('stripe-should-retry')
  return told === null || response.ok ? reading : { ...reading, retry: told === 'true' }
}

/** Only Node tells why a fetch failed, and only without redirects is the failed connection the first. */
export function readError(error: unknown, redirect: RequestRedirect): Reading {
  const code = (error as { cause?: { code?: unknown } } | undefined)?.cause?.code
  return { says: redirect !== 'follow' && NEVER_CONNECTED.test(String(code)) ? 'refused' : 'doubt', retry: true }
}

export function retryAfterMs(response: Response | undefined): number {
  const value = response?.headers.get('retry-after') ?? ''
  if (/^\d+(\.\d+)?$/.test(value)) return Number(value) * 1000
  // Every HTTP date is in GMT. The asctime form does not say so, and `Date.parse` would take it for local time.
  const date = /:\d\d \d{4}$/.test(value) ? `${value} GMT` : value
  return Math.max(0, Date.parse(date) - Date.now()) || 0
}

function readStatus(response: Response, code: string): Reading {
  const { status, headers } = response
  const isProvisional = headers.get('idempotency-status') === 'unknown'
  // A replay that is not provisional is the API's own final answer, whatever its code.
  const isTaken = TAKEN.test(code) && (isProvisional || !isReplay(response))
  // A browser hides a redirect as status 0, and what follows a redirect speaks of another request.
  if (isTaken || status === 0 || (response.redirected && !response.ok)) return { says: 'doubt', retry: false }
  if (isProvisional) return { says: 'doubt', retry: true }
  if (NO_EFFECT.test(code) && !isReplay(response)) return { says: 'refused', retry: true }
  if (status >= 500 || status === 408 || status === 499) return { says: 'doubt', retry: true }
  // A 302 may lead to a receipt or to a login page, so it does not say whether the payment was made.
  if (status === 302 && !isReplay(response)) return { says: 'doubt', retry: true }
  if (isReplay(response) || (status < 400 && ![301, 307, 308].includes(status))) return { says: 'result', retry: false }
  if (/^IDEMPOTENCY_(KEY_REUSED|DUPLICATE)$/i.test(code)) return { says: 'refused', retry: false }
  // APIs word "still running" in many ways. Any other 409 is stored, and comes back as a replay.
  if (status === 409) return { says: 'doubt', retry: true }
  return { says: 'refused', retry: status === 429 || status === 425 }
}

function codeIn(body: ArrayBuffer): string {
  try {
    const json = JSON.parse(new TextDecoder().decode(body))
    return String(json.code ?? json.error?.code)
  } catch {
    return ''
  }
}
