/** `GET /.well-known/idempotency-keys/KEY`, which the gateway answers itself. */
import type { IncomingMessage } from 'node:http'
import { UnreadableRecordError } from '../engine/storage/store.js'
import { REFUSALS, type Refusal, renderRefusal } from '../http/answer/refusals.js'
import { NoTenantError, OtherServiceError } from '../http/claim/key-state.js'
import type { Guard } from '../http/guard.js'
import { parseKey } from '../http/parse.js'
import type { Profile } from '../http/profiles.js'
import type { Caller } from '../http/request.js'
import { type StoredResponse, toResponse } from '../http/response.js'

export const KEY_STATES = '/.well-known/idempotency-keys/'

export const KEY_STATE_ROUTE = `GET ${KEY_STATES}:key`

const NOT_A_GET: Refusal = {
  status: 405,
  code: 'METHOD_NOT_ALLOWED',
  message: "Ask for a key's state with GET.",
  headers: { allow: 'GET, HEAD' },
}

const MALFORMED: Refusal = {
  status: 400,
  code: 'IDEMPOTENCY_KEY_INVALID',
  message: `Put the key after ${KEY_STATES}, percent-encoded.`,
}

const NOT_FOUND: Refusal = {
  status: 404,
  code: 'IDEMPOTENCY_KEY_NOT_FOUND',
  message:
    'You have no such key. Its request may still be on its way, or have come with an earlier credential, so retry with the same key.',
}

const UNAVAILABLE: Refusal = {
  ...REFUSALS.unavailable,
  message: "This key's state cannot be read just now. Ask again.",
}

/** A preflight is the upstream's to answer, as for any other path. */
export function asksForKeyState({ method }: IncomingMessage, url: string): boolean {
  return url.startsWith(KEY_STATES) && method !== 'OPTIONS'
}

/** The key that the request names, or why it names none. */
export function keyAskedFor({ method }: IncomingMessage, url: string): string | Refusal {
  if (method !== 'GET' && method !== 'HEAD') return NOT_A_GET
  try {
    return decodeURIComponent(url.slice(KEY_STATES.length).split('?', 1)[0] ?? '') || MALFORMED
  } catch {
    return MALFORMED
  }
}

export async function answerKeyState(
  guard: Guard,
  profile: Profile,
  req: IncomingMessage,
  caller: Caller,
  asked: string,
): Promise<StoredResponse> {
  try {
    // The caller may have written the key as its header had it, in quotes.
    for (const key of new Set([asked, parseKey(profile, asked) ?? asked])) {
      const state = await guard.stateFor(caller, key, (name) => req.headers[name]?.toString())
      if (state) return toResponse({ status: 200, headers: { 'cache-control': 'no-store' }, body: { key, state } })
    }
    return renderRefusal(profile, NOT_FOUND)
  } catch (error) {
    return renderRefusal(profile, refusalFor(error))
  }
}

function refusalFor(error: unknown): Refusal {
  if (error instanceof OtherServiceError) return REFUSALS.otherService(error.message)
  if (error instanceof NoTenantError) return REFUSALS.noTenant
  return error instanceof UnreadableRecordError ? REFUSALS.unreadable : UNAVAILABLE
}
