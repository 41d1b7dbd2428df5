/** `keys list` and `keys show`. */

import { once } from 'node:events'
import type { ErrorKind } from '../../model/record.js'
import { type KeyDetail, type KeyJson, keyDetail, keyJson, type ResponseJson } from '../console/present.js'
import { type KeyFilter, type Keys, pagesOf } from '../keys/keys.js'
import { worksheetOf } from './keys-file.js'
import { type Flags, filterOf, find, reportUnreadable } from './keys-flags.js'
import { wholeNumber } from './options.js'
import { printable, printableJson, table } from './terminal.js'

interface ListFlags extends Flags, Pick<KeyFilter, 'state' | 'key' | 'search' | 'contradicted' | 'after'> {
  readonly operation?: string
  readonly limit?: string
  readonly csv?: true
  readonly worksheet?: true
}

export async function list(keys: Keys, flags: ListFlags): Promise<void> {
  const { json, csv, worksheet, key, search, contradicted, operation: operationId } = flags
  const state = flags.state ?? (worksheet && 'unknown')
  const limit = flags.limit ? wholeNumber('--limit', flags.limit, 1, 1e9) : json || csv || worksheet ? Infinity : 100
  const filter = { ...filterOf(flags), state, key, search, contradicted, operationId, after: flags.after, limit }
  const found: KeyJson[] = []
  let after: string | undefined
  let count = 0
  for await (const page of pagesOf(keys, filter)) {
    page.unreadable.forEach(reportUnreadable)
    for (const each of page.keys.map(keyJson)) {
      if (json) await write(`${count === 0 ? '[' : ','}\n${printableJson(each)}`)
      else found.push(each)
      count++
    }
    after = page.next
  }

  if (json) await write(count === 0 ? '[]\n' : '\n]\n')
  else if (csv || worksheet) for (const line of (csv ? keysCsv : worksheetOf)(found)) await write(line)
  else console.log(count === 0 ? 'No keys match.' : keysTable(found))
  if (after !== undefined) console.error(`There may be more. Add: --after ${after}`)
}

export async function show(keys: Keys, { tenant, json }: Flags, name = ''): Promise<void> {
  const found = await find(keys, name, tenant)
  const [key, other] = found
  if (!key) throw new Error(`There is no key ${name}${tenant ? ` for tenant ${tenant}` : ''}. It may have expired.`)
  if (other)
    throw new Error(
      `Several tenants have this key. Add --tenant with one of: ${found.map((one) => one.tenant).join(', ')}`,
    )
  const detail = await keyDetail(keys, key)
  console.log(json ? printableJson(detail, 2) : keyText(detail))
}

async function write(text: string): Promise<void> {
  if (!process.stdout.write(text)) await once(process.stdout, 'drain')
}

/** The columns of the CSV, and the first lines of `show`. */
const FACTS: readonly (readonly [name: string, read: (key: KeyJson) => string | null | undefined])[] = [
  ['tenant', (key) => key.tenant],
  ['key', (key) => key.key],
  ['state', (key) => key.state],
  ['operationId', (key) => key.operationId],
  ['route', (key) => key.route],
  ['cause', (key) => key.cause],
  ['claimedAt', (key) => key.claimedAt],
  ['unknownSince', (key) => key.unknownSince],
  ['expiresAt', (key) => key.expiresAt],
  ['request', (key) => key.request],
  ['errorName', (key) => key.error?.name],
  ['errorCode', (key) => key.error?.code],
  ['stepInDoubt', (key) => key.stepInDoubt],
  ['stepInDoubtId', (key) => key.steps.find(({ state }) => state === 'in-doubt')?.id],
  ['resumesAt', (key) => key.resumesAt],
]

const errorLine = ({ name, code }: ErrorKind): string => (code ? `${name} ${code}` : name)

const labelsLine = ({ labels }: KeyJson): string =>
  Object.entries(labels)
    .map(([name, value]) => `${name}=${value}`)
    .join(' ')

function keysTable(keys: readonly KeyJson[]): string {
  const rows = keys.map((key) => [
    key.claimedAt,
    key.state,
    key.tenant,
    key.key,
    key.request ?? '-',
    key.cause ?? '-',
    key.error ? errorLine(key.error) : '-',
    key.stepInDoubt ?? '-',
    labelsLine(key),
  ])
  return table([['CLAIMED', 'STATE', 'TENANT', 'KEY', 'REQUEST', 'CAUSE', 'ERROR', 'IN DOUBT', 'LABELS'], ...rows])
}

export function keyText(key: KeyDetail): string {
  const facts = [
    ...FACTS.map(([name, read]) => [name, read(key) ?? '']),
    ['resumedBy', (key.state === 'paused' && key.resumedBy) || ''],
    ['graceEndsAt', key.graceEndsAt ?? ''],
    ...Object.entries(key.labels).map(([name, value]) => [`label ${name}`, value]),
    ...key.history.map(({ at, type, attemptId: _attempt, ...details }) => [
      'history',
      `${at} ${type} ${JSON.stringify(details)}`,
    ]),
    ['response', responseLine(key.response)],
  ]
  const parts = [table(facts.filter(([, value]) => value)), key.steps.length > 0 && stepsTable(key), adviceOn(key)]
  return parts.filter(Boolean).join('\n\n')
}

function responseLine(response: ResponseJson): string {
  if (!response) return 'none stored'
  return 'error' in response
    ? response.error
    : `${response.status} ${response.text?.slice(0, 2000) ?? '(binary: --json has its bytes)'}`
}

function stepsTable({ steps }: KeyDetail): string {
  const rows = steps.map(({ name, state, id, startedAt, value, error }) => {
    const returned = value && ('error' in value ? `(hidden: ${value.error})` : value.text)
    return [name, state, id, startedAt, returned ?? (error ? `(threw ${errorLine(error)})` : '-')]
  })
  return table([['STEP', 'STATE', 'ID', 'STARTED', 'VALUE'], ...rows])
}

/** For the keys on which the usual advice, to ask the provider about the operation id, would be wrong. */
function adviceOn({ verdictOn, cause, steps, observed, hadEffect }: KeyJson): string | undefined {
  if (verdictOn === 'step' && hadEffect)
    return 'The step had its effect, but its value was not stored. An "executed" verdict gives it one.'
  if (verdictOn === 'step') return "Ask the provider about the id of the step in doubt, not about the operation's."
  if (verdictOn === 'result')
    return 'It was executed, but its result was not stored. An "executed" verdict gives it one.'
  if (verdictOn === 'key' && observed)
    return 'It ran in observe mode, so the provider may never have got the operation id. Ask by its labels and its times.'
  if (cause === 'keeps-failing') return 'Nothing is in doubt. Mend the error, then try again with --not-executed.'
  if (cause === 'steps-changed') return 'The code does not match these steps. Roll it back, and the key can resume.'
  if (verdictOn === 'key' && steps.length > 0)
    return "Ask the providers about the steps' ids, not about the operation's."
  return undefined
}

/** Each label has a column of its own. */
function* keysCsv(keys: readonly KeyJson[]): Generator<string> {
  const names = [...new Set(keys.flatMap(({ labels }) => Object.keys(labels)))].sort()
  const line = (cells: readonly string[]): string => `${cells.map(cellOf).join(',')}\r\n`
  // Without a BOM, Excel misreads accents.
  if (keys.some((key) => /\P{ASCII}/u.test(key.tenant + key.key + key.stepInDoubt + labelsLine(key)))) yield '\ufeff'
  yield line([...FACTS.map(([name]) => name), ...names.map((name) => `label.${name}`)])
  for (const key of keys) {
    yield line([
      ...FACTS.map(([, read]) => read(key) ?? ''),
      ...names.map((name) => (Object.hasOwn(key.labels, name) ? (key.labels[name] ?? '') : '')),
    ])
  }
}

/** An apostrophe keeps a formula as text, also after a semicolon, where Excel splits cells in many countries. */
function cellOf(value: string): string {
  const text = /^-\d+(\.\d+)?$/.test(value) ? value : printable(value).replace(/(^|;)(?=[\s"]*[=+\-@＝＋－＠])/g, "$1'")
  return /[",;]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text
}
