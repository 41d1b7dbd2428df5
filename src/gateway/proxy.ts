import type { IncomingMessage, ServerResponse } from 'node:http'
import type { Logger } from '../engine/events.js'
import type { Guard } from '../http/guard.js'
import { chunkPacer } from '../http/memory/collector.js'
import type { Mode } from '../http/policy.js'
import type { Profile } from '../http/profiles.js'
import { Pass, Run } from '../http/run/run.js'
import type { AccessLog } from './access-log.js'
import { Admission, type Incoming } from './admission.js'
import { askForBody, Upload } from './bodies.js'
import type { Report } from './breaker.js'
import { Cors, isOwnPath, isPreflight } from './cors.js'
import { forwarder } from './headers.js'
import { asksForKeyState, KEY_STATE_ROUTE } from './key-state.js'
import { Breakers } from './outages.js'
import { RecordingRelay } from './recording-relay.js'
import { GATEWAY_REFUSALS } from './refusals.js'
import { hasBody, Relay } from './relay.js'
import { Reply, type ReplyParts } from './reply.js'
import { originForm, Router, type Rule } from './router.js'
import type { Settings } from './settings.js'
import { identifier } from './tenants/identify.js'
import type { Turns } from './tenants/turns.js'
import { Upstream } from './upstream.js'

/** Takes each request to the upstream, through the guard or past it. */
export class ReverseProxy {
  private readonly router: Router
  private readonly upstream: Upstream
  private readonly breakers: Breakers
  private readonly admission: Admission
  /** The guarded requests whose answers may still come. */
  private readonly calls = new Set<Promise<unknown>>()
  private readonly forwarded: ReturnType<typeof forwarder>
  private readonly replyParts: ReplyParts

  constructor(
    private readonly guard: Guard,
    turns: Turns,
    private readonly settings: Settings,
    private readonly logger: Logger,
    private readonly accessLog: AccessLog | undefined,
  ) {
    this.router = new Router(guard, settings)
    this.upstream = new Upstream(settings.upstream, settings.upstreamKeepAlive)
    const identify = identifier(settings, this.upstream, this.router.keyHeaders, logger)
    this.breakers = new Breakers(this.upstream, settings, guard, logger)
    this.admission = new Admission({ guard, turns, settings, identify, breakers: this.breakers, accessLog })
    this.forwarded = forwarder(settings)
    const cors = new Cors(this.upstream, this.forwarded, settings.corsOrigins, this.router)
    this.replyParts = { upstream: this.upstream, cors, logger, accessLog }
  }

  get profile(): Profile {
    return this.router.fallback.profile
  }

  handle(req: IncomingMessage, res: ServerResponse, upgrade?: string): void {
    const url = originForm(req.url ?? '')
    this.accessLog?.open(req, res)
    if (req.headers['transfer-encoding']) req.prependListener('data', chunkPacer(req))
    let reply = new Reply(this.replyParts, req, res, url, this.profile)
    try {
      if (!url.startsWith('/')) return reply.refuse(GATEWAY_REFUSALS.malformed)
      if (isPreflight(req) && isOwnPath(url))
        return void reply.answerOwnPreflight().catch((error) => reply.abandon(error))
      if (asksForKeyState(req, url))
        return void this.tellKeyState(req, url, reply).catch((error) => reply.abandon(error))
      const mode = this.router.modeFor(req, url)
      const rule = mode === 'exempt' ? undefined : this.router.ruleFor(req, url)
      if (!rule) return this.passThrough(req, url, reply, upgrade)
      reply = new Reply(this.replyParts, req, res, url, rule.route.profile)
      const deciding = this.passGuarded(req, url, reply, rule, mode).catch((error) => reply.abandon(error))
      this.accessLog?.waitFor(res, deciding)
    } catch (error) {
      reply.abandon(error as Error)
    }
  }

  /** Resolves when no answer can still come. One that follows a 504 completes its key, within the grace period. */
  async lateAnswers(): Promise<void> {
    if (this.calls.size > 0) this.logger.info({ requests: this.calls.size }, 'waiting for the upstream to answer')
    await Promise.all(this.calls)
  }

  close(): Promise<void> {
    this.breakers.close()
    return this.upstream.close()
  }

  private passThrough(req: IncomingMessage, url: string, reply: Reply, upgrade: string | undefined): void {
    this.accessLog?.note(reply.res, { answer: 'passed' })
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

  private async passGuarded(req: IncomingMessage, url: string, reply: Reply, rule: Rule, mode: Mode): Promise<void> {
    this.accessLog?.note(reply.res, { route: rule.name })
    const mayRunAnyway = mode !== 'enforce' || rule.route.modes.hasTenants
    const incoming = this.incoming(req, url, reply, mayRunAnyway)
    const { headers, upload } = incoming
    const run = await this.admission.begin(incoming, rule, mode).catch((error: Error) => {
      this.logger.error({ route: rule.name, cause: error.name }, 'gateway fault')
      return rule.route.refuse(rule.name, GATEWAY_REFUSALS.fault)
    })
    if (run instanceof Pass) {
      this.accessLog?.note(reply.res, { answer: 'passed' })
      return this.passUnguarded(incoming, new Relay(reply))
    }
    if (!(run instanceof Run)) {
      upload.drop()
      return reply.send(run)
    }
    if (run.isObserved) {
      this.accessLog?.note(reply.res, { answer: 'observed' })
      return this.passUnguarded(incoming, this.record(run, reply, rule, upload.tenant))
    }
    headers['idempotency-operation-id'] = run.operation.id
    const outgoing = { method: req.method ?? '', path: url, headers, body: await upload.take() }
    // The upstream may have gone down while the key was being claimed.
    const report = await this.breakers.of(outgoing).pass(upload.tenant, outgoing)
    if (!report) {
      await run.cancel()
      return reply.send(rule.route.refuse(rule.name, GATEWAY_REFUSALS.down))
    }
    this.accessLog?.note(reply.res, { answer: 'ran' })
    this.upstream.send(outgoing, this.record(run, reply, rule, upload.tenant, report))
  }

  /** Sends a request as `passThrough` does, though some of its body may have been read. */
  private async passUnguarded({ req, url, headers, upload }: Incoming, relay: Relay): Promise<void> {
    const body = hasBody(req) ? await upload.takeAsItIs() : null
    this.upstream.dispatch({ path: url, method: req.method ?? '', headers, body }, relay)
  }

  private async tellKeyState(req: IncomingMessage, url: string, reply: Reply): Promise<void> {
    this.accessLog?.note(reply.res, { route: KEY_STATE_ROUTE })
    const incoming = this.incoming(req, url, reply, false)
    const answer = await this.admission.keyState(incoming, this.router.fallback).finally(() => incoming.upload.drop())
    return reply.send({ ...answer, headers: { ...answer.headers, 'cache-control': 'no-store' } })
  }

  private incoming(req: IncomingMessage, url: string, reply: Reply, mayRunAnyway: boolean): Incoming {
    const upload = new Upload(req, reply.res, this.guard, this.settings.requestTimeout, mayRunAnyway)
    return { req, url, headers: this.forwarded(req), upload }
  }

  private record(run: Run, reply: Reply, rule: Rule, tenant: string, report?: Report): Relay {
    const relay = new RecordingRelay(run, reply, rule.graceMs, report)
    this.calls.add(relay.ended)
    void relay.ended.then((status = 500) => {
      this.calls.delete(relay.ended)
      if (status < 300) this.admission.noteAccepted(tenant)
    })
    return relay
  }
}
