/** What a step brings to the engine, and what it gets back. */
import type { ErrorKind, Reason } from '../model/record.js'
import type { StepTerms } from '../model/steps.js'
import type { Finding } from './hooks.js'

export interface StepWork<Client> {
  readonly terms: StepTerms
  /** Does the work, and never rejects. */
  perform(id: string, transaction: Client | undefined): Promise<StepEnding>
  reconcile?: ((id: string) => Promise<Finding | undefined>) | undefined
}

export type StepEnding =
  | { readonly outcome: 'executed'; readonly value: Uint8Array }
  | {
      readonly outcome: 'not-executed'
      readonly value?: Uint8Array | undefined
      readonly error?: ErrorKind | undefined
      /** The only proof of this is that the step's transaction is rolled back. */
      readonly restsOnRollback?: boolean | undefined
      /** What it threw, as a value. It is stored only if the handler goes on to another step. */
      readonly thrown?: Uint8Array | undefined
    }
  | { readonly outcome: 'unknown'; readonly reason: Reason; readonly hadEffect?: true | undefined }

/** Why a run may start no more steps, and cannot end its operation. */
export interface Halt {
  readonly kind:
    | 'doubt' // A step is in doubt, and a later run may settle it.
    | 'unsettled' // A step was in doubt already, and has no option that could settle it.
    | 'mismatch' // The code does not match the recorded steps.
    | 'misuse' // The handler broke a rule of steps.
    | 'stale' // The attempt has timed out or ended, or another has the key.
    | 'store' // The store did not take a write.
    | 'undecided' // A step's commit may have landed, and the store cannot say.
  readonly reason: Reason
  readonly message: string
}

/** What a step gives its handler. */
export type StepAnswer =
  | { readonly kind: 'value'; readonly value: Uint8Array }
  | { readonly kind: 'error'; readonly error: ErrorKind | undefined; readonly thrown?: Uint8Array | undefined }
  | { readonly kind: 'halt'; readonly halt: Halt }
