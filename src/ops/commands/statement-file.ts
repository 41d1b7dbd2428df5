/** Reads the paid lines of a provider's statement. */
import { messageOf } from '../../engine/events.js'
import type { Statement } from '../statement/statement.js'
import { fileError, IS_ROUNDED, KEEP_AS_TEXT, LONG_NUMBER, MOST_PROBLEMS_SHOWN, ROUNDED, textAt } from './keys-file.js'
import { readSheet, type SheetRow, TOO_MANY_CELLS, textIn } from './keys-sheet.js'
import { counted, Progress, printable } from './terminal.js'

/** A line is paid if its cell in this column has one of these values. */
export interface Selection {
  readonly column: string
  readonly values: ReadonlySet<string>
}

interface Reading {
  readonly match: string
  /** All must hold. */
  readonly paid: readonly Selection[]
  /** The columns whose cells are kept with each line, as the JSON of a list. */
  readonly kept: readonly string[]
}

const MOST_VALUES_SHOWN = 20

export function selectionIn(flag: string): Selection {
  const [column = '', list = ''] = flag.split(/=(.*)/s, 2)
  const values = list.split(',').map(plainValue)
  if (column.trim() && values.every(Boolean)) return { column: column.trim(), values: new Set(values) }
  throw new Error(`--paid is ${JSON.stringify(flag)}: write a column and the values that mean paid, as in Type=Settled`)
}

/** A spreadsheet may have written the code 1 as 1.0, and a person may have ended a word with a full stop. */
function plainValue(text: string): string {
  return textIn(text.trim())
    .normalize('NFKC')
    .toLowerCase()
    .replace(/\s+/g, ' ')
    .replace(/^(\d+)[.,]0+$/, '$1')
    .replace(/(?<=\p{L})\.$/u, '')
}

/** Gives the number of the other lines. Throws with every line that is wrong, since any of them may be a payment. */
export async function readStatement(file: string, reading: Reading, statement: Statement): Promise<number> {
  const { match, paid, kept } = reading
  const progress = new Progress()
  const problems: string[] = []
  const seen = new Set<string>()
  let [wrong, others] = [0, 0]
  await readSheet(file, [...new Set([match, ...paid.map(({ column }) => column), ...kept])], (row) => {
    try {
      if (isPaid(row, paid)) {
        const note = kept.length > 0 ? JSON.stringify(kept.map((column) => row.text(column))) : ''
        statement.add(row.line, textAt(row, match).trim(), note)
      } else {
        others++
        if (seen.size < MOST_VALUES_SHOWN && statement.length === 0)
          seen.add(paid.map(({ column }) => row.text(column)).join(' and '))
      }
    } catch (error) {
      if (wrong++ < MOST_PROBLEMS_SHOWN) problems.push(`${file}, line ${row.line}: ${messageOf(error)}`)
    }
    const count = statement.length + others
    if (count % 1000 === 0 && count > 0) progress.show(`Read ${counted(count, 'line')}`)
  }).finally(() => progress.end())
  if (wrong > 0) throw fileError(problems, wrong)
  if (statement.length === 0 && others > 0) {
    const values = [...seen].map((value) => JSON.stringify(value)).join(', ')
    console.error(printable(`unavez: --paid selects no line, so nothing was compared. The lines have: ${values}`))
  }
  return others
}

/** A total may be wider than the header. So may a payment whose cells have shifted, and that is refused. */
function isPaid(row: SheetRow, paid: readonly Selection[]): boolean {
  return paid.every(({ column, values }) => {
    const candidates = row.candidates(column)
    if (candidates && !candidates.some((cell) => values.has(plainValue(cell)))) return false
    if (values.has(plainValue(row.cell(column)))) return true
    if (candidates) throw new RangeError(TOO_MANY_CELLS)
    return false
  })
}

const AMOUNT = /^\d+[.,]0+$|^\d{1,3}([.,\s'’]\d{3})+([.,]0+)?$/
const REWRITINGS = [
  { kind: LONG_NUMBER, sign: ROUNDED, cause: IS_ROUNDED },
  { kind: /^[\d.,\s'’]+$/, sign: AMOUNT, cause: 'is written as an amount, as when a spreadsheet has formatted it' },
]
/** Fewer such ids, among others, may be chance. */
const ENOUGH_SIGNS = 3

/** A spreadsheet rewrites all the numbers of a column, and each would then pass for somebody else's payment. */
export function refuseRewrittenIds(file: string, column: string, statement: Statement): void {
  for (const { kind, sign, cause } of REWRITINGS) {
    const problems: string[] = []
    let suspects = 0
    for (const { line, match } of statement.paidLines((result) => result === 'not-ours')) {
      if (sign.test(match) && suspects++ < MOST_PROBLEMS_SHOWN)
        problems.push(`${file}, line ${line}: The ${column} ${match} ${cause}. ${KEEP_AS_TEXT}`)
    }
    if (suspects === 0) continue
    let [ofKind, all] = [0, 0]
    for (const { match } of statement.paidLines()) {
      if (kind.test(match)) ofKind++
      if (match) all++
    }
    if (suspects === ofKind && suspects >= Math.min(all, ENOUGH_SIGNS)) throw fileError(problems, suspects)
  }
}
