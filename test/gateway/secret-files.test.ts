import { randomBytes } from 'node:crypto'
import { writeFileSync } from 'node:fs'
import { expect, onTestFinished, test } from 'vitest'
import { readSettings } from '../../apps/payments/settings.js'
import { CLI, Process, scratchFolder } from '../../harness/processes.js'
import { loadSettings, unknownVariables } from '../../src/gateway/config.js'
import { post, startGateway, startUpstream, unavez } from '../support/http.js'

const folder = scratchFolder()
function saved(name, content) {
  writeFileSync(`${folder}/${name}`, content)
  return `${folder}/${name}`
}
const required = { upstream: 'http://127.0.0.1:3000', tenant: 'fixed:shop' }
const [secret, older] = [randomBytes(32).toString('base64'), randomBytes(32).toString('hex')]
const TOKEN = 'a-token-of-some-length'

test.each([
  ['SECRETS', 'secretsFile', `${secret},${older}`],
  ['RECONCILE_SECRET', 'reconcile-secret-file', `whsec_${secret}`],
  ['ADMIN_TOKEN', 'adminTokenFile', TOKEN],
  ['OPERATORS', 'operatorsFile', `Ana=${TOKEN},Bo=${TOKEN}2`],
  ['READ_ONLY_OPERATORS', 'readOnlyOperatorsFile', `Audit=${TOKEN}`],
  ['STORE', 'storeFile', 'mongodb://user:password@one,two/keys'],
])('UNAVEZ_%s is the same from a file, however that was saved', (name, setting, value) => {
  const expected = loadSettings(required, { [`UNAVEZ_${name}`]: value })
  for (const content of [value, `${value}\n`, `\ufeff${value.replace(',', ' \r\n\r\n')}\r\n`]) {
    const env = { [`UNAVEZ_${name}_FILE`]: saved('secret', content) }
    expect([loadSettings(required, env), unknownVariables(env)]).toEqual([expected, []])
    expect(loadSettings(required, {}, saved('unavez.yaml', `${setting}: secret`))).toEqual(expected)
  }
})

test.each([
  [{ UNAVEZ_SECRETS_FILE: secret }, 'UNAVEZ_SECRETS_FILE names a file that cannot be read: ENOENT'],
  [{ UNAVEZ_SECRETS_FILE: ' ' }, 'UNAVEZ_SECRETS_FILE is blank'],
  [{ UNAVEZ_SECRETS_FILE: saved('empty', '\n') }, 'UNAVEZ_SECRETS_FILE names an empty file'],
  [{ UNAVEZ_SECRETS_FILE: saved('wide', Buffer.from(secret, 'utf16le')) }, 'not UTF-8'],
  [{ UNAVEZ_SECRETS_FILE: saved('short', 'c2hvcnQ=') }, 'UNAVEZ_SECRETS_FILE[0] is not valid'],
  [{ UNAVEZ_SECRETS_FILE: saved('good', secret), UNAVEZ_SECRETS: secret }, 'both set'],
])('a secret that cannot be had stops the start: %#', (env, message) => {
  expect(() => loadSettings(required, env)).toThrow(message)
  expect(() => loadSettings(required, env)).not.toThrow(secret)
})

test('the gateway encrypts with a secret from a file, and the commands and the console read theirs so', async () => {
  const UNAVEZ_SECRETS_FILE = saved('secrets', `${secret}\n`)
  const gateway = await startGateway((await startUpstream()).url, [], { UNAVEZ_SECRETS_FILE })
  const { json } = await post(`${gateway.url}/pay`, 'k')
  const UNAVEZ_STORE_FILE = saved('store', `${gateway.store}\n`)
  const show = (env) => unavez(['keys', 'show', 'k', '--tenant', 'shop', '--json'], { env })
  const [without, withSecret, noStore] = await Promise.all([
    show({ UNAVEZ_STORE_FILE }),
    show({ UNAVEZ_STORE_FILE, UNAVEZ_SECRETS_FILE }),
    show({}),
  ])
  expect(withSecret.stdout).toContain(json.id)
  expect(without.stdout).not.toContain(json.id)
  expect(noStore.stderr).toContain("required option '--store <url>'")

  const tokens = {
    UNAVEZ_ADMIN_TOKEN_FILE: saved('token', TOKEN),
    UNAVEZ_OPERATORS_FILE: saved('ops', `Ana=${TOKEN}2\n`),
  }
  const child = new Process(process.execPath, [CLI, 'console', '--port', '0'], {
    env: { UNAVEZ_STORE_FILE, ...tokens },
  })
  onTestFinished(() => child.kill())
  const url = await child.printed(/is at (http:\S+)/)
  const statusWith = async (token) =>
    (await fetch(`${url}api/keys`, { headers: { authorization: `Bearer ${token}` } })).status
  expect(await Promise.all([TOKEN, `${TOKEN}2`, `${TOKEN}3`].map(statusWith))).toEqual([200, 200, 401])
})

test('the payments API reads its secrets from files', () => {
  const env = {
    UNAVEZ_SECRETS_FILE: saved('two', `${secret}\r\n${older}\r\n`),
    WEBHOOK_SECRET_FILE: saved('hook', `${TOKEN}\n`),
  }
  expect(readSettings(env)).toMatchObject({ UNAVEZ_SECRETS: [secret, older], WEBHOOK_SECRET: TOKEN })
  expect(() => readSettings({ UNAVEZ_SECRETS_FILE: saved('none', '') })).toThrow('UNAVEZ_SECRETS_FILE')
})
