/** What is stored beside the records: notes, chunks, packed keys, the report's sheets, and a store's state and witnesses. */
import { deepStrictEqual, throws } from 'node:assert'
import fc from 'fast-check'
import { test } from 'vitest'
import { isMarking } from '../../src/engine/claiming/namings.js'
import {
  chunksOf,
  decodeChunk,
  encodeChunk,
  isReference,
  readReference,
  referenceTo,
} from '../../src/engine/storage/chunks.js'
import { decodeNote, encodeNote } from '../../src/engine/storage/notes.js'
import { UnreadableRecordError } from '../../src/engine/storage/store.js'
import { entryOf, markingIn } from '../../src/gateway/tenants/markers.js'
import { COUNT_NAMES, Sheet } from '../../src/http/report/sheet.js'
import { packResponse, statusIn, unpackResponse } from '../../src/http/response.js'
import { Witnesses } from '../../src/stores/kit/loss-check.js'
import { packId, packKey, unpackId, unpackKey } from '../../src/stores/kit/packed-key.js'
import { identityRow, newestState } from '../../src/stores/kit/state.js'
import { idIn, rowIn, rowName } from '../../src/stores/redis/layout.js'
import { damaged, holds, jsonOf, name, outcomeOf, text } from '../support/fuzz.js'

const damage = fc.record({ at: fc.nat(), flip: fc.integer({ min: 1, max: 255 }), isCut: fc.boolean() })

function withDamage(whole, { at, flip, isCut }) {
  if (isCut) return whole.subarray(0, at % whole.length)
  const copy = Buffer.from(whole)
  copy[at % whole.length] ^= flip
  return copy
}

test('a note reads back, and any damage to it is an error', () => {
  const property = fc.property(jsonOf(['a', '__proto__'], text), damage, (value, harm) => {
    deepStrictEqual(decodeNote(encodeNote(value)), value)
    throws(() => decodeNote(withDamage(encodeNote(value), harm)), UnreadableRecordError)
  })
  holds(property, { oneIn: 2 })
})

test('a marking reads back, whatever the order of its ignored fields', () => {
  const property = fc.property(text, fc.array(text, { maxLength: 3 }), (naming, ignore) => {
    const entry = entryOf({ naming, ignore })
    deepStrictEqual(markingIn(entry), { naming, ignore: ignore.toSorted() })
    return isMarking(entry) && entry === entryOf({ naming, ignore: ignore.toReversed() })
  })
  holds(property, { oneIn: 2 })
})

test('chunks join to their payload, and one that is damaged or out of its place is an error', () => {
  const nearAnEdge = fc.tuple(fc.integer({ min: 1, max: 2 }), fc.integer({ min: -2, max: 2 }))
  const size = fc.oneof(
    fc.integer({ min: 3, max: 99 }),
    nearAnEdge.map(([chunks, more]) => chunks * 262_144 + more),
  )
  const property = fc.property(size, fc.uint8Array({ minLength: 1 }), damage, (length, filling, harm) => {
    const payload = Buffer.alloc(length, filling)
    const packed = referenceTo(payload)
    const reference = readReference(packed)
    const chunks = chunksOf(reference)
    const bodies = chunks.map((chunk) => encodeChunk(reference, chunk, payload))
    throws(() => decodeChunk(reference, chunks[0], withDamage(bodies[0], harm)), UnreadableRecordError)
    if (chunks.length > 1) throws(() => decodeChunk(reference, chunks[0], bodies[1]), UnreadableRecordError)
    const joined = Buffer.concat(chunks.map((chunk, at) => decodeChunk(reference, chunk, bodies[at])))
    return isReference(packed) && joined.equals(payload) && payload.subarray(0, 3).equals(reference.beginning)
  })
  holds(property, { oneIn: 20 })
})

test('a response reads back, whatever its headers and its body hold', () => {
  const status = fc.integer({ min: 200, max: 599 })
  const property = fc.property(status, text, fc.uint8Array().map(Buffer.from), (status, value, body) => {
    const response = { status, headers: { 'x-one': value, link: [value, '\0'] }, body }
    deepStrictEqual(unpackResponse(packResponse(response)), response)
    return statusIn(packResponse(response)) === status
  })
  holds(property, { oneIn: 2 })
})

test("a tenant and a key come back from each store's packing", () => {
  const nearlyUuid = fc.oneof(
    fc.uuid().map((uuid) => uuid.toUpperCase()),
    fc.uuid().map((uuid) => `${uuid}\n`),
    fc.uuid().map((uuid) => `00000000${uuid.slice(8, -2)}00`),
  )
  const property = fc.property(name, fc.oneof(name, nearlyUuid), (tenant, key) => {
    const id = { tenant, key }
    deepStrictEqual({ sql: unpackId(packId(id)), redis: idIn(rowName(id)) }, { sql: id, redis: id })
    return unpackKey(packKey(key)) === key
  })
  holds(property)
})

test('any value in Redis is a row, so that a damaged key stays taken', () => {
  const property = fc.property(fc.uint8Array({ maxLength: 60, size: 'max' }), (value) => {
    const { revision, expiresAt, body } = rowIn({ tenant: 't', key: 'k' }, Buffer.from(value))
    return Number.isSafeInteger(revision) && Number.isSafeInteger(expiresAt) && body.length <= value.length
  })
  holds(property)
})

test("a store's state has its identity, or is reported as damaged", () => {
  const row = identityRow()
  const stopped = JSON.stringify({ id: 'an-id', stopped: { cause: 'lost-writes', detail: 'emptied', at: 1 } })
  const body = fc.oneof(damaged(fc.constant(stopped)), fc.json({ maxDepth: 1 }))
  const property = fc.property(body, (json) => {
    const read = () => newestState([{ row: { ...row, body: Buffer.from(json) } }])
    const { value, refusal } = outcomeOf(read, /state .* is damaged/)
    return refusal !== undefined || (typeof value.id === 'string' && value.revision === row.revision)
  })
  holds(property, { oneIn: 2 })
})

test('witnesses miss a loss only if the store still has every acknowledged batch', () => {
  const wave = fc.array(fc.constantFrom('acknowledged', 'acknowledged', 'unheard', 'failed'), { maxLength: 3 })
  const property = fc.asyncProperty(fc.array(wave, { maxLength: 6 }), fc.nat(20), async (waves, kept) => {
    const log = []
    const commit = async ({ calls: [{ id }] }) => {
      const found = log.slice(0, kept).findLast(({ write }) => write.key === id.key)
      return { answers: [{ now: 0, row: found?.write }] }
    }
    const witnesses = new Witnesses({ commit }, 0)
    for (const fates of waves) {
      const checked = witnesses.latest
      const batches = fates.map((fate) => ({ fate, ...witnesses.next(0) }))
      for (const { fate, witness, call } of batches) {
        if (fate !== 'failed') log.push({ fate, write: call.write })
        if (fate === 'acknowledged') witnesses.acknowledge(witness, checked)
      }
    }
    return (await witnesses.anyLost()) === log.slice(kept).some(({ fate }) => fate === 'acknowledged')
  })
  return holds(property, { oneIn: 4 })
})

test('sheets keep true totals within their bounds, through any folding, storing and adding', () => {
  const bounds = { lines: 4, linesOfATenant: 2, keys: 2, keysOfATenant: 1 }
  const counted = fc.record({
    tenant: fc.constantFrom('a', 'b', '*', 'null', '__proto__', null),
    route: fc.constantFrom('POST /a', 'POST /b', 'POST /c', '*'),
    count: fc.constantFrom(...COUNT_NAMES),
  })
  const property = fc.property(
    fc.array(fc.array(counted, { maxLength: 15, size: 'max' }), { maxLength: 3 }),
    (days) => {
      const sum = new Sheet(bounds)
      for (const day of days) {
        const sheet = new Sheet(bounds)
        for (const { count, ...subject } of day) sheet.count({ service: 's', ...subject }, count, 1)
        sum.add(decodeNote(encodeNote(sheet.contents())))
      }
      const { lines } = sum.contents()
      const totalOf = (name) => lines.reduce((total, { counts }) => total + (counts[name] ?? 0), 0)
      const wanted = (name) => days.flat().filter(({ count }) => count === name).length
      deepStrictEqual(COUNT_NAMES.map(totalOf), COUNT_NAMES.map(wanted))
      return lines.length <= bounds.lines + 1
    },
  )
  holds(property, { oneIn: 8 })
})
