import { hash } from 'node:crypto'
import type { IncomingMessage } from 'node:http'
import type { Holder } from '../engine/semaphore.js'
import { isJson, sourceAt, textOf } from '../fingerprint/json-text.js'
import type { Guard } from '../http/guard.js'
import type { Mode } from '../http/policy.js'
import type { Profile } from '../http/profiles.js'
import type { Caller } from '../http/request.js'
import type { StoredResponse } from '../http/response.js'
import type { Begun, GuardedRequest, Labeller, Route } from '../http/route.js'
import { Run } from '../http/run/run.js'
import type { AccessLog } from './access-log.js'
import type { Upload } from './bodies.js'
import { Acquaintances, labelsIn } from './bodies.js'
import type { HeaderMap } from './headers.js'
import { answerKeyState, KEY_STATE_ROUTE, keyAskedFor } from './key-state.js'
import type { Breakers } from './outages.js'
import { GATEWAY_REFUSALS } from './refusals.js'
import { overrideOf, type Rule } from './router.js'
import type { Settings } from './settings.js'
import type { Identified } from './tenants/identify.js'
import type { Refused, Visit } from './tenants/identity.js'
import { type Markers, markersFor } from './tenants/markers.js'
import type { Turns } from './tenants/turns.js'

/** A request that has come to the gateway. `headers` are those that the upstream will get. */
export interface Incoming {
  readonly req: IncomingMessage
  readonly url: string
  readonly headers: HeaderMap
  readonly upload: Upload
}

interface AdmissionParts {
  readonly guard: Guard
  readonly turns: Turns
  readonly settings: Settings
  readonly breakers: Breakers
  readonly accessLog: AccessLog | undefined
  identify(visit: Visit): Promise<Identified>
}

/** Names a request's sender, and hands the request to the guard. */
export class Admission {
  private readonly acquaintances = new Acquaintances()
  private readonly markers: Markers | undefined

  constructor(private readonly parts: AdmissionParts) {
    this.markers = markersFor(parts.settings, parts.guard.engine)
  }

  /** Either the request may go upstream, or here is its answer. `usual` is the mode of its route. */
  async begin(incoming: Incoming, { name, route, labels, speller }: Rule, usual: Mode): Promise<Begun> {
    const { req, url, headers, upload } = incoming
    const identified = await this.identifySender(incoming, usual !== 'observe')
    const caller = 'refusal' in identified ? unnamed(route, name, identified) : this.callerOf(identified.caller)
    const tenant = caller.unnamed ? undefined : `${caller.tenant}`
    const mode = route.modes.of(tenant, caller.unnamed?.hasFailed ?? false, usual)
    if (caller.unnamed && mode === 'enforce') return caller.unnamed.refuse()
    if ('caller' in identified && mode !== 'observe') Object.assign(headers, identified.forUpstream)

    const holder = tenant === undefined ? this.holderAt(headers) : { name: tenant, isStranger: caller.isStranger }
    if (!upload.passTo(holder) && mode !== 'observe') return route.refuse(name, this.parts.guard.memory.busy)

    const target = { path: url, headers }
    const mayClaim = mode === 'observe' || (await this.parts.breakers.of(target).mayClaim(holder.name, target))
    let fence: number | undefined
    const override = overrideOf(req)
    let method = override ? `${req.method} ${JSON.stringify(override)}` : (req.method ?? '')
    // An override is one more spelling of its route.
    if (speller && override && name.startsWith(`${override} `)) method = override
    const request: GuardedRequest = {
      method,
      url,
      speller,
      header: (header) => req.headers[header]?.toString(),
      body: () => upload.read(holder, mode !== 'observe'),
      res: upload.res,
      hold: upload.hold,
      insteadOfClaim: mayClaim ? undefined : GATEWAY_REFUSALS.down,
      mode,
      beforeClaim: () => this.parts.turns.take(),
      afterClaim: (claim) => {
        fence = claim.fence
        return this.markers?.afterClaim(claim, request.header)
      },
    }
    const labeller: Labeller | undefined =
      labels &&
      ((body, pace) => pace(labelsIn(body, req.headers['content-type'], labels, this.parts.guard.limits.jsonDepth)))
    const run = await route.begin(request, caller, name, labeller)
    this.parts.accessLog?.note(upload.res, request.keyed ?? { tenant })
    if (!(run instanceof Run && run.isGuarded)) return run

    // A gateway with other names for the tenants may have taken over, and run this key already.
    const refusal = await this.parts.turns.confirm(fence)
    if (!refusal) return run
    await run.cancel()
    return route.refuse(name, refusal)
  }

  /** Tells the caller the state of one of its keys. */
  async keyState(incoming: Incoming, route: Route): Promise<StoredResponse> {
    const key = keyAskedFor(incoming.req, incoming.url)
    if (typeof key !== 'string') return route.refuse(KEY_STATE_ROUTE, key)
    const identified = await this.identifySender(incoming, true)
    if ('refusal' in identified) return answerTo(route, KEY_STATE_ROUTE, identified)
    // A gateway that has been superseded does not know the names that new keys are under.
    const { turns, guard } = this.parts
    const early = await turns.take()
    if (early) return route.refuse(KEY_STATE_ROUTE, early)
    const [refusal, answer] = await Promise.all([
      turns.confirm(undefined),
      answerKeyState(guard, route.profile, incoming.req, identified.caller, key),
    ])
    return refusal ? route.refuse(KEY_STATE_ROUTE, refusal) : answer
  }

  /** The upstream has answered this tenant with a success. */
  noteAccepted(tenant: string): void {
    if (this.parts.settings.tenant.kind === 'api-key') this.acquaintances.add(tenant)
  }

  private async identifySender({ req, url, headers, upload }: Incoming, waitsForRoom: boolean): Promise<Identified> {
    const { busy } = this.parts.guard.memory
    const body: Visit['body'] = () => upload.read(this.holderAt(headers), waitsForRoom)
    const identified = await this.parts.identify({ req, url, headers, busy, body })
    if ('caller' in identified && this.parts.settings.tenant.kind === 'forward-auth') {
      this.acquaintances.add(addressOf(headers))
    }
    return identified
  }

  private callerOf(caller: Caller): Caller {
    const isStranger = this.parts.settings.tenant.kind === 'api-key' && !this.acquaintances.has(`${caller.tenant}`)
    return isStranger ? { ...caller, isStranger } : caller
  }

  /** Forward-auth needs the body to name its sender, who until then is known only by its address. */
  private holderAt(headers: HeaderMap): Holder {
    const name = addressOf(headers)
    return { name, isStranger: !this.acquaintances.has(name) }
  }
}

function unnamed(route: Route, name: string, refused: Refused): Caller {
  const { status } = refused.refusal
  const hasFailed = status >= 500 || status === 429
  return { tenant: undefined, unnamed: { hasFailed, refuse: () => answerTo(route, name, refused) } }
}

function answerTo(route: Route, name: string, { refusal, relayed }: Refused): StoredResponse {
  const own = route.refuse(name, refusal)
  return relayed && suits(route.profile, relayed) ? relayed : own
}

/** A caller can put anything at the start of this header, so it is hashed to a fixed size. */
function addressOf(headers: HeaderMap): string {
  return `address ${hash('sha256', `${headers['x-forwarded-for']}`, 'base64url')}`
}

/** Stripe's SDK takes any JSON without an `error` object for a success. */
function suits({ errorFormat }: Profile, { body }: StoredResponse): boolean {
  if (errorFormat !== 'stripe') return body.length > 0
  const text = textOf(body) ?? ''
  return isJson(text) && sourceAt(text, '/error')?.startsWith('{') === true
}
