import { type Duration, toMilliseconds } from '../core/duration.js'
import { checkTransactional, type Decision, type Engine } from '../core/engine/engine.js'
import { type LabelsInput, toLabels } from '../core/key-info.js'
import type { KeyId } from '../core/storage/store.js'
import { compileIgnored, NestingError } from '../fingerprint/canonical.js'
import { type Body, type Comparison, fingerprintRequest } from '../fingerprint/request.js'
import { parseKey } from './key.js'
import { type Profile, type ProfileName, resolveProfile } from './profiles.js'
import { REFUSALS, type Refusal, renderRefusal } from './refusals.js'
import { replayOf } from './replay.js'
import type { StoredResponse } from './response.js'
import { type Classify, HELD, Run } from './run.js'
import { type Caller, tenantOf } from './tenant.js'

/** Set on the guard for all its routes, or on one route. */
export interface Policy {
  /** Default `ietf`. */
  readonly profile?: ProfileName | Profile | undefined
  readonly retention?: Duration | undefined
  /** Fields that change between retries, in the body or the query: names, or JSON pointers. */
  readonly ignore?: readonly string[] | undefined
  readonly classify?: Classify | undefined
  /** Request headers that choose an account, such as `host`. They join the profile's own. */
  readonly tenantHeaders?: readonly string[] | undefined
  /** For a handler whose only effect is what it writes through `operation.transaction`. */
  readonly transaction?: boolean | undefined
}

export type BodyReading = Body | 'too-large' | 'incomplete'

/** A request, as an adapter translates it. */
export interface GuardedRequest {
  readonly method: string
  /** The path and the query. */
  readonly url: string
  /** By lower-case name. Repeated values are joined by ", ". */
  header(name: string): string | undefined
  /** Called only once the tenant and the key are in order. */
  body(limit: number): BodyReading | Promise<BodyReading>
}

export type Labeller = (body: Body) => LabelsInput | undefined | Promise<LabelsInput | undefined>

/** The one HTTP flow, which every adapter and the gateway call. */
export class Route<Client = unknown> {
  readonly profile: Profile
  private readonly keyHeader: string
  private readonly accountHeaders: readonly string[]
  private readonly comparison: Comparison
  private readonly retentionMs: number
  private readonly transactional: boolean

  constructor(
    private readonly engine: Engine<Client>,
    private readonly policy: Policy,
  ) {
    const { settings } = engine.context
    this.profile = resolveProfile(policy.profile ?? 'ietf')
    this.keyHeader = this.profile.header.toLowerCase()
    const accountHeaders = [...(this.profile.tenantHeaders ?? []), ...(policy.tenantHeaders ?? [])]
    this.accountHeaders = [...new Set(accountHeaders.map((name) => name.toLowerCase()))].sort()
    this.comparison = { maxDepth: settings.limits.jsonDepth, ignored: compileIgnored(policy.ignore ?? []) }
    this.retentionMs = toMilliseconds('retention', policy.retention ?? settings.retentionMs)
    this.transactional = checkTransactional(engine.context, policy.transaction)
  }

  /**
   * Either the work may run, or here is the answer. `route` is for metrics and operators: a pattern such as
   * `POST /payouts/:id`, never the caller's own path.
   */
  async begin(
    request: GuardedRequest,
    caller: Caller,
    route: string,
    labels?: Labeller,
  ): Promise<Run<Client> | StoredResponse> {
    const { profile, engine } = this
    const { requestBytes, jsonDepth } = engine.context.settings.limits
    const header = (name: string): string | undefined => request.header(name)

    const tenant = tenantOf(caller.tenant, this.accountHeaders, header)
    if (tenant === undefined) return this.refuse(route, REFUSALS.noTenant)
    const spelledKey = header(this.keyHeader)
    if (spelledKey === undefined) return this.refuse(route, REFUSALS.keyRequired(profile))
    const key = parseKey(profile, spelledKey)
    if (key === undefined) return this.refuse(route, REFUSALS.keyInvalid(profile))
    const id = { tenant, key }

    const body = Number(header('content-length')) > requestBytes ? 'too-large' : await request.body(requestBytes)
    if (body === 'incomplete') return this.refuse(route, REFUSALS.incomplete, id)
    if (body === 'too-large' || (body instanceof Uint8Array && body.length > requestBytes)) {
      return this.refuse(route, REFUSALS.tooLarge(requestBytes), id)
    }
    let fingerprint: string
    try {
      const hashed = { method: request.method, url: request.url, contentType: header('content-type'), body }
      fingerprint = fingerprintRequest(hashed, this.comparison)
    } catch (error) {
      if (error instanceof NestingError) return this.refuse(route, REFUSALS.tooDeep(jsonDepth), id)
      throw error
    }

    const decision = await engine.decide({
      tenant,
      key,
      fingerprint,
      route,
      labels: toLabels(labels && (await labels(body))),
      wait: profile.waits,
      retentionMs: this.retentionMs,
      transactional: this.transactional,
    })
    if (decision.kind === 'run') return new Run(decision.attempt, engine.context, profile, this.policy.classify)
    return this.answer(route, decision, id)
  }

  refuse(route: string, refusal: Refusal, id?: KeyId): StoredResponse {
    this.engine.context.events.emit({ type: 'answered', route, answer: refusal.code, id })
    return renderRefusal(this.profile, refusal)
  }

  private answer(route: string, decision: Exclude<Decision<Client>, { kind: 'run' }>, id: KeyId): StoredResponse {
    const { events, settings } = this.engine.context
    const stored = this.storedAnswer(decision)
    const response = stored
      ? replayOf(this.profile, stored, settings.limits.responseBytes)
      : this.refuse(route, REFUSALS[decision.kind], id)
    if (stored) events.emit({ type: 'answered', route, answer: 'replayed', id })
    return decision.kind === 'unknown' ? { ...response, headers: { ...response.headers, ...HELD } } : response
  }

  private storedAnswer(decision: Decision<Client>): StoredResponse | undefined {
    if (decision.kind === 'completed') return decision.response
    if (decision.kind !== 'unknown') return undefined
    return decision.lookedUp ?? (this.profile.replaysErrors ? decision.savedError : undefined)
  }
}
