import type { IncomingHttpHeaders, IncomingMessage, ServerResponse } from 'node:http'
import { type Logger, messageOf } from '../engine/events.js'
import { type Refusal, renderRefusal } from '../http/answer/refusals.js'
import type { Profile } from '../http/profiles.js'
import type { ResponseHeaders, StoredResponse } from '../http/response.js'
import type { AccessLog } from './access-log.js'
import { type Cors, isPreflight } from './cors.js'
import { endToEnd, type HeaderMap } from './headers.js'
import { relocated } from './locations.js'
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
