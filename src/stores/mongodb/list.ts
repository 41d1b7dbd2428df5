import type { Document } from 'mongodb'
import { lookupsIn } from '../../engine/storage/store.js'
import {
  MOST_SCANNED,
  packQueue,
  pageOf,
  positionOf,
  type RowPage,
  type RowQuery,
  type TallyCount,
  wholeRow,
} from '../kit/index.js'
import { glimpseOf, idOf, type Keys } from './keys.js'

/** Each order is that of an index. The hints keep a planner from walking the whole collection for its order's sake. */
export async function list(keys: Keys, query: RowQuery): Promise<RowPage> {
  const { open, untallied, due, tenant, key, keysOnly, after, limit } = query
  const lookups = lookupsIn(query)
  const now = await keys.now()
  const time = due !== undefined ? 'dueAt' : open ? 'claimedAt' : undefined
  const hint = due !== undefined ? 'due' : open ? 'open' : lookups ? 'lookups' : '_id_'
  const all: Document[] = [{}]
  if (due !== undefined) all.push({ dueQueue: packQueue(due), dueAt: { $lte: now } })
  if (open) all.push({ standing: { $in: untallied ? [0] : [0, 1] } })
  if (lookups) all.push({ lookups: { $in: lookups } })
  if (key !== undefined) all.push({ _id: { $gt: `${key}\0`, $lt: `${key}\x01` } })
  if (tenant !== undefined) all.push({ _id: { $regex: `\\x00${tenant.replace(/[^\w\P{ASCII}]/gu, '\\$&')}\\z` } })
  if (keysOnly) all.push({ _id: { $regex: '\\x00[^\\x01]' } })
  if (after !== undefined) {
    const from = positionOf(after)
    const past = { _id: { $gt: idOf(from) } }
    all.push(time ? { [time]: { $gte: from.at }, $or: [{ [time]: { $gt: from.at } }, past] } : past)
  }
  const rest = { _id: { $gt: after === undefined ? '' : idOf(positionOf(after)) } }
  const last =
    tenant !== undefined && key === undefined && !open
      ? await keys.collection.findOne(rest, { hint, sort: ['_id'], skip: MOST_SCANNED, projection: { _id: 1 } })
      : null
  if (last) all.push({ _id: { $lte: last._id } })
  const sort = time ? [time, '_id'] : ['_id']
  const found = await keys.inOrder((options) =>
    keys.collection.find({ $and: all }, { ...options, hint, sort, limit }).toArray(),
  )
  const listed = found.map((one) => ({ row: wholeRow(glimpseOf(one)), at: one[time ?? 'claimedAt'] ?? 0 }))
  return pageOf(now, listed, limit, last ? glimpseOf(last) : undefined)
}

export function countTallies(keys: Keys, times: readonly number[]): Promise<TallyCount[]> {
  const sums = times.map((time, index) => [`by${index}`, { $sum: { $toInt: { $lte: ['$claimedAt', time] } } }])
  const pipeline = [
    { $match: { tally: { $gte: '' } } },
    { $group: { _id: '$tally', count: { $sum: 1 }, oldestClaim: { $min: '$claimedAt' }, ...Object.fromEntries(sums) } },
    { $project: { _id: 0, tally: '$_id', count: 1, oldestClaim: 1, claimedBy: sums.map(([name]) => `$${name}`) } },
  ]
  return keys.inOrder((options) => keys.collection.aggregate<TallyCount>(pipeline, options).toArray())
}

/** Each delete names its key, so it goes to the one shard that owns it, and never counts an orphaned copy. */
export async function purge(keys: Keys, limit: number, until: number): Promise<number> {
  const expired = { expiresAt: { $lte: until }, standing: { $exists: false } }
  const found = await keys.inOrder((options) =>
    keys.collection.find(expired, { ...options, limit, projection: { _id: 1 } }).toArray(),
  )
  if (found.length === 0) return 0
  return (await keys.bulkWrite(found.map(({ _id }) => ({ delete: 0, filter: { _id, ...expired } })))).filter(Boolean)
    .length
}
