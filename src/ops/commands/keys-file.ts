/** The files of `--from-csv`, and the worksheet that `keys list` writes for them. */
import { statSync } from 'node:fs'
import { messageOf } from '../../engine/events.js'
import { isStorableName, type KeyId, nameOf } from '../../engine/storage/store.js'
import type { Ruling } from '../console/actions.js'
import { idInDoubt, type KeyJson } from '../console/present.js'
import type { Spelling } from '../console/settle.js'
import { typedResponse, typedValue } from '../console/settle.js'
import type { KeyVerdict } from '../keys/keys.js'
import { readSheet, type SheetRow, textCell, textIn } from './keys-sheet.js'

interface FileRow<Item> {
  readonly item: Item
  /** The file and the line. */
  readonly place: string
  /** If the store has no such key, a spreadsheet has probably rewritten it. */
  readonly mayBeMangled: boolean
}

interface KeyFile<Item> {
  readonly rows: readonly FileRow<Item>[]
  /** How many rows have no outcome yet. */
  readonly undecided: number
  /** Undefined for a pipe. */
  readonly savedAt: number | undefined
}

export const FILE_SPELLING: Spelling = {
  step: (name) => `${JSON.stringify(name)} in a column named step`,
  value: 'its value as the body',
  response: 'a status and a body',
  force: 'add --force',
  noUndo: '"keys cancel --no-undo"',
}

export const KEEP_AS_TEXT = "Start again from the original, with the column formatted as text or a ' before each value"

const LARGEST_FILE = 128 * 1024 * 1024
export const MOST_PROBLEMS_SHOWN = 20
const SCIENTIFIC = /^-?\d([.,]\d+)?E[+-]\d+$/i
const WITH_DECIMALS = /^\d+[.,]0+$|^\d{1,3}(,\d{3})+$/
const NUMBER_OR_DATE = /^[\d\s.,:/-]+$|^\d+-[a-z]{3}(-\d+)?$|^[a-z]{3}-\d\d$/i
/** A spreadsheet keeps 15 digits of a number, and turns the others into zeros. */
export const LONG_NUMBER = /^\d{16,}$/
export const ROUNDED = /^\d{15}0+$/
export const IS_ROUNDED = 'has only zeros after its 15th digit, as when a spreadsheet has rounded it'

export function readVerdicts(file: string, tenant: string | undefined): Promise<KeyFile<Ruling>> {
  return readKeyFile(file, tenant, ['outcome'], (row) => {
    const verdict = verdictIn(row)
    const [step, attemptId] = [textIn(row.cell('step')) || undefined, textIn(row.cell('attemptid')) || undefined]
    return verdict && { ...idIn(row, tenant), verdict, step, attemptId }
  })
}

/** No record can show that one of these keys was rewritten, so any sign of that is refused. */
export function readForgottenKeys(file: string, tenant: string | undefined): Promise<KeyFile<KeyId>> {
  return readKeyFile(file, tenant, [], (row) => {
    const damaged = ['tenant', 'key'].find((column) => WITH_DECIMALS.test(row.cell(column)))
    if (damaged) throw new RangeError(`The ${damaged} ${row.cell(damaged)} is written as an amount. ${KEEP_AS_TEXT}`)
    return idIn(row, tenant)
  })
}

/** Throws with every line that is wrong, so that nothing is changed from a file that is misread in part. */
async function readKeyFile<Item extends KeyId>(
  file: string,
  tenant: string | undefined,
  columns: readonly string[],
  itemIn: (row: SheetRow) => Item | undefined,
): Promise<KeyFile<Item>> {
  const stats = statSync(file, { throwIfNoEntry: false })
  if (stats && stats.size > LARGEST_FILE) throw new Error(`${file} is larger than 128 MiB, so split it`)
  const found = new Map<string, FileRow<Item> & { readonly row: SheetRow }>()
  const problems: string[] = []
  let undecided = 0
  await readSheet(file, [...(tenant === undefined ? ['tenant'] : []), 'key', ...columns], (row) => {
    const place = `${file}, line ${row.line}`
    try {
      const item = itemIn(row)
      const earlier = item && found.get(nameOf(item))
      if (earlier && JSON.stringify(earlier.item) !== JSON.stringify(item)) {
        throw new RangeError(`Line ${earlier.row.line} has the same key, with another verdict: remove one of them`)
      }
      const mayBeMangled = NUMBER_OR_DATE.test(row.cell('key')) || NUMBER_OR_DATE.test(row.cell('tenant'))
      if (!item) undecided++
      else if (!earlier) found.set(nameOf(item), { item, place, mayBeMangled, row })
    } catch (error) {
      problems.push(`${place}: ${messageOf(error)}`)
    }
  })
  const rows = [...found.values()]
  for (const column of ['tenant', 'key']) {
    const long = rows.filter(({ row }) => LONG_NUMBER.test(row.cell(column)))
    if (!long.every(({ row }) => ROUNDED.test(row.cell(column)))) continue
    const cause = `${IS_ROUNDED}. ${KEEP_AS_TEXT}`
    for (const { place, row } of long) problems.push(`${place}: The ${column} ${row.cell(column)} ${cause}`)
  }
  if (problems.length > 0) throw fileError(problems)
  return { rows, undecided, savedAt: stats?.isFile() ? stats.mtimeMs : undefined }
}

export function fileError(problems: readonly string[], count = problems.length): Error {
  const more = count - MOST_PROBLEMS_SHOWN
  const rest = more > 0 ? [`…and ${more} more.`] : []
  return new Error([...problems.slice(0, MOST_PROBLEMS_SHOWN), ...rest, 'Nothing was changed.'].join('\n'))
}

function idIn(row: SheetRow, onlyTenant: string | undefined): KeyId {
  const id = { tenant: textAt(row, 'tenant') || (onlyTenant ?? ''), key: textAt(row, 'key') }
  for (const [column, text] of Object.entries(id)) {
    if (!isStorableName(text)) throw new RangeError(`The ${column} is ${text ? 'longer than 255 characters' : 'blank'}`)
  }
  if (id.tenant !== (onlyTenant ?? id.tenant))
    throw new RangeError(`The tenant is ${id.tenant}, and --tenant names another`)
  return id
}

export function textAt(row: SheetRow, column: string): string {
  const cell = row.cell(column)
  if (!SCIENTIFIC.test(cell)) return textIn(cell)
  throw new RangeError(`The ${column} ${cell} is a number that a spreadsheet has rounded. ${KEEP_AS_TEXT}`)
}

/** Undefined for a row that nobody has decided yet. */
function verdictIn(row: SheetRow): KeyVerdict | undefined {
  const typed = row.cell('outcome')
  const outcome = typed.toLowerCase().replace(/[\s_\p{Pd}]/gu, '')
  const status = textIn(row.cell('status'))
  // A body is never escaped, and its own JSON may have `\u` in it.
  const body = Buffer.from(SCIENTIFIC.test(row.cell('body')) ? textAt(row, 'body') : row.cell('body').replace(/^'/, ''))
  const newId = newIdIn(row.cell('newid'))
  if (outcome === 'executed') {
    if (newId)
      throw new RangeError('The row asks for a new id, and its outcome is "executed": correct one or the other')
    if (!status && body.length === 0) {
      throw new RangeError('"executed" needs the status and the body that retries get, or a value as the body')
    }
    if (!status) return { outcome, json: typedValue(body) }
    // The worksheet fills in the step, so this body may be meant for the caller. The code would get it for good.
    if (textIn(row.cell('step'))) {
      throw new RangeError(
        'The row settles only its step: leave the status blank, and give what the step returns as the body',
      )
    }
    return { outcome, response: typedResponse(statusIn(status), {}, body) }
  }
  if (!['notexecuted', 'unknown', ''].includes(outcome)) {
    throw new RangeError(`The outcome is ${JSON.stringify(typed)}: write executed or not-executed, or leave it blank`)
  }
  if (status || body.length > 0) {
    throw new RangeError('The row has a status or a body, and its outcome is not "executed": correct one or the other')
  }
  return outcome === 'notexecuted' ? { outcome: 'not-executed', ...(newId && { newId }) } : undefined
}

function newIdIn(cell: string): boolean {
  if (/^(yes|true|1)$/i.test(textIn(cell))) return true
  if (/^(no|false|0)?$/i.test(textIn(cell))) return false
  throw new RangeError(`The newId is ${JSON.stringify(cell)}: write yes or no, or leave it blank`)
}

function statusIn(text: string): number {
  const status = /^([2-5]\d\d([.,]0+)?|[2-5][.,]\d\d0*E\+0?2)$/i.test(text) && Number(text.replace(',', '.'))
  if (status) return status
  throw new RangeError(`The status is ${JSON.stringify(text)}: write a number from 200 to 599`)
}

/** The three blank columns are for a person to fill in. `step` and `attemptId` tie each verdict to what was listed. */
const WORKSHEET: Record<string, (key: KeyJson) => string | null | undefined> = {
  tenant: (key) => key.tenant,
  key: (key) => key.key,
  outcome: () => '',
  status: () => '',
  body: () => '',
  step: (key) => key.stepInDoubt,
  attemptId: (key) => key.attemptId,
  // A key that ran in observe mode gets no id: the provider never got it, and would deny a payment that it made.
  // Nor does a key with steps, unless one is in doubt: its providers got only the steps' ids.
  providerId: (key) => idInDoubt(key) ?? (key.observed || key.steps.length > 0 ? '' : key.operationId),
  request: (key) => key.request ?? key.route,
  cause: (key) => key.cause,
  claimedAt: (key) => key.claimedAt,
  graceEndsAt: (key) => key.graceEndsAt,
}

export function* worksheetOf(keys: readonly KeyJson[]): Generator<string> {
  const names = [...new Set(keys.flatMap(({ labels }) => Object.keys(labels)))].sort()
  const line = (cells: readonly string[]): string => `${cells.map(textCell).join(',')}\r\n`
  // Without a BOM, Excel misreads accents, and saves those that a person types in another encoding.
  yield `\ufeff${line([...Object.keys(WORKSHEET), ...names.map((name) => `label.${name}`)])}`
  for (const key of keys) {
    const labels = new Map(Object.entries(key.labels))
    yield line([
      ...Object.values(WORKSHEET).map((read) => read(key) ?? ''),
      ...names.map((name) => labels.get(name) ?? ''),
    ])
  }
}
