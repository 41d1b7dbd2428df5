// Observe mode counts a duplicate, and the key replays once it is enforced.
import { createGuard, createKeys, openMemory } from 'unavez'
import { idempotent } from 'unavez/fetch'

const store = openMemory()
let paid = 0
const serve = (guard) => idempotent(guard, { tenant: 'shop' }, () => Response.json({ paid: ++paid }))
const send = (pay) => pay(new Request('http://localhost/pay', { method: 'POST', headers: { 'Idempotency-Key': 'k' } }))

const observing = createGuard({ store, mode: 'observe' })
await send(serve(observing))
await send(serve(observing))
await observing.close()
console.log((await createKeys({ store }).report()).totals.ranTwice) // 1

console.log(await (await send(serve(createGuard({ store })))).text()) // {"paid":1}
