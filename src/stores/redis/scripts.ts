/** The Lua that works on the layout. Each script runs as one atomic, durable step. */
import { hash } from 'node:crypto'
import { messageOf } from '../../core/events.js'
import { MOST_BYTES } from '../kit/index.js'
import type { Command, Link } from './link.js'

export interface Script {
  readonly source: string
  readonly sha: string
}

export async function evaluate<Reply>(link: Link, script: Script, keys: Command, args: Command): Promise<Reply> {
  const send = link.to(keys[0] ?? '')
  const rest = [`${keys.length}`, ...keys, ...args]
  try {
    return await send(['EVALSHA', script.sha, ...rest])
  } catch (error) {
    if (!messageOf(error).startsWith('NOSCRIPT')) throw error
    return send(['EVAL', script.source, ...rest])
  }
}

const script = (source: string): Script => ({ source, sha: hash('sha1', source) })

const NOW = `
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)`

export const KINDS = { read: 0, insert: 1, swap: 2, condition: 3 }

/**
 * Applies a packed batch, whose conditions come first, and returns nil if one fails. `batch.ts` has the formats.
 * If WAIT will follow, the second argument names an index to touch.
 */
export const APPLY = script(`${NOW}
local call, batch = redis.call, ARGV[1]
local answers, at, size = { struct.pack('>I6', now) }, 1, 0
while at <= #batch do
  local kind, expected, revision, open, claimedAt, lifetime, delay, queueLength, nameLength, bodyLength, queueAt =
    struct.unpack('>BI6I6BI6I6I6BI2I4', batch, at)
  local nameAt = queueAt + queueLength
  local name = batch:sub(nameAt, nameAt + nameLength - 1)
  at = nameAt + nameLength + bodyLength
  local dueName = 'unavez:due:' .. name:sub(8)
  local old, oldDue = unpack(call('MGET', name, dueName))
  local oldRevision = old and #old >= 6 and struct.unpack('>I6', old)

  if kind == ${KINDS.condition} then
    if not oldRevision or oldRevision < expected or oldRevision > revision then return false end
  elseif (kind == ${KINDS.insert} and not old) or (kind == ${KINDS.swap} and oldRevision == expected) then
    if claimedAt == 0 then claimedAt = now end
    local head = struct.pack('>I6BI6I6I6', revision, open, claimedAt, now, claimedAt + lifetime)
    local index = name:match('^[^}]*}')
    call('SET', name, head .. batch:sub(nameAt + nameLength, at - 1))
    call('ZADD', index .. 'expiry', string.format('%d', claimedAt + lifetime), name:sub(#index + 1))

    local openBefore = old and old:byte(7) == 1 and old:sub(8, 13)
    local openAfter = open == 1 and head:sub(8, 13)
    if openBefore and openBefore ~= openAfter then call('ZREM', index, openBefore .. name) end
    if openAfter then call('ZADD', index, '0', openAfter .. name) end

    if oldDue then call('ZREM', index .. 'due', oldDue .. name) end
    if queueLength > 0 then
      local due = batch:sub(queueAt, nameAt - 1) .. struct.pack('>I6', now + delay)
      call('SET', dueName, due)
      call('ZADD', index .. 'due', '0', due .. name)
    elseif oldDue then
      call('DEL', dueName)
    end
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

/** The entries of each index that follow a position. Given a queue, they are only those of it that are due. */
export const RANGE = script(`${NOW}
local queue, after, most = ARGV[1], ARGV[2], ARGV[3]
local last = queue == '' and '+' or '(' .. queue .. struct.pack('>I6', now + 1)
local parts = {}
for _, index in ipairs(KEYS) do
  local part = redis.call('ZRANGEBYLEX', index, '(' .. queue .. after, last, 'LIMIT', '0', most)
  if #part > 0 then parts[#parts + 1] = part end
end
return parts`)

/** Deletes expired rows from the buckets whose open indexes it is given, up to a limit, and returns how many. */
export const PURGE = script(`
local call, left, untilTime = redis.call, tonumber(ARGV[1]), ARGV[2]
for _, index in ipairs(KEYS) do
  for _, member in ipairs(call('ZRANGEBYSCORE', index .. 'expiry', '-inf', untilTime, 'LIMIT', 0, left)) do
    local name = index .. member
    local head = call('GETRANGE', name, 0, 24)
    local expiresAt = #head == 25 and struct.unpack('>I6', head, 20) or 0
    if expiresAt > tonumber(untilTime) then
      -- A process of version 0.1.0 has rewritten the row, and it knows nothing of this index.
      call('ZADD', index .. 'expiry', string.format('%d', expiresAt), member)
    else
      local dueName = 'unavez:due:' .. name:sub(8)
      local due = call('GET', dueName)
      if due then call('ZREM', index .. 'due', due .. name) end
      if head:byte(7) == 1 then call('ZREM', index, head:sub(8, 13) .. name) end
      call('DEL', name, dueName)
      call('ZREM', index .. 'expiry', member)
      left = left - 1
    end
  end
  if left == 0 then break end
end
return ARGV[1] - left`)

/** Takes the TTL off rows that version 0.1.0 wrote, puts them in the expiry index, and returns how many had one. */
export const KEEP = script(`
local kept = 0
for _, name in ipairs(KEYS) do
  local head = redis.call('GETRANGE', name, 0, 24)
  if #head == 25 and redis.call('PTTL', name) >= 0 then
    local index = name:match('^[^}]*}')
    redis.call('ZADD', index .. 'expiry', string.format('%d', struct.unpack('>I6', head, 20)), name:sub(#index + 1))
    kept = kept + redis.call('PERSIST', name)
  end
end
return kept`)

/** Drops the oldest entries of open indexes whose rows went by their TTL. */
export const PRUNE = script(`
for _, index in ipairs(KEYS) do
  for _, entry in ipairs(redis.call('ZRANGE', index, 0, 99)) do
    if redis.call('EXISTS', entry:sub(7)) == 0 then redis.call('ZREM', index, entry) end
  end
end`)
