/** Runs the code of docs/stripe.md, with the real package, against a mock on loopback. */
import { mkdirSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs'
import { createKeys, openMemory } from 'unavez'
import { expect, onTestFinished, test } from 'vitest'
import { ROOT, until } from '../harness/processes.js'
import { post, serve, silent } from './support/http.js'
import { startStripe, WEBHOOK_SECRET } from './support/stripe-mock.js'

const HOUR = 3_600_000
const theKey = { tenant: 'merchant-1', key: 'k' }
const [, CODE] = /^```javascript\n([\s\S]*?)^```/m.exec(readFileSync(`${ROOT}/docs/stripe.md`, 'utf8'))

/** The page's program, with its surroundings replaced. It must never get to run with Stripe's own address. */
async function importRecipe(port, options) {
  const replacements = {
    'process.env.STRIPE_KEY, {': `'sk_test_x', { host: '127.0.0.1', port: ${port}, protocol: 'http',`,
    'process.env.STRIPE_WEBHOOK_SECRET': `'${WEBHOOK_SECRET}'`,
    "{ store: await openStore('sqlite:keys.db') }": 'globalThis.recipeOptions',
    'app.listen(3000)': 'export { app, checkout, guard }',
  }
  let code = CODE
  for (const [from, to] of Object.entries(replacements)) {
    expect(code).toContain(from)
    code = code.replace(from, to)
  }
  expect(code).toContain('telemetry: false')
  mkdirSync(`${ROOT}/.cache`, { recursive: true })
  const folder = mkdtempSync(`${ROOT}/.cache/stripe-`)
  onTestFinished(() => rmSync(folder, { recursive: true }))
  writeFileSync(`${folder}/main.js`, code)
  globalThis.recipeOptions = options
  return import(`${folder}/main.js`)
}

/** Its store's clock stands still, so nothing is tried again until the test moves that. */
async function shop(...troubles) {
  const stripe = Object.assign(await startStripe(), { troubles })
  const clock = { now: Date.now() }
  const store = openMemory({ now: () => clock.now })
  const { app, checkout, guard } = await importRecipe(stripe.port, { store, logger: silent, sweepInterval: 5 })
  onTestFinished(() => guard.close())
  const { url } = await serve(app)
  const keys = createKeys({ store, logger: silent })
  const info = () => keys.get(theKey)
  return {
    stripe,
    clock,
    guard,
    keys,
    info,
    buy: (card = 'pm_card_visa') =>
      post(`${url}/checkout`, 'k', JSON.stringify({ amount: 500, card }), { authorization: 'Bearer demo' }),
    cancel: () => checkout.cancel('k', { tenant: theKey.tenant, reason: 'Out of stock' }),
    webhook: (type = 'amount_capturable_updated', options?) => stripe.sendEvent(`${url}/webhook`, type, options),
    reaches: (state) => until(`it is ${state}`, async () => (await info()).state === state),
  }
}

test("a payment waits for its signed webhook, and is captured once, under its steps' ids", async () => {
  const { buy, webhook, reaches, stripe, info, guard, keys } = await shop()
  expect(await buy()).toMatchObject({ status: 202, json: { meanwhile: { clientSecret: 'pi_1_secret' } } })
  expect([
    await webhook(undefined, { secret: 'whsec_other' }),
    await webhook('created'),
    await webhook(undefined, { object: { metadata: { step: 'of-another-app' } } }),
    await webhook(undefined, { object: {} }),
    (await info()).signals,
  ]).toEqual([400, 200, 200, 200, []])

  expect([await webhook(), await webhook()]).toEqual([200, 200])
  await reaches('completed')
  expect(await buy()).toMatchObject({ status: 201, json: { value: { paymentIntent: 'pi_1', paid: true } } })
  const ids = (await info()).steps.filter(({ kind }) => kind === 'step').map(({ id }) => id)
  expect(stripe).toMatchObject({ effects: ['create', 'capture'], requests: ids })
  expect(await guard.find('pi_1')).toEqual({ ...theKey, step: 'authorize' })

  expect(await webhook('payment_failed')).toBe(200)
  expect((await keys.list({ contradicted: true })).keys).toMatchObject([theKey])
})

test('a webhook that comes before the answer is kept', async () => {
  const { buy, webhook, stripe } = await shop()
  stripe.beforeAnswer = () => webhook()
  expect([(await buy()).status, stripe.effects]).toEqual([201, ['create', 'capture']])
})

test('a decline cancels the PaymentIntent', async () => {
  const { buy, webhook, reaches, stripe } = await shop()
  await buy('pm_card_chargeDeclined')
  await webhook('payment_failed')
  await reaches('cancelled')
  expect(await buy('pm_card_chargeDeclined')).toMatchObject({ status: 402, json: { reason: 'The card was declined' } })
  expect(stripe.effects).toEqual(['create', 'cancel'])
})

test('a capture that is declined is not reported as paid', async () => {
  const { buy, webhook, reaches, stripe } = await shop()
  await buy()
  stripe.declinesCapture = true
  await webhook()
  await reaches('completed')
  expect((await buy()).json.value).toEqual({ paymentIntent: 'pi_1', paid: false })
})

test('a payer who never comes has it cancelled once, though that undo was in doubt', async () => {
  const { buy, reaches, stripe, clock, info } = await shop(undefined, 'lost', 429)
  await buy()
  clock.now += 25 * HOUR
  await reaches('unknown')
  expect((await info()).stepInDoubt).toBe('undo authorize')
  clock.now += 60_000
  await reaches('cancelled')
  expect([stripe.effects, stripe.intents[0].status]).toEqual([['create', 'cancel'], 'canceled'])
})

test.each([400, 401, 403, 429])('a %i to the only request proves no effect', async (status) => {
  const { buy, cancel, reaches, stripe } = await shop(status)
  expect((await buy()).json.state).toBe('paused')
  await cancel()
  await reaches('cancelled')
  expect([stripe.effects, stripe.requests.length]).toEqual([[], 1])
})

test.each([
  ["a 429 to the package's own retry", ['lost', 429]],
  ["a proxy's 502", ['proxy']],
])('%s proves nothing, so a cancel finds the PaymentIntent and undoes it', async (_name, troubles) => {
  const { buy, cancel, reaches, stripe, clock } = await shop(...troubles)
  expect((await buy()).json.state).toBe('unknown')
  await cancel()
  clock.now += 60_000
  await reaches('cancelled')
  expect([stripe.effects, new Set(stripe.requests).size]).toEqual([['create', 'cancel'], 2])
})

test('a stored 500 is repeated for an hour, and then a person gives the step a new id', async () => {
  const { buy, reaches, stripe, clock, keys, info } = await shop('crash')
  for (const _try of [1, 2]) expect((await buy()).json.state).toBe('unknown')
  const resolve = () =>
    keys.resolve(theKey, { outcome: 'not-executed', newId: true }, { by: 'ana', reason: 'Not there' })
  expect(await resolve()).toMatchObject({ done: false, refusal: 'too-early' })
  clock.now += HOUR
  expect(await resolve()).toMatchObject({ done: true })
  await reaches('waiting')
  const [{ id, formerIds }] = (await info()).steps
  expect(stripe).toMatchObject({ effects: ['create'], requests: [...formerIds, ...formerIds, id] })
})
