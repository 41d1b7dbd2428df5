import { parseItem } from 'structured-headers'
import { isStorableName } from '../core/storage/store.js'
import type { Profile } from './profiles.js'

/** Undefined for a malformed key. A header sent twice arrives joined by ", ", which is never a key. */
export function parseKey(profile: Profile, header: string): string | undefined {
  if (header.length > 1024 || header.includes(', ')) return undefined
  const key = profile.quotedKeys && header.startsWith('"') ? unquote(header) : header
  // Unlike `test`, `search` keeps no state if a user's pattern has the g flag.
  return key !== undefined && isStorableName(key) && key.search(profile.keyPattern) === 0 ? key : undefined
}

function unquote(header: string): string | undefined {
  try {
    return parseItem(header)[0] as string
  } catch {
    return undefined
  }
}
