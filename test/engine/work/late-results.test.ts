import { expect, test } from 'vitest'
import { until } from '../../../harness/processes.js'
import { latch } from '../../support/http.js'
import { failing, onceWith, settled } from '../../support/once.js'

const PAST_LEASE = 31_000
const REPEATABLE = { repeatable: '1h', classifyError: ({ code }) => code === 'ECONNREFUSED' }
const contradictionsIn = (events) => events.filter(({ type }) => type === 'contradiction').length

test.each([
  ['a repeat', { repeatable: '1h' }],
  ['a reconciler', { reconcile: () => ({ outcome: 'executed', value: 'held' }) }],
])('a late result of a step that %s settled, and that the handler undid, raises no alarm', async (_name, options) => {
  const { once, info, clock, events } = onceWith({ resumable: true })
  const decline = (hold) =>
    once('k', {}, async ({ step, startOver }) => {
      await step('hold', hold, options)
      await step('return', () => {})
      startOver()
    })
  const late = latch()
  const frozen = settled(decline(() => late))
  await until('its step runs', async () => (await info()).steps.length === 1)
  clock.ahead = PAST_LEASE
  await decline(() => 'held')
  late.open('held')
  await frozen
  expect({ state: (await info()).state, alarms: contradictionsIn(events) }).toEqual({ state: 'released', alarms: 0 })
})

test.each([
  ['a step', (once, work) => once('k', {}, ({ step }) => step('pay', work, REPEATABLE), { resumable: true })],
  ['a whole call', (once, work) => once('k', {}, work, REPEATABLE)],
])('a repeat of %s that had no effect does not contradict a verdict that the first try had', async (_name, run) => {
  const { once, keys, clock, events } = onceWith()
  await settled(run(once, failing()))
  const [started, late] = [latch(), latch()]
  const repeat = settled(
    run(once, () => {
      started.open()
      return late.then(failing('ECONNREFUSED'))
    }),
  )
  await started
  clock.ahead = PAST_LEASE
  const signature = { by: 'ana', reason: 'asked the bank' }
  const { done } = await keys.resolve({ tenant: 'shop', key: 'k' }, { outcome: 'executed', value: 'paid' }, signature)
  late.open()
  await repeat
  expect({ done, alarms: contradictionsIn(events) }).toEqual({ done: true, alarms: 0 })
})
