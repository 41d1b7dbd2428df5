/** Decides, for each request, whether its work may run. */
import { discard, type Obstacle, type Plan, withdraw } from '../../model/claims.js'
import { wholeWork } from '../../model/effects.js'
import { isLateRepeat, type KeyRecord, mayBeLookedUp, type Snapshot, stepsOf, type Terms } from '../../model/record.js'
import type { Sweeper } from '../background/sweeper.js'
import type { Parts } from '../parts.js'
import { Attempt } from '../running/attempt.js'
import { NoTransactionsError, nameOf, UnreadableRecordError } from '../storage/store.js'
import { endSpan, type Span } from '../tracing.js'
import { findOriginal, findTwin, redirect, supersedes, type Twin } from './aliases.js'
import { Claimant, type Claimed, type Unclaimed } from './claimant.js'
import type { Namings } from './namings.js'
import type { Clearance, WorkRequest } from './request.js'
import type { Service } from './service.js'
import { type StatusIn, type Taking, UniqueValues } from './unique.js'
import { Waiters } from './waiters.js'

export type Decision<Client = unknown> =
  /** `isTaken`: observe mode lets it run, although it would otherwise be `other-credential`, or its value is held. */
  | { readonly kind: 'run'; readonly attempt: Attempt<Client>; readonly isTaken: boolean }
  | { readonly kind: Obstacle; readonly record: KeyRecord }
  /** `other-credential`: a tenant that may be this caller's earlier credential has the same key and request. */
  | { readonly kind: 'running' | 'other-credential' | 'unavailable' | 'unreadable'; readonly record?: undefined }
  /** Another key holds the request's unique value, for a different request. */
  | { readonly kind: 'duplicate'; readonly record?: undefined }
  /** The key is running, and the request may not wait for it. */
  | { readonly kind: 'too-many-waiters'; readonly record?: undefined }

interface DeciderSetup {
  readonly kind: Terms['kind']
  readonly usualNamings: readonly string[]
  /** Where the service's reconciler looks for keys, if it has one. */
  readonly reconcilerQueue: string | undefined
  readonly statusIn?: StatusIn | undefined
}

/** Two requests that race under two names can each give way to the other. They then hear that the key is running. */
const MOST_REDIRECTS = 2

export class Decider<Client = unknown> {
  readonly waiters: Waiters
  readonly values: UniqueValues
  /** Claims that are being written, and attempts that are running. */
  busy = 0
  private readonly claimant: Claimant
  /** The attempt on each key that runs here and may be waited for. Its waiters need not poll. */
  private readonly running = new Map<string, Attempt<Client>>()
  private onIdle: (() => void) | undefined

  constructor(
    private readonly parts: Parts<Client>,
    private readonly service: Service,
    private readonly namings: Namings,
    private readonly sweeper: Sweeper,
    private readonly setup: DeciderSetup,
  ) {
    this.claimant = new Claimant(parts, service)
    this.values = new UniqueValues(parts, service, namings, setup.statusIn)
    this.waiters = new Waiters(parts, (name) => this.running.has(name))
  }

  /** Refuses new work, and resolves when the running attempts have ended or timed out. */
  async close(): Promise<void> {
    this.claimant.close()
    if (this.busy > 0) await new Promise<void>((resolve) => (this.onIdle = resolve))
    this.waiters.dismiss()
  }

  /** `known` is the key as it was just seen. */
  async decide(given: WorkRequest, known: Snapshot | undefined): Promise<Decision<Client>> {
    const { runtime, events } = this.parts
    const waitUntil = runtime.now() + given.terms.timeoutMs
    let request = given
    let seen = known
    let redirects = 0
    for (;;) {
      let decision: Decision<Client> | Twin
      this.busy++
      try {
        const claim = await this.claimant.claim(request, this.planFor(request), seen)
        if (claim.kind === 'claimed') decision = await this.start(request, claim)
        else if (redirects === 0 && mayBeElsewhere(request, claim)) decision = await this.lookElsewhere(request, claim)
        else decision = claim
      } catch (error) {
        if (error instanceof UnreadableRecordError) return { kind: 'unreadable' }
        throw error
      } finally {
        this.leave()
      }

      if (decision.kind === 'twin') {
        if (++redirects > MOST_REDIRECTS) return { kind: 'running' }
        request = redirect(request, decision)
        seen = decision.seen
        continue
      }
      // The key that held the value has been freed, and used for another request, since it was read.
      if (decision.kind === 'different-request' && request.key !== given.key) return { kind: 'running' }
      if (decision.kind !== 'running' || !request.wait) return decision

      const awaited = await this.waiters.wait(request, waitUntil - runtime.now())
      if (awaited === 'gave-up') return decision
      if (awaited === 'store-failed') return { kind: 'unavailable' }
      if (awaited === 'no-room') {
        events.emit({ type: 'limited', limit: 'waiters', route: request.route })
        return { kind: 'too-many-waiters' }
      }
      seen = awaited
      // Only the first claim shares its deadline with what came before it.
      if (request.waitedMs) request = { ...request, waitedMs: 0 }
    }
  }

  /** The claim is written. The work may run unless the same key is taken under another name. */
  private async start(request: WorkRequest, { record, fence, sentAt }: Claimed): Promise<Decision<Client> | Twin> {
    const { records, events, runtime } = this.parts
    let clearance: Clearance = {}
    let taking: Taking | undefined
    const attempt = this.own(record, request.wait, (saved) => {
      if (clearance.onSaved) void this.sweeper.track(clearance.onSaved(saved))
      if (taking?.onSaved) void this.sweeper.track(taking.onSaved(saved))
    })
    try {
      // A step that has started proves that an earlier attempt has made these checks.
      if (stepsOf(record).length === 0) {
        const reading = this.namings.at(fence, this.namingToNote(request))
        const { namings } = reading instanceof Promise ? await reading : reading
        const aliases = request.aliasesUnder?.(namings) ?? []
        const twin = aliases.length > 0 && (await findTwin(records, this.service, request, record, aliases))
        if (twin) {
          await attempt.withdraw(supersedes(twin, request) ? discard : withdraw)
          return twin
        }

        const clearing = request.afterClaim?.({ request, record, fence, aliases })
        if (clearing) clearance = await clearing
        attempt.seal = clearance.seal
        if (clearance.isTaken && !request.observed) {
          await attempt.withdraw()
          return { kind: 'other-credential' }
        }

        if (record.unique !== undefined && request.unique !== undefined) {
          taking = await this.values.take(request, record, record.unique)
          if (taking.rival && !request.observed) {
            // Its caller may follow or cancel an operation by this key, days later.
            const leadsOn = taking.rival.kind === 'twin' && request.terms.resumable
            await attempt.withdraw(leadsOn ? (own, id, now) => withdraw(own, id, now, Infinity) : withdraw)
            // A key that was held already must not hear that it has had no effect.
            return taking.rival.kind === 'duplicate' && record.attempt?.continues
              ? { kind: 'unknown', record }
              : taking.rival
          }
        } else if (record.unique !== undefined && request.defined?.takesOver) {
          await this.values.outlast(record, record.unique)
        }
      }
      if (request.terms.transactional) await attempt.beginTransaction()
    } catch (error) {
      void attempt.withdraw()
      if (error instanceof NoTransactionsError || error instanceof UnreadableRecordError) throw error
      return { kind: 'unavailable' }
    }

    if (attempt.isPastTimeout || isLateRepeat(record, record.writtenAt + runtime.now() - sentAt)) {
      await attempt.withdraw()
      return { kind: 'unavailable' }
    }
    const { tenant, key, operationId } = record
    const continues = record.attempt?.continues ?? false
    events.emit({ type: 'claimed', tenant, key, operationId, route: request.route, continues })
    return { kind: 'run', attempt, isTaken: clearance.isTaken === true || taking?.rival !== undefined }
  }

  private namingToNote({ rules, aliasesUnder }: WorkRequest): string | undefined {
    const naming = rules?.naming ?? ''
    return aliasesUnder && !this.setup.usualNamings.includes(naming) ? naming : undefined
  }

  /** The claim's own answer stands unless this very request is found under another key, or another of its tenant's names. */
  private async lookElsewhere(request: WorkRequest, unclaimed: Unclaimed): Promise<Decision<Client> | Twin> {
    try {
      if (unclaimed.kind === 'unknown') return (await this.values.originalOf(unclaimed.record)) ?? unclaimed
      const aliases = request.aliasesUnder?.((await this.namings.at(unclaimed.fence)).namings) ?? []
      return (await findOriginal(this.parts.records, this.service, request, aliases)) ?? unclaimed
    } catch (error) {
      if (unclaimed.kind === 'unknown') return unclaimed
      return { kind: error instanceof UnreadableRecordError ? 'unreadable' : 'unavailable' }
    }
  }

  /** Makes the attempt of a claim, which counts as busy and may be waited for until it stops. */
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
    if (claimed.definition) attempt.yieldWhen(() => this.claimant.isClosed)
    this.busy++
    return attempt
  }

  planFor({ route, terms, defined, observed }: Pick<WorkRequest, 'route' | 'terms' | 'defined' | 'observed'>): Plan {
    const { settings, vault, usage } = this.parts
    const { resumable, transactional, repeatableMs } = terms
    const isLookedUp = mayBeLookedUp({ resumable, observed: observed !== undefined })
    const queue = defined ? this.service.queuesOf(defined)[0] : isLookedUp && this.setup.reconcilerQueue
    return {
      terms: {
        // A defined operation ends with a value, also where a route began it.
        kind: defined ? 'once' : this.setup.kind,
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
      definition: defined && { name: defined.name, version: defined.version, isHandedOver: defined.isHandedOver },
      takesOver: defined?.takesOver,
    }
  }

  private leave(): void {
    if (--this.busy === 0) this.onIdle?.()
  }
}

/** A different request under its own name may be about to give way. And with no claim, nothing has looked yet. */
function mayBeElsewhere({ mayClaim, unique }: WorkRequest, { kind }: Unclaimed): boolean {
  // A process may have died before its claim could give way to the key that holds its value.
  if (kind === 'unknown') return unique !== undefined
  return kind === 'different-request' || (kind === 'unavailable' && mayClaim === false)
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
