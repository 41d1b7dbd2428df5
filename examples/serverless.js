// Work with no resident process. DATABASE_URL names a store that `unavez store init` has made.
import { createOnce, openStore } from 'unavez'

const once = createOnce({ store: () => openStore(process.env.DATABASE_URL), tenant: 'shop', background: false })
const payOut = once.define('pay-out', (order, { step }) => step('send', () => `Sent ${order.amount}`))

// The function that takes an order, and the one that your scheduler calls each minute.
export const onOrder = (order) => payOut.start(order.id, order)
export const onSchedule = () => once.runDue({ within: '50s' })

await onOrder({ id: 'order-1', amount: 5000 })
console.log((await onSchedule()).resumed) // 1
await once.close()
