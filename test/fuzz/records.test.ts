/** A record as it is stored, in each format. */
import { deepStrictEqual } from 'node:assert'
import { crc32 } from 'node:zlib'
import fc from 'fast-check'
import { expect, test } from 'vitest'
import { releasedVersion } from '../../harness/released.js'
import { standingIn, standingOf, tallyOf } from '../../src/engine/standing.js'
import { decodeRecord, encodeRecord } from '../../src/engine/storage/codec.js'
import { UnreadableRecordError } from '../../src/engine/storage/store.js'
import formatOne from '../fixtures/records-format-1.json'
import { holds, name, text } from '../support/fuzz.js'
import { guarded } from '../support/guarded.js'

async function storedRow() {
  const { send, store } = guarded({ profile: 'cord' }, () => new Response('failed', { status: 500 }), {
    labels: () => ({ order: 'ñ' }),
  })
  await send('k')
  return (await store.get({ tenant: 'shop', key: 'k' })).row
}

test('a record reads back as it was written, and any damage is an error', async () => {
  const row = await storedRow()
  expect(encodeRecord(decodeRecord(row))).toEqual(row.body)
  const property = fc.property(
    fc.nat(row.body.length - 1),
    fc.integer({ min: 1, max: 255 }),
    fc.boolean(),
    (at, flip, truncate) => {
      const body = Buffer.from(truncate ? row.body.subarray(0, at) : row.body)
      if (!truncate) body[at] ^= flip
      expect(() => decodeRecord({ ...row, body })).toThrow(UnreadableRecordError)
    },
  )
  holds(property)
})

test('nonsense with a true checksum is a record or that same error', async () => {
  const row = await storedRow()
  const property = fc.property(
    fc.nat(row.body.length - 5),
    fc.uint8Array({ minLength: 1, maxLength: 4 }),
    (at, noise) => {
      const body = Buffer.from(row.body)
      Buffer.from(noise).copy(body, 4 + at)
      body.writeUInt32BE(crc32(body.subarray(4)))
      try {
        return decodeRecord({ ...row, body }).key === 'k'
      } catch (error) {
        return error instanceof UnreadableRecordError
      }
    },
  )
  holds(property)
})

const time = fc.integer({ min: 0, max: 2 ** 42 })
const bytes = fc.uint8Array({ minLength: 1, maxLength: 6 }).map(Buffer.from)
const labels = fc.array(fc.tuple(name, text), { maxLength: 2 }).map(Object.fromEntries)
const history = fc.array(
  fc.record({ type: fc.constant('erased'), at: time, by: text, reason: text }, { noNullPrototype: true }),
  { maxLength: 2 },
)
const pick = (object, names) => Object.fromEntries(names.map((member) => [member, object[member]]))

/** Everything in a record that a caller, a handler or an operator can choose. */
const choices = fc.record({
  state: fc.constantFrom('unknown', 'paused', 'completed'),
  key: name,
  operationId: fc.uuid(),
  route: text,
  labels,
  history,
  ignore: fc.array(text, { maxLength: 2 }),
  steps: fc.array(fc.tuple(name, bytes), { maxLength: 3 }),
  input: bytes,
  payload: fc.option(bytes, { nil: undefined }),
})

/** `held` is a real record of an unknown key, which supplies all the rest. */
function recordWith(held, { route, ignore, steps, input, ...chosen }) {
  const record = { ...held, ...chosen, rules: { naming: '', ignore } }
  if (chosen.state === 'completed') return { ...record, attempt: undefined, doubt: undefined, effects: [] }
  const isUnknown = chosen.state === 'unknown'
  const stepOf = ([name, value], at) =>
    isUnknown && at === steps.length - 1
      ? { ...held.effects[0], name, firstStartedAt: 1 }
      : { ...held.effects[0], name, firstStartedAt: 1, state: 'done', starts: [], value }
  const attempt = { ...held.attempt, terms: { ...held.attempt.terms, resumable: true, route } }
  return { ...record, attempt, doubt: isUnknown ? held.doubt : undefined, input, effects: steps.map(stepOf) }
}

test('any text and any bytes in a record come back, and its tally says how it stands', async () => {
  const held = decodeRecord(await storedRow())
  const property = fc.property(choices, (chosen) => {
    const record = recordWith(held, chosen)
    deepStrictEqual(decodeRecord({ ...record, body: encodeRecord(record) }), record)
    if (record.state === 'completed') return tallyOf(record) === undefined
    deepStrictEqual(standingIn(tallyOf(record)), standingOf(record))
  })
  holds(property, { oneIn: 4 })
})

const FORMAT_1_ROW = { tenant: 'shop', key: 'k', revision: 1, claimedAt: 1, writtenAt: 1, expiresAt: 2 }

test('whatever version 0.1.0 encodes is read as it meant it, and survives being written again', async () => {
  const released = await import(`${await releasedVersion()}/dist/core/codec.js`)
  const held = released.decodeRecord({ ...FORMAT_1_ROW, body: Buffer.from(formatOne.held, 'base64') })
  const state = fc.constantFrom('running', 'completed', 'unknown', 'released')
  const chosen = fc.record({ state, operationId: fc.uuid(), labels, history, pinned: fc.boolean() })
  const same = ['state', 'fingerprint', 'operationId', 'labels', 'history', 'pinned']
  const property = fc.property(chosen, text, bytes, (members, route, body) => {
    const response = members.state === 'completed' ? body : undefined
    const old = { ...held, ...members, attempt: { ...held.attempt, route }, response }
    const read = decodeRecord({ ...FORMAT_1_ROW, body: released.encodeRecord(old) })
    deepStrictEqual(
      { ...pick(read, same), route: read.attempt.terms.route, response: read.payload },
      { ...pick(old, same), route, response },
    )
    expect(decodeRecord({ ...FORMAT_1_ROW, body: encodeRecord(read) })).toEqual(read)
  })
  holds(property, { oneIn: 4 })
})

test('nonsense in format 1, with a true checksum, is a record or the error for an unreadable one', () => {
  const stored = fc.constantFrom(...Object.values(formatOne))
  const noise = fc.oneof(bytes, fc.constantFrom('null', '[]', '{}', '0', '"', '\n', '\0').map(Buffer.from))
  const property = fc.property(stored, fc.nat(), noise, (base64, at, added) => {
    const body = Buffer.from(base64, 'base64')
    added.copy(body, 4 + (at % (body.length - 4)))
    body.writeUInt32BE(crc32(body.subarray(4)))
    try {
      return decodeRecord({ ...FORMAT_1_ROW, body }).key === 'k'
    } catch (error) {
      return error instanceof UnreadableRecordError
    }
  })
  holds(property)
})
