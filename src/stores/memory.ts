import { nameOf, type Row, type RowWrite, type Store, type WriteResult } from '../core/storage/store.js'
import { type Position, pageOf, positionOf } from './paging.js'

export interface MemoryOptions {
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

  async function write(next: RowWrite, expected: number | undefined): Promise<WriteResult> {
    const at = now()
    const row = rows.get(nameOf(next))
    if (row?.revision !== expected) return { written: false, now: at, row }
    rows.set(nameOf(next), stamp(next, at))
    return { written: true, now: at }
  }

  return {
    insert: (row) => write(row, undefined),
    swap: write,
    get: async (id) => ({ now: now(), row: rows.get(nameOf(id)) }),
    async list({ open, tenant, key, after, limit }) {
      const from = after === undefined ? undefined : positionOf(after)
      const order = (a: Position, b: Position): number =>
        (open ? a.claimedAt - b.claimedAt : 0) || Number(nameOf(a) > nameOf(b)) - Number(nameOf(a) < nameOf(b))
      const found = [...rows.values()]
        .filter((row) => (!open || row.open) && row.tenant === (tenant ?? row.tenant) && row.key === (key ?? row.key))
        .filter((row) => !from || order(row, from) > 0)
      return pageOf(now(), found.sort(order).slice(0, limit), limit)
    },
    async purge(limit) {
      let purged = 0
      for (const [name, row] of rows) {
        if (purged === limit) break
        if (row.expiresAt <= now() && rows.delete(name)) purged++
      }
      return purged
    },
    close: async () => {},
  }
}

function stamp({ lifetime, claimedAt, ...write }: RowWrite, now: number): Row {
  return { ...write, claimedAt: claimedAt ?? now, writtenAt: now, expiresAt: (claimedAt ?? now) + lifetime }
}
