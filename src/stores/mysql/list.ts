import { lookupsIn } from '../../engine/storage/store.js'
import {
  MOST_SCANNED,
  packId,
  packQueue,
  pageOf,
  positionOf,
  type RowPage,
  type RowQuery,
  type TallyCount,
  unpackId,
  wholeRow,
} from '../kit/index.js'
import { COLUMNS, glimpseOf, hex, idOf, type KeyRow, NOW, type Query } from './keys.js'

/** Each source is read in the order of its index, which InnoDB ends with the primary key. */
export async function list(query: Query, asked: RowQuery): Promise<RowPage> {
  const { open, untallied, due, tenant, key, keysOnly, after, limit } = asked
  const now = Number((await query<{ now: number }>(`select ${NOW} as now`))[0]?.now)
  const time = due !== undefined ? 'due_at' : open ? 'claimed_at' : undefined
  const tenantOfRow = "substring_index(id, x'00', -1)"
  const filters = ['true']
  if (key !== undefined) {
    const least = packId({ key, tenant: '' })
    filters.push(`id > ${hex(least)} and id < ${hex(Buffer.concat([least, Buffer.of(0xff)]))}`)
  }
  if (tenant !== undefined) filters.push(`${tenantOfRow} = ${hex(Buffer.from(tenant))}`)
  if (keysOnly) filters.push(`${tenantOfRow} >= x'02'`)
  if (after !== undefined) {
    const from = positionOf(after)
    const past = `id > ${idOf(from)}`
    filters.push(time ? `(${time} > ${from.at} or ${time} = ${from.at} and ${past})` : past)
  }
  const rest = after === undefined ? "''" : idOf(positionOf(after))
  const [last] =
    tenant !== undefined && key === undefined && !open
      ? await query<KeyRow>(`select id from unavez_keys where id > ${rest} order by id limit 1 offset ${MOST_SCANNED}`)
      : []
  if (last) filters.push(`id <= ${hex(last.id)}`)
  const by = (index: string, condition: string): string => `unavez_keys force index (${index}) where ${condition}`
  let sources = [by('primary', 'true')]
  if (open) sources = (untallied ? [0] : [0, 1]).map((standing) => by('open', `standing = ${standing}`))
  if (due !== undefined) sources = [by('due', `due_queue = ${hex(packQueue(due))} and due_at <= ${now}`)]
  const lookups = lookupsIn(asked)
  const isFiled = lookups && `lookup in (${lookups.map(Number)})`
  if (isFiled) sources = [by('lookup', isFiled), `unavez_lookups force index (primary) where ${isFiled}`]
  const page = `order by ${time ? `${time}, id` : 'id'} limit ${+limit}`
  const ids = sources.map((source) => `(select id from ${source} and ${filters.join(' and ')} ${page})`)
  const found = await query<KeyRow>(
    `select straight_join ${COLUMNS}, due_at, body from (${ids.join(' union all ')}) found join unavez_keys using (id) ${page}`,
  )
  const listed = found.map((row) => ({ row: wholeRow(glimpseOf(row)), at: row[time ?? 'claimed_at'] ?? 0 }))
  return pageOf(now, listed, limit, last && unpackId(last.id))
}

export async function countTallies(query: Query, times: readonly number[]): Promise<TallyCount[]> {
  const claimedBy = times.map((time, index) => `, sum(claimed_at <= ${+time}) as by${index}`).join('')
  const rows = await query<Record<string, unknown>>(
    `select tally, count(*) as count, min(claimed_at) as oldest ${claimedBy}
     from unavez_keys force index (open) where standing = 1 group by tally`,
  )
  return rows.map((row) => ({
    tally: String(row.tally),
    count: Number(row.count),
    oldestClaim: Number(row.oldest),
    claimedBy: times.map((_, index) => Number(row[`by${index}`])),
  }))
}

/** The delete names its rows, so it locks them in the same order as a batch does. */
export async function purge(query: Query, limit: number, until: number): Promise<number> {
  const expired = `expires_at <= ${+until} and standing is null`
  const found = await query<KeyRow>(`select id from unavez_keys force index (expiry) where ${expired} limit ${+limit}`)
  if (found.length === 0) return 0
  await query(
    `delete unavez_keys, unavez_lookups from unavez_keys force index (primary) left join unavez_lookups using (id)
     where unavez_keys.id in (${found.map(({ id }) => hex(id))}) and ${expired}`,
  )
  return found.length
}
