import type { IncomingHttpHeaders, IncomingMessage } from 'node:http'
import { HOP_BY_HOP, namedByConnection } from '../http/response.js'
import type { Settings } from './settings.js'

export type HeaderMap = Record<string, string | string[]>

/** Some frameworks route by one of these, in place of the real method. */
export const METHOD_OVERRIDES = ['x-http-method-override', 'x-http-method', 'x-method-override']

const ROUTING = /^(host|x-forwarded-(for|host|port|proto))$/

const FOR_ONE_HOP = new Set(HOP_BY_HOP)

export function endToEnd(headers: IncomingHttpHeaders): HeaderMap {
  return lengthLast(without(headers, FOR_ONE_HOP))
}

/** The headers by which an ingress chooses a backend. None is a credential. */
export function routingOf(headers: Readonly<HeaderMap>): HeaderMap {
  return Object.fromEntries(Object.entries(headers).filter(([name]) => ROUTING.test(name)))
}

/** Also without those that the `Connection` header names. */
function without(headers: IncomingHttpHeaders, dropped: ReadonlySet<string>): HeaderMap {
  const named = namedByConnection(headers.connection)
  const kept: HeaderMap = {}
  for (const name in headers) {
    const value = headers[name]
    if (value !== undefined && !dropped.has(name) && !named.includes(name)) kept[name] = value
  }
  return kept
}

/** Once Node has seen the length, it re-encodes a Content-Disposition, and refuses some. */
function lengthLast(headers: HeaderMap): HeaderMap {
  if (!headers['content-disposition']) return headers
  const { 'content-length': length, ...others } = headers
  return length === undefined ? others : { ...others, 'content-length': length }
}

/** Returns what makes the headers that the upstream sees. */
export function forwarder(settings: Settings): (req: IncomingMessage) => HeaderMap {
  const trusted = settings.trustProxy ?? settings.tenant.kind === 'header'
  const dropped = new Set([
    ...HOP_BY_HOP,
    // The gateway answers this itself.
    'expect',
    // The upstream takes these for the gateway's word, so no caller may supply them.
    'idempotency-operation-id',
    'idempotency_operation_id',
    ...settings.authResponseHeaders,
    ...(settings.tenant.kind === 'forward-auth' ? [settings.tenant.header] : []),
    ...(trusted ? [] : ['forwarded', 'x-forwarded-proto', 'x-forwarded-host', 'x-forwarded-port']),
    ...(settings.preserveHost ? [] : ['host']),
  ])
  return (req) => {
    const headers = without(req.headers, dropped)
    const append = (name: string, value: string): void => {
      headers[name] = headers[name] ? `${headers[name]}, ${value}` : value
    }
    append('x-forwarded-for', req.socket?.remoteAddress ?? 'unknown')
    append('via', `${req.httpVersion} unavez`)
    headers['x-forwarded-proto'] ??= 'http'
    if (req.headers.host) headers['x-forwarded-host'] ??= req.headers.host
    return headers
  }
}
