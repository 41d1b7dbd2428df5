/** Due keys share the lanes between their tenants, and a backlog is read once. */
import { expect, test } from 'vitest'
import { until } from '../../../harness/processes.js'
import { Sweeper } from '../../../src/engine/background/sweeper.js'
import { systemRuntime } from '../../../src/engine/runtime.js'
import { openMemory } from '../../../src/index.js'
import { intercepted } from '../../support/guarded.js'
import { latch } from '../../support/http.js'
import { failing, onceWith, settled } from '../../support/once.js'

const upTo = (count) => Array.from({ length: count }, (_, number) => `${number}`)

/** A process that only queues, and one that works and counts its polls and the rows that they bring. */
function twoProcesses(options = {}, through = (store) => store) {
  const producer = onceWith({ ...options, reconcile: undefined, background: false })
  const read = { polls: 0, rows: 0 }
  async function list(query) {
    const page = await producer.store.list(query)
    if (query.due === undefined) return page
    read.rows += page.rows.length
    if (page.next === undefined) read.polls++
    return page
  }
  async function polls(count) {
    const wanted = read.polls + count
    await until('it has polled', () => read.polls >= wanted)
  }
  const startWorker = () => onceWith({ ...options, sweepInterval: 5, store: through({ ...producer.store, list }) })
  return { ...producer, queue: producer.once.define('job', () => {}).start, startWorker, read, polls }
}

/** Work that runs until the test ends it. */
function heldWork() {
  const started = []
  const work = ({ tenant, key }) => new Promise((end) => started.push({ tenant, key, end }))
  return { started, work, reaches: (count) => until(`${count} have started`, () => started.length >= count) }
}

test("with every lane taken by 32 backlogs, a 33rd tenant's key from another process waits for one run", async () => {
  const { queue, startWorker, polls } = twoProcesses()
  for (const tenant of upTo(32)) for (const key of upTo(12)) await queue(key, {}, { tenant })
  const { started, work, reaches } = heldWork()
  startWorker().once.define('job', (_input, operation) => work(operation))
  await reaches(256)
  await queue('k', {}, { tenant: 'late' })
  await polls(2)
  started[0].end()
  await reaches(257)
  expect(started.slice(256)).toMatchObject([{ tenant: 'late' }])
})

test("the reconciler's lanes go round the tenants too", async () => {
  const { started, work, reaches } = heldWork()
  const { once, startWorker, polls } = twoProcesses({ name: 'payouts', reconcile: work })
  for (const key of upTo(30)) await settled(once(key, {}, failing(), { tenant: 'slow' }))
  startWorker()
  await reaches(8)
  await settled(once('k', {}, failing(), { tenant: 'tardy' }))
  await polls(10)
  started[0].end()
  await reaches(9)
  expect(started.slice(8)).toMatchObject([{ tenant: 'tardy' }])
})

test('a poll does not read again what waits for a lane, and the backlog then drains with no poll', async () => {
  let hangs = false
  const { queue, startWorker, clock, read, polls } = twoProcesses({}, (store) => ({
    ...store,
    list: (query) => (hangs ? new Promise(() => {}) : store.list(query)),
  }))
  for (const key of upTo(700)) await queue(key, {})
  clock.ahead = 2000
  const [goOn, runs] = [latch(), []]
  startWorker().once.define('job', (_input, { key }) => runs.push(key) && goOn)
  await polls(10)
  expect({ rows: read.rows, runs: runs.length }).toEqual({ rows: 700, runs: 8 })
  hangs = true
  goOn.open()
  await until('all have run', () => runs.length >= 700)
  expect(runs.sort()).toEqual(upTo(700).sort())
})

test('a new key is found while a backlog is being read again from its start', async () => {
  const time = { ahead: 0 }
  const runtime = { ...systemRuntime, now: () => performance.now() + time.ahead }
  const isRereading = latch()
  const { queue, startWorker, clock, polls } = twoProcesses({ runtime }, (store) => ({
    ...store,
    list: (query) => (time.ahead && query.due && !query.after ? (isRereading.open() ?? latch()) : store.list(query)),
  }))
  for (const key of upTo(300)) await queue(key, {})
  clock.ahead = 2000
  const { started, work, reaches } = heldWork()
  startWorker().once.define('job', (_input, operation) => work(operation))
  await polls(2)
  time.ahead = 30_000
  await isRereading
  await queue('k', {}, { tenant: 'other' })
  await reaches(9)
  expect(started[8].tenant).toBe('other')
})

test("a key that has begun goes before its tenant's backlog", async () => {
  const { queue, startWorker, store, polls } = twoProcesses()
  for (const key of upTo(50)) await queue(key, {})
  const { started, work, reaches } = heldWork()
  const handler = (then) => (_input, operation) => operation.step('hold', () => 1).then(() => then(operation))
  startWorker().once.define('job', handler(work), { concurrency: 1 })
  await reaches(1)
  const stopping = onceWith({ store, background: false }).once.define('job', handler(failing()), { backoff: 1 })
  await settled(stopping('begun', {}))
  await polls(3)
  started[0].end()
  await reaches(2)
  expect(started[1].key).toBe('begun')
})

test("a key that another process has signalled goes before its tenant's keys that have woken by time", async () => {
  const { once, startWorker, clock, polls } = twoProcesses()
  const { started, work, reaches } = heldWork()
  const handler = (timeout, operation) => operation.waitFor('result', { timeout }).then(() => work(operation))
  const job = once.define('wait', handler)
  for (const key of upTo(50)) await settled(job(key, '1m'))
  await settled(job('signalled', '1d'))
  clock.ahead = 120_000
  startWorker().once.define('wait', handler, { concurrency: 1 })
  await reaches(1)
  await job.signal('signalled', 'result', 'paid')
  await polls(3)
  started[0].end()
  await reaches(2)
  expect(started[1].key).toBe('signalled')
})

test('a key whose claim the store refused is found again, though the polls have passed it', async () => {
  let refusals = 1
  const { queue, startWorker, clock, polls } = twoProcesses({}, (store) =>
    intercepted(store, (call, perform, { tenant }) =>
      call === 'get' && tenant === 'other' && refusals-- > 0 ? polls(2).then(failing()) : perform(),
    ),
  )
  for (const key of upTo(400)) await queue(key, {})
  await queue('k', {}, { tenant: 'other' })
  clock.ahead = 2000
  const { started, work, reaches } = heldWork()
  startWorker().once.define('job', (_input, operation) => work(operation))
  await reaches(9)
  expect(started[8].tenant).toBe('other')
})

test('a key that another process has tried meanwhile keeps its pause', async () => {
  const { queue, startWorker, store, info } = twoProcesses()
  for (const key of ['a', 'k', 'z']) await queue(key, {})
  const { started, work, reaches } = heldWork()
  startWorker().once.define('job', (_input, operation) => work(operation), { concurrency: 1 })
  await reaches(1)
  await settled(onceWith({ store, background: false }).once.define('job', failing(), { backoff: '1h' })('k', {}))
  started[0].end()
  await reaches(2)
  expect({ next: started[1].key, state: (await info()).state }).toEqual({ next: 'z', state: 'paused' })
})

test('what start had to queue runs as soon as a lane is free, with no poll', async () => {
  const { once } = onceWith({ store: { ...openMemory(), list: () => new Promise(() => {}) } })
  const { started, work, reaches } = heldWork()
  const job = once.define('job', (_input, operation) => work(operation), { concurrency: 1 })
  for (const key of ['a', 'b']) await job.start(key, {})
  started[0].end()
  await reaches(2)
  expect(started[1].key).toBe('b')
})

test("a long walk takes a fifth of the store's time, once its free time is spent", async () => {
  let now = 0
  function after(ms, call, isBackground) {
    if (!isBackground) {
      now += ms
      call()
    }
    return () => {}
  }
  const sweeper = new Sweeper({ settings: { background: true }, runtime: { now: () => now, after } })
  const times = []
  for await (const time of sweeper.paced(async () => (now += 100), 300)) if (times.push(time) === 5) break
  expect(times).toEqual([100, 200, 300, 800, 1300])
})
