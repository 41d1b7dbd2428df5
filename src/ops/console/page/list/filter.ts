/** Which keys the list shows. The address holds the filter, so that a link or a reload gives the same list. */
import { paramsOf, type Query } from '../kit/api.js'
import { causeOf, timeOf } from '../kit/words.js'

export const LISTINGS = {
  unknown: 'Unknown',
  paused: 'Paused',
  running: 'Running',
  completed: 'Completed',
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
  /** The first request's time, in ISO 8601. */
  readonly since: string
  readonly until: string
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

/** The filter in words, to follow "All unknown keys". */
export function describe({ state, search, cause, route, tenant, since, until }: Filter): string {
  const parts = [
    state === 'contradicted' && 'contradicted',
    search && `matching “${search}”`,
    cause && `cause “${causeOf(cause)}”`,
    route && `route ${route}`,
    tenant && `tenant ${tenant}`,
    since && `from ${timeOf(since)}`,
    until && `until ${timeOf(until)}`,
  ].filter(Boolean)
  return parts.length > 0 ? `: ${parts.join('; ')}` : ' in the store'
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
