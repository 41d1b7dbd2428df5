import { randomUUID } from 'node:crypto'
import { gunzipSync } from 'node:zlib'
import { afterAll, beforeAll, describe, expect, test } from 'vitest'
import { createAdapterSuite } from '../../src/adapters/suite/index.js'
import { frameworks } from '../support/frameworks.js'
import { post } from '../support/http.js'
import { LONG } from '../support/long.js'
import { REPLIES } from '../support/replies.js'

function suiteOf(name, framework) {
  const { guard, app, cases } = createAdapterSuite(framework)
  let served
  beforeAll(async () => {
    served = await framework.start(guard, app)
  })
  afterAll(() => void served.server.close().closeAllConnections())

  /** A new key, whose runs do `work`. */
  function payment(work) {
    const key = randomUUID()
    const runs = []
    app.work = (operation, json) => runs.push(operation.id) && work(operation, json)
    return { runs, send: (body?, headers?) => post(`${served.url}/pay`, key, body, headers) }
  }

  for (const { name, run } of cases) test(name, () => run(served.server))

  test('gives back the room of a large request, its response and its replay', async () => {
    const { send } = payment(() => ({ json: { text: 'x'.repeat(50_000) } }))
    const body = JSON.stringify({ text: 'x'.repeat(30_000) })
    expect({ first: (await send(body)).status, retry: (await send(body)).replayed }).toEqual({
      first: 201,
      retry: true,
    })
    await expect.poll(() => guard.memory.budget.held).toBe(0)
  })

  test.runIf(name.startsWith('Hono'))('compares a body that earlier middleware has read', async () => {
    const { send } = payment(() => ({ json: {} }))
    await send()
    expect(await send(' {"amount":1e2}', { 'read-first': '1' })).toMatchObject({ status: 201, replayed: true })
  })

  test.runIf(framework.rawBytes)('tells apart numbers that a parser would round', async () => {
    const { send } = payment(() => ({ json: {} }))
    await send('{"account":9007199254740992}')
    expect((await send('{"account":9007199254740993}')).status).toBe(422)
  })

  test.runIf(framework.httpError)("takes the framework's own HTTP error as its status", async () => {
    const { send, runs } = payment(() => Promise.reject(framework.httpError(429)))
    expect([(await send()).status, (await send()).status, runs.length]).toEqual([429, 429, 2])
  })

  test.runIf(name.startsWith('Nest'))('holds the key when an outer interceptor throws after the handler', async () => {
    const { send, runs } = payment(() => ({ json: {} }))
    expect([(await send(undefined, { 'fail-outside': '1' })).status, (await send()).status, runs.length]).toEqual([
      429, 409, 1,
    ])
  })

  test.each(REPLIES)('replays %s', async (_kind, plan, bytes) => {
    const { send, runs } = payment(() => plan)
    const [first, again] = [await send(), await send()]
    const { 'set-cookie': cookie, ...headers } = plan.headers ?? {}
    if (framework.dropsEncoding) delete headers['content-encoding']
    for (const answer of [first, again]) expect(answer).toMatchObject({ status: plan.status ?? 201, bytes, headers })
    expect([first.headers['set-cookie']?.[0], again.headers['set-cookie'], runs.length]).toEqual([cookie, undefined, 1])
  })

  test("keeps outer middleware's fresh headers on a replay", async () => {
    const { send } = payment(() => ({ json: {} }))
    const [first, again] = [
      await send(undefined, { origin: 'https://a.test' }),
      await send(undefined, { origin: 'https://b.test' }),
    ]
    expect([again.replayed, again.headers['access-control-allow-origin']]).toEqual([true, 'https://b.test'])
    expect(again.headers['x-request-id']).toMatch(/^[\da-f-]{36}$/)
    expect(again.headers['x-request-id']).not.toBe(first.headers['x-request-id'])
  })

  test.runIf(framework.compresses)('works beside compression', async () => {
    const json = { text: 'x'.repeat(5000) }
    const { send } = payment(() => ({ json }))
    const zipped = async () => JSON.parse(gunzipSync((await send(undefined, { 'accept-encoding': 'gzip' })).bytes))
    expect([await zipped(), (await send()).json, await zipped()]).toEqual([json, json, json])
  })
}

for (const [name, framework] of Object.entries(frameworks)) {
  // Next.js has to build its app first.
  describe(name, name === 'Next.js' ? LONG : {}, () => suiteOf(name, framework))
}
