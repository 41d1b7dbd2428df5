import { expect, test } from 'vitest'
import { until } from '../../../harness/processes.js'
import { runtimesOfStores, systemRuntime } from '../../../src/engine/runtime.js'
import { openMemory } from '../../../src/index.js'
import { latch } from '../../support/http.js'
import { onceWith, settled } from '../../support/once.js'

/** No poll or alarm of this service fires by itself. `timers` has those that are set. */
function withStillTimers(options = {}) {
  const [store, timers] = [openMemory(), new Set()]
  const after = (ms, call, background) => {
    if (!background) return systemRuntime.after(ms, call)
    timers.add(call)
    return () => timers.delete(call)
  }
  runtimesOfStores.set(store, { ...systemRuntime, after })
  return { ...onceWith({ store, ...options }), timers }
}

function payroll(options = {}) {
  const world = withStillTimers(options)
  const gates = Array.from({ length: 20 }, () => latch())
  const pay = world.once.define('pay', (at, { step }) => step('send', () => gates[at]), { concurrency: 20 })
  const items = gates.map((_, at) => ({ key: `p${at}`, input: at }))
  const batch = world.once.define('payroll', async (_, { each }) => (await each('all', pay, items)).length)
  const count = (wanted, isBatch) =>
    world.events.filter(({ type, key }) => type === wanted && (key === 'k') === isBatch).length
  return { ...world, gates, batch, count }
}

test('a batch looks again as soon as its last item has ended here, and not before', async () => {
  const { batch, gates, count, timers } = payroll()
  const usual = timers.size
  expect(await settled(batch('k', null))).toMatchObject({ waiting: true })
  for (const gate of gates.slice(1)) gate.open()
  await until('all but one have ended', () => count('finished', false) === 19)
  expect(count('claimed', true)).toBe(1)
  gates[0].open()
  await until('it ends', async () => (await batch.get('k')).value === 20)
  expect([count('claimed', true), timers.size]).toEqual([2, usual])
})

test('a short sleep ends with no poll', async () => {
  const store = openMemory()
  const list = async (query) => ({ ...(await store.list(query)), rows: [], next: undefined })
  const { once } = onceWith({ store: { ...store, list } })
  const nap = once.define('nap', async (_, { sleep }) => sleep('a moment', 20).then(() => 'rested'))
  await nap.start('k', null)
  expect(await until('it ends', async () => (await nap.get('k')).value)).toBe('rested')
})

test.each([
  ['a long wait', '1h', {}],
  ['a service with no background', '500ms', { background: false }],
])('%s holds no timer', async (_name, duration, options) => {
  const { once, timers } = withStillTimers(options)
  const nap = once.define('nap', (_, { sleep }) => sleep('a while', duration))
  const usual = timers.size
  expect(await settled(nap('k', null))).toMatchObject({ waiting: true })
  expect(timers.size).toBe(usual)
})
