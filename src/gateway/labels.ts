import type { LabelsInput } from '../engine/labels.js'
import { checkJson } from '../fingerprint/canonical.js'
import { inForm } from '../fingerprint/fields.js'
import { findSource, textOf } from '../fingerprint/json-text.js'
import { type Paced, STRETCH } from '../fingerprint/paced.js'
import { type Body, FORM, mediaTypeOf } from '../fingerprint/request.js'

/** Values are taken from the text, so a long account number is not rounded. `/a/b` is the form field `a[b]`. */
export function* labelsIn(
  body: Body,
  contentType: string | undefined,
  pointers: Readonly<Record<string, string>>,
  maxDepth: number,
): Paced<LabelsInput> {
  if (body instanceof Uint8Array && body.length > STRETCH.characters) yield
  const text = (body instanceof Uint8Array && textOf(body)) || ''
  const valueIn = (yield* checkJson(text, maxDepth)) ? inJson : mediaTypeOf(contentType) === FORM ? inForm : undefined
  if (!valueIn) return {}
  const labels: [string, unknown][] = []
  for (const [name, pointer] of Object.entries(pointers)) labels.push([name, yield* valueIn(text, pointer)])
  return Object.fromEntries(labels)
}

function* inJson(json: string, pointer: string): Paced<string | undefined> {
  const source = yield* findSource(json, pointer)
  // An object would put part of the body in the store.
  if (!source || /^[{[n]/.test(source)) return undefined
  return source.startsWith('"') ? JSON.parse(source) : source
}
