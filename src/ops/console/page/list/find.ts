/** Reads a listing, page by page. */
import type { KeyJson } from '../../present.js'
import { get, type KeyName, nameOf, type Page, type Query } from '../kit/api.js'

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
export async function find(query: Query, wanted: number, signal: AbortSignal): Promise<Found> {
  const mostPages = (wanted / PAGE_SIZE) * (query.exact ? PAGES_FOR_EXACT : 1)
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
