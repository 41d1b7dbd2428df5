import type { Decision, Engine } from '../core/engine/engine.js'
import type { WorkRequest } from '../core/engine/request.js'
import { type LabelsInput, toLabels } from '../core/labels.js'
import type { Rules } from '../core/model/record.js'
import type { KeyId } from '../core/storage/store.js'
import { NestingError } from '../fingerprint/canonical.js'
import { hasSameFields, ignoredUnder } from '../fingerprint/ignored.js'
import { type Body, fingerprinter, fingerprintRequest } from '../fingerprint/request.js'
import { accountOf, aliasesOf, type HeaderOf, storedTenant } from '../work/naming.js'
import { Work } from '../work/work.js'
import { Answers, type Lookup } from './answers.js'
import { codingsIn, decode } from './codings.js'
import { parseKey } from './key.js'
import type { RoutePolicy } from './policy.js'
import type { Profile } from './profiles.js'
import { keyAfterRedirects } from './redirects.js'
import { REFUSALS, type Refusal } from './refusals.js'
import type { StoredResponse } from './response.js'
import { Run } from './run.js'
import { type Caller, tenantNameOf } from './tenant.js'

export type { Policy } from './policy.js'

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

/** The first half of the one HTTP flow, which every adapter and the gateway call. `Run` is the second. */
export class Route<Client = unknown> {
  readonly profile: Profile
  private readonly keyHeader: string
  private readonly rules: Rules
  private readonly answers: Answers

  constructor(
    private readonly engine: Engine<Client>,
    private readonly policy: RoutePolicy,
    lookup: Lookup | undefined,
  ) {
    this.profile = policy.profile
    this.keyHeader = policy.profile.header.toLowerCase()
    this.rules = { naming: policy.naming, ignore: policy.ignore }
    this.answers = new Answers(engine, policy.profile, lookup)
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
    const { profile, engine, policy } = this
    const { requestBytes, jsonDepth } = engine.limits
    const header: HeaderOf = (name) => request.header(name)

    const name = tenantNameOf(caller.tenant)
    const tenant = name === undefined ? undefined : storedTenant(name, policy.naming, header)
    if (name === undefined || tenant === undefined) return this.refuse(route, REFUSALS.noTenant)
    const spelledKey = header(this.keyHeader)
    if (spelledKey === undefined) return this.refuse(route, REFUSALS.keyRequired(profile))
    const key = parseKey(profile, spelledKey)
    if (key === undefined) return this.refuse(route, REFUSALS.keyInvalid(profile))
    const exchange = { tenant, key, route, acceptEncoding: header('accept-encoding') }

    const sent = Number(header('content-length')) > requestBytes ? 'too-large' : await request.body(requestBytes)
    if (sent === 'incomplete') return this.refuse(route, REFUSALS.incomplete, exchange)
    const codings = codingsIn(header('content-encoding'))
    // A body that does not decode is compared as it came. A parser before the guard may have decoded it already.
    const body =
      (codings.length > 0 && sent instanceof Uint8Array && (await decode(sent, codings, requestBytes))) || sent
    if (sent === 'too-large' || body === 'too-large' || (sent instanceof Uint8Array && sent.length > requestBytes)) {
      return this.refuse(route, REFUSALS.tooLarge(requestBytes), exchange)
    }

    const hashed = { method: request.method, url: request.url, contentType: header('content-type'), body }
    let fingerprintAt: (url: string) => string
    try {
      fingerprintAt = fingerprinter(hashed, { maxDepth: jsonDepth, ignored: policy.ignored })
    } catch (error) {
      if (error instanceof NestingError) return this.refuse(route, REFUSALS.tooDeep(jsonDepth), exchange)
      throw error
    }
    const tenants = [name, ...(caller.formerTenants ?? []).flatMap((former) => tenantNameOf(former) ?? [])]

    const decision = await this.decide({
      tenant,
      key,
      fingerprint: fingerprintAt(request.url),
      rules: this.rules,
      // Version 0.1.0, whose records have no rules, hashed a compressed body as it came.
      fingerprintsUnder: (rules) => this.fingerprintsUnder(rules, rules ? hashed : { ...hashed, body: sent }),
      aliasesUnder: (namings) => aliasesOf(tenants, policy.naming, [...policy.nearNamings, ...namings], header),
      rotation: caller.identity && {
        isLasting: caller.identity === 'lasting',
        account: accountOf(policy.naming, header),
      },
      route,
      labels: toLabels(labels && (await labels(body))),
      wait: profile.waits,
      terms: policy.terms,
    })
    if (decision.kind !== 'run') return this.answers.toDecision(exchange, decision)
    const work = new Work(decision.attempt, engine.events, policy.classifyError)
    const responseLimit = engine.limits.responseBytes
    return new Run(work, policy, this.answers, { exchange, url: request.url, fingerprintAt, responseLimit })
  }

  refuse(route: string, refusal: Refusal, id?: KeyId): StoredResponse {
    return this.answers.refuse(route, refusal, id)
  }

  private async decide(request: WorkRequest): Promise<Decision<Client>> {
    const { engine } = this
    const decision = await engine.decide(request)
    if (decision.kind !== 'different-request') return decision
    let key: string | undefined
    try {
      key = await keyAfterRedirects(engine, request, decision.record)
    } catch {
      return { kind: 'unavailable' }
    }
    return key === undefined ? decision : engine.decide({ ...request, key })
  }

  private fingerprintsUnder(rules: Rules | undefined, request: Parameters<typeof fingerprintRequest>[0]): string[] {
    const { ignore } = this.policy
    if (hasSameFields(rules, ignore)) return []
    const maxDepth = this.engine.limits.jsonDepth
    try {
      return ignoredUnder(rules, ignore).map((ignored) => fingerprintRequest(request, { maxDepth, ignored }))
    } catch {
      // A field that is ignored today may hold what cannot be compared, and then the stored request had no such field.
      return []
    }
  }
}
