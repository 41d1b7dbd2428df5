/** These bytes were written by a release. They must open in every later one, so never write the fixture again. */
import { expect, test } from 'vitest'
import { createOnce, openMemory } from '../../../src/index.js'
import { packKey } from '../../../src/stores/kit/packed-key.js'
import { rowName } from '../../../src/stores/redis/layout.js'
import records from '../../fixtures/records-format-1.json'
import { guarded } from '../../support/guarded.js'

test('records of format 1 replay, stay held, and keep their request', async () => {
  const store = openMemory()
  for (const [key, body] of Object.entries(records)) {
    await store.insert({
      tenant: 'shop',
      key,
      revision: 1,
      open: key === 'held',
      body: Buffer.from(body, 'base64'),
      claimedAt: undefined,
      lifetime: 60_000,
    })
  }
  const { send, info, runs } = guarded({ store, secrets: ['11'.repeat(32)] })
  for (const id of ['plain', 'encrypted'])
    expect(await send(id)).toMatchObject({ status: 201, replayed: true, json: { id } })
  expect([(await send('held')).code, (await send('freed', '{}')).code, runs]).toEqual([
    'IDEMPOTENCY_CONFLICT',
    'IDEMPOTENCY_KEY_REUSED',
    [],
  ])
  expect(await info('held')).toMatchObject({
    cause: 'status-500',
    labels: { order: 'ñ-1' },
    attempt: { source: 'http', route: 'POST *' },
  })
  expect(await createOnce({ store, tenant: 'shop' })('once', { amount: 100, at: new Date(0) }, () => 'again')).toEqual({
    id: 'once',
  })
})

test('a key is looked for where it was put', () => {
  const key = '550e8400-e29b-41d4-a716-446655440000'
  expect(packKey(key).toString('hex')).toBe('ff550e8400e29b41d4a716446655440000')
  expect(rowName({ tenant: 'shop', key: 'order-1' }).toString()).toBe('unavez:{47}shop\0order-1')
})
