/**
 * Which keys the list shows, and reading them page by page. The address holds the filter, so that a link or a reload
 * gives the same list.
 */

import type { KeyJson } from '../../present.js'
import { get, type KeyName, nameOf, type Page, paramsOf, type Query } from '../kit/api.js'
import { causeOf, timeOf } from '../kit/words.js'

export const LISTINGS = {
  unknown: 'Unknown',
  paused: 'Paused',
  waiting: 'Waiting',
  running: 'Running',
  open: 'Open',
  completed: 'Completed',
  cancelled: 'Cancelled',
  released: 'Released',
  contradicted: 'Contradicted',
  all: 'All',
}

export interface Filter {
  readonly state: keyof typeof LISTINGS
  readonly search: string
  readonly cause: string
  readonly route: string
  readonly tenant: string
  /** The name of a defined operation, and the version that a key began with. */
  readonly definition: string
  readonly version: string
  /** The first request's time, in ISO 8601. */
  readonly since: string
  readonly until: string
}

export const NO_FILTER: Filter = {
  state: 'all',
  search: '',
  cause: '',
  route: '',
  tenant: '',
  definition: '',
  version: '',
  since: '',
  until: '',
}

/** The store lists open keys oldest first, and the others in an order that means nothing. */
export function isOrdered({ state }: Filter): boolean {
  return ['unknown', 'paused', 'waiting', 'running', 'open'].includes(state)
}

/** People type addresses too. `problem` says what in this one was passed over. */
export function filterIn(place: URLSearchParams): { filter: Filter; problem: string } {
  const problems: string[] = []
  const text = (name: string): string => place.get(name)?.trim() ?? ''
  function time(name: string): string {
    const ms = Date.parse(text(name))
    if (text(name) && Number.isNaN(ms)) problems.push(`“${text(name)}” in the address is not a time, so it is ignored.`)
    return Number.isNaN(ms) ? '' : new Date(ms).toISOString()
  }
  const asked = text('state').toLowerCase() || 'unknown'
  const isListing = Object.hasOwn(LISTINGS, asked)
  if (!isListing) problems.push(`There is no state “${text('state')}”, so these are the unknown keys.`)
  const filter: Filter = {
    state: isListing ? (asked as Filter['state']) : 'unknown',
    // A key with no tenant names no one page, so it is searched for.
    search: text('search') || text('key'),
    cause: text('cause'),
    route: text('route'),
    tenant: text('tenant'),
    definition: text('definition'),
    version: text('version'),
    since: time('since'),
    until: time('until'),
  }
  return { filter, problem: problems.join(' ') }
}

export function hashOf(filter: Filter): string {
  return `#${paramsOf({ ...filter })}`
}

/** Whether the list leaves out some keys of its state. */
export function isNarrowed({ state: _state, ...narrowing }: Filter): boolean {
  return Object.values(narrowing).some(Boolean)
}

/** The fields of the filter that are filled in, in words. */
export function filtersIn({ cause, route, tenant, definition, version, since, until }: Filter): string {
  const parts = [
    cause && `cause “${causeOf(cause)}”`,
    route && `route ${route}`,
    tenant && `tenant ${tenant}`,
    definition && `operation ${definition}`,
    version && `version ${version}`,
    since && `from ${timeOf(since)}`,
    until && `until ${timeOf(until)}`,
  ]
  return parts.filter(Boolean).join('; ')
}

export function queryOf({ state, ...narrowing }: Filter): Query {
  if (state === 'contradicted') return { ...narrowing, contradicted: 'true' }
  return state === 'all' ? narrowing : { ...narrowing, state }
}

/** The queries for the keys that the search names exactly. Whoever asks about an order does not know its state. */
export function exactQueriesOf({ state: _state, search, ...narrowing }: Filter): Query[] {
  // A label is shown as "order 1042", and is typed and copied that way.
  const asLabel = search.replace(/^([^\s=:]+)\s*[\s:]\s*(?!=)(?=\S)/, '$1=')
  return search ? [...new Set([search, asLabel])].map((exact) => ({ ...narrowing, exact })) : []
}

export interface Found {
  /** The store's time. Zero if nothing was asked. */
  readonly now: number
  readonly keys: readonly KeyJson[]
  readonly unreadable: readonly KeyName[]
  /** The listing was read to its end. */
  readonly isWhole: boolean
}

export const PAGE_SIZE = 50
const LARGEST_PAGE = 1000
/** Until the store's index is whole, an exact match is found only by reading every key, 50,000 to a page. */
const PAGES_FOR_EXACT = 20

/** A page may be short because the server read much and found little, so the number of pages is bounded too. */
async function find(
  query: Query,
  wanted: number,
  signal: AbortSignal,
  mostPages = (wanted / PAGE_SIZE) * (query.exact ? PAGES_FOR_EXACT : 1),
): Promise<Found> {
  const pages: Found[] = []
  let count = 0
  let after: string | null = null
  do {
    const limit = `${Math.min(wanted - count, LARGEST_PAGE)}`
    const page: Page = await get('keys', { ...query, after, limit }, signal)
    pages.push({ ...page, now: Date.parse(page.now), isWhole: true })
    count += page.keys.length
    after = page.next
  } while (after !== null && count < wanted && pages.length < mostPages)
  return { ...joined(pages), isWhole: after === null }
}

export interface Listed extends Found {
  /** It is the newest of only so many keys. Undefined if the order holds for the whole listing. */
  readonly sortedAmong: number | undefined
}

/** The first rows of a filter's listing. Where the store has no order, it reads many more, and gives the newest. */
export async function findInOrder(filter: Filter, wanted: number, signal: AbortSignal): Promise<Listed> {
  if (isOrdered(filter)) return { ...(await find(queryOf(filter), wanted, signal)), sortedAmong: undefined }
  const found = await find(queryOf(filter), Math.max(wanted, LARGEST_PAGE), signal, wanted / PAGE_SIZE)
  const keys = found.keys.toSorted((one, other) => Date.parse(other.claimedAt) - Date.parse(one.claimedAt))
  const isWhole = found.isWhole && keys.length <= wanted
  return { ...found, keys: keys.slice(0, wanted), isWhole, sortedAmong: found.isWhole ? undefined : keys.length }
}

export async function findEach(queries: readonly Query[], wanted: number, signal: AbortSignal): Promise<Found> {
  return joined(await Promise.all(queries.map((query) => find(query, wanted, signal))))
}

/** A key that comes twice keeps its first place. */
export function joined(parts: readonly Found[]): Found {
  return {
    now: Math.max(0, ...parts.map(({ now }) => now)),
    keys: distinct(parts.flatMap(({ keys }) => keys)),
    unreadable: distinct(parts.flatMap(({ unreadable }) => unreadable)),
    isWhole: parts.every(({ isWhole }) => isWhole),
  }
}

function distinct<Key extends KeyName>(keys: readonly Key[]): Key[] {
  return [...new Map(keys.map((key) => [nameOf(key), key])).values()]
}
