import { expect, test } from 'vitest'
import { HANDLER } from '../../src/http/run/outcome.js'
import { underApiKey } from '../support/credentials.js'
import { guarded } from '../support/guarded.js'

const DAY = 86_400_000

/** A guard whose tenant is a credential. Each call says how the API would answer it. */
function byCredential(options = {}) {
  const { guard, store, clock } = guarded(options)
  const route = guard.route({})
  async function send(key, status, bytes) {
    const header = (name) => (name === 'idempotency-key' ? key : undefined)
    const request = { method: 'POST', url: '/pay', header, body: () => Buffer.from('{}') }
    const run = await route.begin(underApiKey(guard, request), { tenant: 'key-1' }, 'POST *')
    if ('status' in run) return run.status
    await run.finish({ status, headers: {}, body: Buffer.alloc(bytes, 'x') }, HANDLER)
    return 'ran'
  }
  async function storedBytes() {
    await store.purge(1000)
    return (await store.list({ limit: 1000 })).rows.reduce((sum, { body }) => sum + body.length, 0)
  }
  return { send, store, clock, storedBytes }
}

test.each([409, 303, 500])(
  'a long %i to a credential never accepted is not stored, and does not run twice',
  async (status) => {
    const { send, clock, storedBytes } = byCredential()
    await send('k', status, 42_000)
    expect(await storedBytes()).toBeLessThan(700)
    clock.ahead = 89 * DAY
    expect(await send('k', 201, 1)).toBe(409)
  },
)

test.each([
  [404, 42_000],
  [404, 3000],
  [400, 100],
])(
  'a %i of %i bytes to a credential never accepted holds its key for a day, and then leaves nothing',
  async (status, bytes) => {
    const { send, store, clock, storedBytes } = byCredential()
    await send('k', status, bytes)
    expect(await storedBytes()).toBeLessThan(4000)
    clock.ahead = DAY - 60_000
    expect(await send('k', 201, 1)).toBe(bytes > 4096 ? 409 : status)
    clock.ahead = DAY + 60_000
    await storedBytes()
    const left = (await store.list({ limit: 1000 })).rows.map(({ tenant }) => tenant)
    expect(left.filter((tenant) => !tenant.includes('naming'))).toEqual([])
  },
)

test('a shorter answer that is no rejection is replayed for a day, and a very short one for good', async () => {
  const { send, store, clock, storedBytes } = byCredential()
  await send('short', 303, 3000)
  await send('tiny', 303, 100)
  // This process may keep its copy, so another one asks today.
  const sameDay = await byCredential({ store }).send('short', 201, 1)
  clock.ahead = DAY + 60_000
  expect(await storedBytes()).toBeLessThan(700)
  const later = { short: await send('short', 201, 1), tiny: await send('tiny', 201, 1) }
  expect({ sameDay, later }).toEqual({ sameDay: 303, later: { short: 409, tiny: 303 } })
})

test('once any process has seen the credential accepted, its refusals are stored in full', async () => {
  const first = byCredential()
  await first.send('paid', 201, 10)
  const { send } = byCredential({ store: first.store })
  await send('k', 404, 42_000)
  first.clock.ahead = 89 * DAY
  expect(await send('k', 201, 1)).toBe(404)
})

test('a key that is released lasts a day for a credential never accepted, and its retention for any other', async () => {
  const { send, store, clock, storedBytes } = byCredential()
  await send('before', 403, 10)
  await send('paid', 201, 10)
  await send('after', 403, 10)
  clock.ahead = 2 * DAY
  await storedBytes()
  const { rows } = await store.list({ limit: 1000 })
  expect(rows.filter(({ tenant }) => tenant === 'key-1').map(({ key }) => key)).toEqual(['after', 'paid'])
})
