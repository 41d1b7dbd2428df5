/** The Lua that works on the layout. Each script runs as one atomic, durable step. */
import { hash } from 'node:crypto'
import { messageOf } from '../../engine/events.js'
import { MOST_BYTES } from '../kit/index.js'
import { MANY_LOOKUPS, OPEN_INDEX } from './layout.js'
import type { Command, Link } from './link.js'

interface Script {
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

export const script = (source: string): Script => ({ source, sha: hash('sha1', source) })

const NOW = `
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)`

/**
 * A closed row is listed under its expiry, rounded up by less than 1% of its lifetime. A list takes about 25 bytes for
 * a row, and a sorted set over 100. An open row never expires, and is in no list.
 */
export const EXPIRY = `
local function isOpen(head) return head:byte(7) % 4 > 0 end
local function expiryOf(head)
  local claimedAt, _, expiresAt = struct.unpack('>I6I6I6', head, 8)
  local _, exponent = math.frexp(expiresAt - claimedAt)
  local step = 2 ^ math.max(exponent - 8, 0)
  return math.ceil(expiresAt / step) * step, expiresAt
end
local function expiryList(index, time)
  return string.format('%sexpiry %d', index, time)
end
local function listForExpiry(index, name, time)
  local list = expiryList(index, time)
  if redis.call('RPUSH', list, name:sub(#index + 1)) == 1 then redis.call('ZADD', index .. 'expiry', time, list) end
end`

/** Takes a row that has a tally out of the two indexes that it is in. */
const UNTALLY = `
local function untally(index, name, head)
  local entry = head:sub(8, 13) .. name
  local tally = redis.call('GETDEL', 'unavez:tally:' .. name:sub(8))
  redis.call('ZREM', index .. 'held', entry)
  if tally then redis.call('ZREM', index .. 'tally', tally .. '\\0' .. entry) end
end`

/** The look-ups at the end of a row, and what moves the row between their indexes. It writes only the difference. */
const LOOKUPS = `
local function lookupsIn(bytes, last, flags)
  local length = flags - flags % 4
  if length == ${4 * MANY_LOOKUPS} then length, last = 4 * struct.unpack('>I4', bytes, last - 3), last - 4 end
  return bytes:sub(last + 1 - length, last)
end
local function refile(index, name, before, after)
  local row, stale = name:sub(#index), {}
  for at = 1, #before, 4 do stale[before:sub(at, at + 3)] = true end
  for at = 1, #after, 4 do
    local lookup = after:sub(at, at + 3)
    if stale[lookup] then stale[lookup] = nil else redis.call('ZADD', index .. 'lookup ' .. lookup:byte(4), '0', lookup .. row) end
  end
  for lookup in pairs(stale) do redis.call('ZREM', index .. 'lookup ' .. lookup:byte(4), lookup .. row) end
end`

export const KINDS = { read: 0, insert: 1, swap: 2, condition: 3, witness: 4 }

/**
 * Applies a packed batch, whose conditions come first, and returns nil if one fails. `batch.ts` has the formats.
 * If WAIT will follow, the second argument names an index to touch.
 */
export const APPLY = script(`${NOW}${EXPIRY}${UNTALLY}${LOOKUPS}
local call, batch = redis.call, ARGV[1]
local answers, at, size, wrote = { struct.pack('>I6', now) }, 1, 0, false
while at <= #batch do
  local kind, expected, revision, flags, claimedAt, writtenAt, lifetime, delay, queueLength, tallyLength, nameLength, bodyLength, queueAt =
    struct.unpack('>BI6I6BI6I6I6I6BI2I2I4', batch, at)
  local tallyAt = queueAt + queueLength
  local nameAt = tallyAt + tallyLength
  local name = batch:sub(nameAt, nameAt + nameLength - 1)
  at = nameAt + nameLength + bodyLength
  local old, oldDue
  if kind == ${KINDS.swap} then
    old, oldDue = unpack(call('MGET', name, 'unavez:due:' .. name:sub(8)))
  else
    old = call('GET', name)
  end
  local oldRevision = old and #old >= 25 and struct.unpack('>I6', old)

  if kind == ${KINDS.condition} then
    if not oldRevision or oldRevision < expected or oldRevision > revision then return false end
  elseif kind == ${KINDS.witness} and oldRevision == expected and (wrote or #answers == 1) then
    call('SETRANGE', name, '0', struct.pack('>I6', revision))
    answers[#answers + 1] = 'W'
  elseif (kind == ${KINDS.insert} and not old) or (kind == ${KINDS.swap} and oldRevision == expected) then
    wrote = true
    if claimedAt == 0 then claimedAt = now end
    if writtenAt == 0 then writtenAt = now end
    local open, wasOpen = flags % 4, old and old:byte(7) % 4
    local head = struct.pack('>I6BI6I6I6', revision, flags, claimedAt, writtenAt, claimedAt + lifetime)
    local index = name:match('^[^}]*}')
    local recent = old and now - struct.unpack('>I6', old, 8) < 600000
    call('SET', name, head .. batch:sub(nameAt + nameLength, at - 1))

    local expiryBefore, expiryAfter = wasOpen == 0 and expiryOf(old), open == 0 and expiryOf(head)
    if expiryBefore ~= expiryAfter then
      -- LREM searches from the end, so it is quick only for a recent claim. The purge passes over other entries.
      if expiryBefore and recent then call('LREM', expiryList(index, expiryBefore), '-1', name:sub(#index + 1)) end
      if expiryAfter then listForExpiry(index, name, expiryAfter) end
    end

    local openBefore = wasOpen == 1 and old:sub(8, 13)
    local openAfter = open == 1 and head:sub(8, 13)
    if openBefore and openBefore ~= openAfter then call('ZREM', index .. '${OPEN_INDEX}', openBefore .. name) end
    if openAfter then call('ZADD', index .. '${OPEN_INDEX}', '0', openAfter .. name) end

    if wasOpen == 2 then untally(index, name, old) end
    if open == 2 then
      local tally, entry = batch:sub(tallyAt, nameAt - 1), head:sub(8, 13) .. name
      call('SET', 'unavez:tally:' .. name:sub(8), tally)
      call('ZADD', index .. 'held', '0', entry)
      call('ZADD', index .. 'tally', '0', tally .. '\\0' .. entry)
    end

    local lookupsBefore = old and lookupsIn(old, #old, old:byte(7)) or ''
    local lookupsAfter = lookupsIn(batch, at - 1, flags)
    if lookupsBefore ~= lookupsAfter then refile(index, name, lookupsBefore, lookupsAfter) end

    if oldDue then call('ZREM', index .. 'due', oldDue .. name) end
    if queueLength > 0 then
      local due = batch:sub(queueAt, tallyAt - 1) .. struct.pack('>I6', now + delay)
      call('SET', 'unavez:due:' .. name:sub(8), due)
      call('ZADD', index .. 'due', '0', due .. name)
    elseif oldDue then
      call('DEL', 'unavez:due:' .. name:sub(8))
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

/** The entries of each index that have a prefix, and follow a position. Of a queue, they are only those that are due. */
export const RANGE = script(`${NOW}
local prefix, after, most, isQueue = ARGV[1], ARGV[2], ARGV[3], ARGV[4] == 'true'
local last = '(' .. prefix .. (isQueue and struct.pack('>I6', now + 1) or '\\255')
local parts = {}
for _, index in ipairs(KEYS) do
  local part = redis.call('ZRANGEBYLEX', index, '(' .. prefix .. after, last, 'LIMIT', '0', most)
  if #part > 0 then parts[#parts + 1] = part end
end
return parts`)

/**
 * Counts the tallies of one index that follow the given one, up to a limit. The other arguments are times. For each
 * tally it gives its name, its count, its oldest claim, and the count of those claimed by each time.
 */
export const COUNT = script(`
local index, after, counts = KEYS[1], ARGV[1], {}
while #counts < tonumber(ARGV[2]) do
  local first = redis.call('ZRANGEBYLEX', index, '[' .. after .. '\\1', '+', 'LIMIT', '0', '1')[1]
  if not first then break end
  local tally, oldestClaim = struct.unpack('>sI6', first)
  local function countBelow(bound) return redis.call('ZLEXCOUNT', index, '[' .. first, '(' .. tally .. bound) end
  local count = { tally, countBelow('\\1'), oldestClaim }
  for i = 3, #ARGV do count[#count + 1] = countBelow(struct.pack('>BI6', 0, ARGV[i] + 1)) end
  counts[#counts + 1] = count
  after = tally
end
return counts`)

/**
 * Deletes expired closed rows from the buckets that it is given, up to a limit. It returns how many, and
 * then 1 if it stopped only to let other commands run.
 */
export const PURGE = script(`${EXPIRY}${LOOKUPS}
local call, limit, untilTime = redis.call, tonumber(ARGV[1]), tonumber(ARGV[2])
-- Entries whose rows are gone, open or not yet expired are work too, and one script must not hold the server for long.
local purged, steps = 0, 4 * limit + 1000

local function purge(index, name)
  local head = call('GETRANGE', name, 0, 24)
  if #head == 25 then
    -- A later write has listed it again, or will when it closes it.
    if isOpen(head) or select(2, expiryOf(head)) > untilTime then return end
    local flags = head:byte(7)
    if flags >= 4 then
      local tail = flags < ${4 * MANY_LOOKUPS} and call('GETRANGE', name, -flags, -1) or call('GET', name)
      refile(index, name, lookupsIn(tail, #tail, flags), '')
    end
  end
  local dueName = 'unavez:due:' .. name:sub(8)
  local due = call('GETDEL', dueName)
  if due then call('ZREM', index .. 'due', due .. name) end
  purged = purged + call('DEL', name)
end

for _, index in ipairs(KEYS) do
  for _, list in ipairs(call('ZRANGEBYSCORE', index .. 'expiry', '-inf', ARGV[2], 'LIMIT', 0, steps + 1)) do
    repeat
      if purged == limit then return { purged, 0 } end
      if steps == 0 then return { purged, 1 } end
      steps = steps - 1
      local member = call('LPOP', list)
      if member then purge(index, index .. member) end
    until not member
    call('ZREM', index .. 'expiry', list)
  end
end
return { purged, 0 }`)
