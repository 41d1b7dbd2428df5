/** The flags of the `keys` commands, and the keys and the verdict that they choose. */

import { readFileSync } from 'node:fs'
import { userInfo } from 'node:os'
import { type Command, Option } from 'commander'
import type { KeyInfo } from '../../engine/key-info.js'
import { toMilliseconds } from '../../engine/options.js'
import { shellWord } from '../../engine/shell-word.js'
import type { KeyId } from '../../engine/storage/store.js'
import { keyJson } from '../console/present.js'
import { refusalText, type Spelling, typedResponse, typedValue } from '../console/settle.js'
import { type KeyChange, type KeyFilter, type Keys, type KeyVerdict, pagesOf, type Signature } from '../keys/keys.js'
import { toTime } from '../keys/listing.js'
import { collect, headersOf, wholeNumber } from './options.js'
import { printable, printableJson } from './terminal.js'

interface FilterFlags {
  readonly tenant?: string
  readonly cause?: string[]
  readonly route?: string
  readonly definition?: string
  readonly version?: string
  readonly label?: string[]
  readonly since?: string
  readonly until?: string
  readonly olderThan?: string
  readonly newerThan?: string
}

export interface Flags extends FilterFlags, VerdictFlags {
  readonly store: string
  readonly json?: true
  readonly by?: string
  readonly reason: string
  readonly all?: true
  readonly fromCsv?: string
  readonly dryRun?: true
  readonly yes?: true
  readonly retention?: string
  readonly undo?: true
  readonly noUndo?: true
}

const FILTERS = [
  'cause',
  'route',
  'definition',
  'version',
  'label',
  'since',
  'until',
  'olderThan',
  'newerThan',
] as const

export function addFilterOptions(command: Command): Command {
  return command
    .option('--cause <cause>', "held for this cause, as in timeout or 'status-5*' (repeatable)", collect)
    .option('--route <route>', "sent to this route or path, as in 'POST /v1/orders/*/pay'")
    .option('--definition <name>', 'of the defined operation with this name')
    .option('--version <n>', 'begun under this version of its defined operation')
    .option('--label <name=value>', 'with this label (repeatable)', collect)
    .option('--since <time>', 'first claimed then or later, as in 2026-03-01T14:05Z')
    .option('--until <time>', 'first claimed before then')
    .option('--older-than <duration>', 'first claimed longer ago, as in 15m')
    .option('--newer-than <duration>', 'first claimed more recently')
}

/** A blank flag is refused, because an unset shell variable must not widen a filter. */
export function filterOf(flags: FilterFlags): KeyFilter {
  const blank = (['tenant', ...FILTERS] as const).find((name) =>
    [flags[name]].flat().some((text) => text?.trim() === ''),
  )
  if (blank) throw new Error(`${flagFor(blank)} is blank: give it a value, or leave it out`)
  const { tenant, route, definition, version, since, until, olderThan, newerThan, label = [] } = flags
  if (label.some((pair) => !pair.includes('='))) throw new Error('--label needs a value: write name=value')
  return {
    tenant,
    route,
    definition,
    version: version === undefined ? undefined : wholeNumber('--version', version, 1, Number.MAX_SAFE_INTEGER),
    cause: flags.cause?.join(','),
    labels: Object.fromEntries(label.map((pair) => pair.split(/=(.*)/s, 2))),
    since: since && toTime('--since', since),
    until: until && toTime('--until', until),
    olderThan: olderThan && toMilliseconds('--older-than', olderThan, 0),
    newerThan: newerThan && toMilliseconds('--newer-than', newerThan, 0),
  }
}

export function hasFilter(flags: Flags): boolean {
  return flags.tenant !== undefined || FILTERS.some((name) => flags[name] !== undefined)
}

/** A flag that would be ignored may be the one that its user relies on. */
export function refuseFilters(flags: Flags, beside: string, others: readonly (keyof Flags)[]): void {
  const given = [...FILTERS, ...others].find((name) => flags[name] !== undefined)
  if (given) throw new Error(`${flagFor(given)} cannot be used with ${beside}`)
}

export function signatureOf({ by, reason }: Flags): Signature {
  return { by: by ?? process.env.SUDO_USER ?? userInfo().username, reason }
}

/** A key that cannot be read is reported, and fails the command. */
export async function* matching(keys: Keys, filter: KeyFilter): AsyncGenerator<KeyInfo> {
  for await (const page of pagesOf(keys, filter)) {
    page.unreadable.forEach(reportUnreadable)
    yield* page.keys
  }
}

export async function find(keys: Keys, key: string, tenant: string | undefined): Promise<KeyInfo[]> {
  if (tenant !== undefined) return [await keys.get({ tenant, key })].filter((found) => found !== undefined)
  const found: KeyInfo[] = []
  for await (const each of matching(keys, { key })) found.push(each)
  return found
}

/** A change names its tenant, so that it cannot land on another's payment. */
export async function idOf(keys: Keys, { tenant }: Flags, key: string): Promise<KeyId> {
  if (tenant !== undefined) return { tenant, key }
  const tenants = (await find(keys, key, undefined)).map((found) => found.tenant)
  throw new Error(
    `Add --tenant. ${tenants.length > 0 ? `This key belongs to: ${tenants.join(', ')}` : 'No tenant has this key.'}`,
  )
}

export function reportChange(
  change: KeyChange,
  { json, dryRun }: Flags,
  follows: (key: KeyInfo) => string,
  verdict?: KeyVerdict,
): void {
  if (!change.done) throw new Error(refusalText(change, SPELLING, verdict))
  const preface = dryRun ? 'Nothing was changed. Without --dry-run: ' : ''
  console.log(json ? printableJson(keyJson(change.key), 2) : printable(preface + follows(change.key)))
}

export function reportUnreadable({ tenant, key }: KeyId): void {
  console.error(printable(`unavez: the record of key ${key}, tenant ${tenant}, cannot be read`))
  process.exitCode = 1
}

function flagFor(name: string): string {
  return `--${name.replace(/[A-Z]/g, (capital) => `-${capital.toLowerCase()}`)}`
}

interface VerdictFlags {
  readonly step?: string
  readonly executed?: true
  readonly notExecuted?: true
  readonly force?: true
  readonly newId?: true
  readonly valueFile?: string
  readonly status?: string
  readonly bodyFile?: string
  readonly header?: string[]
}

const RESPONSE_FLAGS = ['status', 'bodyFile', 'header']

export const SPELLING: Spelling = {
  // A step's name may come from a request, and a person will paste this into a shell.
  step: (name) => `--step ${shellWord(name)}`,
  value: '--value-file FILE',
  response: '--status N --body-file FILE',
  force: 'add --force',
  noUndo: '"keys cancel --no-undo"',
}

export function addVerdictOptions(command: Command): void {
  command
    .option('--step <name>', 'the step that is in doubt, if the key has one')
    .option('--executed', 'money moved: give --value-file, or --status and --body-file')
    .addOption(
      new Option('--value-file <file>', 'what the step or the work of once would have returned, as JSON').conflicts(
        RESPONSE_FLAGS,
      ),
    )
    .option('--status <n>', "of the response that a route's retries get")
    .option('--body-file <file>', 'the body of that response')
    .option('--header <header>', "a header of that response, as 'Name: value' (repeatable)", collect)
    .addOption(
      new Option('--not-executed', 'it did not and never can: the work or the step may run again').conflicts([
        'executed',
        'valueFile',
        ...RESPONSE_FLAGS,
      ]),
    )
    .option('--force', 'accept --not-executed before the grace period ends')
    .addOption(
      new Option('--new-id', 'with --not-executed: the next run gets a new id; never in the grace period').conflicts(
        'executed',
      ),
    )
}

export function verdictOf(flags: VerdictFlags): KeyVerdict {
  const { executed, notExecuted, newId, valueFile, status, bodyFile, header } = flags
  if (notExecuted) return { outcome: 'not-executed', newId }
  if (executed && valueFile) return { outcome: 'executed', json: typedValue(readFileSync(valueFile)) }
  if (!executed || !status || !bodyFile) {
    throw new Error(
      `Give a verdict: --executed ${SPELLING.value} for a step or once, --executed ${SPELLING.response} for a route, or --not-executed`,
    )
  }
  const response = typedResponse(
    wholeNumber('--status', status, 200, 599),
    headersOf('--header', header),
    readFileSync(bodyFile),
  )
  return { outcome: 'executed', response }
}
