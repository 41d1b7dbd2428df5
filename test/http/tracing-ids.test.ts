/** A replay answers the retry, so a tracing id that the API sends back is the retry's own. */
import { randomBytes } from 'node:crypto'
import { describe, expect, test } from 'vitest'
import { fleetFor } from '../support/gateway.js'
import { guarded } from '../support/guarded.js'
import { latch, post, startUpstream } from '../support/http.js'
import { LONG } from '../support/long.js'

const TRACING = [
  'x-fapi-interaction-id',
  'x-request-id',
  'x-correlation-id',
  'x-acme-correlator',
  'x-ms-client-request-id',
  'x-b3-spanid',
  'x-cloud-trace-context',
  'x-datadog-parent-id',
  'sentry-trace',
  'traceparent',
  'baggage',
]
/** They say what was paid, or what the stored body is, so they are as true of a replay as they were of the first answer. */
const OF_THE_PAYMENT = ['x-payment-id', 'x-end-to-end-id', 'api-version', 'content-language']
/** The API makes this one itself. */
const OWN = { 'x-ach-trace-number': '0910000' }

const headersOf = (value, names = [...TRACING, ...OF_THE_PAYMENT]) =>
  Object.fromEntries(names.map((name) => [name, value]))
const echoOf = (header) => ({
  ...OWN,
  ...Object.fromEntries([...TRACING, ...OF_THE_PAYMENT].map((name) => [name, header(name)])),
})
const replayFor = (id) => ({
  ...OWN,
  ...headersOf(id, TRACING),
  ...headersOf('first', OF_THE_PAYMENT),
  'idempotent-replayed': 'true',
})

describe('in the library', () => {
  function echoing(options = {}, status = 201, body = 'paid', ready = () => {}) {
    const { send } = guarded(options, async (_operation, _runs, { headers }) => {
      await ready()
      return new Response(body, { status, headers: echoOf((name) => headers.get(name)) })
    })
    return async (headers) => Object.fromEntries((await send('k', undefined, headers)).headers)
  }

  test.each([
    ['a success', {}, 201],
    ["colombia's rewritten success", { profile: 'colombia' }, 201],
    ['a saved error', { profile: 'stripe' }, 500],
  ])('the replay of %s has the ids of its retry', async (_name, options, status) => {
    const send = echoing(options, status)
    await send(headersOf('first'))
    expect(await send(headersOf('second'))).toMatchObject(replayFor('second'))
  })

  test('retries that share one copy of a large response each get their own', async () => {
    const [started, release] = [latch(), latch()]
    const send = echoing({ profile: 'cord' }, 201, randomBytes(100_000), () => {
      started.open()
      return release
    })
    const first = send(headersOf('first'))
    await started
    const ids = ['a', 'b', 'c']
    const retries = Promise.all(ids.map((id) => send(headersOf(id))))
    release.open()
    await first
    expect(await retries).toMatchObject(ids.map(replayFor))
  })

  test("a retry that sends no id does not get the first request's, and one that the API did not send back is not added", async () => {
    const send = echoing()
    await send(headersOf('first'))
    const replay = await send({ 'x-other-trace-id': 'second' })
    for (const name of ['x-fapi-interaction-id', 'x-request-id', 'traceparent', 'x-other-trace-id'])
      expect(replay).not.toHaveProperty(name)
  })
})

describe('in the gateway', () => {
  async function echoingFleet() {
    const upstream = await startUpstream((req, res) =>
      res
        .writeHead(
          201,
          echoOf((name) => req.headers[name]),
        )
        .end(),
    )
    return fleetFor(upstream.url)
  }
  const send = async ({ url }, id) => (await post(url, 'k', undefined, headersOf(id))).headers

  test('a replay has the ids of its retry', async () => {
    const gateway = await (await echoingFleet()).start('--tenant fixed:shop')
    await send(gateway, 'first')
    expect(await send(gateway, 'second')).toMatchObject(replayFor('second'))
  })

  test('so has the replay of a response that 0.2.0 stored', LONG, async () => {
    const { start, startReleased } = await echoingFleet()
    const old = await startReleased('--tenant fixed:shop', '0.2.0')
    await send(old, 'first')
    await old.process.kill()
    expect(await send(await start('--tenant fixed:shop'), 'second')).toMatchObject(replayFor('second'))
  })
})
