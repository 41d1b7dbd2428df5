/** The requests of the admin port's API, and the cursors of its listings. */
import { deepStrictEqual } from 'node:assert'
import { Readable } from 'node:stream'
import fc from 'fast-check'
import { describe, expect, test } from 'vitest'
import { isInstalled, startStore } from '../../harness/stores.js'
import { createKeys } from '../../src/index.js'
import { answerApi } from '../../src/ops/console/api.js'
import { operatorFinder } from '../../src/ops/console/operators.js'
import { encodeCursor, positionOf } from '../../src/stores/kit/listing.js'
import { damaged, holds, jsonOf, NOT_OURS, name, text } from '../support/fuzz.js'
import { guarded } from '../support/guarded.js'
import { silent } from '../support/http.js'
import { quickOn } from '../support/long.js'
import { onceWith } from '../support/once.js'
import { opened } from '../support/stores.js'

const TOKEN = 'a-token-for-these-tests'
const WAITING = [
  ['order', 1],
  ['order', 2],
  ['refund', 1],
]
const caller = operatorFinder(TOKEN)(TOKEN)

/** The API of a store with three unknown keys, a, b and c, and three that wait: `order 1`, `order 2` and `refund 1`. */
async function apiOn(store?) {
  const service = guarded(store && { store }, () => new Response('', { status: 500 }))
  for (const key of 'abc') await service.send(key)
  const { once } = onceWith({ store: service.store })
  for (const [name, version] of WAITING) {
    const operation = once.define(name, (_input, { waitFor }) => waitFor('paid', { timeout: '1d' }), { version })
    await operation(`${name} ${version}`, 1).catch(() => {})
  }
  const keys = createKeys({ store: service.store, logger: silent })
  return async (path, query, body?) => {
    const headers = { 'content-length': body?.length }
    const req = Object.assign(Readable.from([body ?? '']), { method: body === undefined ? 'GET' : 'POST', headers })
    const url = new URL(`http://admin/api/${path}?${new URLSearchParams(query)}`)
    const [status, answer] = await answerApi(keys, caller, req, url)
    return { status, ...answer }
  }
}

/** A 503 would blame the store for the request's fault. */
function expectAnswerOrRefusal({ status, message = '' }) {
  expect(status, message).toBeOneOf([200, 400, 404, 409])
  expect(message).not.toMatch(NOT_OURS)
}

const odd = fc.oneof(
  text,
  fc.constantFrom('', '\0', '\ud800', 'x'.repeat(256), '1e999', '-1', '1.5', '99999999d', '2026-02-30T00:00Z'),
)

test('any query is answered, or refused with its reason', async () => {
  const api = await apiOn()
  const names =
    'tenant key state label definition version search exact operationId contradicted cause route since until olderThan newerThan after limit days __proto__'
  const good = fc.constantFrom(
    'shop',
    'a',
    'unknown',
    'open',
    'waiting',
    'order',
    'a=b',
    'true',
    '*',
    '1h',
    '1',
    '2026-01-01T00:00Z',
  )
  const query = fc.array(fc.tuple(fc.constantFrom(...names.split(' ')), fc.oneof(good, odd)), { maxLength: 2 })
  const property = fc.asyncProperty(fc.constantFrom('keys', 'keys', 'key', 'report'), query, async (path, pairs) =>
    expectAnswerOrRefusal(await api(path, pairs)),
  )
  await holds(property, { oneIn: 8 })
})

test('a definition and a version list just the keys that began with them', async () => {
  const api = await apiOn()
  const definition = fc.oneof(fc.constantFrom('order', 'refund', 'Order'), damaged(fc.constant('order')))
  const version = fc.oneof(fc.constantFrom('1', '2', '3'), odd)
  const query = fc.record(
    { state: fc.constantFrom('waiting', 'open'), definition, version },
    { requiredKeys: ['definition'] },
  )
  const property = fc.asyncProperty(query, async (given) => {
    const { status, keys } = await api('keys', given)
    if (status === 400) return given.version !== undefined && !/^[1-9]\d{0,8}$/.test(given.version)
    const wanted = WAITING.filter(
      ([name, version]) => name === given.definition.trim() && version === Number(given.version ?? version),
    )
    deepStrictEqual(
      keys.map(({ key }) => key).sort(),
      wanted.map((one) => one.join(' ')),
    )
  })
  await holds(property, { oneIn: 8 })
})

test('any change to a good request is carried out, or refused with its reason', async () => {
  const api = await apiOn()
  const [id, signature] = [
    { tenant: 'shop', key: 'a' },
    { by: 'Ana', reason: 'asked' },
  ]
  const executed = { outcome: 'executed', response: { status: 201, body: '{}' } }
  const request = fc.constantFrom(
    ['resolve', { ...id, ...signature, ...executed }],
    ['resolve', { ...id, key: 'b', ...signature, outcome: 'not-executed' }],
    ['resolve-many', { keys: [{ ...id, key: 'b', attemptId: 'x' }], ...signature, ...executed, dryRun: true }],
    ['resolve', { ...id, key: 'c', ...signature, outcome: 'not-executed', newId: true }],
    ['cancel', { ...id, key: 'order 1', ...signature, undo: true }],
    ['cancel', { ...id, key: 'order 2', ...signature, undo: false, dryRun: true }],
    ['mark-handled', { ...id, ...signature }],
    ['free', { ...id, ...signature }],
    ['mark-taken', { ...id, key: 'forgotten', ...signature }],
    ['erase', { ...id, key: 'c', ...signature }],
  )
  const members =
    'tenant key by reason revision retention step attemptId response value keys until undo newId dryRun'.split(' ')
  const value = fc.oneof(
    odd,
    jsonOf(['status', 'headers', 'body', 'a b', 'toString'], fc.oneof(odd, fc.constantFrom(null, 201, 1e99, 0.5))),
  )
  const changed = fc
    .tuple(request, fc.constantFrom(...members), value)
    .map(([[path, body], member, given]) => [path, JSON.stringify({ ...body, [member]: given })])
  const broken = request.chain(([path, body]) =>
    fc.tuple(fc.constant(path), damaged(fc.constant(JSON.stringify(body)))),
  )
  const property = fc.asyncProperty(fc.oneof(changed, changed, broken), async ([path, body]) =>
    expectAnswerOrRefusal(await api(path, [], body)),
  )
  await holds(property, { oneIn: 8 })
})

test('a cursor gives back its position', () => {
  const property = fc.property(fc.maxSafeNat(), name, name, (at, key, tenant) =>
    deepStrictEqual(positionOf(encodeCursor([at, key, tenant])), { at, key, tenant }),
  )
  holds(property, { oneIn: 2 })
})

for (const kind of ['sqlite', 'postgres', 'redis', 'mariadb', 'mongodb']) {
  describe.skipIf(!isInstalled(kind))(kind, quickOn(['sqlite', 'postgres', 'redis'], kind), () => {
    test('a cursor that was tampered with gives a page, or is refused', async () => {
      const api = await apiOn(await opened((await startStore(kind)).url))
      const listings = []
      for (const query of [{}, { state: 'open' }, { tenant: 'shop' }]) {
        const [source, cursor] = (await api('keys', { ...query, limit: '1' })).next.split('.')
        listings.push({ query, source, parts: JSON.parse(Buffer.from(cursor, 'base64url').toString()) })
      }
      const part = fc.oneof(
        odd.map((one) => JSON.stringify(one)),
        fc.constantFrom('1e999', '1e30', '-1', '0.5', '7', 'null', '[]'),
      )
      const property = fc.asyncProperty(fc.nat(2), fc.nat(), part, async (listing, at, given) => {
        const { query, source, parts } = listings[listing]
        const json = `[${parts.map((one) => JSON.stringify(one)).with(at % parts.length, given)}]`
        expectAnswerOrRefusal(
          await api('keys', { ...query, after: `${source}.${Buffer.from(json).toString('base64url')}` }),
        )
      })
      await holds(property, { oneIn: 50 })
    })
  })
}
