// Chooses one crash, and moves the clock.
import { createOnce } from 'unavez'
import { testApp } from 'unavez/testing'

let credits = 0
const reconcile = async () => ({ outcome: 'not-executed' })
const app = testApp((store) => createOnce({ store, name: 'credits', tenant: 'webhooks', reconcile }))
const deliver = () =>
  app.run((once) => once('evt_1', {}, () => ++credits)).catch((error) => error.code ?? error.message)

app.crashAt('after claim')
console.log(await deliver()) // The process crashed after claim
console.log(await deliver()) // IDEMPOTENCY_CONFLICT
await app.advance('10m')
await app.sweep()
console.log(await deliver()) // 1
