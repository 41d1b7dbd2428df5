// Defined operations of three empty steps, in a process of their own: draining-server.ts URL FOLDER-OF-UNAVEZ.
// A request for `/2000` starts so many, waits until all have completed, and is answered with their rate.
import { randomUUID } from 'node:crypto'
import Fastify from 'fastify'
import { type Order, orderFor, pay, TENANT } from './payment.js'
import { IN_FLIGHT, type Sample, sample } from './rounds.js'

const [url = '', root = '..'] = process.argv.slice(2)
const { createOnce, openStore }: typeof import('../dist/index.js') = await import(`${root}/dist/index.js`)
const once = createOnce({ store: await openStore(url), tenant: TENANT })
let stepsRun = 0

const checkout = once.define(
  'checkout',
  async (order: Order, { step }) => {
    for (const name of ['reserve', 'charge', 'transfer']) await step(name, async () => void stepsRun++)
    return pay(order)
  },
  { concurrency: IN_FLIGHT },
)

function completionOf(count: number): Promise<void> {
  let left = count
  return new Promise((resolve) => {
    const stop = once.subscribe((event) => {
      if (event.type !== 'finished' || event.outcome !== 'executed' || --left > 0) return
      stop()
      resolve()
    })
  })
}

/** The latencies are those of `start`. */
async function startAndDrain(count: number): Promise<Sample> {
  const [startedAt, drained] = [performance.now(), completionOf(count)]
  stepsRun = 0
  const starts = await sample(IN_FLIGHT, { count }, () => {
    const key = randomUUID()
    return checkout.start(key, JSON.parse(orderFor(key)))
  })
  await drained
  if (stepsRun !== 3 * count) throw new Error(`${count} operations ran ${stepsRun} steps`)
  return { ...starts, perSecond: (1000 * count) / (performance.now() - startedAt) }
}

const app = Fastify()
app.get<{ Params: { count: string } }>('/:count', (request) => startAndDrain(Number(request.params.count)))
console.log(`listening on ${await app.listen({ port: 0, host: '127.0.0.1' })}`)
