import {
  claim,
  current,
  discard,
  join,
  joinBatch,
  mayJoin,
  type Obstacle,
  obstacleTo,
  type Plan,
  withdraw,
} from '../../model/claims.js'
import { isDue, takeTurn } from '../../model/follow-up.js'
import { hasStartedOver, isOpen, isRunBy, type KeyRecord, type Snapshot } from '../../model/record.js'
import type { Parts } from '../parts.js'
import { reportContradiction } from '../running/journal.js'
import { sleep } from '../runtime.js'
import { operationIdAfter } from '../step-id.js'
import { isLargeInput, type Sealed } from '../storage/payloads.js'
import type { Seen } from '../storage/records.js'
import { INPUT } from '../storage/slots.js'
import { type KeyId, StoreStoppedError, UnreadableRecordError } from '../storage/store.js'
import { type Defined, isSameRequest, preparation, type WorkRequest } from './request.js'
import type { Service } from './service.js'

export interface Claimed {
  readonly kind: 'claimed'
  readonly record: KeyRecord
  readonly fence: number | undefined
  /** On this process's clock. The store dated the claim no sooner than this. */
  readonly sentAt: number
}

export type Unclaimed = { readonly fence?: number | undefined } & (
  | { readonly kind: Obstacle; readonly record: KeyRecord }
  | { readonly kind: 'unavailable' }
)

/** A claim to be written. */
interface Draft {
  readonly kind: 'draft'
  readonly record: KeyRecord
  /** Writes a large input, which must be there before its claim. */
  readonly saveChunks?: Sealed['saveChunks']
}

const MOST_FAILED_WRITES = 3
/** With this many writes owed to the store, new claims are refused, so that they do not add to them. */
const LONGEST_BACKLOG = 10_000
/** Most keys are new, so a claim is written without reading first. A write that loses returns the record. */
const ASSUMED_ABSENT: Snapshot = { now: 0, record: undefined }

/** Writes claims, and takes back the ones that may have been written though the store did not say so in time. */
export class Claimant {
  /** Attempts whose claim may have been written, and whose work never ran. */
  private readonly abandoned = new Set<string>()
  isClosed = false

  constructor(
    private readonly parts: Pick<Parts, 'settings' | 'runtime' | 'events' | 'records' | 'payloads' | 'backlog'>,
    private readonly service: Service,
  ) {}

  close(): void {
    this.isClosed = true
  }

  /** Claims the key, or returns what stands in the way. `known` is the key as it was just seen. */
  async claim(request: WorkRequest, plan: Plan, known: Seen | undefined): Promise<Claimed | Unclaimed> {
    const { runtime, settings, records } = this.parts
    let seen: Seen = known ?? (mustReadFirst(request) ? await this.readUnlessDown(request) : ASSUMED_ABSENT)
    const attemptId = runtime.uuid()
    const sentAt = runtime.now()
    const deadline = sentAt + settings.storeTimeoutMs - Math.min(request.waitedMs ?? 0, 0.9 * settings.storeTimeoutMs)
    /** The revisions over which a write of ours failed, and so may yet land. */
    const failedOver: (number | undefined)[] = []
    let draft: Draft | undefined

    while (runtime.now() < deadline && failedOver.length < MOST_FAILED_WRITES) {
      if (seen.record && isRunBy(seen.record, attemptId)) {
        // Our write landed but was not acknowledged. It may not have reached the replicas, so it is written again.
        draft = { kind: 'draft', record: seen.record }
      } else if (seen.record?.attempt?.id === attemptId) {
        // It landed, and has been settled since.
        break
      } else {
        const previous = this.withoutAbandoned(seen)
        const preparing = preparation(request, previous)
        if (preparing) await preparing
        const next = this.draftOver(previous, request, plan, attemptId, seen.now)
        if (!next) break
        if (next.kind !== 'draft') return { fence: seen.fence, ...next }
        draft = next
      }

      try {
        if (draft.saveChunks) await draft.saveChunks()
        const result = await records.claim(draft.record, seen, deadline - runtime.now())
        seen = result
        // A claim that comes back late is given up, because by now it may have been settled and claimed anew.
        if (result.written && result.record && runtime.now() < deadline)
          return { kind: 'claimed', record: result.record, fence: result.fence, sentAt }
      } catch (error) {
        if (error instanceof UnreadableRecordError) throw error
        // A stopped store has written nothing, so there is nothing to withdraw.
        if (error instanceof StoreStoppedError && failedOver.length === 0) return { kind: 'unavailable' }
        failedOver.push(seen.record?.revision)
        if (runtime.now() < deadline) await sleep(runtime, 20 * failedOver.length)
      }
    }
    if (draft) this.abandon(draft.record, attemptId, failedOver)
    return { kind: 'unavailable', fence: seen.fence }
  }

  private readUnlessDown(id: KeyId): Promise<Seen> {
    return this.parts.records.read(id).catch((error) => {
      if (error instanceof UnreadableRecordError) throw error
      return ASSUMED_ABSENT
    })
  }

  /** The claim to write in place of `previous`, or why there is none. Undefined while this process takes no work. */
  private draftOver(
    previous: KeyRecord | undefined,
    request: WorkRequest,
    plan: Plan,
    attemptId: string,
    now: number,
  ): Draft | Unclaimed | undefined {
    const { runtime, backlog } = this.parts
    const { tenant, key, fingerprint, rules, labels, methodAndPath, unique, observed, defined } = request
    const sameRequest = previous !== undefined && isSameRequest(request, previous)
    const obstacle =
      previous &&
      obstacleTo(previous, plan, { fingerprint, sameRequest, sameService: this.service.owns(previous) }, now)

    if (previous && obstacle && !joins(request, previous, obstacle)) return { kind: obstacle, record: previous }
    if (previous && isOpen(previous) && request.mayContinue === false) return { kind: 'running', record: previous }
    if (isBackground(request) && !(previous && isDue(previous, now))) return { kind: 'unavailable' }
    // A route has made its own checks before it takes a free key, so only a route does that.
    if (defined?.isHandedOver && !(previous && mayBeHandedOver(previous, defined))) return { kind: 'unavailable' }
    if (request.mayClaim === false || (this.isClosed && !observed) || backlog.size >= LONGEST_BACKLOG) return undefined
    if (previous && obstacle) return { kind: 'draft', record: join(previous, plan.terms, attemptId, now) }

    const { terms, effect, definition } = plan
    const service = this.service.name
    const wanted = {
      tenant,
      key,
      service,
      fingerprint,
      rules,
      labels,
      methodAndPath,
      unique,
      terms,
      effect,
      definition,
    }
    const operationId =
      observed?.operationId ??
      (sameRequest && hasStartedOver(previous)
        ? operationIdAfter(previous.operationId)
        : (defined?.operationId ?? runtime.uuid()))
    const record = claim(previous, wanted, sameRequest, { attemptId, operationId }, now)
    if (!defined) return { kind: 'draft', record }
    return this.withInput(
      isBackground(request) ? takeTurn(record, now) : asItem(record, defined),
      previous,
      defined.input,
    )
  }

  /** A defined operation keeps its input in its record. */
  private withInput(record: KeyRecord, previous: KeyRecord | undefined, given: Uint8Array | undefined): Draft {
    const { payloads } = this.parts
    if (previous?.input && previous.operationId !== record.operationId) {
      // An input is sealed for one operation id, which a start-over changes.
      return { kind: 'draft', record: { ...record, input: payloads.reseal(previous, record, INPUT, previous.input) } }
    }
    if (record.input || !given) return { kind: 'draft', record }
    const { payload, saveChunks } = payloads.seal(record, INPUT, given)
    return { kind: 'draft', record: { ...record, input: payload }, saveChunks }
  }

  /** Withdraws a claim that may have been written, and fences one that is still on its way. */
  private abandon(draft: KeyRecord, attemptId: string, failedOver: readonly (number | undefined)[]): void {
    const { records, backlog, events } = this.parts
    const undo = (seen: Snapshot): KeyRecord | undefined => {
      // Any row stops a late insert, and any new revision stops a late swap.
      const record = seen.record ? current(seen) : redate(draft, seen.now)
      const withdrawn = record && (seen.record ? withdraw : discard)(record, attemptId, seen.now)
      return withdrawn ?? (failedOver.includes(seen.record?.revision) ? (record ?? seen.record) : undefined)
    }
    this.abandoned.add(attemptId)
    void backlog
      .add(async () => records.update(await records.read(draft), undo))
      .then((result) => {
        this.abandoned.delete(attemptId)
        reportContradiction(events, result?.record, attemptId)
      })
  }

  /** A retry need not wait for the backlog to withdraw what this process knows never ran. */
  private withoutAbandoned(seen: Snapshot): KeyRecord | undefined {
    const record = current(seen)
    if (!record?.attempt || !this.abandoned.has(record.attempt.id)) return record
    const withdrawn = withdraw(record, record.attempt.id, seen.now)
    // Only a write closes a key.
    return withdrawn && withdrawn.state !== 'cancelled' ? withdrawn : record
  }
}

/** A large input is written before its claim, which would be in vain if the key is taken. */
function mustReadFirst({ mayClaim, defined }: WorkRequest): boolean {
  return mayClaim === false || (defined?.input !== undefined && isLargeInput(defined.input))
}

/** In observe mode a duplicate runs, so its claim joins the attempts that are in its way. */
function joins({ observed }: WorkRequest, record: KeyRecord, obstacle: Obstacle): boolean {
  return observed !== undefined && obstacle === record.state && mayJoin(record, observed.isRejection)
}

function mayBeHandedOver(record: KeyRecord, { takesOver }: Defined): boolean {
  return takesOver === undefined ? isOpen(record) && record.definition !== undefined : isRunBy(record, takesOver)
}

function asItem(record: KeyRecord, { batch }: Defined): KeyRecord {
  if (!batch) return record
  const lostRun = batch.lostRun && { ...batch.lostRun, cleared: [] }
  return { ...(joinBatch(record, { key: batch.key, id: batch.id }) ?? record), lostRun }
}

function isBackground({ defined }: WorkRequest): boolean {
  return defined !== undefined && defined.input === undefined
}

/** A draft of a new key has no dates of its own until the store has written it. */
function redate(draft: KeyRecord, now: number): KeyRecord {
  const attempt = draft.attempt && { ...draft.attempt, startedAt: now }
  return { ...draft, attempt, claimedAt: now, expiresAt: now + draft.expiresAt - draft.claimedAt }
}
