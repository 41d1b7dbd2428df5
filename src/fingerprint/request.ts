import { asBuffer } from '../model/bytes.js'
import type { Rules } from '../model/record.js'
import { fingerprintOf, sha256, spellJson, spellValue } from './canonical.js'
import { canonicalForm, canonicalParts } from './forms.js'
import type { Ignored } from './ignored.js'
import { textOf } from './json-text.js'
import { atOnce, type Paced, STRETCH } from './paced.js'

/** The raw bytes where they can be had, else what a body parser made of them. */
export type Body = Uint8Array | { readonly parsed: unknown }

export interface HashedRequest {
  readonly method: string
  /** The path and the query. */
  readonly url: string
  readonly contentType: string | undefined
  readonly body: Body
  /** The headers that are part of the request, from `headersText`. */
  readonly headers?: string | undefined
}

interface Comparison {
  readonly maxDepth: number
  readonly ignored: Ignored
}

/**
 * Reads the body once, and returns what gives the fingerprint of this method and body at any URL. Two requests have one
 * fingerprint if they are the same request. Throws `NestingError` past the depth limit.
 */
export function* fingerprinter(
  request: Omit<HashedRequest, 'url'>,
  comparison: Comparison,
): Paced<(url: string) => string> {
  const { method, contentType = '', headers = '' } = request
  const body = yield* canonicalBody(request.body, contentType, comparison)
  return (url) => {
    const split = url.indexOf('?')
    const path = split < 0 ? url : url.slice(0, split)
    const query = split < 0 ? '' : atOnce(canonicalForm(Buffer.from(url.slice(split + 1)), comparison.ignored))
    return fingerprintOf(`${method}${headers} ${JSON.stringify(path)} ${query}\n${body}`)
  }
}

/** Empty if the request has none of the named headers, so naming one changes nothing for those who do not send it. */
export function headersText(rules: Rules | undefined, header: (name: string) => string | undefined): string {
  let text = ''
  for (const name of rules?.headers ?? NONE) {
    const value = header(name)
    if (value !== undefined) text += ` ${name}=${JSON.stringify(value)}`
  }
  return text
}

const NONE: readonly string[] = []

export function mediaTypeOf(contentType = ''): string {
  const end = contentType.indexOf(';')
  return (end < 0 ? contentType : contentType.slice(0, end)).trim().toLowerCase()
}

export const FORM = 'application/x-www-form-urlencoded'

function* canonicalBody(body: Body, contentType: string, comparison: Comparison): Paced<string> {
  const { maxDepth, ignored } = comparison
  if (!(body instanceof Uint8Array)) {
    const { parsed } = body
    const raw = typeof parsed === 'string' && parsed.isWellFormed() ? Buffer.from(parsed) : parsed
    if (raw instanceof Uint8Array && !(typeof parsed === 'string' && isJsonType(mediaTypeOf(contentType)))) {
      return yield* canonicalBody(raw, contentType, comparison)
    }
    return `json ${yield* spellValue(parsed, maxDepth, ignored)}`
  }
  if (body.length === 0) return ''
  if (body.length > STRETCH.characters) yield
  const type = mediaTypeOf(contentType)
  // `curl -d '{…}'` calls its JSON a form.
  if (isJsonType(type) || type === '' || type === 'text/plain' || (type === FORM && body[0] === 0x7b)) {
    const text = textOf(body)
    const json = text && (yield* spellJson(text, maxDepth, ignored))
    if (json) return `json ${json}`
  }
  if (type === FORM) return `form ${yield* canonicalForm(asBuffer(body), ignored)}`
  const parts = type.startsWith('multipart/') && (yield* canonicalParts(asBuffer(body), contentType, ignored))
  return parts ? `parts ${parts}` : `bytes ${sha256(body)}`
}

export function isJsonType(type: string): boolean {
  return type === 'application/json' || type === 'text/json' || type.endsWith('+json')
}
