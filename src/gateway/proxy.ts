import type { IncomingMessage, ServerResponse } from 'node:http'
import type { Logger } from '../core/events.js'
import { isJson, sourceAt, textOf } from '../fingerprint/json-text.js'
import type { Guard } from '../http/guard.js'
import type { Profile } from '../http/profiles.js'
import type { StoredResponse } from '../http/response.js'
import type { Labeller } from '../http/route.js'
import { Run } from '../http/run.js'
import { askForBody, Bodies, BusyError } from './bodies.js'
import { Cors } from './cors.js'
import { GuardedCall } from './guarded-call.js'
import { forwarder } from './headers.js'
import { originForm } from './paths.js'
import { GATEWAY_REFUSALS } from './refusals.js'
import { hasBody, Relay } from './relay.js'
import { Reply, type ReplyParts } from './reply.js'
import { labelsIn, overrideOf, Router, type Rule } from './router.js'
import type { Settings } from './settings.js'
import { identifier } from './tenants/identify.js'
import type { Visit } from './tenants/identity.js'
import type { Turns } from './tenants/turns.js'
import { Upstream } from './upstream.js'

/** Takes each request to the upstream, through the guard or past it. */
export class ReverseProxy {
  private readonly router: Router
  private readonly upstream: Upstream
  private readonly bodies: Bodies
  private readonly identify: ReturnType<typeof identifier>
  private readonly forwarded: ReturnType<typeof forwarder>
  private readonly replyParts: ReplyParts

  constructor(
    guard: Guard,
    private readonly turns: Turns,
    settings: Settings,
    private readonly logger: Logger,
  ) {
    this.router = new Router(guard, settings)
    this.upstream = new Upstream(settings.upstream)
    this.bodies = new Bodies(settings.maxBuffered, guard.limits.requestBytes, settings.requestTimeout)
    this.identify = identifier(settings, this.upstream, this.router.keyHeaders, logger)
    this.forwarded = forwarder(settings)
    this.replyParts = { upstream: this.upstream, cors: new Cors(this.upstream, this.forwarded), logger }
  }

  get profile(): Profile {
    return this.router.fallback.profile
  }

  handle(req: IncomingMessage, res: ServerResponse, upgrade?: string): void {
    const url = originForm(req.url ?? '')
    let reply = new Reply(this.replyParts, req, res, url, this.profile)
    try {
      if (!url.startsWith('/')) return reply.refuse(GATEWAY_REFUSALS.malformed)
      const rule = this.router.ruleFor(req, url)
      if (!rule) return this.passThrough(req, url, reply, upgrade)
      reply = new Reply(this.replyParts, req, res, url, rule.route.profile)
      this.guard(req, url, reply, rule).catch((error) => reply.abandon(error))
    } catch (error) {
      reply.abandon(error as Error)
    }
  }

  close(): Promise<void> {
    return this.upstream.close()
  }

  private passThrough(req: IncomingMessage, url: string, reply: Reply, upgrade: string | undefined): void {
    askForBody(req, reply.res)
    const options = {
      path: url,
      method: req.method ?? '',
      headers: this.forwarded(req),
      body: hasBody(req) ? req : null,
      upgrade: upgrade ?? null,
    }
    this.upstream.dispatch(options, new Relay(reply))
  }

  private async guard(req: IncomingMessage, url: string, reply: Reply, rule: Rule): Promise<void> {
    const body = this.bodies.of(req, reply.res)
    const headers = this.forwarded(req)
    const run = await this.begin({ req, url, headers, body: body.read }, rule).catch((error: Error) => {
      if (error instanceof BusyError) return rule.route.refuse(rule.name, GATEWAY_REFUSALS.busy)
      this.logger.error({ route: rule.name, cause: error.name }, 'gateway fault')
      return rule.route.refuse(rule.name, GATEWAY_REFUSALS.fault)
    })
    if (!(run instanceof Run)) {
      body.free()
      return reply.send(run)
    }
    headers['idempotency-operation-id'] = run.operation.id
    const options = {
      path: url,
      method: req.method ?? '',
      headers,
      body: (await body.read()) as Buffer,
      // Undici may send an idempotent request again by itself.
      idempotent: false,
    }
    this.upstream.dispatch(options, new GuardedCall(run, reply, rule.graceMs, body.free))
  }

  /** Either the request may go upstream, or here is its answer. */
  private async begin(visit: Visit, { name, route, labels }: Rule): Promise<Run | StoredResponse> {
    const { req, url } = visit
    const identified = await this.identify(visit)
    if ('refusal' in identified) {
      const own = route.refuse(name, identified.refusal)
      return identified.relayed && suits(route.profile, identified.relayed) ? identified.relayed : own
    }
    Object.assign(visit.headers, identified.forUpstream)

    const turn = await this.turns.take()
    if ('refusal' in turn) return route.refuse(name, turn.refusal)

    const override = overrideOf(req)
    const request = {
      method: override ? `${req.method} ${JSON.stringify(override)}` : (req.method ?? ''),
      url,
      header: (header: string) => req.headers[header]?.toString(),
      body: visit.body,
    }
    const labeller: Labeller | undefined = labels && ((body) => labelsIn(body, req.headers['content-type'], labels))
    const run = await route.begin(request, identified.caller, name, labeller)
    if (!(run instanceof Run)) return run

    // The body and the claim may have taken so long that a gateway with other tenants' names has missed this key.
    const refusal = await this.turns.confirm(turn)
    if (!refusal) return run
    await run.cancel()
    return route.refuse(name, refusal)
  }
}

/** Stripe's SDK takes any JSON without an `error` object for a success. */
function suits({ errorFormat }: Profile, { body }: StoredResponse): boolean {
  if (errorFormat !== 'stripe') return body.length > 0
  const text = textOf(body) ?? ''
  return isJson(text) && sourceAt(text, '/error')?.startsWith('{') === true
}
