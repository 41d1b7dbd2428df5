import type { KeyId, Row, RowPage } from '../../engine/storage/store.js'

/** Where a row stands in a listing. `at` is the time that the listing is ordered by: the claim's, or the due time. */
interface Position extends KeyId {
  readonly at: number
}

/** A row that a listing has found, and the time of its position. */
export interface Listed<Found extends KeyId = Row> {
  readonly row: Found
  readonly at: number
}

export function encodeCursor(parts: readonly (string | number)[]): string {
  return Buffer.from(JSON.stringify(parts)).toString('base64url')
}

/** `shape` is a sample of the parts, whose types must match. */
export function decodeCursor<Parts extends (string | number)[]>(cursor: string, ...shape: Parts): Parts {
  try {
    const parts = JSON.parse(Buffer.from(cursor, 'base64url').toString())
    const fits = (sample: unknown, at: number): boolean => typeof parts[at] === typeof sample && isStorable(parts[at])
    if (Array.isArray(parts) && shape.every(fits)) return parts as Parts
  } catch {
    // Reported below, as any other cursor that is not ours.
  }
  throw new RangeError('after is not the cursor of an earlier page')
}

/** A database would fail on any other part, and the store would be blamed for it. */
function isStorable(part: string | number): boolean {
  return typeof part === 'number' ? Math.abs(part) <= Number.MAX_SAFE_INTEGER : !part.includes('\0')
}

export function positionOf(cursor: string): Position {
  const [at, key, tenant] = decodeCursor<[number, string, string]>(cursor, 0, '', '')
  return { at, key, tenant }
}

/** How many rows a page looks through for one tenant's, which no index has together. */
export const MOST_SCANNED = 10_000

/** A page of a listing that is ordered by position. If its search ended at a row, `scannedTo`, the next starts there. */
export function pageOf(now: number, found: readonly Listed[], limit: number, scannedTo?: KeyId): RowPage {
  const rows = found.map(({ row, at }) => ({ ...row, cursor: encodeCursor([at, row.key, row.tenant]) }))
  const rest = scannedTo && encodeCursor([0, scannedTo.key, scannedTo.tenant])
  return { now, rows, next: rows.length === limit ? rows.at(-1)?.cursor : rest }
}
