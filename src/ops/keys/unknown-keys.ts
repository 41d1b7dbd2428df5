/**
 * The index of open keys is the one that is ordered by age, but waiting keys may fill it. So unknown keys are filed apart
 * too, and while they are few, they can be read from there and put in order.
 */

import { RUNNING } from '../../engine/find.js'
import { UNKNOWN } from '../../engine/storage/filing.js'
import type { Records } from '../../engine/storage/records.js'
import { nameOf, type Row } from '../../engine/storage/store.js'
import type { Source } from './sources.js'

export const UNKNOWN_SOURCE = 'unknown'

/** The rows that may be unknown, oldest first. Undefined if that takes reading more than `most`. */
export async function unknownKeys(records: Records, most: number): Promise<Source | undefined> {
  const found = new Map<string, Row>()
  let [now, read] = [0, 0]
  // A running key is unknown once its lease has lapsed. These come first, so that none is missed as it is filed.
  for (const query of [RUNNING, { lookup: UNKNOWN }]) {
    for await (const page of records.pages(query)) {
      read += page.rows.length
      if (read > most) return undefined
      for (const row of page.rows) found.set(nameOf(row), row)
      now = page.now
    }
  }
  const rows = [...found.values()]
    .map((row) => ({ ...row, cursor: positionOf(row) }))
    .sort((a, b) => (a.cursor < b.cursor ? -1 : 1))
  return {
    name: UNKNOWN_SOURCE,
    query: {},
    list: async (after = '') => ({ now, rows: rows.filter(({ cursor }) => cursor > after), next: undefined }),
    gives: () => true,
  }
}

/** As text, these are in the order of the claims. */
function positionOf(row: Row): string {
  return `${row.claimedAt}`.padStart(16, '0') + Buffer.from(nameOf(row)).toString('hex')
}
