/**
 * How rows lie in Redis. Each belongs to one of 128 buckets, whose hash tag spreads them over a cluster and keeps a
 * row in the same slot as its bucket's indexes. The numbers are lengths in bytes.
 *
 *     row           unavez:{bucket}tenant NUL key      revision 6 | flags 1 | claimedAt 6 | writtenAt 6 | expiresAt 6 | body | look-ups, 4 each
 *     open index    unavez:{bucket}open                a sorted set, all scores 0, of  claimedAt 6 | the row's name
 *     expiry index  unavez:{bucket}expiry              a sorted set of the names of expiry lists, scored by their time
 *     expiry list   unavez:{bucket}expiry TIME         a list of  tenant NUL key,  for closed rows that expire by that time
 *     due index     unavez:{bucket}due                 a sorted set, all scores 0, of  queue 16 | dueAt 6 | the row's name
 *     due entry     unavez:due:{bucket}tenant NUL key  queue 16 | dueAt 6,  for a row that is in a queue
 *     held index    unavez:{bucket}held                as the open index, for the open rows that have a tally
 *     tally index   unavez:{bucket}tally               a sorted set, all scores 0, of  tally NUL | claimedAt 6 | the row's name
 *     tally entry   unavez:tally:{bucket}tenant NUL key   the tally of a row that has one
 *     look-up index unavez:{bucket}lookup N            a sorted set, all scores 0, of  look-up 4 | }tenant NUL key
 *
 * The two low bits of `flags` are 0, 1 for a row in the open index, or 2 for one in the held index. The others count its
 * look-ups, up to 63. From that many on, the row ends with their count, in 4 bytes more. N is a look-up's last byte, because Redis keeps a small sorted set in a quarter of the room.
 * No row has a TTL, since Redis would then delete it by a clock that nobody has checked.
 */
import { crc32 } from 'node:zlib'
import { nameOf } from '../../engine/storage/store.js'
import { type KeyId, packKey, type Row, unpackKey } from '../kit/index.js'

export const BUCKETS = 128
export const SCHEMA_KEY = 'unavez:schema'
export const SCHEMA_VERSION = 3
export const OPEN_INDEX = 'open'
export const MANY_LOOKUPS = 63

/** The buckets that one script may work on: all of them on a single server, and each by itself on a sharded one. */
export function bucketGroups(isSharded: boolean): string[][] {
  const indexes = Array.from({ length: BUCKETS }, (_, bucket) => indexName(bucket))
  return isSharded ? indexes.map((index) => [index]) : [indexes]
}

export function bucketOf(id: KeyId): number {
  return crc32(nameOf(id)) % BUCKETS
}

/** What the names of a bucket's rows and indexes start with. */
export function indexName(bucket: number): string {
  return `unavez:{${bucket}}`
}

export function rowName(id: KeyId): Buffer {
  return Buffer.concat([Buffer.from(`${indexName(bucketOf(id))}${id.tenant}\0`), packKey(id.key)])
}

export function idIn(name: Buffer): KeyId {
  const split = name.indexOf(0)
  return { tenant: name.toString('utf8', name.indexOf('}') + 1, split), key: unpackKey(name.subarray(split + 1)) }
}

/** A SCAN pattern for the rows of a tenant, of a key, or all. */
export function rowPattern({ tenant, key }: Partial<Record<keyof KeyId, string | undefined>>): Buffer {
  const literal = (bytes: Buffer): string => bytes.toString('latin1').replace(/[*?[\]\\]/g, '\\$&')
  const ofTenant = tenant === undefined ? '*' : literal(Buffer.from(tenant))
  return Buffer.from(`unavez:{*}${ofTenant}\0${key === undefined ? '*' : literal(packKey(key))}`, 'latin1')
}

export function rowIn(id: KeyId, value: Buffer): Row {
  // Padded, so that a damaged value is still a row, which fails its checksum.
  const head = value.length < 25 ? Buffer.alloc(25) : value
  const flags = head.readUInt8(6)
  const numbers = flags >> 2 < MANY_LOOKUPS ? flags >> 2 : value.readUInt32BE(value.length - 4) + 1
  return {
    tenant: id.tenant,
    key: id.key,
    revision: head.readUIntBE(0, 6),
    open: (flags & 3) !== 0,
    claimedAt: head.readUIntBE(7, 6),
    writtenAt: head.readUIntBE(13, 6),
    expiresAt: head.readUIntBE(19, 6),
    body: value.subarray(25, Math.max(value.length - 4 * numbers, 0)),
  }
}
