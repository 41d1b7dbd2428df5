/** With `background: false`, a process runs only what it is called for. */
import { expect, test, vi } from 'vitest'
import { systemRuntime } from '../../../src/engine/runtime.js'
import { createGuard, createOnce, openMemory } from '../../../src/index.js'
import { guarded } from '../../support/guarded.js'
import { latch } from '../../support/http.js'
import { failing, onceWith, settled } from '../../support/once.js'

const IDLE = { resumed: 0, reconciled: 0, purged: 0, timeUp: false }

/** A process whose time moves only when the test says so. */
function onStoppedClock() {
  const time = { now: 0, timers: new Set() }
  function after(ms, call) {
    const timer = { at: time.now + ms, call }
    time.timers.add(timer)
    return () => time.timers.delete(timer)
  }
  function moveTo(now) {
    time.now = now
    for (const timer of time.timers) if (timer.at <= now && time.timers.delete(timer)) timer.call()
  }
  const runtime = { ...systemRuntime, now: () => time.now, after }
  return { ...onceWith({ background: false, runtime }), time, moveTo }
}

test('making a guard or a once starts no timer, and opens no store', () => {
  const spies = [vi.spyOn(globalThis, 'setTimeout'), vi.spyOn(globalThis, 'setInterval'), vi.fn()]
  const options = { store: spies[2], background: false, name: 'shop', reconcile: async () => undefined }
  createGuard(options)
  createOnce(options).define('job', () => {})
  const calls = spies.map((spy) => spy.mock.calls.length)
  vi.restoreAllMocks()
  expect(calls).toEqual([0, 0, 0])
})

test('start only stores its input, and runDue runs it and what it starts, leaving no timer', async () => {
  const { once, info, time } = onStoppedClock()
  const runs = []
  const child = once.define('child', (_input, { key }) => void runs.push(key), { concurrency: 1 })
  const parent = once.define('parent', async (keys) => {
    for (const key of keys) await child.start(key, {})
  })
  await parent.start('k', ['a', 'b', 'c'])
  expect({ ...(await info()), timers: time.timers.size }).toMatchObject({ state: 'paused', cause: 'queued', timers: 0 })
  expect(await once.runDue({ within: '50s' })).toEqual({ ...IDLE, resumed: 4 })
  expect({ runs, timers: time.timers.size }).toEqual({ runs: ['a', 'b', 'c'], timers: 0 })
  expect(await once.runDue({ within: '50s' })).toEqual(IDLE)
})

test("a guard's runDue reconciles, purges, and saves the report", async () => {
  const before = guarded({ name: 'shop', background: false, retention: '1d' }, ({ key }) =>
    Response.json({}, { status: key === 'paid' ? 201 : 500 }),
  )
  for (const key of ['paid', 'older']) await before.send(key)
  before.clock.ahead = 2 * 86_400_000
  const reconcile = async () => ({ outcome: 'executed', response: { status: 201 } })
  const options = { name: 'shop', store: before.store, background: false, reconcile }
  const { guard, send, info, keys } = guarded(options, () => Response.json({}, { status: 500 }))
  for (const key of ['newer', undefined]) await send(key)
  const unsaved = await keys.report()
  expect(await guard.runDue({ within: '50s' })).toEqual({ ...IDLE, reconciled: 2, purged: 1 })
  expect([await info('older'), await info('newer')]).toMatchObject([{ state: 'completed' }, { state: 'completed' }])
  expect([unsaved, await keys.report()].map((report) => JSON.stringify(report).includes('shop'))).toEqual([false, true])
})

test('nothing is taken up in the last fifth of the time, and the next call goes on', async () => {
  const { once, moveTo } = onStoppedClock()
  const job = once.define('job', (endsAt) => moveTo(endsAt), { concurrency: 1 })
  for (const [key, endsAt] of Object.entries({ a: 7900, b: 8000, c: 8100 })) await job.start(key, endsAt)
  expect(await once.runDue({ within: '10s' })).toEqual({ ...IDLE, resumed: 2, timeUp: true })
  expect(await once.runDue({ within: '10s' })).toEqual({ ...IDLE, resumed: 1 })
})

test('an operation starts no step in the last fifth, which counts as no failure', async () => {
  const { once, info, moveTo } = onStoppedClock()
  const steps = []
  const job = once.define(
    'job',
    async (_input, { step }) => {
      for (const endsAt of [7900, 8000, 8100]) await step(`${endsAt}`, () => steps.push(endsAt) && moveTo(endsAt))
    },
    { maxAttempts: 1 },
  )
  await job.start('k', {})
  expect({ ...(await once.runDue({ within: '10s' })), steps }).toMatchObject({ timeUp: true, steps: [7900, 8000] })
  await once.runDue({ within: '10s' })
  expect({ steps, state: (await info()).state }).toEqual({ steps: [7900, 8000, 8100], state: 'completed' })
})

test.each(['started', 'called'])('one call runs the items of a batch that was %s, and then the batch', async (how) => {
  const { once } = onceWith({ background: false, store: openMemory({ now: () => 1 }) })
  const pay = once.define('pay', (amount, { step }) => step('send', () => amount))
  const items = Array.from({ length: 30 }, (_, amount) => ({ key: `item-${amount}`, input: amount }))
  const payroll = once.define('payroll', async (_input, { each }) => (await each('all', pay, items)).length)
  await settled((how === 'started' ? payroll.start : payroll)('k', {}))
  expect((await once.runDue({ within: '50s' })).timeUp).toBe(false)
  expect(await payroll.get('k')).toEqual({ state: 'completed', value: 30 })
})

test('a signal is only stored, and its operation goes on at the next call', async () => {
  const { once } = onceWith({ background: false })
  const job = once.define('job', (_input, { waitFor }) => waitFor('result', { timeout: '1d' }))
  await settled(job('k', {}))
  await job.signal('k', 'result', 'paid')
  expect(await once.runDue({ within: '50s' })).toEqual({ ...IDLE, resumed: 1 })
  expect(await job.get('k')).toEqual({ state: 'completed', value: 'paid' })
})

test('it answers when its time is up, though a step still runs', async () => {
  const { once, moveTo } = onStoppedClock()
  const arrived = latch()
  await once.define('job', (_input, { step }) => step('send', () => arrived.open() ?? latch())).start('k', {})
  const running = once.runDue({ within: '5s' })
  await arrived
  moveTo(5000)
  expect(await running).toEqual({ ...IDLE, timeUp: true })
})

test('it opens a lazy store, and rejects when the store fails or the call is wrong', async () => {
  const stores = [{ ...openMemory(), purge: failing() }]
  const { once } = onceWith({ background: false, store: async () => stores.pop() })
  expect((await settled(once.runDue({ within: '5s' }))).code).toBe('ECONNRESET')
  await expect(once.runDue()).rejects.toThrow("write runDue({ within: '50s' })")
  await expect(once.runDue({ within: 'soon' })).rejects.toThrow('within is "soon"')
  expect(() => createOnce({ store: openMemory(), background: 'false' })).toThrow('write true or false')
  await once.close()
  await expect(once.runDue({ within: '5s' })).rejects.toThrow('after close()')
})
