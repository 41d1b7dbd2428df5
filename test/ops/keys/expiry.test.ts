/** An open key never expires, and nor does anything that it needs. */

import { expect, onTestFinished, test } from 'vitest'
import { until } from '../../../harness/processes.js'
import { releasedVersion } from '../../../harness/released.js'
import { toResponse } from '../../../src/http/response.js'
import { HANDLER } from '../../../src/http/run/outcome.js'
import { Run } from '../../../src/http/run/run.js'
import { createGuard, createKeys, createOnce, openMemory } from '../../../src/index.js'
import { underApiKey } from '../../support/credentials.js'
import { guarded } from '../../support/guarded.js'
import { silent } from '../../support/http.js'
import { failing, onceWith, settled } from '../../support/once.js'

const DAY = 86_400_000
const id = { tenant: 'shop', key: 'k' }
const ana = { by: 'ana', reason: 'asked the bank' }

/** Starts a process of another service, and waits until it has purged the store. */
async function sweep(store) {
  const once = createOnce({ store, name: 'other', sweepInterval: 1, logger: silent })
  let hasPurged = false
  once.subscribe(({ call }) => (hasPurged ||= call === 'purge'))
  await until('it has purged', () => hasPurged)
  await once.close()
}

const rowsIn = async (store) => (await store.list({ limit: 100 })).rows

test.each([
  ['unknown', (effect) => () => effect().then(failing()), {}],
  ['unknown', (effect) => () => effect().then(() => new Promise(() => {})), { timeout: '1d' }],
  ['paused', (effect) => (operation) => operation.step('charge', effect).then(failing()), { resumable: true }],
])('a key that is %s after 20 years has not run again', async (state, workOf, options) => {
  const { once, store, clock, info, keys } = onceWith({ ...options, wait: false })
  let effects = 0
  const work = workOf(async () => ++effects)
  void settled(once('k', {}, work))
  await until('it has had its effect', () => effects === 1)
  clock.ahead = 20 * 365 * DAY
  await sweep(store)
  const retry = settled(once('k', {}, work))
  await Promise.race([retry, until('it runs again', () => effects === 2).catch(() => {})])
  expect({ effects, ...(await info()), listed: (await keys.list({ state })).keys.length }).toMatchObject({
    effects: 1,
    state,
    expiresAt: Infinity,
    listed: 1,
  })
})

test('retention starts again when the key ends, and a completed key then expires', async () => {
  const { once, store, clock, keys } = onceWith()
  await settled(once('k', {}, failing()))
  clock.ahead = 200 * DAY
  await keys.resolve(id, { outcome: 'executed', value: 'paid' }, ana)
  const answers = []
  for (const days of [289, 291]) {
    clock.ahead = days * DAY
    await sweep(store)
    answers.push(await once('k', {}, () => 'again'))
  }
  expect(answers).toEqual(['paid', 'again'])
})

test('an unknown key that an earlier release stored for 90 days stays too', async () => {
  const released = await import(`${await releasedVersion()}/dist/index.js`)
  const { once, store, clock, keys } = onceWith()
  const old = released.createOnce({ store, tenant: 'shop', logger: silent })
  await settled(old('k', {}, failing()))
  await old.close()
  clock.ahead = 91 * DAY
  await sweep(store)
  expect({
    retry: (await settled(once('k', {}, () => 'again'))).code,
    listed: (await keys.list({ state: 'unknown' })).keys.length,
  }).toEqual({ retry: 'IDEMPOTENCY_CONFLICT', listed: 1 })
})

test('a run that died before its first step leaves no row for good', async () => {
  const { once, store, clock } = onceWith({ resumable: true, timeout: '1d' })
  void once('k', {}, () => new Promise(() => {}))
  await until('it is claimed', async () => (await store.get(id)).row)
  clock.ahead = 10 * DAY
  await sweep(store)
  expect((await store.get(id)).row.open).toBe(false)
  clock.ahead = 91 * DAY
  await sweep(store)
  expect((await store.get(id)).row).toBeUndefined()
})

test("an unknown key's large saved error outlasts the retention", async () => {
  const body = 'x'.repeat(300_000)
  const { send, store, clock } = guarded({ profile: 'stripe' }, () => new Response(body, { status: 500 }))
  await send('k')
  clock.ahead = 400 * DAY
  await sweep(store)
  expect((await send('k')).text.length).toBe(body.length)
})

test("the redirect that leads to an unknown key stays, so a retry to its target doesn't run", async () => {
  const { send, store, clock, runs } = guarded({}, (_operation, _runs, { url }) =>
    url.endsWith('/old') ? Response.redirect('http://api.test/pay', 307) : new Response(null, { status: 502 }),
  )
  await send('k', '{}', {}, '/old')
  await send('k', '{}')
  clock.ahead = 400 * DAY
  await sweep(store)
  expect({ code: (await send('k', '{}')).code, runs: runs.length }).toEqual({ code: 'IDEMPOTENCY_CONFLICT', runs: 2 })
})

test.each([
  [{}, {}],
  [
    { name: 'api', namespace: 'shop', tenantHeaders: ['host', 'account'] },
    { host: 'API.test:443', account: 'a|b' },
  ],
])(
  'a rotated credential does not run an open key again, nor a settled one in its retention: %o',
  async (options, sent) => {
    const clock = { ahead: 0 }
    const store = openMemory({ now: () => Date.now() + clock.ahead })
    const guard = createGuard({ store, logger: silent, ...options })
    onTestFinished(() => guard.close())
    const route = guard.route({})
    let runs = 0
    async function pay(credential, days) {
      clock.ahead = days * DAY
      await sweep(store)
      await send(credential)
    }
    async function send(credential) {
      const headers = { 'idempotency-key': 'k', ...sent }
      const request = { method: 'POST', url: '/pay', header: (name) => headers[name], body: () => Buffer.from('{}') }
      const run = await route.begin(underApiKey(guard, request), { tenant: credential }, 'POST /pay')
      if (run instanceof Run) await run.finish(toResponse({ status: 502, body: ++runs }), HANDLER)
    }
    await pay('old', 0)
    // No process ran in those days, and this retry comes before the first renewal.
    clock.ahead = 200 * DAY
    await send('new')
    await pay('new', 400)
    const keys = createKeys({ store })
    const [held] = (await keys.list({ state: 'unknown' })).keys
    await keys.resolve(held, { outcome: 'executed', response: { status: 201, body: {} } }, ana)
    await pay('new', 489)
    expect(runs).toBe(1)

    clock.ahead = 600 * DAY
    await sweep(store)
    expect((await rowsIn(store)).filter(({ tenant }) => /marker|old/.test(tenant))).toEqual([])
  },
)
