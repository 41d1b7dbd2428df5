import { type Duration, toLimit, toMilliseconds } from '../duration.js'
import { Events, type Logger } from '../events.js'
import { type Runtime, systemRuntime } from '../runtime.js'
import { lazyStore } from '../storage/lazy-store.js'
import { Records } from '../storage/records.js'
import type { Store } from '../storage/store.js'
import { Vault } from '../storage/vault.js'
import { Backlog } from './backlog.js'

/** What everything that touches keys needs. */
export interface StoreOptions {
  readonly store: Store
  /** Encrypts stored responses. Each is 32 bytes in base64 or hex; the first encrypts, and all decrypt. */
  readonly secrets?: readonly string[] | undefined
  /** How long to wait for the store. Default 4 s. */
  readonly storeTimeout?: Duration | undefined
  /** Default: warnings and errors go to standard error as JSON lines. */
  readonly logger?: Logger | undefined
  /** @internal */
  readonly runtime?: Runtime | undefined
}

export interface EngineOptions<Client = unknown> extends Omit<StoreOptions, 'store'> {
  /** Or, where you cannot `await`, a function that opens one at the first request. `close` then closes it too. */
  readonly store: Store<Client> | (() => Promise<Store<Client>>)
  /** `reconcile` is asked only about keys claimed under the same name. Services that share a store need their own. */
  readonly name?: string | undefined
  /** How long after its last sign of life an attempt reads as unknown. Default 30 s. */
  readonly lease?: Duration | undefined
  /** How long an attempt may run before its key is held as unknown, and a duplicate may wait. Default 2 min. */
  readonly timeout?: Duration | undefined
  /** How long past the timeout a request may still be under way. Default 5 min. */
  readonly grace?: Duration | undefined
  /** How long a key lasts from its claim. Default 90 days. */
  readonly retention?: Duration | undefined
  /** How often unknown keys go to `reconcile`, and expired ones are purged. Default 10 s. */
  readonly sweepInterval?: Duration | undefined
  /** How long `lookup` or `reconcile` may take. Default 30 s. */
  readonly hookTimeout?: Duration | undefined
  readonly limits?: Limits | undefined
}

export interface Limits {
  /** Default 10 MiB. */
  readonly requestBytes?: number | undefined
  /** Default 10 MiB. A larger response reaches its first caller and is not stored. */
  readonly responseBytes?: number | undefined
  /** Default 200. */
  readonly jsonDepth?: number | undefined
  /** Default 10,000. */
  readonly waiters?: number | undefined
}

export interface Settings {
  readonly leaseMs: number
  readonly timeoutMs: number
  readonly graceMs: number
  readonly retentionMs: number
  readonly storeTimeoutMs: number
  readonly sweepIntervalMs: number
  readonly hookTimeoutMs: number
  readonly limits: { readonly [Name in keyof Limits]-?: number }
}

/** The parts that an engine's pieces share. */
export interface Context<Client = unknown> {
  readonly settings: Settings
  readonly runtime: Runtime
  readonly events: Events
  readonly records: Records<Client>
  readonly vault: Vault
  readonly backlog: Backlog
}

const MIB = 1024 * 1024

export function createContext<Client>(options: EngineOptions<Client>): Context<Client> {
  const { limits = {}, runtime = systemRuntime } = options
  const store = typeof options.store === 'function' ? lazyStore(options.store) : options.store
  if (typeof store?.insert !== 'function') {
    throw new TypeError("store is not a store: pass one, such as `await openSqlite('keys.db')`, and mind the await")
  }
  const settings: Settings = {
    leaseMs: toMilliseconds('lease', options.lease ?? '30s'),
    timeoutMs: toMilliseconds('timeout', options.timeout ?? '2m'),
    graceMs: toMilliseconds('grace', options.grace ?? '5m', 0),
    retentionMs: toMilliseconds('retention', options.retention ?? '90d'),
    storeTimeoutMs: toMilliseconds('storeTimeout', options.storeTimeout ?? '4s'),
    sweepIntervalMs: toMilliseconds('sweepInterval', options.sweepInterval ?? '10s'),
    hookTimeoutMs: toMilliseconds('hookTimeout', options.hookTimeout ?? '30s'),
    limits: {
      requestBytes: toLimit('limits.requestBytes', limits.requestBytes ?? 10 * MIB, 256 * MIB),
      responseBytes: toLimit('limits.responseBytes', limits.responseBytes ?? 10 * MIB, 128 * MIB),
      // The parser recurses, and the stack has an end.
      jsonDepth: toLimit('limits.jsonDepth', limits.jsonDepth ?? 200, 2000),
      waiters: toLimit('limits.waiters', limits.waiters ?? 10_000),
    },
  }
  const events = new Events(runtime.now, options.logger)
  return {
    settings,
    runtime,
    events,
    records: new Records(store, runtime, events, settings.storeTimeoutMs),
    vault: new Vault(options.secrets),
    backlog: new Backlog(runtime),
  }
}
