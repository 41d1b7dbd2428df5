/** What a long command says to its user while it works: a question, and its progress. Both go to standard error. */
import { createInterface } from 'node:readline'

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
