/** `--body`: the response or the value that a line of a statement gives its key. */
import { isJson } from '../../fingerprint/json-text.js'
import { SAVE_AS, textIn } from './keys-sheet.js'

const SLOT = /\{\{([^{}]+)\}\}/g
const STRING_OR_SLOT = /"(?:[^"\\]|\\.)*"|\{\{[^{}]+\}\}/g

export class BodyTemplate {
  readonly columns: readonly string[]
  readonly isJson: boolean

  constructor(private readonly text: string) {
    this.columns = [...new Set([...text.matchAll(SLOT)].map(([, name = '']) => name.trim()))]
    // A stray backslash before a slot would escape the first character of its cell. This cell shows that.
    this.isJson = isJson(this.asJson(() => '?'))
    if (!this.isJson && /^\s*(\{(?!\{)|\[)/.test(text)) {
      throw new Error(`--body starts like JSON but is not valid JSON: write it like '{"id":"{{COLUMN}}"}'`)
    }
  }

  /** `cells` are those of `columns`. Each stays text: in JSON it is a string, or a part of one. */
  fill(cells: readonly string[]): string {
    const cellOf = (name: string): string => cellText(name, cells[this.columns.indexOf(name.trim())] ?? '')
    return this.isJson ? this.asJson(cellOf) : this.text.replace(SLOT, (_, name) => cellOf(name))
  }

  private asJson(cellOf: (name: string) => string): string {
    return this.text.replace(STRING_OR_SLOT, (token) => {
      const filled = token.replace(SLOT, (_, name) => JSON.stringify(cellOf(name)).slice(1, -1))
      return token.startsWith('"') ? filled : `"${filled}"`
    })
  }
}

/** Only a number loses the marks that kept it from a spreadsheet. */
function cellText(column: string, cell: string): string {
  if (cell.includes('\ufffd')) throw new RangeError(`The ${column} is not UTF-8: ${SAVE_AS}`)
  return /^[\d.]+$/.test(textIn(cell)) ? textIn(cell) : cell
}
