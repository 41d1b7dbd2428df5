import fc from 'fast-check'
import { describe, expect, test, vi } from 'vitest'
import { idempotent } from '../../src/adapters/fetch.js'
import { openMemory } from '../../src/index.js'
import { guarded, intercepted } from '../support/guarded.js'
import { latch } from '../support/http.js'

const answer = (status, body = `${status}`) => new Response(body, { status })
const seen = ({ status, replayed, code, text }) => code ?? `${replayed ? 'replay' : 'run'} ${text || status}`

/** One store behind a guard in observe mode, whose runs take their answers from `plans`, and one that enforces. */
function rollout(plans, options = {}, route = {}) {
  const before = guarded(
    { ...options, mode: 'observe' },
    (operation, runs) => {
      const plan = plans[runs.length - 1]
      return typeof plan === 'function' ? plan(operation) : answer(plan)
    },
    route,
  )
  const after = guarded({ ...options, store: before.store }, () => answer(201, 'again'), route)
  return { before, after, retry: (key = 'k', body?) => after.send(key, body).then(seen) }
}

/** A plan that waits to be told its status. */
function pending() {
  const [arrived, status] = [latch(), latch()]
  const plan = () => {
    arrived.open()
    return status.then((given) => answer(given))
  }
  return { plan, arrived, end: status.open }
}

describe('a duplicate in observe mode', () => {
  test.each([
    [[201], 'replay 201'],
    [[429], 'run again'],
    [[500], 'IDEMPOTENCY_CONFLICT'],
    [[201, 202], 'replay 201'],
    [[201, 500], 'replay 201'],
    [[429, 201], 'replay 201'],
    [[500, 201], 'replay 201'],
    [[500, 429], 'IDEMPOTENCY_CONFLICT'],
    [[500, 400], 'IDEMPOTENCY_CONFLICT'],
    [[400, 201], 'replay 201'],
    [[400, 429], 'replay 400'],
    [[400, 500], 'IDEMPOTENCY_CONFLICT'],
  ])('after the answers %j, a retry under enforce gets: %s', async (statuses, expected) => {
    const { before, retry } = rollout(statuses)
    const given = []
    for (const _ of statuses) given.push((await before.send('k')).status)
    expect({ given, ids: new Set(before.runs).size, retry: await retry() }).toEqual({
      given: statuses,
      // A released key keeps its operation id.
      ids: statuses[0] === 429 ? 1 : statuses.length,
      retry: expected,
    })
  })

  test('whatever order overlapping runs end in, the key has the gravest of their outcomes', async () => {
    const steps = fc.array(fc.record({ status: fc.constantFrom(201, 400, 429, 500), turn: fc.nat(9) }), {
      minLength: 2,
      maxLength: 4,
    })
    const property = fc.asyncProperty(steps, async (runs) => {
      const waiting = runs.map(pending)
      const { before, retry } = rollout(waiting.map(({ plan }) => plan))
      const answers = []
      for (const { arrived } of waiting) {
        answers.push(before.send('k'))
        await arrived
      }
      for (const at of [...runs.keys()].sort((one, other) => runs[one].turn - runs[other].turn)) {
        waiting[at].end(runs[at].status)
        expect((await answers[at]).status).toBe(runs[at].status)
      }
      const gravest = [201, 500, 400, 429].find((status) => runs.some((run) => run.status === status))
      const expected = { 201: 'replay 201', 500: 'IDEMPOTENCY_CONFLICT', 400: 'replay 400', 429: 'run again' }
      expect(await retry()).toBe(expected[gravest])
    })
    await fc.assert(property, { seed: 16, numRuns: 80 })
  })

  test('holds its key while it runs, though the first attempt has been released', async () => {
    const [first, second] = [pending(), pending()]
    const { before, retry } = rollout([first.plan, second.plan], { timeout: '1s' })
    const firstAnswer = before.send('k')
    await first.arrived
    const secondAnswer = before.send('k')
    await second.arrived
    first.end(429)
    await firstAnswer
    const whileRunning = await retry()
    // Its process shows no more signs of life.
    before.clock.ahead = 31_000
    const afterLapse = await retry()
    second.end(201)
    await secondAnswer
    expect({ whileRunning, afterLapse, atLast: await retry() }).toEqual({
      whileRunning: 'IDEMPOTENCY_IN_FLIGHT',
      afterLapse: 'IDEMPOTENCY_CONFLICT',
      atLast: 'replay 201',
    })
  })

  test('holds its key when it has gone silent, and the first attempt is then released', async () => {
    const [first, second] = [pending(), pending()]
    const { before, retry } = rollout([first.plan, second.plan], { timeout: '1s' })
    const firstAnswer = before.send('k')
    await first.arrived
    const secondAnswer = before.send('k')
    await second.arrived
    before.clock.ahead = 31_000
    await retry()
    first.end(429)
    await firstAnswer
    const afterRelease = await retry()
    second.end(201)
    await secondAnswer
    expect(afterRelease).toBe('IDEMPOTENCY_CONFLICT')
  })

  test('with another body is recorded by itself, even if the first request then has no effect', async () => {
    const first = pending()
    const { before, retry } = rollout([first.plan, () => answer(201, 'b'), 500])
    const firstAnswer = before.send('k', 'a')
    await first.arrived
    await before.send('k', 'b')
    await before.send('k', 'c')
    first.end(429)
    await firstAnswer
    expect({
      b: await retry('k', 'b'),
      c: await retry('k', 'c'),
      d: await retry('k', 'd'),
      a: await retry('k', 'a'),
    }).toEqual({
      b: 'replay b',
      c: 'IDEMPOTENCY_CONFLICT',
      d: 'IDEMPOTENCY_KEY_REUSED',
      a: 'run again',
    })
  })

  test('with another body is still found when the first request would have expired', async () => {
    const { before, retry } = rollout([400, 201], { retention: '10d' })
    await before.send('k', 'a')
    before.clock.ahead = 9 * 86_400_000
    await before.send('k', 'b')
    before.clock.ahead = 12 * 86_400_000
    expect(await retry('k', 'b')).toBe('replay 201')
  })

  test('is not repeated, and no reconciler frees it, since its provider may not know the operation id', async () => {
    const asked = []
    const reconcile = async ({ key }) => void asked.push(key)
    const options = { name: 'pay', reconcile, sweepInterval: 5, repeatable: '1d' }
    const { before, retry } = rollout([500], options)
    await before.send('k')
    await guarded({ ...options, store: before.store }, () => answer(500)).send('enforced')
    await vi.waitFor(() => expect(asked.length).toBeGreaterThan(2))
    expect({ retry: await retry(), asked: [...new Set(asked)] }).toEqual({
      retry: 'IDEMPOTENCY_CONFLICT',
      asked: ['enforced'],
    })
  })
})

describe('observe mode refuses nothing', () => {
  const fail = () => {
    throw new Error('secret')
  }
  test.each([
    ['noKey', undefined, '{}', {}],
    ['badKey', 'a, b', '{}', {}],
    ['noTenant', 'k', '{}', { tenant: () => undefined }],
    ['noTenant', 'k', '{}', { tenant: fail }],
    ['unrecorded', 'k', '{}', { labels: fail }],
    ['tooLarge', 'k', 'x'.repeat(200_000), {}],
    ['tooLarge', 'k', `${'['.repeat(300)}${']'.repeat(300)}`, {}],
  ])('%s', async (finding, key, body, route) => {
    const echo = async (_operation, _runs, request) => answer(201, `${(await request.text()).length}`)
    const { send, events } = guarded({ mode: 'observe', limits: { requestBytes: 100_000 } }, echo, route)
    const { status, text, headers } = await send(key, body)
    expect({ status, text, headers: [...headers.keys()] }).toEqual({
      status: 201,
      text: `${body.length}`,
      headers: ['content-type'],
    })
    expect(events).toContainEqual({ type: 'let-through', route: 'POST *', finding })
    expect(JSON.stringify(events)).not.toContain('secret')
  })

  test('a whole request whose caller has left, and records its key', async () => {
    const { guard, info } = guarded({ mode: 'observe' })
    const headers = { 'idempotency-key': 'k', 'content-length': '2' }
    const request = new Request('http://api.test', { method: 'POST', headers, body: '{}', signal: AbortSignal.abort() })
    await idempotent(guard, { tenant: 'shop' }, () => answer(201))(request)
    await guard.close()
    expect((await info('k'))?.state).toBe('completed')
  })

  test('a body that gets no room', async () => {
    const { send, guard, events } = guarded(
      { mode: 'observe', limits: { bufferedBytes: 100_000 } },
      async (_, __, request) => answer(201, `${(await request.text()).length}`),
    )
    guard.memory.budget.holdFor({ name: 'other' }).set(99_000)
    expect(await send('k', 'x'.repeat(50_000)).then(seen)).toBe('run 50000')
    expect(events).toContainEqual({ type: 'let-through', route: 'POST *', finding: 'unrecorded' })
  })

  test.each(['down', 'frozen'])('while the store is %s, and records the keys when it is back', async (trouble) => {
    const back = latch()
    let isBack = false
    const store = intercepted(openMemory(), (_name, perform) => {
      if (isBack) return perform()
      return trouble === 'down' ? Promise.reject(new Error('down')) : back.then(perform)
    })
    const { before, after, retry } = rollout([201, 429, 202, 500], { store })
    const given = []
    for (const key of ['paid', 'retried', 'retried', 'lost']) given.push((await before.send(key)).status)
    isBack = true
    back.open()
    await before.guard.close()
    expect({
      given,
      paid: await retry('paid'),
      retried: await retry('retried'),
      lost: await retry('lost'),
      counts: (await after.keys.report()).totals,
    }).toMatchObject({
      given: [201, 429, 202, 500],
      paid: 'replay 201',
      retried: 'replay 202',
      lost: 'IDEMPOTENCY_CONFLICT',
      counts: { requests: 4, ranTwice: 0, unrecorded: 0 },
    })
  })
})

describe('steps that run unguarded', () => {
  const checkout = (status) => async (operation) => {
    const charge = await operation.step('charge', ({ id }) => ({ id, at: new Date(0) }))
    return answer(status, charge.at)
  }

  test.each(['observe', 'optional', 'exempt'])('give their values as when guarded, in the mode %s', async (mode) => {
    const { send } = guarded({ mode }, checkout(201), { resumable: true })
    expect(await send(undefined).then(seen)).toBe('run 1970-01-01T00:00:00.000Z')
  })

  test('hold their key if the run stops after one of them, since a retry could not skip it', async () => {
    const { before, retry } = rollout([checkout(429), 429], {}, { resumable: true })
    const statuses = [(await before.send('charged')).status, (await before.send('untouched')).status]
    expect({ statuses, charged: await retry('charged'), untouched: await retry('untouched') }).toEqual({
      statuses: [429, 429],
      charged: 'IDEMPOTENCY_CONFLICT',
      untouched: 'run again',
    })
  })

  test('keep a paused key from resuming what they have done', async () => {
    const enforcing = guarded({}, checkout(429), { resumable: true })
    await enforcing.send('k')
    const { before, retry } = rollout([checkout(201)], { store: enforcing.store }, { resumable: true })
    expect({ observed: (await before.send('k')).status, retry: await retry() }).toEqual({
      observed: 201,
      retry: 'IDEMPOTENCY_CONFLICT',
    })
  })
})

describe('modes', () => {
  const twice = async (send, key, headers?) =>
    [await send(key, '{}', headers), await send(key, '{}', headers)].map(seen)
  const count = (_operation, runs) => answer(201, `${runs.length}`)

  test('optional guards a request with a key, and runs one without', async () => {
    const { send } = guarded({ mode: 'optional' }, count)
    expect({
      keyed: await twice(send, 'k'),
      keyless: await twice(send, undefined),
      bad: (await send('a, b')).code,
      nobody: (await send('k', '{}', { tenant: '' })).code,
      keylessNobody: (await send(undefined, '{}', { tenant: '' })).status,
    }).toEqual({
      keyed: ['run 1', 'replay 1'],
      keyless: ['run 2', 'run 3'],
      bad: 'IDEMPOTENCY_KEY_INVALID',
      nobody: 'IDEMPOTENCY_TENANT_REQUIRED',
      keylessNobody: 201,
    })
  })

  test("a tenant's mode wins over its route's, unless that is exempt", async () => {
    const options = { mode: 'optional', tenantModes: { old: 'observe', pilot: 'enforce' } }
    const { send } = guarded(options, count, { mode: 'enforce' })
    const exempt = guarded(options, count, { mode: 'exempt' })
    expect({
      old: await twice(send, 'k', { tenant: 'old' }),
      other: (await send(undefined)).code,
      exempt: await twice(exempt.send, 'k', { tenant: 'pilot' }),
    }).toEqual({ old: ['run 1', 'run 2'], other: 'IDEMPOTENCY_KEY_REQUIRED', exempt: ['run 1', 'run 2'] })
  })

  test('a key does not run unguarded when it may be a guarded tenant’s, and nobody can tell', async () => {
    const tenant = () => Promise.reject(new Error('no accounts'))
    const { send, runs } = guarded({ mode: 'observe', tenantModes: { pilot: 'enforce' } }, count, { tenant })
    await expect(send('k')).rejects.toThrow('no accounts')
    expect({ keyless: (await send(undefined)).status, runs: runs.length }).toEqual({ keyless: 201, runs: 1 })
  })

  test('a mode that does not exist is refused at the start', () => {
    expect(() => guarded({ mode: 'observed' })).toThrow('mode is "observed": write one of exempt, observe')
    expect(() => guarded({ tenantModes: { a: 'exempt' } })).toThrow('The mode of a is "exempt"')
    expect(() => guarded({ tenantModes: new Map() })).toThrow('tenantModes is not an object')
  })
})
