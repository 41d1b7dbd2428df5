import type { Outcome } from './audit.js'

export interface Row extends Outcome {
  readonly title: string
}

const count = (name: string) => (row: Row) => row.counts[name] ?? 0
const cases = (name: string) => (row: Row) => row.problems[name]?.length ?? 0
const sum = (numbers: readonly number[]): number => numbers.reduce((total, number) => total + number, 0)

/** Each column adds up these figures of a row. */
const COLUMNS: Record<string, ((row: Row) => number)[]> = {
  Operations: [count('operations')],
  'With steps': [count('with steps')],
  'With a wait': [count('with a wait')],
  Cancelled: [count('cancelled')],
  Kills: [count('kills')],
  Freezes: [count('freezes')],
  'Store kills or failovers': [count('store kills'), count('failovers')],
  'Paid twice': [cases('paidTwice'), cases('paidTwiceBeforeAcceptance')],
  'Answers lost or changed': [cases('wrongAnswer'), cases('changedAnswer')],
}

/** The table of docs/guarantee.md, with its totals. */
export function tableOf(rows: readonly Row[]): string {
  const line = (cells: readonly string[]): string => `| ${cells.join(' | ')} |`
  const figuresOf = (some: readonly Row[]): string[] =>
    Object.values(COLUMNS).map((parts) => sum(parts.flatMap((part) => some.map(part))).toLocaleString('en-US'))
  return [
    line(['Keys in', ...Object.keys(COLUMNS)]),
    `|---|${'--:|'.repeat(Object.keys(COLUMNS).length)}`,
    ...rows.map((row) => line([row.title, ...figuresOf([row])])),
    line(['In all', ...figuresOf(rows)]),
  ].join('\n')
}
