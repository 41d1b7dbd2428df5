/** The daily walk reads only the keys that need it, and one process does it for all. */
import { afterAll, expect, onTestFinished, test, vi } from 'vitest'
import { cleanUp, scratchFolder } from '../../../harness/processes.js'
import { releasedVersion } from '../../../harness/released.js'
import { isNoteTenant } from '../../../src/engine/storage/notes.js'
import { guarded, intercepted } from '../../support/guarded.js'
import { latch, silent } from '../../support/http.js'
import { failing, onceWith, settled } from '../../support/once.js'
import { opened } from '../../support/stores.js'

afterAll(cleanUp)

const DAY = 86_400_000
const LARGE = 'x'.repeat(50_000)
const waiting = async (input, { waitFor }) => [input.length, (await waitFor('result', { timeout: '900d' })).length]

/** A process that has just started. `listed` has the keys that its listings have brought. */
function processOn(store, { beforeList, ...options } = {}) {
  const listed = []
  async function list(query) {
    await beforeList?.(query)
    const page = await store.list(query)
    listed.push(...page.rows.filter(({ tenant }) => !isNoteTenant(tenant)).map(({ key }) => key))
    return page
  }
  const { once } = onceWith({ name: 'shop', background: false, ...options, store: { ...store, list } })
  return { listed, job: once.define('job', waiting), runDue: () => once.runDue({ within: '1m' }) }
}

async function withWaitingKeys(count, input) {
  const { store, clock, once } = onceWith({ name: 'shop', background: false })
  const { job } = processOn(store)
  for (let key = 0; key < count; key++) await settled(job(`${key}`, input))
  return { store, clock, job, once }
}

test('old waiting keys are read neither by the walk nor by a new reconciler, which still finds its orphan', async () => {
  const { store, clock, once } = await withWaitingKeys(50, 'small')
  await settled(once('orphan', {}, failing()))
  clock.ahead = 20 * DAY
  const { listed, runDue } = processOn(store, { reconcile: async () => ({ outcome: 'executed', value: 1 }) })
  expect({ ...(await runDue()), listed: new Set(listed) }).toMatchObject({ reconciled: 1, listed: new Set(['orphan']) })
})

test('one process renews the large inputs of waiting keys for all, and no other purges before it has', async () => {
  const { store, clock, job } = await withWaitingKeys(30, LARGE)
  clock.ahead = 400 * DAY
  const [isHalfWay, goOn] = [latch(), latch()]
  const walker = processOn(store, { beforeList: ({ after }) => after && (isHalfWay.open() ?? goOn) })
  const walked = walker.runDue()
  await isHalfWay
  const other = processOn(store)
  const meanwhile = await other.runDue()
  goOn.open()
  await walked
  await other.runDue()
  expect({ meanwhile, walker: walker.listed.length, other: other.listed }).toMatchObject({
    meanwhile: { purged: 0 },
    walker: 30,
    other: [],
  })
  await job.signal('9', 'result', 'paid')
  await other.runDue()
  expect(await job.get('9')).toEqual({ state: 'completed', value: [LARGE.length, 4] })
})

test('another process goes on with the walk of one that died', async () => {
  const { store, clock } = await withWaitingKeys(30, LARGE)
  clock.ahead = 400 * DAY
  const first = processOn(store, { beforeList: ({ after }) => after && failing()() })
  await settled(first.runDue())
  clock.ahead += 61_000
  const second = processOn(store)
  await second.runDue()
  expect([first.listed.length, second.listed.length]).toEqual([8, 22])
})

test('a purge that has gone on for days makes way for the next walk', async () => {
  const { store, clock, job } = await withWaitingKeys(1, LARGE)
  const realNow = performance.now.bind(performance)
  const spy = vi.spyOn(performance, 'now').mockImplementation(() => realNow() + clock.ahead)
  onTestFinished(() => spy.mockRestore())
  const hasPurged = latch()
  async function purge(limit) {
    if (clock.ahead > 0) return store.purge(limit).finally(() => hasPurged.open())
    clock.ahead = 400 * DAY
    return limit
  }
  onceWith({ name: 'shop', sweepInterval: 10, store: { ...store, purge } })
  await hasPurged
  await job.signal('0', 'result', 'paid')
  await processOn(store).runDue()
  expect(await job.get('0')).toEqual({ state: 'completed', value: [LARGE.length, 4] })
})

test('a large signal outlasts the retention, for as long as it is kept', async () => {
  const { store, clock, once } = onceWith({ name: 'shop', background: false })
  const late = once.define('late', (_input, { sleep, waitFor }) =>
    sleep('first', '400d').then(() => waitFor('result', { timeout: '1d' })),
  )
  await settled(late('k', {}))
  await late.signal('k', 'result', LARGE)
  clock.ahead = 401 * DAY
  await processOn(store).runDue()
  await once.runDue({ within: '1m' })
  expect(await late.get('k')).toEqual({ state: 'completed', value: LARGE })
})

test('an item whose batch died before letting it go expires after all, but not while that batch still waits', async () => {
  const { store, clock } = onceWith({ background: false })
  const keepsItems = intercepted(store, (call, perform, { key, open }) =>
    call === 'swap' && key !== 'k' && !open ? failing()() : perform(),
  )
  const { once, info } = onceWith({ store: keepsItems, background: false })
  const pay = once.define('pay', (delay, { sleep }) => sleep('due', delay))
  const items = Object.entries({ quick: 0, slow: '200d' }).map(([key, input]) => ({ key, input }))
  await once.define('payroll', (_input, { each }) => each('all', pay, items)).start('k', {})
  const seen = []
  for (const days of [0, 100, 201, 202, 400]) {
    clock.ahead = days * DAY
    await processOn(store).runDue()
    await once.runDue({ within: '1m' })
    seen.push([(await info())?.state, (await info('quick'))?.state])
  }
  expect([seen[1], seen[3][0], seen[4]]).toEqual([['waiting', 'completed'], 'completed', [undefined, undefined]])
})

test("the redirect that leads to a handed-over key stays, so a retry to its target doesn't run", async () => {
  const { guard, send, store, clock } = guarded(
    { resumable: true, background: false },
    async (operation, _runs, { url }) =>
      url.endsWith('/old')
        ? Response.redirect('http://api.test/pay', 307)
        : Response.json(await operation.handOver(job, '')),
  )
  const job = guard.define('job', waiting)
  await send('k', '{}', {}, '/old')
  await send('k', '{}')
  clock.ahead = 400 * DAY
  await processOn(store).runDue()
  expect((await send('k', '{}')).json).toEqual({ state: 'waiting', started: false })
})

test('the open keys that 0.2.0 stored are found by the walk, and by a new reconciler', async () => {
  const released = await import(`${await releasedVersion('0.2.0')}/dist/index.js`)
  const url = `sqlite:${scratchFolder()}/keys.db`
  const oldStore = await released.openStore(url, { create: true, logger: silent })
  const old = released.createOnce({ store: oldStore, name: 'shop', tenant: 'shop', logger: silent })
  const route = released.createGuard({ store: oldStore, logger: silent })
  const { idempotent } = await import(`${await releasedVersion('0.2.0')}/dist/adapters/fetch.js`)
  const request = new Request('http://api.test/pay', { method: 'POST', headers: { 'idempotency-key': 'routed' } })
  await idempotent(route, { tenant: 'shop' }, () => new Response(null, { status: 502 }))(request)
  await settled(old('orphan', {}, failing()))
  await Promise.all([old.close(), route.close()])
  await oldStore.close()

  const { listed, runDue } = processOn(await opened(url), {
    reconcile: async () => ({ outcome: 'executed', value: 1 }),
  })
  expect({ ...(await runDue()), listed: new Set(listed) }).toMatchObject({
    reconciled: 1,
    listed: new Set(['routed', 'orphan']),
  })
})
