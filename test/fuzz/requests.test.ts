/** What any caller can send: a key's header, and a body to fingerprint. */
import fc from 'fast-check'
import { expect, test } from 'vitest'
import { ROOT } from '../../harness/processes.js'
import { compileIgnored } from '../../src/fingerprint/ignored.js'
import { parseKey } from '../../src/http/parse.js'
import { profiles } from '../../src/index.js'
import { canonicalJson, fingerprintRequest } from '../support/fingerprints.js'
import { holds, pieces } from '../support/fuzz.js'
import { run } from '../support/http.js'

test('the JSON parser takes what JSON.parse takes, but for repeated names', () => {
  const noise = pieces(
    '{',
    '}',
    '[',
    ']',
    ',',
    ':',
    '"',
    '\\',
    'u00',
    '0',
    '1',
    '-',
    '.',
    'e',
    '+',
    'true',
    'nul',
    ' ',
    '\n',
    '\0',
    '"a"',
  )
  const damaged = fc.tuple(fc.json(), fc.nat(), fc.nat(2), noise).map(([json, at, cut, added]) => {
    const from = at % json.length
    return json.slice(0, from) + added.slice(0, 2) + json.slice(from + cut)
  })
  const property = fc.property(fc.oneof(noise, damaged), (text) => {
    let members = -1
    try {
      members = JSON.stringify(JSON.parse(text))
        .replace(/"(\\.|[^"\\])*"/g, '')
        .split(':').length
    } catch {}
    const valid = members === text.replace(/"(\\.|[^"\\])*"/g, '').split(':').length
    return (canonicalJson(text, 200) !== undefined) === valid
  })
  holds(property)
})

test('any bytes under any type get a fingerprint, the same one twice', () => {
  const type = fc.constantFrom(
    '',
    'application/json',
    'application/x-www-form-urlencoded',
    'multipart/form-data; boundary=b',
    'multipart/x',
  )
  const body = fc.oneof(
    fc.uint8Array(),
    pieces('--b', '--', '\r\n', 'name="a"', 'Content-Disposition: form-data; ', '%', '%f', '&', '=', '[', '{').map(
      Buffer.from,
    ),
  )
  const property = fc.property(type, body, fc.string(), (contentType, bytes, url) => {
    const print = () =>
      fingerprintRequest(
        { method: 'POST', url, contentType, body: bytes },
        { maxDepth: 200, ignored: compileIgnored(['a']) },
      )
    const first = print()
    return /^[0-9a-f]{40}$/.test(first) && first === print()
  })
  holds(property)
})

test('a header gives a valid key or none, and a bare key is never changed', () => {
  const property = fc.property(
    fc.oneof(pieces('"', '\\', 'a', ';', '=', ',', ' ', '\t', '\n', 'ñ', ':'), fc.string({ unit: 'binary' })),
    (header) =>
      Object.values(profiles).every((profile) => {
        const key = parseKey(profile, header)
        return key === undefined || (/^[ -~]{1,255}$/.test(key) && (header.startsWith('"') || key === header))
      }),
  )
  holds(property)
})

test('a quoted key is the key inside', () => {
  const key = fc.stringMatching(/^[!-~][ -~]{0,39}$/)
  holds(fc.property(key, (inside) => parseKey(profiles.ietf, `"${inside.replace(/["\\]/g, '\\$&')}"`) === inside))
})

test('the worst bodies below the limits, and those past them, are answered within a 256 MB heap', async () => {
  const { stdout, stderr } = await run(
    process.execPath,
    ['--max-old-space-size=256', 'test/fixtures/large-bodies.js'],
    { cwd: ROOT },
  )
  expect(stderr).toBe('')
  expect(JSON.parse(stdout)).toEqual({
    numbers: 201,
    members: 201,
    escapes: 201,
    digits: 201,
    zeros: 201,
    deepAndLong: 201,
    formFields: 201,
    formNames: 201,
    formEscapes: 201,
    parts: 201,
    tooDeep: 400,
    tooLarge: 413,
    endless: 413,
    longKey: 400,
  })
})
