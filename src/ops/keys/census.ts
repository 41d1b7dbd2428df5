import { type Standing, standingIn, standingOf } from '../../engine/standing.js'
import type { Records } from '../../engine/storage/records.js'
import type { Row } from '../../engine/storage/store.js'
import { FIRST_PAGE_SIZE, nextPageSize } from '../../engine/storage/store.js'
import { current } from '../../model/claims.js'
import { dueAt } from '../../model/follow-up.js'
import { isKept, type KeyRecord } from '../../model/record.js'

/** Some keys that stand alike. They may have ended, and be kept for a contradiction, a signal or a batch. */
interface Group extends Standing {
  readonly count: number
  /** Since the earliest claim among them. */
  readonly oldestMs: number
  /** For each of the ages asked for, how many have reached it. */
  readonly reached: readonly number[]
}

export interface Census {
  readonly groups: readonly Group[]
  /** For each defined operation's queue, the longest that a key has been due without being resumed. */
  readonly overdueMs: ReadonlyMap<string, number>
  /** Among the keys that were read. */
  readonly unreadable: number
}

/** The store counts the keys that were not running when they were written. Only the others are read. */
export async function takeCensus(records: Records, agesMs: readonly number[]): Promise<Census> {
  const groups = new Map<string, Group>()
  const overdueMs = new Map<string, number>()
  let unreadable = 0

  function read(row: Row, now: number): KeyRecord | undefined {
    try {
      const record = current({ now, record: records.decode(row) })
      if (record && record.state !== 'running') noteDelay(record, now)
      return record
    } catch {
      return void unreadable++
    }
  }

  function noteDelay(record: KeyRecord, now: number): void {
    const { queue } = standingOf(record)
    const due = Math.max(dueAt(record, record.writtenAt) ?? now, record.writtenAt)
    if (queue) overdueMs.set(queue, Math.max(overdueMs.get(queue) ?? 0, now - due))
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
      if (record && isKept(record))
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
