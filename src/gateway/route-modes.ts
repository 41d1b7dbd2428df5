import { type Mode, stricterOf } from '../http/policy.js'
import { type Matcher, matcherFor, readingsOf, segmentsOf } from './paths.js'
import type { Settings } from './settings.js'

interface Entry {
  readonly method: string
  /** Undefined for a route that is only listed as one that needs a key. */
  readonly mode: Mode | undefined
  readonly segments: readonly string[]
  readonly matches: Matcher
}

/** The mode of each request's route, before its tenant is known. */
export class RouteModes {
  private readonly usual: Mode
  private readonly entries: readonly Entry[]

  constructor({ mode, exemptRoutes, routeModes, routes }: Settings) {
    this.usual = mode
    const given = [...exemptRoutes.map((route) => ({ route, mode: 'exempt' as const })), ...routeModes, ...routes]
    const entries = given.map(({ route: { method, path }, mode }) => ({
      method,
      mode,
      segments: segmentsOf(path),
      matches: matcherFor(path),
    }))
    this.entries = entries.some((entry) => entry.mode) ? entries : []
  }

  /**
   * The strictest under every reading of the method, the path and the patterns. Otherwise `/search/../pay` would be as
   * exempt as `/search/*` is, and `/orders.pay` as exempt as `/orders`.
   */
  of(methods: readonly string[], url: string): Mode {
    if (this.entries.length === 0) return this.usual
    const readings = readingsOf(url)
    const modesOf = (method: string, reading: readonly string[]): Mode[] =>
      [true, false].map((isLenient) =>
        this.modeAmong(this.entries.filter((entry) => entry.method === method && entry.matches(reading, isLenient))),
      )
    return methods.flatMap((method) => readings.flatMap((reading) => modesOf(method, reading))).reduce(stricterOf)
  }

  /** The order of the settings decides nothing. */
  private modeAmong(matching: readonly Entry[]): Mode {
    const standing = matching.filter((wide) => !matching.some((narrow) => overrules(narrow, wide)))
    const modes = standing.flatMap(({ mode }) => mode ?? [])
    return modes.length > 0 ? modes.reduce(stricterOf) : this.usual
  }
}

/** A route that needs a key is not made exempt by a wider pattern, but takes any other mode from it. */
function overrules(narrow: Entry, wide: Entry): boolean {
  if (narrow.mode === undefined && wide.mode !== 'exempt') return false
  return wide.matches(narrow.segments, false) && !narrow.matches(wide.segments, false)
}
