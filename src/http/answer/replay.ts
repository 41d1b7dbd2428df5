/** How a stored response changes when a retry gets it. */

import type { HeaderOf } from '../../engine/claiming/tenant-names.js'
import { checkJson } from '../../fingerprint/canonical.js'
import { type Member, membersOf, objectOf, textOf } from '../../fingerprint/json-text.js'
import { atOnce, type Paced, STRETCH } from '../../fingerprint/paced.js'
import { accepts, codingsIn, decodeWithin } from '../codings.js'
import type { Exchange } from '../exchange.js'
import type { MakeRoom } from '../memory/collector.js'
import type { Profile } from '../profiles.js'
import { MARKS, type StoredResponse } from '../response.js'

/** They describe the stored bytes, and would be false of other bytes. */
const OF_THE_BYTES = /^(content-(encoding|length|md5|digest)|repr-digest|digest|etag)$/

/** They describe the first exchange, and would be false of this one. */
const OF_THE_EXCHANGE = /^(x-)?(rate-?limit(-.+)?|server-timing|runtime|response-time)$/

/** These name one exchange, whoever made them. */
const EXCHANGE_ID =
  /^(x-)?(request-?id|(correlation|trace|fapi-interaction)-id|amzn-(requestid|trace-id)|trace(parent|state|response))$/

/**
 * A header with such a word in its name is for tracing if the caller sends it. Being echoed is not enough: a payment's
 * id or an API's version is echoed too, and must stay as it was when the money moved.
 */
const TRACING_WORD =
  /trac(e|ing)|correlat|interaction|conversation|baggage|(^|-)b3(-|$)|(^|-)(req(uest)?|span|call|flow|activity|datadog-parent)-?id$/

const MARK_NAMES: readonly string[] = Object.values(MARKS)

/** A body that grows past this when it is decoded is replayed as it was stored. */
const MOST_DECODED_BYTES = 128 * 1024 * 1024

/** The check recurses, and the stack has an end. */
const DEEPEST_JSON = 1000

/** A small stored response as a retry gets it. Undefined if it is compressed, and so may turn out to be large. */
export function quickReplayOf(profile: Profile, stored: StoredResponse): StoredResponse | undefined {
  if (stored.headers['content-encoding'] !== undefined) return undefined
  const response = asReplay(stored)
  return profile.successReplay ? atOnce(asSuccessReplay(profile, response)) : response
}

/** Any stored response as a retry gets it, if there is room to decode it. */
export async function replayOf(
  { parts, room, acceptEncoding }: Exchange,
  stored: StoredResponse,
  makeRoom: MakeRoom,
): Promise<StoredResponse | 'busy'> {
  const { profile } = parts.policy
  let response = asReplay(stored)
  const codings = codingsIn(response.headers['content-encoding'])
  // A retry that names no coding takes what a first request that named none was given.
  const isAccepted =
    acceptEncoding === undefined
      ? !stored.headers[MARKS.negotiated]
      : codings.every((coding) => accepts(acceptEncoding, coding))
  if (codings.length > 0 && (!isAccepted || (profile.successReplay && stored.status < 300))) {
    const body = await decodeWithin(stored.body, codings, MOST_DECODED_BYTES, makeRoom)
    if (body === 'busy') return body
    if (body instanceof Uint8Array) response = withBody(response, body)
  }
  return room.pace(response.body.length, asSuccessReplay(profile, response))
}

/** Gives a replay its retry's tracing ids, in place of the first request's. Retries may share all the rest of it. */
export function withIdsOfRetry(replay: StoredResponse, retryHeader: HeaderOf): StoredResponse {
  const headers: Record<string, string | string[]> = {}
  for (const [name, stored] of Object.entries(replay.headers)) {
    const own = TRACING_WORD.test(name) ? retryHeader(name) : undefined
    if (own !== undefined) headers[name] = own
    else if (!EXCHANGE_ID.test(name)) headers[name] = stored
  }
  return { ...replay, headers }
}

function asReplay(stored: StoredResponse): StoredResponse {
  const headers: Record<string, string | string[]> = {}
  for (const [name, value] of Object.entries(stored.headers)) {
    if (!OF_THE_EXCHANGE.test(name) && !MARK_NAMES.includes(name)) headers[name] = value
  }
  headers['idempotent-replayed'] = 'true'
  return { status: stored.status, headers, body: stored.body }
}

/** Some APIs give a replayed success another status, and say so in its JSON. */
function* asSuccessReplay({ successReplay }: Profile, response: StoredResponse): Paced<StoredResponse> {
  if (!successReplay || response.status >= 300) return response
  const replay = { ...response, status: successReplay.status }
  if (response.body.length > STRETCH.characters) yield
  const json = textOf(response.body)?.trim()
  if (!json?.startsWith('{') || !(yield* checkJson(json, DEEPEST_JSON))) return replay

  const members = new Map<string, Member>()
  for (const member of membersOf(json)) {
    if (members.set(member.name, member).size % STRETCH.items === 0) yield
  }
  for (const [name, value] of Object.entries(successReplay.members)) {
    members.set(name, { name, source: JSON.stringify(value) })
  }
  return withBody(replay, Buffer.from(objectOf(members.values())))
}

function withBody({ status, headers }: StoredResponse, body: Uint8Array): StoredResponse {
  const kept = Object.entries(headers).filter(([name]) => !OF_THE_BYTES.test(name))
  return { status, headers: Object.fromEntries(kept), body }
}
