import { randomBytes } from 'node:crypto'
import { describe, expect, test } from 'vitest'
import { until } from '../../../harness/processes.js'
import { decodeRecord, encodeRecord } from '../../../src/engine/storage/codec.js'
import { createKeys } from '../../../src/index.js'
import { guarded } from '../../support/guarded.js'
import { latch, silent } from '../../support/http.js'

const id = { tenant: 'shop', key: 'k' }
const ana = { by: 'ana', reason: 'asked the bank' }
const PAST_GRACE = 7 * 60_000 + 1
const executed = { outcome: 'executed', response: { status: 201, body: { id: 'settled' } } }
const notExecuted = { outcome: 'not-executed' }
const inTurn =
  (...statuses) =>
  async (_operation, runs) =>
    new Response('{"id":"own"}', { status: await statuses[runs.length - 1] })

describe('an operator', () => {
  test('settles as executed, and retries get that response', async () => {
    const { send, keys, info } = guarded({}, inTurn(500))
    await send('k')
    expect((await keys.resolve(id, executed, ana)).done).toBe(true)
    expect(await send('k')).toMatchObject({ status: 201, json: { id: 'settled' }, replayed: true })
    expect((await info('k')).history).toMatchObject([
      { type: 'unknown', cause: 'status-500' },
      { type: 'verdict', ...ana, forced: false, at: expect.any(Number) },
    ])
    expect((await keys.resolve(id, notExecuted, { ...ana, force: true })).refusal).toBe('not-unknown')
  })

  test('cannot say "not executed" early without forcing, nor anything without a reason', async () => {
    const { send, keys } = guarded({}, inTurn(500))
    await send('k')
    expect((await keys.resolve(id, notExecuted, ana)).refusal).toBe('too-early')
    await expect(keys.resolve(id, executed, { by: 'ana', reason: ' ' })).rejects.toThrow(/reason/)
    expect((await keys.resolve(id, notExecuted, { ...ana, force: true })).key.history.at(-1).forced).toBe(true)
  })

  test('frees a key that then keeps its request and operation id for life', async () => {
    const { send, keys, clock, runs } = guarded({}, inTurn(500, 429, 201))
    await send('k')
    clock.ahead = PAST_GRACE
    await keys.resolve(id, notExecuted, ana)
    const statuses = []
    for (const body of ['{}', undefined, '{}', undefined]) statuses.push((await send('k', body)).status)
    expect([statuses, runs.length, new Set(runs).size]).toEqual([[422, 429, 422, 201], 3, 1])
  })

  test('is refused if the key has had another attempt since they looked', async () => {
    const { send, keys, info } = guarded({}, inTurn(500, 500))
    await send('k')
    const attemptId = (await info('k')).attempt.id
    await keys.resolve(id, notExecuted, { ...ana, force: true })
    await send('k')
    expect((await keys.resolve(id, notExecuted, { ...ana, force: true, attemptId })).refusal).toBe('another-attempt')
  })

  test('erases the response and labels, and the key stays taken', async () => {
    const { send, keys, info, runs } = guarded({}, undefined, {
      labels: (_request, { amount }) => ({ amount, nested: {}, long: 'x'.repeat(999) }),
    })
    await send('k')
    expect((await info('k')).labels).toEqual({ amount: '100', long: `${'x'.repeat(255)}…` })
    expect((await keys.erase(id, ana)).key).toMatchObject({
      state: 'completed',
      stored: 'nothing',
      history: [{ type: 'erased', ...ana }],
    })
    expect([(await info('k')).labels, (await send('k')).code, runs.length]).toEqual([{}, 'IDEMPOTENCY_CONFLICT', 1])
  })
})

describe('a late result', () => {
  async function freedWhileRunning(...later) {
    const late = latch()
    const service = guarded({}, inTurn(late, ...later))
    const first = service.send('k')
    await until('it runs', () => service.runs.length === 1)
    service.clock.ahead = PAST_GRACE
    expect((await service.keys.resolve(id, notExecuted, ana)).done).toBe(true)
    return { ...service, end: (status) => late.open(status) ?? first }
  }

  test('that contradicts the verdict completes the key, and is reported', async () => {
    const { end, send, info, events, runs } = await freedWhileRunning()
    await end(201)
    expect([(await send('k')).replayed, runs.length]).toEqual([true, 1])
    expect((await info('k')).history.at(-1)).toMatchObject({ type: 'contradiction', outcome: 'executed' })
    expect(events.filter(({ type }) => type === 'contradiction')).toHaveLength(1)
  })

  test("does not overwrite a newer attempt's response", async () => {
    const { end, send, info } = await freedWhileRunning(202)
    await send('k')
    await end(201)
    expect([(await send('k')).status, (await info('k')).history.at(-1).type]).toEqual([202, 'contradiction'])
  })

  test("keeps a newer attempt's rejection from freeing the key", async () => {
    const second = latch()
    const { end, send, info, runs, keys, clock } = await freedWhileRunning(second)
    const retry = send('k')
    await until('it runs again', () => runs.length === 2)
    await end(201)
    second.open(429)
    await retry
    clock.ahead += PAST_GRACE
    expect([(await info('k')).cause, (await keys.resolve(id, notExecuted, ana)).refusal]).toEqual([
      'contradiction',
      'contradicted',
    ])
  })

  test('of "unknown" holds the key again', async () => {
    const { end, info } = await freedWhileRunning()
    await end(500)
    expect((await info('k')).state).toBe('unknown')
  })
})

describe('hooks', () => {
  test('lookup answers ahead of a saved error, and stores nothing', async () => {
    const answers = [() => ({ status: 200, body: { status: 'PENDING' } }), () => undefined, () => JSON.parse('{')]
    const { send, info, runs } = guarded(
      { profile: 'cord', lookup: async ({ operationId }) => operationId === runs[0] && answers.shift()() },
      inTurn(500),
    )
    await send('k')
    expect([(await send('k')).json.status, (await send('k')).status, (await send('k')).status]).toEqual([
      'PENDING',
      500,
      500,
    ])
    expect((await info('k')).state).toBe('unknown')
  })

  test('"not executed" counts only if it was asked after the grace period', async () => {
    const [asked, answer] = [latch(), latch()]
    let questions = 0
    let stateAtSecondQuestion
    const reconcile = async () => {
      if (++questions === 1) await (asked.open() ?? answer)
      else stateAtSecondQuestion = (await info('k')).state
      return notExecuted
    }
    const { send, info, clock } = guarded({ name: 'payouts', reconcile, sweepInterval: 5 }, inTurn(500))
    await send('k')
    await asked
    clock.ahead = PAST_GRACE
    answer.open()
    await until('it is freed', async () => (await info('k')).state === 'released')
    expect({ questions, stateAtSecondQuestion }).toEqual({ questions: 2, stateAtSecondQuestion: 'unknown' })
  })

  test("one server asks at a time, and none about another service's keys", async () => {
    const answer = latch()
    const askers = []
    const options = (name) => ({ name, sweepInterval: 1, reconcile: () => askers.push(name) && answer })
    const { send, info, store } = guarded(options('payouts'), inTurn(500))
    const others = [guarded({ ...options('payouts'), store }), guarded({ ...options('refunds'), store })]
    await send('k')
    await until('it is asked', () => askers.length > 0)
    for (const { events } of others) events.length = 0
    await until('the others have swept', () =>
      others.every(({ events }) => events.filter(({ call }) => call === 'list').length > 3),
    )
    answer.open(executed)
    await until('it is settled', async () => (await info('k')).state === 'completed')
    expect(askers).toEqual(['payouts'])
  })

  test('a reconciler that throws, or gives an impossible response, frees nothing and is asked again', async () => {
    const answers = [
      () => JSON.parse('{'),
      () => ({ outcome: 'executed', response: { status: 42 } }),
      () => ({ outcome: 'yes' }),
      () => executed,
    ]
    const { send, info, events } = guarded(
      { name: 'payouts', sweepInterval: 2, grace: 0, reconcile: async () => answers.shift()() },
      inTurn(500),
    )
    await send('k')
    await until('it is settled', async () => (await info('k')).state === 'completed')
    expect(events.filter(({ source }) => source === 'reconcile')).toHaveLength(3)
  })
})

describe('encryption', () => {
  const [old, fresh] = [randomBytes(32).toString('base64'), randomBytes(32).toString('hex')]
  const secretive = () => Response.json({ card: 'MARKER' })

  test('hides the response, and a wrong or missing secret is an error', async () => {
    const { send, store } = guarded({ secrets: [old] }, secretive)
    await send('k')
    expect((await store.get(id)).row.body.includes('MARKER')).toBe(false)
    expect((await send('k')).json).toEqual({ card: 'MARKER' })
    for (const secrets of [[fresh], undefined]) {
      const other = guarded({ store, secrets })
      expect([(await other.send('k')).code, other.runs]).toEqual(['IDEMPOTENCY_RECORD_UNREADABLE', []])
    }
  })

  test('rotates, and takes on responses that were stored in the clear', async () => {
    const { send, store } = guarded({ secrets: [old] }, secretive)
    await send('k')
    await guarded({ store }, secretive).send('plain')
    const both = guarded({ store, secrets: [fresh, old] })
    expect((await both.send('k')).replayed).toBe(true)
    for (const key of ['k', 'plain']) {
      expect((await both.keys.reencrypt({ tenant: 'shop', key })).key.stored).toBe('encrypted')
      expect((await guarded({ store, secrets: [fresh] }).send(key)).json).toEqual({ card: 'MARKER' })
    }
  })

  test('binds a response to its record', async () => {
    const { send, store } = guarded({ secrets: [old] }, secretive)
    await send('k')
    const { row } = await store.get(id)
    await store.insert({ ...row, tenant: 'thief', body: encodeRecord(decodeRecord(row)), lifetime: 60_000 })
    expect((await send('k', undefined, { tenant: 'thief' })).code).toBe('IDEMPOTENCY_RECORD_UNREADABLE')
  })

  test("an operator without the service's secret cannot store a response", async () => {
    const { send, store, info } = guarded({ secrets: [old] }, inTurn(500))
    await send('k')
    for (const secrets of [[fresh], []]) {
      await expect(createKeys({ store, secrets, logger: silent }).resolve(id, executed, ana)).rejects.toThrow(
        /not among the secrets/,
      )
    }
    expect((await info('k')).state).toBe('unknown')
  })
})
