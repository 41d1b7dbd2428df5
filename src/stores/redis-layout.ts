/**
 * How rows lie in Redis. Each belongs to one of 128 buckets, whose hash tag spreads them over a cluster and keeps a
 * row in the same slot as its bucket's index of open rows.
 *
 *     row     unavez:{bucket}tenant NUL key  →  revision 6 | open 1 | claimedAt 6 | writtenAt 6 | expiresAt 6 | body
 *     index   unavez:{bucket}                →  a sorted set, all scores 0, of  claimedAt 6 | the row's name
 */
import { hash } from 'node:crypto'
import { crc32 } from 'node:zlib'
import { type KeyId, nameOf, type Row } from '../core/store.js'
import type { Call } from './batcher.js'
import { packKey, unpackKey } from './packed-key.js'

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

export function rowIn(id: KeyId, value: Buffer): Row {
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

/** `kind 1 | expected 6 | revision 6 | open 1 | claimedAt 6, or 0 for now | lifetime 6 | body`; empty for a read. */
export function argumentOf({ write, expected }: Call): Buffer | string {
  if (!write) return ''
  const argument = Buffer.allocUnsafe(26 + write.body.length)
  argument[0] = expected === undefined ? 0 : 1
  argument.writeUIntBE(expected ?? 0, 1, 6)
  argument.writeUIntBE(write.revision, 7, 6)
  argument[13] = +write.open
  argument.writeUIntBE(write.claimedAt ?? 0, 14, 6)
  argument.writeUIntBE(write.lifetime, 20, 6)
  argument.set(write.body, 26)
  return argument
}

export interface Script {
  readonly source: string
  readonly sha: string
}

const script = (source: string): Script => ({ source, sha: hash('sha1', source) })

/** A batch of calls. Answers the time, then for each call 1 (written), 0 (no row) or the row that is there. */
export const APPLY = script(`
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local answers = { now }
for i, name in ipairs(KEYS) do
  local call = ARGV[i]
  local old = redis.call('GET', name)
  answers[i + 1] = old or 0
  if call ~= '' and (call:byte(1) == 1) == (old ~= false) and (not old or old:sub(1, 6) == call:sub(2, 7)) then
    local open, claimedAt, lifetime = struct.unpack('>BI6I6', call, 14)
    if claimedAt == 0 then claimedAt = now end
    local times = struct.pack('>I6I6I6', claimedAt, now, claimedAt + lifetime)
    redis.call('SET', name, call:sub(8, 14) .. times .. call:sub(27), 'PXAT', string.format('%d', claimedAt + lifetime))
    local before = old and old:byte(7) == 1 and old:sub(8, 13)
    local after = open == 1 and times:sub(1, 6)
    if before ~= after then
      local index = name:sub(1, (name:find('}', 1, true)))
      if before then redis.call('ZREM', index, before .. name) end
      if after then redis.call('ZADD', index, '0', after .. name) end
    end
    answers[i + 1] = 1
  end
end
if ARGV[#KEYS + 1] then
  -- WAIT covers only this connection's writes, and what was read here must have reached the replicas too.
  local index = KEYS[1]:sub(1, (KEYS[1]:find('}', 1, true)))
  redis.call('ZADD', index, '0', '')
  redis.call('ZREM', index, '')
end
return answers`)

/** Redis expires the rows itself. This drops the oldest index entries that they leave behind. */
export const PRUNE = script(`
local pruned = 0
for _, entry in ipairs(redis.call('ZRANGE', KEYS[1], 0, ARGV[1] - 1)) do
  if redis.call('GETRANGE', entry:sub(7), 6, 12) ~= '\\1' .. entry:sub(1, 6) then
    pruned = pruned + redis.call('ZREM', KEYS[1], entry)
  end
end
return pruned`)
