import { once } from 'node:events'
import { writeFileSync } from 'node:fs'
import { expect, onTestFinished, test } from 'vitest'
import { scratchFolder } from '../../harness/processes.js'
import { idempotent } from '../../src/adapters/node.js'
import { createGuard, openMemory } from '../../src/index.js'
import { post, serve, silent, startGateway, startUpstream, unavez } from '../support/http.js'

function configured(upstream, yaml) {
  const file = `${scratchFolder()}/unavez.yaml`
  writeFileSync(file, yaml)
  return startGateway(upstream.url, ['--config', file])
}

test.each([[[]], [['--route', 'POST /charges']]])(
  'a PUT or DELETE is guarded if it has a key, given %j',
  async (flags) => {
    const upstream = await startUpstream()
    const { url } = await startGateway(upstream.url, flags)
    const runsOfTwo = async (method, key, headers = {}) => {
      const before = upstream.calls.length
      for (const _ of [1, 2]) await post(`${url}/cards/1`, key, '', headers, { method })
      return upstream.calls.length - before
    }
    expect({
      put: await runsOfTwo('PUT', 'put'),
      delete: await runsOfTwo('DELETE', 'delete'),
      overriddenPost: await runsOfTwo('POST', 'post', { 'x-http-method-override': 'DELETE' }),
      overriddenGet: await runsOfTwo('GET', 'get', { 'x-method-override': 'put' }),
      keyWithSpace: await runsOfTwo('DELETE', 'order 42'),
      keyless: await runsOfTwo('DELETE', undefined),
      plainGet: await runsOfTwo('GET', 'plain'),
    }).toEqual({ put: 1, delete: 1, overriddenPost: 1, overriddenGet: 1, keyWithSpace: 1, keyless: 2, plainGet: 2 })
  },
)

test('a route needs its key under any method override', async () => {
  const upstream = await startUpstream()
  const { url } = await startGateway(upstream.url, ['--route', 'DELETE /cards/:id'])
  const second = { 'x-http-method-override': 'PATCH', 'x-method-override': 'DELETE' }
  expect({
    inQuery: (await post(`${url}/cards/1?_method=delete`)).status,
    secondHeader: (await post(`${url}/cards/1`, undefined, '', second)).status,
  }).toEqual({ inQuery: 400, secondHeader: 400 })
})

test('an unknown key runs again, with the same operation id, only where it is repeatable', async () => {
  const upstream = await startUpstream((_req, res, { key }) =>
    res.writeHead(upstream.runs(key) === 1 ? 500 : 201).end(),
  )
  const whole = await startGateway(upstream.url, ['--repeatable', '1h'])
  const routed = await configured(upstream, 'routes:\n  - { route: POST /safe, repeatable: 1h }\n  - POST /pay')
  const retried = async (url, key) => {
    await post(url, key)
    const { status } = await post(url, key)
    const ids = upstream.calls
      .filter((call) => call.key === key)
      .map((call) => call.headers['idempotency-operation-id'])
    return { status, runs: ids.length, ids: new Set(ids).size }
  }
  expect({
    whole: await retried(`${whole.url}/pay`, 'a'),
    route: await retried(`${routed.url}/safe`, 'b'),
    otherRoute: await retried(`${routed.url}/pay`, 'c'),
  }).toEqual({
    whole: { status: 201, runs: 2, ids: 1 },
    route: { status: 201, runs: 2, ids: 1 },
    otherRoute: { status: 409, runs: 1, ids: 1 },
  })
})

test('a repeat that never reaches the upstream leaves the first attempt in doubt', async () => {
  const upstream = await startUpstream((_req, res) => res.writeHead(500, { connection: 'close' }).end())
  const { url, store } = await startGateway(upstream.url, ['--repeatable', '1h'])
  await post(url, 'k')
  await once(upstream.server.close(), 'close')
  const { code } = await post(url, 'k')
  const { state } = JSON.parse((await unavez(['keys', 'show', 'k', '--json', '--store', store])).stdout)
  expect({ code, state }).toEqual({ code: 'UPSTREAM_UNREACHABLE', state: 'unknown' })
})

test("a route's own timeout and grace end its call, and no other's", async () => {
  const upstream = await startUpstream()
  const { url } = await configured(upstream, 'routes:\n  - { route: POST /quick, timeout: 300ms, grace: 100ms }')
  const [slow] = [upstream.hold('slow'), upstream.hold('quick')]
  const patient = post(`${url}/other`, 'slow')
  await slow.arrived
  const dropped = once(upstream.server, 'request').then(([, res]) => once(res, 'close'))
  expect((await post(`${url}/quick`, 'quick')).code).toBe('UPSTREAM_TIMEOUT')
  await dropped
  slow.release.open()
  expect((await patient).status).toBe(201)
})

test('an error that the upstream marks as in doubt holds the key', async () => {
  const upstream = await startUpstream((_req, res) => res.writeHead(429, { 'idempotency-status': 'unknown' }).end())
  const { url } = await startGateway(upstream.url)
  expect({
    first: (await post(url, 'k')).status,
    retry: (await post(url, 'k')).status,
    runs: upstream.runs('k'),
  }).toEqual({
    first: 429,
    retry: 409,
    runs: 1,
  })
})

test("the retry of an upstream's paused work reaches it and finishes, and no other request does", async () => {
  const effects = []
  let isBankDown = true
  const guard = createGuard({ store: openMemory(), logger: silent })
  onTestFinished(() => guard.close())
  const upstream = await serve(
    idempotent(
      guard,
      { tenant: 'shop', resumable: true, onError: (_error, _req, res) => res.writeHead(500).end() },
      async (req, res) => {
        const { step } = guard.operationOf(req)
        await step('charge', () => effects.push('charge'))
        if (isBankDown) throw new Error('the bank is down')
        await step('transfer', () => effects.push('transfer'))
        res.writeHead(201).end()
      },
    ),
  )
  const { url } = await startGateway(upstream.url)
  const first = await post(url, 'k')
  isBankDown = false
  const [other, retry] = [await post(url, 'k', '{"amount":5}'), await post(url, 'k')]
  expect({ paused: first.headers['idempotency-paused'], other: other.status, retry: retry.status, effects }).toEqual({
    paused: 'true',
    other: 422,
    retry: 201,
    effects: ['charge', 'transfer'],
  })
})
