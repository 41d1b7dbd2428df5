import { randomBytes } from 'node:crypto'
import { expect, test } from 'vitest'
import { until } from '../../harness/processes.js'
import { openMemory } from '../../src/index.js'
import { guarded, intercepted } from '../support/guarded.js'
import { latch } from '../support/http.js'
import { failing } from '../support/once.js'
import { checkoutOn } from '../support/shop-orders.js'

const tenant = 'shop'
const statusOf = ({ state }) => ({ completed: 201, cancelled: 402, released: 422 })[state] ?? 202

function checkoutRoute(options = {}, answer = (progress) => Response.json(progress, { status: statusOf(progress) })) {
  const world = guarded(
    { sweepInterval: 5, ...options },
    async (operation, runs) => answer(await operation.handOver(made.checkout, { run: runs.length }), operation),
    { resumable: true },
  )
  const made = checkoutOn(world.guard)
  const reaches = (state) => until(`it is ${state}`, async () => (await world.info('k'))?.state === state)
  return { ...world, ...made, reaches }
}

test('one key and one id go from the request through a wait to its end, whose first answer is replayed', async () => {
  const { send, checkout, effects, runs, reaches, info, keys } = checkoutRoute({
    secrets: [randomBytes(32).toString('hex')],
  })
  const waiting = { state: 'waiting', meanwhile: { approveAt: 'charge_2' } }
  expect(await send('k')).toMatchObject({ status: 202, json: { ...waiting, started: true } })
  expect(await send('k')).toMatchObject({ status: 202, json: { ...waiting, started: false }, replayed: false })
  expect((await send('k', '{"amount":1}')).code).toBe('IDEMPOTENCY_KEY_REUSED')

  await checkout.signal('k', 'result', 'paid', { tenant })
  await reaches('completed')
  const done = { status: 201, json: { state: 'completed', value: { charge: 'charge_2' }, started: false } }
  expect(await send('k')).toMatchObject({ ...done, replayed: false })
  expect(await send('k')).toMatchObject({ ...done, replayed: true })
  expect(runs).toEqual(Array(3).fill((await info('k')).operationId))
  expect([effects, (await keys.list()).keys.length]).toEqual([['reserve', 'charge', 'transfer'], 1])
  expect(await checkout.get('k', { tenant })).toEqual({ state: 'completed', value: { charge: 'charge_2' } })
})

test('a retry meets the rule for a request in flight while a step runs', async () => {
  const { send, hooks } = checkoutRoute()
  const [started, slow] = [latch(), latch()]
  hooks.charge = () => started.open() ?? slow
  const first = send('k')
  await started
  expect((await send('k')).code).toBe('IDEMPOTENCY_IN_FLIGHT')
  slow.open()
  expect((await first).status).toBe(202)
})

test('no status frees the key, and neither a 5xx nor a throw after the end is stored', async () => {
  const answers = [429, 500, 'throw', 201]
  const { send, checkout, effects, info } = checkoutRoute({ profile: 'colombia' }, (progress) => {
    const status = answers.shift()
    return status === 'throw' ? failing()() : Response.json(progress, { status })
  })
  await checkout.signal('k', 'result', 'paid', { tenant })
  for (const status of [429, 500]) {
    const sent = await send(status === 429 ? 'waits' : 'k')
    expect([sent.status, sent.headers.get('idempotency-status')]).toEqual([status, 'unknown'])
  }
  await expect(send('k')).rejects.toThrow()
  expect(await send('k')).toMatchObject({ status: 200, json: { state: 'completed' } })
  expect(await send('k')).toMatchObject({ status: 200, replayed: true })
  expect([(await info('waits')).state, effects.filter((name) => name === 'charge').length]).toEqual(['waiting', 2])
})

test('a doubt is given as progress, and a cancel too, while a plain route answers a cancelled key with 409', async () => {
  const { send, checkout, hooks, effects } = checkoutRoute()
  hooks.charge = failing()
  for (const started of [true, false]) {
    const sent = await send('k')
    expect([sent.json, sent.headers.get('idempotency-status')]).toEqual([{ state: 'unknown', started }, 'unknown'])
  }
  await checkout.cancel('k', { tenant, reason: 'By hand', undo: false })
  for (const replayed of [false, true])
    expect(await send('k')).toMatchObject({ status: 402, json: { reason: 'By hand' }, replayed })
  await checkout.cancel('early', { tenant, reason: 'By hand' })
  expect(await send('early')).toMatchObject({ status: 409, code: 'IDEMPOTENCY_CANCELLED' })
  expect(effects).toEqual(['reserve', 'charge'])
})

test('only starting over frees the key, for another request with another id', async () => {
  const { send, guard, runs } = guarded(
    { profile: 'colombia' },
    async ({ handOver }, _runs, request) => {
      const progress = await handOver(pay, await request.json())
      return Response.json(progress, { status: statusOf(progress) })
    },
    { resumable: true },
  )
  const pay = guard.define('pay', async ({ amount }, { step, startOver }) =>
    (await step('send', () => amount < 5)) ? amount : startOver(),
  )
  expect(await send('k')).toMatchObject({ status: 422, json: { state: 'released', started: true } })
  expect(await send('k', '{"amount":1}')).toMatchObject({ status: 201, json: { value: 1, started: true } })
  expect(new Set(runs).size).toBe(2)
})

test('a step before or after it is refused, on a retry too', async () => {
  const effects = []
  const pay = ({ step }) => step('pay', () => effects.push('pay'))
  const after = checkoutRoute({}, (_progress, operation) => pay(operation))
  for (const _try of [1, 2]) await expect(after.send('k')).rejects.toThrow(/its key is handed over/)
  expect(effects).toEqual([])

  const before = guarded({}, (operation) => pay(operation).then(() => operation.handOver(made.checkout, {})), {
    resumable: true,
  })
  const made = checkoutOn(before.guard)
  await expect(before.send('k')).rejects.toThrow(/before any step/)
  const plain = guarded({}, (operation) => operation.handOver(made.checkout, {}))
  await expect(plain.send('k')).rejects.toThrow(/needs a route with resumable: true/)
  const foreign = guarded({}, (operation) => operation.handOver(made.checkout, {}), { resumable: true })
  await expect(foreign.send('k')).rejects.toThrow(/another guard/)
  expect(made.effects).toEqual([])
})

test('if the store fails as the key is handed over, nothing runs, and the retry begins it', async () => {
  let isDown = true
  const store = intercepted(openMemory(), (name, perform, row) =>
    isDown && name === 'swap' && row.isClaim ? Promise.reject(new Error('down')) : perform(),
  )
  const { send, effects } = checkoutRoute({ store })
  expect([(await send('k')).status, effects]).toEqual([503, []])
  isDown = false
  expect((await send('k')).json).toMatchObject({ state: 'waiting', started: true })
})

test('in observe mode, or with no key, each request runs the operation under its own id', async () => {
  for (const [mode, key] of [
    ['observe', 'k'],
    ['optional', undefined],
  ]) {
    const { send, runs, checkout } = checkoutRoute({ mode })
    for (const _request of [1, 2]) expect((await send(key)).json).toMatchObject({ state: 'waiting', started: true })
    for (const id of runs) expect((await checkout.get(id, { tenant })).state).toBe('waiting')
  }
})

test('a key under an account header is signalled through the tenant that find gives, and through no other', async () => {
  const { send, guard, checkout, ids } = checkoutRoute({ profile: 'stripe' })
  await send('k', undefined, { 'stripe-account': 'acct_1' })
  const found = await guard.find(ids.charge)
  await expect(checkout.get('k', { tenant: 'shop|stripe-account=acct_1' })).rejects.toThrow(/stored name/)
  expect(await checkout.signal(found.key, 'result', 'paid', { tenant: found.tenant, id: ids.charge })).toBe('delivered')
  await until('it is paid', async () => (await checkout.get('k', { tenant: found.tenant })).state === 'completed')
})

test('a retry is not given the progress of another request that has taken its key meanwhile', async () => {
  const [arrived, slow] = [latch(), latch()]
  const { send, guard } = guarded(
    { background: false },
    async ({ handOver }, runs, request) => {
      if (runs.length === 2) await (arrived.open() ?? slow)
      const progress = await handOver(pay, await request.json())
      return Response.json(progress, { status: statusOf(progress) })
    },
    { resumable: true },
  )
  const pay = guard.define('pay', async ({ amount }, { waitFor, startOver }) =>
    amount < 5 || (await waitFor('approved', { timeout: '1d' })) ? amount : startOver(),
  )
  await send('k')
  const retry = send('k')
  await arrived
  await pay.signal('k', 'approved', false, { tenant })
  await guard.runDue({ within: '1m' })
  expect(await send('k', '{"amount":1}')).toMatchObject({ status: 201, json: { value: 1 } })
  slow.open()
  expect((await retry).json).toEqual({ state: 'released', started: false })
})

test('an answer that does not wait for it never completes the key', async () => {
  const held = latch()
  const store = intercepted(openMemory(), async (name, perform, row) => {
    if (name === 'swap' && row.isClaim) await held
    return perform()
  })
  let handing
  const { send, guard } = guarded(
    { store },
    ({ handOver }) => {
      handing = handOver(made.checkout, {})
      return new Response(null, { status: 202 })
    },
    { resumable: true },
  )
  const made = checkoutOn(guard)
  const { status } = await send('k')
  held.open()
  await handing.catch(() => {})
  expect([status, made.effects]).toEqual([500, []])
})
