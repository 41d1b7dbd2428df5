/** A key is found again after the settings that name its tenant or its service have changed. */
import { describe, expect, test } from 'vitest'
import { until } from '../../harness/processes.js'
import { createGuard, openMemory } from '../../src/index.js'
import { guarded, intercepted } from '../support/guarded.js'
import { latch } from '../support/http.js'

const onHost = { tenantHeaders: ['host'] }

describe.concurrent('a change of settings', () => {
  test.for([
    ['adds an account header', {}, onHost, { host: 'api.test' }],
    ['drops an account header', onHost, {}, { host: 'api.test' }],
    [
      'swaps one account header for another',
      onHost,
      { tenantHeaders: ['x-account'] },
      { host: 'api.test', 'x-account': '1' },
    ],
    ['goes from ietf to stripe', {}, { profile: 'stripe' }, { tenant: 'auth0|42' }],
    ['goes from stripe to ietf', { profile: 'stripe' }, {}, { tenant: 'auth0|42', 'stripe-account': 'acct_1' }],
    ['adds a namespace', {}, { name: 'payouts', formerNames: ['http'], namespace: 'payouts' }, {}],
    ['drops a namespace', { name: 'payouts', namespace: 'payouts' }, { name: 'payouts' }, {}],
  ])('that %s finds the old key', async ([_name, before, after, headers], context) => {
    const first = guarded(before, undefined, {}, context)
    await first.send('k', undefined, headers)
    const { send, runs } = guarded({ ...after, store: first.store }, undefined, {}, context)
    const retries = [await send('k', undefined, headers), await send('k', undefined, headers)]
    context
      .expect({ replayed: retries.map(({ replayed }) => replayed), runs })
      .toEqual({ replayed: [true, true], runs: [] })
    context.expect((await send('new', undefined, headers)).status).toBe(201)
  })

  test('is seen by a process that still has the old settings', async (context) => {
    const old = guarded({}, undefined, {}, context)
    await old.send('warm')
    const changed = guarded({ ...onHost, store: old.store }, undefined, {}, context)
    await changed.send('k', undefined, { host: 'api.test' })
    context.expect((await old.send('k', undefined, { host: 'api.test' })).replayed).toBe(true)
  })

  test('keeps an unknown key held', async (context) => {
    const first = guarded({}, () => new Response(null, { status: 500 }), {}, context)
    await first.send('k', undefined, { host: 'api.test' })
    const { send, runs } = guarded({ ...onHost, store: first.store }, undefined, {}, context)
    const retry = await send('k', undefined, { host: 'api.test' })
    context.expect({ code: retry.code, runs }).toEqual({ code: 'IDEMPOTENCY_CONFLICT', runs: [] })
  })

  test('one host is one account, with or without its default port or a final dot', async (context) => {
    const { send, runs } = guarded(onHost, undefined, {}, context)
    const replayed = []
    for (const host of ['api.test:443', 'api.test', 'API.test.:80', 'api.test:8443', 'other.test']) {
      replayed.push((await send('k', undefined, { host })).replayed)
    }
    const reuse = await send('k', '{}', { host: 'api.test' })
    context.expect({ replayed, reuse: reuse.status, runs: runs.length }).toEqual({
      replayed: [false, true, true, false, false],
      reuse: 422,
      runs: 3,
    })
  })

  test('a released request keeps its operation id under another spelling of its host', async (context) => {
    const { send, runs, clock } = guarded(onHost, () => new Response('', { status: 429 }), {}, context)
    for (const host of ['api.test', 'api.test:443', 'api.test', 'api.test:443']) {
      await send('k', undefined, { host })
      clock.ahead += 1000
    }
    context.expect({ runs: runs.length, ids: new Set(runs).size }).toEqual({ runs: 4, ids: 1 })
  })

  test('two spellings that both claim before either looks do not both run', async (context) => {
    const bothClaimed = latch()
    let claims = 0
    const store = intercepted(openMemory(), async (call, perform) => {
      const result = await perform()
      if (call === 'insert' && ++claims === 2) bothClaimed.open()
      return bothClaimed.then(() => result)
    })
    const { send, runs } = guarded({ ...onHost, store }, undefined, {}, context)
    await Promise.all(['api.test', 'api.test:443'].map((host) => send('k', undefined, { host })))
    const retry = await send('k', undefined, { host: 'api.test' })
    context.expect({ status: retry.status, runs: runs.length }).toEqual({ status: 201, runs: 1 })
  })
})

describe('two services on one store', () => {
  test('reconcile needs a name, and the error gives the one that keeps the old keys', () => {
    expect(() => createGuard({ store: openMemory(), reconcile: async () => undefined })).toThrow(/write name: 'http'/)
  })

  test('namespace needs a name, since two services with none would be taken for one', () => {
    expect(() => createGuard({ store: openMemory(), namespace: 'payouts' })).toThrow(/namespace needs a name/)
  })

  test.each([{ name: 'http' }, { name: 'payouts', formerNames: ['http'] }])(
    'a reconciler with %j is not asked about the keys of a guard that has no name',
    async (names) => {
      const fail = () => new Response(null, { status: 500 })
      const unnamed = guarded({}, fail)
      await unnamed.send('theirs')
      unnamed.clock.ahead = 1000
      await guarded({ name: 'pay', store: unnamed.store }, fail).send('ours')
      const asked = new Set()
      guarded({
        name: names.name,
        formerNames: [...(names.formerNames ?? []), 'pay'],
        store: unnamed.store,
        reconcile: async ({ key }) => void asked.add(key),
        sweepInterval: 5,
      })
      // Keys are taken up in the order of their claims.
      await until('its own key is asked about', () => asked.has('ours'))
      expect([...asked]).toEqual(['ours'])
    },
  )

  test("the second is refused the first's key, with the name of the first and the way out", async () => {
    const ledger = guarded({ name: 'ledger' })
    await ledger.send('k')
    const payouts = guarded({ name: 'payouts', store: ledger.store })
    expect({ ...(await payouts.send('k')), runs: payouts.runs }).toMatchObject({
      status: 409,
      code: 'IDEMPOTENCY_OTHER_SERVICE',
      text: expect.stringMatching(/ledger.*namespace.*formerNames/),
      runs: [],
    })
  })

  test('a renamed service replays its old keys, and reconciles them', async () => {
    const before = guarded({ name: 'pay' }, ({ key }) => new Response(null, { status: key === 'paid' ? 201 : 500 }))
    await Promise.all([before.send('paid'), before.send('held')])
    const reconcile = async () => ({ outcome: 'executed', response: { status: 202 } })
    const { send, info, runs } = guarded({
      name: 'payouts',
      formerNames: ['pay'],
      store: before.store,
      reconcile,
      sweepInterval: 5,
    })
    await until('it is settled', async () => (await info('held')).state === 'completed')
    expect({ paid: (await send('paid')).status, held: (await send('held')).status, runs }).toEqual({
      paid: 201,
      held: 202,
      runs: [],
    })
  })
})

test('a reconciler with nothing due reads no key, however many are unknown', async () => {
  const before = guarded({ name: 'payouts' }, () => new Response(null, { status: 500 }))
  for (let number = 0; number < 50; number++) await before.send(`k${number}`)
  before.clock.ahead = 5000
  const pages = []
  const watched = {
    ...before.store,
    list: (query) => before.store.list(query).then((page) => pages.push({ ...page, query }) && page),
  }
  const asked = new Set()
  const options = { name: 'payouts', store: watched, reconcile: async ({ key }) => void asked.add(key) }
  const first = guarded({ ...options, sweepInterval: 20 })
  await until('each is asked about', () => asked.size === 50)
  await first.guard.close()

  // The store's clock goes back, so nothing falls due, and a new process starts.
  before.clock.ahead = 0
  pages.length = 0
  guarded({ ...options, sweepInterval: 1 })
  await until('it has swept', () => pages.length > 10)
  expect(pages.flatMap(({ rows }) => rows)).toEqual([])
})
