/** A handler chooses its path by the error that it caught, so every run must get the same error. */
import createError from 'http-errors'
import { expect, test } from 'vitest'
import { failing, onceWith, settled } from '../../support/once.js'

const id = { tenant: 'shop', key: 'k' }
const NO_EFFECT = { classifyError: () => true }

/** What `look` makes of the error, in the first run and in the resumed one. */
async function caughtInEachRun(thrown, look, options = {}) {
  const service = onceWith({ resumable: true, ...options })
  const seen = []
  const handler = async ({ step }) => {
    await step('charge', () => Promise.reject(thrown), NO_EFFECT).catch((error) => seen.push(look(error)))
    await step('notify', () => {})
    await failing()()
  }
  for (let runs = 0; runs < 2; runs++) await settled(service.once('k', {}, handler))
  return { seen, body: Buffer.from((await service.store.get(id)).row.body).toString() }
}

class CardError extends Error {
  decline_code = 'insufficient_funds'
  raw = { amount: 100n, reasons: ['limit'] }
}

test.each([
  [
    new CardError('Your card was declined'),
    ({ name, message, decline_code, raw }) => ({ name, message, decline_code, raw }),
  ],
  [
    new TypeError('fetch failed', { cause: Object.assign(new Error('refused'), { code: 'ECONNREFUSED' }) }),
    ({ code, cause }) => [code, cause.code, cause instanceof Error],
  ],
  [createError(402, 'No funds'), ({ status, expose, message }) => [status, expose, message]],
  [{ declined: true }, (error) => error],
  ['declined', (error) => error],
])('%o is the same on each run', async (thrown, look) => {
  expect((await caughtInEachRun(thrown, look)).seen).toEqual([look(thrown), look(thrown)])
})

test('it is encrypted like a value', async () => {
  const { seen, body } = await caughtInEachRun(new CardError('4242'), ({ message }) => message, {
    secrets: ['11'.repeat(32)],
  })
  expect({ seen, isReadable: /4242|insufficient/.test(body) }).toEqual({ seen: ['4242', '4242'], isReadable: false })
})

test("a member that is not plain data, such as a client's settings, is not stored", async () => {
  const config = { headers: { authorization: 'Bearer secret' }, transform() {} }
  const loop = { secret: 1 }
  Object.assign(loop, { loop })
  const thrown = Object.assign(new Error('402'), { config, loop, status: 402 })
  const { seen, body } = await caughtInEachRun(thrown, ({ status }) => status)
  expect({ seen, leaks: body.includes('secret') }).toEqual({ seen: [402, 402], leaks: false })
})

test('an error that no step follows keeps only its class and code', async () => {
  const { once, store } = onceWith({ resumable: true })
  await settled(once('k', {}, ({ step }) => step('hold', () => 1).then(() => step('charge', failing(), NO_EFFECT))))
  expect(Buffer.from((await store.get(id)).row.body).includes('card 4242')).toBe(false)
})
