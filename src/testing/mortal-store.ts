import { decodeRecord } from '../engine/storage/codec.js'
import { isNoteTenant } from '../engine/storage/notes.js'
import type { RowWrite, Store, Transaction, WriteResult } from '../engine/storage/store.js'
import { boundaryBetween, type CrashPoint } from './points.js'

/** Your stand-in for a transaction of the store's database. The work gets `client` as its `transaction`. */
export interface TestTransaction<Client> {
  readonly client: Client
  commit(): unknown
  /** Is also called when the process crashes. */
  rollback?(): unknown
}

export type BeginTransaction<Client> = () => TestTransaction<Client> | Promise<TestTransaction<Client>>

/**
 * One process's view of a store. Once that process has crashed, no call is made or answered. The engine waits for
 * each write, so the user's code stops there, and no `catch` or `finally` of it runs.
 */
export class MortalStore<Client> {
  readonly view: Store<Client>
  private isDead = false
  private readonly openTransactions = new Set<TestTransaction<Client>>()

  /** `onPoint` may call `kill`. */
  constructor(
    private readonly store: Store,
    private readonly onPoint: (point: CrashPoint) => void,
    begin: BeginTransaction<Client> | undefined,
  ) {
    this.view = {
      insert: (row) => this.write(row, undefined),
      swap: (row, expected) => this.write(row, expected),
      get: (id) => this.whileAlive(() => store.get(id)),
      list: (query) => this.whileAlive(() => store.list(query)),
      purge: (limit) => this.whileAlive(() => store.purge(limit)),
      countTallies: async (times) => store.countTallies?.(times),
      close: async () => {},
      ...(begin && { begin: () => this.whileAlive(async () => this.transactionOn(await begin())) }),
    }
  }

  async kill(): Promise<void> {
    this.isDead = true
    for (const transaction of this.openTransactions) await transaction.rollback?.()
  }

  private async whileAlive<Result>(call: () => Promise<Result>): Promise<Result> {
    if (this.isDead) return never()
    const result = await call()
    return this.isDead ? never() : result
  }

  /** `alongside` happens together with the write: no crash comes between them. */
  private async write(next: RowWrite, expected: number | undefined, alongside?: () => unknown): Promise<WriteResult> {
    const { store } = this
    const { row, now } = await this.whileAlive(() => store.get(next))
    if (row?.revision !== expected) return { written: false, row, now }
    // A row needs times to be decoded, but they play no part in choosing its crash point.
    const undated = { ...next, claimedAt: 0, writtenAt: 0, expiresAt: 0 }
    const boundary = !isNoteTenant(next.tenant) && boundaryBetween(row && decodeRecord(row), decodeRecord(undated))
    if (boundary) this.onPoint(`before ${boundary}`)
    return this.whileAlive(async () => {
      if (alongside) await alongside()
      const result = await (expected === undefined ? store.insert(next) : store.swap(next, expected))
      if (boundary && result.written) this.onPoint(`after ${boundary}`)
      return result
    })
  }

  private transactionOn(own: TestTransaction<Client>): Transaction<Client> {
    let pending: { readonly next: RowWrite; readonly expected: number } | undefined
    const commitOwn = async (): Promise<void> => {
      await own.commit()
      this.openTransactions.delete(own)
    }
    this.openTransactions.add(own)
    return {
      client: own.client,
      swap: async (next, expected) => {
        const { row, now } = await this.view.get(next)
        if (row?.revision !== expected) return { written: false, row, now }
        pending = { next, expected }
        return { written: true, now }
      },
      commit: async () => {
        if (!pending) return this.whileAlive(commitOwn)
        const { written } = await this.write(pending.next, pending.expected, commitOwn)
        if (!written) throw new Error('The key has changed since this transaction wrote it')
      },
      rollback: () =>
        this.whileAlive(async () => {
          if (this.openTransactions.delete(own)) await own.rollback?.()
        }),
    }
  }
}

function never(): Promise<never> {
  return new Promise(() => {})
}
