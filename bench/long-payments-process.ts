// long-payments-process.ts URL idle SECONDS | URL resume | URL payroll FILE KEY COUNT
import { setTimeout as sleep } from 'node:timers/promises'
import { openStore, type Store } from '../dist/index.js'
import { checkoutOn, payrollOn, serviceOn } from './long-payments.js'

const [url, role, ...rest] = process.argv.slice(2)
const store = await openStore(url)
// Background timers do not keep a process alive.
setInterval(() => {}, 60_000)

if (role === 'idle') {
  const cost = { calls: 0, rows: 0 }
  const list: Store['list'] = async (query) => {
    const page = await store.list(query)
    cost.rows += page.rows.length
    return page
  }
  const once = serviceOn({ ...store, list })
  once.subscribe(({ type }) => void (type === 'store-call' && cost.calls++))
  checkoutOn(once)
  const before = process.cpuUsage()
  await sleep(1000 * Number(rest[0]))
  const { user, system } = process.cpuUsage(before)
  console.log(`cost ${JSON.stringify({ ...cost, cpuMs: Math.ceil((user + system) / 1000) })}`)
} else if (role === 'resume') {
  checkoutOn(serviceOn(store), (key) => console.log(`${key} went on at ${Date.now()}.`))
  console.log('ready')
} else {
  const [file, key, count] = rest as [string, string, string]
  const once = serviceOn(store, { lease: '2s' })
  once.subscribe((event) => {
    if (event.type === 'finished' && event.key === key && event.outcome === 'executed')
      console.log(`finished at ${Date.now()}.`)
  })
  console.log(`started at ${Date.now()}.`)
  await payrollOn(once, file).start(key, Number(count))
}
