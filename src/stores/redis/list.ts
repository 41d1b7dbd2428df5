import { isNoteTenant } from '../../engine/storage/notes.js'
import { lookupsIn } from '../../engine/storage/store.js'
import {
  decodeCursor,
  encodeCursor,
  type KeyId,
  packQueue,
  type Row,
  type RowPage,
  type RowQuery,
  type TallyCount,
} from '../kit/index.js'
import { readRows } from './batch.js'
import { BUCKETS, bucketGroups, idIn, OPEN_INDEX, rowPattern } from './layout.js'
import type { Link } from './link.js'
import { COUNT, evaluate, RANGE } from './scripts.js'

/** A row's name, and how to resume after it. */
interface Entry {
  readonly id: KeyId
  readonly cursor: string
  /** From the index: the time of the claim, or the due time. */
  readonly at?: number | undefined
}

interface Names {
  readonly entries: readonly Entry[]
  readonly next: string | undefined
}

export async function listRows(link: Link, query: RowQuery): Promise<RowPage> {
  const names = await namesFor(link, query)
  const wanted = names.entries.filter(
    ({ id }) =>
      id.tenant === (query.tenant ?? id.tenant) &&
      id.key === (query.key ?? id.key) &&
      !(query.keysOnly && isNoteTenant(id.tenant)),
  )
  const { now, rows: found } = await readRows(
    link,
    wanted.map(({ id }) => id),
  )
  // A row may have been closed, or claimed again, since the open index was read.
  const stillBelongs = (row: Row, { at }: Entry): boolean => !query.open || (row.open && row.claimedAt === at)
  const rows = wanted.flatMap((entry, index) => {
    const row = found[index]
    return row && stillBelongs(row, entry) ? [{ ...row, at: entry.at, cursor: entry.cursor }] : []
  })
  return { now, rows, next: names.next }
}

/** One script counts no more tallies than this, so that it does not hold the server. */
const TALLIES_AT_ONCE = 50

/** Each bucket gives its own counts. */
export async function countTallies(link: Link, times: readonly number[]): Promise<TallyCount[]> {
  async function countIn(index: string, after: string): Promise<TallyCount[]> {
    const args = [after, `${TALLIES_AT_ONCE}`, ...times.map(String)]
    const found = await evaluate<[Buffer, number, number, ...number[]][]>(link, COUNT, [`${index}tally`], args)
    const counts = found.map(([tally, count, oldestClaim, ...claimedBy]) => ({
      tally: `${tally}`,
      count,
      oldestClaim,
      claimedBy,
    }))
    const last = counts[TALLIES_AT_ONCE - 1]
    return last ? [...counts, ...(await countIn(index, last.tally))] : counts
  }
  return (
    await Promise.all(
      bucketGroups(false)
        .flat()
        .map((index) => countIn(index, '')),
    )
  ).flat()
}

/** The entries that start with `prefix`, in each bucket's indexes whose names have these endings. */
interface Range {
  readonly endings: readonly string[]
  readonly prefix: Buffer
  /** Whether a time stands between the prefix and the row's name. */
  readonly hasTime: boolean
}

function namesFor(link: Link, query: RowQuery): Promise<Names> {
  const [range, lookups] = [rangeOf(query), lookupsIn(query)]
  if (range) return fromIndexes(link, range, query)
  return lookups ? fromLookups(link, lookups, query) : fromScan(link, query)
}

function rangeOf({ open, untallied, due }: RowQuery): Range | undefined {
  if (due !== undefined) return { endings: ['due'], prefix: packQueue(due), hasTime: true }
  if (!open) return undefined
  return { endings: untallied ? [OPEN_INDEX] : [OPEN_INDEX, 'held'], prefix: Buffer.alloc(0), hasTime: true }
}

/** Each look-up is a script over every bucket, and payments wait behind those that are sent together. */
const LOOKUPS_AT_ONCE = 16

/** The rows of one look-up after another's. A cursor has a look-up's place in the list, and a cursor within it. */
async function fromLookups(link: Link, lookups: readonly number[], { after, limit }: RowQuery): Promise<Names> {
  const [first, within] = after === undefined ? [0, ''] : decodeCursor<[number, string]>(after, 0, '')
  const end = first + LOOKUPS_AT_ONCE
  const pages = await Promise.all(
    lookups
      .slice(first, end)
      .map((lookup, at) => fromIndexes(link, rangeUnder(lookup), { limit, after: (at === 0 && within) || undefined })),
  )
  const entries: Entry[] = []
  for (const [at, page] of pages.entries()) {
    entries.push(...page.entries.map(({ id, cursor }) => ({ id, cursor: encodeCursor([first + at, cursor]) })))
    if (page.next === undefined && entries.length <= limit) continue
    entries.splice(limit)
    return { entries, next: entries.at(-1)?.cursor }
  }
  return { entries, next: end < lookups.length ? encodeCursor([end, '']) : undefined }
}

function rangeUnder(lookup: number): Range {
  const prefix = Buffer.alloc(4)
  prefix.writeUInt32BE(lookup)
  return { endings: [`lookup ${prefix[3]}`], prefix, hasTime: false }
}

/** Merges a little of every bucket's indexes. */
async function fromIndexes(link: Link, { endings, prefix, hasTime }: Range, query: RowQuery): Promise<Names> {
  const { due, after, limit } = query
  const [last] = after === undefined ? [''] : decodeCursor<[string]>(after, '')
  const share = 2 * Math.ceil(limit / BUCKETS) + 6
  const groups = await Promise.all(
    bucketGroups(link.isSharded).map((indexes) => {
      const keys = indexes.flatMap((index) => endings.map((ending) => index + ending))
      return evaluate<Buffer[][]>(link, RANGE, keys, [
        prefix,
        Buffer.from(last, 'hex'),
        `${share}`,
        `${due !== undefined}`,
      ])
    }),
  )
  const parts = groups.flat().map((part) => part.map((member) => member.subarray(prefix.length)))
  // Past the end of a bucket that has more, the merged order may have gaps.
  const [horizon] = parts.flatMap((part) => part.slice(share - 1)).sort(Buffer.compare)
  const sure = parts.flat().filter((member) => !horizon || member.compare(horizon) <= 0)
  const entries = sure
    .sort(Buffer.compare)
    .slice(0, limit)
    .map((member) => ({
      id: idIn(hasTime ? member.subarray(6) : member),
      at: hasTime ? member.readUIntBE(0, 6) : undefined,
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
  if (!/^\d+$/.test(step)) throw new RangeError('after is not the cursor of an earlier page')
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
