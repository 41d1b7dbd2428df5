import type { Outcome } from '../../model/record.js'
import type { Duration } from '../options.js'
import type { ClassifyError } from './policy.js'
import type { DefinedOperation, Progress } from './progress.js'
import type { Storable, Stored } from './values.js'

/** What the work of a step gets. An operation has the same members. */
export interface StepContext {
  /** A UUID to give the provider as its idempotency key. It is the same each time that this work runs. */
  readonly id: string
  /** Aborts at the attempt's timeout. A caller who hangs up does not abort it. */
  readonly signal: AbortSignal
  /** Overrules what the result, or a throw, would mean. Say `not-executed` only with proof of no effect. */
  setOutcome(outcome: Outcome): void
}

/** What a step with `transaction: true` gets. */
export interface TransactionStepContext<Client> extends StepContext {
  /** What is written through it commits with the result, or not at all. */
  readonly transaction: Client
}

/** What guarded work knows of its run, where it has no transaction of its own. `Client` is that of its steps. */
export interface PlainOperation<Client = unknown> extends StepContext {
  readonly tenant: string
  readonly key: string
  /** Needs `resumable: true`. */
  readonly step: Step<Client>
  /**
   * Forgets every step, so that the next run starts afresh, with new ids. Call it after the last step, once later steps
   * have undone the earlier ones.
   */
  startOver(): void
  /**
   * In a resumable route, before any step: makes the request's key that of a defined operation, and runs it until it
   * ends, waits or stops. `started` is true for the request that began it.
   */
  handOver<Input, Value>(
    operation: DefinedOperation<Input, Value>,
    input: NoInfer<Storable<Input>>,
  ): Promise<Progress<Value> & { readonly started: boolean }>
}

/** What work with `transaction: true` gets. */
export interface TransactionOperation<Client> extends PlainOperation<Client>, TransactionStepContext<Client> {}

/** Any operation or, given the type of a transaction, one that has it. */
export type Operation<Client = unknown> = unknown extends Client ? PlainOperation<Client> : TransactionOperation<Client>

declare const IN_TRANSACTION: unique symbol

/** Marks the type of a request whose route has `transaction: true`. No request has this member. */
export interface InTransaction {
  readonly [IN_TRANSACTION]: true
}

/**
 * Runs one effect at most once, and records its value. When the handler runs again, a finished step gives that value
 * without running.
 *
 * @example
 * const charge = await step('charge', ({ id }) => cards.charge(total, id), { reconcile: ({ id }) => findCharge(id) })
 */
export interface Step<Client = unknown> {
  <Value>(
    name: string,
    work: (step: TransactionStepContext<Client>) => Awaitable<Value>,
    options: (unknown extends Value ? StepOptions : StepOptions<NoInferEach<Value>>) & { readonly transaction: true },
  ): Promise<Stored<Value>>
  <Value>(
    name: string,
    work: (step: StepContext) => Awaitable<Value>,
    // The compiler checks the options once before it has looked into the work, while `Value` is still unknown.
    options?: unknown extends Value ? StepOptions : StepOptions<NoInferEach<Value>>,
  ): Promise<Stored<Value>>
}

export interface TransactionStepOptions extends StepOptions {
  readonly transaction: true
}

/** With no `Value`, they suit any step. */
// biome-ignore lint/suspicious/noExplicitAny: a reconciler of `unknown` would suit no step
export interface StepOptions<Value = any> {
  /** Asks the provider about this step, when a run finds it in doubt. Undefined is "can't tell". */
  readonly reconcile?: ((step: { readonly id: string }) => Awaitable<ValueVerdict<Value> | undefined>) | undefined
  /** The provider deduplicates by `id` for this long. Within that time, this step runs again if it is in doubt. */
  readonly repeatable?: Duration | undefined
  /** Its only effect is what it writes through `transaction`, which commits with its value. */
  readonly transaction?: boolean | undefined
  readonly classifyError?: ClassifyError | undefined
  /** Is hashed. A run that brings another input to this step is stopped. */
  readonly input?: unknown
  /** Gives the provider's own id for the step, by which `find` and a statement know it. It is not encrypted. */
  readonly reference?: ((value: Stored<Value>) => string) | undefined
}

/** `NoInfer` of a whole union would hide its members from `Stored`. */
export type NoInferEach<Value> = Value extends unknown ? NoInfer<Value> : never

export type Awaitable<Value> = Value | Promise<Value>

/** A reconciler's answer about work that gives a value. "Not executed" counts only after the grace period. */
export type ValueVerdict<Value = unknown> = { readonly reason?: string | undefined } & (
  | ({ readonly outcome: 'executed' } & (undefined extends Value
      ? { readonly value?: Value | Stored<Value> }
      : { readonly value: Value | Stored<Value> }))
  | {
      readonly outcome: 'not-executed' | 'unknown'
      /** The provider remembers a failure under the old id, so the next run gets a new one. */
      readonly newId?: boolean | undefined
      /** The provider now refuses this id for ever, so there is no grace period to wait for. */
      readonly voided?: boolean | undefined
    }
)
