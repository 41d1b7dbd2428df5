/**
 * Runs in which a route has `unique`. Buyers send one order under many keys, from several tabs, and take another card
 * after a decline. In the provider's book a job's `key` is its order, and its `amount` tells the cards apart.
 */
import { toResponse } from '../../src/http/response.js'
import { type Author, HANDLER } from '../../src/http/run/outcome.js'
import { Pass, Run } from '../../src/http/run/run.js'
import { createGuard, createKeys } from '../../src/index.js'
import type { Asked, Effect, Job } from './auditor.js'
import { Checkout, type Result } from './checkout.js'
import type { Defer } from './database.js'
import { operate } from './operator.js'
import { hooksOf, pay } from './payment.js'
import { type Setup, SILENT, setUp } from './setup.js'
import { FAULTS_END, Machine, TIMING, WINDOW, type World } from './world.js'

/** Past the longest delay of a message, and the longest pause of a reconciler. */
const STRAGGLERS_END = FAULTS_END + 17_000
const GIVE_UP = STRAGGLERS_END + 3_800_000

interface Shop {
  readonly machine: Machine
  handle(asked: Asked, key: string): Promise<{ status: number; body: string; provisional: boolean }>
}

/** Another key has another operation id, so nothing could stop a straggler that a forced verdict has overlooked. */
export function hasOrders({ work, mode, change }: World, seed: number): boolean {
  const isRoute = work === 'payment' || work === 'repeatable payment' || work === 'route'
  return (
    seed % 4 === 0 && isRoute && mode !== 'operation-id' && ['nothing', 'namespace', 'account header'].includes(change)
  )
}

/** Gives the faults. */
export async function simulateOrders(world: World): Promise<string[]> {
  const { clock, random } = world
  const setup = setUp(world)
  const shops: Shop[] = []
  const boot = (at: number, life: number): void => {
    const machine = new Machine(world, `server${at + 1}.${life}`)
    shops[at] = shopOn(setup, machine, random.chance(0.5))
    machine.onDeath = () => void clock.after(random.between(50, 2000), () => boot(at, life + 1))
  }
  for (let at = random.between(1, 2); at >= 0; at--) boot(at, 1)
  if (world.hasOperator) void operate(setup, () => false)

  // A decline that a verdict has stored keeps its value too.
  const judged = new Set<string>()
  const isTaken = ({ tenant }: Job): boolean =>
    judged.has(tenant) || setup.provider.effects.some((one) => one.tenant === tenant && isPayment(one))
  const buyers = new Buyers(world, shops, isTaken)
  const orders = ['ana', 'ben'].map((tenant) => ({ tenant, key: 'order', amount: 100 }))
  for (const order of orders) for (let tabs = random.between(2, 4); tabs > 0; tabs--) void buyers.buy(order)

  const keys = createKeys({
    store: setup.database.direct,
    logger: SILENT,
    runtime: new Machine(world, 'auditor', false).runtime,
  })
  // A key with steps goes on only at a retry, and the buyers may all have left.
  const open = async (): Promise<string[]> =>
    (world.hasSteps ? [] : (await keys.list()).keys)
      .filter(({ state }) => state !== 'completed' && state !== 'released')
      .map(({ tenant, key, state }) => `${tenant}/${key}, ${state}`)
  await clock.runUntil(STRAGGLERS_END)
  while (clock.now < GIVE_UP && (buyers.busy > 0 || (await open()).length > 0)) {
    for (const { tenant, history } of (await keys.list({ state: 'completed' })).keys) {
      if (history.some((entry) => entry.type === 'verdict' && entry.outcome === 'executed'))
        judged.add(tenant.replace(/\|.*/, ''))
    }
    await clock.runUntil(clock.now + 5000)
  }
  const leftOver = [...(await open()), ...(buyers.busy > 0 ? [`${buyers.busy} buyers`] : [])]
  return [
    ...orders.flatMap((order) => auditOrder(order, buyers.requests, setup.provider.effects)),
    ...leftOver.map((what) => `never settled: ${what}`),
  ]
}

function isPayment({ step, declined }: Effect): boolean {
  return (step === 'pay' || step === 'charge') && !declined
}

function auditOrder({ tenant }: Job, allRequests: readonly Asked[], book: readonly Effect[]): string[] {
  const effects = book.filter((effect) => effect.tenant === tenant)
  const payments = effects.filter(isPayment)
  const faults =
    payments.length > 1 ? [`two effects: the order of ${tenant} has effects ${payments.map(({ id }) => id)}`] : []
  for (const { id, amount, answer } of allRequests.filter((asked) => asked.tenant === tenant)) {
    if (!answer || answer.provisional) continue
    const got = `request ${id} got ${answer.status} ${answer.body}`
    const named = /"effects":\[([\d,]+)\]/.exec(answer.body)?.[1]?.split(',') ?? []
    const isOwn = (name: string): boolean =>
      effects.some((effect) => `${effect.id}` === name && effect.amount === amount)
    if (!named.every(isOwn)) faults.push(`false answer: ${got}`)
    if (/DUPLICATE/.test(answer.body) && effects.some(({ requestId }) => requestId === id))
      faults.push(`false denial: ${got}, of work that ran`)
  }
  return faults
}

class Buyers {
  readonly requests: Asked[] = []
  busy = 0
  private readonly closed = new Set<string>()

  constructor(
    private readonly world: World,
    private readonly shops: readonly Shop[],
    private readonly isTaken: (order: Job) => boolean,
  ) {}

  /** One tab. Without steps it goes on until some tab has seen the order closed, so a value that is never freed shows. */
  async buy(order: Job): Promise<void> {
    const { world } = this
    const { clock, random } = world
    let amount = order.amount + (random.chance(0.3) ? 1 : 0)
    let key = ''
    this.busy++
    for (let tries = 0; ; tries++) {
      await clock.sleep(random.between(0, random.pick([10, 2500])) + (clock.now > STRAGGLERS_END ? 1000 * tries : 0))
      const asked: Asked = { ...order, amount, id: this.requests.length + 1, sentAt: clock.now }
      if (!key || random.chance(0.6)) key = `k${asked.id}`
      this.requests.push(asked)
      await this.send(asked, key)
      const { status, provisional, body = '' } = asked.answer ?? {}
      // A refused buyer looks the order up, since the tab that paid may have lost its answer.
      const isClosed = /DUPLICATE/.test(body) && this.isTaken(order)
      if (isClosed || (!provisional && (status === 200 || status === 201))) this.closed.add(order.tenant)
      if (!provisional && status === 402) amount += 2
      const hasTriedEnough = clock.now > FAULTS_END || (this.closed.has(order.tenant) && random.chance(0.3))
      if (hasTriedEnough && (world.hasSteps || this.closed.has(order.tenant))) break
    }
    this.busy--
  }

  private send(asked: Asked, key: string): Promise<void> {
    const { world } = this
    const { clock, random } = world
    const { machine, handle } = random.pick(this.shops)
    world.count('requests')
    world.note('buyer', () => `sends request ${asked.id}: ${asked.tenant}/${key}, amount ${asked.amount}`)
    return new Promise((done) => {
      clock.after(random.pick([1000, 6000]), done)
      machine.wake(world.strikes('network') ? random.pick([1500, 6000, 1e9]) : random.between(1, 20), async () => {
        const reply = await handle(asked, key)
        asked.answer = { ...reply, at: clock.now, replayed: false }
        if (/DUPLICATE/.test(reply.body)) world.count('duplicate orders')
        world.note(
          machine.name,
          () => `answers request ${asked.id}: ${reply.status} ${/IDEMPOTENCY_\w+/.exec(reply.body) ?? reply.body}`,
        )
        done()
      })
    })
  }
}

function shopOn(setup: Setup, machine: Machine, isNewRelease: boolean): Shop {
  const { world, profile, database } = setup
  const guard = createGuard<Defer>({
    ...TIMING,
    ...hooksOf(setup, machine),
    name: 'payments',
    namespace: world.change === 'namespace' && isNewRelease ? 'shop' : undefined,
    tenantHeaders: world.change === 'account header' && isNewRelease ? ['account'] : [],
    store: database.connect(machine),
    runtime: machine.runtime,
    logger: SILENT,
    profile,
  })
  const route = guard.route({
    unique: '/order',
    resumable: world.hasSteps,
    transaction: world.mode === 'transaction',
    repeatable: world.work === 'repeatable payment' ? WINDOW : undefined,
  })

  async function handle(asked: Asked, key: string): ReturnType<Shop['handle']> {
    const { id, tenant, key: order, amount } = asked
    const sent: Record<string, string> = { [profile.header.toLowerCase()]: key, account: 'main' }
    const request = {
      method: 'POST',
      url: '/pay',
      header: (name: string) => sent[name],
      body: () => Buffer.from(JSON.stringify({ order, amount })),
    }
    let answer = await route.begin(request, { tenant }, 'POST /pay')
    if (answer instanceof Pass) throw new Error('A request ran unguarded')
    if (answer instanceof Run) {
      const { operation } = answer
      world.note(machine.name, () => `runs request ${id} under ${operation.key}`)
      const work = world.hasSteps
        ? new Checkout(setup, machine, operation, { tenant, key: order, amount }, id).run(setup.plans.old)
        : pay(setup, machine, operation, asked)
      let author: Author = HANDLER
      const result = await work.catch((error): Result => {
        author = { by: 'error-handler', error }
        return { status: 402, body: 'declined, says the framework of a throw' }
      })
      const response = toResponse(result)
      const delivery = await answer.finish(response, author)
      answer = 'instead' in delivery ? delivery.instead : { ...response, headers: delivery.headers ?? {} }
    }
    // Stripe's profile spells the codes in lower case.
    const body = `${Buffer.from(answer.body)}`.replace(/idempotency_\w+/g, (code) => code.toUpperCase())
    return { status: answer.status, body, provisional: 'idempotency-status' in answer.headers }
  }
  return { machine, handle }
}
