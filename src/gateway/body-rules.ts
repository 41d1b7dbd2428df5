/** A route's `classify`: rules that find the outcome in the body of the upstream's response. */
import { checkJson } from '../fingerprint/canonical.js'
import { findSource, textOf } from '../fingerprint/json-text.js'
import { atOnce, inTurns, type Paced } from '../fingerprint/paced.js'
import { codingsIn, decode } from '../http/codings.js'
import type { Guard } from '../http/guard.js'
import { SMALL_BYTES } from '../http/memory/collector.js'
import type { Classify } from '../http/policy.js'
import { outcomeOfStatus, type Profile } from '../http/profiles.js'
import type { Outcome } from '../model/record.js'

export interface BodyRule {
  readonly pointer: string
  /** As text, so that `704` is `"704"`, and no number is rounded. */
  readonly equals: readonly string[]
  readonly outcome: Outcome
}

export function classifierOf(rules: readonly BodyRule[], limits: Guard['limits'], profileOf: () => Profile): Classify {
  const mayHold = rules.some(({ outcome }) => outcome === 'unknown')
  return async ({ status, headers, body }) => {
    if (body.length === 0) return undefined
    const { responseBytes, jsonDepth } = limits
    // Only the start of a larger body is here.
    const isWhole = body.length <= responseBytes
    const decoded = isWhole && (await decode(body, codingsIn(headers['content-encoding']), responseBytes))
    if (decoded instanceof Uint8Array) {
      const matching = firstMatch(rules, decoded, jsonDepth)
      const outcome = decoded.length <= SMALL_BYTES ? atOnce(matching) : await inTurns(matching)
      if (outcome !== 'unreadable') return outcome
    }
    // Any rule might have matched, so only a success that none of them could hold is left to its status.
    const isSafe = status < 400 && !mayHold && outcomeOfStatus(profileOf(), status) === 'executed'
    return isSafe ? undefined : 'unknown'
  }
}

function* firstMatch(
  rules: readonly BodyRule[],
  body: Uint8Array,
  maxDepth: number,
): Paced<Outcome | 'unreadable' | undefined> {
  const json = textOf(body) ?? ''
  if (!(yield* checkJson(json, maxDepth))) return 'unreadable'
  for (const { pointer, equals, outcome } of rules) {
    const source = yield* findSource(json, pointer)
    if (source !== undefined && equals.includes(source.startsWith('"') ? JSON.parse(source) : source)) return outcome
  }
  return undefined
}
