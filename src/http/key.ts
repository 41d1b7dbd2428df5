import { parseItem } from 'structured-headers'
import { isStorableName } from '../engine/storage/store.js'
import type { Profile } from './profiles.js'

/** Undefined for a malformed key. */
export function parseKey(profile: Profile, header: string): string | undefined {
  const isQuoted = profile.quotedKeys && header.startsWith('"')
  // A header that is sent twice arrives joined by ", ", so only a quoted key may have that in it.
  if (header.length > 1024 || (!isQuoted && header.includes(', '))) return undefined
  const key = isQuoted ? unquote(header) : header
  return key !== undefined && isKey(profile, key) ? key : undefined
}

export function isKey({ keyPattern }: Profile, key: string): boolean {
  // Unlike `test`, `search` keeps no state if a user's pattern has the g flag.
  return key.trim() !== '' && isStorableName(key) && key.search(keyPattern) === 0
}

function unquote(header: string): string | undefined {
  try {
    return parseItem(header)[0] as string
  } catch {
    return undefined
  }
}
