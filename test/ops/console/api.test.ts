import { afterAll, expect, onTestFinished, test } from 'vitest'
import { cleanUp, until } from '../../../harness/processes.js'
import { openMemory } from '../../../src/index.js'
import { startAdmin } from '../../../src/ops/console/index.js'
import { guarded } from '../../support/guarded.js'
import { latch, post, silent, startGateway, startUpstream, unavez } from '../../support/http.js'

const TOKENS = {
  ana: 'ana-0123456789abc==',
  bo: 'bo-0123456789abcdef',
  audit: 'audit-0123456789abc',
  shared: 'shared-0123456789ab',
}
const OPERATORS = [
  { name: 'Ana', token: TOKENS.ana },
  { name: 'Bo', token: TOKENS.bo },
  { name: 'Audit', token: TOKENS.audit, readOnly: true },
]
const K = { tenant: 'shop', key: 'k' }
const PAID = { outcome: 'executed', response: { status: 201, body: '{"id":1}' }, reason: 'statement' }
afterAll(cleanUp)

const callerOf = (url) => async (who, path, body?) => {
  const headers = { authorization: `Bearer ${TOKENS[who]}` }
  const response = await fetch(`${url}/api/${path}`, {
    headers,
    ...(body && { method: 'POST', body: JSON.stringify(body) }),
  })
  return { status: response.status, ...(await response.json()) }
}

async function adminOver(handler = () => new Response('', { status: 500 }), options = {}) {
  const service = guarded(options, handler)
  const admin = await startAdmin({
    store: service.store,
    port: 0,
    token: TOKENS.shared,
    operators: OPERATORS,
    logger: silent,
  })
  onTestFinished(() => admin.close())
  return { ...service, call: callerOf(admin.url) }
}

test("a change bears its token's name, whatever the request says", async () => {
  const { send, call } = await adminOver()
  await Promise.all([send('k'), send('other')])
  const other = { ...K, key: 'other', ...PAID }
  expect({
    named: (await call('ana', 'resolve', { ...K, ...PAID, by: 'Bo' })).history.at(-1).by,
    borrowed: (await call('shared', 'resolve', { ...other, by: ' ana' })).code,
    unsigned: (await call('shared', 'resolve', other)).code,
    typed: (await call('shared', 'resolve', { ...other, by: 'Cy' })).history.at(-1).by,
    me: [await call('audit', 'me'), await call('shared', 'me'), (await call('nobody', 'me')).code],
  }).toEqual({
    named: 'Ana',
    borrowed: 'invalid',
    unsigned: 'invalid',
    typed: 'Cy',
    me: [{ status: 200, name: 'Audit', readOnly: true }, { status: 200, name: null, readOnly: false }, 'token'],
  })
})

test('a read-only token reads, and changes nothing', async () => {
  const { send, call } = await adminOver()
  await send('k')
  for (const path of ['resolve', 'resolve-many', 'free', 'mark-taken', 'erase']) {
    expect(await call('audit', path, { ...K, ...PAID })).toMatchObject({ status: 403, code: 'read-only' })
  }
  expect((await call('audit', 'keys?cause=status-500&route=/pay')).keys).toMatchObject([{ key: 'k', state: 'unknown' }])
})

test.each([
  [[{ name: 'Ana', token: undefined }], /Ana needs a token/],
  [[{ name: ' ', token: TOKENS.ana }], /needs a name/],
  [[OPERATORS[0], { name: 'Bo', token: TOKENS.ana }], /given twice/],
  [[{ ...OPERATORS[0], readonly: true }], /Did you mean readOnly/],
  [[], /needs a token/],
])('the port does not open with the operators %j', async (operators, message) => {
  await expect(startAdmin({ store: openMemory(), port: 0, operators })).rejects.toThrow(message)
})

test('an erase or a verdict from a stale page is refused, saying who did what', async () => {
  const { send, call, info } = await adminOver()
  await send('k')
  const { revision } = await info('k')
  await call('ana', 'resolve', { ...K, ...PAID, revision })
  const told = {
    status: 409,
    message: expect.stringMatching(/Ana settled it as executed.*statement/),
    key: { state: 'completed' },
  }
  expect(await call('bo', 'erase', { ...K, reason: 'asked', revision })).toMatchObject({ ...told, code: 'changed' })
  expect(await call('bo', 'resolve', { ...K, ...PAID, revision })).toMatchObject({ ...told, code: 'not-unknown' })
  expect((await send('k')).text).toBe('{"id":1}')
})

test('a selection gets an answer for each key, and can be sent again', async () => {
  const { send, call, info } = await adminOver()
  await Promise.all([send('a'), send('b')])
  const keys = [
    { tenant: 'shop', key: 'a', attemptId: (await info('a')).attempt.id },
    { tenant: 'shop', key: 'b', attemptId: 'an earlier one' },
    { tenant: 'shop', key: 'c', attemptId: '' },
  ]
  const settle = async (more) => {
    const { results } = await call('ana', 'resolve-many', { keys, ...PAID, ...more })
    return { results: results.map(({ result, code }) => code ?? result), a: (await info('a')).state }
  }
  expect({ dry: await settle({ dryRun: true }), first: await settle(), again: await settle() }).toEqual({
    dry: { results: ['settled', 'another-attempt', 'not-found'], a: 'unknown' },
    first: { results: ['settled', 'another-attempt', 'not-found'], a: 'completed' },
    again: { results: ['already', 'another-attempt', 'not-found'], a: 'completed' },
  })
})

test('forcing a selection frees no key whose earlier attempt has reported a payment', async () => {
  const [late, second, running] = [latch(), latch(), latch()]
  const handler = (_operation, runs) =>
    runs.length === 1
      ? late.then(() => new Response('paid'))
      : (running.open() ?? second.then(() => new Response('', { status: 500 })))
  const { send, call, info, keys, events } = await adminOver(handler, { timeout: 20 })
  const first = send('k')
  await until('it has timed out', async () => (await info('k'))?.state === 'unknown')
  await keys.resolve(K, { outcome: 'not-executed' }, { by: 'Bo', reason: 'not found', force: true })
  const retry = send('k')
  await running
  late.open()
  await until('it is heard', () => events.some(({ type }) => type === 'contradiction'))
  second.open()
  await Promise.all([first, retry])
  const selection = [{ ...K, attemptId: (await info('k')).attempt.id }]
  const { results } = await call('ana', 'resolve-many', {
    keys: selection,
    outcome: 'not-executed',
    force: true,
    reason: 'all',
  })
  expect(results).toMatchObject([{ result: 'refused', code: 'contradicted' }])
})

test('the gateway takes its operators from the environment, and repeats no token in an error', async () => {
  const upstream = await startUpstream((_req, res) => res.writeHead(404).end())
  const env = {
    UNAVEZ_OPERATORS: `Ana Gil=${TOKENS.ana}, Bo=${TOKENS.bo}`,
    UNAVEZ_READ_ONLY_OPERATORS: `Audit=${TOKENS.audit}`,
  }
  const gateway = await startGateway(upstream.url, ['--admin-port', '0'], env)
  const call = callerOf(gateway.admin)
  await post(gateway.url, 'k')
  const { tenant } = (await call('audit', 'keys')).keys[0]
  const freeing = { tenant, key: 'k', reason: 'the ingress' }
  expect({
    audit: (await call('audit', 'free', freeing)).code,
    ana: (await call('ana', 'free', freeing)).history.at(-1).by,
    madeSharedToken: gateway.process.output.includes('tokenFile'),
  }).toEqual({ audit: 'read-only', ana: 'Ana Gil', madeSharedToken: false })

  const flags = ['gateway', '--upstream', upstream.url, '--tenant', 'fixed:shop']
  const { stderr } = await unavez(flags, { env: { UNAVEZ_OPERATORS: TOKENS.ana } })
  expect({ names: stderr.includes('UNAVEZ_OPERATORS'), repeats: stderr.includes('ana-0123') }).toEqual({
    names: true,
    repeats: false,
  })
})
