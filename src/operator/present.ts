/** Keys, responses and refusals as the command line and the console's API both show them. */
import { messageOf } from '../core/events.js'
import type { KeyInfo } from '../core/key-info.js'
import type { HistoryEntry } from '../core/model/record.js'
import { textOf } from '../fingerprint/json-text.js'
import type { ResponseHeaders } from '../http/response.js'
import type { KeyChange, Keys } from '../keys/keys.js'

type Dated<Entry> = Entry extends unknown ? Omit<Entry, 'at'> & { readonly at: string } : never

export interface KeyJson extends Pick<KeyInfo, 'tenant' | 'key' | 'state' | 'operationId' | 'labels' | 'stored'> {
  readonly cause: string | null
  readonly kind: 'http' | 'once' | null
  readonly source: string | null
  readonly route: string | null
  readonly attemptId: string | null
  readonly claimedAt: string
  readonly unknownSince: string | null
  readonly graceEndsAt: string | null
  readonly expiresAt: string
  readonly history: readonly Dated<HistoryEntry>[]
}

export type ResponseJson =
  | {
      readonly status: number
      readonly headers: ResponseHeaders
      readonly body: string
      readonly encoding: 'utf8' | 'base64'
    }
  | { readonly error: string }
  | null

export const iso = (time: number): string => new Date(time).toISOString()

export function keyJson(info: KeyInfo): KeyJson {
  const { tenant, key, state, operationId, labels, stored, attempt } = info
  return {
    tenant,
    key,
    state,
    operationId,
    labels,
    cause: info.cause ?? null,
    kind: attempt?.kind ?? null,
    source: attempt?.source ?? null,
    route: attempt?.route ?? null,
    attemptId: attempt?.id ?? null,
    claimedAt: iso(info.claimedAt),
    unknownSince: info.unknownSince === undefined ? null : iso(info.unknownSince),
    graceEndsAt: attempt ? iso(attempt.graceEndsAt) : null,
    expiresAt: iso(info.expiresAt),
    stored,
    history: info.history.map((entry) => ({ ...entry, at: iso(entry.at) })),
  }
}

/** A missing secret hides the response, not the key. */
export async function responseJson(keys: Keys, info: KeyInfo): Promise<ResponseJson> {
  try {
    const response = info.stored === 'nothing' ? undefined : await keys.response(info)
    if (!response) return null
    const { status, headers, body } = response
    const text = textOf(body)
    return {
      status,
      headers,
      body: text ?? Buffer.from(body).toString('base64'),
      encoding: text === undefined ? 'base64' : 'utf8',
    }
  } catch (error) {
    return { error: messageOf(error) }
  }
}

export function refusalText(change: Extract<KeyChange, { done: false }>): string {
  if (change.refusal === 'not-found') return 'There is no such key for this tenant. It may have expired.'
  const { state, attempt } = change.key
  return {
    running: 'This key is still running. Wait for its outcome.',
    'not-unknown': `This key is ${state}, and only an unknown key can be settled.`,
    'another-attempt': 'This key has had another attempt since you looked. Look into that one first.',
    'another-step': 'The step that you name is not the one in doubt. Look at the key again.',
    'too-early': `The request may still be under way until ${iso(attempt?.graceEndsAt ?? 0)}, when the grace period ends. Wait, or force the verdict.`,
    contradicted:
      'An earlier attempt on this key has reported that it was executed. Settle it as executed, or force the verdict.',
  }[change.refusal]
}
