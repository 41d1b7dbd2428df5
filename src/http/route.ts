import { operationIdIn } from '../engine/claiming/decider.js'
import type { WorkRequest } from '../engine/claiming/request.js'
import type { Engine } from '../engine/engine.js'
import { type Finding, kindOf, messageOf } from '../engine/events.js'
import { isStorableName, type KeyId } from '../engine/storage/store.js'
import { Work } from '../engine/work/work.js'
import { Answers, type Lookup } from './answer/answers.js'
import { REFUSALS, type Refusal } from './answer/refusals.js'
import { decide, type Hosts, hostsOf } from './claim/claim.js'
import type { Observation, Observer } from './claim/observer.js'
import { Exchange } from './exchange.js'
import { type Memory, Room } from './memory/memory.js'
import { type Arrival, type Examined, Examiner, type Flaw, type Labeller } from './parse/parse.js'
import type { Modes, RoutePolicy } from './policy.js'
import type { Profile } from './profiles.js'
import { type Reporter, reportedRoute } from './report/reporter.js'
import type { Subject } from './report/sheet.js'
import { type Caller, type GuardedRequest, tenantNameOf } from './request.js'
import type { StoredResponse } from './response.js'
import { Pass, Run } from './run/run.js'

export type { Labeller, Pace } from './parse/parse.js'
export type { Policy } from './policy.js'
export type { BodyReading, GuardedRequest } from './request.js'

/** The work runs and its response is reported, or it runs untouched, or here is the answer. */
export type Begun<Client = unknown> = Run<Client> | Pass<Client> | StoredResponse

/** What the routes of one guard share. */
export interface RouteParts<Client> {
  readonly engine: Engine<Client>
  readonly memory: Memory
  readonly observer: Observer
  readonly reporter: Reporter
  readonly lookup: Lookup | undefined
}

/** The first half of the one HTTP flow, which every adapter and the gateway call. `Run` is the second. */
export class Route<Client = unknown> {
  readonly profile: Profile
  readonly modes: Modes
  private readonly examiner: Examiner
  private readonly answers: Answers

  constructor(
    private readonly parts: RouteParts<Client>,
    private readonly policy: RoutePolicy,
  ) {
    const { engine, memory, lookup } = parts
    this.profile = policy.profile
    this.modes = policy.modes
    this.examiner = new Examiner(policy, memory, engine.limits)
    this.answers = new Answers(engine, memory, policy.profile, lookup)
  }

  /** `route` is for metrics and operators: a pattern such as `POST /payouts/:id`, never the caller's own path. */
  async begin(request: GuardedRequest, caller: Caller, route: string, labels?: Labeller): Promise<Begun<Client>> {
    const name = tenantNameOf(caller.tenant)
    const mode = request.mode ?? this.modes.of(name, caller.unnamed?.hasFailed ?? false)
    const holder = { name: name ?? '', isStranger: name === undefined || caller.isStranger }
    const hold = request.hold ?? this.parts.memory.budget.holdFor(holder)
    const arrival: Arrival = { request, caller, name, route, mode, hold }
    let keepsHold = false
    try {
      if (mode === 'exempt') return await this.letThrough(arrival)
      if (mode !== 'enforce') this.parts.reporter.count(this.subjectOf(arrival), 'requests')
      if (mode === 'observe') return await this.observe(arrival, labels)

      const examined = await this.examiner.examine(arrival, labels)
      if ('refusal' in examined) return await this.answerFlaw(arrival, examined)
      const { work: wanted, fingerprintAt } = examined
      const exchange = this.exchangeOf(arrival, wanted)
      const cleared = request.beforeClaim ? await this.clear(wanted, request.beforeClaim) : wanted
      if ('status' in cleared) return this.refuse(route, cleared)

      const hosts = hostsOf((header) => request.header(header))
      const decision = await decide(this.parts.engine, hosts, cleared)
      request.keyed = { tenant: wanted.tenant, key: wanted.key, operationId: operationIdIn(decision) }
      if (decision.kind !== 'run') {
        // The answer may need this room.
        hold.release()
        const { insteadOfClaim } = request
        if (insteadOfClaim && decision.kind === 'unavailable') return this.refuse(route, insteadOfClaim, exchange)
        if (decision.kind === 'different-request') this.report(arrival, 'reusedKey', 'refused', wanted.key)
        return await this.answers.toDecision(exchange, decision)
      }
      keepsHold = true
      return this.runOf(arrival, this.workOf(decision.attempt), { exchange, hosts, fingerprintAt })
    } finally {
      if (!keepsHold) hold.release()
    }
  }

  refuse(route: string, refusal: Refusal, id?: KeyId): StoredResponse {
    const { answers } = this
    return refusal === this.parts.memory.busy ? answers.refuseAsBusy(route, id) : answers.refuse(route, refusal, id)
  }

  /** What is asked before a claim may wait for the store too, and the two share one deadline. */
  private async clear(wanted: WorkRequest, ask: () => Promise<Refusal | undefined>): Promise<WorkRequest | Refusal> {
    const { runtime } = this.parts.engine.tools
    const startedAt = runtime.now()
    return (await ask()) ?? { ...wanted, waitedMs: runtime.now() - startedAt }
  }

  private answerFlaw(arrival: Arrival, { refusal, finding, id }: Flaw): Begun<Client> | Promise<Begun<Client>> {
    const { caller, mode, route } = arrival
    if (finding === 'noKey' && mode === 'optional') {
      this.report(arrival, finding, 'let through')
      return this.letThrough(arrival)
    }
    // A refusal that is not the caller's fault tells nothing, and nobody should make writes by failing to log in.
    const isTelling = finding !== 'unrecorded' && (finding !== 'noTenant' || mode !== 'enforce')
    if (isTelling) this.report(arrival, finding, 'refused')
    return finding === 'noTenant' && caller.unnamed ? caller.unnamed.refuse() : this.refuse(route, refusal, id)
  }

  /** Nothing here may refuse the request, or throw. */
  private async observe(arrival: Arrival, labels: Labeller | undefined): Promise<Begun<Client>> {
    const { request, hold } = arrival
    hold.isPatient = false
    const examined = await this.examiner.examine(arrival, labels).catch((error) => {
      // Only our own advice is sure not to quote the request.
      const message = messageOf(error).startsWith('unavez ') ? messageOf(error) : kindOf(error).name
      this.parts.engine.events.fault('observe', message)
      return { finding: 'unrecorded' } as const
    })
    if ('finding' in examined) {
      this.report(arrival, examined.finding, 'let through')
      return this.letThrough(arrival)
    }
    const { work, size } = examined
    const { beforeClaim } = request
    const observation = await this.parts.observer.watch({
      request: work,
      hosts: hostsOf((header) => request.header(header)),
      bytes: size,
      mayClaim: beforeClaim && (async () => (await beforeClaim()) !== REFUSALS.unavailable),
      onFinding: (finding) => this.report(arrival, finding, 'let through', work.key),
    })
    request.keyed = { tenant: work.tenant, key: work.key, operationId: observation.operationId }
    return this.letThrough(arrival, examined, observation)
  }

  /** The work runs unguarded. Its ending is still needed where it is to be recorded, or a transaction waits for it. */
  private async letThrough(arrival: Arrival, examined?: Examined, observation?: Observation): Promise<Begun<Client>> {
    const { engine } = this.parts
    const { terms } = this.policy
    const { tenant = arrival.name ?? '', key = '' } = examined?.work ?? {}
    const { operationId = engine.tools.runtime.uuid(), recorder } = observation ?? {}
    const attempt = engine.unguarded({ tenant, key, operationId }, arrival.route, terms, recorder)
    const work = this.workOf(attempt)
    if (!recorder && !terms.transactional) return new Pass(work.operation)

    try {
      if (terms.transactional) await attempt.beginTransaction()
    } catch {
      // The store is the handler's own database, so with no guard it would fail as well.
      void attempt.withdraw()
      return this.refuse(arrival.route, REFUSALS.unavailable)
    }
    attempt.startTimer()
    return this.runOf(arrival, work, {
      exchange: this.exchangeOf(arrival, { tenant, key }),
      hosts: hostsOf((header) => arrival.request.header(header)),
      fingerprintAt: examined?.fingerprintAt ?? (() => ''),
    })
  }

  private workOf(attempt: Work<Client>['attempt']): Work<Client> {
    return new Work(attempt, this.parts.engine.events, this.policy.classifyError)
  }

  private exchangeOf({ request, route, hold }: Arrival, { tenant, key }: KeyId): Exchange {
    return new Exchange(tenant, key, route, hold.holder, request.res, (header) => request.header(header))
  }

  private runOf(
    { request, hold }: Arrival,
    work: Work<Client>,
    { exchange, hosts, fingerprintAt }: Pick<Examined, 'fingerprintAt'> & { exchange: Exchange; hosts: Hosts },
  ): Run<Client> {
    const { engine, memory } = this.parts
    const room = new Room(memory, hold.holder, hold, request.res)
    const origin = { exchange, url: request.url, hosts, fingerprintAt, responseLimit: engine.limits.responseBytes }
    return new Run(work, this.policy, this.answers, room, origin)
  }

  private report(arrival: Arrival, finding: Finding, fate: 'refused' | 'let through', key?: string): void {
    const { engine, reporter } = this.parts
    const subject = this.subjectOf(arrival)
    reporter.count(subject, finding)
    if (key !== undefined) reporter.list(subject, finding, key)
    if (fate === 'refused') reporter.count(subject, 'refused')
    else engine.events.emit({ type: 'let-through', route: arrival.route, finding })
  }

  private subjectOf({ name, route, request }: Arrival): Subject {
    return {
      service: this.parts.engine.service.name,
      tenant: name !== undefined && isStorableName(name) ? name : null,
      route: reportedRoute(route, request.url),
    }
  }
}
