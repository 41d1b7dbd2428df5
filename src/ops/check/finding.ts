import type { Reply } from './target.js'

export type Result = 'holds' | 'fault' | 'could-not-tell' | 'skipped'

export interface Judgement {
  readonly result: Result
  readonly explanation: string
  /** For a fault: what it would cost. */
  readonly cost?: string
}

export interface Finding extends Judgement {
  readonly check: string
  readonly sent: string
  readonly received: readonly string[]
}

export const holds = (explanation: string): Judgement => ({ result: 'holds', explanation })
export const fault = (explanation: string, cost: string): Judgement => ({ result: 'fault', explanation, cost })
export const unsure = (explanation: string): Judgement => ({ result: 'could-not-tell', explanation })

/** Equal replies are counted rather than repeated. */
export function finding(check: string, sent: string, replies: readonly Reply[], judgement: Judgement): Finding {
  const counts = new Map<string, number>()
  for (const { status, body } of replies) {
    const text = body.replace(/\s+/g, ' ').trim()
    const line = `${status || 'no response:'} ${text.length > 200 ? `${text.slice(0, 200)}…` : text}`
    counts.set(line, (counts.get(line) ?? 0) + 1)
  }
  return {
    check,
    ...judgement,
    sent,
    received: Array.from(counts, ([line, count]) => (count > 1 ? `${count} × ${line}` : line)),
  }
}
