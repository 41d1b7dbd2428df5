import type { Row } from './store.js'

/** A row may be large, and a listing brings its body. So a walk starts with a small page. */
export const FIRST_PAGE_SIZE = 8
const LARGEST_PAGE = 500
const PAGE_BYTES = 4 * 1024 * 1024

/** Pages grow for as long as their rows are small. */
export function nextPageSize(size: number, rows: readonly Row[]): number {
  const largest = Math.max(1, ...rows.map(({ body }) => body.length))
  return Math.min(4 * size, LARGEST_PAGE, Math.ceil(PAGE_BYTES / largest))
}
