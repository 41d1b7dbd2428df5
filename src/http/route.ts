/** The one HTTP flow, which every adapter and the gateway call: parse, claim, run, save, send. */
import { operationIdIn } from '../engine/claiming/decider.js'
import type { WorkRequest } from '../engine/claiming/request.js'
import type { Attempt } from '../engine/running/attempt.js'
import type { KeyId } from '../engine/storage/store.js'
import { Work } from '../engine/work/work.js'
import type { KeyRecord } from '../model/record.js'
import { answerInstead, answerToDecision, answerToFlaw, marksOf } from './answer/answers.js'
import { REFUSALS, type Refusal } from './answer/refusals.js'
import type { Observation, Observer } from './claim/observer.js'
import { claimOtherKey, mayHaveOtherKey } from './claim/redirects.js'
import { Exchange, type RouteParts, refuse } from './exchange.js'
import { type Labeller, parse, parseLeniently } from './parse.js'
import type { Modes } from './policy.js'
import type { Profile } from './profiles.js'
import type { Caller, GuardedRequest } from './request.js'
import type { StoredResponse } from './response.js'
import { deliverProgress } from './run/hand-over.js'
import { endingOf, gatherEvidence, judge, receptionOf } from './run/outcome.js'
import { Pass, Run } from './run/run.js'

export type { Labeller } from './parse.js'
export type { BodyReading, GuardedRequest } from './request.js'

/** The work runs and its response is reported, or it runs untouched, or here is the answer. */
export type Begun<Client = unknown> = Run<Client> | Pass<Client> | StoredResponse

export class Route<Client = unknown> {
  readonly profile: Profile
  readonly modes: Modes

  constructor(
    private readonly parts: RouteParts<Client>,
    private readonly observer: Observer,
  ) {
    this.profile = parts.policy.profile
    this.modes = parts.policy.modes
  }

  /** `route` is for metrics and operators: a pattern such as `POST /payouts/:id`, never the caller's own path. */
  async begin(request: GuardedRequest, caller: Caller, route: string, labels?: Labeller): Promise<Begun<Client>> {
    const { engine, policy } = this.parts
    const exchange = new Exchange(this.parts, request, caller, route)
    const { mode } = exchange
    let attempt: Attempt<Client> | undefined
    let observation: Observation | undefined
    try {
      // 1. Parse: find the tenant, the key and the fingerprint.
      if (mode === 'observe' || mode === 'optional') exchange.count('requests')
      const parsed = mode !== 'exempt' && (await (mode === 'observe' ? parseLeniently : parse)(exchange, labels))

      // 2. Claim the key. Only a request that gets no attempt here, and no answer either, runs unguarded.
      if (parsed && 'finding' in parsed) {
        const runsAnyway = mode === 'observe' || (mode === 'optional' && parsed.finding === 'noKey')
        if (!runsAnyway) return answerToFlaw(exchange, parsed)
        exchange.report(parsed.finding, 'let through')
      } else if (parsed && mode === 'observe') {
        observation = await this.observer.watch(exchange, parsed)
        request.keyed = { tenant: parsed.tenant, key: parsed.key, operationId: observation.operationId }
      } else if (parsed) {
        const wanted = request.beforeClaim ? await this.askBeforeClaim(parsed, request.beforeClaim) : parsed
        if ('status' in wanted) return this.refuse(route, wanted)
        let decision = await engine.decide(wanted)
        if (mayHaveOtherKey(engine, decision)) decision = await claimOtherKey(engine, exchange.hosts, wanted, decision)
        request.keyed = { tenant: wanted.tenant, key: wanted.key, operationId: operationIdIn(decision) }
        if (decision.kind === 'run') attempt = decision.attempt
        else if (decision.kind === 'handed-over') attempt = this.visit(exchange, decision.record)
        else return answerToDecision(exchange, decision)
      }
    } finally {
      if (!attempt) exchange.room.releaseRequest()
    }

    // 3. Run: the adapter calls the handler. Unguarded work is followed only for a record, or for its transaction.
    attempt ??= this.unguarded(exchange, observation)
    const work = new Work(attempt, engine.events, policy.classifyError)
    if (!attempt.isGuarded) {
      if (!observation?.recorder && !policy.terms.transactional) return new Pass(work.operation)
      if (policy.terms.transactional && !(await beginsTransaction(attempt)))
        return this.refuse(route, REFUSALS.unavailable)
      attempt.startTimer()
    }
    return new Run(exchange, work, async (response, author) => {
      // 4. Save what the handler's response says of the work.
      if (work.attempt.isHandedOver) return deliverProgress(exchange, work, response, author)
      const gathering = gatherEvidence(exchange, work, response, author)
      const judgement = judge(exchange, work, response, author, gathering && (await gathering))
      const ending = endingOf(exchange, work, response, judgement)
      const conclusion = await work.attempt.finish(ending, receptionOf(response.status, judgement))

      // 5. Send that response, or another if it must not go out as the result.
      const instead =
        conclusion.withheld &&
        (await answerInstead(exchange, work.attempt, conclusion, response.status, judgement.thrown?.error))
      return instead ? { instead } : { headers: marksOf(work.attempt, judgement, conclusion) }
    })
  }

  refuse(route: string, refusal: Refusal, id?: KeyId): StoredResponse {
    return refuse(this.parts, route, refusal, id)
  }

  /** What is asked before a claim may wait for the store too, and the two share one deadline. */
  private async askBeforeClaim(
    wanted: WorkRequest,
    ask: () => Promise<Refusal | undefined>,
  ): Promise<WorkRequest | Refusal> {
    const { runtime } = this.parts.engine.tools
    const startedAt = runtime.now()
    return (await ask()) ?? { ...wanted, waitedMs: runtime.now() - startedAt }
  }

  /** A retry of a key that was handed over claims nothing. Its handler can only ask the operation again. */
  private visit({ route }: Exchange, { tenant, key, operationId, fingerprint }: KeyRecord): Attempt<Client> {
    const { engine, policy } = this.parts
    const attempt = engine.unguarded({ tenant, key, operationId }, route, policy.terms)
    attempt.visited = fingerprint
    attempt.handOver()
    return attempt
  }

  private unguarded({ id, tenantName, route }: Exchange, observation: Observation | undefined): Attempt<Client> {
    const { engine, policy } = this.parts
    const { tenant = tenantName ?? '', key = '' } = id ?? {}
    const operationId = observation?.operationId ?? engine.tools.runtime.uuid()
    return engine.unguarded({ tenant, key, operationId }, route, policy.terms, observation?.recorder)
  }
}

/** The store is the handler's own database here, so if this fails, the work would fail with no guard as well. */
async function beginsTransaction(attempt: Attempt): Promise<boolean> {
  try {
    await attempt.beginTransaction()
    return true
  } catch {
    void attempt.withdraw()
    return false
  }
}
