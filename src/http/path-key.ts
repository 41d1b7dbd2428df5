/** `keyFromPath`: the key of a request whose path holds the caller's own id. */
import { sha256 } from '../fingerprint/canonical.js'
import type { Profile } from './profiles.js'
import type { StoredResponse } from './response.js'

/** Gives a URL's method and path in the one spelling that its route has for them: `PUT /pix/E1/devolucao/d1`. */
export type Speller = (url: string) => string

const LONGEST_KEY = 255
/** Where a parameter starts, in the pattern of any framework. */
const PARAMETER = /[:*{<[(]/

export function hasParameter(pattern: string): boolean {
  return PARAMETER.test(pattern)
}

/** Decoded, with no empty segments, dot segments or `;parameters`. */
export function segmentsIn(url: string): string[] {
  const segments: string[] = []
  for (const part of (url.split(/[?#]/, 1)[0] ?? '').split('/')) {
    const segment = decoded(part.split(';', 1)[0] ?? '')
    if (segment === '..') segments.pop()
    else if (segment !== '.' && segment !== '') segments.push(segment)
  }
  return segments
}

export function spell(method: string, segments: readonly string[]): string {
  return `${method} /${segments.map((segment) => encodeURIComponent(segment.toWellFormed())).join('/')}`
}

/** A router may ignore the case of a pattern's own words, but never that of a parameter. */
export function spellerFor(method: string, pattern: string): Speller {
  return (url) => {
    if (!hasParameter(pattern)) throw new Error(`unavez refuses ${method} ${pattern}, because ${NEEDS_PARAMETER}`)
    // A route with several paths has commas between them.
    return spell(method, pattern.split(/,(?=\/)/).reduce(inCaseOf, segmentsIn(withWholeIds(url))))
  }
}

/** A router gives `a;1` whole, so that is not `a;2`. One that is told to cut a path there does so for a session's id. */
function withWholeIds(url: string): string {
  return url.replace(/;\w?session(id)?=[^/?#]*/gi, '').replaceAll(';', '%3B')
}

export const NEEDS_PARAMETER =
  "keyFromPath needs the caller's id in the path, as in /refunds/:id. With none, all its requests would have one key"

function inCaseOf(segments: string[], pattern: string): string[] {
  const parts = pattern.split('/').filter(Boolean)
  // A pattern may lack the path at which its app is mounted.
  const start = parts.at(-1)?.includes('*') ? 0 : Math.max(0, segments.length - parts.length)
  return segments.map((segment, at) => {
    const part = parts[at - start] ?? '*'
    const head = decoded(part.split(PARAMETER, 1)[0] ?? '')
    const tail = (hasParameter(part) && /[.~-][\w.~-]*$/.exec(part)?.[0]) || ''
    const middle = segment.slice(head.length, segment.length - tail.length)
    const respelled = head + middle + tail
    return respelled.toLowerCase() === segment.toLowerCase() ? respelled : segment
  })
}

function decoded(text: string): string {
  try {
    return decodeURIComponent(text)
  } catch {
    return text
  }
}

export function keyOfPath(spelled: string): string {
  return spelled.length <= LONGEST_KEY ? spelled : `${spelled.slice(0, 200)}…${sha256(spelled).slice(0, 32)}`
}

/** The URL by which the request is compared, so that a retry in another spelling is the same request. */
export function respelled(speller: Speller, url: string): string {
  const query = url.indexOf('?')
  return speller(url) + (query < 0 ? '' : url.slice(query))
}

/** The caller cannot choose another key, so a clear rejection must release this one. */
export function freeingRejections(profile: Profile): Profile {
  if (profile.outcomes['4xx'] !== 'executed') return profile
  // A 409 may be a provider's "duplicate".
  return {
    ...profile,
    outcomes: { 409: 'unknown', ...profile.outcomes, '4xx': 'not-executed' },
    rejectionsAreFinal: true,
  }
}

/**
 * A router that sends a request on to another spelling of its path has run nothing. The request that follows has the
 * same key, and would otherwise get that redirect again for ever.
 */
export function isRespelling(speller: Speller | undefined, url: string, { status, headers }: StoredResponse): boolean {
  if (!speller || ![301, 307, 308].includes(status) || typeof headers.location !== 'string') return false
  const base = `http://host.invalid${url}`
  if (!URL.canParse(headers.location, base)) return false
  const { pathname } = new URL(headers.location, base)
  return pathname !== url.split('?', 1)[0] && speller(pathname) === speller(url)
}
