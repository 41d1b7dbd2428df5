/**
 * What a command says to its user: text that is safe to print, tables, a question, and progress. The last two go to
 * standard error.
 */

import { createInterface } from 'node:readline'

/** Control characters and direction marks become their JSON escapes, so callers' text cannot drive a terminal. */
export function printable(text: string): string {
  const escaped = (character: string): string => `\\u${character.charCodeAt(0).toString(16).padStart(4, '0')}`
  return text.replace(/[\p{Cc}\p{Bidi_Control}\u2028\u2029]/gu, escaped)
}

/** Reads back as the same value. */
export function printableJson(value: unknown, indent?: number): string {
  return JSON.stringify(value, null, indent).split('\n').map(printable).join('\n')
}

/** Columns, as wide as their widest cell. */
export function table(rows: readonly (readonly string[])[]): string {
  const cells = rows.map((row) => row.map(printable))
  const widths = (cells[0] ?? []).map((_, column) =>
    cells.reduce((widest, row) => Math.max(widest, row[column]?.length ?? 0), 0),
  )
  return cells
    .map((row) =>
      row
        .map((cell, column) => cell.padEnd(widths[column] ?? 0))
        .join('  ')
        .trimEnd(),
    )
    .join('\n')
}

const ON_A_TERMINAL_MS = 100
const IN_A_LOG_MS = 2000

/** Throws unless the user agrees. Piped input is no agreement, because nobody has read the plan. */
export async function confirm(question: string, isAgreed: boolean | undefined): Promise<void> {
  if (isAgreed) return
  if (!process.stdin.isTTY) {
    throw new Error('Nothing was changed, because there is no terminal to ask on. Add --yes to go ahead.')
  }
  process.stderr.write(`${question} [y/N] `)
  const lines = createInterface({ input: process.stdin, terminal: false })
  const { value: answer = '' } = await lines[Symbol.asyncIterator]().next()
  lines.close()
  if (!/^y(es)?$/i.test(answer.trim())) throw new Error('Nothing was changed.')
}

/** One line that rewrites itself on a terminal, and a line every few seconds in a log. */
export class Progress {
  private shownAt = performance.now()
  private unshown: string | undefined

  show(text: string): void {
    this.unshown = text
    if (performance.now() - this.shownAt >= (process.stderr.isTTY ? ON_A_TERMINAL_MS : IN_A_LOG_MS)) this.write(text)
  }

  end(): void {
    if (process.stderr.isTTY) process.stderr.write('\r\x1b[K')
    else if (this.unshown) this.write(this.unshown)
  }

  private write(text: string): void {
    process.stderr.write(process.stderr.isTTY ? `\r${text}\x1b[K` : `${text}\n`)
    this.shownAt = performance.now()
    this.unshown = undefined
  }
}

/** `1 key`, `10,000 keys`. */
export function counted(count: number, noun = 'key'): string {
  return `${count.toLocaleString('en')} ${noun}${count === 1 ? '' : 's'}`
}
