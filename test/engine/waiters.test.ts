import { setTimeout as sleep } from 'node:timers/promises'
import { expect, test } from 'vitest'
import { until } from '../../harness/processes.js'
import { openMemory } from '../../src/index.js'
import { createMetrics } from '../../src/ops/console/index.js'
import { guarded, intercepted } from '../support/guarded.js'
import { latch } from '../support/http.js'

test('one tenant cannot take all the waiters', async () => {
  const finish = latch()
  const handler = () => finish.then(() => new Response('paid', { status: 201 }))
  const { send, guard, keys, runs } = guarded({ profile: 'cord', limits: { waiters: 20 } }, handler)
  const registry = createMetrics({ watch: [guard], keys })
  const greedy = Array.from({ length: 19 }, () => send('k'))
  await until('its share waits', () => guard.engine.load.waiters === 18)
  const refused = await send('k')
  const other = [1, 2].map(() => send('k', '{}', { tenant: 'other' }))
  await until("the other's duplicate waits", () => guard.engine.load.waiters === 19)
  finish.open()

  const statuses = new Set((await Promise.all([...greedy, ...other])).map(({ status }) => status))
  expect({ statuses: [...statuses], runs: runs.length }).toEqual({ statuses: [201], runs: 2 })
  expect(refused.json).toMatchObject({
    code: 'IDEMPOTENCY_IN_FLIGHT',
    detail: expect.stringContaining('the 20 requests'),
  })
  expect(await registry.metrics()).toContain('unavez_limit_refusals_total{limit="waiters"} 1')
})

test("a waiter's later claim has the whole store timeout, however long its request waited at first", async () => {
  const store = { delayMs: 0 }
  const slow = intercepted(openMemory(), (_name, perform) => sleep(store.delayMs).then(perform))
  const { engine } = guarded({ store: slow, storeTimeout: '4s' }).guard
  const terms = {
    resumable: false,
    transactional: false,
    timeoutMs: 30_000,
    graceMs: 0,
    retentionMs: 60_000,
    repeatableMs: 0,
  }
  const request = { tenant: 'shop', key: 'k', fingerprint: 'a'.repeat(40), labels: {}, route: '', wait: true, terms }
  const first = await engine.decide(request)
  // This leaves its first claim a tenth of the timeout.
  const waiting = engine.decide({ ...request, waitedMs: 4000 })
  await until('it waits', () => engine.load.waiters === 1)
  store.delayMs = 450
  await first.attempt.withdraw()
  const { kind, attempt } = await waiting
  store.delayMs = 0
  await attempt?.withdraw()
  expect(kind).toBe('run')
})
