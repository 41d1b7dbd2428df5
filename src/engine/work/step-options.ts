/** Checks the options of a step and of its undo, and puts them in the model's terms. */
import { canonicalValue, fingerprintOf } from '../../fingerprint/canonical.js'
import { type EffectTerms, undoNameOf } from '../../model/record.js'
import { checkFunction, checkOptionNames, toFlag, toMilliseconds } from '../options.js'
import type { StepOptions, TransactionStepContext } from './operation.js'
import { decodeValue } from './values.js'

const INPUT_DEPTH = 200
const UNDO_OPTION_NAMES = ['reconcile', 'repeatable', 'transaction', 'classifyError', 'reference']
const OPTION_NAMES = [...UNDO_OPTION_NAMES, 'input', 'undo']

/** How to reverse a step. Its functions get the step's value. */
export interface Undo<Client> extends Omit<StepOptions, 'reconcile' | 'input'> {
  work(undo: TransactionStepContext<Client> & { readonly value: unknown }): unknown
  reconcile?:
    | ((undo: { readonly id: string; readonly value: unknown }) => ReturnType<NonNullable<StepOptions['reconcile']>>)
    | undefined
}

/** A step that has given its value, and has an undo. */
export interface Undoable<Client> {
  readonly undo: Undo<Client>
  readonly value: Uint8Array
}

export function termsOf(name: string, options: StepOptions & { readonly undo?: unknown }): EffectTerms {
  checkOptionNames('a step', options, OPTION_NAMES)
  const { reconcile, repeatable, classifyError, input, undo } = options
  checkFunction('reference', options.reference)
  checkFunction('reconcile', reconcile)
  checkFunction('classifyError', classifyError)
  const transactional = toFlag('transaction', options.transaction)
  if (transactional && (reconcile || repeatable !== undefined)) {
    throw new TypeError('a transaction is never in doubt, so it takes neither reconcile nor repeatable')
  }
  return {
    name,
    kind: 'step',
    reversal: undo === undefined ? 'none' : undo === 'unneeded' ? undo : 'undo',
    inputHash: input === undefined ? undefined : fingerprintOf(canonicalValue(input, INPUT_DEPTH)),
    transactional,
    repeatableMs: repeatable === undefined ? 0 : toMilliseconds('repeatable', repeatable),
    hasReconciler: reconcile !== undefined,
  }
}

/** Undefined for one that is not needed. */
export function toUndo<Client>(given: unknown): Undo<Client> | undefined {
  if (given === 'unneeded') return undefined
  const undo = (typeof given === 'function' ? { work: given } : given) as Undo<Client>
  if (typeof undo?.work !== 'function') throw new TypeError("undo is not a function, { work } or 'unneeded'")
  checkOptionNames('an undo', undo, ['work', ...UNDO_OPTION_NAMES])
  const { work: _, ...options } = undo
  termsOf('undo', options as StepOptions)
  return undo
}

export function stepThatUndoes<Client>(
  name: string,
  undoable: Undoable<Client>,
): { terms: EffectTerms; work(step: TransactionStepContext<Client>): Promise<unknown>; options: StepOptions } {
  const { work, reconcile, ...rest } = undoable.undo
  const value = decodeValue(undoable.value)
  const options: StepOptions = { ...rest, reconcile: reconcile && (({ id }) => reconcile({ id, value })) }
  return {
    terms: { ...termsOf(undoNameOf(name), options), kind: 'undo', reversal: 'unneeded' },
    async work(step) {
      const result = await work(Object.assign(step, { value }))
      // Nothing reads an undo's value but its `reference`.
      return options.reference && result
    },
    options,
  }
}
