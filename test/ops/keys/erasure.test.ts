import { randomBytes } from 'node:crypto'
import { expect, test } from 'vitest'
import { acceptanceOf } from '../../../src/engine/storage/markers.js'
import { encodeNote } from '../../../src/engine/storage/notes.js'
import { guarded } from '../../support/guarded.js'
import { latch } from '../../support/http.js'
import { row } from '../../support/stores.js'

const SIGNED = { by: 'ana', reason: 'the customer left' }

test("a tenant's data goes from every row of the store, and its keys stay taken", async () => {
  const [running, finish] = [latch(), latch()]
  const handler = async (_operation, _runs, request) => {
    const { status = 201, large, waits } = await request.json()
    if (waits) await (running.open() ?? finish)
    return new Response(large ? randomBytes(300_000) : `for ${request.headers.get('whose')}`, { status })
  }
  const labels = (request) => ({ email: request.headers.get('whose') })
  const plain = guarded({}, handler, { labels })
  const { store, keys, clock } = plain
  const brief = guarded({ store, retention: '1s' }, handler, { labels })
  const accounts = guarded({ store, name: 'accounts', tenantHeaders: ['account'] }, handler, { labels })
  const pay = (key, body = {}, { send } = plain) =>
    send(key, JSON.stringify(body), { whose: 'SECRET', account: 'a1' }, '/people/SECRET')
  await Promise.all([
    pay('paid'),
    pay('large', { large: true }),
    pay('unknown', { status: 500 }),
    pay('released', { status: 429 }),
  ])
  await Promise.all([pay('expired', {}, brief), pay('account', {}, accounts)])
  await store.insert(row('', { ...acceptanceOf('shop'), body: encodeNote(1) }))
  const neighbours = () =>
    Promise.all(['shop2', 'shop|a=b'].map((tenant) => plain.send('n', '{}', { tenant, whose: 'kept' })))
  await neighbours()
  clock.ahead = 2000
  const slow = pay('slow', { waits: true })
  await running

  expect(await keys.eraseTenant('shop', { ...SIGNED, dryRun: true })).toMatchObject({ erased: 5, running: 1 })
  expect((await pay('paid')).text).toBe('for SECRET')
  expect(await keys.eraseTenant('shop', SIGNED)).toMatchObject({
    names: ['shop', 'shop|account=a1'],
    erased: 5,
    running: 1,
  })
  finish.open()
  await slow
  expect(await keys.eraseTenant('shop', SIGNED)).toMatchObject({ erased: 1, empty: 5, running: 0 })

  const { rows } = await store.list({ limit: 100 })
  const holdsData = ({ tenant, body }) => /chunk|accepted/.test(tenant) || Buffer.from(body).includes('SECRET')
  expect({
    rowsWithData: rows.filter(holdsData).map(({ tenant, key }) => `${tenant} ${key}`),
    paid: (await pay('paid')).status,
    unknown: (await plain.info('unknown')).state,
    erasures: (await plain.info('paid')).history.length,
    neighbours: (await neighbours()).map(({ text }) => text),
  }).toEqual({ rowsWithData: [], paid: 409, unknown: 'unknown', erasures: 1, neighbours: ['for kept', 'for kept'] })
})

test('the report no longer names an erased tenant', async () => {
  const { send, guard, keys } = guarded({ mode: 'optional' })
  await Promise.all([send(undefined), send(undefined, '{}', { tenant: 'other' })])
  await guard.close()
  const named = async () => (await keys.report()).rows.map(({ tenant }) => tenant).sort()
  const before = await named()
  await keys.eraseTenant('shop', SIGNED)
  expect({ before, after: await named() }).toEqual({ before: ['other', 'shop'], after: ['*', 'other'] })
})

test('a tenant whose name is stored escaped is erased, with or without an account header', async () => {
  const { send, keys, store } = guarded({ profile: 'stripe' })
  const tenant = 'auth0|42'
  await send('own', '{}', { tenant })
  await send('account', '{}', { tenant, 'stripe-account': 'acct_1' })
  await guarded({ store }).send('neighbour', '{}', { tenant: 'auth0%7C42' })
  expect(await keys.eraseTenant(tenant, SIGNED)).toMatchObject({ erased: 2 })
  const kept = (await keys.list()).keys.filter(({ stored }) => stored !== 'nothing')
  expect(kept.map(({ key }) => key)).toEqual(['neighbour'])
})
