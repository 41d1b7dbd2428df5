import { expect, test } from 'vitest'
import { latch } from '../../support/http.js'
import { failing, settled } from '../../support/once.js'
import { ana, DAY, shop, theKey } from '../../support/shop-orders.js'

const NEW_ID = { outcome: 'not-executed', newId: true }

test.each(['before the verdict', 'after the verdict', 'after the next start'])(
  'a signal for an id that a verdict replaces is late, and leaves the wait to the new id: %s',
  async (when) => {
    const { checkout, once, hooks, ids, keys, clock, effects, problems } = shop({ once: { background: false } })
    hooks.charge = failing()
    await settled(checkout('k', {}))
    hooks.charge = undefined
    const old = { id: ids.charge }
    const sendOld = () => checkout.signal('k', 'result', 'failed', old)

    if (when === 'before the verdict') expect(await sendOld()).toBe('delivered')
    clock.ahead = DAY
    await keys.resolve(theKey, NEW_ID, { ...ana, step: 'charge' })
    if (when === 'after the verdict') expect(await sendOld()).toBe('late')
    expect(await settled(checkout('k', {}))).toMatchObject({ waiting: true })
    expect(await sendOld()).toBe('late')

    expect(await checkout.signal('k', 'result', 'paid', { id: ids.charge })).toBe('delivered')
    await once.runDue({ within: '1m' })
    expect([await sendOld(), effects, problems()]).toEqual([
      'late',
      ['reserve', 'charge', 'charge', 'transfer'],
      when === 'before the verdict' ? [] : ['late'],
    ])
    expect((await keys.list({ contradicted: true })).keys).toHaveLength(1)
  },
)

test('a step that a late doubt holds again is repeated under the id that is in doubt', async () => {
  const { once, keys, clock, info } = shop({ once: { background: false } })
  const [begun, hung, ids] = [latch(), latch(), []]
  const charge = ({ id }) => (ids.push(id) > 1 ? 'paid' : (begun.open() ?? hung.then(failing())))
  const job = once.define('job', (_input, { step }) => step('charge', charge, { repeatable: '7d' }))
  const first = settled(job('k', {}))
  await begun
  clock.ahead = DAY
  expect(await keys.resolve(theKey, NEW_ID, { ...ana, step: 'charge' })).toMatchObject({ done: true })
  hung.open()
  await first
  expect((await info()).state).toBe('unknown')
  expect([await job('k', {}), ids[1]]).toEqual(['paid', ids[0]])
})

test('a step that is repeated into a stored failure can get a new id between two repeats', async () => {
  const { once, info, clock, keys, reaches } = shop()
  const ids = []
  const charge = ({ id }) => (ids.push(id) && id === ids[0] ? failing()() : 'paid')
  const job = once.define('job', (_input, { step }) => step('charge', charge, { repeatable: '20h' }), {
    backoff: '10m',
  })
  await settled(job('k', {}))
  const { resumesAt, attempt } = await info()
  expect(resumesAt - attempt.graceEndsAt).toBeGreaterThan(60_000)
  clock.ahead = 8 * 60_000
  await keys.resolve(theKey, { outcome: 'not-executed', newId: true }, { ...ana, step: 'charge' })
  await reaches('completed')
  expect([ids.length, new Set(ids).size]).toEqual([2, 2])
})
