// resuming-process.ts URL LEASE_MS ROLE. The `victim` stops between two steps of a call and of a defined operation.
// The `survivor` retries the call every 100 ms, and leaves the defined operation to the background.
import { setTimeout as sleep } from 'node:timers/promises'
import { createKeys, createOnce, type Operation, openStore } from '../dist/index.js'

const [url, leaseMs, role] = process.argv.slice(2)
const store = await openStore(url)
const once = createOnce({ store, tenant: 'shop', lease: Number(leaseMs), wait: false })

async function checkout(way: string, { step }: Operation): Promise<void> {
  await step('charge', () => {})
  if (role === 'victim') {
    console.log(`${way} is between its steps`)
    await sleep(60_000)
  }
  await step('transfer', () => {})
}
const defined = once.define('checkout', checkout)
const call = (): Promise<void> =>
  once('retried', {}, (operation) => checkout('retried', operation), { resumable: true })

if (role === 'victim') await Promise.all([call(), defined('defined', 'defined')])
else {
  once.subscribe((event) => {
    if (event.type === 'finished' && event.outcome === 'executed') console.log(`${event.key} finished at ${Date.now()}`)
  })
  console.log('ready')
  const keys = createKeys({ store })
  for (let tries = 0; tries < 600; tries++) {
    // It is the victim that must start the call.
    if (await keys.get({ tenant: 'shop', key: 'retried' })) await call().catch(() => {})
    await sleep(100)
  }
}
