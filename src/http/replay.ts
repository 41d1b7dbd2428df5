import { isJson, type Member, membersOf, objectOf, textOf } from '../fingerprint/json-text.js'
import { accepts, codingsIn, decode } from './codings.js'
import type { Profile } from './profiles.js'
import { MARKS, type StoredResponse } from './response.js'

/** They describe the stored bytes, and would be false of other bytes. */
const OF_THE_BYTES = /^(content-(encoding|length|md5|digest)|repr-digest|digest|etag)$/

/** They describe the first exchange, and would be false of this one. */
const OF_THE_EXCHANGE =
  /^(x-)?(request-?id|correlation-id|trace-id|amzn-(requestid|trace-id)|trace(parent|state|response)|rate-?limit(-.+)?|server-timing|runtime|response-time)$/

/** A body that grows past this when it is decoded is replayed as it was stored. */
const MOST_DECODED_BYTES = 128 * 1024 * 1024

/** A stored response as a retry gets it. Only a compressed one takes any time. */
export function replayOf(
  profile: Profile,
  stored: StoredResponse,
  acceptEncoding: string | undefined,
): StoredResponse | Promise<StoredResponse> {
  const headers: Record<string, string | string[]> = {}
  for (const [name, value] of Object.entries(stored.headers)) {
    if (!OF_THE_EXCHANGE.test(name) && name !== MARKS.follow && name !== MARKS.negotiated) headers[name] = value
  }
  headers['idempotent-replayed'] = 'true'
  const response = { status: stored.status, headers, body: stored.body }
  const codings = codingsIn(headers['content-encoding'])
  if (codings.length === 0) return asSuccessReplay(profile, response)

  // A retry that names no coding takes what a first request that named none was given.
  const isAccepted =
    acceptEncoding === undefined
      ? !stored.headers[MARKS.negotiated]
      : codings.every((coding) => accepts(acceptEncoding, coding))
  if (isAccepted && !(profile.successReplay && stored.status < 300)) return response
  return decode(stored.body, codings, MOST_DECODED_BYTES).then((body) =>
    asSuccessReplay(profile, body instanceof Uint8Array ? withBody(response, body) : response),
  )
}

/** Some APIs give a replayed success another status, and say so in its JSON. */
function asSuccessReplay({ successReplay }: Profile, response: StoredResponse): StoredResponse {
  if (!successReplay || response.status >= 300) return response
  const replay = { ...response, status: successReplay.status }
  const json = textOf(response.body)?.trim()
  if (!json?.startsWith('{') || !isJson(json)) return replay

  const members = new Map<string, Member>(Array.from(membersOf(json), (member) => [member.name, member]))
  for (const [name, value] of Object.entries(successReplay.members)) {
    members.set(name, { name, source: JSON.stringify(value) })
  }
  return withBody(replay, Buffer.from(objectOf(members.values())))
}

function withBody({ status, headers }: StoredResponse, body: Uint8Array): StoredResponse {
  const kept = Object.entries(headers).filter(([name]) => !OF_THE_BYTES.test(name))
  return { status, headers: Object.fromEntries(kept), body }
}
