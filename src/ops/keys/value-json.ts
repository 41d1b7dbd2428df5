/** Values as JSON text, which is how a person reads and types them. What JSON lacks is tagged, as it is in the store. */
import { messageOf } from '../../engine/events.js'
import { decodeValue, encodeValue, jsonIn, jsonPayload, TAG, taggedPayload } from '../../engine/work/values.js'

const STRING_OR_NUMBER = /"[^"\\]*(?:\\.[^"\\]*)*"|\d[\d.eE+-]*/g
const BIGINT_EXAMPLE = `{"${TAG}":"bigint","content":"100"}`

export function jsonOfValue(value: unknown): string {
  return jsonIn(encodeValue(value))
}

export function hasTags(json: string): boolean {
  return json.includes(`"${TAG}"`)
}

/** Throws unless the code would get just what the text says. Empty text is no value. */
export function payloadOfJson(json: string): Uint8Array {
  try {
    if (json !== '') JSON.parse(json)
  } catch (error) {
    throw new TypeError(`The value is not valid JSON (${messageOf(error)}): correct it, and put text in double quotes`)
  }
  for (const [token] of json.matchAll(STRING_OR_NUMBER)) {
    if (token.startsWith('"') || digitsOf(token) === digitsOf(`${Number(token)}`)) continue
    throw new RangeError(
      `The code would read the number ${token.slice(0, 40)} as ${Number(token)}: write it in quotes, or as a BigInt like ${BIGINT_EXAMPLE}`,
    )
  }
  if (!hasTags(json)) return jsonPayload(json)
  if (hasSoundTags(json)) return taggedPayload(json)
  throw new TypeError(`The value has a "${TAG}" tag that cannot be read: write it like ${BIGINT_EXAMPLE}`)
}

/** The significant digits of a number, however it is spelled. */
function digitsOf(number: string): string {
  return number.replace(/\.|e.*/gi, '').replace(/^0+|(?<!0)0+$/g, '')
}

function hasSoundTags(json: string): boolean {
  try {
    return jsonOfValue(decodeValue(taggedPayload(json))) === JSON.stringify(JSON.parse(json))
  } catch {
    return false
  }
}
