import { type EffectTerms, type KeyRecord, type Reason, undoNameOf } from '../../model/record.js'
import { type Events, kindOf, messageOf } from '../events.js'
import { checkName } from '../options.js'
import type { Halt, StepAnswer } from '../running/step-answer.js'
import type { StepResult, StepRunner } from '../running/step-runner.js'
import type { WaitWork } from '../running/wait-runner.js'
import { NoTransactionsError } from '../storage/store.js'
import { Declaration, findingOf, provesNoEffect, valuePayloadOf } from './declaration.js'
import type { StepContext, StepOptions, TransactionStepContext, ValueVerdict } from './operation.js'
import { stepThatUndoes, termsOf, toUndo, type Undo, type Undoable } from './step-options.js'
import { decodeThrown, encodeThrown } from './thrown.js'
import { decodeValue, encodeValue, type Stored } from './values.js'

const MOST_STEPS = 100
const LONGEST_REFERENCE = 255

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
  private readonly undos = new Map<string, Undoable<Client>>()
  private readonly undoNames = new Set<string>()

  constructor(
    private readonly runner: StepRunner<Client>,
    private readonly id: KeyRecord,
    private readonly events: Events,
    private readonly signal: () => AbortSignal,
  ) {}

  async run<Value>(
    name: string,
    work: StepFunction<Client, Value>,
    options: StepOptions<Value> & { readonly undo?: unknown } = {},
  ): Promise<Stored<Value>> {
    const [terms, undo] = this.check('Step', name, () => {
      if (typeof work !== 'function')
        throw new TypeError('its work is not a function, so it has already run, unguarded. Write step(name, () => …)')
      return [termsOf(name, options), this.checkUndo(name, options.undo)] as const
    })
    const value = await this.execute(terms, work, options)
    if (undo) this.undos.set(name, { undo, value })
    return decodeValue(value)
  }

  /** `what` is the function that was called. `prepare` throws on a misuse. */
  async wait<Value>(what: string, name: string, prepare: () => WaitWork): Promise<Value> {
    const answer = await this.runner.run(this.check(what, name, prepare))
    if (answer.kind !== 'value') throw errorIn(name, answer)
    return decodeValue(answer.value)
  }

  /** If the key has a cancel, undoes its finished steps, from the last to the first. It throws if one is not undone. */
  async undoAll(): Promise<void> {
    const { runner } = this
    let last: string | undefined
    for (let step = runner.nextToUndo(); step; step = runner.nextToUndo()) {
      const { name } = step
      const undoable = this.undos.get(name)
      if (!undoable)
        throw errorIn(name, runner.haltAsChanged(`"${name}" must be undone, and this code gives it no undo`))
      if (name === last)
        throw new StepError(`The undo of "${name}" says that it had no effect, so it is tried again later`)
      last = name
      const { terms, work, options } = stepThatUndoes(name, undoable)
      await this.execute(terms, work, options)
    }
  }

  private async execute<Value>(
    terms: EffectTerms,
    work: StepFunction<Client, Value>,
    options: StepOptions<Value>,
  ): Promise<Uint8Array> {
    const { name } = terms
    this.maySettle = terms.hasReconciler || terms.repeatableMs > 0
    const thrown: unknown[] = []
    const { reconcile, reference } = options as StepOptions<unknown>
    const answer = await this.runner.run({
      terms,
      perform: (id, client) => this.perform(terms, work, options, { id, client, thrown }),
      reconcile: reconcile && (async (id) => findingOf<ValueVerdict>(await reconcile({ id }), valuePayloadOf)),
    })
    if (answer.kind !== 'value') throw thrown.length > 0 ? thrown[0] : errorIn(name, answer)
    this.hasFinishedOne = true
    if (reference) this.runner.noteReference(name, () => this.referenceOf(name, reference, answer.value))
    return answer.value
  }

  /** The step has had its effect, so a failure here is only reported. */
  private referenceOf(name: string, reference: (value: never) => unknown, value: Uint8Array): string | undefined {
    let problem = `gave no text of 1 to ${LONGEST_REFERENCE} characters`
    try {
      const given = reference(decodeValue<never>(value))
      const text = ['string', 'number', 'bigint'].includes(typeof given) ? `${given}`.trim() : ''
      if (text && text.length <= LONGEST_REFERENCE) return text
    } catch (error) {
      problem = `threw a ${kindOf(error).name}`
    }
    this.events.fault('steps', `The reference of the step "${name}" ${problem}, so it has none`, this.id)
    return undefined
  }

  /** An undo is checked with its step, since it would be too late once there is something to undo. */
  private checkUndo(name: string, given: unknown): Undo<Client> | undefined {
    if (given === undefined) return undefined
    if (!this.id.definition) {
      throw new TypeError(
        'only a defined operation can undo. Move its steps into define(), and call that, or hand over to it',
      )
    }
    const undo = toUndo<Client>(given)
    if (!undo) return undefined
    if (undo.transaction && !this.runner.hasTransactions) throw new NoTransactionsError()
    if (this.names.has(undoNameOf(name)))
      throw new TypeError(`its undo is named "${undoNameOf(name)}", and so is an earlier step`)
    this.undoNames.add(undoNameOf(name))
    return undo
  }

  /** A broken rule stops the run before the step has any effect, even if the handler catches the error. */
  private check<Checked>(what: string, name: string, checkRest: () => Checked): Checked {
    if (this.runner.halt) throw errorOf(this.runner.halt)
    try {
      checkName("A step's name", name)
      if (this.runner.underWay !== undefined) {
        throw new TypeError(
          `it was called while "${this.runner.underWay}" runs. Await each step, and never call one inside another`,
        )
      }
      if (this.names.has(name) || this.undoNames.has(name))
        throw new TypeError(`this run has used that name. Give each step its own, such as "${name}-2"`)
      if (this.names.size === MOST_STEPS)
        throw new TypeError(`an operation can have ${MOST_STEPS} steps. Split it into several`)
      const checked = checkRest()
      this.names.add(name)
      return checked
    } catch (error) {
      const message = `${what} ${JSON.stringify(name)}: ${messageOf(error)}`
      this.runner.haltWith('misuse', message, { cause: 'throw', error: { name: 'TypeError' } })
      throw new TypeError(message)
    }
  }

  private async perform<Value>(
    terms: EffectTerms,
    work: StepFunction<Client, Value>,
    { classifyError, reference }: StepOptions<Value>,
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
      const payload = encodeValue(value)
      if (!reference || outcome !== 'executed') return { outcome, payload }
      return { outcome, payload, reference: this.referenceOf(terms.name, reference, payload) }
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
