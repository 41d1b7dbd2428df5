import { current, type Plan } from '../model/claims.js'
import { isDue, queueOf } from '../model/follow-up.js'
import type { KeyRecord, Snapshot, Terms } from '../model/record.js'
import { giveUpSignals } from '../model/waits.js'
import { Alarms } from './background/alarms.js'
import { askHook, type Reconcile, Reconciler } from './background/reconciler.js'
import { Resumer } from './background/resumer.js'
import { type RunDueOptions, type RunDueResult, Sweeper } from './background/sweeper.js'
import { Decider, type Decision, traceClaim } from './claiming/decider.js'
import { Namings } from './claiming/namings.js'
import type { AliasesUnder, Defined, WorkRequest, WorkTerms } from './claiming/request.js'
import { Service } from './claiming/service.js'
import type { StatusIn } from './claiming/unique.js'
import type { Events } from './events.js'
import { type FoundKey, findKey } from './find.js'
import { createParts, type Parts } from './parts.js'
import { Attempt, type Recorder } from './running/attempt.js'
import { within } from './runtime.js'
import type { EngineOptions, Settings } from './settings.js'
import type { Payloads } from './storage/payloads.js'
import type { KeyId } from './storage/store.js'
import { startSpan } from './tracing.js'

interface EngineSetup {
  readonly kind: Terms['kind']
  readonly reconcile: Reconcile | undefined
  /** The namings that every request looks under anyway, so that they need no note. */
  readonly usualNamings: readonly string[]
  readonly statusIn?: StatusIn | undefined
}

/** One service's engine: what the flows ask of the state machine, and its background work. */
export class Engine<Client = unknown> {
  readonly service: Service
  readonly namings: Namings
  readonly payloads: Payloads
  readonly alarms: Alarms
  private readonly parts: Parts<Client>
  private readonly decider: Decider<Client>
  private readonly sweeper: Sweeper
  private readonly reconciler: Reconciler | undefined
  private readonly ownsStore: boolean
  private closed: Promise<void> | undefined

  constructor(setup: EngineSetup, options: EngineOptions<Client>) {
    if (setup.reconcile && options.name === undefined) {
      throw new TypeError(
        `reconcile needs a name, so that it is never asked about another service's keys. To keep the keys that you have, write name: '${setup.kind}'`,
      )
    }
    this.service = new Service(setup.kind, options)
    this.parts = createParts(options)
    this.ownsStore = typeof options.store === 'function'
    this.payloads = this.parts.payloads
    this.namings = new Namings(this.parts.records, this.service)
    this.sweeper = new Sweeper(this.parts)
    this.alarms = new Alarms(this.sweeper)
    this.reconciler = setup.reconcile && new Reconciler(this.parts, this.service, this.sweeper, setup.reconcile)
    this.decider = new Decider(this.parts, this.service, this.namings, this.sweeper, {
      ...setup,
      reconcilerQueue: this.reconciler?.queue,
    })
  }

  get events(): Events {
    return this.parts.events
  }

  get limits(): Settings['limits'] {
    return this.parts.settings.limits
  }

  get hasReconciler(): boolean {
    return this.reconciler !== undefined
  }

  get hasTransactions(): boolean {
    return this.parts.records.hasTransactions
  }

  /** For what the flows keep in the store beside their attempts. */
  get tools(): Pick<Parts<Client>, 'settings' | 'runtime' | 'events' | 'records' | 'payloads'> {
    return this.parts
  }

  /** What is under way in this process. All are zero once it is quiet. */
  get load(): { readonly attempts: number; readonly waiters: number; readonly unsaved: number } {
    const { busy, waiters } = this.decider
    return { attempts: busy, waiters: waiters.size, unsaved: this.parts.backlog.size }
  }

  decide(request: WorkRequest, known?: Snapshot): Promise<Decision<Client>> {
    const span = startSpan('unavez claim')
    const deciding = this.decider.decide(request, known)
    return span ? traceClaim(span, request, deciding) : deciding
  }

  /** An attempt for work that runs whatever its key says. */
  unguarded(
    id: KeyId & { readonly operationId: string },
    route: string,
    terms: WorkTerms,
    recorder?: Recorder,
  ): Attempt<Client> {
    return Attempt.unguarded(this.parts, id, this.decider.planFor({ route, terms }).terms, recorder)
  }

  /** The terms and the effect that a claim of this work would have. */
  planFor(work: Pick<WorkRequest, 'route' | 'terms' | 'defined'>): Plan {
    return this.decider.planFor(work)
  }

  /** The key as it stands. Undefined if there is none. Rejects if the store fails. */
  peek(id: KeyId): Promise<KeyRecord | undefined> {
    return this.parts.records.read(id).then(current)
  }

  /** The record that answers this key's request. It is another key's if that holds the request's unique value. */
  async answering(record: KeyRecord): Promise<KeyRecord> {
    const original = await this.decider.values.originalOf(record)
    return (original && current(original.seen)) ?? record
  }

  /** Calls the user's `lookup`, within its time. */
  lookUp<Answer>(record: KeyRecord, ask: () => Promise<Answer>): Promise<Answer | undefined> {
    return askHook(this.parts, 'lookup', record, ask)
  }

  /** From now on, `run` gets an attempt on each key of this defined operation that is due. */
  resumeInBackground(
    definition: Omit<Defined, 'input'>,
    terms: WorkTerms,
    concurrency: number,
    aliasesOf: (record: KeyRecord) => AliasesUnder,
    run: (attempt: Attempt<Client>) => Promise<unknown>,
  ): Resumer<Client> {
    const { records, settings } = this.parts
    const [route, defined] = [definition.name, { ...definition, input: undefined }]
    const queues = this.service.queuesOf(defined)
    const claim = async (id: KeyId): Promise<Attempt<Client> | undefined> => {
      const seen = await records.read(id)
      const record = current(seen)
      if (!record || !isDue(record, seen.now) || !queues.includes(queueOf(record))) return undefined
      if (record.state === 'released') {
        await records.update(seen, (latest) => latest.record && giveUpSignals(latest.record, latest.now))
        return undefined
      }
      const { tenant, key, fingerprint, rules, labels } = record
      const aliasesUnder = aliasesOf(record)
      const request = { tenant, key, fingerprint, rules, aliasesUnder, labels, route, wait: false, terms, defined }
      const decision = await this.decide(request, seen)
      if (decision.kind === 'unavailable') throw new Error('The store took no claim')
      return decision.kind === 'run' ? decision.attempt : undefined
    }
    return new Resumer(this.sweeper, settings.sweepIntervalMs, { queues, mostForATenant: concurrency, claim, run })
  }

  find(id: string): Promise<FoundKey | undefined> {
    return findKey(this.parts.records, this.service, id)
  }

  runDue(options: RunDueOptions): Promise<RunDueResult> {
    return this.sweeper.runDue(options)
  }

  /** Every naming that this service has used, but for the usual ones. Rejects if the store fails. */
  async allNamings(): Promise<readonly string[]> {
    return (await this.namings.at(undefined)).namings
  }

  /** Refuses new work, and resolves when the running attempts have ended or timed out. `lastWrites` follows those. */
  close(lastWrites?: () => Promise<void>): Promise<void> {
    this.closed ??= this.drain(lastWrites)
    return this.closed
  }

  private async drain(lastWrites: (() => Promise<void>) | undefined): Promise<void> {
    const { runtime, settings, backlog, events, records } = this.parts
    const idle = this.decider.close()
    const swept = this.sweeper.stop()
    await idle
    if (lastWrites) await lastWrites()
    await within(runtime, settings.leaseMs, 'The store', backlog.drained()).catch(() =>
      events.fault('shutdown', `${backlog.size} writes could not be saved; their keys will read as unknown`),
    )
    backlog.stop()
    await swept
    if (this.ownsStore) await records.close()
  }
}
