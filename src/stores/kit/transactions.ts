/** What any SQL store needs so that the user's own transaction can carry a row. */
import { messageOf } from '../../engine/events.js'
import { systemRuntime, within } from '../../engine/runtime.js'
import type { RowWrite, Transaction, TransactionUse, WriteResult } from '../../engine/storage/store.js'
import { Seats } from './seats.js'

/** How long a rollback is waited for. It queues behind the work's last query, which may never end. */
export const ROLLBACK_WAIT_MS = 500
/** So does the question of whether the work wrote. */
const INSPECTION_WAIT_MS = 2000

/** Runs one statement in a transaction. Send text and select text, since ORMs differ on every other type. */
export type Query = (text: string, values?: readonly (string | null)[]) => Promise<readonly Record<string, unknown>[]>

/** Calls `run`, which sends the work's statement `text` at once, or else refuses it. */
export type Send = <Result>(text: string, run: () => Promise<Result>) => Promise<Result>

/** A database's part: the statements that its store runs in somebody else's transaction. */
export interface SqlDialect {
  /** The database goes on after a failed statement, so the store has to see each of the work's through `send`. */
  readonly survivesFailures?: boolean | undefined
  /** Rejects with an `OtherDatabaseError` unless `query` reaches the store's own database. */
  check(query: Query): Promise<{ readonly forbidsRenewal: boolean }>
  /** Runs first in each transaction. */
  enter(query: Query): Promise<Entered>
}

export interface Entered {
  /** For a database that survives failures. It may hold a statement back until those before it have their answers. */
  readonly send?: Send | undefined
  /** Whether the work has changed a row in this transaction. */
  hasWritten(): Promise<boolean>
  /** Rejects if the transaction has failed or ended, since the row must never be written outside it. */
  swap(write: RowWrite, expected: number): Promise<WriteResult>
  /** Runs last before a commit, also where no row was written. It rejects if the transaction has failed or ended. */
  beforeCommit?(): Promise<void>
}

/** A driver's or an ORM's part: it lends out its transactions. */
export interface Lender<Client> {
  /** Whatever stands for the pool. Lenders with the same one share its connections. */
  readonly pool?: object | undefined
  /** The most connections that the pool opens. */
  readonly poolSize: number
  /** Nothing but these transactions uses the pool, so they may take all of it. */
  readonly isExclusive?: boolean | undefined
  /**
   * Begins a transaction, and calls `inside`. It commits if that resolves, and rolls back if it rejects. The client
   * must call `assertOpen` before each use, or a late query could reach a connection that is back in the pool.
   * For a database that survives failures, each of the client's statements must then go through `send`.
   */
  transact(inside: (loan: Loan<Client>) => Promise<void>, assertOpen: () => void, send: Send): Promise<unknown>
}

export interface Loan<Client> {
  /** For the work. */
  readonly client: Client
  /** For the store. */
  readonly query: Query
}

export class OtherDatabaseError extends Error {
  override readonly name = 'OtherDatabaseError'

  constructor() {
    super(
      "The ORM is not connected to the store's database, so its writes cannot commit together with a key. " +
        "Open the store on the ORM's own database, and connect both to the primary",
    )
  }
}

export function transactionEnded(): Error {
  return new Error("This operation's transaction has ended")
}

const seatsOfPools = new WeakMap<object, Seats>()

/** A store's `begin`, on the transactions of `lender`. */
export function transactionsOn<Client>(
  lender: Lender<Client>,
  dialect: SqlDialect,
): (tenant?: string) => Promise<Transaction<Client>> {
  const { pool = lender, poolSize, isExclusive } = lender
  if (!(poolSize >= 1)) throw new RangeError(`poolSize is ${poolSize}: write the most connections that the pool opens`)
  // The work may query its own pool too. With no connection left for that, each would wait for the others for ever.
  const seats = seatsOfPools.get(pool) ?? new Seats(isExclusive ? poolSize : Math.max(1, poolSize - 1))
  seatsOfPools.set(pool, seats)
  return async (tenant = '') => {
    await seats.take(tenant)
    return borrow(lender, dialect, () => seats.giveBack(tenant))
  }
}

/** An ORM's error quotes the statement's values, which hold the stored response. The driver's own error does not. */
export function withPlainErrors(query: Query): Query {
  return (text, values) =>
    query(text, values).catch((error: unknown) => {
      throw error instanceof Error && error.cause instanceof Error ? error.cause : error
    })
}

/**
 * Turns the lender's callback inside out: the callback waits until the engine says how the transaction ends.
 * `onReturn` is called once the connection is back in its pool, or none could be had.
 */
async function borrow<Client>(
  lender: Lender<Client>,
  dialect: SqlDialect,
  onReturn: () => void,
): Promise<Transaction<Client>> {
  const lent = deferred<Loan<Client>>()
  const mayCommit = deferred<boolean>()
  let isLent = false
  let isOpen = true
  let isEnding = false
  let isReturned = false
  let hasWaited = false
  let sendInTurn: Send | undefined
  let use: Promise<TransactionUse> | undefined

  async function inside(loan: Loan<Client>): Promise<void> {
    // An ORM that retries calls again, in a new transaction that has none of the work's writes.
    if (isLent) throw new Error('The transaction failed, and only a retry of its key may run it again')
    isLent = true
    lent.resolve(loan)
    const commits = await mayCommit.promise
    // postgres.js 3 gives up a broken connection at once, and would send this ending to whoever has it next.
    if (isReturned) return new Promise(() => {})
    if (!commits) throw new Error('unavez rolled this transaction back')
  }

  function assertOpen(): void {
    if (!isOpen) throw transactionEnded()
  }
  /** A statement that was asked for in time may have waited for its turn until the ending was sent. */
  async function unlessEnding<Result>(run: () => Promise<Result>): Promise<Result> {
    if (isEnding || isReturned) throw transactionEnded()
    return run()
  }
  const send: Send = (text, run) => (sendInTurn ? sendInTurn(text, () => unlessEnding(run)) : unlessEnding(run))

  // A lender that throws at once must give back its seat too.
  const ended = (async () => lender.transact(inside, assertOpen, send))()
  const returned = ended
    .catch(() => {})
    .finally(() => {
      isOpen = false
      isReturned = true
      onReturn()
    })

  function end(commits: boolean): void {
    isOpen = false
    isEnding = true
    mayCommit.resolve(commits)
  }

  async function rollback(): Promise<void> {
    end(false)
    await within(systemRuntime, ROLLBACK_WAIT_MS, 'The rollback', returned).catch(() => {})
  }

  const { client, query } = await Promise.race([lent.promise, ended.then(() => Promise.reject(transactionEnded()))])
  const ownQuery = withPlainErrors((text, values) => unlessEnding(() => query(text, values)))
  const entered = await dialect.enter(ownQuery).catch(async (error: unknown) => {
    await rollback()
    throw error
  })
  sendInTurn = entered.send
  // No answer from a database can arrive before the event loop turns.
  const nextTurn = setImmediate(() => (hasWaited = true))

  return {
    client,
    inspect() {
      isOpen = false
      use ??= hasWaited
        ? within(systemRuntime, INSPECTION_WAIT_MS, 'The transaction', useOf(entered))
        : Promise.resolve('ended-at-once')
      return use
    },
    noteThrow: () => clearImmediate(nextTurn),
    swap(write, expected) {
      isOpen = false
      return entered.swap(write, expected)
    },
    async commit() {
      isOpen = false
      await entered.beforeCommit?.()
      end(true)
      await ended.catch((error: unknown) => {
        throw new Error(`The transaction did not commit: ${messageOf((error as Error)?.cause ?? error)}`)
      })
    },
    rollback,
  }
}

async function useOf(entered: Entered): Promise<TransactionUse> {
  return (await entered.hasWritten()) ? 'wrote' : 'wrote-nothing'
}

function deferred<Value>(): { readonly promise: Promise<Value>; resolve(value: Value): void } {
  let resolve: (value: Value) => void = () => {}
  const promise = new Promise<Value>((given) => {
    resolve = given
  })
  return { promise, resolve }
}
