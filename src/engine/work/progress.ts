/** A defined operation as its callers see it. */
import type { LabelsInput } from '../options.js'
import type { Storable, Stored } from './values.js'

/** How a key stands. Each state has only its own member. */
export type Progress<Value = unknown> =
  | ({ readonly state: 'completed'; readonly value: Stored<Value> } & Without<'meanwhile' | 'reason'>)
  | ({ readonly state: 'waiting'; readonly meanwhile?: unknown } & Without<'value' | 'reason'>)
  | ({ readonly state: 'cancelled'; readonly reason: string } & Without<'value' | 'meanwhile'>)
  | ({ readonly state: 'running' | 'paused' | 'unknown' | 'released' } & Without<'value' | 'meanwhile' | 'reason'>)

/** How an item of a batch ended. `refused`: its key has another input. `released`: its handler started over. */
export type ItemProgress<Value = unknown> =
  | Extract<Progress<Value>, { readonly state: 'completed' | 'cancelled' }>
  | ({ readonly state: 'refused' | 'released' } & Without<'value' | 'meanwhile' | 'reason'>)

type Without<Names extends string> = { readonly [Name in Names]?: undefined }

export interface TenantOption {
  readonly tenant?: string | undefined
}

export interface DefinedCallOptions extends TenantOption {
  readonly labels?: LabelsInput | undefined
  /** Whether a duplicate waits for the running attempt. Default true. */
  readonly wait?: boolean | undefined
}

export interface SignalOptions extends TenantOption {
  /** The operation's or step's id that the provider echoed. With one of an earlier run, the signal is late. */
  readonly id?: string | undefined
}

export interface CancelOptions extends TenantOption {
  readonly reason: string
  /** False if somebody has put things right by hand: nothing more runs, and nothing is undone. Default true. */
  readonly undo?: boolean | undefined
}

/** The handler gets its input from the store, so the input's type must be one that comes back as it is. */
export interface DefinedOperation<Input, Value> {
  /** Runs or resumes the operation, and gives its value. If this run stops short, a later one finishes it. */
  (key: string, input: Storable<Input>, options?: DefinedCallOptions): Promise<Stored<Value>>
  /** Resolves once the input is durable, and lets the operation run on by itself. It does nothing if the key is taken. */
  start(key: string, input: Storable<Input>, options?: Omit<DefinedCallOptions, 'wait'>): Promise<void>
  /** How the key stands, or undefined if there is none. Nothing runs. */
  get(key: string, options?: TenantOption): Promise<Progress<Value> | undefined>
  /** Sends a value to the operation's `waitFor` of this name. It resolves once that is stored. */
  signal(
    key: string,
    name: string,
    value: NonNullable<unknown> | null,
    options?: SignalOptions,
  ): Promise<'delivered' | 'duplicate' | 'late'>
  /** Calls the operation off. It resolves once that is stored, and may be repeated. */
  cancel(key: string, options: CancelOptions): Promise<void>
}
