import { asBuffer } from '../core/bytes.js'
import { canonicalJson, canonicalValue } from './canonical.js'
import { fingerprintOf, sha256 } from './hash.js'
import type { Ignored } from './ignored.js'
import { textOf } from './json-text.js'

/** The raw bytes where they can be had, else what a body parser made of them. */
export type Body = Uint8Array | { readonly parsed: unknown }

export interface HashedRequest {
  readonly method: string
  /** The path and the query. */
  readonly url: string
  readonly contentType: string | undefined
  readonly body: Body
}

export interface Comparison {
  readonly maxDepth: number
  readonly ignored: Ignored
}

/** Equal for two requests if they are the same request. Throws `NestingError` past the depth limit. */
export function fingerprintRequest(request: HashedRequest, comparison: Comparison): string {
  return fingerprinter(request, comparison)(request.url)
}

/** Reads the body once, and returns what gives the fingerprint of this method and body at any URL. */
export function fingerprinter(request: Omit<HashedRequest, 'url'>, comparison: Comparison): (url: string) => string {
  const { method, contentType = '' } = request
  const body = canonicalBody(request.body, contentType, comparison)
  return (url) => {
    const split = url.indexOf('?')
    const path = split < 0 ? url : url.slice(0, split)
    const query = split < 0 ? '' : canonicalForm(Buffer.from(url.slice(split + 1)), comparison.ignored)
    return fingerprintOf(`${method} ${JSON.stringify(path)} ${query}\n${body}`)
  }
}

export function mediaTypeOf(contentType = ''): string {
  const end = contentType.indexOf(';')
  return (end < 0 ? contentType : contentType.slice(0, end)).trim().toLowerCase()
}

export const FORM = 'application/x-www-form-urlencoded'

/** A form with more is compared as bytes. Sorting millions of fields would take far more memory than the body. */
const MOST_FIELDS = 100_000

function canonicalBody(body: Body, contentType: string, comparison: Comparison): string {
  const { maxDepth, ignored } = comparison
  if (!(body instanceof Uint8Array)) {
    const { parsed } = body
    const raw = typeof parsed === 'string' && parsed.isWellFormed() ? Buffer.from(parsed) : parsed
    if (raw instanceof Uint8Array && !(typeof parsed === 'string' && isJsonType(mediaTypeOf(contentType)))) {
      return canonicalBody(raw, contentType, comparison)
    }
    return `json ${canonicalValue(parsed, maxDepth, ignored)}`
  }
  if (body.length === 0) return ''
  const type = mediaTypeOf(contentType)
  // `curl -d '{…}'` calls its JSON a form.
  if (isJsonType(type) || type === '' || type === 'text/plain' || (type === FORM && body[0] === 0x7b)) {
    const text = textOf(body)
    const json = text && canonicalJson(text, maxDepth, ignored)
    if (json) return `json ${json}`
  }
  if (type === FORM) return `form ${canonicalForm(asBuffer(body), ignored)}`
  const parts = type.startsWith('multipart/') && canonicalParts(asBuffer(body), contentType, ignored)
  return parts ? `parts ${parts}` : `bytes ${sha256(body)}`
}

export function isJsonType(type: string): boolean {
  return type === 'application/json' || type === 'text/json' || type.endsWith('+json')
}

/** Decoded to bytes, not to text, so that `%FE` and `%FF` stay apart. Empty for no fields. */
function canonicalForm(form: Buffer, ignored: Ignored): string {
  const values = new Map<string, string[]>()
  let count = 0
  for (const [field] of form.toString('latin1').matchAll(/[^&]+/g)) {
    if (++count > MOST_FIELDS) return `bytes ${sha256(form)}`
    const split = field.includes('=') ? field.indexOf('=') : field.length
    const name = percentDecode(field.slice(0, split))
    if (ignored.size > 0 && isIgnored(Buffer.from(name, 'latin1').toString(), ignored)) continue
    const list = values.get(name) ?? []
    values.set(name, list)
    list.push(percentDecode(field.slice(split)))
  }
  return values.size === 0 ? '' : sha256(JSON.stringify([...values].sort(([a], [b]) => (a < b ? -1 : 1))))
}

function percentDecode(text: string): string {
  if (!text.includes('%') && !text.includes('+')) return text
  const bytes = Buffer.from(text, 'latin1')
  let length = 0
  for (let at = 0; at < text.length; at++) {
    const escaped = text[at] === '%' && /^[\da-f]{2}$/i.test(text.slice(at + 1, at + 3))
    bytes[length++] = escaped
      ? Number.parseInt(text.slice(at + 1, at + 3), 16)
      : text[at] === '+'
        ? 0x20
        : text.charCodeAt(at)
    if (escaped) at += 2
  }
  return bytes.toString('latin1', 0, length)
}

/** The pointer `/meta/sentAt` names the field `meta[sentAt]`. */
function isIgnored(field: string, ignored: Ignored): boolean {
  if (ignored.get(field) === true) return true
  let below: Ignored | true | undefined = ignored
  for (const step of field.replaceAll(']', '').split('[', 32)) {
    below = below?.get(step)
    if (below === true) return true
  }
  return false
}

/** The parts without their boundary. Undefined if the body is not split by the boundary that it names. */
function canonicalParts(body: Buffer, contentType: string, ignored: Ignored): string | undefined {
  const [, quoted, bare] = /;\s*boundary=(?:"([^"]{1,200})"|([^\s;"]{1,200}))/i.exec(contentType) ?? []
  if (!quoted && !bare) return undefined
  const parts = `\r\n${body.toString('latin1')}`.split(`\r\n--${quoted ?? bare}`, MOST_FIELDS + 3)
  if (parts.length > MOST_FIELDS + 2) return undefined
  const closing = parts.pop()
  const [preamble, ...fields] = parts
  // Anything else after a delimiter is content that happens to start like one.
  if (!closing?.startsWith('--') || !fields.every((part) => part.startsWith('\r\n'))) return undefined
  const kept = fields.filter((part) => !isIgnored(fieldNameOf(part), ignored))
  return sha256(JSON.stringify([preamble, kept, closing.trimEnd()]))
}

function fieldNameOf(part: string): string {
  const head = part.slice(0, Math.min(part.indexOf('\r\n\r\n') + 2, 2048))
  return /\r\ncontent-disposition: *form-data; *name="([^"\r\n]*)"/i.exec(head)?.[1] ?? ''
}
