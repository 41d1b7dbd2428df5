/** Reads a CSV file as spreadsheets save it, and writes cells that come back from one as they went in. */
import { readFileSync, statSync } from 'node:fs'
import { CsvError, type Options, parse } from 'csv-parse/sync'
import { messageOf } from '../../engine/events.js'
import { printable } from './terminal.js'

export interface SheetRow {
  /** The line of the file on which the row starts. */
  readonly line: number
  /** By column name, trimmed. Blank for a column that the file lacks. Throws if the cell is damaged. */
  cell(column: string): string
}

interface Sheet {
  readonly rows: readonly SheetRow[]
  /** Undefined for a pipe. */
  readonly savedAt: number | undefined
}

interface Header {
  /** Of its line, from 0. */
  readonly index: number
  readonly delimiter: string
  readonly columns: readonly string[]
}

const LARGEST_FILE = 128 * 1024 * 1024
const DELIMITERS = [',', ';', '\t', '|']
/** A `sep=` line, a title and blank rows may come before the header. */
const LATEST_HEADER_LINE = 20
const ENCODING_BY_BOM: Record<string, string> = { fffe: 'utf-16le', feff: 'utf-16be' }
const FAILED_FORMULA = /^#(N\/A|NAME\?|(REF|VALUE|NUM|NULL|DIV\/0|SPILL|ERROR)!|#{2,})$/
const SAVE_AS = 'save the file as "CSV UTF-8"'

/** `needed` are the columns that the header must have, in lower case and without spaces. */
export function readSheet(file: string, needed: readonly string[]): Sheet {
  const { text, savedAt } = load(file)
  const lines = text.split('\n', LATEST_HEADER_LINE)
  const { index, delimiter, columns } = findHeader(file, lines, needed)
  const body = text.slice(lines.slice(0, index + 1).join('\n').length + 1)
  const rows: SheetRow[] = []
  let nextLine = index + 2
  const addRow = (cells: string[]): null => {
    const line = nextLine
    nextLine += cells.join('').split('\n').length
    const isHeaderAgain = needed.every((name) => columnName(cells[columns.indexOf(name)] ?? '') === name)
    if (cells.some((cell) => cell.trim()) && !isHeaderAgain) rows.push(rowOf(line, cells, columns))
    return null
  }
  try {
    parse(body, { ...lenient(delimiter), on_record: addRow })
  } catch (error) {
    if (!(error instanceof CsvError)) throw error
    throw new Error(`${file}, line ${nextLine}: a cell's quotes do not match. ${QUOTING}`)
  }
  return { rows, savedAt }
}

const QUOTING = 'Put the whole cell in double quotes, and write each quote inside it twice.'

/** A quote inside a cell that does not start with one is text, as in a typed `{"id":1}`. */
function lenient(delimiter: string): Options {
  return { delimiter, record_delimiter: '\n', relax_column_count: true, relax_quotes: true, trim: true }
}

function load(file: string): { text: string; savedAt: number | undefined } {
  let bytes: Buffer
  let savedAt: number | undefined
  try {
    const stats = statSync(file)
    if (stats.size > LARGEST_FILE) throw new Error('it is larger than 128 MiB, so split it')
    savedAt = stats.isFile() ? stats.mtimeMs : undefined
    bytes = readFileSync(file)
  } catch (error) {
    throw new Error(`${file} cannot be read: ${messageOf(error)}`)
  }
  const text = new TextDecoder(ENCODING_BY_BOM[bytes.toString('hex', 0, 2)]).decode(bytes)
  if (text.includes('\0')) throw new Error(`${file}, line 1: this is a workbook, or other than UTF-8 text: ${SAVE_AS}`)
  return { text: text.replace(/\r+\n|\r/g, '\n'), savedAt }
}

function findHeader(file: string, lines: readonly string[], needed: readonly string[]): Header {
  const readings = lines.flatMap((line, index) =>
    DELIMITERS.map((delimiter) => {
      const columns = cellsOrNone(line, delimiter).map(columnName)
      return { index, delimiter, columns, missing: needed.filter((name) => !columns.includes(name)) }
    }),
  )
  const [best] = readings.sort((a, b) => a.missing.length - b.missing.length)
  const where = `${file}, line ${(best?.index ?? 0) + 1}`
  if (!best || best.missing.length > 0) {
    const missing = (best?.missing ?? needed).join(', ')
    throw new Error(
      `${where}: no column is named ${missing}. Start the file with a header that has ${needed.join(', ')}.`,
    )
  }
  return best
}

function cellsOrNone(line: string, delimiter: string): string[] {
  try {
    return parse(line, lenient(delimiter))[0] ?? []
  } catch {
    return []
  }
}

function columnName(cell: string): string {
  const name = cell.toLowerCase().replace(/[^a-z\d.]/g, '')
  return name === 'idempotencykey' ? 'key' : name
}

function rowOf(line: number, cells: readonly string[], columns: readonly string[]): SheetRow {
  const isTooLong = cells.slice(columns.findLastIndex(Boolean) + 1).some((cell) => cell.trim())
  return {
    line,
    cell(column) {
      if (isTooLong)
        throw new RangeError(`The row has more cells than the header, as when a body has commas. ${QUOTING}`)
      const at = columns.indexOf(column)
      if (at !== columns.lastIndexOf(column))
        throw new RangeError(`The header has two columns named ${column}: remove one`)
      const text = cells[at]?.trim() ?? ''
      if (text.includes('\ufffd'))
        throw new RangeError(`The ${column} is not UTF-8, as in a Windows-1252 file: ${SAVE_AS}`)
      if (FAILED_FORMULA.test(text)) throw new RangeError(`The ${column} is ${text}, from a formula that failed`)
      return text
    },
  }
}

const UUID = /^[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}$/i
const DATE_OR_FLAG = /^((jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[\s\d.,/-]+|true|false)$/i
/** What a spreadsheet or a terminal would act on, or a reader would trim: it is written as `\u001b`. */
const TO_ESCAPE = /\\(?=u)|;(?=[\s"]*[=+\-@＝＋－＠])|\s$|\ufffd/g

/** Text that a spreadsheet could take for a number, a date or a formula gets a leading apostrophe. */
export function textCell(text: string): string {
  const escaped = printable(
    text.replace(TO_ESCAPE, (found) => `\\u${found.charCodeAt(0).toString(16).padStart(4, '0')}`),
  )
  const isPlain =
    escaped === text && (text === '' || UUID.test(text) || (/^\p{L}/u.test(text) && !DATE_OR_FLAG.test(text)))
  const cell = isPlain ? text : `'${escaped}`
  return /[",;]/.test(cell) ? `"${cell.replaceAll('"', '""')}"` : cell
}

/** The text that `textCell` wrote. Other programs keep text from a spreadsheet by writing `="007"`. */
export function textIn(cell: string): string {
  if (!cell.startsWith("'")) return /^="([^"]*)"$/.exec(cell)?.[1] ?? cell
  return cell.slice(1).replace(/\\u([\da-f]{4})/g, (_, code: string) => String.fromCharCode(Number.parseInt(code, 16)))
}
