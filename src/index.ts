export type { Duration } from './core/duration.js'
export type { Operation } from './core/engine/attempt.js'
export type { Limits } from './core/engine/context.js'
export type { Verdict } from './core/engine/verdict.js'
export type { Logger, UnavezEvent } from './core/events.js'
export type { KeyInfo } from './core/key-info.js'
export type { HistoryEntry, Outcome, State } from './core/model/record.js'
export type {
  KeyId,
  Reading,
  Row,
  RowPage,
  RowQuery,
  RowWrite,
  Store,
  Transaction,
  WriteResult,
} from './core/storage/store.js'
export { createGuard, type Guard, type GuardOptions } from './http/guard.js'
export { type Profile, type ProfileName, profiles } from './http/profiles.js'
export type { ResponseInput, StoredResponse } from './http/response.js'
export { createKeys, type KeyChange, type KeyFilter, type KeyPage, type Keys } from './keys/keys.js'
export { createOnce, type Once, OnceError, type OnceOptions } from './once/once.js'
export type { DurableStore, OpenOptions, StoreStatus } from './stores/kit/index.js'
export { openMemory } from './stores/memory/index.js'
export { openStore } from './stores/open.js'
