/** An attempt that another has overtaken still reports its result. */
import { expect, test } from 'vitest'
import { until } from '../../../harness/processes.js'
import { openMemory } from '../../../src/index.js'
import { guarded } from '../../support/guarded.js'
import { latch } from '../../support/http.js'
import { failing, onceWith, settled } from '../../support/once.js'
import { withTransactions } from '../../support/transactions.js'

const id = { tenant: 'shop', key: 'k' }
const ana = { by: 'ana', reason: 'asked the bank' }
const PAST_GRACE = 8 * 60_000

test('a late value is taken while its step runs again, so no fallback follows a payment', async () => {
  const { once, keys, clock } = onceWith({ resumable: true })
  const [late, again, effects] = [latch(), latch(), []]
  const charges = [() => late.then(() => effects.push('card')), () => again.then(failing())]
  const run = () =>
    once('k', {}, ({ step }) =>
      step('charge', charges.shift(), { classifyError: () => true }).catch(() =>
        step('wallet', () => effects.push('wallet')),
      ),
    )
  const first = settled(run())
  await until('its step runs', async () => (await keys.get(id))?.steps.length === 1)
  clock.ahead = PAST_GRACE
  await keys.resolve(id, { outcome: 'not-executed' }, ana)
  const second = run()
  await until('its step runs again', async () => (await keys.get(id)).steps[0].state === 'running')
  late.open()
  await first
  again.open()
  expect({ value: await second, effects }).toEqual({ value: 1, effects: ['card'] })
})

test("the first attempt's late rejection does not beat its repeat's success", async () => {
  const answers = [latch(), latch()]
  const { send, clock, runs } = guarded({ repeatable: '20h' }, (_operation, all) => answers[all.length - 1])
  const first = send('k')
  await until('it runs', () => runs.length === 1)
  clock.ahead = 31_000
  const repeat = send('k')
  await until('it runs again', () => runs.length === 2)
  answers[0].open(new Response('insufficient funds', { status: 402 }))
  const { headers } = await first
  answers[1].open(new Response('paid', { status: 201 }))
  await repeat
  expect([headers.get('idempotency-status'), (await send('k')).text]).toEqual(['unknown', 'paid'])
})

test('a 4xx that committed what it wrote cannot be force freed', async () => {
  const store = withTransactions()
  const { send, keys } = guarded({ store, transaction: true }, ({ transaction }) => {
    transaction(() => {})
    return new Response(null, { status: 402 })
  })
  await send('k')
  expect((await keys.free(id, ana)).refusal).toBe('not-freeable')
})

test('after a start-over the steps get the same new ids, also from a restored copy of the key', async () => {
  const ids = []
  const definedOn = (store, handler) => onceWith({ store }).once.define('pay', handler, { backoff: '1h' })
  const [original, restored] = [openMemory(), openMemory()]
  await settled(definedOn(original, ({ length }, { startOver }) => startOver() ?? failing(length)())('k', []))
  await restored.insert({ ...(await original.get(id)).row, lifetime: 1e12 })
  for (const store of [original, restored]) {
    await definedOn(store, (_input, { step }) => step('pay', (context) => ids.push(context.id)))('k', [])
  }
  expect(ids[1]).toBe(ids[0])
})

test("a step's large value comes back though no process has renewed it", async () => {
  const { once, clock } = onceWith({ resumable: true })
  const value = 'x'.repeat(100_000)
  await settled(once('k', {}, ({ step }) => step('charge', () => value).then(failing())))
  clock.ahead = 200 * 86_400_000
  expect(await once('k', {}, ({ step }) => step('charge', () => 'again'))).toBe(value)
})
