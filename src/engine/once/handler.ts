/** What the handler of a defined operation can do beyond steps: wait, undo, cancel and run a batch. */
import type { Result } from '../../model/effects.js'
import type { EffectKind, EffectTerms } from '../../model/record.js'
import { kindOf } from '../events.js'
import { checkOptionNames, type Duration, toMilliseconds } from '../options.js'
import type { WaitWork } from '../running/wait-runner.js'
import type {
  Awaitable,
  NoInferEach,
  PlainOperation,
  StepContext,
  StepOptions,
  TransactionStepContext,
  ValueVerdict,
} from '../work/operation.js'
import type { DefinedOperation, ItemProgress } from '../work/progress.js'
import { unstorable } from '../work/steps.js'
import { encodeValue, type Storable, type Stored } from '../work/values.js'
import type { Work } from '../work/work.js'

/** What a defined operation's handler gets. */
export interface DefinedContext<Client = unknown> extends PlainOperation<Client> {
  readonly step: DefinedStep<Client>
  /**
   * Gives the value of the signal of this name, or undefined after `timeout`. No process is held while it waits.
   *
   * @example
   * const result = await waitFor<string>('result', { timeout: '3d', meanwhile: { approveAt: charge.url } })
   */
  waitFor<Value = unknown>(name: string, options: WaitOptions): Promise<Stored<Value> | undefined>
  /** Goes on after a duration, or at a date, by the store's clock. */
  sleep(name: string, until: Duration | Date): Promise<void>
  /** Starts `operation` for each item, waits until all have ended, and gives their progress in order. */
  each<Input, Value>(
    name: string,
    operation: DefinedOperation<Input, Value>,
    items: readonly { readonly key: string; readonly input: NoInfer<Storable<Input>> }[],
  ): Promise<ItemProgress<Value>[]>
  /** Write `return cancel(reason)`. The finished steps are undone, and the key ends as cancelled, with no value. */
  cancel(reason: string): never
}

export interface WaitOptions {
  readonly timeout: Duration
  /** What callers see in the key's progress while it waits. */
  readonly meanwhile?: unknown
}

/** A step that can say how it is undone. The step and its undo each have a transaction only if they ask for one. */
export interface DefinedStep<Client = unknown> {
  <Value>(
    name: string,
    work: InTransaction<Client, Value>,
    options: UndoneInTransaction<Client, Value> & Transactional,
  ): Promise<Stored<Value>>
  <Value>(
    name: string,
    work: InTransaction<Client, Value>,
    options: OptionsFor<Value> & Transactional,
  ): Promise<Stored<Value>>
  <Value>(
    name: string,
    work: (step: StepContext) => Awaitable<Value>,
    options: UndoneInTransaction<Client, Value>,
  ): Promise<Stored<Value>>
  <Value>(
    name: string,
    work: (step: StepContext) => Awaitable<Value>,
    options?: OptionsFor<Value>,
  ): Promise<Stored<Value>>
}

type InTransaction<Client, Value> = (step: TransactionStepContext<Client>) => Awaitable<Value>
type Transactional = { readonly transaction: true }

/** The compiler checks the options once before it has looked into the work, while `Value` is still unknown. */
// biome-ignore lint/suspicious/noExplicitAny: an undo of `unknown` would suit no step
type Known<Value> = unknown extends Value ? any : NoInferEach<Value>
type OptionsFor<Value> = DefinedStepOptions<Known<Value>>
type UndoneInTransaction<Client, Value> = StepOptions<Known<Value>> & {
  readonly undo: UndoOptions<Known<Value>, TransactionStepContext<Client>> & Transactional
}

// biome-ignore lint/suspicious/noExplicitAny: as above
export interface DefinedStepOptions<Value = any> extends StepOptions<Value> {
  /** How to reverse the step after a cancel. With none, the step is a point of no return. */
  readonly undo?: 'unneeded' | UndoOptions<Value, StepContext>['work'] | UndoOptions<Value, StepContext> | undefined
}

interface Undone<Value> {
  /** What the step gave. */
  readonly value: Stored<Value>
}

/** An undo inherits none of its step's options. */
interface UndoOptions<Value, Context>
  extends Pick<StepOptions, 'repeatable' | 'classifyError' | 'transaction' | 'reference'> {
  readonly work: (undo: Context & Undone<Value>) => unknown
  readonly reconcile?:
    | ((undo: { readonly id: string } & Undone<Value>) => Awaitable<ValueVerdict | undefined>)
    | undefined
}

export type Definition<Client, Input, Value> = (
  input: Input,
  operation: DefinedContext<Client>,
) => Value | Promise<Value>

/** Checks the arguments of `each`, and makes its work. */
export type BatchMaker = (
  name: string,
  operation: unknown,
  items: unknown,
) => Pick<WaitWork, 'look'> & { readonly hash: string }

const LONGEST_REASON = 1000

/** One run of a defined operation's handler. */
export class Handler<Client> {
  readonly context: DefinedContext<Client>
  private cancelReason: string | undefined

  constructor(
    private readonly work: Work<Client>,
    makeBatch: BatchMaker,
  ) {
    const wait = <Value>(what: string, name: string, prepare: () => WaitWork): Promise<Value> => {
      const waiting = work.withSteps(name, (steps) => steps.wait<Value>(what, name, prepare))
      // A wait rejects as a rule. If nobody awaits it, that is reported as a misuse, and must not end every worker in turn.
      waiting.catch(() => {})
      return waiting
    }
    const calls: Pick<DefinedContext, 'waitFor' | 'sleep' | 'each' | 'cancel'> = {
      waitFor: (name, options) => wait('waitFor', name, () => waitForSignal(name, options)),
      sleep: (name, until) => wait('sleep', name, () => sleepUntil(name, until)),
      each: (name, operation, items) =>
        wait('each', name, () => {
          const { hash, look } = makeBatch(name, operation, items)
          return {
            terms: { ...termsOf(name, 'batch'), reversal: 'none', inputHash: hash },
            wakesAt: (now) => now,
            ...(look && { look }),
          }
        }),
      cancel: (reason) => {
        this.cancelReason ??= toReason('cancel(reason)', reason)
        work.closeSteps()
        return undefined as never
      },
    }
    this.context = Object.assign(work.operation, calls) as DefinedContext<Client>
  }

  /** Once the handler has ended: if the key is called off, this undoes what it can, and gives the run's ending. */
  async callOff(failure: { readonly error: unknown } | undefined): Promise<Result | undefined> {
    const { work, cancelReason } = this
    const { attempt } = work
    const noReturn = cancelReason !== undefined && (await attempt.steps?.cancel(cancelReason))
    if (noReturn) {
      work.fault(
        'steps',
        `The handler cancelled past "${noReturn.name}", which has no undo. Nothing is undone, and the key is held`,
      )
      return { outcome: 'unknown', reason: { cause: 'not-cancellable' } }
    }
    if (cancelReason === undefined && !attempt.latest.record?.cancel) return undefined
    // A handler that has started over says that it has undone its steps itself.
    if (cancelReason === undefined && work.isStartingOver) return undefined
    try {
      await work.undoAll()
      return {
        outcome: 'not-executed',
        reason: failure ? { cause: 'throw', error: kindOf(failure.error) } : { cause: 'queued' },
      }
    } catch (error) {
      return { outcome: 'not-executed', reason: { cause: 'throw', error: kindOf(error) } }
    }
  }
}

export function toReason(call: string, reason: unknown): string {
  if (typeof reason === 'string' && reason.trim()) return reason.slice(0, LONGEST_REASON).toWellFormed()
  throw new TypeError(`${call} needs a reason, as text. Callers see it`)
}

function waitForSignal(name: string, options: WaitOptions | undefined): WaitWork {
  if (options?.timeout === undefined) throw new TypeError("it needs a timeout. Write waitFor(name, { timeout: '3d' })")
  checkOptionNames('waitFor', options, ['timeout', 'meanwhile'])
  const timeoutMs = toMilliseconds('timeout', options.timeout)
  try {
    const meanwhile = options.meanwhile === undefined ? undefined : encodeValue(options.meanwhile)
    return { terms: termsOf(name, 'signal'), wakesAt: (now) => now + timeoutMs, meanwhile }
  } catch (error) {
    throw new TypeError(`its meanwhile cannot be stored. ${unstorable(error)}`)
  }
}

function sleepUntil(name: string, until: Duration | Date): WaitWork {
  const terms = termsOf(name, 'sleep')
  if (!(until instanceof Date)) {
    const ms = toMilliseconds('its duration', until, 0)
    return { terms, wakesAt: (now) => now + ms }
  }
  const at = until.getTime()
  if (Number.isNaN(at)) throw new TypeError('its Date is not valid')
  return { terms, wakesAt: () => at }
}

function termsOf(name: string, kind: EffectKind): EffectTerms {
  return {
    name,
    kind,
    reversal: 'unneeded',
    inputHash: undefined,
    transactional: false,
    repeatableMs: 0,
    hasReconciler: false,
  }
}
