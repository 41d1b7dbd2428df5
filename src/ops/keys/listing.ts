/** Finds the keys that a filter matches, a page at a time. */

import { infoOf, type KeyInfo } from '../../engine/key-info.js'
import { type Duration, toMilliseconds } from '../../engine/options.js'
import { isNoteTenant } from '../../engine/storage/notes.js'
import type { Records } from '../../engine/storage/records.js'
import type { KeyId } from '../../engine/storage/store.js'
import { FIRST_PAGE_SIZE, nextPageSize } from '../../engine/storage/store.js'
import { current } from '../../model/claims.js'
import { hasUnhandledContradiction, isOpen, type KeyRecord, type Labels, type State } from '../../model/record.js'
import { ExactSearch, hasId, mentionsOf } from './search.js'
import { type Source, sourcesFor } from './sources.js'
import { UNKNOWN_SOURCE, unknownKeys } from './unknown-keys.js'

export interface KeyFilter extends Circumstances {
  /** `open` is `running`, `unknown`, `paused` and `waiting` together. These come from an index, oldest first. */
  readonly state?: State | 'open' | undefined
  readonly tenant?: string | undefined
  readonly key?: string | undefined
  /** The name of the defined operation that a key runs. */
  readonly definition?: string | undefined
  /** The version of its defined operation that a key began with. */
  readonly version?: number | undefined
  /** Labels that a key must have, all of them. This and the next three come from an index too. */
  readonly labels?: Labels | undefined
  /** Any id that the key has used: an operation id, a step's id or a reference. */
  readonly operationId?: string | undefined
  /** A whole key, which comes first; or such an id, a label's value, or a label as `name=value`. */
  readonly exact?: string | undefined
  /** Only the keys with a contradiction that nobody has handled: work that may have run twice, or a signal that reached no wait. */
  readonly contradicted?: boolean | undefined
  /** Text to find, in any case, in the key, tenant, path, ids, references or labels' values. It reads every key. */
  readonly search?: string | undefined
  /** Since the first claim. */
  readonly olderThan?: Duration | undefined
  readonly newerThan?: Duration | undefined
  /** The `next` of the page before. */
  readonly after?: string | undefined
  /** Default 100. */
  readonly limit?: number | undefined
}

export interface KeyPage {
  /** The store's time. */
  readonly now: number
  /** A page reads a bounded number of keys, so it may be short, even empty, before the end. */
  readonly keys: readonly KeyInfo[]
  /** Keys whose records are damaged. They stay taken. */
  readonly unreadable: readonly KeyId[]
  readonly next: string | undefined
}

const DEFAULT_LIMIT = 100
const MOST_READ_FOR_A_PAGE = 50_000
/** If so many open keys do not fill the first page of the unknown ones, those may lie far apart. */
const MOST_READ_AT_FIRST = 3000
const MOST_SORTED = 5000

export async function listKeys(records: Records, filter: KeyFilter): Promise<KeyPage> {
  const { state, after } = filter
  const sources = sourcesFor({ ...filter, exact: exactSearchIn(filter) })
  const isSorted = after?.startsWith(`${UNKNOWN_SOURCE}.`)
  if (state === 'unknown' && sources.length === 1 && (after === undefined || isSorted)) {
    const first = isSorted ? undefined : await readPage(records, filter, sources, MOST_READ_AT_FIRST)
    if (first && (first.next === undefined || first.keys.length === (filter.limit ?? DEFAULT_LIMIT))) return first
    const sorted = await unknownKeys(records, isSorted ? Infinity : MOST_SORTED)
    if (sorted) return readPage(records, filter, [sorted], Infinity)
  }
  return readPage(records, filter, sources, MOST_READ_FOR_A_PAGE)
}

async function readPage(
  records: Records,
  filter: KeyFilter,
  sources: readonly Source[],
  mostRead: number,
): Promise<KeyPage> {
  const { limit = DEFAULT_LIMIT } = filter
  if (!Number.isInteger(limit) || limit < 1) throw new RangeError(`limit is ${limit}: write a whole number from 1`)
  const matches = matcherFor(filter)
  const keys: KeyInfo[] = []
  const unreadable: KeyId[] = []
  let place = placeIn(filter.after, sources)
  let size = Math.min(limit + 1, FIRST_PAGE_SIZE)
  for (let read = size; ; read += size) {
    const { source } = place
    const { now, rows, next } = await (source.list?.(place.after) ??
      records.list({ ...source.query, after: place.after, limit: size }))
    for (const row of rows) {
      let record: KeyRecord | undefined
      try {
        const stored = (row.open || row.expiresAt > now) && !isNoteTenant(row.tenant) ? records.decode(row) : undefined
        if (stored && source.gives(row, stored)) record = current({ now, record: stored })
      } catch {
        unreadable.push({ tenant: row.tenant, key: row.key })
      }
      if (record && matches(record, now)) {
        if (keys.length === limit) return { now, keys, unreadable, next: cursorFor(place) }
        keys.push(infoOf(record))
      }
      place = { source, after: row.cursor }
    }
    const following = next === undefined ? sources[sources.indexOf(source) + 1] : source
    if (!following) return { now, keys, unreadable, next: undefined }
    place = { source: following, after: next }
    if (read >= mostRead) return { now, keys, unreadable, next: cursorFor(place) }
    size = next === undefined ? FIRST_PAGE_SIZE : nextPageSize(size, rows)
  }
}

interface Place {
  readonly source: Source
  /** The store's cursor in that source. */
  readonly after: string | undefined
}

function cursorFor({ source, after = '' }: Place): string {
  return `${source.name}.${after}`
}

function placeIn(cursor: string | undefined, sources: readonly Source[]): Place {
  const source = sources.find(({ name }) => cursor?.startsWith(`${name}.`) ?? true)
  if (!source) throw new RangeError('after is not the cursor of an earlier page')
  return { source, after: cursor?.slice(source.name.length + 1) || undefined }
}

function isIn(state: KeyFilter['state'], record: KeyRecord): boolean {
  return state === 'open' ? isOpen(record) : !state || record.state === state
}

function exactSearchIn({ exact }: KeyFilter): ExactSearch | undefined {
  return exact === undefined ? undefined : new ExactSearch(exact)
}

function matcherFor(filter: KeyFilter): (record: KeyRecord, now: number) => boolean {
  const least = filter.olderThan === undefined ? -Infinity : toMilliseconds('olderThan', filter.olderThan, 0)
  const most = filter.newerThan === undefined ? Infinity : toMilliseconds('newerThan', filter.newerThan, 0)
  const wanted = Object.entries(filter.labels ?? {})
  const exact = exactSearchIn(filter)
  const mentions = filter.search?.trim() ? mentionsOf(filter.search) : undefined
  const { operationId, definition, version } = filter
  if (version !== undefined && !(Number.isInteger(version) && version >= 1)) {
    throw new RangeError(`version is ${JSON.stringify(version)}: write a whole number from 1`)
  }
  const hasCircumstances = circumstancesMatcher(filter)
  return (record, now) =>
    isIn(filter.state, record) &&
    record.tenant === (filter.tenant ?? record.tenant) &&
    record.key === (filter.key ?? record.key) &&
    (operationId === undefined || hasId(operationId, record)) &&
    (definition === undefined || record.definition?.name === definition.trim()) &&
    (version === undefined || record.definition?.version === version) &&
    now - record.claimedAt >= least &&
    now - record.claimedAt <= most &&
    hasCircumstances(record) &&
    wanted.every(([name, value]) => record.labels[name] === value) &&
    (!filter.contradicted || hasUnhandledContradiction(record)) &&
    (!exact || exact.matches(record)) &&
    (!mentions || mentions(record))
}

/** A Date, Unix milliseconds, or ISO 8601 text with its time zone. */
type Moment = Date | number | string

/** The filters that pick out the keys of one outage: why they are held, where they were sent, and when. */
interface Circumstances {
  /** Why the key is unknown or paused. Commas separate choices, and `*` stands for any text: `timeout,status-5*`. */
  readonly cause?: string | undefined
  /** The route's pattern, or the key's own method and path. The method may be left out, and `*` stands for any text. */
  readonly route?: string | undefined
  /** First claimed at this moment or later. */
  readonly since?: Moment | undefined
  /** First claimed before this moment. */
  readonly until?: Moment | undefined
}

const WITH_ZONE = /^(\d{4}-\d\d-\d\d)[T ](\d\d:\d\d(?::\d\d(?:\.\d+)?)?) ?(Z|UTC|[+-]\d\d:?\d\d)$/

function circumstancesMatcher({ cause, route, since, until }: Circumstances): (record: KeyRecord) => boolean {
  const earliest = since === undefined ? -Infinity : toTime('since', since)
  const end = until === undefined ? Infinity : toTime('until', until)
  if (end <= earliest) throw new RangeError('until is not later than since, so no key could match')
  const causes = cause?.split(',').map((choice) => choice.trim().toLowerCase())
  const wantedRoute = route?.trim().replace(/^(post|put|patch|delete)\s+/i, (_, method) => `${method.toUpperCase()} `)

  const hasCause = (record: KeyRecord, choices: readonly string[]): boolean => {
    const found = infoOf(record).cause
    return found !== undefined && choices.some((choice) => fits(choice, found))
  }
  return (record) =>
    record.claimedAt >= earliest &&
    record.claimedAt < end &&
    (causes === undefined || hasCause(record, causes)) &&
    (wantedRoute === undefined || routesOf(record).some((found) => fits(wantedRoute, found)))
}

/** A time with no zone is refused, because a guess would pick out the keys of other hours. */
export function toTime(name: string, moment: Moment): number {
  const time = typeof moment === 'string' ? parseTime(moment) : Number(moment)
  if (Number.isFinite(time)) return time
  throw new RangeError(
    `${name} is ${JSON.stringify(moment)}: write a time with its zone, as in 2026-03-01T14:05Z or 2026-03-01T09:05-05:00`,
  )
}

function parseTime(text: string): number {
  const [, day = '', clock, zone = ''] = WITH_ZONE.exec(text.trim().toUpperCase()) ?? []
  // Date.parse takes 30 February for a day in March.
  const isRealDay = new Date(day).toJSON()?.startsWith(day)
  return isRealDay ? Date.parse(`${day}T${clock}${zone.replace('UTC', 'Z')}`) : Number.NaN
}

function routesOf({ attempt, request }: KeyRecord): string[] {
  const routes = [attempt?.terms.route ?? '', request ?? ''].filter(Boolean)
  return [...routes, ...routes.map((route) => route.replace(/^[A-Z]+ /, ''))]
}

/** Whether the text is the pattern, with any text in place of each `*`. */
function fits(pattern: string, text: string): boolean {
  const [first = '', ...middle] = pattern.split('*')
  const last = middle.pop()
  if (last === undefined) return text === first
  if (!text.startsWith(first)) return false
  let at = first.length
  for (const part of middle) {
    const found = text.indexOf(part, at)
    if (found < 0) return false
    at = found + part.length
  }
  return text.length - last.length >= at && text.endsWith(last)
}
