import { checkOptionNames } from '../engine/options.js'
import type { Outcome } from '../model/record.js'

/** One API's idempotency rules. Write your own by spreading a built-in one. */
export interface Profile {
  /** The request header that carries the key. */
  readonly header: string
  readonly keyPattern: RegExp
  /** The pattern in words, for the error message. */
  readonly keyRule: string
  /** Whether `"abc"`, an RFC 9651 string, is the key `abc`. */
  readonly quotedKeys: boolean
  /** Whether a duplicate of a running request waits for it, or gets 409 at once. */
  readonly waits: boolean
  /** Whether a retry of an unknown key gets the error response that was saved with it. */
  readonly replaysErrors: boolean
  /** How a stored 2xx changes on replay: its status, and members set in its JSON object. */
  readonly successReplay?: { readonly status: number; readonly members: Readonly<Record<string, unknown>> } | undefined
  /** What a status means, by its number or else its class (`4xx`). Any other is unknown. */
  readonly outcomes: Readonly<Record<string, Outcome>>
  /**
   * Whether a rejection that `outcomes` has only as `4xx` is the provider's last word on its operation id. The same
   * request then runs under a new id. After any other release it keeps its id, so that the provider can deduplicate.
   */
  readonly rejectionsAreFinal?: boolean | undefined
  /** `problem` is RFC 9457, `plain` is `{ code, message }` and `stripe` is `{ error: { type, code, message } }`. */
  readonly errorFormat: 'problem' | 'plain' | 'stripe'
  /** Refusals that this API words in its own way, by their usual code. */
  readonly refusals?: Readonly<
    Record<string, { readonly status?: number; readonly code?: string; readonly type?: string }>
  >
  /** Request headers that choose an account, and so are part of the tenant. */
  readonly tenantHeaders?: readonly string[]
}

const ietf: Profile = {
  header: 'Idempotency-Key',
  keyPattern: /^[ -~]{1,255}$/,
  keyRule: '1 to 255 printable ASCII characters',
  quotedKeys: true,
  waits: false,
  replaysErrors: false,
  outcomes: {
    '2xx': 'executed',
    '3xx': 'executed',
    '4xx': 'executed',
    // Refused at the door, before any work.
    401: 'not-executed',
    403: 'not-executed',
    405: 'not-executed',
    413: 'not-executed',
    415: 'not-executed',
    425: 'not-executed',
    429: 'not-executed',
    408: 'unknown',
    499: 'unknown',
  },
  errorFormat: 'problem',
}

export const profiles: Readonly<Record<ProfileName, Profile>> = {
  ietf,
  colombia: {
    ...ietf,
    header: 'X-Idempotency-Key',
    keyPattern: /^[\w:.-]{1,128}$/,
    keyRule: '1 to 128 letters, digits and _ - : .',
    quotedKeys: false,
    successReplay: { status: 200, members: { message: 'Transaction already exists (idempotent)' } },
    // A 409 may be a provider's "duplicate".
    outcomes: { ...ietf.outcomes, '4xx': 'not-executed', 409: 'unknown' },
    rejectionsAreFinal: true,
    errorFormat: 'plain',
  },
  cord: { ...ietf, waits: true, replaysErrors: true },
  stripe: {
    ...ietf,
    replaysErrors: true,
    errorFormat: 'stripe',
    refusals: {
      IDEMPOTENCY_KEY_REUSED: { status: 400, type: 'idempotency_error' },
      IDEMPOTENCY_IN_FLIGHT: { code: 'idempotency_key_in_use' },
      // Not `invalid_request_error`, which callers take to mean that nothing happened.
      IDEMPOTENCY_CONFLICT: { type: 'api_error' },
      IDEMPOTENCY_CANCELLED: { type: 'api_error' },
    },
    tenantHeaders: ['stripe-account', 'stripe-context'],
  },
}

export type ProfileName = 'ietf' | 'colombia' | 'cord' | 'stripe'

const MEMBERS = [...new Set(Object.values(profiles).flatMap(Object.keys))]

export function resolveProfile(profile: ProfileName | Profile): Profile {
  if (typeof profile !== 'string') {
    checkOptionNames('a profile', profile, MEMBERS)
    return { ...ietf, ...profile }
  }
  if (Object.hasOwn(profiles, profile)) return profiles[profile]
  throw new RangeError(`profile is ${JSON.stringify(profile)}: write one of ${Object.keys(profiles).join(', ')}`)
}

export function outcomeOfStatus({ outcomes }: Profile, status: number): Outcome {
  return outcomes[status] ?? outcomes[`${Math.floor(status / 100)}xx`] ?? 'unknown'
}

export function isFinalRejection({ outcomes, rejectionsAreFinal }: Profile, status: number): boolean {
  return rejectionsAreFinal === true && status >= 400 && status < 500 && outcomes[status] === undefined
}
