import { canonicalValue, fingerprintOf } from '../../fingerprint/canonical.js'
import type { EffectTerms, Reason } from '../../model/record.js'
import { type Events, kindOf, messageOf } from '../events.js'
import { checkFunction, checkName, checkOptionNames, toFlag, toMilliseconds } from '../options.js'
import type { Halt, StepAnswer, StepResult, StepRunner } from '../running/step-runner.js'
import type { KeyId } from '../storage/store.js'
import { Declaration, findingOf, provesNoEffect, valuePayloadOf } from './declaration.js'
import type { StepContext, StepOptions, TransactionStepContext, ValueVerdict } from './operation.js'
import { decodeThrown, encodeThrown } from './thrown.js'
import { decodeValue, encodeValue, type Stored } from './values.js'

const MOST_STEPS = 100
const INPUT_DEPTH = 200
const OPTION_NAMES = ['reconcile', 'repeatable', 'transaction', 'classifyError', 'input']

/** A step cannot give its value, and no later step will start. Let it pass: catching it completes nothing. */
export class StepError extends Error {
  override readonly name = 'StepError'
}

type StepFunction<Client, Value> = (step: TransactionStepContext<Client>) => Value | Promise<Value>

/** The `step` function of one run. It checks each call, and turns the user's work and options into the engine's. */
export class Steps<Client> {
  /** Whether the last step has an option that may settle a doubt about it. */
  maySettle = false
  hasFinishedOne = false
  private readonly names = new Set<string>()

  constructor(
    private readonly runner: StepRunner<Client>,
    private readonly id: KeyId,
    private readonly events: Events,
    private readonly signal: () => AbortSignal,
  ) {}

  async run<Value>(
    name: string,
    work: StepFunction<Client, Value>,
    options: StepOptions<Value> = {},
  ): Promise<Stored<Value>> {
    if (this.runner.halt) throw errorOf(this.runner.halt)
    const terms = this.check(name, work, options)
    this.names.add(name)
    this.maySettle = terms.hasReconciler || terms.repeatableMs > 0
    const thrown: unknown[] = []
    const { reconcile } = options as StepOptions<unknown>
    const answer = await this.runner.run({
      terms,
      perform: (id, client) => this.perform(terms, work, options, { id, client, thrown }),
      reconcile: reconcile && (async (id) => findingOf<ValueVerdict>(await reconcile({ id }), valuePayloadOf)),
    })
    this.hasFinishedOne ||= answer.kind === 'value'
    if (answer.kind === 'value') return decodeValue(answer.value)
    throw thrown.length > 0 ? thrown[0] : errorIn(name, answer)
  }

  /** A broken rule stops the run before the step has any effect, even if the handler catches the error. */
  private check(name: string, work: unknown, options: object): EffectTerms {
    try {
      checkName("A step's name", name)
      if (this.runner.underWay !== undefined) {
        throw new TypeError(
          `it was called while "${this.runner.underWay}" runs. Await each step, and never call one inside another`,
        )
      }
      if (this.names.has(name))
        throw new TypeError(`this run has used that name. Give each step its own, such as "${name}-2"`)
      if (this.names.size === MOST_STEPS)
        throw new TypeError(`an operation can have ${MOST_STEPS} steps. Split it into several`)
      if (typeof work !== 'function')
        throw new TypeError('its work is not a function, so it has already run, unguarded. Write step(name, () => …)')
      return termsOf(name, options)
    } catch (error) {
      const message = `Step ${JSON.stringify(name)}: ${messageOf(error)}`
      this.runner.haltWith('misuse', message, { cause: 'throw', error: { name: 'TypeError' } })
      throw new TypeError(message)
    }
  }

  private async perform<Value>(
    terms: EffectTerms,
    work: StepFunction<Client, Value>,
    { classifyError }: StepOptions<Value>,
    { id, client, thrown }: { id: string; client: Client | undefined; thrown: unknown[] },
  ): Promise<StepResult> {
    const declaration = new Declaration()
    let value: Value
    try {
      value = await work(new Context(id, declaration.set, this.signal, client))
    } catch (error) {
      thrown.push(error)
      const { outcome } = declaration
      const kind = kindOf(error)
      const hadNoEffect = outcome
        ? outcome === 'not-executed'
        : provesNoEffect(classifyError, error, this.events, this.id)
      const reason: Reason = { cause: outcome === 'unknown' && terms.transactional ? 'declared' : 'throw', error: kind }
      if (hadNoEffect) return { outcome: 'not-executed', reason, thrown: encodeThrown(error) }
      // A rollback may yet prove that it had no effect.
      const caught = terms.transactional ? encodeThrown(error) : undefined
      return { outcome: 'unknown', reason, thrown: caught, hadEffect: outcome === 'executed' || undefined }
    }
    const { outcome = 'executed' } = declaration
    if (outcome === 'unknown') return { outcome, reason: { cause: 'declared' } }
    try {
      return { outcome, payload: encodeValue(value) }
    } catch (error) {
      return this.runner.withoutValue(terms.name, outcome, unstorable(error))
    }
  }
}

class Context<Client> implements TransactionStepContext<Client> {
  readonly #signal: () => AbortSignal
  readonly #client: Client | undefined

  constructor(
    readonly id: string,
    readonly setOutcome: StepContext['setOutcome'],
    signal: () => AbortSignal,
    client: Client | undefined,
  ) {
    this.#signal = signal
    this.#client = client
  }

  get signal(): AbortSignal {
    return this.#signal()
  }

  get transaction(): Client {
    if (this.#client !== undefined) return this.#client
    throw new TypeError('This step has no transaction: give it the option { transaction: true }')
  }
}

function termsOf(name: string, options: StepOptions<unknown>): EffectTerms {
  checkOptionNames('a step', options, OPTION_NAMES)
  const { reconcile, repeatable, classifyError, input } = options
  checkFunction('reconcile', reconcile)
  checkFunction('classifyError', classifyError)
  const transactional = toFlag('transaction', options.transaction)
  if (transactional && (reconcile || repeatable !== undefined)) {
    throw new TypeError('a transaction is never in doubt, so it takes neither reconcile nor repeatable')
  }
  return {
    name,
    inputHash: input === undefined ? undefined : fingerprintOf(canonicalValue(input, INPUT_DEPTH)),
    transactional,
    repeatableMs: repeatable === undefined ? 0 : toMilliseconds('repeatable', repeatable),
    hasReconciler: reconcile !== undefined,
  }
}

/** Says why `encodeValue` failed, without the names of members, which may come from the request. */
export function unstorable(error: unknown): string {
  const isOurs = error instanceof TypeError && error.message.endsWith('cannot be stored')
  return isOurs ? error.message : 'It contains itself, or one of its members cannot be read'
}

function errorIn(name: string, answer: Exclude<StepAnswer, { kind: 'value' }>): unknown {
  if (answer.kind === 'halt') return errorOf(answer.halt)
  if (answer.thrown) return decodeThrown(answer.thrown)
  const error = new Error(`The step "${name}" failed with no effect in an earlier run, and later steps followed`)
  return Object.assign(error, answer.error)
}

function errorOf({ kind, message }: Halt): Error {
  return kind === 'misuse' ? new TypeError(message) : new StepError(message)
}
