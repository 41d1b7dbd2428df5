import { Backlog } from './background/backlog.js'
import { Events } from './events.js'
import { TransactionUsage } from './running/transaction-usage.js'
import { type Runtime, runtimesOfStores, systemRuntime } from './runtime.js'
import { type EngineOptions, type Settings, settingsOf } from './settings.js'
import { lazyStore } from './storage/lazy-store.js'
import { Payloads } from './storage/payloads.js'
import { Records } from './storage/records.js'
import type { Store } from './storage/store.js'
import { Vault } from './storage/vault.js'

/** What an engine is built from. Each of its pieces names, with `Pick`, the ones that it uses. */
export interface Parts<Client = unknown> {
  readonly settings: Settings
  readonly runtime: Runtime
  readonly events: Events
  readonly records: Records<Client>
  readonly vault: Vault
  readonly payloads: Payloads
  readonly backlog: Backlog
  readonly usage: TransactionUsage
}

export function createParts<Client>(options: EngineOptions<Client>): Parts<Client> {
  const { runtime = runtimesOfStores.get(options.store) ?? systemRuntime } = options
  const lazy = typeof options.store === 'function' ? lazyStore(options.store) : undefined
  const store = lazy ?? (options.store as Store<Client>)
  if (typeof store?.insert !== 'function') {
    throw new TypeError("store is not a store: pass one, such as `await openSqlite('keys.db')`, and mind the await")
  }
  const settings = settingsOf(options)
  const events = new Events(runtime.now, options.logger)
  const records = new Records(store, runtime, events, settings.storeTimeoutMs)
  const vault = new Vault(options.secrets)
  return {
    settings,
    runtime,
    events,
    records,
    vault,
    payloads: new Payloads(records, vault, events),
    usage: new TransactionUsage(),
    backlog: new Backlog(runtime, lazy),
  }
}
