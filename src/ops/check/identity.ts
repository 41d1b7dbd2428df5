import { leavesOf } from './bodies.js'
import type { Reply } from './target.js'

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
