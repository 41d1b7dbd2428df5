import { brotliDecompressSync, unzipSync } from 'node:zlib'
import { isJson, type Member, membersOf, objectOf, textOf } from '../fingerprint/json-text.js'
import type { Profile } from './profiles.js'
import type { StoredResponse } from './response.js'

/** They describe the stored bytes, and would be false of edited ones. */
const OF_THE_BYTES = [
  'content-encoding',
  'content-length',
  'content-md5',
  'content-digest',
  'repr-digest',
  'digest',
  'etag',
]

/** A stored response as a retry gets it. */
export function replayOf({ successReplay }: Profile, stored: StoredResponse, limit: number): StoredResponse {
  const headers: Record<string, string | string[]> = { ...stored.headers, 'idempotent-replayed': 'true' }
  if (!successReplay || stored.status >= 300) return { status: stored.status, headers, body: stored.body }
  const json = decodedText(stored, limit)?.trim()
  if (!json?.startsWith('{') || !isJson(json)) return { status: successReplay.status, headers, body: stored.body }

  const members = new Map<string, Member>(Array.from(membersOf(json), (member) => [member.name, member]))
  for (const [name, value] of Object.entries(successReplay.members)) {
    members.set(name, { name, source: JSON.stringify(value) })
  }
  for (const name of OF_THE_BYTES) delete headers[name]
  return { status: successReplay.status, headers, body: Buffer.from(objectOf(members.values())) }
}

/** Undefined for a body that cannot be read as text, which is then replayed as it is. */
function decodedText({ headers, body }: StoredResponse, maxOutputLength: number): string | undefined {
  const encoding = headers['content-encoding'] ?? 'identity'
  try {
    const decode = encoding === 'br' ? brotliDecompressSync : unzipSync
    return textOf(encoding === 'identity' ? body : decode(body, { maxOutputLength }))
  } catch {
    return undefined
  }
}
