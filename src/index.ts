export type { RunDueOptions, RunDueResult } from './engine/background/sweeper.js'
export type { Logger, UnavezEvent } from './engine/events.js'
export type { FoundKey } from './engine/find.js'
export type { KeyInfo, StepInfo } from './engine/key-info.js'
export type { DefineOptions } from './engine/once/define.js'
export { OnceError } from './engine/once/errors.js'
export type { DefinedContext, DefinedStep, DefinedStepOptions, WaitOptions } from './engine/once/handler.js'
export { createOnce, type Once, type OnceCallOptions, type OnceOptions } from './engine/once/once.js'
export type { Duration } from './engine/options.js'
export type { Limits } from './engine/settings.js'
export type {
  KeyId,
  Reading,
  Row,
  RowPage,
  RowQuery,
  RowWrite,
  Store,
  Transaction,
  TransactionUse,
  WriteResult,
} from './engine/storage/store.js'
export type {
  InTransaction,
  Operation,
  PlainOperation,
  Step,
  StepContext,
  StepOptions,
  TransactionOperation,
  TransactionStepContext,
  TransactionStepOptions,
  ValueVerdict,
} from './engine/work/operation.js'
export type { ClassifyError, WorkPolicy } from './engine/work/policy.js'
export type {
  CancelOptions,
  DefinedCallOptions,
  DefinedOperation,
  ItemProgress,
  Progress,
  SignalOptions,
} from './engine/work/progress.js'
export { StepError } from './engine/work/steps.js'
export type { Stored } from './engine/work/values.js'
export { createGuard, type Guard, type GuardOptions, type KeyQuestion } from './http/guard.js'
export type { Mode } from './http/policy.js'
export { type Profile, type ProfileName, profiles } from './http/profiles.js'
export type { RequestKey } from './http/request.js'
export type { ResponseInput, StoredResponse } from './http/response.js'
export type { HistoryEntry, Outcome, State } from './model/record.js'
export {
  createKeys,
  type KeyChange,
  type KeyFilter,
  type KeyPage,
  type Keys,
  type KeyVerdict,
  type TenantErasure,
  type Verdict,
} from './ops/keys/keys.js'
export type { Report, ReportFilter } from './ops/keys/report.js'
export type { DurableStore, OpenOptions, StoreStatus } from './stores/kit/index.js'
export { openMemory } from './stores/memory/index.js'
export { openStore } from './stores/open.js'
