/** Several workers of one service, whose metrics prom-client joins into one scrape. */
import { AggregatorRegistry } from 'prom-client'
import { expect, test } from 'vitest'
import { StoreStoppedError } from '../../../src/engine/storage/store.js'
import { createKeys, openMemory } from '../../../src/index.js'
import { createMetrics } from '../../../src/ops/console/index.js'
import { silent } from '../../support/http.js'
import { failing, onceWith, settled } from '../../support/once.js'

const gaugesIn = (metrics) =>
  Object.fromEntries(metrics.filter(({ type }) => type === 'gauge').map(({ name, values }) => [name, values]))

test.each([
  ['lost-writes', 'unavez_store_stopped', 'unavez_store_paused'],
  ['paused', 'unavez_store_paused', 'unavez_store_stopped'],
])('four workers report each gauge as one does, and their counters add up: %s', async (cause, raised, lowered) => {
  const clock = { now: Date.now() }
  const store = openMemory({ now: () => clock.now })
  const { once } = onceWith({ store })
  const afterHold = (rest) => async (operation) => {
    await operation.step('hold', () => 1)
    await rest(operation)
  }
  const inDoubt = afterHold(({ step }) => step('charge', failing()))
  await settled(once('in-doubt', {}, inDoubt, { resumable: true }))
  await settled(once('paused', {}, afterHold(failing()), { resumable: true }))
  await settled(once.define('pay', (_input, operation) => afterHold(failing())(operation))('overdue', {}))
  const nap = once.define('nap', (_input, { sleep }) => sleep('nap', '1d'))
  await settled(nap('waiting', {}))
  for (const conflicting of [1, 2]) await settled(nap.signal('waiting', 'result', conflicting))
  await once.close()
  clock.now += 60_000

  const stopped = { ...store, insert: () => Promise.reject(new StoreStoppedError(cause, 'of a test')) }
  const events = [{ type: 'upstream', isDown: true }, { type: 'contradiction' }]
  const worker = { subscribe: (listener) => events.forEach(listener) }
  const scrape = () =>
    createMetrics({ watch: [worker], keys: createKeys({ store: stopped, logger: silent }) }).getMetricsAsJSON()
  const workers = await Promise.all([scrape(), scrape(), scrape(), scrape()])
  const joined = await AggregatorRegistry.aggregate(workers).getMetricsAsJSON()

  // A gauge that read 0 would look the same when summed.
  for (const [name, values] of Object.entries(gaugesIn(workers[0])))
    if (name !== lowered) expect(Math.max(...values.map(({ value }) => value)), name).toBeGreaterThan(0)
  expect(gaugesIn(joined)).toEqual(gaugesIn(workers[0]))
  expect(gaugesIn(joined)[raised]).toMatchObject([{ value: 1 }])
  expect(joined.find(({ name }) => name === 'unavez_contradictions_total').values).toMatchObject([{ value: 4 }])
})
