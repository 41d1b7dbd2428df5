// Crashes a checkout that waits at every point: when it is paid, called off, and left to expire.
import { createOnce } from 'unavez'
import { crashEverywhere } from 'unavez/testing'

const effects = []
const done = new Set()
/** A fake provider's call, and its look-up. */
const fake = (name) => ({
  work: ({ id }) => void (done.add(id) && effects.push(name)),
  reconcile: ({ id }) => ({ outcome: done.has(id) ? 'executed' : 'not-executed' }),
})
const [charge, refund, transfer] = ['charge', 'refund', 'transfer'].map(fake)

function start(store) {
  const once = createOnce({ store, tenant: 'shop', logger: { info() {}, warn() {}, error: console.error } })
  return once.define('checkout', async (_cart, { step, waitFor, cancel }) => {
    await step('charge', charge.work, { reconcile: charge.reconcile, undo: refund })
    if ((await waitFor('result', { timeout: '3d' })) !== 'paid') return cancel('The payer did not pay')
    await step('transfer', transfer.work, { reconcile: transfer.reconcile })
  })
}

async function endsOf(whenWaiting) {
  const call = (app) => app.run((checkout) => checkout('cart-1', { total: 5000 }))
  const trials = await crashEverywhere({ start, call, whenWaiting, effects })
  return [...new Set(trials.map((trial) => `${trial.state}: ${trial.effects.join(', ')}`))].join(' or ')
}
const pay = (app, { key }) => app.run((checkout) => checkout.signal(key, 'result', 'paid'))
const callOff = (app, { key }) => app.run((checkout) => checkout.cancel(key, { reason: 'Out of stock' }))
console.log(await endsOf(pay)) // completed: charge, transfer
console.log(await endsOf(callOff)) // cancelled: charge, refund
console.log(await endsOf(undefined)) // cancelled: charge, refund
