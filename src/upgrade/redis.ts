/**
 * Redis layouts 1 and 2. In layout 1, of version 0.1.0, each row had a TTL, and the store had no identity. In both, a
 * bucket's open index had the bucket's bare name.
 *
 * A process of 0.1.0 checks nothing before it writes, but each of its claims adds to that index. So a string takes the
 * index's place, and every claim fails. Redis undoes nothing, so the row is written, and that process then releases it.
 */
import type { Driver } from '../stores/kit/driver.js'
import { assertMayUpgrade, type OpenOptions } from '../stores/kit/opening.js'
import { createIdentity } from '../stores/kit/state.js'
import { bucketGroups, OPEN_INDEX, rowName, SCHEMA_KEY, SCHEMA_VERSION } from '../stores/redis/layout.js'
import { EXPIRY, evaluate, script } from '../stores/redis/scripts.js'
import type { Session } from '../stores/redis/session.js'
import { migrateStore } from './migration.js'

/** It exists while rows with a TTL may be left. Version 0.2.0 kept it for a week. */
const HAS_TTLS_KEY = 'unavez:upgraded'

const MOVE_OPEN_INDEX = script(`
local old, new = KEYS[1], KEYS[1] .. '${OPEN_INDEX}'
if redis.call('TYPE', old).ok == 'zset' then redis.call('ZUNIONSTORE', new, 2, new, old) end
redis.call('SET', old, 'This keeps unavez 0.1.0 from starting work')`)

/** Takes the TTL off rows, and lists the closed ones for the purge. */
const REMOVE_TTLS = script(`${EXPIRY}
for _, name in ipairs(KEYS) do
  local head = redis.call('GETRANGE', name, 0, 24)
  if #head == 25 and redis.call('PERSIST', name) == 1 and not isOpen(head) then
    listForExpiry(name:match('^[^}]*}'), name, (expiryOf(head)))
  end
end`)

/** Drops some entries of an open index whose rows went by their TTL, or were closed by 0.1.0. Gives the next cursor. */
const PRUNE = script(`${EXPIRY}
local index = KEYS[1] .. '${OPEN_INDEX}'
local page = redis.call('ZSCAN', index, ARGV[1], 'COUNT', 500)
for at = 1, #page[2], 2 do
  local entry = page[2][at]
  local head = redis.call('GETRANGE', entry:sub(7), 0, 24)
  if #head < 25 or not isOpen(head) then redis.call('ZREM', index, entry) end
end
return page[1]`)

/** `version` is the layout that was found, or 0 for a store whose version went in a flush. */
export async function upgradeRedis(
  session: Session,
  driver: Driver,
  version: number,
  options: OpenOptions,
): Promise<void> {
  const isSharded = driver.partitions !== undefined
  const buckets = bucketGroups(false).flat()
  const moveOpenIndexes = (): Promise<unknown> =>
    session.use((link) => Promise.all(buckets.map((bucket) => evaluate(link, MOVE_OPEN_INDEX, [bucket], []))))
  if (version === 1 || version === 2) assertMayUpgrade(options)
  if (version === 1) {
    await session.command('SET', HAS_TTLS_KEY, '1', 'NX')
    await createIdentity(driver, { isUpgrading: true })
  }
  await migrateStore(driver, options, {
    cursorsLast: false,
    // Any earlier, a process of 0.2.0 would write rows that its failing script then left out of the indexes.
    async afterFence() {
      await moveOpenIndexes()
      await session.command('SET', SCHEMA_KEY, `${SCHEMA_VERSION}`)
      return (await session.command('EXISTS', HAS_TTLS_KEY)) === 1
    },
    async beforeRewrite(rows) {
      const names = rows.map(rowName)
      const groups = isSharded ? names.map((name) => [name]) : [names]
      await session.use((link) => Promise.all(groups.map((group) => evaluate(link, REMOVE_TTLS, group, []))))
    },
    async afterPass() {
      for (const bucket of buckets) {
        let cursor = '0'
        do cursor = `${await session.use((link) => evaluate<Buffer>(link, PRUNE, [bucket], [cursor]))}`
        while (cursor !== '0')
      }
      await session.command('DEL', HAS_TTLS_KEY)
    },
  })
  // A store that has lost its state rows had no migration, and may still have keys.
  if (version === 2) await moveOpenIndexes()
}
