import { expect, onTestFinished, test, vi } from 'vitest'
import { loadSettings } from '../../src/gateway/config.js'
import { GATEWAY_REFUSALS } from '../../src/gateway/refusals.js'
import { TURN_MS } from '../../src/gateway/tenants/namings.js'
import { Turns } from '../../src/gateway/tenants/turns.js'
import { createGuard, openMemory } from '../../src/index.js'
import { silent } from '../support/http.js'

async function startedTurns(store, tenant) {
  const guard = createGuard({ store, logger: silent })
  onTestFinished(() => guard.close())
  const turns = new Turns(loadSettings({ upstream: 'http://127.0.0.1:1', tenant }, {}), store, guard, silent)
  await turns.start()
  return turns
}

test('a gateway whose clock runs slow has stood down by the time that its successor may start', async () => {
  let now = 0
  const clock = vi.spyOn(performance, 'now').mockImplementation(() => now)
  onTestFinished(() => clock.mockRestore())
  const store = openMemory()
  const slow = await startedTurns(store, 'fixed:old')
  expect(await slow.take()).toHaveProperty('startsAt')

  const successor = await startedTurns(store, 'fixed:new')
  expect(await successor.take()).toHaveProperty('startsAt')
  now += 0.85 * TURN_MS
  expect(await slow.take()).toEqual({ refusal: GATEWAY_REFUSALS.superseded })
})
