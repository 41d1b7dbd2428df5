/** `unavez/store-kit`: all that the built-in stores are made of, for writing another. */
export type {
  Due,
  KeyId,
  Row,
  RowPage,
  RowQuery,
  RowWrite,
  TallyCount,
  Transaction,
  TransactionUse,
  WriteResult,
} from '../../engine/storage/store.js'
export {
  type Batch,
  type Call,
  type Committed,
  type Condition,
  type Driver,
  LATER,
  MOST_BYTES,
  SERVER_TIMEOUT_MS,
} from './driver.js'
export { type DurableStore, reporterFor, type StoreStatus, storeOn } from './durable-store.js'
export {
  decodeCursor,
  encodeCursor,
  IS_TALLIED,
  type Listed,
  listClauses,
  listSelect,
  MOST_SCANNED,
  pageOf,
  positionOf,
  rowOf,
  type SqlRow,
  sqlPage,
} from './listing.js'
export {
  assertMayUpgrade,
  cannotOpen,
  checkSchemaVersion,
  type Durability,
  mayCreate,
  mayForget,
  missingDriver,
  NoStoreError,
  type OpenOptions,
  takeDurability,
} from './opening.js'
export { packId, packKey, packQueue, unpackId, unpackKey } from './packed-key.js'
export { type Change, commitInRounds, type Glimpse, type Rounds, wholeRow } from './rounds.js'
export { createIdentity, hasIdentity, identityRow } from './state.js'
export type { AcceptedLoss, LossAcceptance, PauseOptions, ResumeOptions } from './stopping.js'
export {
  type Entered,
  type Lender,
  type Loan,
  OtherDatabaseError,
  type Query,
  ROLLBACK_WAIT_MS,
  type Send,
  type SqlDialect,
  transactionEnded,
  transactionsOn,
  withPlainErrors,
} from './transactions.js'
