/** What is read inside a request's body: fields by pointer, ignored fields, forms, parts and content codings. */
import { deepStrictEqual } from 'node:assert'
import { brotliCompressSync, deflateSync, gzipSync } from 'node:zlib'
import fc from 'fast-check'
import { test } from 'vitest'
import { checkJson } from '../../src/fingerprint/canonical.js'
import { fieldIn } from '../../src/fingerprint/fields.js'
import { compileIgnored } from '../../src/fingerprint/ignored.js'
import { isJson, parseJson, sourceAt } from '../../src/fingerprint/json-text.js'
import { atOnce, STRETCH } from '../../src/fingerprint/paced.js'
import { FORM } from '../../src/fingerprint/request.js'
import { labelsIn } from '../../src/gateway/bodies.js'
import { accepts, codingsIn, decode } from '../../src/http/codings.js'
import { fingerprintRequest } from '../support/fingerprints.js'
import { damaged, holds, jsonOf, outcomeOf, pieces, text } from '../support/fuzz.js'

const JSON_TYPE = 'application/json'
const NAMES = ['a', 'b', '0', 'a/b', '~1', '"', ':', '__proto__', 'length']
const value = jsonOf(NAMES, fc.oneof(text, fc.constantFrom(null, true, 0, -7, 1.5)))
const json = fc.tuple(value, fc.constantFrom('', ' ', '\r\n\t')).map(([one, gap]) => JSON.stringify(one, null, gap))
const path = fc.array(fc.constantFrom(...NAMES), { minLength: 1, maxLength: 2 })

const pointerTo = (steps) => steps.map((step) => `/${step.replaceAll('~', '~0').replaceAll('/', '~1')}`).join('')
const isContainer = (one) => typeof one === 'object' && one !== null
const memberOf = (parent, name) => (isContainer(parent) ? new Map(Object.entries(parent)).get(name) : undefined)
const printOf = (body, contentType, ignore = []) =>
  fingerprintRequest(
    { method: 'POST', url: '/', contentType, body },
    { maxDepth: 200, ignored: compileIgnored(ignore) },
  )

test('the paced check and parser agree with JSON.parse, wherever a stretch ends', () => {
  const short = fc.oneof(json, damaged(json))
  const agrees = (source) => {
    if (isJson(source)) deepStrictEqual(atOnce(parseJson(source)), JSON.parse(source))
    return atOnce(checkJson(source, 200)) === isJson(source)
  }
  holds(fc.property(short, agrees), { oneIn: 2 })
  const atAnEdge = fc.property(short, fc.nat(30), fc.boolean(), (source, less, isOfItems) => {
    const padding = isOfItems ? '0,'.repeat(STRETCH.items - less) : `"${'x'.repeat(STRETCH.characters - less)}",`
    return agrees(`[${padding}${source}]`)
  })
  holds(atAnEdge, { oneIn: 40 })
})

test('a pointer finds the same field in the text, in the parsed body and for a label', () => {
  const property = fc.property(json, path, (source, steps) => {
    const [parsed, pointer, bytes] = [JSON.parse(source), pointerTo(steps), Buffer.from(source)]
    const member = steps.reduce(memberOf, parsed)
    const found = sourceAt(source, pointer)
    deepStrictEqual(found && JSON.parse(found), member)
    if (!isContainer(parsed)) return
    const isKey = typeof member === 'string' || Number.isInteger(member)
    const key = isKey ? `${member}` : member === undefined || member === null ? undefined : null
    deepStrictEqual(
      {
        fromText: atOnce(fieldIn(bytes, JSON_TYPE, pointer)),
        fromParsed: atOnce(fieldIn({ parsed }, JSON_TYPE, pointer)),
        label: atOnce(labelsIn(bytes, JSON_TYPE, { label: pointer }, 200)).label,
      },
      { fromText: key, fromParsed: key, label: typeof member === 'object' ? undefined : member?.toString() },
    )
  })
  holds(property, { oneIn: 2 })
})

test('a damaged body has a field or none, and never throws', () => {
  const property = fc.property(damaged(json), path, fc.constantFrom(JSON_TYPE, FORM), (source, steps, type) => {
    const field = atOnce(fieldIn(Buffer.from(source), type, pointerTo(steps)))
    const { label } = atOnce(labelsIn(Buffer.from(source), type, { label: pointerTo(steps) }, 200))
    return typeof (field ?? '') === 'string' && typeof (label ?? '') === 'string'
  })
  holds(property, { oneIn: 4 })
})

test('two bodies match if they differ only in ignored members, and else they do not', () => {
  const without = (one, [step, ...rest]) => {
    if (!isContainer(one)) return one
    const isMeant = (name) => step === '*' || step === name
    const kept = Object.entries(one)
      .filter(([name]) => rest.length > 0 || !isMeant(name))
      .map(([name, member]) => [name, isMeant(name) ? without(member, rest) : member])
    return Array.isArray(one) ? kept.map(([, item]) => item) : Object.fromEntries(kept)
  }
  const small = jsonOf(['a', 'b'], fc.constantFrom(1, 2)).map((a) => ({ a }))
  const steps = fc.constantFrom(['a'], ['a', 'b'], ['*', 'a'], ['a', '*', 'b'], ['a', '0', 'a'])
  const property = fc.property(small, small, steps, (one, other, ignored) => {
    const print = (body, ignore?) => printOf(Buffer.from(JSON.stringify(body)), JSON_TYPE, ignore)
    const ignore = [pointerTo(ignored)]
    const isSame = print(without(one, ignored)) === print(without(other, ignored))
    deepStrictEqual(printOf({ parsed: one }, JSON_TYPE, ignore), print(one, ignore))
    deepStrictEqual(print(without(one, ignored), ignore), print(one, ignore))
    return (print(one, ignore) === print(other, ignore)) === isSame
  })
  holds(property, { oneIn: 4 })
})

test('an entry of ignore is taken, or refused with its reason', () => {
  const property = fc.property(pieces('/', 'a', '*', '~', '~1', '.', ',', ' ', '[]', '$'), (entry) => {
    const { value: ignored, refusal } = outcomeOf(() => compileIgnored([entry]), /^ignore has .*, which /)
    return refusal !== undefined || ignored.size === 1
  })
  holds(property)
})

const fields = fc.array(fc.tuple(fc.constantFrom('a', 'b', 'a[b]', 'ñ', 'sentAt'), text), { maxLength: 4 })

test("a form's fields are found, and neither their escapes nor an ignored field changes its fingerprint", () => {
  const escaped = (part) => Buffer.from(part).toString('hex').replace(/../g, '%$&')
  const property = fc.property(fields, (pairs) => {
    const form = Buffer.from(`${new URLSearchParams([['first', ''], ...pairs])}`)
    const kept = pairs.filter(([name]) => name !== 'sentAt')
    const respelled = Buffer.from([...kept.map((pair) => pair.map(escaped).join('=')), 'first='].join('&'))
    deepStrictEqual(atOnce(fieldIn(form, FORM, '/a/b')), pairs.find(([name]) => name === 'a[b]')?.[1])
    return printOf(form, FORM, ['sentAt']) === printOf(respelled, FORM, ['sentAt'])
  })
  holds(property, { oneIn: 4 })
})

test('multipart bodies match under any boundaries if their parts are the same, and else they do not', () => {
  const content = pieces('x', '\r\n', '--', '--a', 'name="sentAt"', 'Content-Disposition: form-data; ')
  const parts = fc.array(fc.tuple(fc.constantFrom('a', 'sentAt'), fc.oneof(fc.constant('x'), content)), {
    maxLength: 3,
  })
  const print = (pairs, boundary) => {
    const part = ([name, body]) => `--${boundary}\r\nContent-Disposition: form-data; name="${name}"\r\n\r\n${body}\r\n`
    const body = Buffer.from(`${pairs.map(part).join('')}--${boundary}--\r\n`)
    return printOf(body, `multipart/form-data; boundary="${boundary}"`, ['sentAt'])
  }
  const kept = (pairs) => JSON.stringify(pairs.filter(([name]) => name !== 'sentAt'))
  const property = fc.property(parts, parts, (one, other) => {
    return (print(one, 'one') === print(other, 'the other')) === (kept(one) === kept(other))
  })
  holds(property, { oneIn: 4 })
})

test('a body comes out of its codings up to the limit, and a damaged one is bytes or nothing', () => {
  const compress = {
    gzip: gzipSync,
    'X-GZIP': gzipSync,
    deflate: deflateSync,
    br: brotliCompressSync,
    identity: Buffer.from,
  }
  const codings = fc.array(fc.constantFrom(...Object.keys(compress)), { maxLength: 3 })
  const property = fc.asyncProperty(text, fc.nat(40), codings, fc.nat(), async (unit, times, names, at) => {
    const plain = Buffer.from(unit.repeat(times))
    const body = names.reduce((bytes, name) => compress[name](bytes), Buffer.from(plain))
    const applied = codingsIn(names.join(' , '))
    deepStrictEqual(await decode(body, applied, 10_000), plain)
    if (applied.length > 0 && plain.length > 1)
      deepStrictEqual(await decode(body, applied, plain.length - 1), 'too-large')
    body[at % body.length] ^= 1
    const harmed = await decode(body, applied, 10_000)
    return harmed === undefined || harmed === 'too-large' || harmed.length <= 10_000
  })
  return holds(property, { oneIn: 20 })
})

test('a coding is accepted by its own weight, or else by that of *', () => {
  const entry = fc.tuple(fc.constantFrom('gzip', 'br', '*'), fc.constantFrom(undefined, '0', '0.000', '0.5', '1'))
  const entries = fc.uniqueArray(entry, { selector: ([name]) => name })
  const property = fc.property(entries, fc.constantFrom('', ' '), (weights, gap) => {
    const spelled = ([name, weight]) => (weight ? `${name.toUpperCase()}${gap};${gap}q=${weight}` : name)
    const [, weight = '1'] = weights.find(([name]) => name === 'gzip') ??
      weights.find(([name]) => name === '*') ?? ['', '0']
    return accepts(weights.map(spelled).join(`,${gap}`), 'gzip') === Number(weight) > 0
  })
  holds(property, { oneIn: 2 })
})
