import { expect, test } from 'vitest'
import { bearer, fleetFor, startApi, summary } from '../support/gateway.js'
import { post, startGateway, startUpstream } from '../support/http.js'

/** The upstream answers at `/api/me` as the caller's `x-api-key` says. */
async function asking(answers, ...flags) {
  let runs = 0
  const upstream = await startUpstream((req, res) => {
    if (req.method !== 'GET') return res.writeHead(201).end(`${++runs}`)
    const [body, status = 200, headers = {}] = answers[req.headers['x-api-key']]
    if (body === 'reset') return res.destroy()
    res.writeHead(status, headers).end(body)
  })
  const gateway = await startGateway(`${upstream.url}/api`, ['--tenant', 'whoami:/me', ...flags])
  const send = (credential, headers?) =>
    post(`${gateway.url}/pay`, 'k', undefined, { 'x-api-key': credential, ...headers })
  return { upstream, gateway, send, runs: () => runs }
}

test("a credential's successor gets the replay, a stranger its own run, and a revoked one nothing", async () => {
  const api = await startApi()
  const { pay, send } = await fleetFor(api.url).start('--tenant whoami:/me')
  const first = await pay('k', bearer('old'))
  delete api.owners.old
  expect(await send('k', bearer('old'))).toMatchObject({ status: 401, json: { error: 'who?' } })
  expect({
    first,
    successor: await pay('k', bearer('new')),
    stranger: await pay('k', bearer('other')),
    nobody: await pay('k', {}),
  }).toEqual({ first: 'run 1', successor: 'replay 1', stranger: 'run 2', nobody: 401 })
})

test('ids are exact, and a number is the same tenant as its text', async () => {
  const ids = { number: '42', text: '"42"', float: '42.0', long: '9007199254740993', next: '9007199254740992' }
  const answers = Object.entries(ids).map(([name, id]) => [name, [`\ufeff{"id":1, "data": {"id": ${id}}}`]])
  const { send } = await asking(Object.fromEntries(answers), '--whoami-pointer', '/data/id')
  const got = {}
  for (const name in ids) got[name] = summary(await send(name))
  expect(got).toEqual({ number: 'run 1', text: 'replay 1', float: 'replay 1', long: 'run 2', next: 'run 3' })
})

test("the question has the caller's credentials, and nothing that belongs to its request", async () => {
  const { send, upstream } = await asking({ a: ['{"id":1}'] })
  const credentials = { authorization: 'Bearer t', cookie: 's=1', 'stripe-account': 'acct_1' }
  const ofTheRequest = { 'if-none-match': '*', 'x-http-method-override': 'PATCH', 'x-original-url': '/users/2' }
  await send('a', { ...credentials, ...ofTheRequest, accept: 'text/xml', 'accept-encoding': 'gzip' })
  const [{ method, url, headers, body }] = upstream.calls
  expect({ method, url, bytes: body.length }).toEqual({ method: 'GET', url: '/api/me', bytes: 0 })
  expect(headers).toMatchObject({ ...credentials, 'x-api-key': 'a', 'accept-encoding': 'identity' })
  expect(headers.accept).toMatch(/^application\/json/)
  expect([...Object.keys(ofTheRequest), 'idempotency-key', 'content-type'].filter((name) => name in headers)).toEqual(
    [],
  )
})

test('a failure is a 503 with its cause in the log, and nothing runs', async () => {
  const failures = {
    missing: [['', 404], /GET \/me answered 404: give --tenant whoami: a path/],
    moved: [['', 307, { location: '/api/me/' }], /answered 307, and no redirect is followed/],
    broken: [['', 500], /answered 500/],
    reset: [['reset'], /other side closed/],
    page: [['<html>SECRET'], /did not answer with JSON/],
    elsewhere: [['{"user":"SECRET"}'], /has nothing at \/id: set --whoami-pointer/],
    anonymous: [['{"id":null}'], /has no id at \/id/],
    object: [['{"id":{"a":"SECRET"}}'], /has no id at \/id/],
    large: [[`{"id":1,"a":"${'x'.repeat(2e6)}"}`], /larger than 1 MiB/],
  }
  const { send, gateway, runs, upstream } = await asking(
    Object.fromEntries(Object.entries(failures).map(([name, [answer]]) => [name, answer])),
  )
  for (const [name, [, cause]] of Object.entries(failures)) {
    expect(await send(name), name).toMatchObject({ status: 503, code: 'AUTH_UNAVAILABLE' })
    await gateway.process.printed(cause)
  }
  expect({ runs: runs(), asked: upstream.calls.length, leaked: gateway.process.output.includes('SECRET') }).toEqual({
    runs: 0,
    asked: Object.keys(failures).length,
    leaked: false,
  })
})

test("a refusal reaches the caller in a shape that Stripe's SDK takes for one", async () => {
  const answers = {
    plain: ['{"message":"slow down"}', 429, { 'retry-after': '7' }],
    own: ['{"error":{"code":"x"}}', 401],
  }
  const { send } = await asking(answers, '--profile', 'stripe')
  expect(await send('plain')).toMatchObject({ status: 429, code: 'auth_refused', headers: { 'retry-after': '7' } })
  expect(await send('own')).toMatchObject({ status: 401, code: 'x' })
})
