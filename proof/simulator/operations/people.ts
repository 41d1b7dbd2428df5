/** Payers, the provider's webhooks and the shop's support, who all retry across a network that delays and loses. */
import { STRAGGLERS_END } from '../callers.js'
import type { Server } from '../server.js'
import { FAULTS_END, type Machine } from '../world.js'
import type { Start } from './auditor.js'
import type { Stage } from './diary.js'
import { isBatch, type Plan, type Target, targetsOf } from './plan.js'
import type { Shop, Webhook } from './shop.js'

export class People {
  /** What is being done, and for a call, the process that has yet to answer it. */
  private readonly underWay = new Set<{ readonly what: string; readonly machine?: Machine }>()
  private count = 0

  constructor(
    private readonly stage: Stage,
    private readonly servers: readonly Server<Shop>[],
  ) {
    const { plan, world } = stage
    const { random } = world
    const [chanceOfCancel, chanceOfClosing] = [random.pick([0, 0.3, 0.8]), random.pick([0, 0.1, 0.5])]
    for (const order of plan.orders) {
      for (let copies = random.between(1, 2); copies > 0; copies--) this.pay(order, 100)
      if (random.chance(0.15)) this.pay(order, 999)
    }
    for (const target of targetsOf(plan)) {
      if (random.chance(chanceOfCancel)) this.cancel(target, true)
      if (random.chance(isBatch(target) ? 0.3 : chanceOfClosing)) this.cancel(target, false)
      if (random.chance(0.5)) this.watch(target)
      // These may come before the key exists, and its code may never wait for them.
      for (const name of plan.startsOver || isBatch(target) ? [] : ['approval', 'result', 'receipt']) {
        if (random.chance(0.15)) this.signal(target, { name, run: undefined, id: undefined }, this.someTime())
      }
    }
    if (random.chance(0.05))
      this.signal({ tenant: 'ben', key: 'nobody' }, { name: 'result', run: undefined, id: undefined }, this.someTime())
  }

  get waiting(): string[] {
    return [...this.underWay].filter(({ machine }) => !machine?.dead).map(({ what }) => what)
  }

  /** The provider tells of a charge or a transfer: while the step still runs, in time, too late, or never. */
  announce(target: Target, { step, stepId, run }: Start): void {
    const { plan, world } = this.stage
    const { random } = world
    if (step !== 'charge' && !(step === 'transfer' && random.chance(0.3))) return
    for (let left = random.pick([0, 1, 1, 1, 1, 2]); left > 0; left--) {
      const id = plan.startsOver || random.chance(0.5) ? random.pick([stepId, run, stepId.toUpperCase()]) : undefined
      const delay = random.between(0, random.pick([5, 400, 2500, 6000, 14_000]))
      this.signal(target, { name: step === 'charge' ? 'result' : 'receipt', id, run: id && run }, delay)
    }
  }

  cancel(target: Target, undo: boolean, delay = this.someTime()): void {
    let copies = this.stage.world.random.between(1, 2)
    this.repeat(`a cancel of ${target.key}`, delay, async () => {
      const isAnswered = await this.send((shop) => shop.cancel(target, undo))
      return isAnswered === true && --copies === 0
    })
  }

  /** A payer retries until the order has ended, or may leave it to the background once it is known to be stored. */
  private pay(order: Plan['orders'][number], amount: number): void {
    const { clock, random } = this.stage.world
    const onlyStarts = random.chance(0.4)
    const leavesAt = random.pick([0, FAULTS_END, STRAGGLERS_END])
    let endsWanted = random.between(1, 3)
    this.repeat(`a payer of ${order.key}`, random.between(0, random.pick([10, 3000, 12_000])), async () => {
      const cart = { amount, nonce: ++this.count, items: order.items }
      const state = await this.send((shop) => shop.begin(order, cart, onlyStarts))
      if (state === undefined || state === 'released') return false
      return ['completed', 'cancelled', 'refused', 'started'].includes(state)
        ? --endsWanted === 0
        : clock.now >= leavesAt
    })
  }

  private watch(target: Target): void {
    let looks = this.stage.world.random.between(1, 6)
    this.repeat(`a look at ${target.key}`, this.someTime(), async () => {
      await this.send((shop) => shop.get(target))
      return --looks === 0
    })
  }

  private signal(target: Target, about: Omit<Webhook, 'value'>, delay: number): void {
    const { random } = this.stage.world
    const webhook = { ...about, value: `${random.chance(0.8) ? 'paid' : 'failed'} ${++this.count}` }
    let copies = random.pick([1, 1, 2, 3])
    this.repeat(`a signal to ${target.key}`, delay, async () => {
      const isAnswered = await this.send((shop) => shop.signal(target, webhook))
      return isAnswered === true && --copies === 0
    })
  }

  private someTime(): number {
    const { random } = this.stage.world
    return random.between(0, random.pick([200, 3000, 12_000, FAULTS_END]))
  }

  /** After `delay`, tries until it is done. */
  private repeat(what: string, delay: number, isDone: () => Promise<boolean>): void {
    const { clock, random } = this.stage.world
    const task = { what }
    this.underWay.add(task)
    const attempt = async (): Promise<void> => {
      if (await isDone()) this.underWay.delete(task)
      else clock.after(random.between(0, 2500), attempt)
    }
    clock.after(delay, attempt)
  }

  /** Undefined if no answer came in time. */
  private send<Answer>(call: (shop: Shop) => Promise<Answer>): Promise<Answer | undefined> {
    const { world } = this.stage
    const { clock, random } = world
    const { machine, service } = random.pick(this.servers).life
    const delay = (): number => (world.strikes('network') ? random.pick([1500, 6000, 1e9]) : random.between(1, 20))
    world.count('requests')
    return new Promise((done) => {
      clock.after(random.pick([1000, 6000]), () => done(undefined))
      machine.wake(delay(), async () => {
        const task = { what: `a call in ${machine.name}`, machine }
        this.underWay.add(task)
        const answer = await call(service)
        this.underWay.delete(task)
        clock.after(delay(), () => done(answer))
      })
    })
  }
}
