import { type ResponseInput, type StoredResponse, toResponse } from '../../http/response.js'
import { infoOf, type KeyInfo } from '../key-info.js'
import type { AttemptTerms, KeyRecord, Labels, Snapshot } from '../model/record.js'
import { claim, current, finish, isClaimable, isRunBy } from '../model/transitions.js'
import { sleep, within } from '../runtime.js'
import { UnreadableRecordError } from '../storage/codec.js'
import { type KeyId, nameOf } from '../storage/store.js'
import { Attempt, reportContradiction } from './attempt.js'
import { type Context, createContext, type EngineOptions } from './context.js'
import { type Reconcile, Sweeper } from './sweeper.js'
import { Waiters } from './waiters.js'

export interface Hooks {
  /** Runs on each retry of an unknown key, and may give a response for now. It must only read; nothing is stored. */
  readonly lookup?: ((key: KeyInfo) => Promise<ResponseInput | undefined>) | undefined
  /** Settles unknown keys in the background, one caller at a time. */
  readonly reconcile?: Reconcile | undefined
}

export interface ClaimRequest extends KeyId {
  readonly fingerprint: string
  readonly labels: Labels
  readonly route: string
  /** Whether a duplicate waits for the running attempt. */
  readonly wait: boolean
  readonly retentionMs: number
  readonly transactional: boolean
}

export type Decision<Client> =
  | { readonly kind: 'run'; readonly attempt: Attempt<Client> }
  | { readonly kind: 'completed'; readonly response: StoredResponse | undefined }
  | { readonly kind: 'unknown'; readonly lookedUp?: StoredResponse; readonly savedError?: StoredResponse | undefined }
  | { readonly kind: 'different-request' | 'running' | 'unavailable' | 'unreadable' }

const CLAIM_TRIES = 3
/** With this many writes owed to the store, new claims are refused without adding to them. */
const LONGEST_BACKLOG = 10_000

/** Decides, for each request, whether its work may run. */
export class Engine<Client = unknown> {
  readonly context: Context<Client>
  private readonly source: string
  private readonly waiters: Waiters
  private readonly sweeper: Sweeper
  /** The attempt id of each key that runs here and may be waited for. Its waiters need not poll. */
  private readonly running = new Map<string, string>()
  /** Attempts whose claim may have been written, and whose work never ran. */
  private readonly abandoned = new Set<string>()
  private busy = 0
  private onIdle: (() => void) | undefined
  private closed: Promise<void> | undefined

  constructor(
    private readonly kind: AttemptTerms['kind'],
    private readonly options: EngineOptions<Client> & Hooks,
  ) {
    this.context = createContext(options)
    this.source = options.name ?? kind
    this.waiters = new Waiters(this.context, (name) => this.running.has(name))
    this.sweeper = new Sweeper(this.context, this.source, options.reconcile)
  }

  /** What is under way in this process. All are zero once it is quiet. */
  get load(): { readonly attempts: number; readonly waiters: number; readonly unsaved: number } {
    return { attempts: this.busy, waiters: this.waiters.size, unsaved: this.context.backlog.size }
  }

  async decide(request: ClaimRequest): Promise<Decision<Client>> {
    const { runtime, settings } = this.context
    const waitUntil = runtime.now() + settings.timeoutMs
    try {
      for (let seen: Snapshot | undefined; ; ) {
        const record = await this.acquire(request, seen)
        if (!record) return { kind: 'unavailable' }
        if (record instanceof Attempt) return await this.start(record, request)
        if (record.fingerprint !== request.fingerprint) return { kind: 'different-request' }
        if (record.state === 'completed') return { kind: 'completed', response: this.responseOf(record) }
        if (record.state === 'unknown') return await this.lookUp(record)
        if (!request.wait) return { kind: 'running' }
        const awaited = await this.waiters.wait(request, waitUntil - runtime.now())
        if (awaited === 'gave-up') return { kind: 'running' }
        if (awaited === 'store-failed') return { kind: 'unavailable' }
        seen = awaited
      }
    } catch (error) {
      if (error instanceof UnreadableRecordError) return { kind: 'unreadable' }
      throw error
    }
  }

  /** Refuses new work, and resolves when the running attempts have ended or timed out. A store that you opened stays open. */
  close(): Promise<void> {
    this.closed ??= this.drain()
    return this.closed
  }

  /** Claims the key, or returns the record that stands in the way. Undefined if the store cannot say in time. */
  private async acquire(
    request: ClaimRequest,
    known: Snapshot | undefined,
  ): Promise<Attempt<Client> | KeyRecord | undefined> {
    const { runtime, settings, records, backlog } = this.context
    const terms = this.termsFor(request)
    const deadline = runtime.now() + settings.storeTimeoutMs
    /** The revisions over which a claim of ours may yet be written. */
    const inDoubt: (number | undefined)[] = []
    let seen = known ?? { now: 0, record: undefined }
    let draft: KeyRecord | undefined
    let acknowledged = false
    this.busy++
    try {
      while (runtime.now() < deadline && inDoubt.length < CLAIM_TRIES) {
        const ours = isRunBy(seen.record, terms.id)
        if (ours && seen.record && acknowledged) return this.own(seen.record, terms, request.wait)
        if (!ours && seen.record?.attempt?.id === terms.id) break
        const record = this.withoutAbandoned(seen)
        if (!ours && !isClaimable(record, request.fingerprint)) return record
        if (this.closed || backlog.size >= LONGEST_BACKLOG) break
        // A claim of ours whose acknowledgement was lost is written again: to be seen is not yet to be replicated.
        draft = (ours && seen.record) || claim(record, request, terms, runtime.uuid(), seen.now)
        try {
          const result = await records.claim(draft, seen.record, deadline - runtime.now())
          seen = result
          acknowledged = result.written
        } catch (error) {
          if (error instanceof UnreadableRecordError) throw error
          inDoubt.push(seen.record?.revision)
          if (runtime.now() < deadline) await sleep(runtime, 20 * inDoubt.length)
        }
      }
      // A claim that comes back late is given up too: by now it may have been settled and claimed anew.
      if (draft) this.abandon(draft, terms, inDoubt)
      return undefined
    } finally {
      this.rest()
    }
  }

  private own(record: KeyRecord, terms: AttemptTerms, awaited: boolean): Attempt<Client> {
    const name = awaited ? nameOf(record) : undefined
    let counted = true
    if (name) this.running.set(name, terms.id)
    this.busy++
    return new Attempt(this.context, record, terms, (seen) => {
      if (name && this.running.get(name) === terms.id) this.running.delete(name)
      if (name && seen) this.waiters.notify(name, seen)
      if (counted) this.rest()
      counted = false
    })
  }

  private async start(attempt: Attempt<Client>, { route, transactional }: ClaimRequest): Promise<Decision<Client>> {
    const { records, events } = this.context
    const begun = transactional ? records.store.begin?.() : undefined
    if (begun) {
      try {
        attempt.join(await records.call('begin', () => begun))
      } catch {
        begun.then((late) => late.rollback()).catch(() => {})
        void attempt.finish({ outcome: 'not-executed' })
        return { kind: 'unavailable' }
      }
    }
    events.emit({ type: 'claimed', tenant: attempt.tenant, key: attempt.key, operationId: attempt.id, route })
    return { kind: 'run', attempt }
  }

  /** Releases a claim that may have been written, and fences one that is still on its way. */
  private abandon(draft: KeyRecord, terms: AttemptTerms, inDoubt: readonly (number | undefined)[]): void {
    const { records, backlog } = this.context
    const owner = { attemptId: terms.id, operationId: draft.operationId }
    const undo = (seen: Snapshot): KeyRecord | undefined => {
      // Any row stops a late insert, and any new revision a late swap.
      const record = seen.record ? current(seen) : { ...draft, claimedAt: seen.now }
      const released = record && finish(record, owner, { outcome: 'not-executed' }, seen.now)
      return released ?? (inDoubt.includes(seen.record?.revision) ? (record ?? seen.record) : undefined)
    }
    this.abandoned.add(terms.id)
    void backlog
      .add(async () => records.update(await records.read(draft), undo))
      .then((result) => {
        this.abandoned.delete(terms.id)
        reportContradiction(this.context, result?.record, terms.id)
      })
  }

  /** A retry need not wait for the backlog to release what this process knows never ran. */
  private withoutAbandoned(seen: Snapshot): KeyRecord | undefined {
    const record = current(seen)
    if (!record?.attempt || !this.abandoned.has(record.attempt.id)) return record
    const owner = { attemptId: record.attempt.id, operationId: record.operationId }
    return finish(record, owner, { outcome: 'not-executed' }, seen.now) ?? record
  }

  private async lookUp(record: KeyRecord): Promise<Decision<Client>> {
    const { runtime, settings, events } = this.context
    const { lookup } = this.options
    try {
      const found =
        lookup && (await within(runtime, settings.hookTimeoutMs, 'lookup', Promise.resolve(lookup(infoOf(record)))))
      if (found) return { kind: 'unknown', lookedUp: toResponse(found) }
    } catch (error) {
      events.fault('lookup', error, record)
    }
    return { kind: 'unknown', savedError: this.responseOf(record) }
  }

  private responseOf(record: KeyRecord): StoredResponse | undefined {
    try {
      return record.response && this.context.vault.open(record, record.response)
    } catch (error) {
      this.context.events.fault('record', error, record)
      throw error
    }
  }

  private termsFor({ route, retentionMs, transactional }: ClaimRequest): AttemptTerms {
    const { runtime, settings, vault } = this.context
    return {
      id: runtime.uuid(),
      kind: this.kind,
      source: this.source,
      route,
      leaseMs: settings.leaseMs,
      timeoutMs: settings.timeoutMs,
      graceMs: settings.graceMs,
      retentionMs,
      transactional,
      secretId: vault.secretId,
    }
  }

  private rest(): void {
    if (--this.busy === 0) this.onIdle?.()
  }

  private async drain(): Promise<void> {
    const { runtime, settings, backlog, events } = this.context
    const swept = this.sweeper.stop()
    if (this.busy > 0) await new Promise<void>((resolve) => (this.onIdle = resolve))
    this.waiters.dismiss()
    await within(runtime, settings.leaseMs, 'The store', backlog.drained()).catch(() =>
      events.fault('shutdown', `${backlog.size} writes could not be saved; their keys will read as unknown`),
    )
    backlog.stop()
    await swept
    if (typeof this.options.store === 'function') await this.context.records.store.close()
  }
}

/** Checks `transaction: true` when a route is set up, not when its first payment comes. */
export function checkTransactional({ records }: Context, wanted: boolean | undefined): boolean {
  if (wanted && !records.store.begin) throw new TypeError('transaction: true needs a PostgreSQL store')
  return wanted === true
}
