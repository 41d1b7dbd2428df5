/** An open row says when its store last began to serve again, in every process. */
import { setTimeout as sleep } from 'node:timers/promises'
import { afterEach, expect, onTestFinished, test, vi } from 'vitest'
import { cleanUp } from '../../harness/processes.js'
import { startStore } from '../../harness/stores.js'
import { copyStore } from '../../src/stores/kit/copy.js'
import { BEAT_MS } from '../../src/stores/kit/heartbeat.js'
import { LONG } from '../support/long.js'
import { opened, row } from '../support/stores.js'

afterEach(cleanUp)

const waiting = row('waiting', { open: true })

/** As in a function that is frozen between its calls. */
async function withNoHeartbeat(url) {
  vi.useFakeTimers({ toFake: ['setInterval'] })
  onTestFinished(() => vi.useRealTimers())
  return opened(url)
}

test('processes that slept through a pause, or through its end, know of the resume before they give a row', async () => {
  const { url } = await startStore('sqlite')
  const stores = []
  for (let count = 0; count < 6; count++) stores.push(await withNoHeartbeat(url))
  const [getter, lister, person, stoppedGetter, stoppedLister, operator] = stores
  await operator.insert(waiting)
  expect((await getter.get(waiting)).row.reopenedAt).toBeUndefined()
  const paused = operator.pause()
  await vi.waitFor(async () => expect((await operator.status()).stopped).toBeDefined(), { timeout: 20_000 })
  for (const store of [stoppedGetter, stoppedLister]) await expect(store.get(waiting)).rejects.toThrow('paused')
  await paused
  await sleep(BEAT_MS)
  const during = await operator.forOperator.get(waiting)
  expect(during.row.reopenedAt).toBe(during.now)

  await operator.resume()
  const { reopenedAt } = (await operator.get(waiting)).row
  const got = async (store) => (await store.get(waiting)).row.reopenedAt
  const listed = async (store) => (await store.list({ open: true, limit: 1 })).rows[0].reopenedAt
  const seen = [got(getter), listed(lister), got(person.forOperator), got(stoppedGetter), listed(stoppedLister)]
  expect(reopenedAt).toBeGreaterThanOrEqual(during.now)
  expect(await Promise.all(seen)).toEqual(Array(5).fill(reopenedAt))
})

test('an accepted loss reopens a store', async () => {
  const store = await opened((await startStore('sqlite')).url)
  await store.insert(waiting)
  await store.acceptLoss({ by: 'ana', reason: 'restored', restored: true })
  expect((await store.get(waiting)).row.reopenedAt).toBe((await store.status()).accepted.at)
})

test('a move reopens a store', LONG, async () => {
  const [from, to] = [(await startStore('sqlite')).url, (await startStore('sqlite')).url]
  const source = await opened(from)
  await source.insert(waiting)
  await source.pause()
  const pausedAt = Date.now()
  await copyStore(source, await opened(to), () => {})
  expect((await (await opened(to)).get(waiting)).row.reopenedAt).toBeGreaterThan(pausedAt)
})
