/** One caller's key under two stored names, as during a change of settings or of credentials. */

import { setTimeout as sleep } from 'node:timers/promises'
import { describe, expect, onTestFinished, test } from 'vitest'
import { until } from '../../harness/processes.js'
import { toResponse } from '../../src/http/response.js'
import { HANDLER } from '../../src/http/run/outcome.js'
import { Run } from '../../src/http/run/run.js'
import { createGuard, createKeys, openMemory } from '../../src/index.js'
import { underApiKey } from '../support/credentials.js'
import { intercepted } from '../support/guarded.js'
import { latch, silent } from '../support/http.js'
import { onceWith, settled } from '../support/once.js'
import { withTransactions } from '../support/transactions.js'

const PAST_LEASE = 31_000
const CREATED = toResponse({ status: 201, body: 'paid' })
const headers = { 'idempotency-key': 'k', 'stripe-account': 'acct_1' }
const request = { method: 'POST', url: '/pay', header: (name) => headers[name], body: () => Buffer.from('{}') }

/** How a request comes under the first name, and under the second. */
const NAMES = {
  'an account header': [
    { policy: {}, caller: { tenant: 'shop' } },
    { policy: { profile: 'stripe' }, caller: { tenant: 'shop' } },
  ],
  'a rotated credential': [
    { policy: {}, caller: { tenant: 'old' }, isApiKey: true },
    { policy: {}, caller: { tenant: 'new' }, isApiKey: true },
  ],
}

const PAST_GRACE = 8 * 60_000
const NEVER = new Promise(() => {})

/** `start` gets the store of a process that dies as soon as its claim is written. */
async function dieAfterClaim(store, start) {
  const claimed = latch()
  start(
    intercepted(store, (_call, perform) =>
      perform()
        .then(() => claimed.open())
        .then(() => NEVER),
    ),
  ).catch(() => {})
  await claimed
}

function twoNames(names, work) {
  const clock = { ahead: 0 }
  const store = withTransactions(openMemory({ now: () => Date.now() + clock.ahead }))
  const begin = ({ policy, caller, isApiKey }, through = store) => {
    const guard = createGuard({ store: through, logger: silent, ...work })
    onTestFinished(() => void guard.close())
    return guard.route(policy).begin(isApiKey ? underApiKey(guard, request) : request, caller, 'POST /pay')
  }
  const [first, second] = names
  return { clock, store, keys: createKeys({ store, logger: silent }), begin, first, second }
}

describe.each(Object.entries(NAMES))('with %s', (_name, names) => {
  test('a frozen run starts no step once the other name has taken its key', async () => {
    const { begin, first, second, clock } = twoNames(names, { resumable: true })
    const frozen = await begin(first)
    clock.ahead = PAST_LEASE
    const next = await begin(second)
    const paidBy = []
    await next.operation.step('pay', () => paidBy.push('next'))
    await frozen.operation.step('pay', () => paidBy.push('frozen')).catch(() => {})
    expect(paidBy).toEqual(['next'])
  })

  test('a frozen run gives no final answer once the other name has taken its key', async () => {
    const { begin, first, second, clock } = twoNames(names, { resumable: true })
    const frozen = await begin(first)
    clock.ahead = PAST_LEASE
    await (await begin(second)).operation.step('pay', () => {})
    const { instead } = await frozen.finish(toResponse({ status: 400, body: 'sold out' }), HANDLER)
    expect(instead?.status).toBe(409)
  })

  test('a frozen transaction cannot commit once the other name has taken its key', async () => {
    const { begin, first, second, clock } = twoNames(names, { transaction: true })
    const frozen = await begin(first)
    const paidBy = []
    frozen.operation.transaction(() => paidBy.push('frozen'))
    clock.ahead = PAST_LEASE
    const next = await begin(second)
    next.operation.transaction(() => paidBy.push('next'))
    await next.finish(CREATED, HANDLER)
    await frozen.finish(CREATED, HANDLER)
    expect(paidBy).toEqual(['next'])
  })

  test('a claim whose process died before it looked is not repeated beside the payment', async () => {
    const { begin, first, second, clock, store } = twoNames(names, { repeatable: '1h' })
    await (await begin(first)).finish(CREATED, HANDLER)
    await dieAfterClaim(store, (dying) => begin(second, dying))
    clock.ahead = PAST_LEASE
    expect(await begin(second)).not.toBeInstanceOf(Run)
  })
})

test('a key that verdicts have freed under both names runs, with the older operation id', async () => {
  const { begin, first, second, clock, store, keys } = twoNames(NAMES['an account header'], {})
  const lost = await begin(first)
  await lost.fail('throw')
  clock.ahead = 1000
  await dieAfterClaim(store, (dying) => begin(second, dying))
  clock.ahead = PAST_GRACE
  for (const key of (await keys.list({ state: 'unknown' })).keys) {
    await keys.resolve(key, { outcome: 'not-executed' }, { by: 'ana', reason: 'asked the bank' })
  }
  expect((await begin(second)).operation?.id).toBe(lost.operation.id)
})

test('a request that was paid under the old name is not called a reuse, while a real reuse holds the new name', async () => {
  const store = openMemory()
  await onceWith({ store, name: 'shop' }).once('k', { amount: 100 }, () => 'paid')
  await dieAfterClaim(store, (dying) =>
    onceWith({ store: dying, name: 'shop', namespace: 'new' }).once('k', { amount: 999 }, () => {}),
  )
  const { once } = onceWith({ store, name: 'shop', namespace: 'new' })
  expect(await settled(once('k', { amount: 100 }, () => 'paid again'))).toBe('paid')
})

test('a repeat does not start if its window ends while it looks under the other name', async () => {
  const { begin, second, clock, store } = twoNames(NAMES['an account header'], { repeatable: '1h' })
  await (await begin(second)).fail('throw')
  clock.ahead = 3_600_000 - 1000
  const slow = intercepted(store, (call, perform) => (call === 'get' ? sleep(1050).then(perform) : perform()))
  expect((await begin(second, slow)).status).toBe(503)
})

describe('a defined operation that is stored with and without a namespace', () => {
  const service = (options, paidBy) => {
    const { once, ...rest } = onceWith({ name: 'shop', sweepInterval: 5, ...options })
    return {
      ...rest,
      pay: once.define('pay', (_input, { step, tenant }) => step('pay', () => paidBy.push(tenant)), { backoff: 1 }),
    }
  }
  const isSettled = async (keys) =>
    (await keys.list()).keys.every(({ state }) => ['completed', 'released'].includes(state))

  test.each([
    ['after it was paid', (pay) => pay('k', {})],
    [
      'and has started under neither',
      (_pay, store) => dieAfterClaim(store, (dying) => service({ store: dying }, []).pay('k', {})),
    ],
  ])('%s pays once in the background', async (_name, before) => {
    const paidBy = []
    const { pay, store, clock, keys } = service({}, paidBy)
    await before(pay, store)
    await dieAfterClaim(store, (dying) => service({ store: dying, namespace: 'payouts' }, []).pay('k', {}))
    clock.ahead = PAST_LEASE
    await until('both are settled', () => isSettled(keys))
    expect(paidBy).toHaveLength(1)
  })

  test('a start that was acknowledged is paid, though its claim gives way to a released key and then fails', async () => {
    const paidBy = []
    const { pay, store, keys, clock } = service({}, paidBy)
    await service({ store, namespace: 'payouts' }, []).pay('another key', {})
    const refuse = () => Promise.reject(new Error('The store is down'))
    const noClaims = intercepted(store, (_call, perform, row) => (row.isClaim ? refuse() : perform()))
    await settled(service({ store: noClaims, namespace: 'payouts' }, []).pay.start('k', {}))
    await until('that claim is fenced', async () => (await keys.list({ state: 'released' })).keys.length === 1)
    clock.ahead = 1000

    const [looking, acknowledged] = [latch(), latch()]
    const failsElsewhere = intercepted(store, (call, perform, { tenant }) => {
      if (tenant === 'shop') return perform()
      looking.open()
      return call === 'get' ? acknowledged.then(perform) : refuse()
    })
    const first = settled(service({ store: failsElsewhere, background: false }, []).pay.start('k', {}))
    await looking
    await pay.start('k', {})
    acknowledged.open()
    expect((await first).code).toBe('IDEMPOTENCY_STORE_UNAVAILABLE')

    clock.ahead = PAST_LEASE
    await until('both are settled', () => isSettled(keys))
    expect(paidBy).toEqual(['shop'])
  })
})
