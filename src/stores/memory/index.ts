import {
  type KeyId,
  lookupsIn,
  nameOf,
  type Row,
  type RowQuery,
  type RowWrite,
  type Store,
  type WriteResult,
} from '../../engine/storage/store.js'
import { type Listed, pageOf, positionOf } from '../kit/index.js'

interface MemoryOptions {
  /** The store's clock, in Unix milliseconds. Move it to test leases and expiry. */
  readonly now?: () => number
}

/**
 * A store for tests. It forgets every key when the process ends, so it must not guard real payments.
 *
 * @example
 * const guard = createGuard({ store: openMemory() })
 */
export function openMemory({ now = Date.now }: MemoryOptions = {}): Store {
  const rows = new Map<string, Row>()
  /** The index of rows that are in a queue. */
  const queued = new Map<string, { readonly queue: string; readonly at: number; readonly row: Row }>()
  const tallies = new WeakMap<Row, string>()
  const lookups = new WeakMap<Row, readonly number[]>()
  let fence = 0

  async function write(next: RowWrite, expected: number | undefined): Promise<WriteResult> {
    const at = now()
    const name = nameOf(next)
    const found = rows.get(name)
    if (found?.revision !== expected) return { written: false, now: at, row: found, fence }
    const row = stamp(next, at)
    rows.set(name, row)
    if (next.tally) tallies.set(row, next.tally)
    if (next.lookups) lookups.set(row, next.lookups)
    if (next.due) queued.set(name, { queue: next.due.queue, at: at + next.due.inMs, row })
    else queued.delete(name)
    if (next.raisesFence) fence++
    return { written: true, now: at, fence }
  }

  function matching(query: RowQuery): Listed[] {
    const { open, untallied, due, tenant, key } = query
    const wanted = lookupsIn(query)
    if (due !== undefined) return [...queued.values()].filter(({ queue, at }) => queue === due && at <= now())
    return [...rows.values()]
      .filter((row) => (!open || row.open) && row.tenant === (tenant ?? row.tenant) && row.key === (key ?? row.key))
      .filter((row) => !(untallied && tallies.has(row)))
      .filter((row) => !wanted || lookups.get(row)?.some((lookup) => wanted.includes(lookup)))
      .map((row) => ({ row, at: open ? row.claimedAt : 0 }))
  }

  return {
    insert: (row) => write(row, undefined),
    swap: write,
    get: async (id) => ({ now: now(), row: rows.get(nameOf(id)), fence }),
    async list(query) {
      const from = query.after === undefined ? undefined : positionOf(query.after)
      const found = matching(query)
        .filter((listed) => !from || compare(listed, { at: from.at, row: from }) > 0)
        .sort(compare)
      return pageOf(now(), found.slice(0, query.limit), query.limit)
    },
    async countTallies(times) {
      return [...rows.values()].flatMap((row) => {
        const tally = tallies.get(row)
        const claimedBy = times.map((time) => Number(row.claimedAt <= time))
        return tally ? [{ tally, count: 1, oldestClaim: row.claimedAt, claimedBy }] : []
      })
    },
    async purge(limit) {
      let purged = 0
      for (const [name, row] of rows) {
        if (purged === limit) break
        if (row.open || row.expiresAt > now()) continue
        rows.delete(name)
        queued.delete(name)
        purged++
      }
      return purged
    },
    close: async () => {},
  }
}

function compare(a: Listed<KeyId>, b: Listed<KeyId>): number {
  return a.at - b.at || Number(nameOf(a.row) > nameOf(b.row)) - Number(nameOf(a.row) < nameOf(b.row))
}

function stamp({ tenant, key, revision, open, body, lifetime, claimedAt, writtenAt }: RowWrite, now: number): Row {
  const from = claimedAt ?? now
  return { tenant, key, revision, open, body, claimedAt: from, writtenAt: writtenAt ?? now, expiresAt: from + lifetime }
}
