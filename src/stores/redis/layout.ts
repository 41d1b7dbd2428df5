/**
 * How rows lie in Redis. Each belongs to one of 128 buckets, whose hash tag spreads them over a cluster and keeps a
 * row in the same slot as its bucket's index of open rows.
 *
 *     row     unavez:{bucket}tenant NUL key  →  revision 6 | open 1 | claimedAt 6 | writtenAt 6 | expiresAt 6 | body
 *     index   unavez:{bucket}                →  a sorted set, all scores 0, of  claimedAt 6 | the row's name
 */
import { hash } from 'node:crypto'
import { crc32 } from 'node:zlib'
import { type KeyId, nameOf, type Row, type WriteResult } from '../../core/storage/store.js'
import { type Call, LATER, MOST_BYTES } from '../kit/batcher.js'
import { packKey, unpackKey } from '../kit/packed-key.js'

export const BUCKETS = 128
export const SCHEMA_KEY = 'unavez:schema'
export const SCHEMA_VERSION = 1

export function bucketOf(id: KeyId): number {
  return crc32(nameOf(id)) % BUCKETS
}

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

function rowIn(id: KeyId, value: Buffer): Row {
  // Padded, so that a damaged value is still a row, which fails its checksum.
  const head = value.length < 25 ? Buffer.alloc(25) : value
  return {
    tenant: id.tenant,
    key: id.key,
    revision: head.readUIntBE(0, 6),
    open: head[6] === 1,
    claimedAt: head.readUIntBE(7, 6),
    writtenAt: head.readUIntBE(13, 6),
    expiresAt: head.readUIntBE(19, 6),
    body: value.subarray(25),
  }
}

const KINDS = { read: 0, insert: 1, swap: 2 }
const HEAD = 32

/**
 * A batch as one argument, since the driver's cost is per argument. Each call is
 * `kind 1 | expected 6 | revision 6 | open 1 | claimedAt 6, or 0 for now | lifetime 6 | 2 lengths: 2, 4 | name | body`.
 */
export function packCalls(calls: readonly Call[], names: readonly Buffer[]): Buffer {
  const packed = Buffer.alloc(
    calls.reduce((size, { write }, index) => size + HEAD + (names[index]?.length ?? 0) + (write?.body.length ?? 0), 0),
  )
  let at = 0
  calls.forEach(({ write, expected }, index) => {
    const name = names[index] as Buffer
    packed.writeUInt16BE(name.length, at + 26)
    packed.set(name, at + HEAD)
    if (write) {
      packed[at] = expected === undefined ? KINDS.insert : KINDS.swap
      packed.writeUIntBE(expected ?? 0, at + 1, 6)
      packed.writeUIntBE(write.revision, at + 7, 6)
      packed[at + 13] = +write.open
      packed.writeUIntBE(write.claimedAt ?? 0, at + 14, 6)
      packed.writeUIntBE(write.lifetime, at + 20, 6)
      packed.writeUInt32BE(write.body.length, at + 28)
      packed.set(write.body, at + HEAD + name.length)
    }
    at += HEAD + name.length + (write?.body.length ?? 0)
  })
  return packed
}

/** `now 6`, then for each call `W` (written), `N` (no row), `L` (later), or `R | length 4 | the row that is there`. */
export function unpackAnswers(calls: readonly Call[], packed: Buffer): (WriteResult | typeof LATER)[] {
  const now = packed.readUIntBE(0, 6)
  let at = 6
  return calls.map(({ id }) => {
    const kind = String.fromCharCode(packed.readUInt8(at++))
    if (kind === 'L') return LATER
    if (kind !== 'R') return kind === 'W' ? { written: true, now } : { written: false, now, row: undefined }
    const start = at + 4
    at = start + packed.readUInt32BE(at)
    return { written: false, now, row: rowIn(id, packed.subarray(start, at)) }
  })
}

export interface Script {
  readonly source: string
  readonly sha: string
}

const script = (source: string): Script => ({ source, sha: hash('sha1', source) })

/** Applies packed calls. If WAIT will follow, the second argument names an index to touch. */
export const APPLY = script(`
local call, calls, time = redis.call, ARGV[1], redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local answers, at, size = { struct.pack('>I6', now) }, 1, 0
while at <= #calls do
  local kind, expected, revision, open, claimedAt, lifetime, nameLength, bodyLength, from = struct.unpack('>Bc6c6BI6I6I2I4', calls, at)
  local name = calls:sub(from, from + nameLength - 1)
  at = from + nameLength + bodyLength
  local old = call('GET', name)
  if (kind == ${KINDS.insert} and not old) or (kind == ${KINDS.swap} and old and old:sub(1, 6) == expected) then
    if claimedAt == 0 then claimedAt = now end
    local head = struct.pack('>c6BI6I6I6', revision, open, claimedAt, now, claimedAt + lifetime)
    call('SET', name, head .. calls:sub(from + nameLength, at - 1), 'PXAT', string.format('%d', claimedAt + lifetime))
    local before = old and old:byte(7) == 1 and old:sub(8, 13)
    local after = open == 1 and head:sub(8, 13)
    local index = name:match('^[^}]*}')
    if before and before ~= after then call('ZREM', index, before .. name) end
    if after then call('ZADD', index, '0', after .. name) end
    answers[#answers + 1] = 'W'
  elseif old and size > ${MOST_BYTES} then
    answers[#answers + 1] = 'L'
  elseif old then
    size = size + #old
    answers[#answers + 1] = struct.pack('>c1I4', 'R', #old)
    answers[#answers + 1] = old
  else
    answers[#answers + 1] = 'N'
  end
end
if ARGV[2] then
  -- WAIT covers only this connection's writes, and what was read here must have reached the replicas too.
  call('ZADD', ARGV[2], '0', '')
  call('ZREM', ARGV[2], '')
end
return table.concat(answers)`)

/**
 * Redis expires the rows itself, and this drops the index entries that they leave behind. The rows are among its
 * keys, so that a cluster does not take one that is moving to another node for gone.
 */
export const PRUNE = script(`
local pruned = 0
for i, entry in ipairs(ARGV) do
  if redis.call('GETRANGE', KEYS[i + 1], 6, 12) ~= '\\1' .. entry:sub(1, 6) then
    pruned = pruned + redis.call('ZREM', KEYS[1], entry)
  end
end
return pruned`)
