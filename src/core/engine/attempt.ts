import type { StoredResponse } from '../../http/response.js'
import {
  type AttemptTerms,
  type Cause,
  isOutcome,
  type KeyRecord,
  type Outcome,
  type Snapshot,
} from '../model/record.js'
import { current, type Ending, finish, isRunBy } from '../model/transitions.js'
import { within } from '../runtime.js'
import type { Written } from '../storage/records.js'
import type { Transaction } from '../storage/store.js'
import type { Context } from './context.js'

/** What the guarded work knows of its run. */
export interface Operation<Client = unknown> {
  /** A UUID to give the provider as its idempotency key. */
  readonly id: string
  readonly tenant: string
  readonly key: string
  /** Aborts at the attempt's timeout. A caller who hangs up does not abort it. */
  readonly signal: AbortSignal
  /** With `transaction: true`: what is written through it commits with the outcome, or not at all. */
  readonly transaction: Client
  /** Overrules what the status, or a throw, would mean. Say `not-executed` only with proof of no effect. */
  setOutcome(outcome: Outcome): void
}

export type Result =
  | { readonly outcome: 'executed'; readonly response: StoredResponse | undefined }
  | { readonly outcome: 'not-executed' }
  | { readonly outcome: 'unknown'; readonly cause: Cause; readonly response?: StoredResponse | undefined }

/** Only a transaction can fail to stand: its effect was undone, or it is not yet known whether it committed. */
export type Standing = 'stands' | 'rolled-back' | 'in-doubt'

interface Ended {
  readonly ending: Ending
  readonly saved: Snapshot | undefined
  readonly standing: Standing
}

const NOTHING = new Uint8Array()

/** The owner's side of a running key: it renews the lease, keeps the timeout and writes the outcome. */
export class Attempt<Client = unknown> implements Operation<Client> {
  readonly id: string
  readonly tenant: string
  readonly key: string
  /** What the work said of itself. */
  declared: Outcome | undefined
  /** Whether the attempt's last word left the key unknown. */
  held = false
  timedOut = false
  /** Called at the timeout, once the key is held. */
  onTimeout: (() => void) | undefined
  private seen: Snapshot
  private seenAt: number
  private readonly startedAt: number
  private cancelTimer: () => void
  private aborter: AbortController | undefined
  private opened: Transaction<Client> | undefined
  private finished: Promise<Standing> | undefined

  /** `onClosed` hears when the attempt stops running, with the record if it could be written. */
  constructor(
    private readonly context: Context<Client>,
    private readonly claimed: KeyRecord,
    private readonly terms: AttemptTerms,
    private readonly onClosed: (seen: Snapshot | undefined) => void,
  ) {
    this.id = claimed.operationId
    this.tenant = claimed.tenant
    this.key = claimed.key
    this.seen = { now: claimed.writtenAt, record: claimed }
    this.startedAt = this.seenAt = context.runtime.now()
    this.cancelTimer = this.schedule(terms.timeoutMs)
  }

  get signal(): AbortSignal {
    this.aborter ??= new AbortController()
    if (this.timedOut) this.aborter.abort(new DOMException('The attempt timed out', 'TimeoutError'))
    return this.aborter.signal
  }

  get isTransactional(): boolean {
    return this.terms.transactional
  }

  get transaction(): Client {
    if (this.opened) return this.opened.client
    throw new TypeError('This operation has no transaction: set `transaction: true`, on a PostgreSQL store')
  }

  readonly setOutcome = (outcome: Outcome): void => {
    if (!isOutcome(outcome)) throw new TypeError("An outcome is 'executed', 'not-executed' or 'unknown'")
    this.declared = outcome
  }

  join(transaction: Transaction<Client>): void {
    this.opened = transaction
  }

  /** Resolves once the outcome is durable, or the store has had its time. Never rejects; only the first call counts. */
  finish(result: Result): Promise<Standing> {
    this.finished ??= this.end(result)
    return this.finished
  }

  private schedule(left: number): () => void {
    const { runtime } = this.context
    const renewal = this.terms.leaseMs / 3
    if (left <= renewal) return runtime.after(left, () => void this.timeOut())
    return runtime.after(renewal, () => {
      this.cancelTimer = this.schedule(this.startedAt + this.terms.timeoutMs - runtime.now())
      // A failed renewal is already reported, and the next one tries again.
      this.update(({ record }) => (isRunBy(record, this.terms.id) ? record : undefined)).catch(() => {})
    })
  }

  private async timeOut(): Promise<void> {
    this.timedOut = true
    const ended = this.end({ outcome: 'unknown', cause: 'timeout' })
    if (this.aborter) void this.signal
    await ended
    this.onTimeout?.()
  }

  private async end(result: Result): Promise<Standing> {
    this.cancelTimer()
    const { runtime, events, vault } = this.context
    const wanted: Ending =
      result.outcome === 'not-executed'
        ? result
        : { ...result, response: result.response && vault.seal(this.claimed, result.response) }
    const { ending, saved, standing } = this.opened
      ? await this.endTransaction(this.opened, wanted)
      : ({ ending: wanted, saved: await this.save(wanted), standing: 'stands' } as const)
    this.held = ending.outcome === 'unknown'
    events.emit({
      type: 'finished',
      tenant: this.tenant,
      key: this.key,
      operationId: this.id,
      route: this.terms.route,
      outcome: standing === 'in-doubt' ? 'unknown' : ending.outcome,
      cause: ending.outcome === 'unknown' ? ending.cause : undefined,
      durationMs: runtime.now() - this.startedAt,
    })
    this.onClosed(saved)
    return standing
  }

  private async endTransaction(transaction: Transaction<Client>, wanted: Ending): Promise<Ended> {
    const committed = wanted.outcome === 'executed' && !this.timedOut && (await this.commit(transaction, wanted))
    if (committed) return { ending: wanted, saved: committed, standing: 'stands' }
    await transaction.rollback()
    // A rollback is proof of no effect, unless the work itself says that it had one elsewhere.
    const ending: Ending =
      wanted.outcome === 'unknown' && wanted.cause === 'declared' ? wanted : { outcome: 'not-executed' }
    // The release fences a commit that is still on its way, or finds that it got there first.
    const saved = await this.save(ending)
    if (wanted.outcome !== 'executed') return { ending, saved, standing: 'stands' }
    const { state, operationId, response = NOTHING } = saved?.record ?? {}
    const ours =
      state === 'completed' && operationId === this.id && Buffer.compare(response, wanted.response ?? NOTHING) === 0
    return ours
      ? { ending: wanted, saved, standing: 'stands' }
      : { ending, saved, standing: saved ? 'rolled-back' : 'in-doubt' }
  }

  private async commit(transaction: Transaction<Client>, ending: Ending): Promise<Snapshot | undefined> {
    const { records } = this.context
    const owner = { attemptId: this.terms.id, operationId: this.id }
    try {
      const result = await records.update(
        this.latest(),
        ({ record, now }) =>
          record && isRunBy(record, owner.attemptId) ? finish(record, owner, ending, now) : undefined,
        transaction,
      )
      if (!result.written) return undefined
      await records.call('commit', () => transaction.commit())
      return result
    } catch {
      return undefined
    }
  }

  /** Undefined if the store has not taken it in time. The backlog then keeps trying. */
  private async save(ending: Ending): Promise<Snapshot | undefined> {
    const { runtime, settings, backlog } = this.context
    const deadline = runtime.now() + settings.storeTimeoutMs
    try {
      return await this.write(ending)
    } catch {
      const retried = backlog.add(() => this.write(ending))
      return within(runtime, deadline - runtime.now(), 'The store', retried).catch(() => undefined)
    }
  }

  private async write(ending: Ending): Promise<Snapshot> {
    const owner = { attemptId: this.terms.id, operationId: this.id }
    // If the store has lost a key whose work may have had an effect, it is put back.
    const lost = ending.outcome === 'not-executed' ? undefined : this.claimed
    const result = await this.update((seen) => {
      const record = current(seen) ?? lost
      // A transaction's lapsed lease reads as released, but only writing so fences its commit, or finds it.
      const fence = isRunBy(seen.record, owner.attemptId) ? record : undefined
      return record && (finish(record, owner, ending, seen.now) ?? fence)
    })
    if (ending.outcome !== 'unknown') reportContradiction(this.context, result.record, owner.attemptId)
    return result
  }

  private async update(change: (seen: Snapshot) => KeyRecord | undefined): Promise<Written> {
    const result = await this.context.records.update(this.latest(), change)
    this.seen = result
    this.seenAt = this.context.runtime.now()
    return result
  }

  /** The record as last seen, at the store's time by now. */
  private latest(): Snapshot {
    return { record: this.seen.record, now: this.seen.now + Math.floor(this.context.runtime.now() - this.seenAt) }
  }
}

export function reportContradiction({ events }: Context, record: KeyRecord | undefined, attemptId: string): void {
  const entry = record?.history.find((past) => past.type === 'contradiction' && past.attemptId === attemptId)
  if (!record || entry?.type !== 'contradiction') return
  const { tenant, key, operationId } = record
  events.emit({ type: 'contradiction', tenant, key, operationId, outcome: entry.outcome })
}
