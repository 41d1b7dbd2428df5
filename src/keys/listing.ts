import { type Duration, toMilliseconds } from '../core/duration.js'
import { infoOf, type KeyInfo } from '../core/key-info.js'
import { current } from '../core/model/claims.js'
import { isOpen, type KeyRecord, type Labels, type State } from '../core/model/record.js'
import { stepIdOf } from '../core/step-id.js'
import { isNoteTenant } from '../core/storage/notes.js'
import type { Records } from '../core/storage/records.js'
import type { KeyId, Row } from '../core/storage/store.js'

export interface KeyFilter {
  /**
   * `open` is `running`, `unknown` and `paused` together. These come from an index, oldest first. Any other listing reads
   * every key.
   */
  readonly state?: State | 'open' | undefined
  readonly tenant?: string | undefined
  readonly key?: string | undefined
  /** Labels that a key must have, all of them. */
  readonly labels?: Labels | undefined
  /** Text to find, in any case, in the key, tenant, operation id, a step's id or a label's value. */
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

const STORE_PAGE = 500
/** A record that version 0.1.0 wrote holds its response, however large. So a listing starts with a small page. */
export const FIRST_PAGE_SIZE = 8
const STORE_PAGE_BYTES = 4 * 1024 * 1024
const MOST_READ_FOR_A_PAGE = 50_000

export async function listKeys(records: Records, filter: KeyFilter): Promise<KeyPage> {
  const { state, tenant, key, limit = 100 } = filter
  if (!Number.isInteger(limit) || limit < 1) throw new RangeError(`limit is ${limit}: write a whole number from 1`)
  const open = state === 'open' || state === 'running' || state === 'unknown' || state === 'paused'
  const matches = matcherFor(filter)
  const keys: KeyInfo[] = []
  const unreadable: KeyId[] = []
  let { after } = filter
  let size = Math.min(limit + 1, FIRST_PAGE_SIZE)
  for (let read = size; ; read += size) {
    const { now, rows, next } = await records.list({ open, tenant, key, after, limit: size, keysOnly: true })
    for (const row of rows) {
      let record: KeyRecord | undefined
      try {
        if (row.expiresAt > now && !isNoteTenant(row.tenant)) record = current({ now, record: records.decode(row) })
      } catch {
        unreadable.push({ tenant: row.tenant, key: row.key })
      }
      if (record && isIn(state, record) && matches(record, now)) {
        if (keys.length === limit) return { now, keys, unreadable, next: after }
        keys.push(infoOf(record))
      }
      after = row.cursor
    }
    if (next === undefined || read >= MOST_READ_FOR_A_PAGE) return { now, keys, unreadable, next }
    after = next
    size = nextPageSize(size, rows)
  }
}

/** Pages grow for as long as their rows are small. */
export function nextPageSize(size: number, rows: readonly Row[]): number {
  const largest = Math.max(1, ...rows.map(({ body }) => body.length))
  return Math.min(4 * size, STORE_PAGE, Math.ceil(STORE_PAGE_BYTES / largest))
}

function isIn(state: KeyFilter['state'], record: KeyRecord): boolean {
  return state === 'open' ? isOpen(record) : !state || record.state === state
}

function matcherFor(filter: KeyFilter): (record: KeyRecord, now: number) => boolean {
  const least = filter.olderThan === undefined ? -Infinity : toMilliseconds('olderThan', filter.olderThan, 0)
  const most = filter.newerThan === undefined ? Infinity : toMilliseconds('newerThan', filter.newerThan, 0)
  const wanted = Object.entries(filter.labels ?? {})
  const search = filter.search?.trim().toLowerCase()
  return ({ labels, claimedAt, key, tenant, operationId, steps }, now) =>
    now - claimedAt >= least &&
    now - claimedAt <= most &&
    wanted.every(([name, value]) => labels[name] === value) &&
    (!search ||
      [
        key,
        tenant,
        operationId,
        ...Object.values(labels),
        ...steps.map(({ name }) => stepIdOf(operationId, name)),
      ].some((text) => text.toLowerCase().includes(search)))
}
