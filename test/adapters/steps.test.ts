import { randomUUID } from 'node:crypto'
import { afterAll, beforeAll, describe, expect, test } from 'vitest'
import { createGuard, openMemory } from '../../src/index.js'
import { frameworks } from '../support/frameworks.js'
import { post, silent } from '../support/http.js'
import { failing } from '../support/once.js'

// Next.js takes long to build, and uses the Fetch adapter, on which test/http runs steps.
describe.each(Object.entries(frameworks).filter(([name]) => name !== 'Next.js'))('steps in %s', (_name, framework) => {
  const app = { work: undefined }
  let served
  beforeAll(async () => {
    served = await framework.start(createGuard({ store: openMemory(), logger: silent, resumable: true }), app)
  })
  afterAll(() => void served.server.close().closeAllConnections())

  function checkout(handler) {
    const [key, effects] = [randomUUID(), []]
    app.work = ({ step }) => handler((name, work = () => name) => step(name, () => effects.push(name) && work()))
    return { effects, send: () => post(`${served.url}/pay`, key) }
  }

  test('a throw between steps is answered as paused, and the next retry finishes', async () => {
    const between = [failing(), () => {}]
    const { send, effects } = checkout(async (step) => ({
      json: [await step('charge').finally(between.shift()), await step('transfer')],
    }))
    expect([await send(), await send(), await send()]).toMatchObject([
      {
        status: 500,
        ...(framework.httpError && { headers: { 'idempotency-status': 'unknown', 'idempotency-paused': 'true' } }),
      },
      { status: 201, json: ['charge', 'transfer'], replayed: false },
      { status: 201, replayed: true },
    ])
    expect(effects).toEqual(['charge', 'transfer'])
  })

  test('a success after a caught doubt is replaced, with none of its own headers', async () => {
    const { send, effects } = checkout((step) =>
      step('charge', failing()).catch(() => ({ headers: { location: '/paid' }, json: { paid: true } })),
    )
    for (const { status, code, headers } of [await send(), await send()]) {
      expect({ status, code, location: headers.location, marked: headers['idempotency-status'] }).toEqual({
        status: 409,
        code: 'IDEMPOTENCY_CONFLICT',
        location: undefined,
        marked: 'unknown',
      })
    }
    expect(effects).toEqual(['charge'])
  })

  test('an uncaught doubt is answered as unknown on the retry', async () => {
    const { send, effects } = checkout((step) => step('charge', failing()))
    expect([await send(), await send(), effects]).toMatchObject([
      { status: 500 },
      { status: 409, code: 'IDEMPOTENCY_CONFLICT' },
      ['charge'],
    ])
  })
})
