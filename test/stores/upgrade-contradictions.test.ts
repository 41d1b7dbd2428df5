import { join } from 'node:path'
import { afterAll, expect, test } from 'vitest'
import { cleanUp, until } from '../../harness/processes.js'
import { releasedVersion } from '../../harness/released.js'
import { ALL_STORE_KINDS, isInstalled, startServers } from '../../harness/stores.js'
import { createKeys, openStore } from '../../src/index.js'
import { latch, silent } from '../support/http.js'
import { quickOn } from '../support/long.js'

afterAll(cleanUp)

const id = { tenant: 'shop', key: 'k' }
const SIGNED = { by: 'Ana', reason: 'asked the bank', force: true }

for (const kind of ALL_STORE_KINDS.filter(isInstalled)) {
  test(
    `on ${kind}, a contradiction that 0.2.0 left on a completed key is not purged`,
    quickOn(['sqlite'], kind),
    async () => {
      const { url } = await startServers(kind)
      const old = await import(join(await releasedVersion('0.2.0'), 'dist/index.js'))
      const oldStore = await old.openStore(url, { create: true })
      const once = old.createOnce({ store: oldStore, tenant: 'shop', timeout: 50, logger: silent })
      const oldKeys = old.createKeys({ store: oldStore, logger: silent })
      const slow = latch()
      const paying = once('k', {}, () => slow).catch(() => {})
      await until('it has timed out', async () => (await oldKeys.get(id))?.state === 'unknown')
      await oldKeys.resolve(id, { outcome: 'not-executed' }, SIGNED)
      slow.open('paid')
      await paying
      await once.close()
      await oldStore.close()

      const store = await openStore(url, { upgrade: true, logger: silent })
      const { keys } = await createKeys({ store, logger: silent }).list({ contradicted: true })
      // A store purges no open row.
      expect([keys.map(({ state }) => state), (await store.get(id)).row.open]).toEqual([['completed'], true])
      await store.close()
    },
  )
}
