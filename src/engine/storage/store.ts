import type { ClockLeap } from '../../model/incidents.js'
import type { KeyId } from '../../model/record.js'

export type { ClockLeap, KeyId }

/** A key as a store holds it. Times are Unix milliseconds on the store's clock. */
export interface Row extends KeyId {
  /** Random, and new at every write. */
  readonly revision: number
  /** An open row never expires: `purge` leaves it. It is indexed, so that it can be listed without reading the others. */
  readonly open: boolean
  /** Opaque to the store. */
  readonly body: Uint8Array
  readonly claimedAt: number
  readonly writtenAt: number
  /** It counts only once the row is not open. */
  readonly expiresAt: number
  /** Set on an open row for a while after the store's clock has leapt. It is not stored. */
  readonly leap?: ClockLeap | undefined
  /** Set on an open row that was last written before a loss was accepted, and so may be out of date. It is not stored. */
  readonly lossAcceptedAt?: number | undefined
  /**
   * Set on an open row: when the store last began to serve again, after a pause, a stop or a move. Until it does, this is
   * the present. It is not stored.
   */
  readonly reopenedAt?: number | undefined
}

/** A row to write. */
export interface RowWrite extends Pick<Row, 'tenant' | 'key' | 'revision' | 'open' | 'body'> {
  /** Left undefined, it is the moment of this write. */
  readonly claimedAt: number | undefined
  /** The same. Only a copy of a row gives it. */
  readonly writtenAt?: number | undefined
  /** Milliseconds from `claimedAt` to `expiresAt`. */
  readonly lifetime: number
  /** Work starts once this is written, so a store that is being paused refuses it. It is not stored. */
  readonly isClaim?: boolean | undefined
  /** Once this is written, a store that has a fence moves it, and only then answers. It is not stored. */
  readonly raisesFence?: boolean | undefined
  /** Puts the row in a queue of background work. A write without it takes the row out of any queue. */
  readonly due?: Due | undefined
  /** Counts an open row under this name, of up to 1,000 bytes with no NUL. A write without it ends that. */
  readonly tally?: string | undefined
  /**
   * Files the row under up to 2,000 different whole numbers below 2^31, in place of those that it had. Most rows have
   * one, and few rows share their first. A row with steps gains one or two at most of its writes.
   */
  readonly lookups?: readonly number[] | undefined
}

/** The rows that have one tally, or some of them. */
export interface TallyCount {
  readonly tally: string
  readonly count: number
  readonly oldestClaim: number
  /** For each of the times asked for, how many were claimed by then. */
  readonly claimedBy: readonly number[]
}

export interface Due {
  /** Up to 600 characters, with no NUL. */
  readonly queue: string
  /** The row falls due this many milliseconds after the write, on the store's clock. A whole number from 0. */
  readonly inMs: number
  /** The row may fall due up to half a second sooner, if that spares the store a write to an index. */
  readonly isRough?: boolean | undefined
}

/** How much longer than another write one with `raisesFence` may take. */
export const RAISING_FENCE_MS = 1000

export interface Answered {
  readonly now: number
  /**
   * Two answers have the same fence only if no write with `raisesFence` was both made after the first and answered
   * before the second call took effect. So a note that is always written that way need not be read again until the
   * fence moves. A store may leave it out, and such a note is then read after every claim.
   */
  readonly fence?: number | undefined
}

export interface Reading extends Answered {
  readonly row: Row | undefined
}

/** A write that lost carries the row that is there instead. */
export type WriteResult = ({ readonly written: true } & Answered) | ({ readonly written: false } & Reading)

export interface RowQuery {
  /** Open rows alone, oldest claim first. Otherwise all rows, in an order of the store's choice. */
  readonly open?: boolean | undefined
  /** With `open`, only the rows that have no tally, from an index. A store with no `countTallies` ignores it. */
  readonly untallied?: boolean | undefined
  /** Only the rows of this queue that have fallen due, earliest first, from an index. It comes with no other filter. */
  readonly due?: string | undefined
  /** Only the rows that are filed under this number. It comes with no other filter. A store may ignore it. */
  readonly lookup?: number | undefined
  /** The same, for 1 to 500 numbers at once. A row that is filed under several of them may come several times. */
  readonly anyLookup?: readonly number[] | undefined
  readonly tenant?: string | undefined
  readonly key?: string | undefined
  /** Leaves out the notes, whose tenants start with U+0001, so that their bodies are not read. A store may ignore it. */
  readonly keysOnly?: boolean | undefined
  /** A `cursor` or `next` from an earlier page of the same query. */
  readonly after?: string | undefined
  readonly limit: number
}

/** The numbers that a query asks for, in either of its ways. */
export function lookupsIn({ lookup, anyLookup }: RowQuery): readonly number[] | undefined {
  return lookup === undefined ? anyLookup : [lookup]
}

export interface RowPage {
  readonly now: number
  /**
   * At most `limit`. Each `cursor` resumes the listing after its row. In a queue, `at` is when the row fell due: without
   * it, each poll reads the whole queue.
   */
  readonly rows: readonly (Row & { readonly cursor: string; readonly at?: number | undefined })[]
  /** Undefined at the end. A short or empty page is not the end. */
  readonly next: string | undefined
}

/**
 * Durable rows with compare-and-swap. A write resolves only once it would survive a crash.
 * A call that rejects may still have been written.
 */
export interface Store<Client = unknown> {
  /** Writes unless the key has a row. */
  insert(row: RowWrite): Promise<WriteResult>
  /** Writes if the key's row has the revision `expected`. */
  swap(row: RowWrite, expected: number): Promise<WriteResult>
  /** An expired row that is not open may or may not still be there. */
  get(id: KeyId): Promise<Reading>
  list(query: RowQuery): Promise<RowPage>
  /** Deletes up to `limit` expired rows, and says how many. It leaves an open row, whatever its `expiresAt`. */
  purge(limit: number): Promise<number>
  close(): Promise<void>
  /** Counts from an index. If a store has none, or gives undefined, each count reads every open row. */
  countTallies?(times: readonly number[]): Promise<readonly TallyCount[] | undefined>
  /** Only where the user's own writes can commit together with a row. `tenant` lets it share out its pool. */
  begin?(tenant?: string): Promise<Transaction<Client>>
  /** The identity that a durable store was given when it was created. */
  readonly id?: string
  /** The same rows, for a person's listings and verdicts. After a loss or a leap, it refuses only new notes and a purge. */
  readonly forOperator?: Store<Client>
}

/** `clock-ahead` holds for one process alone, and ends by itself. `paused` is planned, and loses nothing. */
export type StopCause = 'lost-writes' | 'clock-leap' | 'clock-ahead' | 'paused' | 'copying' | 'moved'

const ACCEPT =
  'Follow "The store is stopped" in the runbook, and then run: npx unavez store accept-loss --store URL --reason TEXT'

const REMEDIES: Record<StopCause, string> = {
  'lost-writes': ACCEPT,
  'clock-leap': ACCEPT,
  'clock-ahead': 'Set right whichever clock is wrong, and this process serves again by itself',
  paused: 'To serve again, run: npx unavez store resume --store URL',
  copying: 'Pause the old store with "npx unavez store pause", and run "npx unavez store copy" again',
  moved: 'Give the service the URL of that store. To come back, pause it and copy its keys to this one',
}

/** What a person is to do about a stopped store. */
export function remedyFor(cause: StopCause): string {
  return REMEDIES[cause]
}

/** The store serves nothing until its cause is dealt with. A call that rejects with this wrote nothing. */
export class StoreStoppedError extends Error {
  override readonly name = 'StoreStoppedError'
  readonly code = 'UNAVEZ_STORE_STOPPED'

  constructor(
    readonly stopCause: StopCause,
    detail: string,
  ) {
    super(`${accountOf(stopCause, detail)}. ${remedyFor(stopCause)}`)
  }
}

/** A pause is planned, so a call that it refuses is no fault. */
export function isRefusedByPause(error: unknown): boolean {
  return error instanceof StoreStoppedError && error.stopCause === 'paused'
}

function accountOf(cause: StopCause, detail: string): string {
  if (cause === 'paused') return `The store takes no new work, because ${detail}`
  if (cause === 'clock-ahead') return `This process waits, because ${detail}`
  return `The store is stopped, because ${detail}. A forgotten key would pay twice`
}

/** What some work did with its transaction. `ended-at-once`: it waited for no database, so for no write elsewhere. */
export type TransactionUse = 'wrote' | 'wrote-nothing' | 'ended-at-once'

export interface Transaction<Client> extends Pick<Store, 'swap'> {
  readonly client: Client
  /** True if a write to the key's row from outside would make this transaction fail. */
  readonly forbidsRenewal?: boolean | undefined
  /** Takes the transaction from the work, and says how it was used. It must not hang. Without it, every rollback counts as proof. */
  inspect?(): Promise<TransactionUse>
  /** The work has thrown. The time that a framework takes to answer that is no wait of the work's. */
  noteThrow?(): void
  commit(): Promise<void>
  /** Ends the transaction unless it has ended, and never fails. */
  rollback(): Promise<void>
}

/** One string for a key, for maps. Neither part can hold a NUL. */
export function nameOf(id: KeyId): string {
  return `${id.tenant}\0${id.key}`
}

/** Whether every store can hold this tenant or key, and give it back the same. */
export function isStorableName(name: string): boolean {
  return name.length > 0 && name.length <= 255 && !name.includes('\0') && name.isWellFormed()
}

/** A key exists but cannot be understood. It is never taken for an absent one. */
export class UnreadableRecordError extends Error {
  override readonly name = 'UnreadableRecordError'
}

/** A mistake in the set-up, which no retry can mend. */
export class NoTransactionsError extends TypeError {
  constructor() {
    super('transaction: true needs a PostgreSQL or MySQL store. Under unavez/testing, give the option begin instead')
  }
}

/** A row may be large, and a listing brings its body. So a walk starts with a small page. */
export const FIRST_PAGE_SIZE = 8
const LARGEST_PAGE = 500
const PAGE_BYTES = 4 * 1024 * 1024

/** Pages grow for as long as their rows are small. */
export function nextPageSize(size: number, rows: readonly Row[]): number {
  const largest = Math.max(1, ...rows.map(({ body }) => body.length))
  return Math.min(4 * size, LARGEST_PAGE, Math.ceil(PAGE_BYTES / largest))
}
