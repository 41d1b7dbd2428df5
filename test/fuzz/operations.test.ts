/** What a defined operation stores: waits, signals, undos and batches. Also the records of version 0.2.0. */
import { deepStrictEqual, strictEqual } from 'node:assert'
import { crc32 } from 'node:zlib'
import fc from 'fast-check'
import { expect, test } from 'vitest'
import { releasedVersion } from '../../harness/released.js'
import { infoOf } from '../../src/engine/key-info.js'
import { decodeRecord, encodeRecord } from '../../src/engine/storage/codec.js'
import { UnreadableRecordError } from '../../src/engine/storage/store.js'
import { brokenInvariant } from '../../src/model/invariants.js'
import { rewritten } from '../../src/upgrade/rows.js'
import { holds, jsonOf, name, text } from '../support/fuzz.js'
import { onceWith } from '../support/once.js'

const record = (shape) => fc.record(shape, { noNullPrototype: true })
const maybe = (arbitrary) => fc.option(arbitrary, { nil: undefined, freq: 2 })
const few = (arbitrary) => fc.array(arbitrary, { maxLength: 2 })
const oneOf = fc.constantFrom
const [flag, time, uuid] = [fc.boolean(), fc.integer({ min: 0, max: 2 ** 42 }), fc.uuid()]
const bytes = fc.uint8Array({ minLength: 1, maxLength: 6 }).map(Buffer.from)
const counts = maybe(record({ completed: fc.nat(), refused: fc.nat() }))
const pick = (object, names) => Object.fromEntries(names.split(' ').map((member) => [member, object[member]]))

/** The row of an operation that has run a step, and waits. */
async function waitingRow() {
  const { once, store } = onceWith()
  const order = once.define('order', async (_input, { step, waitFor }) => {
    await step('hold', () => 1, { undo: () => {}, reference: () => 'ch_1' })
    await waitFor('paid', { timeout: '1h' })
  })
  await order('k', 1).catch(() => {})
  await order.signal('k', 'shipped', true)
  return (await store.get({ tenant: 'shop', key: 'k' })).row
}

const effect = record({
  name,
  kind: oneOf('step', 'undo', 'signal', 'sleep', 'batch'),
  reversal: oneOf('none', 'undo', 'unneeded'),
  state: oneOf('done', 'no-effect'),
  starts: fc.constant([]),
  firstStartedAt: time,
  endedAt: maybe(time),
  reference: maybe(text),
  renewals: fc.nat(2),
  needsNewId: flag,
  wakesAt: maybe(time),
  counts,
  inputHash: maybe(uuid),
  transactional: flag,
  repeatableMs: time,
  hasReconciler: flag,
  wasFreed: flag,
  wasRejected: flag,
  hadEffect: flag,
  value: maybe(bytes),
  error: maybe(record({ name: text })),
})
const trace = fc.tuple(effect, maybe(uuid)).map(([one, operationId]) => ({
  ...pick(one, 'name kind state endedAt reference renewals counts'),
  startedAt: one.firstStartedAt,
  operationId,
}))
const signal = record({
  name,
  hash: uuid,
  at: time,
  fate: oneOf('kept', 'taken', 'missed', 'late', 'conflicting'),
  operationId: uuid,
  queue: text,
  value: maybe(bytes),
})

test('waits, undos, signals, batches and their bytes come back from a record, each in its own place', async () => {
  const waiting = decodeRecord(await waitingRow())
  const members = record({
    effects: few(effect),
    trail: few(trace),
    signals: few(signal),
    batches: few(record({ key: name, id: uuid })),
    cancel: record({ by: text, reason: text, undoes: flag }),
    definition: record({ name, version: fc.nat(), isHandedOver: flag }),
    unique: maybe(uuid),
    restarts: fc.nat(3),
    input: maybe(bytes),
    payload: maybe(bytes),
    answer: maybe(bytes),
  })
  const property = fc.property(members, effect, (chosen, wait) => {
    const effects = [...chosen.effects, { ...wait, state: 'waiting' }]
    const trail = chosen.trail.map((one) => ({ ...one, operationId: one.operationId ?? waiting.operationId }))
    const whole = { ...waiting, ...chosen, effects, trail }
    fc.pre(!brokenInvariant(whole))
    deepStrictEqual(decodeRecord({ ...whole, body: encodeRecord(whole) }), whole)
  })
  holds(property, { oneIn: 4 })
})

/** Damage that a checksum cannot show. */
function nonsenseIn(row) {
  const noise = fc.oneof(bytes, oneOf('null', '[]', '{}', '0', '9', '-1', '"', '\n', '\0').map(Buffer.from))
  return fc.tuple(fc.nat(), noise).map(([at, added]) => {
    const body = Buffer.from(row.body)
    added.copy(body, 4 + (at % (body.length - 4)))
    body.writeUInt32BE(crc32(body.subarray(4)))
    return { ...row, body }
  })
}

function isRecordOrUnreadable(row) {
  try {
    return decodeRecord(row).key === 'k'
  } catch (error) {
    return error instanceof UnreadableRecordError
  }
}

test('nonsense in the record of a wait is a record, or the error for an unreadable one', async () => {
  holds(fc.property(nonsenseIn(await waitingRow()), isRecordOrUnreadable))
})

test("a signal's value reaches its wait, a repeat in another order is a duplicate, and another value is refused", async () => {
  const { once } = onceWith()
  const order = once.define('order', (name, { waitFor }) => waitFor(name, { timeout: '1h' }))
  const value = jsonOf(['a', 'b', 'toString'], fc.oneof(text, oneOf(null, false, 0, 1.5)))
  const label = text.map((end) => `s${end.replace(/\p{Cc}/gu, '')}`)
  let count = 0
  const property = fc.asyncProperty(label, value, value, flag, async (name, first, second, isEarly) => {
    const key = `key-${count++}`
    if (!isEarly) await order(key, name).catch(() => {})
    strictEqual(await order.signal(key, name, { first, second }), 'delivered')
    strictEqual(await order.signal(key, name, { second, first }), 'duplicate')
    deepStrictEqual(await order(key, name), { first, second })
    await expect(order.signal(key, name, { first: [first], second })).rejects.toMatchObject({ name: 'OnceError' })
  })
  await holds(property, { oneIn: 40 })
})

const ROW = { tenant: 'shop', key: 'k', open: true, revision: 1, claimedAt: 1, writtenAt: 1, expiresAt: 2 }
const ATTEMPT_ID = 'an-attempt'
const oldStep = record({
  name,
  state: oneOf('done', 'done', 'no-effect', 'running', 'in-doubt'),
  attemptId: oneOf(ATTEMPT_ID, ATTEMPT_ID, 'an-earlier-one', 'lost-1'),
  firstStartedAt: time,
  transactional: flag,
  repeatableMs: time,
  hasReconciler: flag,
  repeats: flag,
  wasFreed: flag,
  value: bytes,
})
const oldTerms = record({
  kind: oneOf('http', 'once'),
  route: text,
  mode: oneOf('whole', 'transaction', 'steps', 'steps', 'observed'),
  leaseMs: time,
  timeoutMs: time,
  graceMs: time,
  retentionMs: time,
  repeatableMs: time,
  secretId: oneOf('', 'abcd'),
  queue: oneOf('', 'a-queue'),
})
const oldRecord = record({
  state: oneOf('running', 'completed', 'unknown', 'released', 'paused'),
  service: oneOf('shop', 'ñ "x"'),
  fingerprint: fc.constant('ab'.repeat(20)),
  rules: record({ naming: text, ignore: few(text) }),
  operationId: uuid,
  keepsId: flag,
  earlierRequests: few(record({ fingerprint: uuid, operationId: uuid, claimedAt: time })),
  startedOver: few(uuid),
  pinned: flag,
  attempt: record({ id: fc.constant(ATTEMPT_ID), terms: oldTerms, startedAt: time, continues: flag, ended: flag }),
  doubt: record({ cause: oneOf('timeout', 'value-not-stored'), attemptId: uuid, since: time, graceEndsAt: time }),
  effectReported: flag,
  verdicts: few(record({ attemptId: uuid, outcome: oneOf('executed', 'not-executed') })),
  steps: few(oldStep),
  input: maybe(bytes),
  payload: maybe(bytes),
  labels: few(fc.tuple(name, text)).map(Object.fromEntries),
  history: few(record({ type: fc.constant('contradiction'), at: time, outcome: fc.constant('executed') })),
  request: oneOf(undefined, 'POST /pay'),
}).map((all) => {
  const { state, attempt } = all
  const hasSteps = attempt.terms.mode === 'steps' && state !== 'completed' && state !== 'released'
  return {
    ...ROW,
    ...all,
    attempt: state === 'running' ? { ...attempt, ended: false } : attempt,
    ...(state !== 'unknown' && { doubt: undefined }),
    ...(state === 'released' && { payload: undefined, effectReported: false }),
    ...(!hasSteps && { steps: [], input: undefined }),
  }
})

/** Only those that version 0.2.0 agrees to write, each with its row. */
async function oldRows() {
  const folder = `${await releasedVersion('0.2.0')}/dist/core`
  const [codec, rules] = [await import(`${folder}/storage/codec.js`), await import(`${folder}/model/invariants.js`)]
  return oldRecord
    .filter((old) => !rules.brokenInvariant(old))
    .map((old) => [old, { ...ROW, body: codec.encodeRecord(old) }])
}

test('whatever version 0.2.0 encodes is read as it meant it, and its migration changes nothing', async () => {
  const same =
    'state service fingerprint rules operationId keepsId earlierRequests startedOver pinned doubt effectReported verdicts input payload labels history request'
  const ofStep = 'name state firstStartedAt transactional repeatableMs hasReconciler wasFreed value'
  const ofTerms = 'kind route leaseMs timeoutMs graceMs retentionMs secretId queue'
  const property = fc.property(await oldRows(), ([old, row]) => {
    const read = decodeRecord(row)
    const { mode } = old.attempt.terms
    deepStrictEqual(pick(read, same), pick(old, same))
    deepStrictEqual(pick(read.attempt.terms, ofTerms), pick(old.attempt.terms, ofTerms))
    if (mode === 'steps') {
      deepStrictEqual(
        read.effects.map((step) => pick(step, ofStep)),
        old.steps.map((step) => pick(step, ofStep)),
      )
    } else {
      // Plain work that may have happened must still be unsettled.
      const states = { running: ['running'], unknown: ['in-doubt'] }[old.state] ?? []
      deepStrictEqual(
        read.effects.map(({ state, transactional }) => [state, transactional]),
        states.map((state) => [state, mode === 'transaction']),
      )
    }
    const migrated = decodeRecord({ ...row, body: rewritten(row, 1).body })
    expect(migrated).toEqual(read)
    expect(infoOf(migrated)).toEqual(infoOf(read))
  })
  holds(property, { oneIn: 8 })
})

test('nonsense in a record of version 0.2.0 never stops the migration', async () => {
  const rows = fc.sample(await oldRows(), { seed: 1, numRuns: 40 }).map(([, row]) => nonsenseIn(row))
  const property = fc.property(fc.oneof(...rows), (row) => {
    const write = rewritten(row, 1)
    return isRecordOrUnreadable(write ? { ...row, body: write.body } : row)
  })
  holds(property)
})
