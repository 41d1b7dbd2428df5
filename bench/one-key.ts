// Counts the files, promises and timers of one new key in Fastify: one-key.ts URL FOLDER-OF-UNAVEZ.
import { createHook } from 'node:async_hooks'
import { randomUUID } from 'node:crypto'
import { Session } from 'node:inspector/promises'
import { type AddressInfo, connect } from 'node:net'
import Fastify from 'fastify'
import { type Order, orderFor, pay, TENANT } from './payment.js'

const [url = '', root = '..'] = process.argv.slice(2)
const session = new Session()
session.connect()
await session.post('Profiler.enable')
await session.post('Profiler.startPreciseCoverage', { callCount: true })

const { createGuard, openStore }: typeof import('../dist/index.js') = await import(`${root}/dist/index.js`)
const { idempotent }: typeof import('../dist/adapters/fastify.js') = await import(`${root}/dist/adapters/fastify.js`)
const guard = createGuard({ store: await openStore(url) })
const app = Fastify()
app.post(
  '/pay',
  idempotent<{ Body: Order }>(guard, { tenant: TENANT }, async (request) => pay(request.body)),
)
await app.listen({ port: 0, host: '127.0.0.1' })
const socket = connect((app.server.address() as AddressInfo).port, '127.0.0.1')

const made = { PROMISE: 0, Timeout: 0 }
const hook = createHook({
  init(_id, type) {
    if (type === 'PROMISE' || type === 'Timeout') made[type]++
  },
})

/** The client is a bare socket, so that it makes no promise or timer while they are counted. */
async function measure(): Promise<number[]> {
  const key = randomUUID()
  const body = orderFor(key)
  const head = `POST /pay HTTP/1.1\r\nhost: bench\r\ncontent-type: application/json\r\ncontent-length: ${body.length}`
  await session.post('Profiler.takePreciseCoverage')
  await new Promise((answered) => {
    socket.once('data', () => answered(hook.disable()))
    socket.write(`${head}\r\nidempotency-key: ${key}\r\n\r\n${body}`, () => {
      made.PROMISE = made.Timeout = 0
      hook.enable()
    })
  })
  const { result } = await session.post('Profiler.takePreciseCoverage')
  const files = result.filter((file) => file.url.includes(`${root}/dist/`) && !file.url.includes('/node_modules/'))
  return [files.length, made.PROMISE, made.Timeout]
}

// A heartbeat or a first use adds to some of the counts, so each is the median.
const counts: number[][] = []
for (let keys = 0; keys < 101; keys++) counts.push(await measure())
const [files, promises, timers] = [0, 1, 2].map((at) => counts.map((one) => one[at] ?? 0).sort((a, b) => a - b)[50])
console.log(`${files} files, ${promises} promises, ${timers} timers`)
process.exit(0)
