import type { KeyInfo } from '../core/key-info.js'
import type { KeyFilter, Keys } from '../core/keys.js'
import type { KeyId } from '../core/store.js'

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

/** Every key that matches, a page at a time. */
export async function* everyKey(
  keys: Keys,
  filter: KeyFilter,
  onUnreadable: (id: KeyId) => void,
): AsyncGenerator<{ key: KeyInfo; now: number }> {
  let { after } = filter
  do {
    const page = await keys.list({ ...filter, after, limit: 2000 })
    page.unreadable.forEach(onUnreadable)
    for (const key of page.keys) yield { key, now: page.now }
    after = page.next
  } while (after !== undefined)
}

export async function summarize(keys: Keys): Promise<Summary> {
  const ages = AGES.map(([label]) => ({ label, count: 0 }))
  let [unknown, oldestMs, unreadable] = [0, 0, 0]
  for await (const { key, now } of everyKey(keys, { state: 'unknown' }, () => unreadable++)) {
    const age = now - key.claimedAt
    const bucket = ages[AGES.findIndex(([, belowMs]) => age < belowMs)]
    if (bucket) bucket.count++
    oldestMs = Math.max(oldestMs, age)
    unknown++
  }
  return { unknown, oldestMs, ages, unreadable }
}
