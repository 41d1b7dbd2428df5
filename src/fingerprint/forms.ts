/** One spelling for each form, whether it is URL-encoded or multipart. */
import { createHash } from 'node:crypto'
import { sha256 } from './canonical.js'
import type { Ignored } from './ignored.js'
import { type Paced, STRETCH } from './paced.js'

/** A form with more is compared as bytes. Sorting millions of fields would take far more memory than the body. */
const MOST_FIELDS = 100_000

/** Decoded to bytes, not to text, so that `%FE` and `%FF` stay apart. Empty for no fields. */
export function* canonicalForm(form: Buffer, ignored: Ignored): Paced<string> {
  const values = new Map<string, string[]>()
  let count = 0
  for (const [field] of form.toString('latin1').matchAll(/[^&]+/g)) {
    if (++count > MOST_FIELDS) return `bytes ${sha256(form)}`
    if (count % STRETCH.items === 0 || field.length > STRETCH.items) yield
    const split = field.includes('=') ? field.indexOf('=') : field.length
    const name = yield* percentDecode(field.slice(0, split))
    if (ignored.size > 0 && isIgnored(Buffer.from(name, 'latin1').toString(), ignored)) continue
    const list = values.get(name) ?? []
    values.set(name, list)
    list.push(yield* percentDecode(field.slice(split)))
  }
  if (values.size === 0) return ''
  return yield* hashOfJson(
    [...values.keys()].sort().map((name) => [name, values.get(name) as string[]]),
    form.length,
  )
}

const [PERCENT, PLUS, SPACE] = [0x25, 0x2b, 0x20]
/** By character code: a hexadecimal digit's value, or NaN. */
const HEX = Array.from({ length: 256 }, (_, code) => Number.parseInt(String.fromCharCode(code), 16))

function* percentDecode(text: string): Paced<string> {
  if (!text.includes('%') && !text.includes('+')) return text
  const bytes = Buffer.allocUnsafe(text.length)
  let length = 0
  for (let at = 0; at < text.length; at++) {
    const code = text.charCodeAt(at)
    const escaped = code === PERCENT && at + 2 < text.length ? 16 * hexAt(text, at + 1) + hexAt(text, at + 2) : NaN
    bytes[length++] = escaped >= 0 ? escaped : code === PLUS ? SPACE : code
    if (escaped >= 0) at += 2
    if (length % STRETCH.characters === 0) yield
  }
  return bytes.toString('latin1', 0, length)
}

function hexAt(text: string, at: number): number {
  return HEX[text.charCodeAt(at)] as number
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
export function* canonicalParts(body: Buffer, contentType: string, ignored: Ignored): Paced<string | undefined> {
  const [, quoted, bare] = /;\s*boundary=(?:"([^"]{1,200})"|([^\s;"]{1,200}))/i.exec(contentType) ?? []
  if (!quoted && !bare) return undefined
  const parts = `\r\n${body.toString('latin1')}`.split(`\r\n--${quoted ?? bare}`, MOST_FIELDS + 3)
  if (parts.length > MOST_FIELDS + 2) return undefined
  const closing = parts.pop()
  const [preamble = '', ...fields] = parts
  // Anything else after a delimiter is content that happens to start like one.
  if (!closing?.startsWith('--') || !fields.every((part) => part.startsWith('\r\n'))) return undefined
  const kept: string[] = []
  for (const [index, part] of fields.entries()) {
    if ((index + 1) % STRETCH.items === 0) yield
    if (!isIgnored(fieldNameOf(part), ignored)) kept.push(part)
  }
  return yield* hashOfJson([preamble, kept, closing.trimEnd()], body.length)
}

type Texts = string | readonly Texts[]

/** The hash of `JSON.stringify(texts)`, which for binary data would be one long turn, and six times its `size`. */
function* hashOfJson(texts: Texts, size: number): Paced<string> {
  if (size <= STRETCH.characters) return sha256(JSON.stringify(texts))
  const hash = createHash('sha256')
  let pending = ''
  for (const piece of piecesOfJson(texts)) {
    pending += piece
    if (pending.length < STRETCH.characters) continue
    hash.update(pending)
    pending = ''
    yield
  }
  return hash.update(pending).digest('hex')
}

/** The texts are Latin-1, so a cut splits no surrogate pair. */
function* piecesOfJson(texts: Texts): Generator<string> {
  if (typeof texts === 'string') {
    yield '"'
    for (let at = 0; at < texts.length; at += STRETCH.characters) {
      yield JSON.stringify(texts.slice(at, at + STRETCH.characters)).slice(1, -1)
    }
    return yield '"'
  }
  yield '['
  for (const [index, item] of texts.entries()) {
    const comma = index > 0 ? ',' : ''
    if (sizeOf(item) <= STRETCH.characters) yield comma + JSON.stringify(item)
    else {
      yield comma
      yield* piecesOfJson(item)
    }
  }
  yield ']'
}

function sizeOf(texts: Texts): number {
  return typeof texts === 'string' ? texts.length : texts.reduce((size, item) => size + 1 + sizeOf(item), 0)
}

function fieldNameOf(part: string): string {
  const head = part.slice(0, Math.min(part.indexOf('\r\n\r\n') + 2, 2048))
  return /\r\ncontent-disposition: *form-data; *name="([^"\r\n]*)"/i.exec(head)?.[1] ?? ''
}
