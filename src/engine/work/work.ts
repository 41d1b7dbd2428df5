import type { Result } from '../../model/effects.js'
import type { Reason } from '../../model/record.js'
import { type Events, type FaultSource, kindOf } from '../events.js'
import type { Attempt } from '../running/attempt.js'
import { Declaration, provesNoEffect } from './declaration.js'
import { type HandedOver, HOST, type Hosted } from './host.js'
import type { PlainOperation, Step, StepOptions, TransactionOperation, TransactionStepContext } from './operation.js'
import type { ClassifyError } from './policy.js'
import { StepError, Steps } from './steps.js'

/** The user's code as it runs under one attempt: the operation that it is given, and what it says through that. */
export class Work<Client = unknown> {
  readonly operation: TransactionOperation<Client>
  readonly declaration = new Declaration()
  /** What `handOver` gave. */
  progress: HandedOver | undefined
  private aborter: AbortController | undefined
  private steps: Steps<Client> | undefined
  private hasStartedOver = false
  private isHandingOver = false
  private isClosed = false

  constructor(
    readonly attempt: Attempt<Client>,
    private readonly events: Events,
    private readonly classifyError: ClassifyError | undefined,
  ) {
    this.operation = new PublicOperation(this)
  }

  /** Made when it is first asked for, since most work never asks. */
  get signal(): AbortSignal {
    if (!this.aborter) {
      const aborter = new AbortController()
      this.aborter = aborter
      // Work that runs unguarded has all the time that it had with no guard.
      if (!this.attempt.isGuarded) return aborter.signal
      this.attempt.onTimeout(() => aborter.abort(new DOMException('The attempt timed out', 'TimeoutError')))
    }
    return this.aborter.signal
  }

  /** Whether the step in doubt has an option that may settle it on a later run. */
  get maySettle(): boolean {
    return this.steps?.maySettle ?? false
  }

  readonly step: Step<Client> = <Value>(
    name: string,
    work: (step: TransactionStepContext<Client>) => Value | Promise<Value>,
    options?: StepOptions<Value>,
  ) => this.withSteps(name, (steps) => steps.run(name, work, options))

  /** Makes a call of the user's that takes a place among the steps. */
  async withSteps<Value>(name: string, call: (steps: Steps<Client>) => Promise<Value>): Promise<Value> {
    const runner = this.attempt.steps
    if (!runner) {
      throw new TypeError(
        'step() needs resumable: true on its route or call, and every effect inside a step. ' +
          'Without it, this error holds the key like any other: settle it as the runbook says',
      )
    }
    if (this.attempt.isHandedOver || this.isHandingOver) {
      throw new TypeError(
        `The step "${name}" did not run, because its key is handed over. Move it into the defined operation`,
      )
    }
    if (this.attempt.hasEnded)
      this.fault('steps', `The step "${name}" did not run, because it came after the final answer`)
    if (this.isClosed)
      throw new StepError(`The step "${name}" did not run, because it came after cancel() or the handler's end`)
    this.steps ??= new Steps(runner, this.attempt.claimed, this.events, () => this.signal)
    if (this.hasStartedOver) throw this.refuseStartOver(runner, `before the step "${name}"`)
    try {
      return await call(this.steps)
    } finally {
      // That word cannot be about a step that had not ended, which has a `setOutcome` of its own.
      if (this.declaration.outcome === 'not-executed') this.declaration.outcome = undefined
    }
  }

  get isStartingOver(): boolean {
    return this.hasStartedOver && !this.attempt.steps?.halt
  }

  /** From now on the user's code can start no step. */
  closeSteps(): void {
    this.isClosed = true
  }

  /** If the key has a cancel, undoes its finished steps. It throws if one is not undone. */
  async undoAll(): Promise<void> {
    this.closeSteps()
    await this.steps?.undoAll()
  }

  async handOver(operation: unknown, input: unknown): Promise<HandedOver> {
    const { attempt } = this
    const runner = attempt.steps
    const host = (operation as Partial<Hosted<Client>> | undefined)?.[HOST]
    if (!runner || attempt.terms.kind !== 'http') {
      throw new TypeError('handOver() needs a route with resumable: true. Elsewhere, call the defined operation itself')
    }
    const misuse = (message: string): TypeError => {
      runner.haltWith('misuse', message, { cause: 'throw', error: { name: 'TypeError' } })
      return new TypeError(message)
    }
    if (!host) throw misuse('handOver(operation, input): operation is not what guard.define() returned')
    if (this.steps || this.isHandingOver)
      throw misuse('handOver() comes once, and before any step. Move the steps into the defined operation')
    if (attempt.hasEnded || attempt.isPastTimeout)
      throw new StepError('handOver() came after the final answer or the timeout, so nothing ran')
    const takeOver = host.prepareHandOver(this.events, input, misuse)
    // Work that runs unguarded is known to have had an effect by its steps.
    if (!attempt.isGuarded) return this.step('hand over', () => takeOver(attempt)) as Promise<HandedOver>
    this.isHandingOver = true
    // An answer that does not wait for this must not complete the key in the operation's place.
    runner.underWay = 'handOver'
    try {
      this.progress = await takeOver(attempt)
    } finally {
      runner.underWay = undefined
    }
    return { ...this.progress }
  }

  readonly startOver = (): void => {
    const runner = this.attempt.steps
    if (!runner) {
      throw new TypeError("startOver() needs resumable: true. Work with no steps says setOutcome('not-executed')")
    }
    if (runner.underWay !== undefined) throw this.refuseStartOver(runner, `while the step "${runner.underWay}" ran`)
    this.hasStartedOver = true
    this.declaration.set('not-executed')
  }

  /** It stops the run, even if the handler catches the error. */
  private refuseStartOver(runner: NonNullable<typeof this.attempt.steps>, when: string): TypeError {
    const message = `startOver() was called ${when}. It forgets every step, so call it only after the last step has ended`
    runner.haltWith('misuse', message, { cause: 'throw', error: { name: 'TypeError' } })
    return new TypeError(message)
  }

  /** The ending of work that says that it had no effect. */
  endingOfNoEffect(reason: Reason | undefined): Result & { outcome: 'not-executed' } {
    if (this.declaration.outcome === 'not-executed' && !this.hasStartedOver && this.steps?.hasFinishedOne) {
      this.events.advise(
        "setOutcome('not-executed') forgets no finished step, so the key is paused, and a retry goes on from there. " +
          'If later steps have undone the earlier ones, and the next run is to start afresh, call operation.startOver().',
      )
    }
    return {
      outcome: 'not-executed',
      reason,
      startsOver: this.hasStartedOver && this.declaration.outcome === 'not-executed',
    }
  }

  fault(source: FaultSource, error: unknown): void {
    this.events.fault(source, error, this.attempt.claimed)
  }

  provesNoEffect(error: unknown): boolean {
    return provesNoEffect(this.classifyError, error, this.events, this.attempt.claimed)
  }

  /** What the work has said of itself, as an ending. `payload` is its result, if it has one. */
  declaredEnding(payload: Uint8Array | undefined, failure?: Reason): Result | undefined {
    const { outcome } = this.declaration
    if (outcome === 'executed') return { outcome, payload }
    if (outcome === 'unknown') return { outcome, reason: { cause: 'declared' } }
    return outcome && this.endingOfNoEffect(failure)
  }

  /** The ending of work that gave no result. */
  endingOfFailure(cause: Reason['cause'], error: unknown): Result {
    const reason = { cause, error: error === undefined ? undefined : kindOf(error) }
    const outcome = error !== undefined && this.provesNoEffect(error) ? 'not-executed' : 'unknown'
    return this.declaredEnding(undefined, reason) ?? { outcome, reason }
  }
}

/** It has nothing but its public members, so that logging it shows no secret. */
class PublicOperation<Client> implements TransactionOperation<Client> {
  readonly id: string
  readonly tenant: string
  readonly key: string
  readonly setOutcome: Declaration['set']
  readonly step: Step<Client>
  readonly startOver: () => void
  readonly #work: Work<Client>

  constructor(work: Work<Client>) {
    const { claimed } = work.attempt
    this.id = claimed.operationId
    this.tenant = claimed.tenant
    this.key = claimed.key
    this.setOutcome = work.declaration.set
    this.step = work.step
    this.startOver = work.startOver
    this.#work = work
  }

  get signal(): AbortSignal {
    return this.#work.signal
  }

  /** A getter, so that it can be taken off the operation, as `step` can. */
  get handOver(): PlainOperation['handOver'] {
    return (operation, input) => this.#work.handOver(operation, input) as never
  }

  get transaction(): Client {
    const { transaction, steps } = this.#work.attempt
    if (transaction) return transaction.client
    const where = steps
      ? 'on a step, and use the one that the step gets'
      : 'on its route or call, with a PostgreSQL or MySQL store'
    throw new TypeError(`This operation has no transaction: set transaction: true ${where}`)
  }
}
