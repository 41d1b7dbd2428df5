import { discard, type Obstacle, type Plan, withdraw } from '../../model/claims.js'
import { wholeWork } from '../../model/effects.js'
import { isLateRepeat, type KeyRecord, mayBeLookedUp, type Snapshot, stepsOf, type Terms } from '../../model/record.js'
import type { Sweeper } from '../background/sweeper.js'
import type { Parts } from '../parts.js'
import { Attempt } from '../running/attempt.js'
import { NoTransactionsError, UnreadableRecordError } from '../storage/errors.js'
import { isLargeInput } from '../storage/payloads.js'
import { type KeyId, nameOf } from '../storage/store.js'
import { endSpan, type Span } from '../tracing.js'
import { findOriginal, findTwin, redirect, supersedes, type Twin } from './aliases.js'
import { Claimant, type Claimed } from './claimant.js'
import type { Namings } from './namings.js'
import type { WorkRequest } from './request.js'
import { isTakenUnder, type Mark, mark, markingOf, shorten } from './rotation.js'
import type { Service } from './service.js'
import { Waiters } from './waiters.js'

export type Decision<Client = unknown> =
  | { readonly kind: 'run'; readonly attempt: Attempt<Client> }
  | { readonly kind: Obstacle; readonly record: KeyRecord }
  /** `other-credential`: a tenant that may be this caller's earlier credential has the same key and request. */
  | { readonly kind: 'running' | 'other-credential' | 'unavailable' | 'unreadable'; readonly record?: undefined }
  /** The key is running, and the request may not wait for it. */
  | { readonly kind: 'too-many-waiters'; readonly record?: undefined }

type FoundTwin = { readonly kind: 'twin' } & Twin

interface DeciderSetup {
  readonly kind: Terms['kind']
  readonly usualNamings: readonly string[]
  /** Where the service's reconciler looks for keys, if it has one. */
  readonly reconcilerQueue: string | undefined
}

/** Two requests that race under two names can each give way to the other. They then hear that the key is running. */
const MOST_REDIRECTS = 2

/** Decides, for each request, whether its work may run. */
export class Decider<Client = unknown> {
  readonly waiters: Waiters
  /** Claims that are being written, and attempts that are running. */
  busy = 0
  private readonly claimant: Claimant
  /** The attempt on each key that runs here and may be waited for. Its waiters need not poll. */
  private readonly running = new Map<string, Attempt<Client>>()
  private isClosed = false
  private onIdle: (() => void) | undefined

  constructor(
    private readonly parts: Parts<Client>,
    private readonly service: Service,
    private readonly namings: Namings,
    private readonly sweeper: Sweeper,
    private readonly setup: DeciderSetup,
  ) {
    this.claimant = new Claimant(parts, service)
    this.waiters = new Waiters(parts, (name) => this.running.has(name))
  }

  /** Refuses new work, and resolves when the running attempts have ended or timed out. */
  async close(): Promise<void> {
    this.isClosed = true
    this.claimant.close()
    if (this.busy > 0) await new Promise<void>((resolve) => (this.onIdle = resolve))
    this.waiters.dismiss()
  }

  async claimOrWait(given: WorkRequest, known: Snapshot | undefined): Promise<Decision<Client>> {
    const { runtime } = this.parts
    const waitUntil = runtime.now() + given.terms.timeoutMs
    let [request, seen, redirects] = [given, known, 0]
    try {
      for (;;) {
        let decision = await this.tryToRun(request, seen)
        // Without a claim, nothing has looked under the aliases yet.
        const isUnclaimed = decision.kind === 'unavailable' && request.mayClaim === false
        if ((decision.kind === 'different-request' || isUnclaimed) && redirects === 0)
          decision = (await this.originalOf(request)) ?? decision
        if (decision.kind === 'twin') {
          if (++redirects > MOST_REDIRECTS) return { kind: 'running' }
          request = redirect(request, decision.alias)
          seen = decision.seen
          continue
        }
        if (decision.kind !== 'running' || !request.wait) return decision
        const awaited = await this.waiters.wait(request, waitUntil - runtime.now())
        if (awaited === 'gave-up') return decision
        if (awaited === 'no-room') {
          this.parts.events.emit({ type: 'limited', limit: 'waiters', route: request.route })
          return { kind: 'too-many-waiters' }
        }
        if (awaited === 'store-failed') return { kind: 'unavailable' }
        seen = awaited
        // Only the first claim shares its deadline with what came before it.
        if (request.waitedMs) request = { ...request, waitedMs: 0 }
      }
    } catch (error) {
      if (error instanceof UnreadableRecordError) return { kind: 'unreadable' }
      throw error
    }
  }

  private async tryToRun(request: WorkRequest, seen: Snapshot | undefined): Promise<Decision<Client> | FoundTwin> {
    this.busy++
    try {
      if (!this.isClosed) this.namings.prefetch()
      // A large input is written before its claim, which would be in vain if the key is taken.
      const readsFirst = request.mayClaim === false || (request.defined?.input && isLargeInput(request.defined.input))
      const known = readsFirst && !seen ? await this.readUnlessDown(request) : seen
      const result = await this.claimant.claim(request, this.planFor(request), known)
      return result.kind === 'claimed' ? await this.begin(request, result) : result
    } finally {
      this.leave()
    }
  }

  private readUnlessDown(id: KeyId): Promise<Snapshot | undefined> {
    return this.parts.records.read(id).catch((error) => {
      if (error instanceof UnreadableRecordError) throw error
      return undefined
    })
  }

  private async originalOf(request: WorkRequest): Promise<Decision<Client> | FoundTwin | undefined> {
    try {
      const aliases = request.aliasesUnder?.(await this.namings.all(undefined)) ?? []
      const original = await findOriginal(this.parts.records, this.service, request, aliases)
      return original && { kind: 'twin', ...original }
    } catch (error) {
      return { kind: error instanceof UnreadableRecordError ? 'unreadable' : 'unavailable' }
    }
  }

  /** The claim is written. The work may run unless the same key is taken under another name. */
  private async begin(
    request: WorkRequest,
    { record: claimed, sentAt }: Claimed,
  ): Promise<Decision<Client> | FoundTwin> {
    const { records, events, runtime } = this.parts
    const { continues = false } = claimed.attempt ?? {}
    let marked: Mark | 'taken' | undefined
    const attempt = this.own(claimed, request.wait, (record) => {
      if (marked && marked !== 'taken') void this.sweeper.track(shorten(records, marked, record))
    })
    attempt.isUnverified = request.rotation?.isLasting === false
    const giveWay = async <Instead>(instead: Instead): Promise<Instead> => attempt.withdraw().then(() => instead)
    try {
      if (stepsOf(claimed).length === 0) {
        const naming = request.rules?.naming ?? ''
        const toTell = this.setup.usualNamings.includes(naming) ? undefined : naming
        const aliases = request.aliasesUnder?.(this.namings.cached(toTell) ?? (await this.namings.all(toTell)))
        const twin = aliases?.length ? await findTwin(records, this.service, request, claimed, aliases) : undefined
        if (twin) {
          await attempt.withdraw(supersedes(twin, request) ? discard : withdraw)
          return { kind: 'twin', ...twin }
        }
        const { rotation, sentKey = request.key } = request
        if (rotation) {
          const claim = { own: claimed, sentKey, isLasting: rotation.isLasting, aliases: aliases ?? [] }
          const marking = markingOf(claimed, request)
          marked = await mark(records, claim, rotation.accountUnder(marking.naming))
          const isTaken =
            marked === 'taken' ||
            (await isTakenUnder(records, claim, request, rotation, await this.namings.allMarkings(marking)))
          if (isTaken) return await giveWay({ kind: 'other-credential' } as const)
        }
      }
      if (request.terms.transactional) await attempt.beginTransaction()
    } catch (error) {
      void attempt.withdraw()
      if (error instanceof NoTransactionsError || error instanceof UnreadableRecordError) throw error
      return { kind: 'unavailable' }
    }
    const isLate = attempt.isPastTimeout || isLateRepeat(claimed, claimed.writtenAt + runtime.now() - sentAt)
    if (isLate) return giveWay({ kind: 'unavailable' } as const)
    const { tenant, key, operationId } = claimed
    events.emit({ type: 'claimed', tenant, key, operationId, route: request.route, continues })
    return { kind: 'run', attempt }
  }

  private own(claimed: KeyRecord, mayBeAwaited: boolean, onSaved: (record: KeyRecord) => void): Attempt<Client> {
    const name = mayBeAwaited ? nameOf(claimed) : undefined
    let isCounted = true
    const attempt: Attempt<Client> = Attempt.guarded(this.parts, claimed, (seen) => {
      if (name && this.running.get(name) === attempt) this.running.delete(name)
      if (name && seen) this.waiters.notify(name, seen)
      if (seen?.record) onSaved(seen.record)
      if (isCounted) this.leave()
      isCounted = false
    })
    if (name) this.running.set(name, attempt)
    this.busy++
    return attempt
  }

  planFor({ route, terms, defined, observed }: Pick<WorkRequest, 'route' | 'terms' | 'defined' | 'observed'>): Plan {
    const { settings, vault, usage } = this.parts
    const { resumable, transactional, repeatableMs } = terms
    const isLookedUp = mayBeLookedUp({ resumable, observed: observed !== undefined })
    const queue = defined
      ? this.service.queuesFor(`resume ${defined.name}`)[0]
      : isLookedUp && this.setup.reconcilerQueue
    return {
      terms: {
        kind: this.setup.kind,
        route,
        resumable,
        observed: observed !== undefined,
        leaseMs: settings.leaseMs,
        timeoutMs: terms.timeoutMs,
        graceMs: terms.graceMs,
        retentionMs: terms.retentionMs,
        secretId: vault.secretId,
        queue: queue || '',
        retries: defined?.retries,
      },
      effect: resumable ? undefined : wholeWork(transactional && !usage.isSuspect(route), repeatableMs),
    }
  }

  private leave(): void {
    if (--this.busy === 0) this.onIdle?.()
  }
}

/** The request's own operation. A key that another request or service has taken is not its own. */
export function operationIdIn(decision: Decision): string | undefined {
  if (decision.kind === 'run') return decision.attempt.claimed.operationId
  const isOwn = decision.kind !== 'different-request' && decision.kind !== 'other-service'
  return isOwn ? decision.record?.operationId : undefined
}

/** The span is not made active, since one batch of writes serves many requests. */
export async function traceClaim<Client>(
  span: Span,
  { key, route }: WorkRequest,
  deciding: Promise<Decision<Client>>,
): Promise<Decision<Client>> {
  let decision: Decision<Client> | undefined
  try {
    decision = await deciding
    return decision
  } finally {
    endSpan(span, {
      about: { key, operationId: decision && operationIdIn(decision) },
      route,
      attributes: { 'unavez.decision': decision?.kind },
      failed: !decision || decision.kind === 'unavailable' || decision.kind === 'unreadable',
    })
  }
}
