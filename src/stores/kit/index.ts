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
export type { AcceptedLoss, LossAcceptance } from './accept-loss.js'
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
export { type Durability, mayForget, takeDurability } from './durability.js'
export { type DurableStore, reporterFor, type StoreStatus, storeOn } from './durable-store.js'
export { missingDriver } from './missing-driver.js'
export { cannotOpen, checkSchemaVersion, mayCreate, NoStoreError, type OpenOptions } from './opening.js'
export { packId, packKey, packQueue, unpackId, unpackKey } from './packed-key.js'
export { decodeCursor, encodeCursor, type Listed, MOST_SCANNED, pageOf, positionOf } from './paging.js'
export type { PauseOptions, ResumeOptions } from './pause.js'
export { type Change, commitInRounds, type Glimpse, type Rounds, wholeRow } from './rounds.js'
export { IS_TALLIED, listClauses, listSelect, rowOf, type SqlRow, sqlPage } from './sql.js'
export { createIdentity, hasIdentity, identityRow } from './state.js'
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
