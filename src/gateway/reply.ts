import type { IncomingHttpHeaders, IncomingMessage, ServerResponse } from 'node:http'
import { type Logger, messageOf } from '../core/events.js'
import type { Profile } from '../http/profiles.js'
import { type Refusal, renderRefusal } from '../http/refusals.js'
import type { StoredResponse } from '../http/response.js'
import type { Cors } from './cors.js'
import { endToEnd, type HeaderMap } from './headers.js'
import { relocated } from './locations.js'
import { keyHeaderOf } from './router.js'
import type { Upstream } from './upstream.js'

/** What every reply shares. */
export interface ReplyParts {
  readonly upstream: Upstream
  readonly cors: Cors
  readonly logger: Logger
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
  headersFrom(status: number, headers: IncomingHttpHeaders): HeaderMap {
    const { req, parts } = this
    if (req.method === 'OPTIONS') parts.cors.notePreflight(req, this.url, status, headers)
    return relocated(endToEnd(headers), req, parts.upstream)
  }

  refuse(refusal: Refusal, cause?: Error): void {
    if (cause) this.parts.logger.warn({ code: refusal.code, cause: messageOf(cause) }, 'the upstream failed')
    this.send(renderRefusal(this.profile, refusal)).catch((error) => this.abandon(error))
  }

  /** Sends a replay or a refusal. */
  async send({ status, headers: given, body }: StoredResponse): Promise<void> {
    const { req, res, parts } = this
    // A response that 0.1.0 stored, or that a verdict gave, may still name the upstream.
    const located = relocated(given, req, parts.upstream)
    const headers = await parts.cors.applyTo(located, req, this.url, keyHeaderOf(this.profile))
    res.writeHead(status, status === 204 ? headers : { ...headers, 'content-length': body.length }).end(body)
    if (req.complete) return
    // Closing at once could reset the connection before the caller has read the answer.
    const { socket } = res
    req.resume()
    setTimeout(() => req.complete || socket?.destroy(), 2000).unref()
  }

  /** One request's fault must not end the process, which would leave every running key unknown. */
  abandon(error: Error): void {
    this.parts.logger.error({ cause: error.name }, 'gateway fault')
    this.res.destroy()
  }
}
