import type { KeyJson, ResponseJson } from '../operator/present.js'
import { printable, table } from './terminal.js'

const COLUMNS = [
  'tenant',
  'key',
  'state',
  'operationId',
  'route',
  'cause',
  'claimedAt',
  'unknownSince',
  'expiresAt',
] as const

const labelsLine = ({ labels }: KeyJson): string =>
  Object.entries(labels)
    .map(([name, value]) => `${name}=${value}`)
    .join(' ')

export function keysTable(keys: readonly KeyJson[]): string {
  const rows = keys.map((key) => [key.claimedAt, key.state, key.tenant, key.key, key.cause ?? '-', labelsLine(key)])
  return table([['CLAIMED', 'STATE', 'TENANT', 'KEY', 'CAUSE', 'LABELS'], ...rows])
}

export function keyText(key: KeyJson, response: ResponseJson): string {
  const facts = [
    ...[...COLUMNS, 'graceEndsAt' as const].map((name) => [name, key[name] ?? '']),
    ...Object.entries(key.labels).map(([name, value]) => [`label ${name}`, value]),
    ...key.history.map(({ at, type, attemptId: _attempt, ...details }) => [
      'history',
      `${at} ${type} ${JSON.stringify(details)}`,
    ]),
    [
      'response',
      !response
        ? 'none stored'
        : 'error' in response
          ? response.error
          : `${response.status} ${response.body.slice(0, 2000)}`,
    ],
  ]
  return table(facts.filter(([, value]) => value))
}

/** Each label has a column of its own. */
export function* keysCsv(keys: readonly KeyJson[]): Generator<string> {
  const names = [...new Set(keys.flatMap(({ labels }) => Object.keys(labels)))].sort()
  const line = (cells: readonly string[]): string => `${cells.map(cellOf).join(',')}\r\n`
  // Without a BOM, Excel misreads accents.
  if (keys.some((key) => /\P{ASCII}/u.test(key.tenant + key.key + labelsLine(key)))) yield '\ufeff'
  yield line([...COLUMNS, ...names.map((name) => `label.${name}`)])
  for (const key of keys) {
    yield line([
      ...COLUMNS.map((name) => key[name] ?? ''),
      ...names.map((name) => (Object.hasOwn(key.labels, name) ? (key.labels[name] ?? '') : '')),
    ])
  }
}

/** An apostrophe keeps a formula as text, also after a semicolon, where Excel splits cells in many countries. */
function cellOf(value: string): string {
  const text = /^-\d+(\.\d+)?$/.test(value) ? value : printable(value).replace(/(^|;)(?=[\s"]*[=+\-@＝＋－＠])/g, "$1'")
  return /[",;]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text
}
