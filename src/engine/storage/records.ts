import { isKept, isOpen, type KeyRecord, type Snapshot } from '../../model/record.js'
import { PARTS_MARGIN_MS } from '../../model/states.js'
import type { Events, StoreCall } from '../events.js'
import { Deadlines, type Runtime } from '../runtime.js'
import { tallyOf } from '../standing.js'
import { asWritten } from './as-written.js'
import { decodeRecord, encodeRecord } from './codec.js'
import { copyOf, dueOf, lookupsOf } from './filing.js'
import type { LazyStore } from './lazy-store.js'
import { rowsLeadingTo } from './markers.js'
import { decodeNote, encodeNote } from './notes.js'
import {
  type Answered,
  FIRST_PAGE_SIZE,
  isRefusedByPause,
  type KeyId,
  NoTransactionsError,
  nextPageSize,
  RAISING_FENCE_MS,
  type Reading,
  type Row,
  type RowPage,
  type RowQuery,
  type RowWrite,
  type Store,
  type TallyCount,
  type Transaction,
  type WriteResult,
} from './store.js'
import { Turns } from './turns.js'

/** A result of more bytes than this is kept out of its record. */
export const LARGE_BYTES = 32 * 1024
/** A chunk is written once, so it needs no revision of its own. */
const CHUNK_REVISION = 1

/** A key as the store gave it, with the store's fence at that moment. */
export type Seen = Snapshot & Answered

export interface Written extends Seen {
  readonly written: boolean
}

/** Returns the record to write in place of the one that was seen, or undefined for no change. */
type Change = (seen: Snapshot) => KeyRecord | undefined

export interface NoteSnapshot<Value> extends Answered {
  /** Undefined if there is no note. One that has expired counts until it is purged, since it may yet be renewed. */
  readonly value: Value | undefined
  readonly revision: number | undefined
}

/** A store, in terms of records and notes: encoded, timed, and with a deadline on every call. */
export class Records<Client = unknown> {
  private readonly deadlines: Deadlines
  private readonly turns = new Turns()

  constructor(
    private readonly store: Store<Client> | LazyStore<Client>,
    private readonly runtime: Runtime,
    private readonly events: Events,
    private readonly timeoutMs: number,
  ) {
    this.deadlines = new Deadlines(runtime)
  }

  get hasTransactions(): boolean {
    return this.store.begin !== undefined
  }

  /** False while a lazy store has not opened. */
  get isOpen(): boolean {
    return !('giveUpUnlessOpen' in this.store) || this.store.isOpen()
  }

  async read(id: KeyId): Promise<Seen> {
    const { now, row, fence } = await this.call('get', this.store.get(id))
    return { now, record: row && this.decode(row), fence }
  }

  list(query: RowQuery): Promise<RowPage> {
    return this.call('list', this.store.list(query))
  }

  /** A whole listing. `limit` is that of its first page. */
  async *pages(query: Omit<RowQuery, 'limit'>, limit = FIRST_PAGE_SIZE): AsyncGenerator<RowPage> {
    let { after } = query
    do {
      const page = await this.list({ ...query, after, limit })
      yield page
      after = page.next
      limit = nextPageSize(limit, page.rows)
    } while (after !== undefined)
  }

  /** Undefined for a store that keeps no tallies. */
  async countTallies(times: readonly number[]): Promise<readonly TallyCount[] | undefined> {
    return this.store.countTallies && this.call('list', this.store.countTallies(times))
  }

  purge(limit: number): Promise<number> {
    return this.call('purge', this.store.purge(limit))
  }

  /** Writes a claim in place of what was seen. The store dates it, so the claimant's clock never counts. */
  claim(next: KeyRecord, seen: Snapshot, timeoutMs: number): Promise<Written> {
    return this.write(next, seen, true, this.store, timeoutMs)
  }

  /**
   * Applies `change` by compare-and-swap, again on whatever won, until it is written or has nothing to change.
   * `via` is a transaction to write in.
   */
  async update(seen: Snapshot, change: Change, via: Pick<Store, 'swap'> = this.store): Promise<Written> {
    let latest = seen
    for (;;) {
      const next = change(latest)
      if (!next) return { now: latest.now, record: latest.record, written: false }
      if (via === this.store && endsLate(latest, next)) await this.outlast(latest.record as KeyRecord, next.expiresAt)
      const result = await this.write(next, latest, false, via, this.timeoutMs)
      if (result.written && next.signals.length > 0) this.reportSignals(latest.record, next)
      if (result.written) return result
      latest = result
    }
  }

  /** The daily walk does this too, but it may not have come by since the key was claimed. */
  private async outlast(record: KeyRecord, end: number): Promise<void> {
    for (const id of rowsLeadingTo(record)) await this.extend(id, end, end)
  }

  /** Many kinds of write can leave a signal behind. Whoever makes the write tells of it, so that is done once. */
  private reportSignals(before: KeyRecord | undefined, { tenant, key, operationId, history }: KeyRecord): void {
    for (const entry of history) {
      if (entry.type !== 'contradiction' || !entry.problem || before?.history.includes(entry)) continue
      const { outcome, step, problem } = entry
      this.events.emit({ type: 'contradiction', tenant, key, operationId, outcome, step, problem })
    }
  }

  async begin(tenant: string): Promise<Transaction<Client>> {
    if (!this.store.begin) throw new NoTransactionsError()
    const begun = this.store.begin(tenant)
    try {
      return await this.call('begin', begun)
    } catch (error) {
      // A transaction that opens after we have given up would keep its connection for good.
      begun.then((late) => late.rollback()).catch(() => {})
      throw error
    }
  }

  commit(transaction: Transaction<Client>): Promise<void> {
    return this.call('commit', transaction.commit())
  }

  async readNote<Value>(id: KeyId): Promise<NoteSnapshot<Value>> {
    return noteIn(await this.call('get', this.store.get(id)))
  }

  /** Writes a note if it still has the revision `expected`. A write that loses returns the note that is there. */
  async writeNote<Value>(
    id: KeyId,
    value: Value,
    lifetime: number,
    expected: number | undefined,
    { raisesFence = false } = {},
  ): Promise<NoteSnapshot<Value> & { readonly written: boolean }> {
    const { tenant, key } = id
    const revision = this.runtime.revision()
    const body = encodeNote(value)
    const row = { tenant, key, revision, open: false, body, claimedAt: undefined, lifetime, raisesFence }
    const result = await this.send(row, expected, this.store, this.timeoutMs + (raisesFence ? RAISING_FENCE_MS : 0))
    if (result.written) return { written: true, now: result.now, fence: result.fence, value, revision }
    return { ...noteIn<Value>(result), written: result.row?.revision === revision }
  }

  /** Makes calls that carry so many bytes when it is this tenant's turn. Their deadlines count from then. */
  inTurn<Result>(tenant: string, bytes: number, calls: () => Promise<Result>): Promise<Result> {
    return this.turns.take(tenant, bytes, calls)
  }

  /** One that has expired counts until it is purged, since it may yet be renewed. */
  async readChunk(id: KeyId): Promise<Uint8Array | undefined> {
    const { row } = await this.call('get', this.store.get(id))
    return row?.revision === CHUNK_REVISION ? row.body : undefined
  }

  /** An insert that loses has lost to an earlier copy of itself. */
  async writeChunk(id: KeyId, body: Uint8Array, lifetime: number): Promise<void> {
    const row = { ...id, revision: CHUNK_REVISION, open: false, body, claimedAt: undefined, lifetime }
    await this.call('insert', this.store.insert(row))
  }

  async dropChunk(id: KeyId): Promise<void> {
    const row = { ...id, revision: 0, open: false, body: encodeNote(0), claimedAt: undefined, lifetime: 0 }
    await this.call('swap', this.store.swap(row, CHUNK_REVISION))
  }

  /** If the row is there and would expire before `least`, makes it last `until` then. */
  async extend(id: KeyId, least: number, until: number): Promise<void> {
    const { now, row } = await this.call('get', this.store.get(id))
    if (!row || row.open || row.expiresAt >= least) return
    await this.call('swap', this.store.swap(copyOf({ ...row, expiresAt: until }, now), row.revision))
  }

  decode(row: Row): KeyRecord {
    try {
      return decodeRecord(row)
    } catch (error) {
      this.events.fault('record', error, row)
      throw error
    }
  }

  close(): Promise<void> {
    return this.store.close()
  }

  private async write(
    next: KeyRecord,
    seen: Snapshot,
    isClaim: boolean,
    via: Pick<Store, 'swap'>,
    timeoutMs: number,
  ): Promise<Written> {
    const isFirstClaim = isClaim && next.claimedAt === next.attempt?.startedAt
    const row: RowWrite = {
      tenant: next.tenant,
      key: next.key,
      revision: this.runtime.revision(),
      open: isKept(next),
      body: this.encode(next, isClaim),
      claimedAt: isFirstClaim ? undefined : next.claimedAt,
      lifetime: next.expiresAt - next.claimedAt,
      tally: tallyOf(next),
      due: dueOf(next, seen.now),
      lookups: lookupsOf(next),
      isClaim,
    }
    const result = await this.send(row, seen.record?.revision, via, timeoutMs)
    const { now, fence } = result
    // Finding our own revision means that an earlier copy of this very write got through.
    if (!result.written) {
      const record = result.row && this.decode(result.row)
      return { now, fence, record, written: result.row?.revision === row.revision }
    }
    return { now, fence, written: true, record: asWritten(next, row, isClaim, now) }
  }

  private encode(record: KeyRecord, isClaim: boolean): Buffer {
    try {
      return encodeRecord(record, isClaim)
    } catch (error) {
      this.events.fault('record', error, record)
      throw error
    }
  }

  private send(
    row: RowWrite,
    expected: number | undefined,
    via: Pick<Store, 'swap'>,
    timeoutMs: number,
  ): Promise<WriteResult> {
    if (expected === undefined) return this.call('insert', this.store.insert(row), timeoutMs)
    return this.call('swap', via.swap(row, expected), timeoutMs)
  }

  private call<T>(call: StoreCall, started: Promise<T>, timeoutMs = this.timeoutMs): Promise<T> {
    const { runtime, events, deadlines } = this
    const startedAt = runtime.now()
    return new Promise((resolve, reject) => {
      const fail = (error: unknown): void => {
        reject(error)
        if (error instanceof NoTransactionsError) return
        events.emit({ type: 'store-call', call, durationMs: runtime.now() - startedAt, ok: false })
        if (!isRefusedByPause(error)) events.fault('store', error)
      }
      const deadline = { at: startedAt + timeoutMs, expire: () => fail(new Error('The store did not answer in time')) }
      deadlines.add(deadline, startedAt)
      started.then(
        (result) => {
          if (!deadlines.meet(deadline)) return
          resolve(result)
          events.emit({ type: 'store-call', call, durationMs: runtime.now() - startedAt, ok: true })
        },
        (error) => deadlines.meet(deadline) && fail(error),
      )
    })
  }
}

/** The rows that lead to an open key are written to outlast its retention by no more than a margin. */
function endsLate({ record, now }: Snapshot, next: KeyRecord): boolean {
  return record !== undefined && now - record.claimedAt > PARTS_MARGIN_MS && isOpen(record) && !isOpen(next)
}

function noteIn<Value>({ now, fence, row }: Reading): NoteSnapshot<Value> {
  return { now, fence, value: row && decodeNote<Value>(row.body), revision: row?.revision }
}
