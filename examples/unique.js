// One order is paid once, though each click brings a new key.
import { createGuard, openMemory } from 'unavez'
import { idempotent } from 'unavez/fetch'

const guard = createGuard({ store: openMemory() })
const options = { tenant: 'shop', route: 'POST /pay', unique: (_request, json) => json.orderId }
const pay = idempotent(guard, options, async (request) => {
  const { card } = await request.json()
  return Response.json({ card }, { status: card === 'expired' ? 402 : 201 })
})

async function click(card) {
  const headers = { 'Idempotency-Key': crypto.randomUUID() }
  const response = await pay(
    new Request('http://localhost/pay', { method: 'POST', headers, body: JSON.stringify({ orderId: 7, card }) }),
  )
  return `${response.status}${response.headers.has('Idempotent-Replayed') ? ' replayed' : ''}`
}
console.log(await click('expired'), await click('visa')) // 402 201
console.log(await click('visa'), await click('amex')) // 201 replayed 409
