/** A checkout over real processes, struck at every boundary and inside every step, against a provider that does not deduplicate. */
import { randomUUID } from 'node:crypto'
import { json } from 'node:stream/consumers'
import { afterAll, beforeAll, describe, expect, onTestFinished, test } from 'vitest'
import { sql } from '../../../harness/postgres.js'
import { cleanUp, Process, until } from '../../../harness/processes.js'
import { isInstalled, startStore } from '../../../harness/stores.js'
import { createKeys, openStore } from '../../../src/index.js'
import { latch, post, serve, silent } from '../../support/http.js'
import { LONG, quickOn } from '../../support/long.js'

const STEPS = ['order', 'charge', 'transfer', 'receipt']
const POINTS = [
  ...STEPS.flatMap((name) => [`before ${name}`, `in ${name}, before its effect`, `in ${name}, after its effect`]),
  'after the last step',
]

/** For a process that is not struck: on a loaded machine, a timeout of its own would put a step in doubt. */
const PATIENT = { TIMEOUT_MS: '60000' }

/** One order for each point, each way of running, with reconcilers and without. */
function newOrders() {
  return POINTS.flatMap((point) =>
    ['route', 'defined'].flatMap((way) =>
      [true, false].map((reconciles) => ({ order: randomUUID(), point, way, reconciles, reached: latch() })),
    ),
  )
}

/** `atPoint` gives the status with which an order's point is answered, the first time that it gets there. */
async function startProvider(orders, atPoint) {
  const book = []
  const { url } = await serve(async (req, res) => {
    const body = await json(req)
    const answer = (value, status = 200) => res.writeHead(status).end(JSON.stringify(value))
    if (req.url === '/find') return answer(book.find(({ id }) => id === body.id) ?? {})
    if (req.url === '/effect') return answer(book[book.push({ ...body, effect: randomUUID() }) - 1])
    const struck = orders.find(
      ({ order, point, isStruck }) => order === body.order && point === body.point && !isStruck,
    )
    if (!struck) return answer({})
    struck.isStruck = true
    struck.reached.open()
    answer({}, await atPoint())
  })
  return { url, book }
}

for (const kind of ['sqlite', 'postgres', 'redis']) {
  describe.skipIf(!isInstalled(kind))(kind, quickOn(['sqlite'], kind), () => {
    let url
    let store
    beforeAll(async () => {
      url = (await startStore(kind)).url
      store = await openStore(url)
      if (kind === 'postgres') await sql(url, 'create table orders (name text, effect uuid default gen_random_uuid())')
    })
    afterAll(() => store.close().then(cleanUp))

    async function startServer(provider, env = {}) {
      const child = new Process(process.execPath, ['test/fixtures/checkout-server.js'], {
        env: { STORE: url, PROVIDER: provider.url, LEASE_MS: '1500', TIMEOUT_MS: '5000', ...env },
      })
      onTestFinished(() => child.kill())
      return { child, url: await child.printed(/http:\S+/) }
    }
    const send = (server, { order, way, reconciles }) =>
      post(`${server.url}/${way}`, order, JSON.stringify({ order, reconciles }))
    const keyOf = ({ order }) => createKeys({ store, logger: silent }).get({ tenant: 'shop', key: order })
    const isInTransaction = ({ point }) => kind === 'postgres' && point.startsWith('in order')
    const isInDoubt = (order) => order.point.startsWith('in ') && !isInTransaction(order)
    const needsPerson = (order) => isInDoubt(order) && !order.reconciles

    /** A route's caller retries. A defined operation gets no retry at all. */
    async function finish(server, order) {
      const wanted = needsPerson(order) ? 'unknown' : 'completed'
      await until(`${order.point} is ${wanted}`, async () => {
        if (order.way === 'route')
          await send(server, order).then(
            ({ status }) => status === 201 || new Promise((resolve) => setTimeout(resolve, 250)),
          )
        return (await keyOf(order)).state === wanted
      })
    }

    async function audit(server, orders, provider) {
      const rows =
        kind === 'postgres' ? await sql(url, `select name as order, 'order' as name, effect from orders`) : []
      for (const order of orders) {
        const effects = [...rows, ...provider.book].filter((line) => line.order === order.order)
        const { point, way, reconciles } = order
        const key = await keyOf(order)
        const found = { point, way, reconciles, effects: effects.map(({ name }) => name) }
        if (key.state === 'completed') {
          expect(found).toEqual({ ...found, effects: STEPS })
          expect((await send(server, order)).json).toEqual(
            Object.fromEntries(effects.map(({ name, effect }) => [name, effect])),
          )
        } else {
          expect({ ...found, mayWait: needsPerson(order) }).toEqual({
            ...found,
            mayWait: true,
            effects: STEPS.slice(0, effects.length),
          })
        }
      }
    }

    /** The orders of one process, each kept at its point. They go in batches that fit the pool of transactions. */
    async function parked(orders, release) {
      const provider = await startProvider(orders, () => release)
      const victim = await startServer(provider, { FAULTY: '1' })
      const sent = []
      for (const batch of [orders.filter((order) => !isInTransaction(order)), orders.filter(isInTransaction)]) {
        sent.push(...batch.map((order) => send(victim, order).catch(() => {})))
        await Promise.all(batch.map(({ reached }) => reached))
      }
      return { provider, victim, answered: Promise.all(sent) }
    }

    test('killed', async () => {
      const orders = newOrders()
      const { provider, victim } = await parked(orders, latch())
      await victim.child.kill()
      const survivor = await startServer(provider, PATIENT)
      await Promise.all(orders.map((order) => finish(survivor, order)))
      await audit(survivor, orders, provider)
    })

    test('frozen past its grace period, and thawed when the others have finished', LONG, async () => {
      const [orders, release] = [newOrders(), latch()]
      const { provider, victim, answered } = await parked(orders, release)
      await post(`${victim.url}/freeze`)
      const survivor = await startServer(provider, PATIENT)
      await Promise.all(orders.map((order) => finish(survivor, order)))
      victim.child.signal('SIGCONT')
      await fetch(victim.url)
      release.open(200)
      await answered
      // A late value settles a step that had no reconciler, and its order then goes on.
      const heard = orders.filter((order) => needsPerson(order) && order.point.endsWith('after its effect'))
      await Promise.all(heard.map((order) => finish(survivor, { ...order, point: '' })))
      await audit(survivor, orders, provider)
    })

    test('made to throw; where no step is in doubt, the very next retry finishes', LONG, async () => {
      const orders = newOrders()
      const provider = await startProvider(orders, () => 500)
      const server = await startServer(provider, { FAULTY: '1' })
      const firsts = await Promise.all(orders.map((order) => send(server, order)))
      const certain = orders.filter((order) => order.way === 'route' && !isInDoubt(order))
      const retries = await Promise.all(certain.map((order) => send(server, order)))
      const statuses = (answers) => [...new Set(answers.map(({ status }) => status))]
      expect({ first: statuses(firsts), next: statuses(retries) }).toEqual({ first: [500], next: [201] })
      await Promise.all(orders.map((order) => finish(server, order)))
      await audit(server, orders, provider)
    })
  })
}
