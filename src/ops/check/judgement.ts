/** What the check makes of an endpoint's replies: whether two are of one run, and what it reports. */

import { leavesOf } from './bodies.js'
import type { Reply } from './target.js'

export type Result = 'holds' | 'fault' | 'could-not-tell' | 'skipped'

export interface Judgement {
  readonly result: Result
  readonly explanation: string
  /** For a fault: what it would cost. */
  readonly cost?: string
}

export interface CheckFinding extends Judgement {
  readonly check: string
  readonly sent: string
  readonly received: readonly string[]
}

export const holds = (explanation: string): Judgement => ({ result: 'holds', explanation })
export const fault = (explanation: string, cost: string): Judgement => ({ result: 'fault', explanation, cost })
export const unsure = (explanation: string): Judgement => ({ result: 'could-not-tell', explanation })

/** Equal replies are counted rather than repeated. */
export function finding(check: string, sent: string, replies: readonly Reply[], judgement: Judgement): CheckFinding {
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

type Likeness = 'same-run' | 'another-run' | 'cannot-tell'

export interface Identity {
  /** The parts of a response that tell one run from another. Empty if none does. */
  readonly fields: readonly string[]
  compare(a: Reply, b: Reply): Likeness
}

/** They may change on every response, a replay too. */
const VOLATILE_NAME = /request|trace|correlation|nonce|time|date|elapsed|duration|took|now|created|updated|_at$|\/ts$/i
const TIME = /^"?(\d{4}-\d\d-\d\d[T ]|1\d{9}(\d{3})?(\.\d+)?"?$)/

export function valuesOf({ body, headers }: Reply): Map<string, string> {
  const values = leavesOf(body)
  if (headers.location) values.set('Location', headers.location)
  return values
}

/** Learns from two runs, under two keys, what tells runs apart. */
export function identityOf(
  first: Reply,
  second: Reply,
  keys: readonly string[],
  pointer: string | undefined,
): Identity {
  const [a, b] = [valuesOf(first), valuesOf(second)]
  const differing = [...a].filter(
    ([field, value]) => b.has(field) && b.get(field) !== value && !keys.some((key) => value.includes(key)),
  )
  const named = differing.find(([field]) => (pointer ? field === pointer : /^(\/data)?\/id$/.test(field)))
  const others = pointer ? [] : differing.filter(([field, value]) => !VOLATILE_NAME.test(field) && !TIME.test(value))
  const fields = (named ? [named] : others).map(([field]) => field)
  return {
    fields,
    compare(one, other) {
      const [x, y] = [valuesOf(one), valuesOf(other)]
      if (fields.length === 0 || !fields.every((field) => x.has(field) && y.has(field))) return 'cannot-tell'
      const equal = fields.filter((field) => x.get(field) === y.get(field)).length
      return equal === fields.length ? 'same-run' : equal === 0 ? 'another-run' : 'cannot-tell'
    },
  }
}
