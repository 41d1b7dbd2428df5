import { infoOf } from '../../engine/key-info.js'
import { type Standing, standingIn, standingOf } from '../../engine/standing.js'
import type { Records } from '../../engine/storage/records.js'
import type { Row } from '../../engine/storage/store.js'
import { FIRST_PAGE_SIZE, nextPageSize } from '../../engine/storage/store.js'
import { current } from '../../model/claims.js'
import { isOpen, type KeyRecord } from '../../model/record.js'

/** Some open keys that stand alike. */
interface Group extends Standing {
  readonly count: number
  /** Since the earliest claim among them. */
  readonly oldestMs: number
  /** For each of the ages asked for, how many have reached it. */
  readonly reached: readonly number[]
}

export interface Census {
  readonly groups: readonly Group[]
  /** The longest that a defined operation has been due without being resumed. */
  readonly overdueMs: number
  /** Among the keys that were read. */
  readonly unreadable: number
}

/** The store counts the keys that were written as unknown or paused. Only the other open keys are read. */
export async function takeCensus(records: Records, agesMs: readonly number[]): Promise<Census> {
  const groups = new Map<string, Group>()
  let [overdueMs, unreadable] = [0, 0]

  function read(row: Row, now: number): KeyRecord | undefined {
    try {
      const record = current({ now, record: records.decode(row) })
      overdueMs = Math.max(overdueMs, now - ((record && infoOf(record).resumesAt) ?? now))
      return record
    } catch {
      return void unreadable++
    }
  }

  function add(standing: Standing, count: number, oldestMs: number, reached: readonly number[]): void {
    const name = JSON.stringify(standing)
    const before = groups.get(name)
    groups.set(name, {
      ...standing,
      count: count + (before?.count ?? 0),
      oldestMs: Math.max(oldestMs, before?.oldestMs ?? 0),
      reached: reached.map((number, index) => number + (before?.reached[index] ?? 0)),
    })
  }

  let limit = FIRST_PAGE_SIZE
  let page = await records.list({ open: true, untallied: true, limit })
  const { now } = page
  const counts = (await records.countTallies(agesMs.map((age) => now - age))) ?? []
  for (const { tally, count, oldestClaim, claimedBy } of counts)
    add(standingIn(tally), count, now - oldestClaim, claimedBy)
  for (const due of new Set([...groups.values()].map(({ queue }) => queue).filter(Boolean))) {
    const earliest = await records.list({ due, limit: FIRST_PAGE_SIZE })
    for (const row of earliest.rows) read(row, earliest.now)
  }

  for (;;) {
    for (const row of page.rows) {
      const record = read(row, page.now)
      const ageMs = page.now - row.claimedAt
      if (record && isOpen(record))
        add(
          standingOf(record),
          1,
          ageMs,
          agesMs.map((age) => Number(ageMs >= age)),
        )
    }
    if (page.next === undefined) return { groups: [...groups.values()], overdueMs, unreadable }
    limit = nextPageSize(limit, page.rows)
    page = await records.list({ open: true, untallied: true, after: page.next, limit })
  }
}
