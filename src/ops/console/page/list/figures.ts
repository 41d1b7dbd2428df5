/** The figures above the list. Keys come and go between the count and the listing, and where they differ the rows win. */
import type { Summary } from '../../summary.js'
import { type Filter, isNarrowed } from './filter.js'
import type { Found } from './find.js'

export interface Figures {
  readonly unknown: Group
  readonly paused: Group
  readonly ages: Summary['ages']
  readonly contradicted: { readonly count: number; readonly isWhole: boolean }
}

interface Group {
  readonly count: number
  readonly oldestMs: number
}

export function figuresOf(summary: Summary, contradicted: Found, filter: Filter, rows: Found): Figures {
  const isWholeOf = (state: Filter['state']): boolean =>
    filter.state === state && !isNarrowed(filter) && rows.isWhole && rows.unreadable.length === 0

  /** The ages of the rows in this state, if they show that its count is out of date. */
  function betterAges(state: 'unknown' | 'paused', count: number): number[] | undefined {
    const ages = rows.keys.filter((key) => key.state === state).map((key) => rows.now - Date.parse(key.claimedAt))
    return isWholeOf(state) || ages.length > count ? ages : undefined
  }

  const { retry, background } = summary.paused
  const paused = { count: retry.count + background.count, oldestMs: Math.max(retry.oldestMs, background.oldestMs) }
  const unknownAges = betterAges('unknown', summary.unknown)
  const pausedAges = betterAges('paused', paused.count)
  const contradictedRows = rows.keys.filter((key) => key.contradicted).length
  return {
    unknown: unknownAges ? groupOf(unknownAges) : { count: summary.unknown, oldestMs: summary.oldestMs },
    paused: pausedAges ? groupOf(pausedAges) : paused,
    ages: unknownAges ? recounted(summary.ages, unknownAges) : summary.ages,
    contradicted: isWholeOf('contradicted')
      ? { count: contradictedRows, isWhole: true }
      : { count: Math.max(contradictedRows, contradicted.keys.length), isWhole: contradicted.isWhole },
  }
}

function groupOf(agesMs: readonly number[]): Group {
  return { count: agesMs.length, oldestMs: Math.max(0, ...agesMs) }
}

function recounted(bands: Summary['ages'], agesMs: readonly number[]): Summary['ages'] {
  const bandOf = (age: number): unknown => bands.findLast(({ fromMs }) => fromMs <= Math.max(0, age))
  return bands.map((band) => ({ ...band, count: agesMs.filter((age) => bandOf(age) === band).length }))
}
