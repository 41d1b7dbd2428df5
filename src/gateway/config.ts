import { readFileSync } from 'node:fs'
import { dirname, resolve } from 'node:path'
import { type Document, isNode, isScalar, parseDocument, visit, type YAMLError } from 'yaml'
import type { z } from 'zod'
import { messageOf } from '../engine/events.js'
import { textOf } from '../fingerprint/json-text.js'
import { readSecret, secretFrom } from './secret-files.js'
import { SETTING_NAMES, type Settings, settingsSchema } from './settings.js'

type Values = Record<string, unknown>

const LISTS = [
  'previousTenants',
  'forgetTenants',
  'formerNames',
  'routes',
  'routeModes',
  'exemptRoutes',
  'tenantModes',
  'ignore',
  'compareHeaders',
  'tenantHeaders',
  'authResponseHeaders',
  'adminAllowedHosts',
  'corsOrigins',
  'jwtClientIds',
  'secrets',
]
/** Their values may hold a credential, so an error does not repeat them. */
const PRIVATE =
  /^(secrets|reconcileSecret|upstreamHealth|adminToken|.*[oO]perators|store|upstream|tenant|.*Tenants(As)?|.*Url)$/
/** Each of those may come from a file instead, which the setting with `File` after its name names. */
const FROM_FILES = SETTING_NAMES.filter((name) => PRIVATE.test(name))
/** A template that fills one of these with nothing must not get the default: keys would go missing, or unprotected. */
const NEVER_BLANK = ['store', 'name', 'namespace', 'secrets', 'reconcileSecret']

const words = (name: string, joint: string): string =>
  name.replace(/[A-Z]/g, (capital) => joint + capital.toLowerCase())
const variableFor = (name: string): string => `UNAVEZ_${words(name, '_').toUpperCase()}`
const flagFor = (name: string): string => `--${words(LISTS.includes(name) ? name.replace(/s$/, '') : name, '-')}`

/** Flags win over the environment, and that over the file. Throws with one line for each wrong setting. */
export function loadSettings(flags: Values, env: NodeJS.ProcessEnv, file = env.UNAVEZ_CONFIG): Settings {
  if (file?.trim() === '')
    throw new Error('--config or UNAVEZ_CONFIG is blank: name the file, or leave the setting out')
  const sources: [Values, (name: string) => string][] = [
    [file ? fromFile(file) : {}, (name) => `${name} in ${file}`],
    [fromEnvironment(env), (name) => name.replace(/^\w+/, (top) => variableIn(env, top))],
    [fromFlags(flags), (name) => flagFor(name.replace(/\W.*/, ''))],
  ]
  const given = (value: unknown): boolean => value !== undefined && value !== null
  const values = Object.fromEntries(
    sources.flatMap(([source]) => Object.entries(source).filter(([, value]) => given(value))),
  )
  const result = settingsSchema.safeParse({ upstream: undefined, tenant: undefined, ...values })
  if (result.success) return result.data

  const describe = (issue: z.core.$ZodIssue): string => {
    const unknown = issue.code === 'unrecognized_keys'
    const path = [...issue.path, ...(unknown ? issue.keys.slice(0, 1) : [])]
    const top = String(path[0])
    const name = path
      .map((step) => (typeof step === 'number' ? `[${step}]` : `.${String(step)}`))
      .join('')
      .slice(1)
    const where = sources.findLast(([source]) => given(source[top]))?.[1](name)
    if (!where) return `${flagFor(top)} is missing: ${issue.message}`
    if (unknown) return `${where} is not a setting: ${issue.message}`
    const value = path.reduce<unknown>(
      (parent, step) => (typeof parent === 'object' ? (parent as Values)?.[step as string] : parent),
      values,
    )
    if (value === '') return `${where.replace('[0]', '')} is blank: ${issue.message}`
    const shown = value === undefined ? 'missing' : PRIVATE.test(top) ? 'not valid' : JSON.stringify(value)
    return `${where} is ${shown}: ${issue.message}`
  }
  throw new Error(result.error.issues.map(describe).join('\n'))
}

function variableIn(env: NodeJS.ProcessEnv, name: string): string {
  return variableFor(env[variableFor(`${name}File`)] === undefined ? name : `${name}File`)
}

/** They are likely typos. */
export function unknownVariables(env: NodeJS.ProcessEnv): string[] {
  const known = ['config', ...SETTING_NAMES, ...FROM_FILES.map((name) => `${name}File`)].map(variableFor)
  return Object.keys(env).filter(
    (name) => name.startsWith('UNAVEZ_') && !known.includes(name) && !isServiceLink(name, env),
  )
}

/** Kubernetes gives every container such variables for a Service named `unavez`, or `unavez-admin`. */
function isServiceLink(name: string, env: NodeJS.ProcessEnv): boolean {
  if (name.endsWith('_PORT') && /^(tcp|udp|sctp):\/\//.test(env[name] ?? '')) return true
  return /_SERVICE_(HOST|PORT(_\w+)?)$|_PORT_\d+_(TCP|UDP|SCTP)(_PROTO|_PORT|_ADDR)?$/.test(name)
}

/** A repeatable flag is in the singular, and its setting in the plural. */
function fromFlags(flags: Values): Values {
  const settingFor = (flag: string): string => (LISTS.includes(`${flag}s`) ? `${flag}s` : flag)
  return Object.fromEntries(Object.entries(flags).map(([flag, value]) => [settingFor(flag), value]))
}

function fromEnvironment(env: NodeJS.ProcessEnv): Values {
  const values: Values = {}
  for (const name of SETTING_NAMES) {
    if (isServiceLink(variableFor(name), env)) continue
    const value = (FROM_FILES.includes(name) ? secretFrom(env, variableFor(name)) : env[variableFor(name)])?.trim()
    if (value) values[name] = LISTS.includes(name) ? itemsIn(value) : value
    else if (value === '' && NEVER_BLANK.includes(name)) values[name] = ''
  }
  return values
}

function itemsIn(list: string): string[] {
  return list.split(',').filter((item) => item.trim())
}

/** A rule on the body compares text. YAML would make 5 of the code 05, and would round a long number. */
function keepSpellings(document: Document): void {
  visit(document, {
    Pair(_place, { key, value }) {
      if (!isScalar(key) || key.value !== 'equals' || !isNode(value)) return
      visit(value, {
        Scalar(_at, scalar) {
          if (typeof scalar.value !== 'string' && scalar.source) scalar.value = scalar.source
        },
      })
    },
  })
}

/** The parser's message may quote the file, which may hold a secret. Only a message of plain words is kept. */
function withoutQuotation({ message, code, linePos }: YAMLError): string {
  const words = /^([A-Za-z ]+) at line \d/.exec(message)?.[1]
  const place = linePos ? ` at line ${linePos[0].line}, column ${linePos[0].col}` : ''
  return (words ?? code.toLowerCase().replaceAll('_', ' ')) + place
}

/** JSON is YAML, so one parser reads both. */
function fromFile(file: string): Values {
  const fail = (problem: string): never => {
    throw new Error(`The config file ${file} ${problem}`)
  }
  let bytes: Buffer
  try {
    bytes = readFileSync(file)
  } catch (error) {
    return fail(`cannot be read: ${messageOf(error)}`)
  }
  const text = textOf(bytes)
  if (text === undefined || text.includes('\0')) return fail('is not UTF-8: save it as UTF-8')
  const document = parseDocument(text, { merge: true })
  const [error] = document.errors
  if (error) fail(`is not valid YAML or JSON: ${withoutQuotation(error)}`)
  keepSpellings(document)
  let parsed: unknown
  try {
    parsed = document.toJS() ?? {}
  } catch {
    // The parser's message repeats the value, which may be a secret.
    fail('has an alias or a merge that cannot be resolved: put a value that starts with * in quotes')
  }
  if (typeof parsed !== 'object' || Array.isArray(parsed))
    fail('must hold settings, such as "upstream: http://127.0.0.1:3000"')

  const values: Values = {}
  for (const [spelling, value] of Object.entries(parsed as Values)) {
    // People copy the flags' spelling.
    const name = spelling.replace(/[-_]([a-z])/g, (_, letter: string) => letter.toUpperCase())
    if (Object.hasOwn(values, name)) fail(`sets ${name} twice`)
    values[name] = value === null && NEVER_BLANK.includes(name) ? '' : value
  }
  for (const name of FROM_FILES) {
    const { [`${name}File`]: path, [name]: own } = values
    if (path === undefined) continue
    if (own !== undefined) fail(`sets both ${name} and ${name}File: keep one`)
    const named = `${path ?? ''}`.trim()
    const secret = readSecret(`${name}File in ${file}`, named && resolve(dirname(file), named))
    values[name] = LISTS.includes(name) ? itemsIn(secret) : secret
    delete values[`${name}File`]
  }
  // Started from another folder, the gateway must not open a new, empty store.
  const path = typeof values.store === 'string' && /^\s*sqlite:(?:\/\/)?(.+)$/.exec(values.store)?.[1]
  if (path) values.store = `sqlite:${resolve(dirname(file), path.trim())}`
  return values
}
