import { expect, test } from 'vitest'
import { until } from '../../../harness/processes.js'
import { createMetrics } from '../../../src/operator/index.js'
import { guarded } from '../../support/guarded.js'
import { latch } from '../../support/http.js'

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
