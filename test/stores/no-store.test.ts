/** A wrong folder or address must not become an empty store, in which every retry pays again. */
import { readdirSync, statSync, writeFileSync } from 'node:fs'
import { dirname, join } from 'node:path'
import { expect, onTestFinished, test, vi } from 'vitest'
import { sql } from '../../harness/postgres.js'
import { cleanUp, scratchFolder } from '../../harness/processes.js'
import { redis } from '../../harness/redis.js'
import { isInstalled, startServers } from '../../harness/stores.js'
import { openStore } from '../../src/index.js'
import { quickOn } from '../support/long.js'

const NO_STORE = { code: 'UNAVEZ_NO_STORE', message: expect.stringContaining('npx unavez store init') }

const keysOn = async ({ servers }) => (await Promise.all(servers.map(({ url }) => redis(url, 'KEYS', '*')))).flat()
const CONTENTS = {
  sqlite: async ({ url }) => readdirSync(dirname(url.slice('sqlite:'.length))),
  postgres: ({ url }) => sql(url, "select relname from pg_class where relname like 'unavez%'"),
  redis: keysOn,
  cluster: keysOn,
}

for (const [kind, contentsOf] of Object.entries(CONTENTS)) {
  test.skipIf(!isInstalled(kind))(
    `${kind}: only create: true makes a store, whatever NODE_ENV says`,
    quickOn(['sqlite', 'postgres', 'redis'], kind),
    async () => {
      onTestFinished(cleanUp)
      onTestFinished(() => void vi.unstubAllEnvs())
      const place = await startServers(kind)
      for (const name of [undefined, 'prod', 'development', 'test']) {
        vi.stubEnv('NODE_ENV', name)
        await expect(openStore(place.url), name).rejects.toMatchObject(NO_STORE)
      }
      expect(await contentsOf(place)).toEqual([])
      await (await openStore(place.url, { create: true })).close()
      expect(await contentsOf(place)).not.toEqual([])
      await (await openStore(place.url)).close()
    },
  )
}

test('an empty file, as a mount leaves, is no SQLite store, and stays empty', async () => {
  const file = join(scratchFolder(), 'keys.db')
  writeFileSync(file, '')
  await expect(openStore(`sqlite:${file}`)).rejects.toMatchObject(NO_STORE)
  expect({ files: readdirSync(dirname(file)), size: statSync(file).size }).toEqual({ files: ['keys.db'], size: 0 })
})
