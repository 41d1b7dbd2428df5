/** A store that serves nothing refuses webhooks too, and one that has lost writes may have lost a signal. */
import { setTimeout as sleep } from 'node:timers/promises'
import { afterAll, describe, expect, test } from 'vitest'
import { cleanUp, until } from '../../harness/processes.js'
import { isInstalled, startStore } from '../../harness/stores.js'
import { createKeys, createOnce } from '../../src/index.js'
import { idInDoubt, keyJson } from '../../src/ops/console/present.js'
import { copyStore } from '../../src/stores/kit/copy.js'
import { silent } from '../support/http.js'
import { LONG, quickOn } from '../support/long.js'
import { settled } from '../support/once.js'
import { opened } from '../support/stores.js'

afterAll(cleanUp)

const ana = { by: 'ana', reason: 'asked the bank' }

/** With no background work, a wait can time out only when the test calls `runDue`. */
function serviceOn(store, grace) {
  const once = createOnce({ store, tenant: 'shop', logger: silent, background: false })
  const order = once.define(
    'order',
    async (timeout, { waitFor }) => (await waitFor('result', { timeout, meanwhile: 'approve' })) ?? 'timed out',
    { grace },
  )
  const keys = createKeys({ store, logger: silent })
  const info = (key) => keys.get({ tenant: 'shop', key })
  async function after(...names) {
    await once.runDue({ within: '20s' })
    return Promise.all(names.map((name) => order.get(name)))
  }
  /** Starts waits, and gives a function that waits until their timeouts have passed. */
  async function begin(timeout, ...names) {
    await Promise.all(names.map((name) => settled(order(name, timeout))))
    const end = Date.now() + timeout
    return () => sleep(Math.max(0, end - Date.now()) + 10)
  }
  return { order, keys, info, after, begin }
}

const WAITING = { state: 'waiting', meanwhile: 'approve' }
const ended = (value) => ({ state: 'completed', value })

for (const kind of ['sqlite', 'postgres', 'redis']) {
  describe.skipIf(!isInstalled(kind))(kind, quickOn(['sqlite'], kind), () => {
    test('a wait outlasts a pause by the grace period, in which its signal is delivered', async () => {
      const store = await opened((await startStore(kind)).url)
      const { order, info, after, begin } = serviceOn(store, 4000)
      const timedOut = await begin(1000, 'paid', 'silent')
      await store.pause()
      await timedOut()
      expect(await settled(order.signal('paid', 'result', 'paid'))).toMatchObject({ retryable: true })
      expect((await info('paid')).steps[0].wakesAt).toBeGreaterThan(Date.now())

      await store.resume()
      expect(await after('paid', 'silent')).toEqual([WAITING, WAITING])
      expect(await order.signal('paid', 'result', 'paid')).toBe('delivered')
      expect(await after('paid', 'silent')).toEqual([ended('paid'), WAITING])
      await until('the other times out', async () => (await after('silent'))[0].value === 'timed out')
    })

    test('a wait outlasts a stop in the same way', async () => {
      const { url } = await startStore(kind)
      const store = await opened(url)
      const { order, after, begin } = serviceOn(store, '1h')
      const timedOut = await begin(1000, 'paid')
      const stopped = { cause: 'lost-writes', detail: 'it lacks writes', at: Date.now() }
      await (await (await opened(url)).retire()).changeState(() => ({ stopped }))
      await timedOut()
      expect(await settled(order.signal('paid', 'result', 'paid'))).toMatchObject({ retryable: true })

      await store.acceptLoss(ana)
      expect(await after('paid')).toEqual([WAITING])
      expect(await order.signal('paid', 'result', 'paid')).toBe('delivered')
      expect(await after('paid')).toEqual([ended('paid')])
    })

    test('after an accepted loss, a wait that times out is in doubt, and can be settled either way', async () => {
      const store = await opened((await startStore(kind)).url)
      const { order, keys, info, after, begin } = serviceOn(store, 1)
      await order.cancel('ended', { reason: 'Sold out' })
      await order.signal('ended', 'result', 'paid')
      await order.signal('early', 'result', 'paid')
      const timedOut = await begin(300, 'came', 'never', 'resent')
      expect(await store.acceptLoss({ ...ana, restored: true })).toEqual({ operationsInDoubt: 3 })
      await timedOut()
      expect(await order.signal('resent', 'result', 'paid')).toBe('delivered')
      expect(await after('came', 'never', 'resent')).toEqual([
        { state: 'unknown' },
        { state: 'unknown' },
        ended('paid'),
      ])
      const held = await info('came')
      expect([held.cause, held.stepInDoubt, idInDoubt(keyJson(held))]).toEqual(['lost-writes', 'result', undefined])

      await keys.resolve(held, { outcome: 'executed', value: 'paid' }, ana)
      await keys.resolve(await info('never'), { outcome: 'not-executed' }, { ...ana, force: true })
      await until('it times out', async () => (await after('never'))[0].value === 'timed out')
      expect(await order.get('came')).toEqual(ended('paid'))
    })
  })
}

test('a move keeps waits, signals, cancels and their counts', LONG, async () => {
  const [from, to] = [await opened((await startStore('sqlite')).url), (await startStore('sqlite')).url]
  const old = serviceOn(from, '1h')
  const large = 'paid'.repeat(5000)
  await old.order.cancel('ended', { reason: 'Sold out' })
  await old.order.signal('ended', 'result', 'paid')
  await old.order.signal('early', 'result', large)
  const timedOut = await old.begin(500, 'waits')
  await from.pause()
  expect(await copyStore(from, await opened(to), () => {})).toMatchObject({ isMoved: true })
  await timedOut()
  expect((await from.status()).stopped.cause).toBe('moved')
  expect((await old.info('waits')).steps[0].wakesAt).toBeGreaterThan(Date.now())

  const { order, keys, after } = serviceOn(await opened(to), '1h')
  expect(await after('waits', 'ended')).toEqual([WAITING, { state: 'cancelled', reason: 'Sold out' }])
  expect((await keys.list({ contradicted: true })).keys).toMatchObject([{ key: 'ended', expiresAt: Infinity }])
  expect((await keys.census([])).groups.map(({ state }) => state).sort()).toEqual(['cancelled', 'released', 'waiting'])
  expect(await order.signal('waits', 'result', 'paid')).toBe('delivered')
  expect([await order('early', 1000), ...(await after('waits'))]).toEqual([large, ended('paid')])
})
