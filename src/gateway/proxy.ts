import type { IncomingMessage, ServerResponse } from 'node:http'
import { type Dispatcher, Pool } from 'undici'
import { type Logger, messageOf } from '../core/events.js'
import { isJson, sourceAt, textOf } from '../fingerprint/json-text.js'
import type { Guard } from '../http/guard.js'
import type { Profile } from '../http/profiles.js'
import { type Refusal, renderRefusal } from '../http/refusals.js'
import type { StoredResponse } from '../http/response.js'
import { Run } from '../http/run.js'
import { askForBody, Bodies, BusyError } from './bodies.js'
import { GuardedCall } from './guarded-call.js'
import { forwarder } from './headers.js'
import { originForm } from './paths.js'
import { GATEWAY_REFUSALS } from './refusals.js'
import { hasBody, Relay } from './relay.js'
import { labelsIn, overrideOf, Router, type Rule } from './router.js'
import type { Settings } from './settings.js'
import { type Identify, identifier } from './tenants/identify.js'

/** Takes each request to the upstream, through the guard or past it. */
export class ReverseProxy {
  private readonly router: Router
  private readonly pool: Pool
  private readonly prefix: string
  private readonly bodies: Bodies
  private readonly identify: Identify
  private readonly forwarded: ReturnType<typeof forwarder>

  constructor(
    guard: Guard,
    private readonly settings: Settings,
    private readonly logger: Logger,
  ) {
    this.router = new Router(guard, settings)
    this.prefix = settings.upstream.pathname.replace(/\/$/, '')
    this.bodies = new Bodies(settings.maxBuffered, guard.limits.requestBytes, settings.requestTimeout)
    this.identify = identifier(settings, logger)
    this.forwarded = forwarder(settings)
    this.pool = new Pool(settings.upstream.origin, {
      // If the upstream closed an idle connection as we wrote to it, the key would be left unknown.
      keepAliveTimeout: 1000,
      keepAliveMaxTimeout: 1000,
      // A guarded call has the attempt's timeout. Any other lasts while its caller waits.
      headersTimeout: 0,
      bodyTimeout: 0,
    })
  }

  get profile(): Profile {
    return this.router.fallback.profile
  }

  handle(req: IncomingMessage, res: ServerResponse, upgrade?: string): void {
    // One request's fault must not end the process, which would leave every running key unknown.
    const fail = (error: Error): void => {
      this.logger.error({ cause: error.name }, 'gateway fault')
      res.destroy()
    }
    try {
      this.route(req, res, upgrade)?.catch(fail)
    } catch (error) {
      fail(error as Error)
    }
  }

  private route(req: IncomingMessage, res: ServerResponse, upgrade: string | undefined): Promise<void> | void {
    const url = originForm(req.url ?? '')
    if (!url.startsWith('/')) return send(req, res, renderRefusal(this.profile, GATEWAY_REFUSALS.malformed))
    const rule = this.router.ruleFor(req, url)
    if (rule) return this.guard(req, res, url, rule)
    askForBody(req, res)
    const options = {
      path: this.prefix + url,
      method: req.method ?? '',
      headers: this.forwarded(req),
      body: hasBody(req) ? req : null,
      upgrade: upgrade ?? null,
    }
    this.pool.dispatch(options, new Relay(res, this.refuser(req, res, this.profile)))
  }

  close(): Promise<void> {
    return this.pool.destroy()
  }

  private async guard(
    req: IncomingMessage,
    res: ServerResponse,
    url: string,
    { name, route, labels }: Rule,
  ): Promise<void> {
    const { method = '' } = req
    const body = this.bodies.of(req, res)
    const headers = this.forwarded(req)
    let step: Run | StoredResponse
    try {
      const identity = await this.identify({ req, url, headers, body: body.read })
      if ('refusal' in identity) {
        const own = route.refuse(name, identity.refusal)
        step = identity.relayed && suits(route.profile, identity.relayed) ? identity.relayed : own
      } else {
        Object.assign(headers, identity.forUpstream)
        const override = overrideOf(req)
        const request = {
          method: override ? `${method} ${JSON.stringify(override)}` : method,
          url,
          header: (header: string) => req.headers[header]?.toString(),
          body: body.read,
        }
        step = await route.begin(
          request,
          { tenant: identity.tenant },
          name,
          labels && ((read) => labelsIn(read, req.headers['content-type'], labels)),
        )
      }
    } catch (error) {
      if (!(error instanceof BusyError))
        this.logger.error({ route: name, cause: (error as Error).name }, 'gateway fault')
      step = route.refuse(name, error instanceof BusyError ? GATEWAY_REFUSALS.busy : GATEWAY_REFUSALS.fault)
    }
    if (!(step instanceof Run)) {
      body.free()
      return send(req, res, step)
    }
    headers['idempotency-operation-id'] = step.operation.id
    // Undici may send an idempotent request again by itself.
    const options: Dispatcher.DispatchOptions = {
      path: this.prefix + url,
      method,
      headers,
      body: (await body.read()) as Buffer,
      idempotent: false,
    }
    this.pool.dispatch(
      options,
      new GuardedCall(step, res, this.settings.grace, this.refuser(req, res, route.profile), body.free),
    )
  }

  private refuser(
    req: IncomingMessage,
    res: ServerResponse,
    profile: Profile,
  ): (refusal: Refusal, cause?: Error) => void {
    return (refusal, cause) => {
      if (cause) this.logger.warn({ code: refusal.code, cause: messageOf(cause) }, 'the upstream failed')
      send(req, res, renderRefusal(profile, refusal))
    }
  }
}

/** Stripe's SDK takes any JSON without an `error` object for a success. */
function suits({ errorFormat }: Profile, { body }: StoredResponse): boolean {
  if (errorFormat !== 'stripe') return body.length > 0
  const text = textOf(body) ?? ''
  return isJson(text) && sourceAt(text, '/error')?.startsWith('{') === true
}

function send(req: IncomingMessage, res: ServerResponse, { status, headers, body }: StoredResponse): void {
  res.writeHead(status, status === 204 ? headers : { ...headers, 'content-length': body.length }).end(body)
  if (req.complete) return
  // Closing at once could reset the connection before the caller has read the answer.
  const { socket } = res
  req.resume()
  setTimeout(() => req.complete || socket?.destroy(), 2000).unref()
}
