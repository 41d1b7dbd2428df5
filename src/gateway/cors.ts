import { hash } from 'node:crypto'
import type { IncomingHttpHeaders, IncomingMessage } from 'node:http'
import { BoundedMap } from '../engine/bounded-map.js'
import { type HeaderMap, routingOf } from './headers.js'
import { KEY_STATES } from './key-state.js'
import type { Router } from './router.js'
import type { Upstream } from './upstream.js'

const ALLOW_ORIGIN = 'access-control-allow-origin'
const ALLOW_CREDENTIALS = 'access-control-allow-credentials'
const ALLOW_METHODS = 'access-control-allow-methods'
const ALLOW_HEADERS = 'access-control-allow-headers'
const EXPOSE = 'access-control-expose-headers'

/** How long a browser keeps the answer to a preflight by default, and how long Chromium keeps it at most. */
const FRESH_MS = 5000
const KEPT_MS = 2 * 3_600_000
const MOST_KEPT = 1000

/** The headers that let an origin read a response. Empty for a refusal to let it. */
type Grant = Readonly<HeaderMap>

/** A page needs these to tell a replay, a doubt and a pause, and to know when and how to try again. */
const OURS = 'Idempotent-Replayed, Idempotency-Status, Idempotency-Paused, Retry-After, WWW-Authenticate'
const REQUESTED_METHOD = 'access-control-request-method'
const REQUESTED_HEADERS = 'access-control-request-headers'

const PREFLIGHT_TIMEOUT_MS = 1000

/** For a request that could not be parsed. Its origin is not known, and its refusal tells nothing private. */
export const READABLE_BY_ALL: Grant = { [ALLOW_ORIGIN]: '*' }

export function isPreflight({ method, headers }: IncomingMessage): boolean {
  return method === 'OPTIONS' && headers.origin !== undefined && headers[REQUESTED_METHOD] !== undefined
}

/** The upstream does not know these paths, so the gateway answers their preflights. */
export function isOwnPath(url: string): boolean {
  return url.startsWith(KEY_STATES)
}

/** CORS for what the gateway says itself. A page may read that if its origin is listed, or if the upstream allows it. */
export class Cors {
  private readonly grants = new Grants()

  constructor(
    private readonly upstream: Upstream,
    private readonly forwarded: (req: IncomingMessage) => HeaderMap,
    private readonly listedOrigins: readonly string[],
    private readonly router: Pick<Router, 'keyHeaders' | 'leavesAlone'>,
  ) {}

  /** The upstream's answer to a browser's preflight. It may never have heard of the header that the gateway demands. */
  relayPreflight(req: IncomingMessage, url: string, status: number, headers: HeaderMap): HeaderMap {
    const allowed = itemsOf(headers[ALLOW_HEADERS]).map((name) => name.toLowerCase())
    const requested = itemsOf(req.headers[REQUESTED_HEADERS]).map((name) => name.toLowerCase())
    const missing = requested.filter((name) => this.router.keyHeaders.includes(name) && !allowed.includes(name))
    const mayAdd = missing.length > 0 && status < 300 && grantTo(`${req.headers.origin}`, headers)[ALLOW_ORIGIN]
    const answer =
      mayAdd && !this.router.leavesAlone(req, url)
        ? { ...headers, [ALLOW_HEADERS]: listOf(headers[ALLOW_HEADERS], missing) }
        : headers
    this.grants.note(req, url, status, answer)
    return answer
  }

  /**
   * The headers for a preflight that the upstream could not answer. Without them, a page would not get as far as the 503.
   * A preflight lets a request be sent, so a grant for another URL does not count. Undefined if there is no grant.
   */
  preflightInOutage(req: IncomingMessage, url: string): HeaderMap | undefined {
    if (this.router.leavesAlone(req, url)) return undefined
    const listed = this.listedGrant(req)
    if (listed) return allowing(req, listed, `${req.headers[REQUESTED_METHOD]}`)
    const heard = this.grants.at(req, url, KEPT_MS)
    return heard?.grant[ALLOW_ORIGIN] ? { ...heard.grant, ...heard.allowed, vary: 'Origin' } : undefined
  }

  /** The headers for a preflight of one of the gateway's own paths. */
  async ownPreflight(req: IncomingMessage, url: string): Promise<HeaderMap> {
    const grant = await this.grantFor(req, url)
    return grant?.[ALLOW_ORIGIN] ? allowing(req, grant, 'GET') : { vary: 'Origin' }
  }

  /** The headers of an answer, with the CORS headers of this request in place of any that it has. */
  async applyTo(headers: Readonly<HeaderMap>, req: IncomingMessage, url: string): Promise<HeaderMap> {
    const { origin } = req.headers
    if (origin === undefined) return (headers[ALLOW_ORIGIN] ?? '*') === '*' ? headers : withoutCors(headers)

    const stored = grantTo(origin, headers)
    const heard = stored[ALLOW_ORIGIN] === origin ? stored : await this.grantFor(req, url)
    // A refusal holds nothing of the upstream's, so a grant for another URL is enough for it.
    const isRefusal = headers['idempotent-replayed'] === undefined && headers['cache-control'] === 'no-store'
    return granting(headers, heard ?? (isRefusal ? this.grants.anywhere(req) : undefined) ?? stored)
  }

  /** The upstream's own answer, to which the gateway has added headers that a page must see. */
  async exposeOurs(headers: Readonly<HeaderMap>, req: IncomingMessage, url: string): Promise<HeaderMap> {
    if (req.headers.origin === undefined) return headers
    // An ingress's error page has no CORS headers.
    if (headers[ALLOW_ORIGIN] === undefined) return granting(headers, (await this.grantFor(req, url)) ?? {})
    return { ...headers, [EXPOSE]: listOf(headers[EXPOSE], OURS) }
  }

  private listedGrant({ headers: { origin = '' } }: IncomingMessage): Grant | undefined {
    if (this.listedOrigins.includes(origin)) return { [ALLOW_ORIGIN]: origin, [ALLOW_CREDENTIALS]: 'true' }
    return this.listedOrigins.includes('*') ? READABLE_BY_ALL : undefined
  }

  /** Undefined if the upstream cannot be asked, and has not said lately. */
  private async grantFor(req: IncomingMessage, url: string): Promise<Grant | undefined> {
    const known = this.listedGrant(req) ?? (isOwnPath(url) ? this.grants.anywhere(req) : undefined)
    if (known) return known
    if (!this.grants.at(req, url, FRESH_MS)) await this.ask(req, url)
    // A page most needs to read the answer when the upstream is down, so its last word stands.
    return this.grants.at(req, url, KEPT_MS)?.grant
  }

  private async ask(req: IncomingMessage, url: string): Promise<void> {
    const question = {
      // A preflight carries no credential.
      ...routingOf(this.forwarded(req)),
      origin: `${req.headers.origin}`,
      [REQUESTED_METHOD]: `${req.headers[REQUESTED_METHOD] ?? req.method}`,
    }
    try {
      const answer = await this.upstream.ask('OPTIONS', url, question, PREFLIGHT_TIMEOUT_MS)
      this.grants.note(req, url, answer.statusCode, answer.headers)
      await answer.body.dump()
    } catch {
      // The caller falls back on what the upstream said before.
    }
  }
}

function granting(headers: Readonly<HeaderMap>, grant: Grant): HeaderMap {
  const varied = { ...withoutCors(headers), vary: listOf(headers.vary, 'Origin') }
  if (!grant[ALLOW_ORIGIN]) return varied
  return { ...varied, ...grant, [EXPOSE]: listOf(headers[EXPOSE], grant[EXPOSE], OURS) }
}

function allowing({ headers }: IncomingMessage, grant: Grant, method: string): HeaderMap {
  const requested = headers[REQUESTED_HEADERS]
  return { ...grant, [ALLOW_METHODS]: method, ...(requested && { [ALLOW_HEADERS]: requested }), vary: 'Origin' }
}

function withoutCors(headers: Readonly<HeaderMap>): HeaderMap {
  return Object.fromEntries(Object.entries(headers).filter(([name]) => !name.startsWith('access-control-')))
}

function itemsOf(list: string | string[] | undefined): string[] {
  return `${list ?? ''}`
    .split(',')
    .map((item) => item.trim())
    .filter(Boolean)
}

function listOf(...lists: (string | string[] | undefined)[]): string {
  return [...new Set(lists.flatMap(itemsOf))].join(', ')
}

interface NotedPreflight {
  readonly grant: Grant
  /** The methods and headers that the preflight allowed. */
  readonly allowed: HeaderMap | undefined
  readonly url: string
  readonly at: number
}

/** What the upstream has lately answered to preflights. */
class Grants {
  private readonly byUrl = new BoundedMap<string, NotedPreflight>(MOST_KEPT)
  /** The latest grant to each origin, for any URL that takes a key. */
  private readonly byOrigin = new BoundedMap<string, NotedPreflight>(MOST_KEPT)

  note(req: IncomingMessage, url: string, status: number, headers: IncomingHttpHeaders): void {
    const { origin } = req.headers
    if (origin === undefined || status >= 500) return
    const grant = status < 300 ? grantTo(origin, headers) : {}
    const name = nameOf(req, url)
    // The gateway's own question does not name the headers that a page sends, so a browser's preflight knows better.
    const allowed =
      req.method === 'OPTIONS' ? only(headers, [ALLOW_METHODS, ALLOW_HEADERS]) : this.byUrl.get(name)?.allowed
    const noted = { grant, allowed, url: name, at: performance.now() }
    this.byUrl.set(noted.url, noted)

    const anywhere = nameOf(req, '')
    const method = req.headers['access-control-request-method'] ?? req.method ?? ''
    if (grant[ALLOW_ORIGIN] && /^(POST|PATCH|PUT|DELETE)$/.test(method)) this.byOrigin.set(anywhere, noted)
    else if (!grant[ALLOW_ORIGIN] && this.byOrigin.get(anywhere)?.url === noted.url) this.byOrigin.delete(anywhere)
  }

  /** For this request's origin and URL. Undefined if the upstream has not said within that time. */
  at(req: IncomingMessage, url: string, withinMs: number): NotedPreflight | undefined {
    return ifRecent(this.byUrl.get(nameOf(req, url)), withinMs)
  }

  /** For this request's origin, wherever it was allowed to send a payment. */
  anywhere(req: IncomingMessage): Grant | undefined {
    return ifRecent(this.byOrigin.get(nameOf(req, '')), KEPT_MS)?.grant
  }
}

/** The part of an upstream's headers that lets `origin` read a response. */
function grantTo(origin: string, headers: Readonly<IncomingHttpHeaders>): Grant {
  if (headers[ALLOW_ORIGIN] !== origin && headers[ALLOW_ORIGIN] !== '*') return {}
  return only(headers, [ALLOW_ORIGIN, ALLOW_CREDENTIALS, EXPOSE])
}

function only(headers: Readonly<IncomingHttpHeaders>, names: readonly string[]): HeaderMap {
  const given = names.filter((name) => headers[name] !== undefined)
  return Object.fromEntries(given.map((name) => [name, `${headers[name]}`]))
}

/** A hash, since a URL may be long or hold a credential. */
function nameOf({ headers }: IncomingMessage, url: string): string {
  return hash('sha256', JSON.stringify([headers.origin, headers.host, headers['x-forwarded-host'], url]))
}

function ifRecent(noted: NotedPreflight | undefined, withinMs: number): NotedPreflight | undefined {
  return noted && performance.now() - noted.at < withinMs ? noted : undefined
}
