import fc from 'fast-check'
import { beforeAll, expect, test } from 'vitest'
import { releasedVersion } from '../../harness/released.js'
import { checkJson } from '../../src/fingerprint/canonical.js'
import { compileIgnored } from '../../src/fingerprint/ignored.js'
import { parseJson } from '../../src/fingerprint/json-text.js'
import { atOnce } from '../../src/fingerprint/paced.js'
import { fingerprinter } from '../../src/fingerprint/request.js'
import { labelsIn } from '../../src/gateway/bodies.js'
import { fingerprintRequest } from '../support/fingerprints.js'

const FORM = 'application/x-www-form-urlencoded'
const JSON_TYPE = 'application/json'
const MULTIPART = 'multipart/form-data; boundary=b'
const seeded = { seed: 20_270_101, numRuns: 300 }

let released
beforeAll(async () => {
  const dist = `${await releasedVersion()}/dist`
  released = { ...(await import(`${dist}/http/fingerprint.js`)), ...(await import(`${dist}/core/canonical.js`)) }
}, 300_000)

const requestOf = (body, contentType) => ({ method: 'POST', url: '/pay', contentType, body })
const ours = (ignore) => ({ maxDepth: 200, ignored: compileIgnored(ignore) })

function expectSameAsReleased(body, contentType, ignore = ['a', '/b/a']) {
  const request = requestOf(typeof body === 'string' ? Buffer.from(body) : body, contentType)
  const theirs = { maxDepth: 200, ignored: released.compileIgnored(ignore) }
  expect(fingerprintRequest(request, ours(ignore))).toBe(released.fingerprintRequest(request, theirs))
}

// Names that start with each other, or hold characters below the quote, would show a sort that is not by name alone.
const name = fc.string({
  unit: fc.constantFrom('a', 'b', ' ', '!', '"', ':', '\\', '\n', 'ñ', '💸', '\ud800'),
  maxLength: 3,
})
const { json } = fc.letrec((tie) => ({
  json: fc.oneof(
    { maxDepth: 4 },
    fc.json({ maxDepth: 0 }),
    fc.array(tie('json'), { maxLength: 4 }).map((items) => `[${items.join(' ,')}]`),
    fc
      .array(fc.tuple(name, tie('json')), { maxLength: 5 })
      .map((members) => `{${members.map(([key, value]) => `${JSON.stringify(key)}: ${value}`).join()}}`),
  ),
}))
const damaged = fc.tuple(json, fc.nat(40)).map(([text, at]) => text.slice(0, at) + text.slice(at + 1))

const repeated = (count, piece) => Array.from({ length: count }, (_, index) => piece((index * 7919) % 100_003))
const part = (field, content) => `--b\r\nContent-Disposition: form-data; name="${field}"\r\n\r\n${content}\r\n`

test('JSON has the fingerprint that 0.1.0 gave it, as text, damaged, and parsed', () => {
  fc.assert(
    fc.property(json, damaged, (text, broken) => {
      expectSameAsReleased(text, JSON_TYPE)
      expectSameAsReleased(broken, JSON_TYPE)
      expectSameAsReleased({ parsed: JSON.parse(text) }, JSON_TYPE)
    }),
    seeded,
  )
})

test('so has a body of any kind that is long enough to be sorted in runs and hashed in pieces', () => {
  fc.assert(
    fc.property(fc.constantFrom(8191, 8192, 8193, 16_384, 25_000), name, fc.boolean(), (count, odd, repeats) => {
      const members = repeated(count, (n) => `${JSON.stringify(n % 3 ? `${n}${odd}` : `${odd}${n}`)}:${n}`)
      const object = `{${[...members, ...(repeats ? members.slice(0, 1) : [])].join()}}`
      expectSameAsReleased(object, JSON_TYPE)
      expectSameAsReleased({ parsed: JSON.parse(object) }, JSON_TYPE)
      expectSameAsReleased(`${repeated(count, (n) => `${n % 999}${odd}=%41+${n}`).join('&')}&a=1`, FORM)
      expectSameAsReleased(`${part('a', 1)}${part('file', `\0${odd}"`.repeat(count))}--b--`, MULTIPART)
    }),
    { ...seeded, numRuns: 6 },
  )
})

test('the paced check and parser agree with JSON.parse', () => {
  fc.assert(
    fc.property(fc.oneof(json, damaged, fc.constant('{"__proto__":{"a":1},"":[-1e+2]}')), (text) => {
      let parsed
      try {
        parsed = JSON.stringify(JSON.parse(text))
      } catch {}
      expect(atOnce(checkJson(text, 200)) ? JSON.stringify(atOnce(parseJson(text))) : undefined).toBe(parsed)
    }),
    seeded,
  )
})

test('the deepest JSON that can be allowed fits on the stack', () => {
  const request = requestOf(
    Buffer.from(`${'{"a":['.repeat(1000)}${'1,'.repeat(20_000)}1${']}'.repeat(1000)}`),
    JSON_TYPE,
  )
  expect(fingerprintRequest(request, { ...ours([]), maxDepth: 2000 })).toHaveLength(40)
})

const members = `{${repeated(50_000, (n) => `"${n}":1`).join()}}`
const fields = repeated(50_000, (n) => `f${n}=10000`).join('&')
const comparing = (body, type) =>
  fingerprinter(requestOf(typeof body === 'string' ? Buffer.from(body) : body, type), ours([]))

test.each([
  ['comparing an object', () => comparing(members, JSON_TYPE)],
  ['comparing an array', () => comparing(`[${'1,'.repeat(250_000)}1]`, JSON_TYPE)],
  ['comparing a parsed object', () => comparing({ parsed: JSON.parse(members) }, JSON_TYPE)],
  ['comparing a form', () => comparing(fields, FORM)],
  ['comparing one long field', () => comparing(`a=${'%41'.repeat(250_000)}`, FORM)],
  ['comparing an upload', () => comparing(`${part('file', 'x'.repeat(500_000))}--b--`, MULTIPART)],
  ["parsing for the library's labels", () => parseJson(members)],
  ["the gateway's labels in JSON", () => labelsIn(Buffer.from(members), JSON_TYPE, { last: '/none' }, 200)],
  ["the gateway's labels in a form", () => labelsIn(Buffer.from(fields), FORM, { last: '/none' }, 200)],
])('%s of half a megabyte stops many times on the way', (_what, start) => {
  expect(Array.from(start()).length).toBeGreaterThan(25)
})
