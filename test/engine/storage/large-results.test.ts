import { randomBytes } from 'node:crypto'
import { describe, expect, test } from 'vitest'
import { until } from '../../../harness/processes.js'
import { openMemory } from '../../../src/index.js'
import { guarded } from '../../support/guarded.js'
import { latch } from '../../support/http.js'
import { onceWith } from '../../support/once.js'
import { withTransactions } from '../../support/transactions.js'

const MIB = 1024 * 1024
const LARGE = randomBytes(MIB).toString('hex')
const SIGNED = { by: 'Ana', reason: 'asked' }
const ID = { tenant: 'shop', key: 'k' }
const large = () => new Response(LARGE, { status: 201 })
const isChunk = ({ tenant }) => tenant === '\x01chunk'
const isWhole = ({ text }) => text === LARGE

/** A memory store that counts the bytes that pass, and sends each call through `around`. */
function metered(around = (_name, perform, _row) => perform(), memory = openMemory()) {
  const bytes = { sent: 0, read: 0 }
  const through = (name) => async (row, expected) => {
    bytes.sent += row.body?.length ?? 0
    const result = await around(name, () => memory[name](row, expected), row)
    for (const found of result.rows ?? [result.row]) bytes.read += found?.body.length ?? 0
    return result
  }
  return { bytes, memory, store: { ...memory, insert: through('insert'), swap: through('swap'), get: through('get') } }
}

const chunksIn = async (store) => (await store.list({ limit: 1000 })).rows.filter(isChunk)

describe('saving', () => {
  test('behind large saves that hang, a small payment is done, and the next tenant is next in line', async () => {
    const go = latch()
    const started = []
    const { store, bytes } = metered(async (_name, perform, row) => {
      if (!isChunk(row)) return perform()
      started.push(row.body.length)
      await go
      return perform()
    })
    const { send, runs } = guarded({ store }, (_operation, _runs, { headers }) => {
      const text = { shop: LARGE, other: 'o'.repeat(40_000), small: 'ok' }[headers.get('tenant') ?? 'shop']
      return new Response(text, { status: 201 })
    })
    const burst = ['a', 'b', 'c'].map((key) => send(key))
    await until('the saves have started', () => runs.length === 3 && started.length > 0)
    const other = send('k', '{}', { tenant: 'other' })
    await until('the other has run', () => runs.length === 4)
    expect((await send('k', '{}', { tenant: 'small' })).status).toBe(201)
    expect(bytes.sent).toBeLessThan(1.1 * MIB)
    go.open()
    await Promise.all([...burst, other])
    expect(started.findIndex((length) => length > 40_000 && length < 41_000)).toBeLessThan(7)
  })

  test.each(['insert', 'swap'])('an %s that landed without an answer is not sent again', async (lost) => {
    let failures = 0
    const { store, bytes } = metered(async (name, perform, row) => {
      const result = await perform()
      if (name === lost && (lost === 'swap' || isChunk(row)) && failures++ === 0) throw new Error('timed out')
      return result
    })
    const { send, runs } = guarded({ store }, large)
    await send('k')
    expect(bytes.sent).toBeLessThan(LARGE.length + 5000)
    expect({ isWhole: isWhole(await send('k')), runs: runs.length }).toEqual({ isWhole: true, runs: 1 })
    if (lost === 'swap') expect(failures).toBe(1)
  })

  test('no record names chunks that are not saved, and the key is held meanwhile', async () => {
    let isDown = true
    const { store } = metered((_name, perform, row) =>
      isDown && isChunk(row) ? Promise.reject(new Error('full')) : perform(),
    )
    const { send, runs, info } = guarded({ store, storeTimeout: '1s' }, large)
    expect({ first: isWhole(await send('k')), retry: (await send('k')).status }).toEqual({ first: true, retry: 409 })
    isDown = false
    await until('it is saved', async () => (await info('k')).state === 'completed')
    expect({ isWhole: isWhole(await send('k')), runs: runs.length }).toEqual({ isWhole: true, runs: 1 })
  })

  test('the lease is renewed while the chunks are on their way', async () => {
    const renewed = latch()
    let isSaving = false
    const { store } = metered(async (name, perform, row) => {
      isSaving ||= isChunk(row)
      if (isChunk(row)) await renewed
      if (name === 'swap' && isSaving) renewed.open()
      return perform()
    })
    const { send, events } = guarded({ store, lease: '300ms' }, large)
    await send('k')
    expect(events.filter(({ type }) => type === 'fault')).toEqual([])
  })

  test('a transaction does not commit without its chunks', async () => {
    let isDown = true
    const { store } = metered((_name, perform, row) =>
      isDown && isChunk(row) ? Promise.reject(new Error('full')) : perform(),
    )
    let effects = 0
    const pay = ({ transaction }) => {
      transaction(() => effects++)
      return large()
    }
    const { send } = guarded({ store: withTransactions(store) }, pay, { transaction: true })
    expect({ status: (await send('k')).status, effects }).toEqual({ status: 503, effects: 0 })
    isDown = false
    await send('k')
    expect({ isWhole: isWhole(await send('k')), effects }).toEqual({ isWhole: true, effects: 1 })
  })
})

describe('loading', () => {
  test('retries share one copy, and a refusal loads none', async () => {
    const { store, bytes } = metered()
    const { send } = guarded({ store }, large)
    await send('k')
    expect((await send('k', '{"amount":2}')).status).toBe(422)
    expect(bytes.read).toBeLessThan(1000)
    const retries = await Promise.all(Array.from({ length: 10 }, () => send('k')))
    expect(retries.filter(isWhole)).toHaveLength(10)
    expect(bytes.read).toBeLessThan(LARGE.length + 5000)
  })

  test('a chunk that is missing, damaged or out of reach gives no response, and runs nothing', async () => {
    let read = (_found) => ({})
    const { store } = metered(async (name, perform, row) =>
      name === 'get' && isChunk(row) ? read(await perform()) : perform(),
    )
    const { send, runs } = guarded({ store }, large)
    await send('k')
    const codeWith = async (change) => {
      read = change
      return (await send('k')).code
    }
    expect({
      missing: await codeWith(({ now }) => ({ now })),
      damaged: await codeWith(({ now, row }) => ({ now, row: { ...row, body: row.body.subarray(1) } })),
      outOfReach: await codeWith(() => Promise.reject(new Error('down'))),
      runs: runs.length,
    }).toEqual({
      missing: 'IDEMPOTENCY_CONFLICT',
      damaged: 'IDEMPOTENCY_RECORD_UNREADABLE',
      outOfReach: 'IDEMPOTENCY_STORE_UNAVAILABLE',
      runs: 1,
    })
  })

  test('a large value of once comes back', async () => {
    const { once } = onceWith()
    await once('k', {}, () => LARGE)
    expect((await once('k', {}, () => 'again')) === LARGE).toBe(true)
  })

  test('it is there until its key expires, and then it is purged', async () => {
    const { send, clock, store } = guarded({}, large, { retention: '2d' })
    await send('k')
    clock.ahead = 2 * 86_400_000 - 60_000
    await store.purge(100)
    expect((await send('k')).replayed).toBe(true)
    clock.ahead += 2 * 3_600_000
    await store.purge(100)
    expect(await chunksIn(store)).toHaveLength(0)
  })
})

describe('operators', () => {
  test('erase drops the chunks, and the key stays taken', async () => {
    const { send, keys, store, runs } = guarded({}, large)
    await send('k')
    await send('k')
    await keys.erase(ID, SIGNED)
    await store.purge(100)
    const chunks = (await chunksIn(store)).length
    expect({ retry: (await send('k')).status, chunks, runs: runs.length }).toEqual({ retry: 409, chunks: 0, runs: 1 })
  })

  test('after reencrypt, the new secret alone reads it', async () => {
    const [old, next] = [randomBytes(32).toString('hex'), randomBytes(32).toString('hex')]
    const { send, store } = guarded({ secrets: [old] }, large)
    await send('k')
    await guarded({ store, secrets: [next, old] }).keys.reencrypt(ID)
    const retryWith = (secret) => guarded({ store, secrets: [secret] }).send('k')
    expect({ next: isWhole(await retryWith(next)), old: (await retryWith(old)).status }).toEqual({
      next: true,
      old: 500,
    })
  })

  test("a verdict's large response is kept out of the record too", async () => {
    const { send, keys, store } = guarded({}, () => new Response('', { status: 500 }))
    await send('k')
    await keys.resolve(ID, { outcome: 'executed', response: { status: 201, body: LARGE } }, SIGNED)
    expect((await store.get(ID)).row.body.length).toBeLessThan(1000)
    expect({ retry: isWhole(await send('k')), shown: (await keys.response(ID)).body.length }).toEqual({
      retry: true,
      shown: LARGE.length,
    })
  })
})
