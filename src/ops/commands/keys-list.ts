/** `keys list`. */

import { once } from 'node:events'
import type { ErrorKind } from '../../model/record.js'
import { idInDoubt, type KeyJson, keyJson } from '../console/present.js'
import { type KeyFilter, type Keys, pagesOf } from '../keys/keys.js'
import { worksheetOf } from './keys-file.js'
import { type Flags, filterOf, reportUnreadable } from './keys-flags.js'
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
  else console.log(count === 0 ? 'No keys match.' : keysTable(found, contradicted))
  if (count === 0 && operationId !== undefined && !/^[\da-f-]{32,}$/i.test(operationId.trim()))
    console.error("--operation takes an id or a reference. For a defined operation's keys, write --definition NAME.")
  if (after !== undefined) console.error(`There may be more. Add: --after ${after}`)
}

async function write(text: string): Promise<void> {
  if (!process.stdout.write(text)) await once(process.stdout, 'drain')
}

/** The columns of the CSV, and the first lines of `show`. */
export const FACTS: readonly (readonly [name: string, read: (key: KeyJson) => string | null | undefined])[] = [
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
  ['stepInDoubtId', idInDoubt],
  ['resumesAt', (key) => key.resumesAt],
  ['definition', (key) => key.definition?.name],
  ['version', (key) => key.definition?.version.toString()],
  ['waitsAt', (key) => (key.state === 'waiting' ? key.steps.at(-1)?.name : undefined)],
  ['contradictions', contradictionsLine],
]

export const errorLine = ({ name, code }: ErrorKind): string => (code ? `${name} ${code}` : name)

function contradictionsLine({ contradictions }: KeyJson): string {
  return contradictions.map(({ text }) => text).join(' ')
}

const labelsLine = ({ labels }: KeyJson): string =>
  Object.entries(labels)
    .map(([name, value]) => `${name}=${value}`)
    .join(' ')

function keysTable(keys: readonly KeyJson[], withContradictions = false): string {
  const rows = keys.map((key) => [
    key.claimedAt,
    key.state,
    key.tenant,
    key.key,
    key.request ?? (key.definition ? `${key.definition.name} v${key.definition.version}` : '-'),
    key.cause ?? '-',
    key.error ? errorLine(key.error) : '-',
    key.stepInDoubt ?? '-',
    labelsLine(key),
    withContradictions ? contradictionsLine(key) : '',
  ])
  const heading = ['CLAIMED', 'STATE', 'TENANT', 'KEY', 'REQUEST', 'CAUSE', 'ERROR', 'IN DOUBT', 'LABELS']
  return table([[...heading, withContradictions ? 'CONTRADICTIONS' : ''], ...rows])
}

/** Each label has a column of its own. */
function* keysCsv(keys: readonly KeyJson[]): Generator<string> {
  const names = [...new Set(keys.flatMap(({ labels }) => Object.keys(labels)))].sort()
  const line = (cells: readonly string[]): string => `${cells.map(cellOf).join(',')}\r\n`
  // Without a BOM, Excel misreads accents.
  const textOf = (key: KeyJson): string => FACTS.map(([, read]) => read(key)).join() + labelsLine(key)
  if (keys.some((key) => /\P{ASCII}/u.test(textOf(key)))) yield '\ufeff'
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
