import { setTimeout as sleep } from 'node:timers/promises'
import { expect, onTestFinished, test } from 'vitest'
import { Process, until } from '../../harness/processes.js'
import { ALL_STORE_KINDS, isInstalled, startStore } from '../../harness/stores.js'
import { post, serve } from '../support/http.js'
import { LONG } from '../support/long.js'

const KEYS = 200
const LANES = 10

for (const kind of ALL_STORE_KINDS) {
  const options = { ...LONG, skip: !isInstalled(kind), timeout: 360_000 }
  test(
    `${KEYS} keys for one order, at once, over three processes with kills, pay once on ${kind}`,
    options,
    async () => {
      const store = await startStore(kind)
      onTestFinished(() => Promise.all(store.servers.map((server) => server.process.kill())))
      const shops = []
      const book = []
      let kills = 0
      let isOver = false
      let onPayment = () => {}

      // It pays every order that it gets, whatever its id.
      const provider = await serve(async (req, res) => {
        const { pathname: id, searchParams } = new URL(req.url, 'http://provider')
        const shop = shops.find(({ child }) => `${child.child.pid}` === searchParams.get('pid'))
        if (req.method === 'POST') {
          if (!(await onPayment(shop))) book.push({ id, order: searchParams.get('order') })
        }
        const payment = book.find((one) => one.id === id)
        res.writeHead(payment ? 200 : 404).end(JSON.stringify(payment))
      })

      async function start(at, DIE_AT = '') {
        const child = new Process(process.execPath, ['test/fixtures/order-server.js'], {
          env: { STORE: store.url, PROVIDER: provider.url, DIE_AT },
        })
        shops[at] = { child, url: undefined }
        shops[at].url = await child.printed(/http:\S+/)
        void child.exited.then(() => isOver || (++kills && start(at).catch(() => {})))
      }
      onTestFinished(() => {
        isOver = true
        return Promise.all(shops.map(({ child }) => child.kill()))
      })

      /** Each key is retried until it has the payment. Every tenth has another card, and may be refused instead. */
      function buy(orderId) {
        const lanes = Array.from({ length: LANES }, () => Promise.resolve())
        const answerTo = (_, index) => {
          const body = JSON.stringify({ orderId, card: index % 10 === 9 ? 'other' : 'usual' })
          let tries = 0
          const send = async () => {
            tries++
            const { status, json, code } = await post(
              `${shops[(index + tries) % 3].url}/pay`,
              `${orderId}-${index}`,
              body,
            )
            const isPaid = book.some(({ order }) => order === orderId)
            if (status === 201) return json.id
            if (isPaid && code === 'IDEMPOTENCY_DUPLICATE') return code
            throw new Error(`Its last answer was ${status} ${code}`)
          }
          // All are sent at once, but retries take turns, or they alone could keep a slow store from answering in time.
          const retry = () => {
            const sent = lanes[index % LANES].then(() => sleep(50)).then(send)
            lanes[index % LANES] = sent.catch(() => {})
            return sent
          }
          return send().catch(() => until(`key ${index} is answered`, retry, 240_000))
        }
        return Promise.all(Array.from({ length: KEYS }, answerTo))
      }

      // One process dies among its claims. The first to reach the provider dies before the payment, and the next after it.
      await Promise.all([start(0, '20'), start(1), start(2)])
      let calls = 0
      onPayment = async (shop) => {
        const call = ++calls
        if (call <= 2) await shop?.child.kill()
        return call === 1
      }
      const answers = await buy('A-1')

      expect(book).toHaveLength(1)
      expect(new Set(answers)).toEqual(new Set([book[0].id, 'IDEMPOTENCY_DUPLICATE']))
      expect(kills).toBeGreaterThanOrEqual(2)
    },
  )
}
