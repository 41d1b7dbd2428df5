/** A handler with steps. It follows its plan, and while faults strike it does all that a careless handler might. */

import type { ValueVerdict } from '../../src/engine/work/operation.js'
import type { PlainOperation, StepContext, StepOptions, TransactionStepContext } from '../../src/index.js'
import type { Effect, Job } from './auditor.js'
import type { Defer } from './database.js'
import type { Plan, PlannedStep } from './plan.js'
import type { Provider } from './provider.js'
import type { Setup } from './setup.js'
import { type Machine, WINDOW } from './world.js'

export interface Result {
  readonly status: number
  readonly body: string | object
}

export interface Value {
  readonly effect: number
  readonly declined: boolean
  readonly by: string
}

/** What the provider's book says of a step now. */
export function stepVerdict(
  provider: Provider,
  id: string,
  by: string,
): ValueVerdict<Value> & { outcome: 'executed' | 'not-executed' } {
  const effect = provider.find(id)
  if (effect) return { outcome: 'executed', value: valueFor(effect, by) }
  return { outcome: 'not-executed', newId: provider.failedIds.has(id) }
}

/** One run of the handler. */
export class Checkout {
  private readonly seen: Value[] = []
  private readonly claimedAt: number
  private readonly by: string

  constructor(
    private readonly setup: Setup,
    private readonly machine: Machine,
    private readonly operation: PlainOperation<Defer>,
    private readonly job: Job,
    private readonly requestId: number | undefined,
  ) {
    this.claimedAt = setup.database.claimTime(machine, operation)
    this.by = `${machine.name} at ${setup.world.clock.now}`
  }

  async run({ steps, cancel }: Plan): Promise<Result> {
    for (const step of steps) {
      const stopped = (await this.betweenSteps()) ?? (await this.take(step).catch((error) => this.recover(step, error)))
      if (stopped) return stopped
      if (this.isDeclined) break
    }
    const startsOver = this.isDeclined && cancel !== undefined
    if (startsOver) await this.take(cancel)
    const stopped = await this.betweenSteps(!startsOver)
    if (!stopped && startsOver) this.operation.startOver()
    return stopped ?? this.result(startsOver)
  }

  private get isDeclined(): boolean {
    return this.seen.some(({ declined }) => declined)
  }

  private result(startsOver = false): Result {
    const { amount } = this.job
    const effects = this.seen.map(({ effect }) => effect)
    return { status: this.isDeclined ? 402 : 201, body: { effects, amount, startsOver, by: this.by } }
  }

  private async betweenSteps(mayConclude = true): Promise<Result | undefined> {
    const { world } = this.setup
    if (!world.strikes('handler')) return undefined
    await this.machine.sleep(world.random.between(0, world.random.pick([10, 2000, 5000])))
    // An answer that leaves a step out relies on the verdict that it was not executed.
    return world.random.chance(0.5) ? this.stopShort(mayConclude && world.mode === 'grace') : undefined
  }

  private stopShort(mayConclude: boolean): Result {
    const { world } = this.setup
    const way = world.random.pick(['throws', 500, 429, 'denies', 'concludes'] as const)
    if (way === 'throws') throw Object.assign(new Error('between steps'), { status: 429 })
    if (way === 'concludes' && mayConclude) return this.result()
    // A defined operation that ended so would leave the auditor nothing to tell it from one that was lost.
    if (way === 'denies' && mayConclude && this.seen.length === 0 && world.work !== 'defined') {
      this.operation.setOutcome('not-executed')
      return { status: 500, body: 'nothing was sent' }
    }
    return way === 429 ? { status: 429, body: 'rate limited' } : { status: 500, body: 'the handler failed' }
  }

  /** The handler cannot tell a doubt from a failure, and treats them alike. */
  private async recover(step: PlannedStep, error: unknown): Promise<Result | undefined> {
    // Going on without a step that was refused relies on the verdicts on its earlier starts.
    const mayGoOn = this.setup.world.mode === 'grace' || !hasCode(error, 'NO_EFFECT')
    if (step.onError === 'throws' || !mayGoOn) throw error
    if (step.onError === 'answers') return this.stopShort(true)
    if (step.onError === 'skips') return undefined
    return this.take({ ...step, name: `${step.name}-elsewhere` })
  }

  private async take(step: PlannedStep): Promise<undefined> {
    const value = await this.operation.step<Value>(
      step.name,
      (context) => this.perform(step, context),
      this.optionsOf(step),
    )
    this.seen.push(value)
    this.setup.values.push({ ...this.job, step: step.does, effect: value.effect, by: value.by })
  }

  private optionsOf({ kind, classifiesErrors, input }: PlannedStep): StepOptions<Value> {
    return {
      transaction: kind === 'transaction',
      repeatable: kind.includes('repeatable') ? WINDOW : undefined,
      reconcile: kind.includes('reconcile') ? ({ id }) => this.reconcile(id) : undefined,
      classifyError: classifiesErrors ? (error) => hasCode(error, 'NO_EFFECT') : undefined,
      input: input && { input, after: this.seen },
    }
  }

  private async perform({ does, kind }: PlannedStep, context: StepContext): Promise<Value> {
    const { world, provider } = this.setup
    const { machine, requestId } = this
    const after = this.seen.map(({ effect }) => effect)
    const isRepeatable = kind.includes('repeatable')
    const order = { ...this.job, step: does, after, requestId, reference: context.id, isRepeatable }
    world.count('steps')
    world.note(machine.name, () => `starts ${does} of ${order.tenant}/${order.key}`)
    if (kind === 'transaction') {
      const effect = provider.draft(order)
      const { transaction } = context as TransactionStepContext<Defer>
      transaction(() => provider.record(context.id, effect))
      await machine.sleep(world.strikes('provider') ? world.random.between(0, 5000) : 1)
      if (world.strikes('provider') && world.random.chance(0.3)) throw errorWith('NO_EFFECT')
      return valueFor(effect, this.by)
    }
    const reply = await provider.send(machine, order, this.claimedAt)
    if (typeof reply === 'string') throw errorWith(reply === 'refused' ? 'NO_EFFECT' : 'ECONNRESET')
    return valueFor(reply, this.by)
  }

  private async reconcile(id: string): Promise<ValueVerdict<Value> | undefined> {
    const { world, provider } = this.setup
    const verdict = stepVerdict(provider, id, `the reconciler of ${this.by}`)
    await this.machine.sleep(world.strikes('provider') ? world.random.between(0, 2000) : 5)
    return world.strikes('provider') && world.random.chance(0.3) ? undefined : verdict
  }
}

export function valueFor({ id, declined }: Effect, by: string): Value {
  return { effect: id, declined, by }
}

export function errorWith(code: string): Error {
  return Object.assign(new Error('the step failed'), { code })
}

export function hasCode(error: unknown, code: string): boolean {
  return error instanceof Error && 'code' in error && error.code === code
}
