/** The handler of both defined operations. It follows its code, and while faults strike it is as careless as it may be. */
import type {
  DefinedContext,
  DefinedOperation,
  DefinedStepOptions,
  StepContext,
  TransactionStepContext,
  ValueVerdict,
} from '../../../src/index.js'
import { errorWith, hasCode, stepVerdict, type Value, valueFor } from '../checkout.js'
import type { Defer } from '../database.js'
import { type Machine, TIMING, WINDOW } from '../world.js'
import { CAUGHT, type Call, type Start } from './auditor.js'
import type { Stage } from './diary.js'
import type { Cart, Code, Manner, Step, Wait } from './plan.js'

export interface Outcome {
  readonly effects: readonly number[]
  readonly amount: number
  readonly startsOver: boolean
}

/** The process that runs the handler. */
export interface Host {
  readonly machine: Machine
  readonly checkout: DefinedOperation<Cart, Outcome>
  /** Names the spell in which its process is to start nothing, if it is in one. */
  readonly rest: string | undefined
  claimedAt(operationId: string): number
}

/** Why the handler stops short of its end. */
type Stop = { readonly cancels: string } | 'starts over'

/** One run of the handler. */
export class Handler {
  private readonly seen: Value[] = []
  private lastStep: string | undefined
  /** As of the last moment at which this code ran before a start. */
  private asked: { at: number; rest?: string | undefined } = { at: 0 }

  constructor(
    private readonly stage: Stage,
    private readonly host: Host,
    private readonly operation: DefinedContext<Defer>,
    private readonly cart: Cart,
  ) {}

  async run(code: Code, version: number): Promise<Outcome> {
    const { amount, nonce } = this.cart
    const { passes, startsOver, cancels } = this.stage.diary.observed
    passes.push({ ...this.entry(), version, amount, nonce, claimedAt: this.host.claimedAt(this.operation.id) })
    this.note(() => `runs version ${version} of`)
    try {
      const stop = await this.follow(code)
      if (stop === 'starts over') {
        startsOver.push(this.entry())
        this.operation.startOver()
        if (this.stage.world.random.chance(0.5)) throw new Error('to be run again')
      } else if (stop) {
        cancels.push({ ...this.entry(), undoes: true, by: 'handler' })
        this.note(() => `cancels, for "${stop.cancels}",`)
        return this.operation.cancel(stop.cancels)
      }
      return { effects: this.seen.map(({ effect }) => effect), amount, startsOver: stop === 'starts over' }
    } finally {
      this.ask()
    }
  }

  private async follow(code: Code): Promise<Stop | undefined> {
    for (const part of code) {
      await this.dawdle()
      const stop = await (part.is === 'step' ? this.take(part) : this.wait(part)).catch((error) =>
        this.recover(part, error),
      )
      if (stop) return stop
    }
    await this.dawdle()
    return undefined
  }

  private async dawdle(): Promise<void> {
    const { world } = this.stage
    if (!world.strikes('handler') || world.random.chance(0.5)) return
    await this.host.machine.sleep(world.random.between(0, world.random.pick([10, 2000, 5000])))
    if (world.random.chance(0.4)) throw new Error('between steps')
  }

  /** The handler cannot tell a doubt or a wait from a failure, and treats them alike. */
  private recover(part: Step | Wait, error: unknown): Stop | undefined {
    const way = part.is === 'step' ? part.onError : this.stage.world.random.pick(['throws', 'skips', 'cancels'])
    if (way === 'throws') throw error
    return way === 'skips' ? undefined : { cancels: hasCode(error, 'NO_EFFECT') ? 'a step failed' : CAUGHT }
  }

  private async take(step: Step): Promise<Stop | undefined> {
    const { name, undo } = step
    const call = this.comeTo(name, typeof undo === 'object' ? 'undo' : (undo ?? 'none'))
    const undoing = typeof undo === 'object' && {
      ...this.optionsOf(undo),
      work: (context: StepContext & { value: Value }) =>
        this.perform({ ...call, step: `undo ${name}`, reversal: 'unneeded' }, undo, context, context.value.effect),
    }
    const options = { ...this.optionsOf(step), undo: undoing || undo } as DefinedStepOptions<Value>
    const value = await this.operation.step<Value>(name, (context) => this.perform(call, step, context), options)
    this.seen.push(value)
    if (!value.declined) return undefined
    return this.stage.plan.startsOver && this.seen.length === 1 ? 'starts over' : { cancels: 'declined' }
  }

  private async wait({ is, name, ms, otherwise }: Wait): Promise<Stop | undefined> {
    const { operation } = this
    const { diary, database } = this.stage
    if (is === 'batch') return this.payItems(name)
    const after = is === 'date' ? undefined : this.lastStep
    this.comeTo(name, 'unneeded')
    let value: string | undefined
    if (is === 'signal') value = await operation.waitFor<string>(name, { timeout: ms, meanwhile: this.entry().order })
    else await operation.sleep(name, is === 'sleep' ? ms : database.dateAt(ms))
    diary.observed.wakes.push({ ...this.entry(), name, value, ms, after })
    this.stage.world.count(is !== 'signal' ? 'sleeps' : value ? 'signals taken' : 'timeouts')
    this.note(() => `gets ${value} from ${name} of`)
    const isUnpaid = is === 'signal' && !value?.startsWith('paid')
    return isUnpaid && otherwise === 'cancels' ? { cancels: 'not paid' } : undefined
  }

  private async payItems(name: string): Promise<undefined> {
    const { diary, world } = this.stage
    const { tenant } = this.operation
    const { items = [] } = this.cart
    const { at } = this.comeTo(name, 'none')
    const inputs = items.map(({ key, amount }) => ({ key, input: { amount, nonce: 0 } }))
    const ends = await this.operation.each(name, this.host.checkout, inputs)
    world.count('batches')
    for (const [position, { key, amount }] of items.entries()) {
      const order = diary.orderOfItem(this.entry().order, { tenant, key, amount }, ends[position]?.state)
      diary.observed.told.push({
        state: 'missing',
        ...ends[position],
        order,
        at,
        answeredAt: diary.now,
        by: 'batch',
        amount,
      })
    }
  }

  private optionsOf({ kind, classifiesErrors }: Manner): DefinedStepOptions<Value> {
    return {
      transaction: kind === 'transaction',
      repeatable: kind.includes('repeatable') ? WINDOW : undefined,
      reconcile: kind.includes('reconcile') ? ({ id }) => this.reconcile(id) : undefined,
      classifyError: classifiesErrors ? (error) => hasCode(error, 'NO_EFFECT') : undefined,
      reference: ({ effect }) => `ref-${effect}`,
    }
  }

  private async perform(call: Call, { kind }: Manner, context: StepContext, undoes?: number): Promise<Value> {
    const { world, provider, diary } = this.stage
    const { machine } = this.host
    const { id } = context
    const { step } = call
    const isRepeatable = kind.includes('repeatable')
    const wasResting = this.asked.rest !== undefined && this.asked.rest === this.host.rest
    const start: Start = {
      ...call,
      askedAt: this.asked.at,
      wasResting,
      at: diary.now,
      stepId: id,
      isRepeatable,
      undoes,
    }
    const requestId = diary.observed.starts.push(start) - 1
    const { tenant, key } = this.operation
    const order = { tenant, key, amount: this.cart.amount, step, after: [], requestId, reference: id, isRepeatable }
    world.count(undoes === undefined ? 'steps' : 'undos')
    this.note(() => `starts ${step} of`)
    try {
      if (kind === 'transaction') {
        const effect = provider.draft(order)
        const { transaction } = context as TransactionStepContext<Defer>
        transaction(() => provider.record(id, effect))
        await machine.sleep(world.strikes('provider') ? world.random.between(0, 5000) : 1)
        if (world.strikes('provider') && world.random.chance(0.3)) throw errorWith('NO_EFFECT')
        return valueFor(effect, machine.name)
      }
      if (world.strikes('provider') && world.random.chance(0.07)) provider.failedIds.add(id)
      if (provider.failedIds.has(id)) throw errorWith('ECONNRESET')
      // A step's grace period counts from its timeout, and no work begins after that.
      const reply = await provider.send(machine, order, world.clock.now - TIMING.timeout)
      if (typeof reply === 'string') throw errorWith(reply === 'refused' ? 'NO_EFFECT' : 'ECONNRESET')
      return valueFor(reply, machine.name)
    } finally {
      this.ask()
    }
  }

  private async reconcile(id: string): Promise<ValueVerdict<Value> | undefined> {
    const { world, provider } = this.stage
    const verdict = stepVerdict(provider, id, 'the reconciler')
    await this.host.machine.sleep(world.strikes('provider') ? world.random.between(0, 2000) : 5)
    this.ask()
    return world.strikes('provider') && world.random.chance(0.3) ? undefined : verdict
  }

  private comeTo(step: string, reversal: Call['reversal']): Call {
    const call = { ...this.entry(), step, reversal }
    this.stage.diary.observed.calls.push(call)
    this.lastStep = step
    this.ask()
    return call
  }

  private ask(): void {
    this.asked = { at: this.stage.diary.now, rest: this.host.rest }
  }

  private entry(): Pick<Call, 'order' | 'at' | 'run'> {
    return { ...this.stage.diary.entry(this.operation), run: this.operation.id }
  }

  private note(what: () => string): void {
    this.stage.world.note(this.host.machine.name, () => `${what()} ${this.entry().order}`)
  }
}
