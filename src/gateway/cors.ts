import { hash } from 'node:crypto'
import type { IncomingHttpHeaders, IncomingMessage } from 'node:http'
import type { HeaderMap } from './headers.js'
import type { Upstream } from './upstream.js'

const ALLOW_ORIGIN = 'access-control-allow-origin'
const ALLOW_CREDENTIALS = 'access-control-allow-credentials'
const EXPOSE = 'access-control-expose-headers'
/** A page needs these to tell a replay, a doubt and a pause. */
const OURS = 'Idempotent-Replayed, Idempotency-Status, Idempotency-Paused, Retry-After'

const PREFLIGHT_TIMEOUT_MS = 1000
/** How long a browser keeps the answer to a preflight by default, and how long Chromium keeps it at most. */
const FRESH_MS = 5000
const KEPT_MS = 2 * 3_600_000
const MOST_KEPT = 1000

/**
 * CORS for the answers that the gateway makes itself: replays and refusals. It has no policy of its own, so a page may
 * read them only if the upstream allows that page's origin.
 */
export class Cors {
  /** What the upstream last granted, by origin and URL, oldest first. */
  private readonly grants = new Map<string, { readonly headers: HeaderMap; readonly at: number }>()

  constructor(
    private readonly upstream: Upstream,
    private readonly forwarded: (req: IncomingMessage) => HeaderMap,
  ) {}

  /** Takes note of the answer to a browser's own preflight, which comes just before its request. */
  notePreflight(req: IncomingMessage, url: string, status: number, headers: IncomingHttpHeaders): void {
    const { origin } = req.headers
    if (origin === undefined || status >= 500) return
    const name = grantName(req, url)
    this.grants.delete(name)
    this.grants.set(name, { headers: status < 300 ? grantTo(origin, headers) : {}, at: performance.now() })
    if (this.grants.size > MOST_KEPT) this.grants.delete(this.grants.keys().next().value as string)
  }

  /** The headers of an answer, with the CORS headers of this request in place of any that were stored. */
  async applyTo(
    headers: Readonly<HeaderMap>,
    req: IncomingMessage,
    url: string,
    keyHeader: string,
  ): Promise<HeaderMap> {
    const { origin } = req.headers
    if (origin === undefined) return (headers[ALLOW_ORIGIN] ?? '*') === '*' ? headers : withoutCors(headers)

    const stored = grantTo(origin, headers)
    const grant = stored[ALLOW_ORIGIN] === origin ? stored : ((await this.ask(req, origin, url, keyHeader)) ?? stored)
    const varied = { ...withoutCors(headers), vary: listOf(headers.vary, 'Origin') }
    if (!grant[ALLOW_ORIGIN]) return varied
    return { ...varied, ...grant, [EXPOSE]: listOf(headers[EXPOSE], grant[EXPOSE], OURS) }
  }

  /** Undefined if the upstream cannot be asked, and has not said lately. */
  private async ask(
    req: IncomingMessage,
    origin: string,
    url: string,
    keyHeader: string,
  ): Promise<HeaderMap | undefined> {
    const grantWithin = (ms: number): HeaderMap | undefined => {
      const grant = this.grants.get(grantName(req, url))
      return grant && performance.now() - grant.at < ms ? grant.headers : undefined
    }
    const fresh = grantWithin(FRESH_MS)
    if (fresh) return fresh

    // A preflight carries no credential.
    const routing = Object.entries(this.forwarded(req)).filter(([name]) => /^(host$|x-forwarded-)/.test(name))
    const question = {
      ...Object.fromEntries(routing),
      origin,
      'access-control-request-method': req.method ?? '',
      'access-control-request-headers': keyHeader,
    }
    try {
      const answer = await this.upstream.ask('OPTIONS', url, question, PREFLIGHT_TIMEOUT_MS)
      this.notePreflight(req, url, answer.statusCode, answer.headers)
      await answer.body.dump()
    } catch {
      // A page most needs to read the answer when the upstream is down, so its last word stands.
    }
    return grantWithin(KEPT_MS)
  }
}

/** A hash, since a URL may be long or hold a credential. */
function grantName({ headers }: IncomingMessage, url: string): string {
  return hash('sha256', JSON.stringify([headers.origin, headers.host, headers['x-forwarded-host'], url]))
}

/** The part of an upstream's headers that lets `origin` read a response. Empty if they do not. */
function grantTo(origin: string, headers: Readonly<IncomingHttpHeaders>): HeaderMap {
  if (headers[ALLOW_ORIGIN] !== origin && headers[ALLOW_ORIGIN] !== '*') return {}
  const given = [ALLOW_ORIGIN, ALLOW_CREDENTIALS, EXPOSE].filter((name) => headers[name] !== undefined)
  return Object.fromEntries(given.map((name) => [name, `${headers[name]}`]))
}

function withoutCors(headers: Readonly<HeaderMap>): HeaderMap {
  return Object.fromEntries(Object.entries(headers).filter(([name]) => !name.startsWith('access-control-')))
}

function listOf(...lists: (string | string[] | undefined)[]): string {
  const items = lists.flatMap((list) => `${list ?? ''}`.split(',')).map((item) => item.trim())
  return [...new Set(items.filter(Boolean))].join(', ')
}
