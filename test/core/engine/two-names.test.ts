/** One caller's key under two stored names, as during a change of settings or of credentials. */
import { describe, expect, onTestFinished, test } from 'vitest'
import { HANDLER } from '../../../src/http/author.js'
import { toResponse } from '../../../src/http/response.js'
import { createGuard, createKeys, openMemory } from '../../../src/index.js'
import { silent } from '../../support/http.js'
import { withTransactions } from '../../support/transactions.js'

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
    { policy: {}, caller: { tenant: 'old', identity: 'rotating' } },
    { policy: {}, caller: { tenant: 'new', identity: 'rotating' } },
  ],
}

function twoNames(names, work) {
  const clock = { ahead: 0 }
  const store = withTransactions(openMemory({ now: () => Date.now() + clock.ahead }))
  const begin = ({ policy, caller }, through = store) => {
    const guard = createGuard({ store: through, logger: silent, ...work })
    onTestFinished(() => void guard.close())
    return guard.route(policy).begin(request, caller, 'POST /pay')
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
})
