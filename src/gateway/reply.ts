import type { IncomingHttpHeaders, IncomingMessage, ServerResponse } from 'node:http'
import { type Logger, messageOf } from '../engine/events.js'
import { type Refusal, renderRefusal } from '../http/answer/refusals.js'
import { isLoopback } from '../http/listen.js'
import type { Profile } from '../http/profiles.js'
import type { ResponseHeaders, StoredResponse } from '../http/response.js'
import type { AccessLog } from './access-log.js'
import { type Cors, isPreflight } from './cors.js'
import { endToEnd, type HeaderMap } from './headers.js'
import type { Upstream } from './upstream.js'

/** What every reply shares. */
export interface ReplyParts {
  readonly upstream: Upstream
  readonly cors: Cors
  readonly logger: Logger
  readonly accessLog: AccessLog | undefined
}

/** The way back to one caller. Whoever made an answer, this fits its headers to the request at hand. */
export class Reply {
  constructor(
    private readonly parts: ReplyParts,
    private readonly req: IncomingMessage,
    readonly res: ServerResponse,
    private readonly url: string,
    private readonly profile: Profile,
  ) {}

  /** The upstream's headers, as the caller gets them. */
  headersFrom(status: number, given: IncomingHttpHeaders): HeaderMap {
    const { req, parts } = this
    const headers = relocated(endToEnd(given), req, parts.upstream)
    return isPreflight(req) ? parts.cors.relayPreflight(req, this.url, status, headers) : headers
  }

  /** The same, with headers of the gateway's own that a page can read. */
  withAdded(headers: HeaderMap, added: ResponseHeaders): Promise<HeaderMap> {
    return this.parts.cors.exposeOurs({ ...headers, ...added }, this.req, this.url)
  }

  refuse(refusal: Refusal, cause?: Error): void {
    if (cause) this.parts.logger.warn({ code: refusal.code, cause: messageOf(cause) }, 'the upstream failed')
    if (cause && this.standInForUpstream()) return
    this.send(renderRefusal(this.profile, refusal)).catch((error) => this.abandon(error))
  }

  /** Answers a preflight that the upstream could not. False if this is none, or if its origin has no grant. */
  standInForUpstream(): boolean {
    const headers = isPreflight(this.req) ? this.parts.cors.preflightInOutage(this.req, this.url) : undefined
    if (headers) this.sendPreflight(headers)
    return headers !== undefined
  }

  async answerOwnPreflight(): Promise<void> {
    this.sendPreflight(await this.parts.cors.ownPreflight(this.req, this.url))
  }

  /** Sends a replay or a refusal. */
  async send(response: StoredResponse): Promise<void> {
    const { status, body } = response
    const { req, res, parts } = this
    parts.accessLog?.noteOwn(res, response)
    // A response that 0.1.0 stored, or that a verdict gave, may still name the upstream.
    const located = relocated(response.headers, req, parts.upstream)
    const headers = await parts.cors.applyTo(located, req, this.url)
    res.writeHead(status, status === 204 ? headers : { ...headers, 'content-length': body.length }).end(body)
    if (req.complete) return
    // Closing at once could reset the connection before the caller has read the answer.
    const { socket } = res
    req.resume()
    setTimeout(() => req.complete || socket?.destroy(), 2000).unref()
  }

  /** The connection has become a WebSocket, and Node's response hears no more of it. */
  noteUpgrade(status: number): void {
    void this.parts.accessLog?.write(this.res, status, true)
  }

  /** One request's fault must not end the process, which would leave every running key unknown. */
  abandon(error: Error): void {
    this.parts.logger.error({ cause: error.name }, 'gateway fault')
    this.res.destroy()
  }

  private sendPreflight(headers: HeaderMap): void {
    this.parts.accessLog?.note(this.res, { answer: 'gateway' })
    this.res.writeHead(204, headers).end()
  }
}

const LOCATIONS = ['location', 'content-location']

/**
 * Makes the URLs in a response's headers name the gateway, since a caller that followed one to the upstream would pass
 * the guard by. They become paths, which are right whatever proxy or TLS stands in front. Doing it twice changes nothing.
 */
export function relocated(headers: Readonly<HeaderMap>, req: IncomingMessage, upstream: Upstream): HeaderMap {
  let result = headers
  for (const name of LOCATIONS) {
    const value = headers[name]
    if (value === undefined) continue
    const relocate = (location: string): string => atGateway(location, req, upstream)
    result = { ...result, [name]: Array.isArray(value) ? value.map(relocate) : relocate(value) }
  }
  return result
}

function atGateway(location: string, req: IncomingMessage, { url, prefix }: Upstream): string {
  const [, origin, rest = ''] = /^((?:https?:)?\/\/[^/?#]*)?(.*)$/is.exec(location) ?? []
  if (origin === undefined) return rest.startsWith('/') ? withoutPrefix(rest, prefix) : location
  if (!URL.canParse(origin, url.href)) return location

  const target = new URL(origin, url)
  const callersHosts = [req.headers['x-forwarded-host'], req.headers.host].map((host) => `${host}`.toLowerCase())
  if (callersHosts.includes(target.host)) return origin + withoutPrefix(rest, prefix)

  // The scheme is not compared, since an upstream may take it from X-Forwarded-Proto.
  const isUpstreamsName = target.hostname === url.hostname || (isLoopback(target.hostname) && isLoopback(url.hostname))
  // Given the caller's Host, nginx and Apache put their own port after its name.
  const isCallersName = url.port !== '' && callersHosts.some((host) => host.replace(/:\d+$/, '') === target.hostname)
  if (target.port !== url.port || !(isUpstreamsName || isCallersName)) return location
  return withoutPrefix(rooted(rest), prefix)
}

function withoutPrefix(path: string, prefix: string): string {
  const isUnderPrefix = (text: string): boolean =>
    prefix !== '' && text.startsWith(prefix) && /^([/?#]|$)/.test(text.slice(prefix.length))
  const outer = isUnderPrefix(path) ? rooted(path.slice(prefix.length)) : path
  // A leading `/.` changes no path. It keeps `//x` from being read as a host, and a prefix from being cut twice.
  // A browser drops the tabs in a URL.
  return /^\/\t*[/\\]/.test(outer) || isUnderPrefix(outer) ? `/.${outer}` : outer
}

function rooted(path: string): string {
  return path.startsWith('/') ? path : `/${path}`
}
