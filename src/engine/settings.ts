import type { Logger } from './events.js'
import { checkOptionNames, type Duration, toLimit, toMilliseconds } from './options.js'
import type { Runtime } from './runtime.js'
import type { Store } from './storage/store.js'

/** What everything that touches keys needs. */
export interface StoreOptions {
  readonly store: Store
  /** Encrypts stored responses and values. Each is 32 bytes in base64 or hex; the first encrypts, and all decrypt. */
  readonly secrets?: readonly string[] | undefined
  /** How long to wait for the store. Default 4 s. */
  readonly storeTimeout?: Duration | undefined
  /** Default: warnings and errors go to standard error as JSON lines. */
  readonly logger?: Logger | undefined
  /** @internal */
  readonly runtime?: Runtime | undefined
}

export const STORE_OPTION_NAMES = ['store', 'secrets', 'storeTimeout', 'logger', 'runtime'] as const

export interface EngineOptions<Client = unknown> extends Omit<StoreOptions, 'store'> {
  /** Or, where you cannot `await`, a function that opens one at the first request. `close` then closes it too. */
  readonly store: Store<Client> | (() => Promise<Store<Client>>)
  /** This service's name. Another service's keys are refused, and `reconcile` is asked only about this one's. */
  readonly name?: string | undefined
  /** The names that this service had before. The keys that it claimed under them are still its own. */
  readonly formerNames?: readonly string[] | undefined
  /** Gives this service keys of its own, where another service sees the same tenants and keys. */
  readonly namespace?: string | undefined
  /** How long after its last sign of life an attempt counts as dead. Default 30 s. */
  readonly lease?: Duration | undefined
  /** How often unknown keys go to `reconcile`, and expired ones are purged. Default 10 s. */
  readonly sweepInterval?: Duration | undefined
  /** With false, no timer starts, and only `runDue` resumes, reconciles and purges. Default true. */
  readonly background?: boolean | undefined
  /** How long `lookup` or `reconcile` may take. Default 30 s. */
  readonly hookTimeout?: Duration | undefined
  readonly limits?: Limits | undefined
}

export const ENGINE_OPTION_NAMES = [
  ...STORE_OPTION_NAMES,
  'name',
  'formerNames',
  'namespace',
  'lease',
  'sweepInterval',
  'background',
  'hookTimeout',
  'limits',
] as const

export interface Limits {
  /** Default 10 MiB. */
  readonly requestBytes?: number | undefined
  /** Default 10 MiB. A larger response reaches its first caller and is not stored. */
  readonly responseBytes?: number | undefined
  /** All the requests and responses over 16 KiB that are held at once. Default 128 MiB. */
  readonly bufferedBytes?: number | undefined
  /** Default 200. */
  readonly jsonDepth?: number | undefined
  /** Default 10,000. */
  readonly waiters?: number | undefined
}

export interface Settings {
  readonly leaseMs: number
  readonly storeTimeoutMs: number
  readonly sweepIntervalMs: number
  readonly background: boolean
  readonly hookTimeoutMs: number
  readonly limits: { readonly [Name in keyof Limits]-?: number }
}

const MIB = 1024 * 1024

export function settingsOf(options: Omit<EngineOptions, 'store'>): Settings {
  const { limits = {}, background = true } = options
  if (typeof background !== 'boolean') {
    throw new TypeError(`background is ${JSON.stringify(background)}: write true or false, with no quotes`)
  }
  checkOptionNames('limits', limits, ['requestBytes', 'responseBytes', 'bufferedBytes', 'jsonDepth', 'waiters'])
  return {
    leaseMs: toMilliseconds('lease', options.lease ?? '30s'),
    storeTimeoutMs: toMilliseconds('storeTimeout', options.storeTimeout ?? '4s'),
    sweepIntervalMs: toMilliseconds('sweepInterval', options.sweepInterval ?? '10s'),
    background,
    hookTimeoutMs: toMilliseconds('hookTimeout', options.hookTimeout ?? '30s'),
    limits: {
      requestBytes: toLimit('limits.requestBytes', limits.requestBytes ?? 10 * MIB, 256 * MIB),
      responseBytes: toLimit('limits.responseBytes', limits.responseBytes ?? 10 * MIB, 128 * MIB),
      bufferedBytes: toLimit('limits.bufferedBytes', limits.bufferedBytes ?? 128 * MIB, 65_536 * MIB),
      // The parser recurses, and the stack has an end.
      jsonDepth: toLimit('limits.jsonDepth', limits.jsonDepth ?? 200, 2000),
      waiters: toLimit('limits.waiters', limits.waiters ?? 10_000),
    },
  }
}
