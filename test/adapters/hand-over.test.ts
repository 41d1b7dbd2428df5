import { randomUUID } from 'node:crypto'
import { afterAll, beforeAll, describe, expect, test } from 'vitest'
import { createGuard, openMemory } from '../../src/index.js'
import { frameworks } from '../support/frameworks.js'
import { latch, post, silent } from '../support/http.js'
import { LONG } from '../support/long.js'
import { failure } from '../support/once.js'

const tenant = 'shop'
const HELD = { 'idempotency-status': 'unknown' }

/** The framework, on a guard whose one operation charges and then waits. */
function served(framework, profile) {
  const guard = createGuard({ store: openMemory(), logger: silent, resumable: true, profile })
  const app = { work: undefined, interruption: undefined }
  const charges = new Map()
  const checkout = guard.define('checkout', async ({ amount }, { key, step, waitFor }) => {
    await step('charge', () => charges.get(key)())
    return { amount, result: await waitFor('result', { timeout: '1d', meanwhile: 'approve it' }) }
  })
  let started
  beforeAll(async () => {
    started = await framework.start(guard, app)
  })
  afterAll(() => {
    started.server.close().closeAllConnections()
    return guard.close()
  })

  return function newOrder() {
    const key = randomUUID()
    const order = { charges: 0, runs: 0, duringCharge() {}, afterHandOver() {} }
    charges.set(key, () => ++order.charges && order.duringCharge())
    app.interruption = undefined
    app.work = async ({ handOver }, cart) => {
      const run = ++order.runs
      const progress = await handOver(checkout, cart)
      order.afterHandOver()
      return { status: progress.state === 'completed' ? 201 : 202, headers: { 'x-run': `${run}` }, json: progress }
    }
    const requestIds = new Set()
    /** Every answer has outer middleware's headers, made for that very request. */
    async function send(body?) {
      const origin = `https://${randomUUID()}.test`
      const answer = await post(`${started.url}/pay`, key, body, { origin, 'x-idempotency-key': key })
      if (framework.clearsHeadersOnError && answer.headers['content-type'].startsWith('text/plain')) return answer
      expect(answer.headers).toMatchObject({
        'access-control-allow-origin': origin,
        'x-request-id': expect.any(String),
      })
      expect(requestIds).not.toContain(answer.headers['x-request-id'])
      requestIds.add(answer.headers['x-request-id'])
      return answer
    }
    const reaches = (state) =>
      expect.poll(() => checkout.get(key, { tenant }), { interval: 5 }).toMatchObject({ state })
    async function pay() {
      await checkout.signal(key, 'result', 'paid', { tenant })
      await reaches('completed')
    }
    return Object.assign(order, { app, send, pay, reaches })
  }
}

const WAITING = { state: 'waiting', meanwhile: 'approve it' }
const COMPLETED = { state: 'completed', value: { amount: 100, result: 'paid' }, started: false }

function suiteOf(framework) {
  describe('by default', () => {
    const newOrder = served(framework, undefined)

    test('an answer before the end is sent, and the first one after it is stored', async () => {
      const order = newOrder()
      for (const started of [true, false]) {
        const answer = await order.send()
        expect(answer).toMatchObject({ status: 202, json: { ...WAITING, started }, replayed: false })
        expect(answer.headers).not.toHaveProperty('idempotency-status')
      }
      expect((await order.send('{"amount":1}')).code).toBe('IDEMPOTENCY_KEY_REUSED')
      await order.pay()
      for (const replayed of [false, true]) {
        const answer = await order.send()
        expect(answer).toMatchObject({ status: 201, json: COMPLETED, headers: { 'x-run': '3' }, replayed })
        expect(answer.headers).not.toHaveProperty('idempotency-status')
      }
      expect(order).toMatchObject({ charges: 1, runs: 3 })
    })

    test('a throw after the hand-over frees nothing, and is not stored', async () => {
      const order = newOrder()
      async function expectThrows() {
        for (const status of framework.httpError ? [500, 429, 400] : [500]) {
          order.afterHandOver = () => {
            throw status === 500 ? failure() : framework.httpError(status)
          }
          const marks = framework.httpError && { headers: HELD }
          expect(await order.send()).toMatchObject({ status, replayed: false, ...marks })
        }
        order.afterHandOver = () => {}
      }
      await expectThrows()
      expect(await order.send()).toMatchObject({ status: 202, json: { ...WAITING, started: false } })
      await order.pay()
      await expectThrows()
      for (const replayed of [false, true])
        expect(await order.send()).toMatchObject({ status: 201, json: COMPLETED, replayed })
      expect(order.charges).toBe(1)
    })

    test("outer middleware's own answer during a step leaves the operation running", async () => {
      const [order, charging, charged] = [newOrder(), latch(), latch()]
      order.app.interruption = charging
      order.duringCharge = () => charging.open() ?? charged
      const marks = framework.marksOtherAnswers !== false && { headers: HELD }
      expect(await order.send()).toMatchObject({ status: 429, ...marks })
      order.app.interruption = undefined
      expect((await order.send()).code).toBe('IDEMPOTENCY_IN_FLIGHT')
      charged.open()
      await order.reaches('waiting')
      await order.pay()
      expect([await order.send(), order.charges]).toMatchObject([{ status: 201, json: COMPLETED }, 1])
    })
  })

  describe('under colombia', () => {
    const newOrder = served(framework, 'colombia')

    test("a retry's success goes out as a 200, with the handler's headers", async () => {
      const order = newOrder()
      expect(await order.send()).toMatchObject({ status: 202, json: { ...WAITING, started: true } })
      const retry = { status: 200, headers: { 'x-run': '2', 'content-type': expect.stringContaining('json') } }
      expect(await order.send()).toMatchObject({ ...retry, json: { ...WAITING, started: false } })
      await order.pay()
      for (const _answer of ['stored', 'replayed'])
        expect(await order.send()).toMatchObject({ status: 200, headers: { 'x-run': '3' }, json: COMPLETED })
      expect(order).toMatchObject({ charges: 1, runs: 3 })
    })
  })
}

for (const [name, framework] of Object.entries(frameworks)) {
  // Next.js has to build its app first.
  describe(`handOver in ${name}`, name === 'Next.js' ? LONG : {}, () => suiteOf(framework))
}
