/** Operations that take days, under the test app's clock and its crashes. */
import { describe, expect, test } from 'vitest'
import { idempotent } from '../../src/adapters/fetch.js'
import { createGuard, createOnce } from '../../src/index.js'
import { crashEverywhere, testApp } from '../../src/testing/index.js'
import { silent } from '../support/http.js'
import { settled } from '../support/once.js'
import { checkoutOn } from '../support/shop-orders.js'

const onceOn = (store, options = {}) => createOnce({ store, tenant: 'shop', logger: silent, ...options })
const pointsOf = (trials) => trials.map(({ point }) => point)
const endsOf = (trials) =>
  new Set(trials.filter(({ state }) => state !== 'unknown').map((t) => `${t.state}: ${t.effects}`))
const PAID = new Set(['completed: reserve,charge,transfer'])
const UNDONE = new Set(['cancelled: reserve,charge,refund,release'])

describe.each([true, false])('with background: %s', (background) => {
  test('the clock takes an operation through each sleep at its own time', async () => {
    const charged = []
    const app = testApp((store) =>
      onceOn(store, { background }).define('plan', async (_input, { step, sleep }) => {
        for (const month of [1, 2, 3]) {
          await sleep(`month ${month}`, '30d')
          await step(`charge ${month}`, () => charged.push(month))
        }
      }),
    )
    await settled(app.run((plan) => plan('k', {})))
    await app.advance('89d')
    expect(charged).toEqual([1, 2])
    await app.advance('1d')
    expect({ charged, ...(await app.run((plan) => plan.get('k'))) }).toEqual({ charged: [1, 2, 3], state: 'completed' })
  })

  test('a sweep finishes a batch, and one whose item waits for a month runs only a few times', async () => {
    let runs = 0
    const app = testApp((store) => {
      const once = onceOn(store, { background })
      const pay = once.define('pay', (delay, { sleep }) => sleep('due', delay))
      return once.define('payroll', async (delays, { each }) => {
        runs++
        const items = delays.map((input, at) => ({ key: `${delays.length}-${at}`, input }))
        return (await each('all', pay, items)).length
      })
    })
    await app.run((payroll) => payroll.start('now', Array(40).fill(0)))
    await app.sweep()
    expect(await app.run((payroll) => payroll.get('now'))).toEqual({ state: 'completed', value: 40 })

    runs = 0
    await settled(app.run((payroll) => payroll('later', [0, '30d'])))
    await app.advance('31d')
    expect(await app.run((payroll) => payroll.get('later'))).toEqual({ state: 'completed', value: 2 })
    expect(runs).toBeLessThan(10)
  })
})

test('the clock passes a wait for which the restarted app has no code', async () => {
  let starts = 0
  const app = testApp((store) =>
    onceOn(store).define('plan', (_input, { sleep }) => sleep('night', '1d'), { version: ++starts }),
  )
  app.crashAt('after outcome')
  await settled(app.run((plan) => plan('k', {})))
  await app.advance('2d')
  expect(await app.run((plan) => plan.get('k'))).toEqual({ state: 'waiting' })
})

/** `more` gets the list to which a checkout pushes. It drops the references from the effects' names. */
function crashCheckout(more) {
  const effects = []
  const plain = { push: (name) => effects.push(name.split(' ')[0]), length: 0 }
  return crashEverywhere({
    start: (store) => checkoutOn(onceOn(store), { effects: plain }).checkout,
    call: (app) => app.run((checkout) => checkout('k', {})),
    effects,
    ...more(plain),
  })
}

test('a checkout is crashed around its wait and its signal, which is sent again if it was lost', async () => {
  const whenWaiting = (app, { key, name }) => app.run((checkout) => checkout.signal(key, name, 'paid'))
  const trials = await crashCheckout(() => ({ whenWaiting }))
  expect(pointsOf(trials)).toEqual(
    expect.arrayContaining([
      'after start of result',
      'before signal result',
      'after signal result',
      'before end of result',
    ]),
  )
  expect(endsOf(trials)).toEqual(PAID)
})

test.each([
  ['times out', undefined],
  ['is cancelled', (app, { key }) => app.run((checkout) => checkout.cancel(key, { reason: 'Changed her mind' }))],
])('a checkout that %s is crashed around its cancel and its undos', async (_how, whenWaiting) => {
  const trials = await crashCheckout(() => ({ whenWaiting }))
  expect(pointsOf(trials)).toEqual(
    expect.arrayContaining(['before cancel', 'after cancel', 'after end of undo reserve']),
  )
  expect(endsOf(trials)).toEqual(UNDONE)
  expect(trials.find(({ point }) => point === 'before end of undo charge')).toMatchObject({
    state: 'unknown',
    effects: ['reserve', 'charge', 'refund'],
  })
})

test('a route is crashed around its hand-over, and around the answer that a later request stores', async () => {
  let checkout: ReturnType<typeof checkoutOn>['checkout']
  const trials = await crashCheckout((effects) => ({
    start(store) {
      const guard = createGuard({ store, logger: silent })
      checkout = checkoutOn(guard, { effects }).checkout
      return idempotent(guard, { tenant: 'shop', resumable: true }, async (request) =>
        Response.json(await guard.operationOf(request).handOver(checkout, {})),
      )
    },
    call: (app) => app.request('/checkout', { headers: { 'Idempotency-Key': 'k' } }),
    whenWaiting: (app, { key, name }) => app.run(() => checkout.signal(key, name, 'paid', { tenant: 'shop' })),
  }))
  expect(pointsOf(trials)).toEqual(expect.arrayContaining(['before hand-over', 'after hand-over', 'before answer']))
  expect(endsOf(trials)).toEqual(PAID)
})

test('an undo that is wrongly called repeatable is caught', async () => {
  const effects = []
  const error = await crashEverywhere({
    start: (store) =>
      onceOn(store).define('job', async (_input, { step, cancel }) => {
        await step('charge', () => effects.push('charge'), {
          undo: { work: () => effects.push('refund'), repeatable: '1d' },
        })
        return cancel('Out of stock')
      }),
    call: (app) => app.run((job) => job('k', {})),
    effects,
  }).catch((thrown) => thrown)
  expect(error.message).toContain('"refund" happened again after a crash before end of undo charge')
})

test('a batch is crashed everywhere, and pays no item twice', async () => {
  const effects = []
  const trials = await crashEverywhere({
    start(store) {
      const once = onceOn(store)
      const pay = once.define('pay', (_input, { step, key }) => step('send', () => effects.push(key)))
      const items = ['ana', 'luis'].map((key) => ({ key, input: {} }))
      return once.define('payroll', (_input, { each }) => each('all', pay, items))
    },
    call: (app) => app.run((payroll) => payroll.start('k', {})),
    effects,
  })
  expect(pointsOf(trials)).toEqual(expect.arrayContaining(['after start of all', 'before end of all']))
  expect(new Set(trials.filter(({ state }) => state === 'completed').map((t) => t.effects.length))).toEqual(
    new Set([2]),
  )
  expect(new Set(trials.map(({ state }) => state))).toEqual(new Set(['completed', 'unknown']))
})
