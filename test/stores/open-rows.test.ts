/** Earlier versions gave an open row the same expiry as any other, and filed it for the purge. */
import { expect, onTestFinished, test } from 'vitest'
import { cleanUp } from '../../harness/processes.js'
import { redis } from '../../harness/redis.js'
import { releasedVersion } from '../../harness/released.js'
import { isInstalled, STORE_KINDS, startServers } from '../../harness/stores.js'
import { rowName } from '../../src/stores/redis/layout.js'
import { silent } from '../support/http.js'
import { quickOn } from '../support/long.js'
import { opened, row } from '../support/stores.js'

for (const version of ['0.1.0', '0.2.0']) {
  for (const kind of STORE_KINDS) {
    test.skipIf(!isInstalled(kind))(
      `${kind}: an open row of ${version} outlasts its expiry, and is purged once it is closed`,
      quickOn(['sqlite'], kind),
      async () => {
        onTestFinished(cleanUp)
        const { url } = await startServers(kind)
        const { openStore } = await import(`${await releasedVersion(version)}/dist/index.js`)
        const old = await openStore(url, { create: true, logger: silent })
        // In Redis, 0.1.0 gave each row a TTL, which must not end before the upgrade.
        const lifetime = version === '0.1.0' && url.startsWith('redis:') ? 5000 : 0
        const [open, closed] = [row('open', { open: true, lifetime }), row('closed', { lifetime })]
        const { now: claimedAt } = await old.insert(open)
        await old.insert(closed)
        await old.close()

        const store = await opened(url)
        await expect.poll(() => store.purge(100)).toBe(1)
        expect((await store.get(closed)).row).toBeUndefined()
        expect((await store.list({ open: true, limit: 9 })).rows).toMatchObject([{ key: 'open' }])
        if (kind === 'redis') expect(await redis(url, 'PTTL', rowName(open))).toBe(-1)
        expect((await store.swap({ ...open, open: false, claimedAt }, 1)).written).toBe(true)
        await expect.poll(() => store.purge(100)).toBe(1)
        expect((await store.get(open)).row).toBeUndefined()
      },
    )
  }
}
