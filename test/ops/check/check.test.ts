import { hash, randomUUID } from 'node:crypto'
import { text } from 'node:stream/consumers'
import { setTimeout as sleep } from 'node:timers/promises'
import { expect, test } from 'vitest'
import { MOST_REQUESTS } from '../../../src/ops/check/check.js'
import { serve, startGateway, startUpstream, unavez } from '../../support/http.js'
import { LONG } from '../../support/long.js'

const SAMPLE = [
  '--body',
  '{"account":9007199254740993,"amount":100}',
  '--header',
  'Authorization: Bearer a',
  '--other-header',
  'Authorization: Bearer b',
]

async function checked(url, ...flags) {
  const { code, stdout } = await unavez(['check', url, ...SAMPLE, '--json', ...flags])
  const report = JSON.parse(stdout)
  const named = (result) => report.findings.filter((finding) => finding.result === result).map(({ check }) => check)
  return { code, report, faults: named('fault'), unsure: named('could-not-tell') }
}

/** An endpoint whose payments take a moment, and whose guard has the given flaw or none. */
function endpoint(flaw, { respond = () => ({ id: randomUUID() }), marks = true, admits = () => true } = {}) {
  const records = new Map()
  return serve(async (req, res) => {
    const body = await text(req)
    const key = req.headers['idempotency-key'] ?? ''
    if (!admits(req, body)) return res.writeHead(401).end()
    if (!/^\S{1,255}$/.test(key)) return res.writeHead(400).end()
    const name = flaw === 'a shared key space' ? key : req.headers.authorization + key
    const isOthers = [...records.keys()].some((taken) => taken !== name && taken.endsWith(key))
    if (flaw === 'keys that block other tenants' && isOthers) return res.writeHead(409).end()
    const print =
      flaw === 'no fingerprint'
        ? ''
        : flaw === 'a raw-text fingerprint'
          ? body
          : `${Object.entries(JSON.parse(body)).sort()}`
    const found = flaw !== 'no protection' && records.get(name)
    if (found && found.print !== print) return res.writeHead(422).end()
    if (found && !found.response) return res.writeHead(409).end()
    if (found)
      return res
        .writeHead(201, marks ? { 'idempotent-replayed': 'true' } : {})
        .end(JSON.stringify({ ...found.response, requestId: randomUUID() }))
    if (flaw !== 'check-then-set') records.set(name, { print })
    // On a loaded machine the hang-up comes late, and must still come in mid-run.
    await sleep(flaw.endsWith('on hang-up') ? 400 : 40)
    if (res.destroyed && flaw === 'a key freed on hang-up') return records.delete(name)
    if (res.destroyed && flaw === 'a key stuck on hang-up') return
    records.set(name, { print, response: respond() })
    res.writeHead(201).end(JSON.stringify({ ...records.get(name).response, requestId: randomUUID() }))
  })
}

test.each(['ietf', 'colombia', 'cord', 'stripe'])('the gateway passes in the %s profile', async (profile) => {
  const upstream = await startUpstream((_req, res) =>
    setTimeout(() => res.writeHead(201).end(`{"id":"${randomUUID()}"}`), 20),
  )
  const { url } = await startGateway(upstream.url, ['--profile', profile, '--tenant', 'api-key:Authorization'])
  const { code, report } = await checked(url, '--profile', profile)
  expect([code, report.findings.map(({ result }) => result), report.requests <= MOST_REQUESTS]).toEqual([
    0,
    Array(9).fill('holds'),
    true,
  ])
})

const ENDPOINTS = [
  ['no flaw', {}, []],
  ['no flaw', { marks: false }, []],
  ['no protection', {}, ['retry', 'reordered-json', 'changed-amount', 'burst']],
  ['check-then-set', {}, ['burst']],
  ['no fingerprint', {}, ['changed-amount']],
  ['a raw-text fingerprint', {}, ['reordered-json']],
  ['a shared key space', { marks: false }, ['tenants']],
  ['keys that block other tenants', {}, ['tenants']],
  ['a key freed on hang-up', {}, ['hang-up']],
]
const SLOW_ENDPOINTS = [
  ['a key freed on hang-up', { marks: false }, ['hang-up']],
  ['a key stuck on hang-up', {}, ['hang-up']],
]

test.each(ENDPOINTS)('an endpoint with %s, %j', expectFaults)
test.each(SLOW_ENDPOINTS)('an endpoint with %s, %j', LONG, expectFaults)

async function expectFaults(flaw, options, expected) {
  const { code, faults, report } = await checked((await endpoint(flaw, options)).url)
  expect([code, faults]).toEqual([expected.length > 0 ? 1 : 0, expected])
  for (const finding of report.findings.filter(({ result }) => result === 'fault')) {
    expect([finding.sent, finding.received[0], finding.cost]).toEqual(Array(3).fill(expect.stringMatching(/\w/)))
  }
}

test('responses that all look alike give "could not tell", until the id is named', async () => {
  const { url } = await endpoint('no protection', {
    respond: () => ({ ok: true, at: new Date(), requestRef: randomUUID() }),
  })
  expect((await checked(url)).unsure).toEqual(expect.arrayContaining(['retry', 'burst', 'new-key']))
  expect((await checked(url, '--id-pointer', '/requestRef')).faults).toContain('retry')
  expect(await checked(url, '--id-pointer', '/absent')).toMatchObject({ code: 2, report: { requests: 1 } })
})

test('a sample that fails ends the check with 2, and a readable report', async () => {
  const { url } = await serve((_req, res) => res.writeHead(401).end('\x1b[2Jwho are you'))
  expect(await unavez(['check', url, ...SAMPLE])).toMatchObject({
    code: 2,
    stdout: expect.stringContaining('got:  401 \\u001b[2Jwho are you'),
  })
})

test('anything but loopback needs --yes, and is told how many requests it would get', async () => {
  // This address reaches our own server, though it is not spelled as loopback.
  const upstream = await startUpstream()
  const refused = await unavez(['check', upstream.url.replace('127.0.0.1', '[::ffff:127.0.0.1]'), ...SAMPLE])
  expect([refused, upstream.calls]).toMatchObject([
    { code: 2, stderr: expect.stringMatching(/up to 41 real POST.*--yes/) },
    [],
  ])
})

test('a signing command signs each request anew, and is told its method, path, key and body', async () => {
  const nonces = []
  const { url } = await endpoint('no flaw', {
    admits({ method, url: path, headers }, body) {
      nonces.push(headers['x-nonce'])
      return headers['x-signature'] === hash('sha256', `${method} ${path} ${headers['idempotency-key'] ?? ''} ${body}`)
    },
  })
  const signer = (tenant) => `
    echo "Authorization: ${tenant}"; echo "X-Nonce: $$"
    { printf '%s %s %s ' "$REQUEST_METHOD" "$REQUEST_PATH" "$REQUEST_KEY"; cat; } |
      sha256sum | sed 's/ .*//; s/^/X-Signature: /'`
  const body = '{"amount":100,"note":"$(exit 1) `exit 1` ñ"}'
  const flags = ['--body', body, '--sign', signer('a'), '--other-sign', signer('b'), '--json']
  const { code, stdout } = await unavez(['check', `${url}/pay?a=1&b=2`, ...flags])
  expect({
    code,
    results: JSON.parse(stdout).findings.map(({ result }) => result),
    nonces: new Set(nonces).size,
  }).toEqual({ code: 0, results: Array(9).fill('holds'), nonces: nonces.length })
})

test.each([
  ['SECRET=s3cret; echo no such key >&2; exit 3', /ended with 3\. no such key/],
  ['true', /printed nothing/],
  ['echo s3cret', /--sign printed is not a header/],
  ['exec sleep 20', /timed out/],
  [' ', /--sign is empty/],
])('the signing command %j ends the check with 2, and nothing is sent', async (command, message) => {
  const upstream = await startUpstream()
  const { code, stderr } = await unavez(['check', upstream.url, ...SAMPLE, '--sign', command, '--timeout', '1s'])
  expect({ code, stderr, calls: upstream.calls }).toEqual({
    code: 2,
    stderr: expect.stringMatching(message),
    calls: [],
  })
  expect(stderr).not.toContain('s3cret')
})
