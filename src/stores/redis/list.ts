import type { KeyId, Reading, RowPage, RowQuery } from '../../core/storage/store.js'
import { decodeCursor, encodeCursor } from '../kit/paging.js'
import { BUCKETS, idIn, indexName, rowPattern } from './layout.js'
import type { Link } from './link.js'

/** A row's name, and how to resume after it. */
interface Entry {
  readonly id: KeyId
  readonly cursor: string
  /** From the index. A row with another claim time has outlived this entry. */
  readonly claimedAt?: number
}

interface Names {
  readonly entries: readonly Entry[]
  readonly next: string | undefined
}

export function listNames(link: Link, query: RowQuery): Promise<Names> {
  return query.open ? fromIndexes(link, query) : fromScan(link, query)
}

export async function readNames(names: Names, query: RowQuery, get: (id: KeyId) => Promise<Reading>): Promise<RowPage> {
  const wanted = names.entries.filter(
    ({ id }) => id.tenant === (query.tenant ?? id.tenant) && id.key === (query.key ?? id.key),
  )
  const [{ now }, ...readings] = await Promise.all([get({ tenant: '', key: '' }), ...wanted.map(({ id }) => get(id))])
  const rows = wanted.flatMap(({ cursor, claimedAt }, index) => {
    const row = readings[index]?.row
    return row && (claimedAt === undefined || (row.open && row.claimedAt === claimedAt)) ? [{ ...row, cursor }] : []
  })
  return { now, rows, next: names.next }
}

/** Merges a little of every bucket's index. */
async function fromIndexes(link: Link, { after, limit }: RowQuery): Promise<Names> {
  const [last] = after === undefined ? [] : decodeCursor<[string]>(after, '')
  const from = last === undefined ? '-' : Buffer.from(`28${last}`, 'hex')
  const share = 2 * Math.ceil(limit / BUCKETS) + 6
  const parts = await Promise.all(
    Array.from({ length: BUCKETS }, (_, bucket) =>
      link.to(indexName(bucket))<Buffer[]>(['ZRANGEBYLEX', indexName(bucket), from, '+', 'LIMIT', '0', `${share}`]),
    ),
  )
  // Past the end of a bucket that has more, the merged order may have gaps.
  const [horizon] = parts.flatMap((part) => part.slice(share - 1)).sort(Buffer.compare)
  const sure = parts.flat().filter((member) => !horizon || member.compare(horizon) <= 0)
  const entries = sure
    .sort(Buffer.compare)
    .slice(0, limit)
    .map((member) => ({
      id: idIn(member.subarray(6)),
      claimedAt: member.readUIntBE(0, 6),
      cursor: encodeCursor([member.toString('hex')]),
    }))
  return { entries, next: horizon || sure.length > limit ? entries.at(-1)?.cursor : undefined }
}

/** A server, its SCAN cursor, and for a step that was left half-way, where it ended and the last name taken. */
type ScanCursor = [server: number, step: string, end: string, last: string]

async function fromScan(link: Link, query: RowQuery): Promise<Names> {
  const { tenant, key, after, limit } = query
  const start = (server: number, step = '0'): string => encodeCursor([server, step, '', ''])
  if (tenant !== undefined && key !== undefined) {
    return { entries: after === undefined ? [{ id: { tenant, key }, cursor: start(0) }] : [], next: undefined }
  }
  const [server, step, earlierEnd, last] = decodeCursor<ScanCursor>(after ?? start(0), 0, '', '', '')
  const masters = link.servers().filter(({ master }) => master)
  const master = masters[server]
  if (!master) return { entries: [], next: undefined }
  const count = key === undefined ? '400' : '10000'
  const [reached, found] = await master.send<[Buffer, Buffer[]]>([
    'SCAN',
    step,
    'MATCH',
    rowPattern(query),
    'COUNT',
    count,
  ])
  const end = `${reached}`
  // A repeated step that covers other ground is given whole: a key may then come twice, but none is left out.
  const names = found.map((name) => name.toString('hex')).filter((name) => end !== earlierEnd || name > last)
  const entries = names
    .sort()
    .slice(0, limit)
    .map((name) => ({ id: idIn(Buffer.from(name, 'hex')), cursor: encodeCursor([server, step, end, name]) }))
  if (names.length > limit) return { entries, next: entries.at(-1)?.cursor }
  if (end !== '0') return { entries, next: start(server, end) }
  return { entries, next: server + 1 < masters.length ? start(server + 1) : undefined }
}
