/** Reads a CSV file as providers write it and spreadsheets save it, and writes cells that come back from one as they went in. */
import { createReadStream } from 'node:fs'
import { pipeline } from 'node:stream/promises'
import { CsvError, type Options, parse } from 'csv-parse'
import { parse as parseText } from 'csv-parse/sync'
import { messageOf } from '../../engine/events.js'
import { printable } from './terminal.js'

export interface SheetRow {
  /** The line of the file on which the row starts. */
  readonly line: number
  /** By column name, trimmed. Blank for a column that the file lacks. Throws if the cell is damaged. */
  cell(column: string): string
  /** The same, whatever it holds. */
  text(column: string): string
  /** Of a row that is wider than its header, each cell that may be this column's. Undefined for any other row. */
  candidates(column: string): readonly string[] | undefined
}

interface Header {
  /** Of its line, from 0. */
  readonly index: number
  readonly delimiter: string
}

const DELIMITERS = [',', ';', '\t', '|']
/** A `sep=` line, a title and blank rows may come before the header. */
const LATEST_HEADER_LINE = 100
const DIGIT = /\d/
const MOST_COLUMNS_SHOWN = 100
const ENCODING_BY_BOM: Record<string, string> = { fffe: 'utf-16le', feff: 'utf-16be' }
const FAILED_FORMULA = /^#(N\/A|NAME\?|(REF|VALUE|NUM|NULL|DIV\/0|SPILL|ERROR)!|#{2,})$/
export const SAVE_AS = 'save the file as "CSV UTF-8"'
const QUOTING = 'Put the whole cell in double quotes, and write each quote inside it twice.'

export const TOO_MANY_CELLS = `The row has more cells than the header, as when a cell has commas. ${QUOTING}`

/** Gives each row to `take`, and keeps none. `needed` are the columns that the header must have. */
export async function readSheet(file: string, needed: readonly string[], take: (row: SheetRow) => void): Promise<void> {
  const pieces = textOf(file)
  let start = ''
  while (start.split('\n', LATEST_HEADER_LINE + 1).length <= LATEST_HEADER_LINE) {
    const { value, done } = await pieces.next()
    if (done) break
    start += value
  }
  const lines = start.split('\n')
  const { index, delimiter } = findHeader(file, lines.slice(0, LATEST_HEADER_LINE), needed)
  async function* fromHeader(): AsyncGenerator<string> {
    yield lines.slice(index).join('\n')
    yield* pieces
  }

  const names = needed.map(columnName)
  let columns: Columns | undefined
  let nextLine = index + 1
  const badQuotes = (): Error => new Error(`${file}, line ${nextLine}: a cell's quotes do not match. ${QUOTING}`)
  const takeRecord = (cells: string[]): null => {
    const line = nextLine
    const long = cells.filter((cell) => cell.includes('\n'))
    // A stray quote has swallowed the rows up to the next one.
    if (long.some((cell) => cell.startsWith('"'))) throw badQuotes()
    nextLine += long.join('').split('\n').length
    if (!columns || columns.isHeaderAgain(cells, names)) columns = new Columns(cells)
    else if (cells.some((cell) => cell.trim())) take(new Row(line, cells, columns))
    return null
  }
  try {
    await pipeline(fromHeader, parse({ ...lenient(delimiter), on_record: takeRecord }).resume())
  } catch (error) {
    throw error instanceof CsvError ? badQuotes() : error
  }
}

/** A quote inside a cell that does not start with one is text, as in a typed `{"id":1}`. */
function lenient(delimiter: string): Options {
  return { delimiter, record_delimiter: '\n', relax_column_count: true, relax_quotes: true, trim: true }
}

/** In pieces, with `\n` for every kind of line ending. */
async function* textOf(file: string): AsyncGenerator<string> {
  let decoder: InstanceType<typeof TextDecoder> | undefined
  let held = ''
  for await (const bytes of bytesOf(file)) {
    decoder ??= new TextDecoder(ENCODING_BY_BOM[bytes.toString('hex', 0, 2)])
    const text = held + decoder.decode(bytes, { stream: true })
    if (text.includes('\0'))
      throw new Error(`${file}, line 1: this is a workbook, or other than UTF-8 text: ${SAVE_AS}`)
    // The next piece may start with the rest of this line ending.
    let end = text.length
    while (text[end - 1] === '\r') end--
    held = text.slice(end)
    yield text.slice(0, end).replace(/\r+\n|\r/g, '\n')
  }
  yield decoder?.decode() ?? ''
}

async function* bytesOf(file: string): AsyncGenerator<Buffer> {
  try {
    yield* createReadStream(file)
  } catch (error) {
    throw new Error(`${file} cannot be read: ${messageOf(error)}`)
  }
}

function findHeader(file: string, lines: readonly string[], needed: readonly string[]): Header {
  let best = { index: 0, cells: [] as string[], missing: needed }
  for (const [index, line] of lines.entries()) {
    for (const delimiter of DELIMITERS) {
      const cells = cellsOrNone(line, delimiter).filter(Boolean)
      const names = cells.map(columnName)
      const missing = needed.filter((name) => !names.includes(columnName(name)))
      if (missing.length === 0) return { index, delimiter }
      // With none of the names to go by, the header is the first of the widest lines.
      if ((best.missing.length - missing.length || cells.length - best.cells.length) > 0)
        best = { index, cells, missing }
    }
  }
  const { index, cells, missing } = best
  const found = cells.length > 0 ? `Its columns are: ${cells.slice(0, MOST_COLUMNS_SHOWN).join(', ')}.` : 'It is empty.'
  const advice = cells.some((cell) => cell.includes('\ufffd'))
    ? `It is not UTF-8: ${SAVE_AS}.`
    : `The file needs a header that has ${needed.join(', ')}.`
  throw new Error(`${file}, line ${index + 1}: no column is named ${missing.join(', ')}. ${found} ${advice}`)
}

function cellsOrNone(line: string, delimiter: string): string[] {
  try {
    return parseText(line, lenient(delimiter))[0] ?? []
  } catch {
    return []
  }
}

/** Case, spaces and punctuation make no difference, unless they are all that a name has. */
function columnName(cell: string): string {
  const name = cell
    .normalize('NFKC')
    .toLowerCase()
    .replace(/[^\p{L}\p{M}\p{N}.]/gu, '')
  return name === 'idempotencykey' ? 'key' : name || cell.trim()
}

class Columns {
  readonly names: readonly string[]
  /** Up to the last one that has a name. */
  readonly named: number
  private readonly places = new Map<string, number>()

  constructor(header: readonly string[]) {
    this.names = header.map(columnName)
    this.named = this.names.findLastIndex(Boolean) + 1
  }

  /** -1 for a column that the file lacks. */
  placeOf(column: string): number {
    let at = this.places.get(column)
    if (at !== undefined) return at
    at = this.names.indexOf(columnName(column))
    if (at !== this.names.lastIndexOf(columnName(column))) {
      throw new RangeError(`The header has two columns named ${column}: remove one`)
    }
    this.places.set(column, at)
    return at
  }

  /** Files that were joined may have their columns in another order. One name alone counts only in its own place. */
  isHeaderAgain(cells: readonly string[], needed: readonly string[]): boolean {
    const [first = '', second] = needed
    const among = second === undefined ? [cells[this.names.indexOf(first)] ?? ''] : cells
    // Most cells of a large file have digits, and most names have none.
    return needed.every((name) =>
      among.some((cell) => DIGIT.test(cell) === DIGIT.test(name) && columnName(cell) === name),
    )
  }
}

class Row implements SheetRow {
  constructor(
    readonly line: number,
    private readonly cells: readonly string[],
    private readonly columns: Columns,
  ) {}

  cell(column: string): string {
    if (this.isTooLong()) throw new RangeError(TOO_MANY_CELLS)
    const text = this.text(column)
    if (text.includes('\ufffd'))
      throw new RangeError(`The ${column} is not UTF-8, as in a Windows-1252 file: ${SAVE_AS}`)
    if (FAILED_FORMULA.test(text)) throw new RangeError(`The ${column} is ${text}, from a formula that failed`)
    return text
  }

  text(column: string): string {
    return this.cells[this.columns.placeOf(column)]?.trim() ?? ''
  }

  candidates(column: string): readonly string[] | undefined {
    const excess = this.cells.length - (this.isTooLong() ? this.columns.named : this.columns.names.length)
    if (excess <= 0) return undefined
    const at = this.columns.placeOf(column)
    return this.cells.slice(at, at + excess + 1)
  }

  private isTooLong(): boolean {
    return this.cells.some((cell, at) => at >= this.columns.named && cell.trim())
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
