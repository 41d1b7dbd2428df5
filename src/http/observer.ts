import type { WorkRequest } from '../engine/claiming/request.js'
import type { Engine } from '../engine/engine.js'
import type { Finding } from '../engine/events.js'
import type { Recorder } from '../engine/running/attempt.js'
import { sleep, within } from '../engine/runtime.js'
import { nameOf } from '../engine/storage/store.js'
import { asObserved, claimObserved, type ObservedClaim } from './observed-claim.js'
import type { Hosts } from './redirects.js'
import { nextTurn } from './turns.js'

/** How long a request waits for its claim, and again for its outcome to be saved. */
const PATIENCE_MS = 250
const RETRY_MS = 500

/** The requests and responses that the store has yet to take may fill this much. */
const MOST_WAITING_BYTES = 128 * 1024 * 1024
/** Besides its body. In the gateway, 15 KiB of heap were measured for each. */
const BYTES_OF_A_REQUEST = 16 * 1024

const UNRECORDED: ObservedClaim = { finding: 'unrecorded' }

/** A request with a good key, in observe mode. */
interface Sighting {
  readonly request: WorkRequest
  readonly hosts: Hosts
  /** The size of its body. */
  readonly bytes: number
  /** Asked before each try to claim. False while the store is not available. */
  readonly mayClaim: (() => Promise<boolean>) | undefined
  onFinding(finding: Finding): void
}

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

  async watch(sighting: Sighting): Promise<Observation> {
    const ownId = this.engine.tools.runtime.uuid()
    const claiming = this.track(this.claim(sighting, ownId))
    const early = await this.patiently(claiming)
    const claimed = early?.attempt?.claimed
    return {
      // A duplicate has an id of its own, so that it does what it would have done with no guard.
      operationId: claimed && !claimed.attempt?.continues ? claimed.operationId : ownId,
      recorder: early && !early.attempt ? undefined : this.recorderFor(nameOf(sighting.request), claiming),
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

  private async claim(sighting: Sighting, operationId: string): Promise<ObservedClaim> {
    const bytes = sighting.bytes + BYTES_OF_A_REQUEST
    let claim = UNRECORDED
    if (this.hasRoomFor(bytes)) {
      this.waitingBytes += bytes
      await this.saves.get(nameOf(sighting.request))
      claim = await this.claimWhenPossible(sighting, asObserved(this.engine, sighting.request, operationId))
      this.waitingBytes -= bytes
    }
    if (claim.finding) sighting.onFinding(claim.finding)
    return claim
  }

  private async claimWhenPossible({ hosts, mayClaim }: Sighting, request: WorkRequest): Promise<ObservedClaim> {
    const tryOnce = async (): Promise<ObservedClaim | undefined> => {
      const isOpen = (await mayClaim?.()) ?? true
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
      await nextTurn()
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
