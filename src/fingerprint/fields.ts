/** One field of a body, by JSON pointer. In a form, `/a/b` is the field `a[b]`. */
import { checkJson } from './canonical.js'
import { stepsOf } from './ignored.js'
import { findSource, parseJson, textOf } from './json-text.js'
import { type Paced, STRETCH } from './paced.js'
import { type Body, FORM, mediaTypeOf } from './request.js'

/** A string or a whole number as text, `null` for any other value, and undefined if there is none or it is JSON's null. */
export function* fieldIn(
  body: Body,
  contentType: string | undefined,
  pointer: string,
): Paced<string | null | undefined> {
  const content = body instanceof Uint8Array ? body : body.parsed
  if (typeof content !== 'string' && !(content instanceof Uint8Array)) return inParsed(content, pointer)
  if (content.length > STRETCH.characters) yield
  // A stray byte elsewhere in the body must not hide the field.
  const text = typeof content === 'string' ? content : (textOf(content) ?? new TextDecoder().decode(content))
  if (/^\s*[{[]/.test(text)) return yield* inJson(text, pointer)
  return mediaTypeOf(contentType) === FORM ? yield* inForm(text, pointer) : undefined
}

/** The body's object, or an empty one. `read` is as for `parseJson`. */
export function* jsonIn(
  body: Body,
  maxDepth: number,
  read?: (token: string) => unknown,
): Paced<Record<string, unknown>> {
  let value: unknown
  if (body instanceof Uint8Array) {
    if (body.length > STRETCH.characters) yield
    const text = textOf(body) ?? ''
    value = (yield* checkJson(text, maxDepth)) && (yield* parseJson(text, read))
  } else value = body.parsed
  return typeof value === 'object' && value !== null ? (value as Record<string, unknown>) : {}
}

/** The value is taken from the text, so that a long number is not rounded. */
function* inJson(json: string, pointer: string): Paced<string | null | undefined> {
  try {
    const source = yield* findSource(json, pointer)
    if (source === undefined || source === 'null') return undefined
    return source.startsWith('"') ? JSON.parse(source) : (/^-?\d+$/.exec(source)?.[0] ?? null)
  } catch {
    return undefined
  }
}

export function* inForm(form: string, pointer: string): Paced<string | undefined> {
  const name = formNameOf(pointer)
  for (let start = 0; start < form.length; ) {
    if (start > 0) yield
    const next = form.indexOf('&', start + STRETCH.characters)
    const end = next < 0 ? form.length : next
    const value = new URLSearchParams(form.slice(start, end)).get(name)
    if (value !== null) return value
    start = end
  }
  return undefined
}

function inParsed(parsed: unknown, pointer: string): string | null | undefined {
  const member = (parent: unknown, name: string): unknown => {
    // An array's length is its own too, and is no member of the body.
    const isMember =
      typeof parent === 'object' && parent !== null && Object.prototype.propertyIsEnumerable.call(parent, name)
    return isMember ? Reflect.get(parent, name) : undefined
  }
  // A plain form parser leaves `a[b]` as one name.
  const value = stepsOf(pointer).reduce(member, parsed) ?? member(parsed, formNameOf(pointer))
  if (value === undefined || value === null) return undefined
  // A parser has rounded a longer number, so two keys could look alike.
  return typeof value === 'string' || typeof value === 'bigint' || Number.isSafeInteger(value) ? `${value}` : null
}

function formNameOf(pointer: string): string {
  return stepsOf(pointer).reduce((field, step) => `${field}[${step}]`)
}
