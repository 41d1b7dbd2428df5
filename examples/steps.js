// A checkout in steps that fails twice, and charges once.
import { createGuard, openMemory } from 'unavez'
import { idempotent } from 'unavez/fetch'

// Stand-ins for your database and providers. The card's first answer is lost, and the bank is down at first.
const [orders, charges, transfers] = [[], new Map(), []]
let bankIsDown = true
const saveOrder = async (cart) => ({ id: orders.push(cart) })
async function chargeCard(total, id) {
  charges.set(id, { id: 'ch_1', total })
  throw Object.assign(new Error('The connection broke'), { code: 'ECONNRESET' })
}
async function sendToSeller(total, id) {
  if (bankIsDown) throw Object.assign(new Error('The bank is down'), { code: 'ECONNREFUSED' })
  transfers.push({ total, id })
}

const guard = createGuard({ store: openMemory() })
const merchants = new Map([['Bearer demo', 'merchant-1']])
const tenant = (request) => merchants.get(request.headers.get('authorization'))

const checkout = idempotent(guard, { tenant, resumable: true }, async (request) => {
  const cart = await request.json() // A throw here holds nothing.
  const { step } = guard.operationOf(request)
  const order = await step('order', () => saveOrder(cart))
  const charge = await step('charge', ({ id }) => chargeCard(cart.total, id), {
    reconcile: ({ id }) =>
      charges.has(id) ? { outcome: 'executed', value: charges.get(id) } : { outcome: 'not-executed' },
  })
  await step('transfer', ({ id }) => sendToSeller(cart.total, id), {
    classifyError: (error) => (error.code === 'ECONNREFUSED' ? 'not-executed' : undefined),
  })
  return Response.json({ order: order.id, charge: charge.id }, { status: 201 })
})

const headers = { Authorization: 'Bearer demo', 'Idempotency-Key': 'cart-1' }
const send = () =>
  checkout(new Request('http://localhost/checkout', { method: 'POST', headers, body: '{"total":5000}' })).then(
    (response) => response.text(),
    (error) => error.message,
  )

console.log(await send()) // The connection broke
console.log(await send()) // The bank is down
bankIsDown = false
console.log(await send()) // {"order":1,"charge":"ch_1"}
console.log(orders.length, charges.size, transfers.length) // 1 1 1
