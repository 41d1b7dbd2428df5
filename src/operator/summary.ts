import { nameOf } from '../core/storage/store.js'
import type { KeyFilter, KeyPage, Keys } from '../keys/keys.js'

export interface Summary {
  readonly unknown: number
  /** Of the oldest unknown key, since its claim. */
  readonly oldestMs: number
  readonly ages: readonly { readonly label: string; readonly count: number }[]
  readonly unreadable: number
}

const MINUTE = 60_000
const AGES: readonly (readonly [label: string, belowMs: number])[] = [
  ['< 10 min', 10 * MINUTE],
  ['10–60 min', 60 * MINUTE],
  ['1–6 h', 360 * MINUTE],
  ['6–24 h', 1440 * MINUTE],
  ['1–7 d', 10_080 * MINUTE],
  ['> 7 d', Infinity],
]

/** The pages of a listing, up to `filter.limit` keys. A store may give a key again on the next page; this does not. */
export async function* pagesOf(keys: Keys, { limit = Infinity, ...filter }: KeyFilter): AsyncGenerator<KeyPage> {
  let { after } = filter
  let previous = new Set<string>()
  for (let left = limit; left > 0; ) {
    const page = await keys.list({ ...filter, after, limit: Math.min(left, 2000) })
    const fresh = page.keys.filter((key) => !previous.has(nameOf(key)))
    yield { ...page, keys: fresh }
    if (page.next === undefined) return
    previous = new Set(page.keys.map(nameOf))
    left -= fresh.length
    after = page.next
  }
}

export async function summarize(keys: Keys): Promise<Summary> {
  const ages = AGES.map(([label]) => ({ label, count: 0 }))
  let [unknown, oldestMs, unreadable] = [0, 0, 0]
  for await (const page of pagesOf(keys, { state: 'unknown' })) {
    unknown += page.keys.length
    unreadable += page.unreadable.length
    for (const { claimedAt } of page.keys) {
      const age = page.now - claimedAt
      const bucket = ages[AGES.findIndex(([, belowMs]) => age < belowMs)]
      if (bucket) bucket.count++
      oldestMs = Math.max(oldestMs, age)
    }
  }
  return { unknown, oldestMs, ages, unreadable }
}
