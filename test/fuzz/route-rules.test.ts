/** What a route reads from a request or a response: the key in its path, its `unique` value, and `classify` rules. */
import { deepStrictEqual, notStrictEqual, strictEqual } from 'node:assert'
import { gzipSync } from 'node:zlib'
import fc from 'fast-check'
import { test } from 'vitest'
import { isStorableName } from '../../src/engine/storage/store.js'
import { classifierOf } from '../../src/gateway/body-rules.js'
import { loadSettings } from '../../src/gateway/config.js'
import { Router } from '../../src/gateway/router.js'
import { keyOfPath, spellerFor } from '../../src/http/path-key.js'
import { profiles } from '../../src/index.js'
import { damaged, holds, jsonOf, pieces, text } from '../support/fuzz.js'
import { guarded } from '../support/guarded.js'

const PATTERN = '/pix/:payment/refunds/:id'

/** The library's, and the gateway's. */
function spellers() {
  const routes = [{ route: `PUT ${PATTERN}`, keyFromPath: true }]
  const settings = loadSettings({ upstream: 'http://127.0.0.1:1', tenant: 'fixed:shop', routes }, {})
  const rule = new Router(guarded().guard, settings).ruleFor({ method: 'PUT', headers: {} }, '/pix/a/refunds/b')
  return [spellerFor('PUT', PATTERN), rule.speller]
}

test('a path has one key under every spelling, and other ids have another', () => {
  const both = spellers()
  const id = fc
    .tuple(pieces(...'aA1/\\;%?#. ñ💸', '%2F', '%41'), fc.constantFrom('', '', 'x'.repeat(250)))
    .map(([end, start]) => start + end)
    .filter((one) => !/^\.{0,2}$/.test(one))
  const everyByte = (one) => Buffer.from(one).toString('hex').replace(/../g, '%$&')
  const spelling = fc.record({
    escape: fc.constantFrom(encodeURIComponent, everyByte),
    word: fc.constantFrom('/refunds/', '/REFUNDS/', '//refunds/./', '/r%65funds/', '/x/../refunds/'),
    end: fc.constantFrom('', '/', '?a=/b', ';jsessionid=1'),
  })
  const urlOf = ([payment, id], { escape: escaped, word, end }) => `/pix/${escaped(payment)}${word}${escaped(id)}${end}`
  const property = fc.property(id, id, id, spelling, spelling, (payment, id, other, first, second) => {
    for (const speller of both) {
      const keyOf = (ids, spelling) => keyOfPath(speller(urlOf(ids, spelling)))
      const key = keyOf([payment, id], first)
      strictEqual(keyOf([payment, id], second), key)
      if (other !== id) notStrictEqual(keyOf([payment, other], second), key)
      if (payment !== id) notStrictEqual(keyOf([id, payment], second), key)
    }
  })
  holds(property, { oneIn: 2 })
})

test('any path gives a key that can be stored', () => {
  const both = spellers()
  const noise = pieces(...'/\\;%.?#\0\ud800ñ', '%00', '%ff', '%ed%a0%80', '..')
  const property = fc.property(noise, noise, fc.nat(300), (payment, id, length) =>
    both.every((speller) => isStorableName(keyOfPath(speller(`/pix/${payment}/refunds/${'💸'.repeat(length)}${id}`)))),
  )
  holds(property, { oneIn: 2 })
})

test.each([
  ['a pointer', '/order/id'],
  ['a function', (_request, json) => json.order.id],
])('with %s for unique, a second key runs only if its value is another', async (_kind, unique) => {
  const { send, runs } = guarded({}, undefined, { unique })
  const digits = fc.constantFrom('7', '-7', '70', '9007199254740992', '9007199254740993')
  const word = fc.oneof(
    digits,
    pieces(...'aA "\\ñ').map((end) => `o${end}`),
  )
  const escaped = (one) => `"${one.replace(/./g, (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, '0')}`)}"`
  const given = fc.oneof(
    digits.map((value) => ({ value, source: value })),
    word.map((value) => ({ value, source: JSON.stringify(value) })),
    word.map((value) => ({ value, source: escaped(value) })),
    fc.constantFrom('null', 'true', '1.5', '""', '" "', '"undefined"', '[7]', '{}').map((source) => ({ source })),
  )
  let count = 0
  const property = fc.asyncProperty(fc.array(given, { minLength: 2, maxLength: 3 }), async (requests) => {
    const headers = { tenant: `shop-${count++}`, 'content-type': 'application/json' }
    const taken = new Set()
    for (const [at, { value, source }] of requests.entries()) {
      const before = runs.length
      const { status } = await send(`key-${at}`, `{"id":${at},"order":{"id": ${source} }}`, headers)
      const expected = value === undefined ? [400, 0] : taken.has(value) ? [409, 0] : [201, 1]
      deepStrictEqual([status, runs.length - before], expected)
      taken.add(value)
    }
  })
  await holds(property, { oneIn: 20 })
})

const NAMES = ['status', 'a/b', '0', '__proto__']
const WORDS = ['ok', 'OK', 'ñ"', 704, '704', 1.5, true, null, '']
const rules = fc.array(
  fc.record({
    steps: fc.array(fc.constantFrom(...NAMES), { minLength: 1, maxLength: 2 }),
    equals: fc.subarray(WORDS.map(String), { minLength: 1 }),
    outcome: fc.constantFrom('executed', 'not-executed', 'unknown'),
  }),
  { minLength: 1, maxLength: 3 },
)
const body = jsonOf(NAMES, fc.constantFrom(...WORDS)).map((value) => JSON.stringify({ status: value, 0: value }))

test('classify gives the outcome of the first rule that matches, and frees no key on a body that it cannot read', async () => {
  const isContainer = (one) => typeof one === 'object' && one !== null
  const memberOf = (parent, name) => (isContainer(parent) ? new Map(Object.entries(parent)).get(name) : undefined)
  function expected(rules, source, status) {
    let parsed
    try {
      parsed = JSON.parse(source.replace(/^\ufeff/, ''))
    } catch {
      return status === 200 && rules.every(({ outcome }) => outcome !== 'unknown') ? undefined : 'unknown'
    }
    return rules.find(({ steps, equals }) => {
      const member = steps.reduce(memberOf, parsed)
      return member !== undefined && !isContainer(member) && equals.includes(String(member))
    })?.outcome
  }
  // A number is compared as it is written, so damage must not write 1.5 as 1.50.
  const source = fc.oneof(
    body,
    body,
    damaged(
      body,
      text.map((noise) => noise.replace(/[\d.]/g, '')),
    ),
  )
  const property = fc.asyncProperty(
    rules,
    source,
    fc.constantFrom(200, 402, 500),
    fc.nat(7),
    async (rules, source, status, coding) => {
      const pointed = rules.map((rule) => ({
        ...rule,
        pointer: rule.steps.map((step) => `/${step.replace('/', '~1')}`).join(''),
      }))
      const classify = classifierOf(pointed, { responseBytes: 100_000, jsonDepth: 20 }, () => profiles.ietf)
      const response =
        coding === 0
          ? { headers: { 'content-encoding': 'gzip' }, body: gzipSync(source) }
          : { headers: {}, body: Buffer.from(source) }
      strictEqual(await classify({ status, ...response }), expected(rules, source, status))
    },
  )
  await holds(property)
})
