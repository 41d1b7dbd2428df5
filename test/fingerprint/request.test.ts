import fc from 'fast-check'
import { describe, expect, test } from 'vitest'
import { NestingError } from '../../src/fingerprint/canonical.js'
import { compileIgnored } from '../../src/fingerprint/ignored.js'
import { sourceAt } from '../../src/fingerprint/json-text.js'
import { fingerprintRequest } from '../support/fingerprints.js'

const FORM = 'application/x-www-form-urlencoded'
const seeded = { seed: 20_261_231, numRuns: Number(process.env.FUZZ_RUNS ?? 400) }

function print(body, { contentType = 'application/json', url = '/pay', method = 'POST', ignore = [] } = {}) {
  const request = { method, url, contentType, body: typeof body === 'string' ? Buffer.from(body) : body }
  return fingerprintRequest(request, { maxDepth: 200, ignored: compileIgnored(ignore) })
}

const multipart = (boundary, fields) => [
  `${fields.map(([name, value]) => `--${boundary}\r\nContent-Disposition: form-data; name="${name}"\r\n\r\n${value}\r\n`).join('')}--${boundary}--\r\n`,
  { contentType: `multipart/form-data; boundary=${boundary}` },
]

describe('the same request', () => {
  test.each([
    ['nested members reordered', ['{"a":{"x":1,"y":2},"b":3}'], ['{"b":3,"a":{"y":2,"x":1}}']],
    ['white space and a BOM', ['{"a":[1,2]}'], ['\ufeff {\r\n\t"a" : [ 1 , 2 ] }\n']],
    ['escapes', ['{"ñ/":"💸"}'], ['{"\\u00f1\\/":"\\ud83d\\udcb8"}']],
    ['spellings of a number', ['[5000,0.5,0]'], ['[5.000E+3,50e-2,-0.0]']],
    ['no type', ['{"a":1,"b":2}'], ['{"b":2,"a":1}', { contentType: '' }]],
    ['text/plain', ['{"a":1,"b":2}'], ['{"b":2,"a":1}', { contentType: 'text/plain;charset=UTF-8' }]],
    ["curl's default type", ['{"a":1,"b":2}'], ['{"b":2,"a":1}', { contentType: FORM }]],
    ['query names reordered', ['', { url: '/p?a=1&b=x+y&a=2' }], ['', { url: '/p?b=x%20y&a=1&a=2' }]],
    ['form names reordered', ['a=1&b%5Bc%5D=2', { contentType: FORM }], ['b[c]=2&a=1', { contentType: FORM }]],
    ['another boundary', multipart('one', [['a', 1]]), multipart('two', [['a', 1]])],
    ['an ignored member', ['{"a":1,"m":{"at":1}}', { ignore: ['/m/at'] }], ['{"m":{},"a":1}', { ignore: ['/m/at'] }]],
    ['an ignored parameter', ['', { url: '/p?ts=1', ignore: ['ts'] }], ['', { url: '/p?ts=2', ignore: ['ts'] }]],
    [
      'an ignored form field',
      ['m[at]=1', { contentType: FORM, ignore: ['/m/at'] }],
      ['m[at]=2', { contentType: FORM, ignore: ['/m/at'] }],
    ],
    ['the parsed value', ['{"a":5e3,"b":["x",null]}'], [{ parsed: { b: ['x', null], a: 5000 } }]],
  ])('%s', (_name, one, other) => expect(print(...one)).toBe(print(...other)))
})

describe('a different request', () => {
  test.each([
    ['array order', ['[1,2]'], ['[2,1]']],
    ['numbers past 2^53', ['{"account":9007199254740992}'], ['{"account":9007199254740993}']],
    ['numbers past a double', ['[1e400]'], ['[2e400]']],
    ['huge exponents', ['[1e9007199254740992]'], ['[1e9007199254740993]']],
    ['a string and a number', ['{"a":"12"}'], ['{"a":12}']],
    ['leading zeros', ['{"a":"0012"}'], ['{"a":12}']],
    ['null and absent', ['{"a":null}'], ['{}']],
    ['lone surrogates', ['"\\ud800"'], ['"\\ud801"']],
    ['bytes that are not UTF-8', [Buffer.from('22fe22', 'hex')], [Buffer.from('22ff22', 'hex')]],
    ['a repeated name', ['{"a":1,"a":2}'], ['{"a":2}']],
    ['a name repeated through an escape', ['{"a":1,"\\u0061":2}'], ['{"\\u0061":2,"a":1}']],
    ['malformed JSON, respaced', ['{"a":1,}'], ['{"a": 1,}']],
    ['the path', ['{}', { url: '/a' }], ['{}', { url: '/b' }]],
    ['the method', ['{}'], ['{}', { method: 'PATCH' }]],
    ['order within one name', ['', { url: '/p?a=1&a=2' }], ['', { url: '/p?a=2&a=1' }]],
    ['escapes that are not UTF-8', ['a=%FE', { contentType: FORM }], ['a=%FF', { contentType: FORM }]],
    ['an escaped separator', ['a=1%26b%3D2', { contentType: FORM }], ['a=1&b=2', { contentType: FORM }]],
    ["a part's content", multipart('one', [['a', 1]]), multipart('one', [['a', 2]])],
    [
      'a nested name like an ignored one',
      ['{"m":{"ts":1}}', { ignore: ['ts'] }],
      ['{"m":{"ts":2}}', { ignore: ['ts'] }],
    ],
    [
      'JSON under a binary type',
      ['{"a":1}', { contentType: 'application/octet-stream' }],
      ['{ "a":1}', { contentType: 'application/octet-stream' }],
    ],
    ['the start of a long array', [`[0${',1'.repeat(9000)}]`], [`[2${',1'.repeat(9000)}]`]],
  ])('%s', (_name, one, other) => expect(print(...one)).not.toBe(print(...other)))
})

test('200 levels are taken, and 201 refused', () => {
  expect(print('['.repeat(200) + ']'.repeat(200))).toMatch(/^[0-9a-f]{40}$/)
  expect(() => print('['.repeat(201) + ']'.repeat(201))).toThrow(NestingError)
})

test('stored fingerprints keep their value', () => {
  expect([
    print('{"amount":5000,"to":["a",null]}', { url: '/pay?b=2&a=1' }),
    print('a=1', { contentType: FORM }),
    print(...multipart('x', [['a', 1]])),
  ]).toMatchInlineSnapshot(`
    [
      "08528efeb41e90b5032f87adf47ccec6f65a96f3",
      "a01a2eca71cf33288c9096648168285d23b698c9",
      "611b5b3350b2c1a982dd2629f8158b6b7f1df644",
    ]
  `)
})

describe('properties', () => {
  // Small alphabets, so that two values are often nearly the same.
  const text = fc.string({
    unit: fc.constantFrom('a', '"', '\\', ',', ':', '#', 'é', '\n', '\ud800', '\udc00', '1'),
    maxLength: 3,
  })
  const number = fc.record({
    digits: fc.oneof(fc.bigInt(-12n, 12n), fc.bigInt(2n ** 53n, 2n ** 53n + 3n)),
    power: fc.integer({ min: -2, max: 2 }),
  })
  const { value } = fc.letrec((tie) => ({
    value: fc.oneof(
      { maxDepth: 3 },
      fc.constantFrom(null, true, false),
      text,
      number,
      fc.array(tie('value'), { maxLength: 3 }),
      fc
        .uniqueArray(fc.tuple(text, tie('value')), { maxLength: 3, selector: ([name]) => name })
        .map((members) => new Map(members)),
    ),
  }))

  /** One of the many ways to write the value. */
  function spell(item, choices) {
    const choose = (count) => choices.next().value % count
    const space = () => ['', ' ', '\r\n\t'][choose(3)]
    if (typeof item === 'string') {
      return choose(2)
        ? JSON.stringify(item)
        : `"${item.replace(/[\s\S]/g, (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, '0')}`)}"`
    }
    if (Array.isArray(item)) return `[${space()}${item.map((child) => spell(child, choices) + space())}]`
    if (item instanceof Map) {
      const members = [...item].map(
        ([name, child]) => `${spell(name, choices)}${space()}:${space()}${spell(child, choices)}`,
      )
      return `{${choose(2) ? members.reverse() : members}${space()}}`
    }
    if (typeof item?.digits !== 'bigint') return `${item}`
    const zeros = choose(3)
    return `${item.digits * 10n ** BigInt(zeros)}${['', '.0', '.000'][choose(3)]}${'eE'[choose(2)]}${item.power - zeros}`
  }

  /** The oracle: it knows the values, and never sees their text. */
  function equal(a, b) {
    if (a instanceof Map)
      return (
        b instanceof Map &&
        a.size === b.size &&
        [...a].every(([name, child]) => b.has(name) && equal(child, b.get(name)))
      )
    if (Array.isArray(a))
      return Array.isArray(b) && a.length === b.length && a.every((child, at) => equal(child, b[at]))
    const scaled = (item) => (typeof item?.digits === 'bigint' ? item.digits * 10n ** BigInt(item.power + 2) : item)
    return scaled(a) === scaled(b)
  }

  const choices = fc.infiniteStream(fc.nat(5))

  test('equal values match, however they are written', () => {
    fc.assert(
      fc.property(
        value,
        choices,
        (item, stream) => void expect(print(spell(item, stream))).toBe(print(spell(item, stream))),
      ),
      seeded,
    )
  })

  test('among many values, two match only if they are equal', () => {
    const property = fc.property(fc.array(value, { minLength: 20, maxLength: 20 }), choices, (items, stream) => {
      const prints = items.map((item) => print(spell(item, stream)))
      return items.every((a, i) => items.every((b, j) => (prints[i] === prints[j]) === equal(a, b)))
    })
    fc.assert(property, seeded)
  })

  test('two forms match only if each name has the same values in the same order', () => {
    const word = fc.string({ unit: fc.constantFrom('a', '&', '=', '+', ' ', '%'), maxLength: 1 })
    const meaning = (fields) => JSON.stringify(fields.toSorted(([a], [b]) => Number(a > b) - Number(a < b)))
    const property = fc.property(
      fc.array(fc.array(fc.tuple(word, word), { maxLength: 2 }), { minLength: 20, maxLength: 20 }),
      (forms) => {
        const prints = forms.map((fields) => print(`${new URLSearchParams(fields)}`, { contentType: FORM }))
        return forms.every((a, i) => forms.every((b, j) => (prints[i] === prints[j]) === (meaning(a) === meaning(b))))
      },
    )
    fc.assert(property, seeded)
  })

  test('a pointer finds the text of a member', () => {
    const property = fc.property(fc.dictionary(fc.string(), fc.jsonValue(), { minKeys: 1 }), (object) =>
      Object.entries(object).every(([name, child]) => {
        const source = sourceAt(JSON.stringify(object, null, 1), `/${name.replaceAll('~', '~0').replaceAll('/', '~1')}`)
        return JSON.stringify(JSON.parse(source)) === JSON.stringify(child)
      }),
    )
    fc.assert(property, seeded)
  })
})
