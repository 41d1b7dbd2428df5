import { randomBytes } from 'node:crypto'
import { describe, expect, test } from 'vitest'
import { until } from '../../../harness/processes.js'
import { intercepted } from '../../support/guarded.js'
import { latch } from '../../support/http.js'
import { failing, failure, onceWith, settled } from '../../support/once.js'

const DAY = 86_400_000
const PAST_GRACE = 7 * 60_000 + 1000
const id = { tenant: 'shop', key: 'k' }
const ana = { by: 'ana', reason: 'asked the bank' }

/** `run(handler)` runs the key `k`. `effect(name)` is work that is counted, and returns its name. */
function stepped(options = {}) {
  const service = onceWith({ resumable: true, ...options })
  const effects = []
  const ids = []
  const effect =
    (name, then = () => name) =>
    (step) => {
      effects.push(name)
      ids.push(step.id)
      return then(step)
    }
  return { ...service, effects, ids, effect, run: (handler) => settled(service.once('k', {}, handler)) }
}

describe('a run that stops short', () => {
  test('before any step frees the key, under the same operation id', async () => {
    const { run, info } = stepped()
    let firstId
    await run(({ id }) => {
      firstId = id
      throw failure()
    })
    expect({ state: (await info()).state, next: await run(({ id }) => id) }).toEqual({
      state: 'released',
      next: firstId,
    })
  })

  test('between steps pauses the key, and the next run goes on from there', async () => {
    const { run, effect, effects, ids, info } = stepped()
    const checkout = (between) => async (operation) => {
      const charge = await operation.step('charge', effect('charge'))
      await between()
      return [charge, await operation.step('transfer', effect('transfer'))]
    }
    expect((await run(checkout(failing()))).code).toBe('ECONNRESET')
    expect(await info()).toMatchObject({
      state: 'paused',
      cause: 'throw',
      error: { name: 'Error', code: 'ECONNRESET' },
      steps: [{ name: 'charge', state: 'done', id: ids[0] }],
    })
    expect(await run(checkout(() => {}))).toEqual(['charge', 'transfer'])
    expect({ effects, distinctIds: new Set(ids).size }).toEqual({ effects: ['charge', 'transfer'], distinctIds: 2 })
    expect(await info()).toMatchObject({
      state: 'completed',
      steps: [
        { name: 'charge', state: 'done' },
        { name: 'transfer', state: 'done' },
      ],
    })
  })

  test('leaves a key that takes only the same input, and outlasts a short retention', async () => {
    const { run, once, effect, clock, info } = stepped({ retention: '1m' })
    await run(({ step }) => step('charge', effect('charge')).then(failing()))
    clock.ahead = 89 * DAY
    expect((await settled(once('k', { other: 1 }, () => 1))).code).toBe('IDEMPOTENCY_KEY_REUSED')
    expect((await info()).state).toBe('paused')
  })

  test('starts over, under new ids, only if the handler says so after it has seen every step', async () => {
    const { run, effect, ids, info } = stepped()
    await run(({ step }) => step('hold', effect('hold')).then(failing()))
    const tooEarly = await run(({ startOver }) => startOver())
    expect({ tooEarly, state: (await info()).state }).toMatchObject({ tooEarly: { paused: true }, state: 'paused' })

    const declined = await run(async ({ step, startOver }) => {
      await step('hold', effect('hold'))
      await step('return', effect('return'))
      startOver()
      return 'declined'
    })
    expect({ declined, state: (await info()).state }).toEqual({ declined: 'declined', state: 'released' })
    await run(({ step }) => step('hold', effect('hold')))
    expect(new Set(ids).size).toBe(3)
  })
})

test("a handler that says 'not-executed' of a step that has just failed forgets no finished step", async () => {
  const { run, effect, effects } = stepped()
  const handler =
    (transfer) =>
    async ({ step, setOutcome }) => {
      await step('charge', effect('charge'))
      return step('transfer', transfer, { classifyError: () => true }).catch((error) => {
        setOutcome('not-executed')
        throw error
      })
    }
  await run(handler(failing('ECONNREFUSED')))
  expect({ value: await run(handler(() => 'sent')), effects }).toEqual({ value: 'sent', effects: ['charge'] })
})

describe('a step in doubt', () => {
  test('holds the key, with the class and code of its error and never its message', async () => {
    const { run, effect, effects, info, store } = stepped()
    const handler = ({ step }) => step('charge', effect('charge', failing()))
    await run(handler)
    expect(await run(handler)).toMatchObject({ code: 'IDEMPOTENCY_CONFLICT', retryable: false })
    expect(await info()).toMatchObject({ state: 'unknown', stepInDoubt: 'charge', error: { code: 'ECONNRESET' } })
    expect({ effects, quotes: (await store.get(id)).row.body.includes('card 4242') }).toEqual({
      effects: ['charge'],
      quotes: false,
    })
  })

  test.each([
    ['a later step', ({ step }, effect) => step('refund', effect('refund'))],
    ['an answer', () => 'declined'],
    ['a word that nothing was done', ({ setOutcome }) => setOutcome('not-executed')],
    ['a start-over', ({ startOver }) => startOver()],
    ['a word that all is done', ({ setOutcome }) => setOutcome('executed')],
  ])('cannot be caught and followed by %s', async (_name, then) => {
    const { run, effect, effects, info } = stepped()
    const ended = await run((operation) =>
      operation.step('charge', effect('charge', failing())).catch(() => then(operation, effect)),
    )
    expect({ code: ended.code, effects, state: (await info()).state }).toEqual({
      code: 'IDEMPOTENCY_CONFLICT',
      effects: ['charge'],
      state: 'unknown',
    })
  })

  test("takes its reconciler's value at once", async () => {
    const { run, effect, effects, ids } = stepped()
    const reconcile = ({ id }) => ({ outcome: 'executed', value: id })
    const handler = ({ step }) => step('charge', effect('charge', failing()), { reconcile })
    await run(handler)
    expect({ value: await run(handler), effects }).toEqual({ value: ids[0], effects: ['charge'] })
  })

  test('runs again after "not executed", but only past the grace period, however often it is asked', async () => {
    const { run, effect, effects, ids, clock, info } = stepped()
    const reconcile = () => ({ outcome: 'not-executed' })
    const handler = (then) => (operation) => operation.step('charge', effect('charge', then), { reconcile })
    await run(handler(failing()))
    const { attempt, claimedAt } = await info()
    clock.ahead = PAST_GRACE - 5000
    expect(await run(handler())).toMatchObject({ code: 'IDEMPOTENCY_CONFLICT', retryable: true })
    const inDoubt = { id: attempt.id, graceEndsAt: attempt.graceEndsAt }
    expect({ effects, ...(await info()) }).toMatchObject({ effects: ['charge'], attempt: inDoubt, claimedAt })
    clock.ahead = PAST_GRACE
    expect({ value: await run(handler()), ids: new Set(ids).size }).toEqual({ value: 'charge', ids: 1 })
  })

  test.each([
    ["can't tell", () => undefined],
    ['throws', failing()],
    ['gives a response in place of a value', () => ({ outcome: 'executed', response: { status: 201 } })],
    ['gives nonsense', () => ({ outcome: 'yes' })],
  ])('stays so if its reconciler %s', async (_name, reconcile) => {
    const { run, effect, effects, clock, info } = stepped()
    const handler = ({ step }) => step('charge', effect('charge', failing()), { reconcile })
    await run(handler)
    clock.ahead = PAST_GRACE
    await run(handler)
    expect({ effects, state: (await info()).state }).toEqual({ effects: ['charge'], state: 'unknown' })
  })

  test('runs again while it is repeatable, counted from its first start', async () => {
    const { run, effect, effects, ids, clock } = stepped()
    const handler = ({ step }) => step('send', effect('send', failing()), { repeatable: '1h' })
    for (const ahead of [0, 50 * 60_000, 61 * 60_000]) {
      clock.ahead = ahead
      await run(handler)
    }
    expect({ runs: effects.length, ids: new Set(ids).size }).toEqual({ runs: 2, ids: 1 })
  })

  test('is not cleared by a repeat that has no effect', async () => {
    const { run, info } = stepped()
    const options = { repeatable: '1h', classifyError: ({ code }) => code === 'ECONNREFUSED' }
    await run(({ step }) => step('send', failing(), options))
    const ended = await run(({ step }) => step('send', failing('ECONNREFUSED'), options).catch(() => 'gave up'))
    expect({ code: ended.code, step: (await info()).stepInDoubt }).toEqual({
      code: 'IDEMPOTENCY_CONFLICT',
      step: 'send',
    })
  })

  test('is not repeated by code that became repeatable only afterwards', async () => {
    const { run, effect, effects } = stepped()
    await run(({ step }) => step('send', effect('send', failing())))
    await run(({ step }) => step('send', effect('send'), { repeatable: '1h' }))
    expect(effects).toEqual(['send'])
  })

  test("is settled by an operator's verdict, which leaves the key paused", async () => {
    const { run, effect, effects, keys } = stepped()
    const handler = async ({ step }) => [
      await step('charge', effect('charge', failing())),
      await step('transfer', effect('transfer')),
    ]
    await run(handler)
    expect((await keys.resolve(id, { outcome: 'not-executed' }, ana)).refusal).toBe('too-early')
    const verdict = { outcome: 'executed', value: { id: 'ch_1' } }
    expect((await keys.resolve(id, verdict, { ...ana, step: 'transfer' })).refusal).toBe('another-step')
    const { key } = await keys.resolve(id, verdict, ana)
    expect(key).toMatchObject({ state: 'paused', steps: [{ name: 'charge', state: 'done' }] })
    expect(key.history).toContainEqual(expect.objectContaining({ type: 'verdict', step: 'charge', by: 'ana' }))
    expect({ value: await run(handler), effects }).toEqual({
      value: [{ id: 'ch_1' }, 'transfer'],
      effects: ['charge', 'transfer'],
    })
  })

  test('that a verdict freed takes a late value as a contradiction, and does not run again', async () => {
    const { run, effect, effects, keys, clock, events } = stepped()
    const late = latch()
    const handler = ({ step }) =>
      step(
        'charge',
        effect('charge', () => late),
      )
    const first = run(handler)
    await until('it runs', () => effects.length === 1)
    clock.ahead = PAST_GRACE
    expect((await keys.resolve(id, { outcome: 'not-executed' }, ana)).key.state).toBe('paused')
    late.open('paid')
    await first
    expect({ value: await run(handler), effects }).toEqual({ value: 'paid', effects: ['charge'] })
    expect(events.filter(({ type }) => type === 'contradiction')).toMatchObject([{ step: 'charge' }])
  })

  test('after a timeout takes its late value, and the stale run starts no later step', async () => {
    const { run, effect, effects, info } = stepped({ timeout: 200 })
    const late = latch()
    const handler = async ({ step }) => [
      await step(
        'charge',
        effect('charge', () => late),
      ),
      await step('transfer', effect('transfer')),
    ]
    const first = run(handler)
    await until('it is held', async () => (await info()).cause === 'timeout')
    late.open('paid')
    expect({ first: await first, effects }).toMatchObject({
      first: { retryable: true, paused: true },
      effects: ['charge'],
    })
    expect(await run(handler)).toEqual(['paid', 'transfer'])
  })
})

describe('a step with no effect', () => {
  const classifyError = ({ code }) => (code === 'ECONNREFUSED' ? 'not-executed' : undefined)

  test('runs again on the next run, with the same id', async () => {
    const { run, effect, ids, info } = stepped()
    await run(({ step }) => step('send', effect('send', failing('ECONNREFUSED')), { classifyError }))
    expect((await info()).state).toBe('released')
    expect(await run(({ step }) => step('send', effect('send'), { classifyError }))).toBe('send')
    expect(ids[1]).toBe(ids[0])
  })

  test('fails again on every run once a fallback has followed it', async () => {
    const { run, effect, effects } = stepped()
    const handler =
      (primary, after) =>
      async ({ step }) => {
        const paid = await step('primary', effect('primary', primary), { classifyError }).catch(({ code }) =>
          step('fallback', effect(`fallback after ${code}`), { input: code }),
        )
        return after(paid)
      }
    await run(handler(failing('ECONNREFUSED'), failing()))
    expect(await run(handler(undefined, (paid) => paid))).toBe('fallback after ECONNREFUSED')
    expect(effects).toEqual(['primary', 'fallback after ECONNREFUSED'])
  })

  test.each([
    ['throws', () => JSON.parse('{')],
    ['is async', async () => 'not-executed'],
  ])('is not proved by a classifyError that %s', async (_name, classifyError) => {
    const { run, info, faults } = stepped()
    await run(({ step }) => step('send', failing(), { classifyError }))
    expect({ state: (await info()).state, faults: faults('classify').length }).toEqual({ state: 'unknown', faults: 1 })
  })
})

describe('changed code', () => {
  const original =
    (effect, after = () => 'done') =>
    async ({ step }) => {
      await step('order', effect('order'))
      await step('charge', effect('charge'), { input: { amount: 100 } })
      return after()
    }

  test.each([
    [
      'renames a step',
      (effect) =>
        ({ step }) =>
          step('create-order', effect('new')),
    ],
    [
      'reorders steps',
      (effect) =>
        ({ step }) =>
          step('charge', effect('new'), { input: { amount: 100 } }),
    ],
    [
      'changes an input',
      (effect) =>
        ({ step }) =>
          step('order', effect('new')).then(() => step('charge', effect('new'), { input: { amount: 101 } })),
    ],
    [
      'drops a step',
      (effect) =>
        ({ step }) =>
          step('order', effect('new')),
    ],
    [
      'catches the mismatch',
      (effect) =>
        ({ step }) =>
          step('other', effect('new')).catch(() => step('order', effect('new'))),
    ],
  ])('that %s starts nothing, is reported, and is mended by a roll-back', async (_name, changed) => {
    const { run, effect, effects, info, faults } = stepped()
    await run(original(effect, failing()))
    expect(await run(changed(effect))).toMatchObject({
      paused: true,
      retryable: false,
      message: expect.stringContaining('Roll the code back'),
    })
    expect({ ...(await info()), faults: faults('steps').length }).toMatchObject({
      state: 'paused',
      cause: 'steps-changed',
      faults: 1,
    })
    expect({ value: await run(original(effect)), effects }).toEqual({ value: 'done', effects: ['order', 'charge'] })
  })

  test('that is no longer resumable does not run', async () => {
    const { run, once, effect, effects } = stepped()
    await run(original(effect, failing()))
    const ended = await settled(once('k', {}, effect('whole'), { resumable: false }))
    expect({ paused: ended.paused, effects }).toEqual({ paused: true, effects: ['order', 'charge'] })
  })

  test('that has become resumable does not run a key that was unknown as a whole', async () => {
    const { run, once, effect, effects } = stepped()
    await settled(once('k', {}, effect('whole', failing()), { resumable: false }))
    expect({ code: (await run(original(effect))).code, effects }).toEqual({
      code: 'IDEMPOTENCY_CONFLICT',
      effects: ['whole'],
    })
  })
})

describe('misuse', () => {
  test.each([
    ['two at once', (step, work) => Promise.all([step('a', work), step('b', work)]), /while "a" runs. Await each/, 0],
    ['a repeated name', (step, work) => step('a', work).then(() => step('a', work)), /Give each step its own/, 1],
    ['a nested step', (step, work) => step('a', () => step('b', work)), /never call one inside another/, 0],
    ['a promise for work', (step) => step('a', Promise.resolve()), /Write step\(name, \(\) => …\)/, 0],
    ['no name', (step, work) => step(work), /name must be text/, 0],
    ['a misspelt option', (step, work) => step('a', work, { reconciler() {} }), /Did you mean reconcile\?/, 0],
    [
      'repeatable: true',
      (step, work) => step('a', work, { repeatable: true }),
      /repeatable is true: write a duration/,
      0,
    ],
    ['a transaction on this store', (step, work) => step('a', work, { transaction: true }), /needs a PostgreSQL/, 0],
    [
      'an input that cannot be compared',
      (step, work) => step('a', work, { input: new Map() }),
      /Map cannot be compared/,
      0,
    ],
    [
      'too many steps',
      async (step, work) => {
        for (let number = 0; number <= 100; number++) await step(`${number}`, work)
      },
      /can have 100 steps/,
      100,
    ],
  ])('%s', async (_name, handler, message, allowed) => {
    const { run, effect, effects } = stepped()
    const ended = await run(({ step }) => handler(step, effect('work')))
    expect({ message: ended.message, effects: effects.length }).toEqual({
      message: expect.stringMatching(message),
      effects: allowed,
    })
  })

  test('a step without resumable', async () => {
    const { run, effect, effects } = stepped({ resumable: false })
    const ended = await run(({ step }) => step('a', effect('work')))
    expect({ message: ended.message, effects }).toEqual({
      message: expect.stringContaining('needs resumable: true'),
      effects: [],
    })
  })

  test('a last step that is not awaited does not run, and the key stays paused for it', async () => {
    const { run, effect, effects, info } = stepped()
    const ended = await run(async ({ step }) => {
      await step('charge', effect('charge'))
      step('transfer', effect('transfer')).catch(() => {})
    })
    expect({ message: ended.message, effects, state: (await info()).state }).toEqual({
      message: expect.stringContaining('await every step'),
      effects: ['charge'],
      state: 'paused',
    })
  })

  test('a step that is not awaited keeps the answer from completing the key', async () => {
    const { run, effect, effects, info } = stepped()
    const late = latch()
    const ended = await run(async ({ step }) => {
      step(
        'charge',
        effect('charge', () => late),
      ).catch(() => {})
      await until('it runs', () => effects.length === 1)
      return 'done'
    })
    expect({ code: ended.code, state: (await info()).state }).toEqual({
      code: 'IDEMPOTENCY_CONFLICT',
      state: 'unknown',
    })
    late.open('paid')
    await until('its value is heard', async () => (await info()).state === 'paused')
  })

  test.each([
    ['is too large', () => 'x'.repeat(1024 * 1024)],
    ['cannot be stored', () => new Response('paid')],
  ])('a value that %s holds its step for a verdict', async (_name, value) => {
    const { run, info, faults } = stepped()
    await run(({ step }) => step('charge', value))
    expect({ ...(await info()), faults: faults('value').length }).toMatchObject({
      cause: 'value-not-stored',
      stepInDoubt: 'charge',
      faults: 1,
    })
  })

  test.each([
    [{ resumable: true, transaction: true }, /put transaction on the step/],
    [{ resumable: true, repeatable: '1h' }, /put repeatable on the step/],
    [{ resumable: true, classifyError() {} }, /belongs on the step/],
    [{ resumable: 'yes' }, /write true or false/],
  ])('the options %o', async (options, message) => {
    await expect(onceWith().once('k', {}, () => 1, options)).rejects.toThrow(message)
  })
})

describe('the store', () => {
  test("has a step's start before it runs, and its value before the handler goes on", async () => {
    const { run, info } = stepped()
    const states = []
    const look = async () => void states.push((await info()).steps[0].state)
    await run(({ step }) => step('charge', look).then(look))
    expect(states).toEqual(['running', 'done'])
  })

  test('that does not acknowledge a start keeps the step from running, and from being in doubt', async () => {
    const { store, info } = onceWith()
    let swaps = 0
    const flaky = intercepted(store, (call, perform) =>
      call === 'swap' && ++swaps === 1 ? perform().then(failing()) : perform(),
    )
    const { run, effect, effects } = stepped({ store: flaky })
    const handler = ({ step }) => step('charge', effect('charge'))
    expect({ retryable: (await run(handler)).retryable, effects, state: (await info()).state }).toEqual({
      retryable: true,
      effects: [],
      state: 'released',
    })
    expect(await run(handler)).toBe('charge')
  })

  test('holds values only encrypted, under a secret that can be rotated', async () => {
    const [old, fresh] = [randomBytes(32).toString('hex'), randomBytes(32).toString('hex')]
    const { run, store } = stepped({ secrets: [old] })
    await run(({ step }) => step('charge', () => 'MARKER').then(failing()))
    expect((await store.get(id)).row.body.includes('MARKER')).toBe(false)
    await stepped({ store, secrets: [fresh, old] }).keys.reencrypt(id)
    expect(await stepped({ store, secrets: [fresh] }).run(({ step }) => step('charge', () => 'again'))).toBe('MARKER')
  })

  test('lets a stale process start no step', async () => {
    const { run, effect, effects, clock, info } = stepped()
    const frozen = latch()
    const handler =
      (between) =>
      async ({ step }) => {
        await step('charge', effect('charge'))
        await between
        return step('transfer', effect('transfer'))
      }
    const stale = run(handler(frozen))
    await until('its first step is done', async () => (await info()).steps[0].state === 'done')
    clock.ahead = 31_000
    expect(await run(handler())).toBe('transfer')
    frozen.open()
    expect({ stale: (await stale).code, effects }).toEqual({
      stale: 'IDEMPOTENCY_IN_FLIGHT',
      effects: ['charge', 'transfer'],
    })
  })
})
