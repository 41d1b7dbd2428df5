/** The real product in one process, with a checkout and a payroll. It writes down what each call is told. */

import { type StoredResponse, toResponse } from '../../../src/http/response.js'
import type { Route } from '../../../src/http/route.js'
import { type Author, HANDLER } from '../../../src/http/run/outcome.js'
import { Run } from '../../../src/http/run/run.js'
import {
  createGuard,
  createOnce,
  type DefinedOperation,
  type Guard,
  type Once,
  OnceError,
  type UnavezEvent,
} from '../../../src/index.js'
import type { Defer } from '../database.js'
import type { Program } from '../server.js'
import { sharedOptions } from '../services.js'
import type { Release } from '../setup.js'
import type { Machine } from '../world.js'
import type { Cancel, Progress, Signal, Told } from './auditor.js'
import type { Stage } from './diary.js'
import { Handler, type Host, type Outcome } from './handler.js'
import { type Cart, type Code, isBatch, type Target } from './plan.js'

type Operation = DefinedOperation<Cart, Outcome>
type Answer = Progress & Pick<Told, 'replay'>

export interface Webhook extends Pick<Signal, 'name' | 'value' | 'run'> {
  readonly id: string | undefined
}

const STATUSES: Readonly<Record<string, number>> = { completed: 201, cancelled: 402, released: 422 }

export class Shop implements Program, Host {
  readonly checkout: Operation
  private readonly payroll: Operation
  private readonly owner: Guard<Defer> | Once<Defer>
  private readonly route: Route<Defer> | undefined
  private readonly claims = new Map<string, number>()
  /** The calls under way that may run a step. */
  private calls = 0
  private callsMade = 0
  private isClosing = false

  constructor(
    private readonly stage: Stage,
    readonly machine: Machine,
    release: Release,
  ) {
    const { world, plan, profile, diary } = stage
    const options = { ...sharedOptions(stage, machine, release), background: plan.hasBackground }
    const guard = plan.isHttp ? createGuard<Defer>({ ...options, profile }) : undefined
    this.owner = guard ?? createOnce<Defer>(options)
    this.route = guard?.route({ resumable: true })
    this.subscribe((event) => event.type === 'claimed' && this.claims.set(event.operationId, diary.now))

    const [first, second] = plan.checkouts
    const isNew = world.change === 'steps' && release === 'new'
    if (isNew && plan.newReleaseKeepsOld) this.define('checkout', first, 1)
    this.checkout = isNew ? this.define('checkout', second, 2) : this.define('checkout', first, 1)
    this.payroll = plan.orders[0]?.items ? this.define('payroll', plan.payroll, 1) : this.checkout
    if (!plan.hasBackground) void this.schedule()
  }

  get rest(): string | undefined {
    if (this.isClosing) return 'closing'
    return !this.stage.plan.hasBackground && this.calls === 0 ? `after call ${this.callsMade}` : undefined
  }

  claimedAt(operationId: string): number {
    return this.claims.get(operationId) ?? 0
  }

  subscribe(listener: (event: UnavezEvent) => void): void {
    this.owner.subscribe(listener)
  }

  close(): Promise<void> {
    this.isClosing = true
    return this.owner.close()
  }

  /** Gives the state that the caller is told, if it is told one. */
  async begin(target: Target, cart: Cart, onlyStarts: boolean): Promise<string | undefined> {
    const entry = this.stage.diary.entry(target)
    const answer = await this.counted(() =>
      this.route ? this.post(this.route, target, cart) : this.call(target, cart, onlyStarts),
    )
    return this.tell({ ...entry, by: 'call', amount: cart.amount }, answer)
  }

  async get(target: Target): Promise<void> {
    const { tenant, key } = target
    if (this.stage.diary.isPastItem(target)) return
    const entry = this.stage.diary.entry(target)
    const answer = await this.operationOf(target)
      .get(key, { tenant })
      .then((progress) => progress ?? { state: 'absent' }, unlessUnavailable)
    this.tell({ ...entry, by: 'get', amount: undefined }, answer)
  }

  /** True if it was answered. */
  async signal(target: Target, { name, value, run, id }: Webhook): Promise<boolean> {
    const { diary, world } = this.stage
    if (diary.isPastItem(target)) return true
    const signal: Signal = { ...diary.entry(target), name, value, run }
    diary.observed.signals.push(signal)
    const receipt = await this.checkout
      .signal(target.key, name, value, { tenant: target.tenant, id })
      .catch((error) => (codeOf(error) === 'IDEMPOTENCY_KEY_REUSED' ? 'conflicting' : unlessUnavailable(error)))
    world.note(this.machine.name, () => `signals ${name} = ${value} to ${signal.order}: ${receipt}`)
    if (!receipt) return false
    world.count(`${receipt} signals`)
    Object.assign(signal, { receipt, answeredAt: diary.now })
    return true
  }

  /** True if it was accepted, or refused for good. */
  async cancel(target: Target, undo: boolean): Promise<boolean> {
    const { diary, world } = this.stage
    const { tenant, key } = target
    if (diary.isPastItem(target)) return true
    const cancel: Cancel = { ...diary.entry(target), undoes: undo, by: 'caller' }
    diary.observed.cancels.push(cancel)
    const answer = await this.operationOf(target)
      .cancel(key, { tenant, undo, reason: isBatch(target) && !undo ? 'its batch' : 'called off' })
      .then(() => 'accepted', codeOf)
    world.note(this.machine.name, () => `cancels ${cancel.order}${undo ? '' : ' with no undo'}: ${answer}`)
    if (answer !== 'accepted' && answer !== 'IDEMPOTENCY_NOT_CANCELLABLE') return false
    world.count(answer === 'accepted' ? 'cancels' : 'refused cancels')
    Object.assign(cancel, { isAccepted: answer === 'accepted', answeredAt: diary.now })
    return true
  }

  private define(name: string, code: Code, version: number): Operation {
    const { stage } = this
    const { random, hasOperator } = stage.world
    return this.owner.define(
      name,
      (cart: Cart, context) => new Handler(stage, this, context, cart).run(code, version),
      {
        version,
        backoff: 300,
        maxBackoff: 2000,
        maxAttempts: hasOperator ? random.pick([3, 20]) : Infinity,
        concurrency: random.pick([1, 8]),
      },
    )
  }

  private async schedule(): Promise<void> {
    const { world } = this.stage
    for (;;) {
      await this.machine.sleep(world.random.between(100, 4000))
      if (this.isClosing) return
      world.count('calls of runDue')
      // It rejects if the store fails.
      await this.counted(() => this.owner.runDue({ within: world.random.pick([200, 2000, 6000]) })).catch(() => {})
    }
  }

  private async counted<Result>(call: () => Promise<Result>): Promise<Result> {
    this.calls++
    this.callsMade++
    try {
      return await call()
    } finally {
      this.calls--
    }
  }

  private async call(target: Target, given: Cart, onlyStarts: boolean): Promise<Answer | undefined> {
    const { tenant, key } = target
    const operation = this.operationOf(target)
    const cart = { ...given, nonce: 0 }
    try {
      if (onlyStarts) return await operation.start(key, cart, { tenant }).then(() => ({ state: 'started' }))
      const value = await operation(key, cart, { tenant, wait: this.stage.world.random.chance(0.5) })
      return { state: value.startsOver ? 'released' : 'completed', value }
    } catch (error) {
      if (!(error instanceof OnceError)) return undefined
      if (error.waiting || error.paused) return { state: error.waiting ? 'waiting' : 'paused' }
      return error.code === 'IDEMPOTENCY_CONFLICT' ? { state: 'unknown' } : answerTo(error.code)
    }
  }

  private async post(route: Route<Defer>, target: Target, cart: Cart): Promise<Answer | undefined> {
    const { tenant, key } = target
    const headers: Record<string, string> = { [route.profile.header.toLowerCase()]: key }
    const body = Buffer.from(JSON.stringify({ amount: cart.amount }))
    const request = { method: 'POST', url: '/pay', header: (name: string) => headers[name], body: () => body }
    const run = await route.begin(request, { tenant }, 'POST /pay')
    if (!(run instanceof Run)) return answerIn(run as StoredResponse, true)

    let author: Author = HANDLER
    const response = await this.handOver(run, target, cart).catch((error) => {
      author = { by: 'error-handler', error }
      return toResponse({ status: 429, body: 'rate limited, says the framework of a throw' })
    })
    const delivery = await run.finish(response, author)
    return answerIn('instead' in delivery ? delivery.instead : response, false)
  }

  private async handOver({ operation }: Run<Defer>, target: Target, cart: Cart): Promise<StoredResponse> {
    const { world } = this.stage
    const dawdle = async (): Promise<void> => {
      if (!world.strikes('handler')) return
      await this.machine.sleep(world.random.between(0, world.random.pick([10, 2000, 5000])))
      if (world.random.chance(0.3)) throw new Error('in the route')
    }
    await dawdle()
    const progress = await operation.handOver(this.operationOf(target), cart)
    world.count('hand-overs')
    await dawdle()
    return toResponse({ status: STATUSES[progress.state] ?? 202, body: { ...progress, nonce: cart.nonce } })
  }

  private tell(about: Pick<Told, 'order' | 'at' | 'by' | 'amount'>, answer: Answer | undefined): string | undefined {
    const { diary, world } = this.stage
    world.note(this.machine.name, () => `answers a ${about.by} of ${about.order}: ${JSON.stringify(answer)}`)
    if (answer) diary.observed.told.push({ ...answer, ...about, answeredAt: diary.now })
    return answer?.state
  }

  private operationOf(target: Target): Operation {
    return isBatch(target) ? this.payroll : this.checkout
  }
}

function answerIn({ body }: StoredResponse, isFromStore: boolean): Answer | undefined {
  const text = `${Buffer.from(body)}`
  if (text.includes('"state":')) return { ...JSON.parse(text), replay: isFromStore ? text : undefined }
  return answerTo(/"code":"(\w+)"/.exec(text)?.[1]?.toUpperCase())
}

function answerTo(code: string | undefined): Answer | undefined {
  if (code === 'IDEMPOTENCY_CANCELLED') return { state: 'cancelled' }
  return code === 'IDEMPOTENCY_KEY_REUSED' ? { state: 'refused' } : undefined
}

/** Any other error is a fault of the product, and ends the simulation. */
function codeOf(error: unknown): string {
  if (error instanceof OnceError) return error.code
  throw error
}

function unlessUnavailable(error: unknown): undefined {
  if (codeOf(error) === 'IDEMPOTENCY_STORE_UNAVAILABLE') return undefined
  throw error
}
