/** What a durable store has to provide. `storeOn` adds group commit and the watch for lost writes and clock leaps. */
import type { KeyId, RowPage, RowQuery, RowWrite, TallyCount, WriteResult } from '../../engine/storage/store.js'

/** How long a store waits on its server. It is under the engine's own deadline, so errors name their cause. */
export const SERVER_TIMEOUT_MS = 3000

/** The most bytes of rows that one batch carries in either direction, not counting one row that takes it over. */
export const MOST_BYTES = 4 * 1024 * 1024

/** A call with no `write` is a read. A write with no `expected` revision is an insert. */
export interface Call {
  readonly id: KeyId
  readonly write?: RowWrite
  readonly expected?: number
  /**
   * A witness is the last call of its batch, and changes only its revision. A driver may treat it like any other swap,
   * or take it for a read when it follows calls that wrote nothing, so that a batch of replays needs no sync.
   * If its row is missing, the swap must lose, or leave a row with the revision 0.
   */
  readonly isWitness?: boolean
}

/** The call did not write, and its batch has no room for its row, which is read again in a later one. */
export const LATER: unique symbol = Symbol('later')

/** This row must exist, with a revision from `least` to `most`. */
export interface Condition {
  readonly id: KeyId
  readonly least: number
  readonly most: number
}

export interface Batch {
  /** Every row that the batch names lies in this partition. */
  readonly partition: number
  readonly conditions: readonly Condition[]
  readonly calls: readonly Call[]
  /** This is a second try after contention. It may wait for a lock, and should not hold up the other batches. */
  readonly alone?: boolean
}

export interface Committed {
  /** The store's time. */
  readonly now: number
  /** One for each call. A read is answered like a write that lost. */
  readonly answers: readonly (WriteResult | typeof LATER)[]
}

export function isWritten(answer: Committed['answers'][number] | undefined): boolean {
  return answer !== LATER && answer?.written === true
}

export interface Driver {
  /** How many batches may be under way at once in each partition. */
  readonly lanes: number
  /** Nothing can come between the check of a batch's conditions and the moment when its writes can be seen. */
  readonly isAtomic?: boolean | undefined
  /** For a store that cannot commit any two rows together. Default: one partition. */
  readonly partitions?: { readonly count: number; of(id: KeyId): number } | undefined
  /** The store spreads one partition's rows over so many servers by itself, and one of them could lose writes alone. */
  readonly spreadOver?: number | undefined
  /** Checks the conditions and applies the calls in one durable commit. If a condition fails, it writes nothing. */
  commit(batch: Batch): Promise<Committed | 'refused'>
  /** Whether a batch failed because of one row's lock. Its calls are then tried one by one. */
  isContention?(error: unknown): boolean
  list(query: RowQuery): Promise<RowPage>
  /** Without it, each count reads every open row. With it, `list` must obey `untallied`. */
  countTallies?(times: readonly number[]): Promise<readonly TallyCount[]>
  /**
   * What the database says of where its rows came from, such as its own identifier and its table's. A restore changes
   * it, and so may a failover. A restart or routine maintenance must not. Undefined if the database cannot show this.
   */
  origin?(): Promise<string | undefined>
  /** Whether a failover can turn one origin into the other. Then a process that was cut off meanwhile may vouch for it. */
  isFailover?(from: string, to: string): boolean
  /** Deletes up to `limit` rows that are not open, and whose `expiresAt` is at most `until`. Nothing else deletes a row. */
  purge(limit: number, until: number): Promise<number>
  close(): Promise<void>
}
