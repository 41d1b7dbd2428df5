/** The values of steps and of `once`: as code returns them, and as a person types them. */
import { deepStrictEqual } from 'node:assert'
import fc from 'fast-check'
import { expect, test } from 'vitest'
import { decodeValue, encodeValue, TAG } from '../../src/engine/work/values.js'
import { typedResponse } from '../../src/ops/console/settle.js'
import { toTime } from '../../src/ops/keys/listing.js'
import { jsonOfValue, payloadOfJson } from '../../src/ops/keys/verdict.js'
import { damaged, holds, jsonOf, outcomeOf, pieces, text } from '../support/fuzz.js'

const NAMES = ['a', '', TAG, 'content', '__proto__', 'toJSON', 'constructor', '0']
const KINDS = ['bigint', 'number', 'map', 'set', 'bytes', 'object', 'undefined']
// JSON has one zero.
const number = fc.double().map((double) => double + 0)

const { value } = fc.letrec((tie) => ({
  value: fc.oneof(
    { maxDepth: 3 },
    fc.oneof(text, number, fc.bigInt(), fc.uint8Array(), fc.constantFrom(null, true, '\ud800', '\0', ...KINDS)),
    tie('list'),
    tie('list').map((items) => new Set(items)),
    tie('pairs').map((pairs) => new Map(pairs.map((pair) => pair.toReversed()))),
    tie('pairs').map(Object.fromEntries),
  ),
  list: fc.array(fc.option(tie('value'), { nil: undefined }), { maxLength: 3 }),
  pairs: fc.array(fc.tuple(fc.constantFrom(...NAMES), tie('value')), { maxLength: 3 }),
}))

test('a value comes back from the store, and from the text that an operator is shown', () => {
  const property = fc.property(value, (given) => {
    deepStrictEqual(decodeValue(encodeValue(given)), given)
    deepStrictEqual(decodeValue(payloadOfJson(jsonOfValue(given))), given)
  })
  holds(property, { oneIn: 4 })
})

test('a typed value gives the code just what it says, or is refused', () => {
  const scalar = fc.constantFrom(...KINDS, '1', '1.5', 'AA==', 1, null)
  const tagged = fc.record({ [TAG]: fc.constantFrom(...KINDS), content: jsonOf(NAMES, scalar) })
  const numeral = pieces('1', '0', '9007199254740993', '.', 'e', '-', '400')
  const json = fc.oneof(tagged, jsonOf(NAMES, scalar)).map((typed) => JSON.stringify(typed))
  const property = fc.property(
    fc.oneof(json, damaged(json), numeral).filter((typed) => typed !== '' && typed.isWellFormed()),
    (typed) => {
      const { value: payload, refusal } = outcomeOf(() => payloadOfJson(typed), /^The (value|code) /)
      if (refusal) return true
      if (/^\d+$/.test(typed)) return Number.isFinite(decodeValue(payload))
      return jsonOfValue(decodeValue(payload)) === JSON.stringify(JSON.parse(typed))
    },
  )
  holds(property, { oneIn: 4 })
})

test('a typed response keeps its bytes, is JSON if it says so, or is refused', () => {
  const body = fc.oneof(fc.uint8Array(), pieces('{', '}', '[', ']', '"a"', ':', '1', ' ', 'ñ', '\0').map(Buffer.from))
  const type = fc.constantFrom(undefined, 'application/json', 'text/plain; charset=latin1', 'text/html', 'image/png')
  const property = fc.property(fc.constantFrom(201, 204), type, body, (status, contentType, bytes) => {
    const headers = contentType ? { 'content-type': contentType } : {}
    const { value: response } = outcomeOf(() => typedResponse(status, headers, bytes), /^(The|A response) /)
    if (response?.body === undefined) return true
    if (response.headers['content-type'].includes('json')) JSON.parse(response.body)
    return Buffer.from(response.body).equals(bytes)
  })
  holds(property, { oneIn: 2 })
})

test('a time means the same in every zone and spelling, and other text is a time or is refused', () => {
  const second = fc.integer({ min: 86_400, max: 2 ** 32 })
  const property = fc.property(
    second,
    fc.integer({ min: -48, max: 56 }),
    fc.boolean(),
    (seconds, quarters, isTyped) => {
      const offset = new Date(Math.abs(quarters) * 900_000).toISOString().slice(11, 16)
      const local = new Date(seconds * 1000 + quarters * 900_000).toISOString().slice(0, 19)
      const zone = `${quarters < 0 ? '-' : '+'}${offset}`
      const written = isTyped ? ` ${local.replace('T', ' ')} ${zone.replace(':', '')} ` : local + zone
      return toTime('since', written) === seconds * 1000
    },
  )
  holds(property)
  const other = fc.property(damaged(fc.constant('2026-02-28T23:59:59-05:00'), pieces(...'0139:-+TZ ')), (written) => {
    const { value: time, refusal } = outcomeOf(() => toTime('since', written), /^since is /)
    expect(refusal !== undefined || Number.isSafeInteger(time)).toBe(true)
  })
  holds(other, { oneIn: 2 })
})
