import { expect, test, vi } from 'vitest'
import { createOnce, openMemory } from '../../../src/index.js'

const logger = { info() {}, warn() {}, error: vi.fn() }
// With this lease, a close that waited for the store would outlast the test.
const options = { tenant: 'queue', logger, lease: '1h', storeTimeout: '50ms' }
const refused = { code: 'IDEMPOTENCY_STORE_UNAVAILABLE' }

test('close does not wait for a store that refuses to open', async () => {
  const once = createOnce({ ...options, store: () => Promise.reject(new Error('down')) })
  await expect(once('k', {}, () => 1)).rejects.toMatchObject(refused)
  await once.close()
  expect(logger.error).not.toHaveBeenCalledWith(expect.anything(), 'shutdown fault')
}, 10_000)

test('close does not wait for a store that hangs, which is closed with nothing written if it opens later', async () => {
  let open
  const once = createOnce({ ...options, store: () => new Promise((resolve) => (open = resolve)) })
  await expect(once('k', {}, () => 1)).rejects.toMatchObject(refused)
  await once.close()
  const store = openMemory()
  await new Promise((close) => open({ ...store, close }))
  expect((await store.list({ limit: 1 })).rows).toEqual([])
}, 10_000)
