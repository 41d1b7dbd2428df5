/** The report's counts, in words. */
import type { ReportCounts } from '../../../keys/report.js'

export type CountName = keyof ReportCounts

export const COUNTS: Record<CountName, { readonly title: string; readonly meaning: string }> = {
  requests: { title: 'Requests', meaning: 'All that came in observe or optional mode.' },
  ranTwice: { title: 'Ran twice', meaning: 'Duplicates that enforce would have stopped.' },
  noKey: { title: 'No key', meaning: 'Requests that came without one.' },
  badKey: { title: 'Bad key', meaning: 'The key was not well formed.' },
  reusedKey: { title: 'Reused key', meaning: 'The key had come with another request.' },
  noTenant: { title: 'No tenant', meaning: 'The request named no tenant.' },
  tooLarge: { title: 'Too large', meaning: 'The body was too large or too deep to compare.' },
  unrecorded: { title: 'Unrecorded', meaning: 'It ran, but its key could not be stored.' },
  refused: { title: 'Refused', meaning: 'Of these faults, those that were not let through.' },
}

export const MAIN_FAULTS: readonly CountName[] = ['ranTwice', 'noKey', 'badKey', 'reusedKey']

/** The rare counts are shown only when they count something. */
export function rareCountsIn(totals: ReportCounts): CountName[] {
  const names = Object.keys(COUNTS) as CountName[]
  return names.filter((name) => name !== 'requests' && !MAIN_FAULTS.includes(name) && totals[name] > 0)
}
