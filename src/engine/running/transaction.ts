/** An effect's transaction, and whether rolling it back proves that the work had no effect. */

import { type KeyId, WHOLE } from '../../model/record.js'
import type { Parts } from '../parts.js'
import type { Written } from '../storage/records.js'
import type { Transaction, TransactionUse } from '../storage/store.js'
import type { Journal, Transition } from './journal.js'

const ADVICE = 'Write through the `transaction` that the work is given, and not through your usual client.'

/** What the work is known by in messages, and in `TransactionUsage`. */
export function transactionTitle(route: string, name: string): string {
  return name === WHOLE ? route : `The step "${name}" of ${route}`
}

export class EffectTransaction<Client = unknown> {
  readonly client: Client
  /** It has been committed or given up, so no commit may start. */
  isOver = false
  wasAbandoned = false
  private use: Promise<TransactionUse | undefined> | undefined

  constructor(
    private readonly parts: Pick<Parts<Client>, 'events' | 'usage'>,
    private readonly journal: Journal<Client>,
    private readonly title: string,
    private readonly transaction: Transaction<Client>,
  ) {
    this.client = transaction.client
    if (transaction.forbidsRenewal) journal.mayRenew = false
  }

  /**
   * Ends the work's use of the transaction. Work that wrote nothing through it may have written through another client.
   * A transaction that cannot say has lost its connection or is stuck in a query, and counts as after a crash.
   */
  async isRollbackProof(): Promise<boolean> {
    const use = await this.inspect()
    return use ? use !== 'wrote-nothing' : !this.parts.usage.isSuspect(this.title)
  }

  async hasWritten(): Promise<boolean> {
    return (await this.inspect()) === 'wrote'
  }

  /** Undefined unless the commit is known to have gone through. A rejection is expected to have written nothing. */
  async commit(
    transition: Transition,
    first: (() => Promise<void>) | undefined,
    isRejection = false,
  ): Promise<Written | undefined> {
    const { usage, events } = this.parts
    if (this.isOver) return undefined
    this.isOver = true
    const use = await this.inspect()
    // The rejection may be a throw, which counts as an answer only if it has no half-done writes to commit.
    if (!use && isRejection) return undefined
    if (use === 'wrote-nothing' && !isRejection && usage.sawSuccessWithNoWrite(this.title)) {
      events.advise(`${this.title} succeeded, and has written nothing through its transaction so far. ${ADVICE}`)
    }
    const committed = await this.journal.commit(this.transaction, transition, first)
    if (committed) this.journal.mayRenew = true
    return committed
  }

  /** Gives it up while the work goes on, unless its commit has started. True if a rollback is proof. */
  async abandon(): Promise<boolean> {
    const wasOver = this.isOver
    this.isOver = this.wasAbandoned = true
    const isProof = await this.isRollbackProof()
    if (!wasOver) void this.rollback()
    return isProof
  }

  noteThrow(): void {
    this.transaction.noteThrow?.()
  }

  async rollback(): Promise<void> {
    this.isOver = true
    await this.transaction.rollback()
    this.journal.mayRenew = true
  }

  /** Says why a key is held although its transaction was rolled back. */
  reportNoProof(id: KeyId): void {
    this.parts.events.fault(
      'transaction',
      `${this.title} failed with nothing written through its transaction, so the rollback proves nothing, and the key ` +
        `is held. ${ADVICE} If it had nothing to write, say so with classifyError, setOutcome('not-executed') or a 4xx.`,
      id,
    )
  }

  private inspect(): Promise<TransactionUse | undefined> {
    this.use ??= this.ask()
    return this.use
  }

  /** Undefined if the transaction cannot say. */
  private async ask(): Promise<TransactionUse | undefined> {
    const { transaction } = this
    const use = transaction.inspect ? await transaction.inspect().catch(() => undefined) : 'wrote'
    if (use === 'wrote') this.parts.usage.sawWrite(this.title)
    return use
  }
}
