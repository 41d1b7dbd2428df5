/** Finds keys by an id that a provider knows: an operation id, a step's id or a reference. */
import { current } from '../model/claims.js'
import type { KeyRecord } from '../model/record.js'
import type { Service } from './claiming/service.js'
import { callableTenant } from './claiming/tenant-names.js'
import { canonicalId, lookupOfId } from './storage/filing.js'
import { isNoteTenant } from './storage/notes.js'
import type { Records } from './storage/records.js'
import { type KeyId, nameOf, type Row, type RowQuery } from './storage/store.js'
import { idsOf, plainId, type UsedId } from './trail.js'

/** The key that used an id. */
export interface FoundKey extends KeyId {
  /** Undefined for an operation id, and for a reference that several steps of the key share. */
  readonly step: string | undefined
}

/** A key that has a text among its ids. */
export interface Match {
  readonly record: KeyRecord
  readonly ids: readonly UsedId[]
  readonly likeness: Likeness
}

/** A provider may tell its ids apart by their case. So a reference that is spelt the same outranks one that is alike. */
export const LIKENESS = { none: 0, alike: 1, same: 2 } as const
export type Likeness = (typeof LIKENESS)[keyof typeof LIKENESS]

/** The keys that are not filed yet are among these. */
export const RUNNING: Omit<RowQuery, 'limit'> = { open: true, untallied: true }

const MAYBE_OPERATION_ID = /^[\da-f]{32}$/

/** Undefined unless this service has a key with the id. Rejects if several have it. */
export async function findKey(records: Records, service: Service, id: string): Promise<FoundKey | undefined> {
  if (typeof id !== 'string') throw new TypeError("find needs an operation id, a step's id or a reference, as a string")
  const [match, ...others] = await matchesFor(records, id, (record) => service.owns(record))
  if (!match) return undefined
  if (others.length > 0) {
    throw new Error(
      `${others.length + 1} keys have this reference, so find cannot say which is meant. Find the key by its step's id, or record a reference that only one payment has`,
    )
  }
  const { tenant, key, rules } = match.record
  const [step, ...otherSteps] = new Set(match.ids.map((used) => used.step))
  return { tenant: callableTenant(tenant, rules?.naming ?? ''), key, step: otherSteps.length === 0 ? step : undefined }
}

/** Every key that has the id, in any state. It rejects if there is none, and a record that might have it is damaged. */
export async function matchesFor(
  records: Records,
  text: string,
  isWanted: (record: KeyRecord) => boolean = () => true,
): Promise<Match[]> {
  const matches = new Map<string, Match>()
  const failures: unknown[] = []
  async function search(query: Omit<RowQuery, 'limit'>, onDamage: OnDamage): Promise<void> {
    for await (const page of recordsIn(records, query, onDamage)) {
      for (const record of page.filter(isWanted)) {
        const match = matchIn(record, idsOf(record), text)
        if (match) matches.set(nameOf(record), match)
      }
    }
  }
  const searchFiled = (): Promise<void> => search({ lookup: lookupOfId(text) }, (_row, error) => failures.push(error))

  await searchFiled()
  if (matches.size === 0 && MAYBE_OPERATION_ID.test(plainId(text))) {
    await search(RUNNING, () => {})
    // A key that has left its first run meanwhile is filed by now, and stays so.
    if (matches.size === 0) await searchFiled()
  }
  if (matches.size === 0 && failures.length > 0) throw failures[0]
  const best = [...matches.values()].filter(({ likeness }) => likeness === LIKENESS.same)
  return best.length > 0 ? best : [...matches.values()]
}

/** `ids` are the record's. A step's own id or reference says more than the id of its operation. */
export function matchIn(record: KeyRecord, ids: readonly UsedId[], text: string): Match | undefined {
  const canonical = canonicalId(text)
  const likenessTo = ({ id, reference }: UsedId): Likeness =>
    id === canonical ? LIKENESS.same : reference ? likenessOf(reference, text) : LIKENESS.none
  const likenesses = ids.map(likenessTo)
  const likeness = Math.max(...likenesses) as Likeness
  if (likeness === LIKENESS.none) return undefined
  const best = ids.filter((_, at) => likenesses[at] === likeness)
  const steps = best.filter(({ step }) => step !== undefined)
  return { record, ids: steps.length > 0 ? steps : best, likeness }
}

/** Hyphens may be left out, but not moved: `1-23` is not `12-3`. */
function likenessOf(reference: string, text: string): Likeness {
  const [one, other] = [reference.trim(), text.trim()]
  if (one === other && one !== '') return LIKENESS.same
  if (plainId(one) !== plainId(other) || plainId(one) === '') return LIKENESS.none
  const isAlike = !one.includes('-') || !other.includes('-') || one.toLowerCase() === other.toLowerCase()
  return isAlike ? LIKENESS.alike : LIKENESS.none
}

export type OnDamage = (row: Row, error: unknown) => void

/** The keys of a listing as they count now, a page at a time. */
export async function* recordsIn(
  records: Records,
  query: Omit<RowQuery, 'limit'>,
  onDamage: OnDamage,
  limit?: number,
): AsyncGenerator<KeyRecord[]> {
  for await (const { now, rows } of records.pages(query, limit)) {
    yield rows.flatMap((row) => {
      if (isNoteTenant(row.tenant) || (!row.open && row.expiresAt <= now)) return []
      try {
        return current({ now, record: records.decode(row) }) ?? []
      } catch (error) {
        onDamage(row, error)
        return []
      }
    })
  }
}
