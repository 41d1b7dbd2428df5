import { onTestFinished } from 'vitest'
import { until } from '../../harness/processes.js'
import { createKeys, createOnce, openStore } from '../../src/index.js'
import { silent } from './http.js'

/** A running service, whose payouts go to `bank.paid` in the background unless `bank.isDown`. */
export async function startPayouts(url, bank, logger = silent) {
  const store = await openStore(url, { logger })
  const once = createOnce({ store, logger: silent, name: 'payouts', tenant: 'shop' })
  const send = (key) => (bank.isDown ? Promise.reject(new Error('refused')) : bank.paid.push(key))
  const payOut = once.define(
    'pay-out',
    (_input, { key, step }) => step('send', () => send(key), { classifyError: () => true }),
    {
      backoff: '1s',
      maxBackoff: '1s',
      maxAttempts: Infinity,
    },
  )
  let stopping
  const stop = () => (stopping ??= once.close().then(() => store.close()))
  onTestFinished(stop)
  const keys = createKeys({ store, logger: silent })
  const count = async (state) => (await keys.list({ state, limit: 1000 })).keys.length
  const reaches = (state, wanted) => until(`${wanted} are ${state}`, async () => (await count(state)) === wanted)
  return { store, once, payOut, stop, count, reaches }
}

/** Leaves so many payouts due, with no process running, and returns the bank, which is up again. */
export async function queuePayouts(url, count) {
  const bank = { isDown: true, paid: [] }
  const { payOut, stop } = await startPayouts(url, bank)
  await Promise.all(Array.from({ length: count }, (_, n) => payOut(`payout-${n}`, {}).catch(() => {})))
  await stop()
  bank.isDown = false
  return bank
}
