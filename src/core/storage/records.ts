import type { Events, UnavezEvent } from '../events.js'
import { isOpen, type KeyRecord, type Snapshot } from '../model/record.js'
import type { Runtime } from '../runtime.js'
import { decodeRecord, encodeRecord, UnreadableRecordError } from './codec.js'
import type { KeyId, Reading, Row, RowWrite, Store } from './store.js'

export interface Written extends Snapshot {
  readonly written: boolean
}

/** A store, in terms of records: encoded, timed, and with a deadline on every call. */
export class Records<Client = unknown> {
  constructor(
    readonly store: Store<Client>,
    private readonly runtime: Runtime,
    private readonly events: Events,
    private readonly timeoutMs: number,
  ) {}

  async read(id: KeyId): Promise<Snapshot> {
    return this.snapshotOf(await this.call('get', () => this.store.get(id)))
  }

  /** Writes a claim in place of `seen`. The store dates it, so the claimant's clock never counts. */
  claim(next: KeyRecord, seen: KeyRecord | undefined, timeoutMs: number): Promise<Written> {
    return this.write(next, undefined, seen, this.store, timeoutMs)
  }

  /**
   * Applies `change` by compare-and-swap, again on whatever won, until it is written or has nothing to change.
   * `via` is a transaction to write in.
   */
  async update(
    seen: Snapshot,
    change: (seen: Snapshot) => KeyRecord | undefined,
    via: Pick<Store, 'swap'> = this.store,
  ): Promise<Written> {
    for (let latest = seen; ; ) {
      const next = change(latest)
      if (!next) return { now: latest.now, record: latest.record, written: false }
      const result = await this.write(next, next.claimedAt, latest.record, via, this.timeoutMs)
      if (result.written) return result
      latest = result
    }
  }

  decode(row: Row): KeyRecord {
    try {
      return decodeRecord(row)
    } catch (error) {
      this.events.fault('record', error, row)
      throw error instanceof UnreadableRecordError ? error : new UnreadableRecordError('The stored record is damaged')
    }
  }

  /** One promise and one timer, since this is on every request's path. */
  call<T>(
    call: Extract<UnavezEvent, { type: 'store-call' }>['call'],
    start: () => Promise<T>,
    timeoutMs = this.timeoutMs,
  ): Promise<T> {
    const { runtime, events } = this
    const startedAt = runtime.now()
    return new Promise((resolve, reject) => {
      const started = start()
      let ended = false
      const end = (ok: boolean): void => {
        ended = true
        cancel()
        events.emit({ type: 'store-call', call, durationMs: runtime.now() - startedAt, ok })
      }
      const fail = (error: unknown): void => {
        if (ended) return
        end(false)
        events.fault('store', error)
        reject(error)
      }
      const cancel = runtime.after(timeoutMs, () => fail(new Error('The store did not answer in time')))
      started.then((result) => {
        if (!ended) end(true)
        resolve(result)
      }, fail)
    })
  }

  private async write(
    next: KeyRecord,
    claimedAt: number | undefined,
    seen: KeyRecord | undefined,
    via: Pick<Store, 'swap'>,
    timeoutMs: number,
  ): Promise<Written> {
    const row: RowWrite = {
      tenant: next.tenant,
      key: next.key,
      revision: this.runtime.revision(),
      open: isOpen(next),
      body: encodeRecord(next),
      claimedAt,
      lifetime: next.expiresAt - next.claimedAt,
    }
    const result = seen
      ? await this.call('swap', () => via.swap(row, seen.revision), timeoutMs)
      : await this.call('insert', () => this.store.insert(row), timeoutMs)
    const { now } = result
    // Finding our own revision means that an earlier copy of this very write got through.
    if (!result.written) {
      return { now, record: result.row && this.decode(result.row), written: result.row?.revision === row.revision }
    }
    const from = claimedAt ?? now
    const record = { ...next, revision: row.revision, claimedAt: from, writtenAt: now, expiresAt: from + row.lifetime }
    return { now, record, written: true }
  }

  private snapshotOf({ now, row }: Reading): Snapshot {
    return { now, record: row && this.decode(row) }
  }
}
