import type { EventEmitter } from 'node:events'
import { UnreadableRecordError } from '../engine/storage/store.js'
import { asBuffer } from '../model/bytes.js'

/** Names are lower case. */
export type ResponseHeaders = Readonly<Record<string, string | string[]>>

/** What a key gives back. */
export interface StoredResponse {
  readonly status: number
  readonly headers: ResponseHeaders
  readonly body: Uint8Array
}

/** A response as a hook or an operator gives it. A body that is neither text nor bytes is sent as JSON. */
export interface ResponseInput {
  readonly status: number
  readonly headers?: ResponseHeaders | undefined
  readonly body?: unknown
}

/** As much of Node's response as the flow needs to tell when an answer has left. */
export interface NodeResponse extends EventEmitter {
  readonly req?: unknown
}

/** What the flow stores among a response's headers for its own use. No header has a colon in its name. */
export const MARKS = {
  /** On a 307 or 308: the fingerprint of the request that follows it. */
  follow: ':follow',
  /** On a 307 or 308 that changes only the host: the origin that it names. */
  moved: ':moved',
  /** The response is compressed, and its request said which codings it accepts. */
  negotiated: ':negotiated',
} as const

export const HOP_BY_HOP: readonly string[] = [
  'connection',
  'keep-alive',
  'proxy-authenticate',
  'proxy-authorization',
  'proxy-connection',
  'te',
  'trailer',
  'transfer-encoding',
  'upgrade',
]

const NEVER_STORED = new Set([
  ...HOP_BY_HOP,
  'set-cookie',
  'authorization',
  'content-length',
  'date',
  'idempotency-outcome',
])

/** The headers that a `Connection` header marks as meant for one hop. */
export function namedByConnection(connection: string | string[] | undefined): string[] {
  return connection === undefined
    ? []
    : `${connection}`
        .toLowerCase()
        .split(',')
        .map((name) => name.trim())
}

/** Refuses what could not be replayed, since a completed key keeps its response for good. */
export function toResponse({ status, headers = {}, body = '' }: ResponseInput): StoredResponse {
  if (!Number.isInteger(status) || status < 200 || status > 599) {
    throw new RangeError(`The response's status is ${status}: write a number from 200 to 599`)
  }
  const raw = typeof body === 'string' || body instanceof Uint8Array
  const checked: Record<string, string | string[]> = raw ? {} : { 'content-type': 'application/json; charset=utf-8' }
  for (const [name, value] of Object.entries(headers)) {
    checkHeader(name, `${value}`)
    checked[name.toLowerCase()] = value
  }
  return { status, headers: checked, body: Buffer.from(raw ? body : JSON.stringify(body)) }
}

/** The grammar is RFC 9110's. */
function checkHeader(name: string, value: string): void {
  if (!/^[\w!#$%&'*+.^`|~-]+$/.test(name)) {
    throw new TypeError(`Header name must be a valid HTTP token [${JSON.stringify(name)}]`)
  }
  if (/[^\t -~\x80-\xff]/.test(value)) throw new TypeError(`Invalid character in header content ["${name}"]`)
}

/** `0 | status 2 | headers (JSON) | NUL | body`. The first byte tells it from the other payloads. */
export function packResponse({ status, headers, body }: StoredResponse): Buffer {
  const forOneHop = namedByConnection(headers.connection)
  const kept: Record<string, unknown> = {}
  for (const name in headers) if (!NEVER_STORED.has(name) && !forOneHop.includes(name)) kept[name] = headers[name]
  const text = `${JSON.stringify(kept)}\0`
  const end = 3 + Buffer.byteLength(text)
  const packed = Buffer.allocUnsafe(end + body.length)
  packed[0] = 0
  packed.writeUInt16BE(status, 1)
  packed.write(text, 3)
  packed.set(body, end)
  return packed
}

export function unpackResponse(bytes: Uint8Array): StoredResponse {
  const packed = asBuffer(bytes)
  const end = packed.indexOf(0, 3)
  try {
    const headers = JSON.parse(packed.toString('utf8', 3, end))
    return { status: packed.readUInt16BE(1), headers, body: packed.subarray(end + 1) }
  } catch {
    throw new UnreadableRecordError('The stored response is damaged')
  }
}

/** From the first three bytes of a payload. Undefined if it is not a response. */
export function statusIn(beginning: Uint8Array): number | undefined {
  return beginning.length >= 3 && beginning[0] === 0 ? asBuffer(beginning).readUInt16BE(1) : undefined
}
