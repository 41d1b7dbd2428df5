/** What a resumable route's caller is told. The steps themselves are tested in test/work. */
import { expect, test } from 'vitest'
import { idempotent } from '../../src/adapters/fetch.js'
import { createFetch } from '../../src/client/index.js'
import { guarded } from '../support/guarded.js'
import { failing } from '../support/once.js'

const id = { tenant: 'shop', key: 'k' }
const ana = { by: 'ana', reason: 'asked the bank' }
const status = (code) => new Response('{"own":true}', { status: code })
const marks = ({ status, headers, code }) => ({
  status,
  code,
  provisional: headers.get('idempotency-status') === 'unknown',
  paused: headers.get('idempotency-paused') === 'true',
})

/** A route whose step `charge` does `work`, and whose run then ends with the next of `endings`. */
function charging({ work = () => 'ch_1', step: options, ...guard }, ...endings) {
  let charges = 0
  const handler = async (operation, runs) => {
    const caught = await operation.step('charge', () => ++charges && work(), options).catch((error) => error)
    const ending = endings[Math.min(runs.length, endings.length) - 1]
    return typeof ending === 'function' ? ending(operation, caught) : status(ending)
  }
  return { ...guarded(guard, handler, { resumable: true }), charges: () => charges }
}

test.each([
  ['ietf', 500],
  ['ietf', 429],
  ['cord', 503],
  ['colombia', 422],
])(
  'under %s, a %i after a step pauses the key, is provisional, and is followed by a resumed run',
  async (profile, first) => {
    const { send, charges } = charging({ profile }, first, 201)
    expect(marks(await send('k'))).toMatchObject({ status: first, provisional: true, paused: true })
    expect((await send('k', '{}')).code).toBe('IDEMPOTENCY_KEY_REUSED')
    expect({ ...marks(await send('k')), charges: charges() }).toMatchObject({
      status: 201,
      provisional: false,
      charges: 1,
    })
  },
)

test('an answer before any step is no more provisional than without steps', async () => {
  const { send, info } = guarded({ resumable: true }, () => status(429))
  expect({ ...marks(await send('k')), state: (await info('k')).state }).toMatchObject({
    provisional: false,
    state: 'released',
  })
})

test.each([201, 402, 429])("a handler's %i after a caught doubt does not reach the caller", async (own) => {
  const { send, info } = charging({ work: failing() }, own)
  expect({ ...marks(await send('k')), state: (await info('k')).state }).toEqual({
    status: 409,
    code: 'IDEMPOTENCY_CONFLICT',
    provisional: true,
    paused: false,
    state: 'unknown',
  })
})

test.each([
  ['ietf', {}, 409],
  ['cord', {}, 502],
  ['ietf', { reconcile: () => undefined }, 504],
])('under %s, the retry of a step in doubt with the options %o gets %i', async (profile, step, retry) => {
  const { send, charges } = charging({ profile, work: failing(), step }, 502, 504)
  expect(marks(await send('k'))).toMatchObject({ status: 502, provisional: true })
  expect({ ...marks(await send('k')), charges: charges() }).toMatchObject({
    status: retry,
    provisional: true,
    charges: 1,
  })
})

test.each([{}, { reconcile: () => undefined }])(
  'a retry whose handler lets the error of a step with %o pass is answered as unknown',
  async (options) => {
    const { send } = guarded({ resumable: true }, ({ step }) => step('charge', failing(), options))
    await expect(send('k')).rejects.toMatchObject({ code: 'ECONNRESET' })
    expect(marks(await send('k'))).toMatchObject({ status: 409, code: 'IDEMPOTENCY_CONFLICT', provisional: true })
  },
)

test.each([{}, { reconcile: () => undefined }])(
  "the guard's own hooks are not asked about a step with %o",
  async (options) => {
    const asked = []
    const hook = async () => asked.push('asked') && undefined
    const { send, events } = charging(
      { work: failing(), step: options, name: 'shop', sweepInterval: 1, lookup: hook, reconcile: hook },
      502,
    )
    await send('k')
    await send('k')
    await expect.poll(() => events.filter(({ call }) => call === 'list').length).toBeGreaterThan(10)
    expect(asked).toEqual([])
  },
)

test('only startOver starts over: a header or classify cannot forget a step', async () => {
  const header = () => new Response(null, { status: 402, headers: { 'idempotency-outcome': 'not-executed' } })
  const said = ({ startOver }) => startOver() ?? status(402)
  const { send, info } = charging({ classify: () => 'not-executed' }, header, 402, said)
  const states = []
  for (let tries = 0; tries < 3; tries++) states.push(await send('k').then(async () => (await info('k')).state))
  expect(states).toEqual(['paused', 'paused', 'released'])
})

test("a response is not taken for a step's value unless the step is named", async () => {
  const { send, keys } = charging({ work: failing() }, 502, (_operation, charge) => Response.json(charge))
  await send('k')
  const verdict = { outcome: 'executed', response: { status: 201, body: { id: 'ch_1' } } }
  await expect(keys.resolve(id, verdict, ana)).rejects.toThrow(/give the value of that step/)
  await keys.resolve(id, verdict, { ...ana, step: 'charge' })
  expect((await send('k')).json).toEqual({ id: 'ch_1' })
})

test('the events tell of each step, of the pause and of the resumed run', async () => {
  const { send, events } = charging({}, 500, 201)
  await send('k')
  await send('k')
  expect(events.filter(({ type }) => type !== 'store-call')).toMatchObject([
    { type: 'claimed', continues: false },
    { type: 'step', step: 'charge', outcome: 'executed' },
    { type: 'finished', outcome: 'paused', cause: 'status-500' },
    { type: 'claimed', continues: true },
    { type: 'finished', outcome: 'executed' },
  ])
})

test('the client retries a paused answer whatever its status, and never takes it for a rejection or looks it up', async () => {
  const { guard } = guarded({ profile: 'colombia' })
  const statuses = [400, 400, 201]
  const handle = idempotent(guard, { tenant: 'shop', resumable: true }, async (request) => {
    await guard.operationOf(request).step('charge', () => 'ch_1')
    return status(statuses.shift())
  })
  const pay = createFetch({
    header: 'X-Idempotency-Key',
    backoffMs: 0,
    fetch: (url, init) => handle(new Request(url, init)),
    lookup: async () => status(200),
  })
  const call = (maxAttempts) => pay('http://api.test/pay', { method: 'POST', idempotencyKey: 'k', maxAttempts })
  await expect(call(1)).rejects.toMatchObject({ name: 'UnknownOutcomeError', paused: true })
  expect(await call(2)).toMatchObject({ ending: 'answer', status: 201 })
})

test.each(['before the steps', 'inside a step'])(
  "the operation's setOutcome('not-executed') %s forgets no finished step",
  async (when) => {
    let charges = 0
    const { send } = guarded({ resumable: true }, async ({ step, setOutcome }) => {
      if (when === 'before the steps') setOutcome('not-executed')
      await step('charge', () => ++charges)
      const refused = () => {
        if (when === 'inside a step') setOutcome('not-executed')
        throw new Error('The bank is down')
      }
      await step('transfer', refused, { classifyError: () => true }).catch(() => {})
      return status(503)
    })
    await send('k')
    expect({ ...marks(await send('k')), charges }).toMatchObject({ paused: true, charges: 1 })
  },
)
