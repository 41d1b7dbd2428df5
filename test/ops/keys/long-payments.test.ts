/** What an operator sees of payments that wait, are undone or run in batches, and can do to them. */
import { randomBytes } from 'node:crypto'
import { describe, expect, onTestFinished, test } from 'vitest'
import { until } from '../../../harness/processes.js'
import { createKeys } from '../../../src/index.js'
import { keyText } from '../../../src/ops/commands/keys-show.js'
import { createMetrics, startAdmin } from '../../../src/ops/console/index.js'
import { keyDetail } from '../../../src/ops/console/present.js'
import { guarded } from '../../support/guarded.js'
import { latch, silent } from '../../support/http.js'
import { LONG } from '../../support/long.js'
import { failing, onceWith, settled } from '../../support/once.js'
import { ana, checkoutOn, DAY, shop, theKey } from '../../support/shop-orders.js'

const UNDONE = ['reserve', 'charge', 'refund', 'release reserve_1']
const NEW_ID = { outcome: 'not-executed', newId: true }
const secret = () => randomBytes(32).toString('hex')
const shown = async (keys, key = 'k') => keyText(await keyDetail(keys, await keys.get({ tenant: 'shop', key })))
const named = async (keys, filter) => (await keys.list(filter)).keys.map(({ key }) => key).sort()

async function apiOn(store) {
  const token = 'a-token-for-these-tests'
  const admin = await startAdmin({ store, token, port: 0, logger: silent })
  onTestFinished(() => admin.close())
  return async (path, body?) => {
    const post = body && { method: 'POST', body: JSON.stringify({ ...ana, ...body }) }
    const response = await fetch(`${admin.url}/api/${path}`, { headers: { authorization: `Bearer ${token}` }, ...post })
    return { status: response.status, ...(await response.json()) }
  }
}

describe("an operator's cancel", () => {
  test('with undo is carried out by the service, once, and not by a dry run or on a stale revision', async () => {
    const { checkout, keys, effects, reaches, info } = shop()
    const events = []
    keys.subscribe(({ type }) => type === 'cancel' && events.push(type))
    await settled(checkout('k', {}))
    const { revision } = await info()
    await expect(keys.cancel(theKey, ana)).rejects.toThrow('Choose undo: true')
    expect(await keys.cancel(theKey, { ...ana, undo: true, dryRun: true })).toMatchObject({ key: { cancel: ana } })
    expect(await keys.cancel(theKey, { ...ana, undo: true, revision: revision + 1 })).toMatchObject({
      refusal: 'changed',
    })
    expect(await info()).toMatchObject({ state: 'waiting', revision })

    await keys.cancel(theKey, { ...ana, undo: true, revision })
    await reaches('cancelled')
    expect(await keys.cancel(theKey, { ...ana, undo: true })).toMatchObject({ done: true })
    expect({ effects, events }).toEqual({ effects: UNDONE, events: ['cancel'] })
    expect(await keys.cancel({ ...theKey, key: 'none' }, { ...ana, undo: false })).toMatchObject({
      refusal: 'not-found',
    })
  })

  test('past the point of no return is taken only with no undo, and not while a step runs', async () => {
    const { checkout, effects, hooks, store, info } = shop()
    const api = await apiOn(store)
    const [started, ends] = [latch(), latch()]
    hooks.transfer = () => started.open() ?? ends.then(failing())
    await checkout.signal('k', 'result', 'paid')
    const run = settled(checkout('k', {}))
    await started
    expect(await api('cancel', { ...theKey, undo: false })).toMatchObject({ status: 409, code: 'running' })
    ends.open()
    await run
    expect(await api('cancel', theKey)).toMatchObject({ status: 400, message: expect.stringContaining('undo: write') })
    const refusal = { status: 409, code: 'not-cancellable', message: expect.stringContaining('"transfer"') }
    expect(await api('cancel', { ...theKey, undo: true })).toMatchObject(refusal)
    expect(await api('cancel', { ...theKey, undo: false })).toMatchObject({ state: 'cancelled', resumedBy: null })
    expect(await settled(checkout('k', {}))).toMatchObject({ code: 'IDEMPOTENCY_CANCELLED' })
    expect([effects, (await info()).steps.at(-1).state]).toEqual([['reserve', 'charge', 'transfer'], 'in-doubt'])
  })

  test("closes a route's unknown key", async () => {
    const { send, keys, runs } = guarded({}, () => new Response('', { status: 503 }))
    await send('k')
    await keys.cancel(theKey, { ...ana, undo: false })
    expect([(await send('k')).code, runs.length]).toEqual(['IDEMPOTENCY_CANCELLED', 1])
  })

  test('of a batch cancels the items that have not begun, and shows its counts', async () => {
    const { once, keys, info } = onceWith({ sweepInterval: 5 })
    const [paid, slow] = [[], latch()]
    const pay = once.define('pay', (to, { step }) => step('send', () => paid.push(to) && slow), { concurrency: 1 })
    const items = ['a', 'b', 'c'].map((key) => ({ key, input: key }))
    await once.define('payroll', (_input, { each }) => each('all', pay, items)).start('k', {})
    await until('it has looked', async () => (await info()).steps[0]?.counts?.paused === 2 && paid.length > 0)
    expect(await shown(keys)).toMatch(/all: items .*2 paused/)
    expect(await shown(keys, 'c')).toMatch(/inBatch +k\n/)
    await keys.cancel(theKey, { ...ana, undo: false })
    slow.open()
    expect([(await named(keys, { state: 'cancelled' })).length, paid.length]).toEqual([3, 1])
  })

  test('is not overruled by a verdict that would complete a key which is half undone', async () => {
    const { once, keys, info } = onceWith({ sweepInterval: 5 })
    const undo = { work: failing(), classifyError: () => 'not-executed' }
    const handler = async (_input, { step, cancel }) => (await step('hold', () => 1, { undo })) && cancel('No')
    await once.define('job', handler, { maxAttempts: 1 }).start('k', {})
    await until('it is held', async () => (await info()).cause === 'keeps-failing')
    expect(await keys.resolve(theKey, { outcome: 'executed', value: 1 }, ana)).toMatchObject({ refusal: 'called-off' })
  })
})

test('a new id waits for the grace period, whatever the force, and both ids stay', async () => {
  const { checkout, keys, hooks, ids, clock, reaches, store } = shop()
  const api = await apiOn(store)
  hooks.charge = failing()
  await settled(checkout('k', {}))
  const [oldId, one] = [ids.charge, { ...theKey, step: 'charge' }]
  const many = { keys: [{ ...one, attemptId: (await keys.get(theKey)).attempt.id }], ...NEW_ID, force: true }
  const early = { code: 'too-early', message: expect.not.stringContaining('force') }
  expect(await api('resolve', { ...one, ...NEW_ID, force: true })).toMatchObject(early)
  expect((await api('resolve-many', many)).results).toMatchObject([early])
  await expect(keys.resolve(theKey, { outcome: 'not-executed' }, { ...ana, newId: true })).rejects.toThrow('belongs in')

  hooks.charge = undefined
  clock.ahead = DAY
  expect((await api('resolve-many', many)).results).toMatchObject([{ result: 'settled' }])
  await reaches('waiting')
  expect((await api('resolve-many', many)).results).toMatchObject([{ result: 'already' }])
  expect(ids.charge).not.toBe(oldId)
  expect(await shown(keys)).toMatch(
    new RegExp(
      `charge +done +${ids.charge}.*approveAt.*charge: reference charge_3\ncharge: former id ${oldId}\nresult: times out`,
      's',
    ),
  )
  const filters = [{ search: oldId }, { operationId: oldId.replaceAll('-', '') }, { exact: 'CHARGE_3' }]
  for (const filter of filters) expect(await named(keys, filter)).toEqual(['k'])
})

test('a key that was settled with its old id is not said to have a new one', async () => {
  const { once, keys, store, info } = onceWith()
  await settled(once('k', {}, failing()))
  const attemptId = (await info()).attempt.id
  await keys.resolve(theKey, { outcome: 'not-executed' }, { ...ana, force: true })
  const { results } = await (await apiOn(store))('resolve-many', { keys: [{ ...theKey, attemptId }], ...NEW_ID })
  expect(results).toMatchObject([{ result: 'refused', message: expect.stringContaining('keeps the id') }])
})

test('a key that was handed over shows its value and its answer apart', async () => {
  const world = guarded(
    { sweepInterval: 5 },
    async (operation) => Response.json({ is: (await operation.handOver(checkout, {})).state }, { status: 201 }),
    { resumable: true },
  )
  const { checkout } = checkoutOn(world.guard)
  await checkout.signal('k', 'result', 'paid', { tenant: 'shop' })
  await world.send('k')
  expect(await world.keys.value(theKey)).toEqual({ charge: 'charge_2' })
  expect(await shown(world.keys)).toMatch(
    /value +\{"charge":"charge_2"\}\nresponse +201 \{"is":"completed"\}.*result +taken/s,
  )
})

test('unknown keys are listed oldest first, without reading through the waiting ones', LONG, async () => {
  const { once, store, clock } = onceWith({ background: false })
  const job = once.define('job', (_input, { sleep }) => sleep('nap', '1d'))
  await Promise.all(Array.from({ length: 6000 }, (_, at) => settled(job(`waits-${at}`, {}))))
  for (const key of ['c', 'b']) {
    clock.ahead += 10
    await settled(once(key, {}, failing()))
  }
  clock.ahead += 10
  const [started, ends] = [latch(), latch()]
  const lapsing = settled(once('a', {}, () => started.open() ?? ends))
  await started
  clock.ahead += 60_000

  const read = new Set()
  async function list(query) {
    const page = await store.list(query)
    for (const { key } of page.rows) read.add(key)
    return page
  }
  const keys = createKeys({ store: { ...store, list } })
  const first = await keys.list({ state: 'unknown', limit: 2 })
  const second = await keys.list({ state: 'unknown', limit: 2, after: first.next })
  expect([...first.keys, ...second.keys].map(({ key }) => key)).toEqual(['c', 'b', 'a'])
  expect([second.next, read.size < 6000]).toEqual([undefined, true])
  ends.open()
  await lapsing
})

describe('the counts', () => {
  async function scrape(registry) {
    return (await registry.metrics()).split('\n').map((line) => line.replace(/^unavez_/, ''))
  }

  test('take a waiting key for no held one, and a key that has ended for no open one', async () => {
    const { once, checkout, keys, clock, store, reaches } = shop()
    const registry = createMetrics({ watch: [once], keys })
    for (const key of ['waits', 'late']) await settled(checkout(key, {}))
    await checkout.cancel('late', { reason: 'Sold out' })
    await reaches('cancelled', 'late')
    for (const name of ['result', 'other']) await checkout.signal('late', name, 'paid')
    await checkout.signal('early', 'result', 'paid')
    clock.ahead = DAY / 2

    expect(await scrape(registry)).toEqual(
      expect.arrayContaining([
        'waiting_keys 1',
        'unknown_keys 0',
        'paused_keys{resumed_by="background"} 0',
        'paused_keys{resumed_by="retry"} 0',
        'resume_delay_seconds 0',
        'contradicted_keys 1',
        'operation_open_keys{operation="checkout",version="1"} 1',
        'signals_total{route="checkout",receipt="late"} 2',
        'signals_total{route="checkout",receipt="delivered"} 1',
        'cancels_total{undo="true"} 1',
      ]),
    )
    const api = await apiOn(store)
    expect(await api('summary')).toMatchObject({ waiting: 1, contradicted: 1, causes: [] })
    expect(await named(keys, { state: 'open' })).toEqual(['waits'])
    const { keys: contradicted } = await api('keys?contradicted=true')
    expect(contradicted).toMatchObject([
      { key: 'late', contradictions: [{ text: expect.stringContaining('"result" came too late') }, { step: 'other' }] },
    ])
    await keys.markHandled({ ...theKey, key: 'late' }, ana)
    expect(await scrape(registry)).toContain('contradicted_keys 0')
  })

  test('name the version that no process defines, once a key or a signal of it is due', async () => {
    const { once, store, keys, clock } = onceWith()
    const nap = (_input, { sleep }) => sleep('nap', '1d')
    const job = once.define('job', nap)
    await settled(job('old', {}))
    once.define('job', nap, { version: 2 })
    await settled(job('new', {}))
    await once.define('other', nap).signal('early', 'result', 'paid')
    await once.close()
    const api = await apiOn(store)
    expect((await api('keys?state=waiting&definition=job&version=1')).keys).toMatchObject([{ key: 'old' }])
    expect(await named(keys, { definition: 'other' })).toEqual([])
    expect((await api('summary')).operations).toEqual(
      [1, 2].map((version) => ({ name: 'job', version, open: 1, waiting: 1, overdueMs: 0 })),
    )

    clock.ahead = DAY + 1000_000
    const delays = (await scrape(createMetrics({ watch: [], keys }))).filter((line) =>
      /^operation_delay.* 10\d\d/.test(line),
    )
    expect(delays.map((line) => line.match(/\{.*\}/)[0])).toEqual([
      '{operation="job",version="1"}',
      '{operation="job",version="2"}',
      '{operation="other",version="1"}',
    ])
    expect(keyText(await keyDetail(keys, await keys.get({ ...theKey, key: 'new' })), await keys.now())).toContain(
      'defines "job", version 2',
    )
  })
})

test("erasing a tenant takes what callers are told, a cancel's reason too, and leaves what a key needs to go on", async () => {
  const { checkout, keys, store, reaches } = shop()
  await settled(checkout('waits', {}))
  await checkout.signal('declined', 'result', 'declined')
  await settled(checkout('declined', {}))
  await checkout.signal('early', 'result', 'paid')

  expect(await keys.eraseTenant('shop', ana)).toMatchObject({ erased: 2, empty: 1, resumable: 2 })
  expect(await keys.eraseTenant('shop', ana)).toMatchObject({ erased: 0, empty: 3 })
  const { rows } = await store.list({ limit: 100 })
  expect(rows.map(({ body }) => Buffer.from(body).toString('latin1')).join()).not.toMatch(/did not pay|approveAt/)
  expect(await checkout.get('declined')).toEqual({ state: 'cancelled', reason: '(erased)' })
  await checkout.signal('waits', 'result', 'paid')
  await reaches('completed', 'waits')
  expect(await checkout('early', {})).toMatchObject({ charge: expect.any(String) })
})

test('re-encrypting moves a meanwhile, a signal and an answer to the new secret', async () => {
  const [old, fresh] = [secret(), secret()]
  const { store } = onceWith()
  const route = async (operation) => Response.json(await operation.handOver(checkout, {}), { status: 201 })
  const world = guarded({ store, secrets: [old] }, route, { resumable: true })
  const { checkout } = checkoutOn(world.guard)
  for (const key of ['answered', 'early']) await checkout.signal(key, 'result', 'declined', { tenant: 'shop' })
  for (const key of ['answered', 'waits']) await world.send(key)

  const both = createKeys({ store, secrets: [fresh, old] })
  for (const key of (await both.list()).keys) await both.reencrypt(key)
  const keys = createKeys({ store, secrets: [fresh] })
  expect(await shown(keys, 'answered')).toMatch(/response +201 \{"state":"cancelled"/)
  expect(await shown(keys, 'early')).toMatch(/result +kept +\S+ +"declined"/)
  expect(await shown(keys, 'waits')).toMatch(/result +waiting .*approveAt/)
})
