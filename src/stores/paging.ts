import type { Row, RowPage } from '../core/storage/store.js'

/** Where a row stands in a listing. */
export type Position = Pick<Row, 'claimedAt' | 'key' | 'tenant'>

export function encodeCursor(parts: readonly (string | number)[]): string {
  return Buffer.from(JSON.stringify(parts)).toString('base64url')
}

/** `shape` is a sample of the parts, whose types must match. */
export function decodeCursor<Parts extends (string | number)[]>(cursor: string, ...shape: Parts): Parts {
  try {
    const parts = JSON.parse(Buffer.from(cursor, 'base64url').toString())
    if (shape.every((sample, index) => typeof parts[index] === typeof sample)) return parts
  } catch {
    // Reported below, as any other cursor that is not ours.
  }
  throw new RangeError('after is not the cursor of an earlier page')
}

export function positionOf(cursor: string): Position {
  const [claimedAt, key, tenant] = decodeCursor<[number, string, string]>(cursor, 0, '', '')
  return { claimedAt, key, tenant }
}

/** A page of a listing that is ordered by position. */
export function pageOf(now: number, found: readonly Row[], limit: number): RowPage {
  const rows = found.map((row) => ({ ...row, cursor: encodeCursor([row.claimedAt, row.key, row.tenant]) }))
  return { now, rows, next: rows.length === limit ? rows.at(-1)?.cursor : undefined }
}
