import { randomUUID } from 'node:crypto'
import { describe, expect, onTestFinished, test, vi } from 'vitest'
import { startLink } from '../../harness/link.js'
import { until } from '../../harness/processes.js'
import { has } from '../../harness/programs.js'
import { redis, startRedis } from '../../harness/redis.js'
import { initStore } from '../../harness/stores.js'
import { guarded } from '../support/guarded.js'
import { silent } from '../support/http.js'
import { LONG } from '../support/long.js'
import { opened, row } from '../support/stores.js'

/** A primary and its replica, behind an address that follows whichever is serving. */
async function replicated() {
  const primary = await startRedis()
  const replica = await startRedis({ replicaof: `127.0.0.1 ${primary.port}` })
  for (const { url } of [primary, replica])
    await redis(url, 'ACL', 'SETUSER', 'app', 'on', '>secret', '~unavez:*', '+@all', '-@dangerous')
  await initStore(`${primary.url}?replicas=0`)
  await redis(primary.url, 'SET', 'synced', '1')
  await until('the replica has synced', () => redis(replica.url, 'GET', 'synced'))
  let serving = primary
  const address = await startLink(() => serving.port)
  onTestFinished(() => address.close())
  return {
    urls: {
      'the default user': `redis://127.0.0.1:${address.port}`,
      'a user without INFO': `redis://app:secret@127.0.0.1:${address.port}?durability=vouched`,
    },
    async cutLink() {
      replica.process.signal('SIGSTOP')
      await redis(primary.url, 'CLIENT', 'KILL', 'TYPE', 'replica')
    },
    async failOver() {
      await primary.process.kill()
      replica.process.signal('SIGCONT')
      await redis(replica.url, 'REPLICAOF', 'NO', 'ONE')
      serving = replica
    },
  }
}

describe.skipIf(!has('redis-server'))('Redis with a replica', LONG, () => {
  test.each(['the default user', 'a user without INFO'])(
    'for %s, nothing runs once the link is cut, also in a new process',
    async (user) => {
      const { urls, cutLink } = await replicated()
      const logged = []
      const store = await opened(urls[user], { logger: { ...silent, error: ({ message }) => logged.push(message) } })
      await store.insert(row('before'))
      await cutLink()
      const newcomer = await opened(urls[user])
      await Promise.all(
        [store, newcomer].map((to) =>
          expect(to.insert(row(randomUUID()))).rejects.toThrow(/0 of the 1 replicas.*30 s/),
        ),
      )

      // The replica stays away for longer than it is waited for.
      const now = performance.now.bind(performance)
      let ahead = 0
      const later = vi.spyOn(performance, 'now').mockImplementation(() => now() + ahead)
      onTestFinished(() => later.mockRestore())
      const writeLater = () => {
        ahead += 31_000
        return store.insert(row(randomUUID()))
      }
      await until('it serves without the replica', writeLater, 300_000)
      expect(logged).toEqual([expect.stringContaining('has 0 of its 1 replicas')])
    },
  )

  test('a failover after a cut link pays nothing twice, and the promoted replica serves', async () => {
    const { urls, cutLink, failOver } = await replicated()
    const store = await opened(urls['the default user'])
    const { send, runs } = guarded({ store, storeTimeout: 1500 })
    const keys = Array.from({ length: 20 }, (_, index) => `k${index}`)
    await Promise.all(keys.slice(0, 10).map((key) => send(key)))
    await cutLink()
    await Promise.all(keys.slice(10).map((key) => send(key)))
    await failOver()
    await Promise.all(keys.map((key) => until('it is answered', async () => (await send(key)).status === 201, 15_000)))
    expect({ runs: runs.length, stopped: (await store.status()).stopped }).toEqual({ runs: 20, stopped: undefined })
  })

  test('with replicas=0, the same failover stops the store', async () => {
    const { urls, cutLink, failOver } = await replicated()
    const store = await opened(`${urls['the default user']}?replicas=0`)
    const { send, runs } = guarded({ store })
    await cutLink()
    await send('k')
    await failOver()
    expect({ retry: (await send('k')).status, runs: runs.length }).toEqual({ retry: 503, runs: 1 })
    expect((await store.status()).stopped.cause).toBe('lost-writes')
  })
})
