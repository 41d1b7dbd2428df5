import type { Call } from './book.js'

const COLUMNS: Record<string, (call: Call) => string> = {
  Transaction: (call) => call.id,
  Received: (call) => new Date(call.received_at / 1000).toISOString(),
  Order: (call) => call.operation_id,
  Kind: (call) => call.kind,
  Status: (call) => (call.paid ? 'paid' : 'unpaid'),
  Amount: (call) => `${call.amount}`,
}

/** The book as CSV, with a title and a total, as providers write it. Each call is a line, so a second payment shows. */
export function statementOf(calls: readonly Call[]): string {
  const total = calls.reduce((sum, { paid, amount }) => sum + (paid ? amount : 0), 0)
  const rows = [
    ['Sandbox provider: statement'],
    Object.keys(COLUMNS),
    ...calls.map((call) => Object.values(COLUMNS).map((read) => read(call))),
    ['Total paid', `${total}`],
  ]
  return rows.map((cells) => `${cells.map(cellOf).join(',')}\r\n`).join('')
}

/** An order's id is its sender's text, so a spreadsheet must not take it for a formula. */
function cellOf(text: string): string {
  return `"${text.replace(/^(?=[\s=+@'-])/, "'").replaceAll('"', '""')}"`
}
