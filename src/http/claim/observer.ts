import type { WorkRequest } from '../../engine/claiming/request.js'
import type { Engine } from '../../engine/engine.js'
import type { Finding } from '../../engine/events.js'
import type { Attempt, Recorder } from '../../engine/running/attempt.js'
import { sleep, within } from '../../engine/runtime.js'
import { nameOf } from '../../engine/storage/store.js'
import { current, noteDuplicate, pin, recordUntrackedRun } from '../../model/claims.js'
import type { KeyRecord } from '../../model/record.js'
import { REFUSALS } from '../answer/refusals.js'
import type { Exchange } from '../exchange.js'
import type { ParsedRequest } from '../parse.js'
import { statusIn } from '../response.js'
import { claimOtherKey, type Hosts, keyOfReuse } from './redirects.js'

/** How long a request waits for its claim, and again for its outcome to be saved. */
const PATIENCE_MS = 250
const RETRY_MS = 500

/** The requests and responses that the store has yet to take may fill this much. */
const MOST_WAITING_BYTES = 128 * 1024 * 1024
/** Besides its body. In the gateway, 15 KiB of heap were measured for each. */
const BYTES_OF_A_REQUEST = 16 * 1024

const UNRECORDED: ObservedClaim = { finding: 'unrecorded' }

export interface Observation {
  readonly operationId: string
  /** Undefined if the work's ending is of no use to the record. */
  readonly recorder: Recorder | undefined
}

/**
 * Records keys without standing in a request's way. While the store answers in time, a claim is written before its work
 * starts, and an outcome before its answer ends. Otherwise both follow when the store is back.
 */
export class Observer {
  private readonly pending = new Set<Promise<unknown>>()
  private waitingBytes = 0
  /** By key, the save of work that has ended. A retry is claimed after it, or it would pass for a duplicate. */
  private readonly saves = new Map<string, Promise<void>>()
  /** How many writes have outlasted a request's patience, and are still under way. */
  private overdue = 0
  private isStoreDown = false
  /** While the store is down, one claim at a time tries it. */
  private trial: Promise<unknown> | undefined
  private isClosed = false

  constructor(private readonly engine: Engine) {}

  async watch(exchange: Exchange, request: ParsedRequest): Promise<Observation> {
    const ownId = this.engine.tools.runtime.uuid()
    const claiming = this.track(this.claim(exchange, request, ownId))
    const early = await this.patiently(claiming)
    const claimed = early?.attempt?.claimed
    return {
      // A duplicate has an id of its own, so that it does what it would have done with no guard.
      operationId: claimed && !claimed.attempt?.continues ? claimed.operationId : ownId,
      recorder: early && !early.attempt ? undefined : this.recorderFor(nameOf(request), claiming),
    }
  }

  /** Gives the writes that are still owed as long as any call to the store gets. After that, none is tried twice. */
  async close(): Promise<void> {
    const { runtime, settings, events } = this.engine.tools
    const drained = async (): Promise<void> => {
      while (this.pending.size > 0) await Promise.all(this.pending)
    }
    if (this.pending.size > 0) {
      await within(runtime, settings.storeTimeoutMs, 'The store', drained()).catch(() =>
        events.fault('shutdown', 'Some requests that ran in observe mode could not be recorded'),
      )
    }
    this.isClosed = true
  }

  private async claim(exchange: Exchange, request: ParsedRequest, operationId: string): Promise<ObservedClaim> {
    const bytes = request.size + BYTES_OF_A_REQUEST
    let claim = UNRECORDED
    if (this.hasRoomFor(bytes)) {
      this.waitingBytes += bytes
      await this.saves.get(nameOf(request))
      claim = await this.claimWhenPossible(exchange, asObserved(this.engine, request, operationId))
      this.waitingBytes -= bytes
    }
    if (claim.finding) exchange.report(claim.finding, 'let through', claim.duplicateOf)
    if (claim.duplicateOf && !claim.attempt) void this.track(this.note(claim.duplicateOf, operationId))
    return claim
  }

  /** No request waits for this, and the report has the run even if the store does not take it. */
  private async note(first: KeyRecord, runId: string): Promise<void> {
    if (!noteDuplicate(first, runId, 0)) return
    await amend(this.engine, first, (record, now) => noteDuplicate(record, runId, now)).catch(() => {})
  }

  private async claimWhenPossible(
    { hosts, request: { beforeClaim } }: Exchange,
    request: WorkRequest,
  ): Promise<ObservedClaim> {
    const tryOnce = async (): Promise<ObservedClaim | undefined> => {
      const isOpen = (await beforeClaim?.()) !== REFUSALS.unavailable
      const claim = isOpen ? await claimObserved(this.engine, hosts, request).catch(() => undefined) : undefined
      this.isStoreDown = claim === undefined
      return claim
    }
    for (;;) {
      while (this.trial) await this.trial
      if (this.isClosed && this.isStoreDown) return UNRECORDED
      const claim = await (this.isStoreDown ? this.asTrial(tryOnce) : tryOnce())
      if (claim) return claim
      // The next trial goes to another claim, in case only this one fails.
      await sleep(this.engine.tools.runtime, 0, true)
    }
  }

  private asTrial<Result>(tryOnce: () => Promise<Result>): Promise<Result> {
    const trial = sleep(this.engine.tools.runtime, RETRY_MS, true)
      .then(tryOnce)
      .finally(() => (this.trial = undefined))
    this.trial = trial
    return trial
  }

  private recorderFor(name: string, claiming: Promise<ObservedClaim>): Recorder {
    return async (given, reception) => {
      const size = given && given.outcome !== 'not-executed' ? (given.payload?.length ?? 0) : 0
      // With no room, the key is still taken, and has no response to replay.
      const hasRoom = this.hasRoomFor(size)
      const ending = given && !hasRoom ? { ...given, payload: undefined } : given
      const bytes = hasRoom ? size : 0
      this.waitingBytes += bytes
      const saved: Promise<void> = claiming
        .then(({ attempt }) => (ending ? attempt?.finish(ending, reception) : attempt?.withdraw()))
        .then(() => {
          this.waitingBytes -= bytes
          if (this.saves.get(name) === saved) this.saves.delete(name)
        })
      this.saves.set(name, saved)
      await this.patiently(this.track(saved))
    }
  }

  private get isBehind(): boolean {
    return this.isStoreDown || this.overdue > 0
  }

  private hasRoomFor(bytes: number): boolean {
    return this.waitingBytes === 0 || this.waitingBytes + bytes <= MOST_WAITING_BYTES
  }

  /** Undefined if the write takes too long. Once one has, no request waits until the store has caught up. */
  private async patiently<Result>(writing: Promise<Result>): Promise<Result | undefined> {
    if (this.isBehind) return undefined
    try {
      return await within(this.engine.tools.runtime, PATIENCE_MS, 'The store', writing)
    } catch {
      this.overdue++
      void writing.then(() => this.overdue--)
      return undefined
    }
  }

  private track<Result>(writing: Promise<Result>): Promise<Result> {
    this.pending.add(writing)
    void writing.then(() => this.pending.delete(writing))
    return writing
  }
}

interface ObservedClaim {
  /** Undefined if no outcome could change the record, as when it has a success already. */
  readonly attempt?: Attempt
  /** What `enforce` would have had against the request. */
  readonly finding: Finding | undefined
  /** The record of the request that this one repeats. */
  readonly duplicateOf?: KeyRecord | undefined
}

/** A request goes round again when it gets a key of its own, or the record changes under it. */
const MOST_ROUNDS = 8

/** The request, as observe mode claims it. Its work may be under way already, under `operationId`. */
function asObserved(engine: Engine, request: WorkRequest, operationId: string): WorkRequest {
  const isRejection = (record: KeyRecord): boolean => {
    const beginning = engine.payloads.beginningOf(record)
    return beginning !== undefined && (statusIn(beginning) ?? 0) >= 400
  }
  return {
    ...request,
    wait: false,
    mayClaim: true,
    terms: { ...request.terms, resumable: false, transactional: false, repeatableMs: 0 },
    observed: { operationId, isRejection },
  }
}

/** One try to record a request, whatever its key holds. Undefined if the store is not available, or it rejects. */
async function claimObserved(engine: Engine, hosts: Hosts, given: WorkRequest): Promise<ObservedClaim | undefined> {
  const keep = (record: KeyRecord, now: number): KeyRecord | undefined => pin(record, given.terms.retentionMs, now)
  let request = given
  let finding: Finding | undefined
  for (let round = 0; round < MOST_ROUNDS; round++) {
    const decision = await claimOtherKey(engine, hosts, request, await engine.decide(request))
    const { kind } = decision
    if (kind === 'run') {
      const { attempt, isTaken } = decision
      const isDuplicate = isTaken || attempt.claimed.attempt?.continues
      return isDuplicate ? { attempt, finding: 'ranTwice', duplicateOf: attempt.claimed } : { attempt, finding }
    }
    if (kind === 'unavailable') return undefined
    if (kind === 'unreadable') break
    if (kind === 'other-service') return { finding: 'reusedKey' }
    if (kind !== 'different-request') {
      if (decision.record && kind !== 'completed') await amend(engine, decision.record, recordUntrackedRun)
      // A stranger's rejection that was too large to store is kept only briefly, and this duplicate may pay.
      if (kind === 'completed' && !decision.record.payload) await amend(engine, decision.record, keep)
      return { finding: 'ranTwice', duplicateOf: decision.record }
    } else {
      const first = await amend(engine, decision.record, keep)
      if (!first?.pinned || first.fingerprint !== decision.record.fingerprint) continue
      request = { ...request, key: await keyOfReuse(request, first), sentKey: given.key }
      finding = 'reusedKey'
    }
  }
  return { finding: 'unrecorded' }
}

async function amend(
  { tools: { records } }: Engine,
  id: KeyRecord,
  change: (record: KeyRecord, now: number) => KeyRecord | undefined,
): Promise<KeyRecord | undefined> {
  const amended = await records.update(await records.read(id), (seen) => {
    const record = current(seen)
    return record && change(record, seen.now)
  })
  return current(amended)
}
