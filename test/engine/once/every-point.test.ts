/**
 * A checkout with a wait and two undos, in real processes, against a provider that does not deduplicate. A rehearsal
 * counts its points. Then one order stops at each of them, all in one process, and all are struck at once.
 */
import { randomUUID } from 'node:crypto'
import { json } from 'node:stream/consumers'
import { setTimeout as sleep } from 'node:timers/promises'
import { describe, expect, onTestFinished, test } from 'vitest'
import { cleanUp, Process, until } from '../../../harness/processes.js'
import { isInstalled, startStore } from '../../../harness/stores.js'
import { createKeys } from '../../../src/index.js'
import { latch, post, serve, silent } from '../../support/http.js'
import { LONG } from '../../support/long.js'
import { opened } from '../../support/stores.js'

const call = (server, path, body = {}) => post(`${server.url}/${path}`, undefined, JSON.stringify(body))
/** As a webhook is, it is sent again for as long as the store is unavailable. */
const tell = (server, path, body) =>
  until(`a ${path} is answered`, async () => {
    const { text } = await call(server, path, body)
    return !text.includes('UNAVAILABLE') && text
  })
const signal = (server, { way, key }, value) => tell(server, 'signal', { way, key, value })
const cancel = (server, { way, key }) => tell(server, 'cancel', { way, key })
const buy = (server, { way, key, story }) =>
  post(`${server.url}/checkout`, key, JSON.stringify({ way, timeout: story === 'expires' ? '3s' : '1h' }))

/** What happens to an order once it waits. */
const STORIES = {
  paid: (server, order) => signal(server, order, 'paid'),
  declined: (server, order) => signal(server, order, 'declined'),
  expires: async () => {},
  withdrawn: cancel,
}
const PAID = ['reserve', 'charge', 'transfer']
const UNDONE = [[], ['reserve', 'undo reserve'], ['reserve', 'charge', 'undo charge', 'undo reserve']]

/** With these, no lease lapses and nothing times out, however loaded the machine is. */
const PATIENT = { LEASE: '5m', TIMEOUT: '5m' }
const MORTAL = { LEASE: '9s', TIMEOUT: '15s' }
const AT_ONCE = 40

const newOrder = (story, way, point) => ({ story, way, point, key: `${randomUUID()}-${point}`, stopped: latch() })
const hasEnded = (info) => info?.state === 'completed' || info?.state === 'cancelled'

async function forEach(orders, act) {
  const queue = orders.values()
  const work = async () => {
    for (const order of queue) await act(order)
  }
  await Promise.all(Array.from({ length: AT_ONCE }, work))
}

/** A store, a provider and their servers, for one test. */
async function startWorld(kind) {
  onTestFinished(cleanUp)
  const { url: STORE } = await startStore(kind)
  const keys = createKeys({ store: await opened(STORE), logger: silent })
  const [book, orders, release, requests] = [[], [], latch(), []]
  const provider = await serve(async (req, res) => {
    const body = await json(req)
    const answer = (value) => res.end(JSON.stringify(value))
    if (req.url === '/find') return answer(book.find(({ id }) => id === body.id) ?? {})
    if (req.url === '/effect') return answer(book[book.push({ ...body, effect: randomUUID() }) - 1])
    const order = orders.find(({ key }) => key === body.key)
    order.passed = body.points
    order.stopped.open()
    await release
    answer({})
  })
  // A connection that is closed as it is used again would put a step in doubt.
  provider.server.keepAliveTimeout = 0
  const info = ({ key }) => keys.get({ tenant: 'shop', key })

  async function startServer(env) {
    const child = new Process(process.execPath, ['test/fixtures/latched-checkout.js'], {
      env: { STORE, PROVIDER: provider.url, ...env },
    })
    onTestFinished(() => child.kill())
    return { child, url: await child.printed(/http:\S+/) }
  }

  async function untilAll(some, isThere) {
    let left = some
    const look = async () => {
      const found = await Promise.all(left.map(isThere))
      left = left.filter((_order, at) => !found[at])
      return left.length === 0 || sleep(200)
    }
    await until('all orders are there', look, 90_000).catch(async (cause) => {
      throw new Error(`${left.length} are stuck, such as ${JSON.stringify([left[0], await info(left[0])])}`, { cause })
    })
  }

  /** Takes each order through its story and on to its stored answer, or as far as its point. */
  async function play(server, some) {
    const unlessStopped = (send) => (order) =>
      order.passed ?? Promise.race([order.stopped, requests[requests.push(send(order).catch(() => {})) - 1]])
    const begin = unlessStopped((order) => buy(server, order))
    const goOn = unlessStopped((order) => STORIES[order.story](server, order))
    await forEach(some, async (order) => {
      await begin(order)
      await goOn(order)
    })
    await untilAll(some, async (order) => order.passed ?? hasEnded(await info(order)))
    await forEach(some, begin)
  }

  /** A process in which an order stands at every point of every story, with reconcilers and without. */
  async function startVictim(env) {
    const victim = await startServer({ ...env, STOPS: '1' })
    const rehearsals = Object.keys(STORIES).map((story) => newOrder(story, 'plain', 0))
    await play(victim, rehearsals)
    for (const { story, key } of rehearsals) {
      const { json: points } = await call(victim, 'points', { key })
      expect(points.filter((point) => /^after (?!a write)/.test(point))).toHaveLength(story === 'paid' ? 3 : 4)
      for (const way of ['plain', 'reconciled'])
        orders.push(...points.map((_point, at) => ({ ...newOrder(story, way, at + 1), points })))
    }
    await play(victim, orders)
    for (const { story, passed, points, point } of orders)
      expect({ story, passed }).toEqual({ story, passed: points.slice(0, point) })
    return victim
  }

  /** Lets the stopped orders go on, and waits until their process has no more to do. */
  async function letGo(victim) {
    release.open()
    await Promise.all(requests)
    await until('it is idle', async () => (await call(victim, 'unfinished')).json.unfinished === 0)
  }

  /** As callers and webhooks do, this sends everything again. It ends when nothing more can happen with no person. */
  async function finish(server) {
    await forEach(orders, async (order) => {
      await buy(server, order)
      await STORIES[order.story](server, order)
    })
    await untilAll(orders, async (order) => {
      const found = await info(order)
      if (found?.state === 'unknown') return found.resumesAt === undefined
      if (found && found.state !== 'released') return hasEnded(found)
      // It was cut off before its hand-over, and only its caller can begin it again.
      await buy(server, order)
      await STORIES[order.story](server, order)
    })
  }

  /** Checks each order against the provider's book, and gives it its `end`. */
  async function audit(server, annotate) {
    const tally = { paid: 0, undone: 0, held: 0 }
    await forEach(orders, async (order) => {
      const found = await info(order)
      const lines = book.filter(({ key }) => key === order.key)
      const effects = lines.map(({ name }) => name)
      const about = `${order.story}, ${order.way}, at point ${order.point}: ${order.passed.at(-1)}`
      const done = found.steps
        .filter(({ kind, state }) => kind !== 'signal' && state === 'done')
        .map(({ name }) => name)
      const end = { completed: 'paid', cancelled: 'undone', unknown: 'held' }[found.state]
      const allowed = { paid: [PAID], undone: UNDONE, held: [done, [...done, found.stepInDoubt]] }[end]
      expect(allowed, about).toContainEqual(effects)
      if (end === 'held') expect(found.stepInDoubt, about).toBe(stepAround(order) ?? 'no step')
      else expect(done, about).toEqual(effects)
      for (const { name, id, reverses } of lines) {
        expect(id, about).toBe(found.steps.find((step) => step.name === name).id)
        expect(reverses, about).toBe(lines.find((line) => name === `undo ${line.name}`)?.effect)
      }
      const { status, code } = await buy(server, order)
      // A cancel that came before the hand-over left no operation to ask.
      const isTaken = code === 'IDEMPOTENCY_CANCELLED' && end === 'undone' && effects.length === 0
      expect(status, about).toBe(isTaken ? 409 : { paid: 201, undone: 402, held: 202 }[end])
      Object.assign(order, { end, effects, about, found })
      tally[end]++
    })
    await annotate(`${orders.length / 2} points, ${orders.length} orders: ${JSON.stringify(tally)}`)
  }

  /** Each order notes what its canceller was told, and which steps had started by then. */
  function cancelAll(server) {
    return forEach(orders, async (order) => {
      order.receipt = await cancel(server, order)
      order.started = (await info(order)).steps.map(({ name }) => name)
    })
  }

  return { orders, startServer, startVictim, letGo, finish, audit, cancelAll }
}

/** The step or undo whose start is stored at the order's point, and whose result is not. */
function stepAround({ points, point }) {
  const near = points.slice(Math.max(0, point - 2), point + 1)
  return near.map((name) => /^\w+ (?!a write)(.*)/.exec(name)?.[1]).find(Boolean)
}

const isInDoubt = (order) => order.way === 'plain' && stepAround(order) !== undefined
const endOfStory = ({ story }) => (story === 'paid' ? 'paid' : 'undone')

function expectCancelsKept(orders, isHeld) {
  for (const order of orders) {
    const { receipt, effects, started, end, about } = order
    const wanted = { stored: 'undone', IDEMPOTENCY_NOT_CANCELLABLE: 'paid', IDEMPOTENCY_IN_FLIGHT: endOfStory(order) }
    expect(end, `${about}, ${receipt}`).toBe(isHeld(order) ? 'held' : wanted[receipt])
    if (receipt === 'IDEMPOTENCY_NOT_CANCELLABLE') expect(started, about).toContain('transfer')
    if (receipt !== 'stored') continue
    const later = effects.filter((name) => !name.startsWith('undo ') && !started.includes(name))
    expect([later, effects.includes('transfer')], about).toEqual([[], false])
  }
}

for (const kind of ['sqlite', 'postgres', 'redis']) {
  describe.skipIf(!isInstalled(kind))(`at every point, on ${kind}`, { ...LONG, timeout: 300_000 }, () => {
    test('killed', async ({ annotate }) => {
      const { orders, startServer, startVictim, finish, audit } = await startWorld(kind)
      await (await startVictim(MORTAL)).child.kill()
      const survivor = await startServer(PATIENT)
      await finish(survivor)
      await audit(survivor, annotate)
      for (const order of orders) expect(order.end, order.about).toBe(isInDoubt(order) ? 'held' : endOfStory(order))
    })

    test('frozen past its grace period, and thawed when another process has finished', async ({ annotate }) => {
      const { orders, startServer, startVictim, letGo, finish, audit } = await startWorld(kind)
      const victim = await startVictim(MORTAL)
      await call(victim, 'freeze')
      const survivor = await startServer(PATIENT)
      await finish(survivor)
      victim.child.signal('SIGCONT')
      // By this answer, its overdue timers have fired.
      await call(victim, 'unfinished')
      await letGo(victim)
      await victim.child.kill()
      await finish(survivor)
      await audit(survivor, annotate)
      // What it reports late settles its doubt, but for a call that its timeout aborted.
      for (const order of orders) {
        const mayBeHeld = isInDoubt(order) && /^before (?!a write)/.test(order.passed.at(-1))
        expect([endOfStory(order), ...(mayBeHeld ? ['held'] : [])], order.about).toContain(order.end)
      }
    })

    test('cancelled by another process', async ({ annotate }) => {
      const { orders, startServer, startVictim, letGo, finish, audit, cancelAll } = await startWorld(kind)
      const victim = await startVictim(PATIENT)
      const other = await startServer(PATIENT)
      await cancelAll(other)
      await letGo(victim)
      await finish(other)
      await audit(other, annotate)
      expectCancelsKept(orders, () => false)
    })

    test('killed, and cancelled', async ({ annotate }) => {
      const { orders, startServer, startVictim, finish, audit, cancelAll } = await startWorld(kind)
      await (await startVictim(MORTAL)).child.kill()
      const survivor = await startServer(PATIENT)
      await cancelAll(survivor)
      await finish(survivor)
      await audit(survivor, annotate)
      expectCancelsKept(orders, isInDoubt)
    })

    test('signalled as paid by another process', async ({ annotate }) => {
      const { orders, startServer, startVictim, letGo, finish, audit } = await startWorld(kind)
      const victim = await startVictim(PATIENT)
      const other = await startServer(PATIENT)
      await forEach(orders, async (order) => {
        order.receipt = await signal(other, order, 'paid')
      })
      await letGo(victim)
      await finish(other)
      await audit(other, annotate)
      for (const { story, receipt, end, found, about } of orders) {
        const isAccepted = receipt === 'delivered' || receipt === 'duplicate'
        // Only a cancel can overtake a signal that was accepted.
        if (!isAccepted || story !== 'withdrawn')
          expect(end, `${about}, ${receipt}`).toBe(isAccepted ? 'paid' : 'undone')
        if (end === 'undone')
          expect(
            found.history.map(({ type }) => type),
            about,
          ).toContain('contradiction')
      }
    })
  })
}
