import { expect, test } from 'vitest'
import { until } from '../../../harness/processes.js'
import { guarded } from '../../support/guarded.js'
import { silent } from '../../support/http.js'
import { failing, failure, onceWith, settled } from '../../support/once.js'

const ana = { by: 'ana', reason: 'mended' }

test("setOutcome('not-executed') between steps pauses the key, and says how to start over", async () => {
  const [charges, warnings] = [[], []]
  const logger = { ...silent, warn: (_fields, message) => warnings.push(message) }
  let isBankDown = true
  const { send, info } = guarded({ resumable: true, logger }, async ({ step, setOutcome }) => {
    await step('charge', ({ id }) => charges.push(id))
    if (!isBankDown) return Response.json({}, { status: 201 })
    setOutcome('not-executed')
    return new Response(null, { status: 503 })
  })
  await send('k')
  const { state } = await info('k')
  isBankDown = false
  expect({ state, retry: (await send('k')).status, charges: charges.length }).toEqual({
    state: 'paused',
    retry: 201,
    charges: 1,
  })
  expect(warnings.join()).toMatch(/operation\.startOver\(\)/)
})

test.each([
  [
    'before a step',
    ({ step, startOver }, effect) =>
      step('hold', effect)
        .then(startOver)
        .then(() => step('pay', effect)),
  ],
  ['inside a step', ({ step, startOver }, effect) => step('hold', () => effect() && startOver())],
])('startOver() %s is an error, and forgets nothing', async (_name, handler) => {
  const { once, info } = onceWith({ resumable: true })
  let effects = 0
  const run = () => settled(once('k', {}, (operation) => handler(operation, () => ++effects)))
  expect((await run()).message).toMatch(/startOver\(\).*after the last step/)
  await run()
  expect({ effects, steps: (await info()).steps.length }).toEqual({ effects: 1, steps: 1 })
})

test('startOver() needs a resumable operation', async () => {
  const { once } = onceWith()
  await expect(once('k', {}, ({ startOver }) => startOver())).rejects.toThrow(/resumable: true.*setOutcome/)
})

test.each([[undefined], [['11'.repeat(32)]]])(
  'a defined operation that starts over and throws runs again by itself, under new ids',
  async (secrets) => {
    const { once, info } = onceWith({ sweepInterval: 5, secrets })
    const ids = []
    const pay = once.define(
      'pay',
      async ({ amount }, { step, startOver }) => {
        await step('hold', ({ id }) => ids.push(id))
        if (ids.length === 3) return amount
        await step('return', () => {})
        startOver()
        throw failure()
      },
      { backoff: 1 },
    )
    await settled(pay('k', { amount: 100 }))
    await until('it is over', async () => !['running', 'paused'].includes((await info()).state))
    expect({ state: (await info()).state, ids: new Set(ids).size }).toEqual({ state: 'completed', ids: 3 })
    expect(await pay('k', { amount: 100 })).toBe(100)
  },
)

test('each start-over counts towards maxAttempts, until a person lets it try again', async () => {
  const { once, info, keys } = onceWith({ sweepInterval: 5 })
  let holds = 0
  const pay = once.define(
    'pay',
    async (_input, { step, startOver }) => {
      await step('hold', () => ++holds)
      startOver()
      await failing()()
    },
    { backoff: 1, maxAttempts: 3 },
  )
  const untilHeld = () => until('it is held', async () => (await info()).cause === 'keeps-failing')
  await pay.start('k', {})
  await untilHeld()
  expect(holds).toBe(3)
  await keys.resolve({ tenant: 'shop', key: 'k' }, { outcome: 'not-executed' }, ana)
  await untilHeld()
  expect(holds).toBe(6)
})

test('a defined operation that starts over and returns is released', async () => {
  const { once, info } = onceWith()
  const pay = once.define('pay', (_input, { startOver }) => startOver() ?? 'declined')
  expect({ value: await pay('k', {}), state: (await info()).state }).toEqual({ value: 'declined', state: 'released' })
})
