/** The gateway's settings, and the parameters of a store's URL. Nothing here is opened or connected to. */
import { deepStrictEqual } from 'node:assert'
import { writeFileSync } from 'node:fs'
import { join } from 'node:path'
import fc from 'fast-check'
import { test } from 'vitest'
import { scratchFolder } from '../../harness/processes.js'
import { toMilliseconds } from '../../src/engine/options.js'
import { loadSettings } from '../../src/gateway/config.js'
import { readSecret } from '../../src/gateway/secret-files.js'
import { SETTING_NAMES } from '../../src/gateway/settings.js'
import { parseSpec, specText } from '../../src/gateway/tenants/spec.js'
import { namedTokens, tenantModes } from '../../src/gateway/values.js'
import { operatorFinder } from '../../src/ops/console/operators.js'
import { takeDurability } from '../../src/stores/kit/opening.js'
import { settingsOf } from '../../src/stores/redis/settings.js'
import { damaged, holds, jsonOf, name, outcomeOf, pieces, text } from '../support/fuzz.js'

const NEEDED = { upstream: 'http://127.0.0.1:1', tenant: 'fixed:shop' }
const SECRET = 'a-secret-of-enough-length'
const SPECS = [
  'whoami:/me#/org/id',
  'api-key:X-Key',
  'header:X-Shop',
  'jwt',
  'jwt:org from https://id.test',
  'forward-auth:http://auth.test/who#X-Id',
  'fixed:shop',
]

test('a tenant spec that is taken reads back from the text that the store keeps of it', () => {
  const defaults = { whoamiPointer: 'id', jwtClaim: 'sub', jwtIssuer: 'issuer', authTenantHeader: 'x-tenant' }
  const others = { whoamiPointer: 'other', jwtClaim: 'other', jwtIssuer: 'other', authTenantHeader: 'other' }
  const property = fc.property(damaged(fc.constantFrom(...SPECS)), (given) => {
    const spec = parseSpec(given.trim())?.(defaults)
    if (spec) deepStrictEqual(specText(parseSpec(specText(spec))(others)), specText(spec))
  })
  holds(property)
})

const mode = fc.constantFrom('observe', 'optional', 'enforce')

test('any tenant gets its mode, from a flag or from a table', () => {
  const tenant = name.map((given) => given.trim()).filter(Boolean)
  const property = fc.property(tenant, mode, (tenant, mode) => {
    for (const given of [` ${tenant} = ${mode.toUpperCase()}`, Object.fromEntries([[tenant, mode]])]) {
      deepStrictEqual(Object.entries(tenantModes.parse(given)), [[tenant, mode]])
    }
  })
  holds(property, { oneIn: 2 })
})

test('a route is the same as a flag, as a variable and with its mode', () => {
  const path = pieces(...'/a:=*{}%.ñ').map((rest) => `/${rest}`)
  const property = fc.property(fc.constantFrom('POST', 'put', 'Patch'), path, mode, (method, path, mode) => {
    const [line, route] = [`${method}  ${path}`, { method: method.toUpperCase(), path }]
    const read = loadSettings(
      { ...NEEDED, route: [line], routeMode: [`${line}=${mode}`] },
      { UNAVEZ_EXEMPT_ROUTES: `${line}, ${line}` },
    )
    deepStrictEqual([read.routes, read.routeModes, read.exemptRoutes], [[{ route }], [{ route, mode }], [route, route]])
  })
  holds(property, { oneIn: 10 })
})

test("each operator's token finds that operator, and a token that is nearly it finds nobody", () => {
  const person = pieces(...'añ.@ ').map((middle) => `A${middle}z`)
  const token = pieces(...'aZ0=+/"\\').map((end) => SECRET + end)
  const operators = fc.uniqueArray(fc.tuple(person, token), {
    selector: ([, token]) => token,
    minLength: 1,
    maxLength: 3,
  })
  const property = fc.property(operators, damaged(token), (pairs, nearly) => {
    const find = operatorFinder(undefined, namedTokens.parse(pairs.map((pair) => pair.join(' = ')).join(', ')))
    const nameFor = (sent) => pairs.find(([, token]) => token === sent)?.[0]
    return [nearly, ...pairs.map(([, token]) => token)].every((sent) => find(sent)?.name === nameFor(sent))
  })
  holds(property, { oneIn: 4 })
})

/** Each line of a refusal starts with the setting or the file that is wrong. */
const NAMES_ITS_PLACE = /^(--[a-z-]+|UNAVEZ_\w+|.* in \S+unavez\.yaml|The config file) /s

test('any value of any setting is taken, or refused by its name', () => {
  const good = fc.constantFrom(
    ...SPECS,
    '30s',
    '10MiB',
    'POST /a',
    'POST /a=observe',
    'a=enforce',
    `Ana=${SECRET}`,
    'https://a.test',
    'cord',
  )
  const members = ['route', 'mode', 'extends', 'keyPattern', 'outcomes', '4xx', 'labels', 'toString', '__proto__']
  const value = jsonOf(members, fc.oneof(good, damaged(good), fc.constantFrom(null, true, -1, 1e99, '')))
  const property = fc.property(fc.constantFrom(...SETTING_NAMES), value, (setting, given) => {
    const read = outcomeOf(() => loadSettings({ ...NEEDED, [setting]: given }, {}), NAMES_ITS_PLACE)
    return read.refusal !== undefined || read.value.upstream instanceof URL
  })
  holds(property, { oneIn: 8 })
})

test("any value in a route's section is taken, or refused by its name", () => {
  const good = fc.constantFrom('/order/id', 'status', '/a/*', '/~2', 'unknown', 'true', 704, null, '')
  const value = jsonOf(['pointer', 'equals', 'outcome', '__proto__'], fc.oneof(good, text))
  const rule = fc.record({ pointer: good, equals: value, outcome: fc.constantFrom('unknown', 'paid') })
  const member = fc.constantFrom('classify', 'unique', 'keyFromPath', 'keyField')
  const path = fc.constantFrom('/refunds', '/refunds/:id')
  const property = fc.property(path, fc.dictionary(member, fc.oneof(good, value, rule)), (path, members) => {
    const routes = [{ route: `PUT ${path}`, ...members }]
    const { value: read } = outcomeOf(() => loadSettings({ ...NEEDED, routes }, {}), NAMES_ITS_PLACE)
    const { keyFromPath, keyField, classify = [] } = read?.routes[0] ?? {}
    const hasOneKey = !keyFromPath || (path.includes(':') && keyField === undefined)
    return (
      hasOneKey && classify.every(({ equals }) => equals.length > 0 && equals.every((one) => typeof one === 'string'))
    )
  })
  holds(property, { oneIn: 8 })
})

test('a duration is its number times its unit, and any other text is refused by its name', () => {
  const units = { ms: 1n, s: 1000n, m: 60_000n, h: 3_600_000n, d: 86_400_000n }
  const good = fc.tuple(fc.nat(99_999), fc.constantFrom('', '.5', '.25'), fc.constantFrom(...Object.keys(units)))
  const given = damaged(
    good.map((parts) => parts.join('')),
    pieces(...' 0.-+eSx,٣'),
  )
  const property = fc.property(given, (given) => {
    const [, whole, fraction = '', unit] = /^\s*([0-9]+)(?:\.([0-9]+))? ?(ms|[smhd])\s*$/.exec(given) ?? []
    const { value } = outcomeOf(() => toMilliseconds('lease', given), /^lease is /)
    if (!unit) return value === undefined
    const exact = Number(BigInt(whole + fraction) * units[unit]) / 10 ** fraction.length
    return exact < 0.5 || exact > 36_500 * 86_400_000 ? value === undefined : Math.abs(value - exact) <= 0.5
  })
  holds(property)
})

test('a secret file gives what its variable would, under any line ending', () => {
  const file = join(scratchFolder(), 'secret')
  const tokens = fc.uniqueArray(pieces(...'aZ0=+/"\\#'), { minLength: 1, maxLength: 3 })
  const ending = fc.constantFrom('\n', '\r\n', '\r', ' \n\n\t')
  const property = fc.property(tokens, ending, fc.constantFrom('', '\ufeff'), (tokens, ending, start) => {
    const lines = tokens.map((token, at) => `Ana ${at}=${SECRET}${token}`)
    writeFileSync(file, start + lines.map((line) => line + ending).join(''))
    const { operators } = loadSettings(NEEDED, { UNAVEZ_OPERATORS_FILE: file })
    deepStrictEqual(operators, namedTokens.parse(lines.join()))
  })
  holds(property, { oneIn: 10 })
})

test('any bytes in a secret file are one line of text, or are refused without the secret or the path', () => {
  const file = join(scratchFolder(), 'secret')
  const bytes = fc.oneof(fc.uint8Array({ maxLength: 4 }), text).map((one) => Buffer.from(one))
  const property = fc.property(bytes, bytes, (before, after) => {
    writeFileSync(file, Buffer.concat([before, Buffer.from(SECRET), after]))
    const { value, refusal } = outcomeOf(() => readSecret('TOKEN_FILE', file), /^TOKEN_FILE /)
    if (refusal) return !refusal.includes(SECRET) && !refusal.includes(file)
    return value.includes(SECRET) && value === value.trim() && !/[\r\n\0]/.test(value)
  })
  holds(property, { oneIn: 4 })
})

test('any config file is taken, or refused by its name with no secret repeated', () => {
  const file = join(scratchFolder(), 'unavez.yaml')
  const start = fc.constantFrom('adminToken: ', 'operators:\n  Ana: ', 'secrets: [', 'store: ', '<<: ')
  const marks = pieces(...'*&!|>"\'{}[]:#%@-, ', '\n', '&a ', '*a ', '!!binary ')
  const property = fc.property(start, marks, marks, (setting, before, after) => {
    writeFileSync(file, `${setting}${before.slice(0, 3)}${SECRET}${after.slice(0, 3)}\n`)
    const { refusal = '' } = outcomeOf(() => loadSettings(NEEDED, {}, file), NAMES_ITS_PLACE)
    // A mark can make the secret the name of a setting.
    return refusal.includes('is not a setting') || !refusal.includes(SECRET)
  })
  holds(property, { oneIn: 12 })
})

test("durability is taken out of a store's URL, and its other parameters stay as they were", () => {
  const others = fc.array(
    text.map((value) => `a=${encodeURIComponent(value)}`),
    { maxLength: 3 },
  )
  const durability = fc.constantFrom('check', 'vouched', 'accept-lost-keys')
  const urlWith = (parameters) => `mongodb://one,two/db${parameters.length > 0 ? '?' : ''}${parameters.join('&')}`
  const property = fc.property(others, durability, fc.nat(3), (parameters, durability, at) => {
    const taken = takeDurability(urlWith(parameters.toSpliced(at, 0, `durability=${durability}`)))
    deepStrictEqual(taken, { url: urlWith(parameters), durability })
  })
  holds(property, { oneIn: 2 })
})

test('a Redis URL weakens the store only by saying so, and no refusal repeats its password', () => {
  const value = fc.oneof(fc.constantFrom('vouched', '0', '1'), pieces('0', '+', '%20', '%', '-', '.', 'x', '#'))
  const parameters = fc.array(fc.tuple(fc.constantFrom('durability', 'replicas', 'replica', ''), value), {
    maxLength: 2,
  })
  const property = fc.property(pieces(...'@:/#%[a'), parameters, (end, pairs) => {
    const url = `redis://app:${SECRET}${end.slice(0, 1)}@db.test?${pairs.map((pair) => pair.join('=')).join('&')}`
    const { value: read, refusal } = outcomeOf(() => settingsOf(url, {}), /^(The Redis URL|durability is|replicas is) /)
    if (refusal) return !refusal.includes(SECRET)
    const says = (pattern) => pairs.some((pair) => pattern.test(pair.join('=')))
    return (
      (read.durability === 'check' || says(/^durability=vouched/)) &&
      (read.replicas !== 0 || says(/^replicas=(\+|%20|[-.])*0/))
    )
  })
  holds(property, { oneIn: 2 })
})
