/** A fingerprint cannot be rewritten, so a retry is hashed as its record was. The records of 0.1.0 have no rules. */
import { Ignored, stepsOf } from '../fingerprint/ignored.js'
import type { Rules } from '../model/record.js'

/**
 * The fields that a stored fingerprint may have left out. Version 0.1.0 did not store them, and took `*` for a name, so
 * for its records the likely lists are tried: today's, today's before its last entries were added, and none.
 */
export function ignoredUnder(rules: Rules | undefined, today: readonly string[]): Ignored[] {
  if (rules) return [new Ignored(rules.ignore.map(stepsOf))]
  const paths = today.map(stepsOf).filter((steps) => !steps.includes('*'))
  const lengths = new Set([paths.length, paths.length - 1, paths.length - 2, 0].filter((length) => length >= 0))
  return [...lengths].map((length) => new Ignored(paths.slice(0, length)))
}

/** Version 0.1.0 hashed a compressed body as it was sent. */
export function bodyUnder<Body>(rules: Rules | undefined, sent: Body, decoded: Body): Body {
  return rules ? decoded : sent
}
