/** Nobody can free what is known to have had its effect. */
import { expect, test } from 'vitest'
import { until } from '../../../harness/processes.js'
import { guarded } from '../../support/guarded.js'
import { latch } from '../../support/http.js'
import { failing, failure, onceWith, settled } from '../../support/once.js'

const id = { tenant: 'shop', key: 'k' }
const ana = { by: 'ana', reason: 'asked the bank' }
const PAST_GRACE = 8 * 60_000
const NOT_EXECUTED = { outcome: 'not-executed' }

test.each([
  ['gave a value that cannot be stored', () => new Response('paid')],
  ['gave too large a value', () => 'x'.repeat(1024 * 1024)],
  ['said that it was executed, and threw', ({ setOutcome }) => setOutcome('executed') ?? failing()()],
])('"not executed" is refused for a step that %s', async (_name, work) => {
  const { once, keys, clock, info } = onceWith({ resumable: true })
  let effects = 0
  const charge = (context) => ++effects && work(context)
  const run = () => settled(once('k', {}, ({ step }) => step('charge', charge, { reconcile: () => NOT_EXECUTED })))
  await run()
  clock.ahead = PAST_GRACE
  const refusals = [
    (await keys.resolve(id, NOT_EXECUTED, ana)).refusal,
    (await keys.resolve(id, NOT_EXECUTED, { ...ana, force: true })).refusal,
  ]
  await run()
  expect({ refusals, effects, hadEffect: (await info()).hadEffect }).toEqual({
    refusals: ['had-effect', 'had-effect'],
    effects: 1,
    hadEffect: true,
  })
  await keys.resolve(id, { outcome: 'executed', value: 'paid' }, ana)
  expect(await run()).toBe('paid')
})

test('a late result with no value holds a step again that a verdict had freed', async () => {
  const { once, keys, clock, info } = onceWith({ resumable: true })
  const late = latch()
  let effects = 0
  const run = () => settled(once('k', {}, ({ step }) => step('charge', () => ++effects && late)))
  const frozen = run()
  await until('its step runs', () => effects === 1)
  clock.ahead = PAST_GRACE
  await keys.resolve(id, NOT_EXECUTED, ana)
  late.open(new Response('paid'))
  await frozen
  await run()
  expect({ effects, state: (await info()).state }).toEqual({ effects: 1, state: 'unknown' })
})

test('force free is refused for a key that a verdict settled as executed, whatever its status', async () => {
  const { send, keys, runs, info } = guarded({}, () => Promise.reject(failure()))
  await settled(send('k'))
  await keys.resolve(id, { outcome: 'executed', response: { status: 409, body: { paid: true } } }, ana)
  const { refusal } = await keys.free(id, ana)
  await settled(send('k'))
  expect({ refusal, runs: runs.length, hadEffect: (await info('k')).hadEffect }).toEqual({
    refusal: 'not-freeable',
    runs: 1,
    hadEffect: true,
  })
})

test.each([
  ['setOutcome', ({ setOutcome }) => setOutcome('executed') ?? new Response(null, { status: 422 })],
  ['a header', () => new Response(null, { status: 422, headers: { 'idempotency-outcome': 'executed' } })],
])('force free is refused for a 4xx that %s declared executed', async (_name, handler) => {
  const { send, keys } = guarded({}, handler)
  await send('k')
  expect((await keys.free(id, ana)).refusal).toBe('not-freeable')
})
