import { hash } from 'node:crypto'
import { exportJWK, generateKeyPair, SignJWT } from 'jose'
import { expect, test } from 'vitest'
import { freePort } from '../../harness/processes.js'
import { bearer, summary } from '../support/gateway.js'
import { post, serve, startGateway, startUpstream } from '../support/http.js'

/** `as(headers)` names who got what: `run 1`, `replay 1`, or a status. */
async function guarding(...flags) {
  const upstream = await startUpstream((_req, res) => res.writeHead(201).end(`${upstream.calls.length}`))
  const { url } = await startGateway(upstream.url, flags)
  const send = (headers) => post(`${url}/pay?a=1`, 'k', undefined, headers)
  const as = async (...all) => {
    const answers = []
    for (const headers of all) answers.push(summary(await send(headers)))
    return answers
  }
  return { as, send, upstream }
}

test('api-key: one tenant for each credential, however it is spelled', async () => {
  const { as, send } = await guarding('--tenant', 'api-key:Authorization')
  const answers = await as(
    bearer('a'),
    bearer('b'),
    { authorization: 'bearer  a' },
    { authorization: `Basic ${btoa('a:')}` },
    {},
    bearer(''),
  )
  expect(answers).toEqual(['run 1', 409, 'replay 1', 'replay 1', 401, 401])
  const expiring = await new SignJWT()
    .setProtectedHeader({ alg: 'HS256' })
    .setExpirationTime('1h')
    .sign(new Uint8Array(32))
  expect(await send(bearer(expiring))).toMatchObject({ status: 401, text: expect.stringContaining('--tenant jwt') })
})

test('header: it must come once, and Host can be part of the tenant', async () => {
  const { as } = await guarding('--tenant', 'header:X-Merchant', '--tenant-header', 'Host')
  const at = (host, merchant) => ({ host, 'x-merchant': merchant })
  expect(await as(at('a.test', 'm'), at('b.test', 'm'), at('A.test', 'm'), at('a.test', ['m', 'n']), {})).toEqual([
    'run 1',
    'run 2',
    'replay 1',
    401,
    401,
  ])
})

test('jwt: the tenant outlives its tokens, and a bad token gets no replay', async () => {
  const [{ privateKey, publicKey }, stranger] = await Promise.all([generateKeyPair('ES256'), generateKeyPair('ES256')])
  const jwks = await serve(async (_req, res) => res.end(JSON.stringify({ keys: [await exportJWK(publicKey)] })))
  const flags = ['--tenant', 'jwt', '--jwt-issuer', 'us', '--jwt-audience', 'api', '--jwks-url']
  const { as } = await guarding(...flags, jwks.url)
  const token = async (claims = {}, key = privateKey) =>
    bearer(
      await new SignJWT({ sub: 'a', iss: 'us', aud: 'api', exp: 4e9, jti: crypto.randomUUID(), ...claims })
        .setProtectedHeader({ alg: 'ES256' })
        .sign(key),
    )
  expect(await as(await token({ exp: 1 }), await token(), await token(), await token({ sub: 'b' }))).toEqual([
    401,
    'run 1',
    'replay 1',
    'run 2',
  ])
  const bad = await Promise.all([
    token({ iss: 'them' }),
    token({ aud: 'other' }),
    token({ sub: undefined }),
    token({}, stranger.privateKey),
    bearer('nonsense'),
  ])
  expect(await as(...bad)).toEqual(Array(5).fill(401))
  expect(await (await guarding(...flags, `http://127.0.0.1:${await freePort()}`)).as(await token())).toEqual([503])
})

test('forward-auth: it is asked before every replay, and its refusal is passed on', async () => {
  const asked = []
  const answers = { good: [200, { 'x-tenant': 'a', 'x-user': 'ana' }], nameless: [200, {}], broken: [500, {}] }
  const auth = await serve((req, res) => {
    asked.push(req.headers)
    res
      .writeHead(...(answers[req.headers.authorization] ?? [403, { 'www-authenticate': 'Custom' }]))
      .end('{"revoked":true}')
  })
  const { as, send, upstream } = await guarding(
    '--tenant',
    `forward-auth:${auth.url}/check`,
    '--auth-response-header',
    'X-User',
  )
  const good = { authorization: 'good', 'x-user': 'forged', 'x-tenant': 'forged' }
  expect(await as(good, good, { authorization: 'nameless' }, { authorization: 'broken' })).toEqual([
    'run 1',
    'replay 1',
    503,
    503,
  ])
  expect(asked[0]).toMatchObject({
    'x-forwarded-method': 'POST',
    'x-forwarded-uri': '/pay?a=1',
    'x-original-uri': '/pay?a=1',
    'x-forwarded-body-sha256': hash('sha256', '{"amount":100}'),
  })
  expect([upstream.calls[0].headers['x-user'], asked[0]['x-tenant']]).toEqual(['ana', undefined])
  delete answers.good
  expect(await send(good)).toMatchObject({
    status: 403,
    json: { revoked: true },
    headers: { 'www-authenticate': 'Custom' },
  })
  const forStripe = await guarding('--tenant', `forward-auth:${auth.url}`, '--profile', 'stripe')
  expect(await forStripe.send(good)).toMatchObject({ status: 403, json: { error: { code: 'auth_refused' } } })
})
