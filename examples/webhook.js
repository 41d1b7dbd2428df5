// A webhook that comes before its order, and then twice. First run: npx unavez store init --store sqlite:keys.db
import { createOnce, openStore } from 'unavez'

const once = createOnce({ store: await openStore('sqlite:keys.db'), name: 'credits', tenant: 'provider-webhooks' })
const orders = new Map()

function receive({ id, data }) {
  const credit = ({ setOutcome }) => {
    const order = orders.get(data.orderId)
    if (!order) {
      setOutcome('not-executed')
      throw new Error('The order is not saved yet')
    }
    order.paid += data.amount
  }
  return once(id, data, credit, { labels: { order: data.orderId } })
}
const deliver = (sentAt) =>
  receive({ id: 'evt_1', sentAt, data: { orderId: 'A-1', amount: 100 } }).then(
    () => 200,
    () => 503,
  )

console.log(await deliver('10:00')) // 503
orders.set('A-1', { paid: 0 })
console.log(await deliver('10:05'), await deliver('10:10')) // 200 200
console.log(orders.get('A-1').paid) // 100
