import { SpanStatusCode, trace } from '@opentelemetry/api'
import { InMemorySpanExporter, NodeTracerProvider, SimpleSpanProcessor } from '@opentelemetry/sdk-trace-node'
import { afterAll, beforeEach, expect, test } from 'vitest'
import { idempotent } from '../../src/adapters/fetch.js'
import { createGuard, createOnce, openMemory } from '../../src/index.js'

// The SDK is set up after unavez has loaded, as it may be in an application.
const exporter = new InMemorySpanExporter()
const provider = new NodeTracerProvider({ spanProcessors: [new SimpleSpanProcessor(exporter)] })
provider.register()
beforeEach(() => exporter.reset())
afterAll(() => provider.shutdown())

const logger = { info() {}, warn() {}, error() {} }
const inSpan = (name, work) => trace.getTracer('app').startActiveSpan(name, (span) => work().finally(() => span.end()))

/** Each finished span, with its parent's name. */
function takeSpans() {
  const spans = exporter.getFinishedSpans()
  exporter.reset()
  return spans.map(({ name, attributes, status, events, parentSpanContext }) => ({
    name,
    parent: spans.find((other) => other.spanContext().spanId === parentSpanContext?.spanId)?.name,
    failed: status.code === SpanStatusCode.ERROR,
    attributes,
    status,
    events,
  }))
}

test('a resumed route has spans for its claim, steps and outcome, with no body or credential in them', async () => {
  const guard = createGuard({ store: openMemory(), logger })
  let operationId
  let isDown = true
  const options = { tenant: (request) => request.headers.get('authorization'), resumable: true, route: 'checkout' }
  const handler = idempotent(guard, options, async (request) => {
    const { step, id } = guard.operationOf(request)
    operationId = id
    await step('charge', () => inSpan('provider', async () => 'secret value'))
    const transfer = () => (isDown ? Promise.reject(Object.assign(new Error('secret message'), { code: 'DOWN' })) : 1)
    await step('transfer', transfer, { classifyError: () => true })
    return new Response('secret response', { status: 201 })
  })
  const headers = { authorization: 'Bearer secret', 'idempotency-key': 'k' }
  async function send() {
    const request = new Request('http://localhost/secret?secret', { method: 'POST', headers, body: 'secret body' })
    await inSpan('request', () => handler(request)).catch(() => {})
    return takeSpans()
  }

  const first = await send()
  isDown = false
  const [second, replay] = [await send(), await send()]
  await guard.close()

  const about = { 'unavez.key': 'k', 'unavez.operation_id': operationId, 'unavez.route': 'checkout' }
  const own = (name, attributes, failed = false) => ({
    name,
    parent: 'request',
    failed,
    attributes: { ...about, ...attributes },
  })
  expect(first).toMatchObject([
    own('unavez claim', { 'unavez.decision': 'run' }),
    { name: 'provider', parent: 'unavez step charge' },
    own('unavez step charge', { 'unavez.step.result': 'done' }),
    own('unavez step transfer', { 'unavez.step.result': 'no-effect', 'error.type': 'DOWN' }, true),
    own('unavez outcome', { 'unavez.outcome': 'paused' }),
    { name: 'request' },
  ])
  expect(second).toMatchObject([
    own('unavez claim', { 'unavez.decision': 'run' }),
    own('unavez step charge', { 'unavez.step.result': 'recalled' }),
    own('unavez step transfer', { 'unavez.step.result': 'done' }),
    own('unavez outcome', { 'unavez.outcome': 'executed' }),
    { name: 'request' },
  ])
  expect(replay).toMatchObject([own('unavez claim', { 'unavez.decision': 'completed' }), { name: 'request' }])
  expect(JSON.stringify([first, second, replay])).not.toContain('secret')
})

test('an unknown outcome of a once call is an error', async () => {
  const once = createOnce({ store: openMemory(), tenant: 'queue', logger })
  await expect(once('k', {}, () => Promise.reject(new RangeError('secret')))).rejects.toThrow(RangeError)
  await once.close()
  expect(takeSpans().at(-1)).toMatchObject({
    name: 'unavez outcome',
    failed: true,
    attributes: { 'unavez.outcome': 'unknown', 'unavez.cause': 'throw', 'error.type': 'RangeError' },
  })
})
