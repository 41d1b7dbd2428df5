import { describe, expect, test } from 'vitest'
import { isInstalled, startStore } from '../../../harness/stores.js'
import { lookupOf } from '../../../src/engine/storage/filing.js'
import { createKeys, createOnce, openMemory } from '../../../src/index.js'
import { summarize } from '../../../src/ops/console/summary.js'
import { guarded } from '../../support/guarded.js'
import { latch, silent } from '../../support/http.js'
import { opened } from '../../support/stores.js'

const failing = () => new Response('', { status: 503 })

/** An operator's view of the store, and what its listings have read. */
function watched(store) {
  const read = { rows: 0, bytes: 0 }
  async function list(query) {
    const page = await store.list(query)
    read.rows += page.rows.length
    for (const { body } of page.rows) read.bytes += body.length
    return page
  }
  return { read, keys: createKeys({ store: { ...store, forOperator: undefined, list }, logger: silent }) }
}

for (const kind of ['sqlite', 'postgres', 'redis']) {
  describe.skipIf(!isInstalled(kind))(kind, () => {
    test('counts and listings read no unknown key and no large response', async () => {
      const store = await opened((await startStore(kind)).url)
      const held = guarded({ store }, failing)
      await Promise.all(Array.from({ length: 40 }, (_, index) => held.send(`held-${index}`)))
      await held.keys.resolve(
        { tenant: 'shop', key: 'held-0' },
        { outcome: 'executed', response: { status: 201 } },
        { by: 'Ana', reason: 'paid' },
      )
      const { keys, read } = watched(store)
      const { unknown, ages, causes } = await summarize(keys)
      expect({ unknown, ages: ages.map(({ count }) => count), causes, rows: read.rows }).toEqual({
        unknown: 39,
        ages: [39, 0, 0, 0, 0, 0],
        causes: [{ state: 'unknown', cause: 'status-503', count: 39 }],
        rows: 0,
      })

      const text = 'x'.repeat(600_000)
      const { send } = guarded({ store }, () => new Response(text))
      await send('large')
      expect((await send('large')).text === text).toBe(true)
      const names = []
      let after: string | undefined
      do {
        const page = await keys.list({ after })
        names.push(...page.keys.map(({ key }) => key))
        after = page.next
      } while (after)
      expect(new Set(names).size).toBe(41)
      expect(read.bytes).toBeLessThan(100_000)
    })
  })
}

test('a store with no tallies gives the same summary, lapsed leases and all', async () => {
  let now = Date.now()
  const store = openMemory({ now: () => now })
  const { send, runs } = guarded({ store }, (_operation, runs) =>
    runs.length === 3 ? new Promise(() => {}) : failing(),
  )
  await send('old')
  now += 2 * 3_600_000
  await send('new')
  void send('lapsed')
  await expect.poll(() => runs.length).toBe(3)
  now += 60_000
  const plain = { ...store, countTallies: undefined, list: (query) => store.list({ ...query, untallied: false }) }
  const [counted, walked] = [await summarize(watched(store).keys), await summarize(watched(plain).keys)]
  const sorted = (summary) => ({ ...summary, causes: summary.causes.toSorted((a, b) => a.count - b.count) })
  expect(sorted(counted)).toEqual(sorted(walked))
  expect(counted.ages.map(({ count }) => count)).toEqual([2, 0, 1, 0, 0, 0])
})

test('a short listing reads few rows, since those of 0.1.0 hold their responses', async () => {
  const { send, store } = guarded()
  await Promise.all(Array.from({ length: 30 }, (_, index) => send(`k${index}`)))
  const { keys, read } = watched({ ...store, list: (query) => store.list({ ...query, tenant: 'shop' }) })
  expect({ keys: (await keys.list({ limit: 1 })).keys.length, rows: read.rows }).toEqual({ keys: 1, rows: 2 })
})

for (const kind of ['sqlite', 'postgres', 'redis']) {
  test.skipIf(!isInstalled(kind))(
    `${kind}: a label or an operation id finds its keys in any state, from an index`,
    async () => {
      const store = await opened((await startStore(kind)).url)
      const runOnce = createOnce({ store, tenant: 'shop', logger: silent, sweepInterval: 20 })
      const pay = (key, order, work = () => 1) => runOnce(key, {}, work, { labels: { order, currency: 'COP' } })
      await Promise.all(Array.from({ length: 300 }, (_, order) => pay(`paid-${order}`, order)))
      await pay('unknown', 42, () => Promise.reject(new Error('No answer'))).catch(() => {})
      await pay('42', 'other')
      const [started, ending] = [latch(), latch()]
      const running = pay('running', 42, () => {
        started.open()
        return ending
      })
      await started
      const { keys, read } = watched(store)

      const find = async (filter) => {
        const found = []
        let after: string | undefined
        do {
          const page = await keys.list({ ...filter, after, limit: 2 })
          found.push(...page.keys.map(({ key }) => key))
          after = page.next
        } while (after)
        return found.sort()
      }
      const { operationId } = await keys.get({ tenant: 'shop', key: 'paid-7' })
      expect({
        label: await find({ labels: { order: '42' } }),
        otherName: await find({ labels: { refund: '42' } }),
        otherTenant: await find({ labels: { order: '42' }, tenant: 'bank' }),
        operation: await find({ operationId: ` ${operationId.toUpperCase()}` }),
        value: await find({ exact: '42' }),
        pair: await find({ exact: 'Order = 42' }),
      }).toEqual({
        label: ['paid-42', 'running', 'unknown'],
        otherName: [],
        otherTenant: [],
        operation: ['paid-7'],
        value: ['42', 'paid-42', 'running', 'unknown'],
        pair: ['paid-42', 'running', 'unknown'],
      })
      expect(read.rows).toBeLessThan(40)
      expect(new Set(await find({ labels: { currency: 'COP' } })).size).toBe(303)

      await keys.erase({ tenant: 'shop', key: 'paid-42' }, { by: 'Ana', reason: 'asked' })
      expect((await store.list({ lookup: lookupOf('42'), limit: 9 })).rows.map(({ key }) => key)).toEqual(['unknown'])
      ending.open()
      await running
      await runOnce.close()
    },
  )
}
