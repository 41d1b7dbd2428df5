import { writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { expect, test } from 'vitest'
import { parse } from 'yaml'
import { scratchFolder } from '../../harness/processes.js'
import { initStore } from '../../harness/stores.js'
import { loadSettings } from '../../src/gateway/config.js'
import { specText } from '../../src/gateway/tenants/spec.js'
import { post, startGateway, startUpstream, unavez } from '../support/http.js'

const YAML = `# Payments
upstream: http://127.0.0.1:3000
tenant: fixed:shop
store: sqlite:keys.db
admin-port: 0
routes:
  - POST /v1/refunds
  - route: POST /v1/payouts
    profile: colombia
    retention: 1h
    ignore: [/meta/sentAt]
    labels:
      account: /to/account
      whole: /to
  - route: POST /v1/own
    profile: { extends: stripe, header: Request-Id, outcomes: { 402: not-executed } }
    labels: { order: /metadata/order }
`
const folder = scratchFolder()
function saved(content, name = 'unavez.yaml') {
  writeFileSync(join(folder, name), content)
  return join(folder, name)
}
const required = { upstream: 'http://127.0.0.1:3000', tenant: 'fixed:shop' }

test.each([
  ['CRLF', YAML.replaceAll('\n', '\r\n')],
  ['a BOM', `\ufeff${YAML}`],
  ['trailing spaces', YAML.replaceAll('\n', '  \n')],
  ['JSON with a BOM, tabs and CRLF', `\ufeff${JSON.stringify(parse(YAML), null, '\t').replaceAll('\n', '\r\n')}`],
])('a file saved with %s reads the same', (_name, content) => {
  expect(loadSettings({}, {}, saved(content))).toEqual(loadSettings({}, {}, saved(YAML)))
})

test('flags win over the environment, and that over the file, whose store lies beside it', () => {
  const settings = loadSettings(
    { lease: '1s' },
    { UNAVEZ_LEASE: '2s', UNAVEZ_ADMIN_PORT: '9', UNAVEZ_IGNORE: 'a, b' },
    saved(YAML),
  )
  expect(settings).toMatchObject({
    lease: 1000,
    adminPort: 9,
    ignore: ['a', 'b'],
    port: 8080,
    store: `sqlite:${join(folder, 'keys.db')}`,
  })
})

test.each([
  [Buffer.from(`\ufeff${YAML}`, 'utf16le'), /is not UTF-8: save it as UTF-8/],
  ['routes:\n\t- POST /a', /not valid YAML or JSON: Tabs .* line 2/],
  ['lease: 1s\nlease: 2s', /must be unique/],
  ['lease: 30', /lease in .*unavez.yaml is 30: write a duration with its unit/],
  ['retension: 1d', /retension in .* is not a setting: the settings here are .*retention/],
  ['routes:\n  - route: POST /a\n    profile: paypal', /routes\[0\].profile in .* is "paypal": write one of ietf/],
  ['routes:\n  - route: POST /a\n    label: a', /routes\[0\].label in .* is not a setting/],
  ['routes:\n  - /a', /routes\[0\] in .* is "\/a": write a method and a path/],
  ['secrets: [hunter2]', /secrets\[0\] in .* is not valid: write 32 bytes/],
  ['- a', /must hold settings/],
  ['store:', /store in .* is blank: write sqlite:FILE/],
  ['store: ""', /store in .* is blank/],
  ['ignore:\n  sentAt\n  nonce', /ignore\[0\] in .* is "sentAt nonce": put commas between fields/],
  ['ignore: "*"', /ignore\[0\] in .* is "\*"/],
  ['reconcileUrl: http://127.0.0.1:1', /--name is missing: .*--name gateway keeps the keys/],
  ['previousTenants: api-key:HEADER', /in place of HOST or HEADER/],
  ['previousTenants: forward-auth:http://HOST/a', /in place of HOST or HEADER/],
  ['previousTenants: jwt', /--jwks-url is missing/],
  ['previousTenants: whoami:me', /previousTenants\[0\] in .* is not valid: write whose key it is: whoami:\/PATH/],
])('the file %j is refused with its cause', (content, message) => {
  expect(() => loadSettings(required, {}, saved(content))).toThrow(message)
})

test.each(['STORE', 'CONFIG', 'NAME', 'NAMESPACE', 'SECRETS'])('a blank UNAVEZ_%s is refused', (name) => {
  expect(() => loadSettings(required, { [`UNAVEZ_${name}`]: ' ' })).toThrow(`UNAVEZ_${name} is blank`)
})

test('a blank setting that does no harm, or that a flag overrules, is passed over', () => {
  const settings = loadSettings({ ...required, store: 'sqlite:a.db' }, { UNAVEZ_STORE: '', UNAVEZ_ADMIN_PORT: '' })
  expect({ store: settings.store, adminPort: settings.adminPort }).toEqual({ store: 'sqlite:a.db' })
})

test('fields with commas between them are a list, wherever they are written', () => {
  const file = saved('ignore: a, /b/c\nroutes:\n  - route: POST /a\n    ignore: d,e')
  expect(loadSettings(required, {}, file)).toMatchObject({ ignore: ['a', '/b/c'], routes: [{ ignore: ['d', 'e'] }] })
  expect(loadSettings({ ...required, ignore: ['a,b', 'c'] }, {}).ignore).toEqual(['a', 'b', 'c'])
})

test('whatever renames tenants changes the text of their setting, which reads back as itself', () => {
  const jwt = { tenant: 'jwt', jwksUrl: 'http://127.0.0.1:1', jwtIssuer: 'https://us.test/', jwtAudience: 'api' }
  const texts = [
    jwt,
    { ...jwt, jwtClaim: 'https://us.test/#org' },
    { ...jwt, jwtIssuer: 'them' },
    { tenant: 'header:A' },
    { tenant: 'header:B' },
    { tenant: 'fixed:a' },
    { tenant: 'fixed:a#b' },
    { tenant: 'whoami:/me' },
    { tenant: 'whoami:/account' },
    { tenant: 'whoami:/me', whoamiPointer: 'org' },
    { tenant: 'forward-auth:http://127.0.0.1:1/a?secret' },
    { tenant: 'forward-auth:http://127.0.0.1:1/a', authTenantHeader: 'X-Org' },
  ].map((flags) => specText(loadSettings({ ...required, ...flags }, {}).tenant))
  expect(new Set(texts).size).toBe(texts.length)
  expect(texts.join()).not.toContain('secret')
  expect(loadSettings({ ...required, ...jwt, forgetTenant: texts }, {}).forgetTenants.map(specText)).toEqual(texts)
})

test.each([
  [['--upstream', 'http://127.0.0.1:1', '--tenant', 'fixed:a'], { UNAVEZ_STORE: '' }, /UNAVEZ_STORE is blank/],
  [['--upstream', 'http://127.0.0.1:1'], {}, /--tenant is missing: write whose key it is: whoami/],
  [['--upstream', 'localhost:3000', '--tenant', 'fixed:a'], {}, /--upstream is not valid: write an http/],
  [['--upstream', 'http://127.0.0.1:1', '--tenant', 'jwt'], {}, /--jwks-url is missing/],
  [
    ['--upstream', 'http://127.0.0.1:1', '--tenant', 'fixed:a'],
    { UNAVEZ_PORT: 'http' },
    /UNAVEZ_PORT is "http": write a port/,
  ],
  [['--upstream', 'http://127.0.0.1:1', '--tenant', 'fixed:a', '--store', 'keys.db'], {}, /write sqlite:FILE/],
])('%j stops the gateway', async (flags, env, message) => {
  expect(await unavez(['gateway', ...flags], { env, cwd: folder })).toMatchObject({
    code: 1,
    stderr: expect.stringMatching(message),
  })
})

test('each route has its own profile, retention, ignored fields and labels', async () => {
  const upstream = await startUpstream((req, res) => res.writeHead(req.url === '/v1/own' ? 402 : 201).end('{}'))
  await initStore(`sqlite:${folder}/keys.db`)
  const { url } = await startGateway(upstream.url, ['--config', saved(YAML)])
  const payout = (sentAt) =>
    post(`${url}/v1/payouts`, undefined, `{"to":{"account":9007199254740993},"meta":{"sentAt":${sentAt}}}`, {
      'x-idempotency-key': 'payout',
    })
  expect([(await payout(1)).status, (await payout(2)).status, (await post(`${url}/v1/refunds`)).status]).toEqual([
    201, 200, 400,
  ])
  await post(`${url}/v1/own`, undefined, 'metadata%5Border%5D=A+1', {
    'request-id': 'own',
    'content-type': 'application/x-www-form-urlencoded',
  })
  const [own, paid] = JSON.parse(
    (await unavez(['keys', 'list', '--json', '--store', `sqlite:${folder}/keys.db`])).stdout,
  )
  expect([own.state, own.labels, paid.labels]).toEqual(['released', { order: 'A 1' }, { account: '9007199254740993' }])
  expect(Date.parse(paid.expiresAt) - Date.parse(paid.claimedAt)).toBe(3_600_000)
})
