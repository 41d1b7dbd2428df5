import { expect, test } from 'vitest'
import { openMemory } from '../../../src/index.js'
import { intercepted } from '../../support/guarded.js'
import { failing, failure, onceWith, settled } from '../../support/once.js'
import { withTransactions } from '../../support/transactions.js'

/** A store that refuses every call about a key from the moment that `outage.begun` is set. */
function failingStore() {
  const outage = { begun: false }
  const memory = openMemory()
  return { outage, memory, store: intercepted(memory, (_call, perform) => (outage.begun ? failing()() : perform())) }
}

const options = { resumable: true, storeTimeout: 50, lease: 200 }

test('a final answer that is not saved is withheld, because a later run may go another way', async () => {
  const { outage, store } = failingStore()
  const { once } = onceWith({ ...options, store })
  const ended = await settled(
    once('k', {}, async ({ step }) => {
      await step('order', () => 'saved')
      outage.begun = true
      return 'sold out, so not charged'
    }),
  )
  expect(ended).toMatchObject({ code: 'IDEMPOTENCY_IN_FLIGHT', retryable: true })
})

test('a step whose commit may have landed is not reported as having had no effect', async () => {
  const { outage, store, memory } = failingStore()
  const { begin } = withTransactions(memory, async (land) => {
    await land()
    outage.begun = true
    throw failure()
  })
  const { once, events } = onceWith({ ...options, store: { ...store, begin } })
  let credits = 0
  const ended = await settled(
    once('k', {}, ({ step }) =>
      step('credit', ({ transaction }) => transaction(() => credits++), { transaction: true }),
    ),
  )
  expect({ credits, code: ended.code, event: events.find(({ type }) => type === 'step').outcome }).toEqual({
    credits: 1,
    code: 'IDEMPOTENCY_IN_FLIGHT',
    event: 'unknown',
  })
})
