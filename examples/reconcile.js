// A reconciler settles an unknown key by asking the provider.
import { createGuard, openMemory } from 'unavez'
import { idempotent } from 'unavez/fetch'

const provider = new Map()
const guard = createGuard({
  store: openMemory(),
  name: 'payouts',
  sweepInterval: '50ms',
  async reconcile({ operationId }) {
    const payment = provider.get(operationId)
    // Return undefined if you cannot tell.
    return payment ? { outcome: 'executed', response: { status: 201, body: payment } } : { outcome: 'not-executed' }
  },
})

const merchants = new Map([['Bearer demo', 'merchant-1']])
const tenant = (request) => merchants.get(request.headers.get('authorization'))
const pay = idempotent(guard, { tenant }, (request) => {
  provider.set(guard.operationOf(request).id, { paid: true })
  return new Response('The provider timed out', { status: 504 })
})
const headers = { Authorization: 'Bearer demo', 'Idempotency-Key': 'k' }
const send = () => pay(new Request('http://localhost/pay', { method: 'POST', headers }))

console.log((await send()).status) // 504
await new Promise((resolve) => setTimeout(resolve, 500))
console.log(await (await send()).text()) // {"paid":true}
