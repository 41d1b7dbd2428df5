import { checkOptionNames } from '../../engine/options.js'
import type { Records } from '../../engine/storage/records.js'
import type { KeyId } from '../../engine/storage/store.js'
import {
  type Bounds,
  COUNT_NAMES,
  type Contents,
  type CountName,
  DAY,
  DAYS_KEPT,
  type Line,
  type ListedKey,
  OTHERS,
  SHEETS_A_DAY,
  Sheet,
  type Subject,
  sheetId,
  sheetOf,
} from '../../http/report/sheet.js'

export interface ReportFilter {
  /** Whole days in UTC, today included. From 1 to 30. Default 7. */
  readonly days?: number | undefined
  readonly tenant?: string | undefined
}

export type ReportCounts = Readonly<Record<CountName, number>>

export interface ReportRow extends Subject, ReportCounts {
  /** It sums rows that found no room. Its route is `*`, and its tenant too if it sums several tenants. */
  readonly isOthers: boolean
  readonly lastSeen: Readonly<Partial<Record<CountName, string>>>
}

export interface ReportKey extends Subject {
  readonly key: string
  /** Its record, as `keys.get` takes it. Null if version 0.2.0 listed the key. */
  readonly storedAs: KeyId | null
  readonly finding: 'ranTwice' | 'reusedKey'
  /** Every run of the request that ran twice, or every request that came with the reused key. The first counts too. */
  readonly times: number
  readonly lastSeen: string
}

/** Who is not ready for `enforce`. Times are ISO 8601, on the store's clock. */
export interface Report {
  readonly now: string
  readonly since: string
  /** False if some rows were folded together. The totals are true all the same, but a row's counts may be too low. */
  readonly isWhole: boolean
  readonly totals: ReportCounts
  /** The worst come first. */
  readonly rows: readonly ReportRow[]
  /** The latest come first. */
  readonly keys: readonly ReportKey[]
}

const BOUNDS: Bounds = { lines: 4999, linesOfATenant: 500, keys: 1000, keysOfATenant: 1000 }

/** Reads at most 16 notes for each day, and no key. */
export async function readReport(records: Records, filter: ReportFilter = {}): Promise<Report> {
  checkOptionNames('report', filter, ['days', 'tenant'])
  const { days = 7, tenant } = filter
  if (!Number.isInteger(days) || days < 1 || days > DAYS_KEPT) {
    throw new RangeError(`days is ${days}: write a whole number from 1 to ${DAYS_KEPT}`)
  }
  const { now } = await records.readNote(sheetId(0, 0))
  const today = Math.floor(now / DAY)
  const firstDay = today - days + 1
  const numbers = tenant === undefined ? [...Array(SHEETS_A_DAY).keys()] : [sheetOf(tenant)]
  const isWanted = (subject: Subject): boolean => tenant === undefined || subject.tenant === tenant

  const sum = new Sheet(BOUNDS)
  let isWhole = true
  for (let day = firstDay; day <= today; day++) {
    const notes = await Promise.all(numbers.map((number) => records.readNote<Contents>(sheetId(day, number))))
    for (const { value: { lines = [], keys = [] } = {} } of notes) {
      isWhole &&= !lines.some((line) => line.isOthers && (line.tenant === '*' || isWanted(line)))
      sum.add({ lines: lines.filter(isWanted), keys: keys.filter(isWanted) })
    }
  }

  const { lines, keys } = sum.contents()
  return {
    now: iso(now),
    since: iso(firstDay * DAY),
    isWhole: isWhole && !lines.some((line) => line.isOthers),
    totals: countsOf((name) => lines.reduce((total, { counts }) => total + (counts[name] ?? 0), 0)),
    rows: lines.map(rowOf),
    keys: keys.map((listed) => reportKeyOf(listed, keys)),
  }
}

/** Takes a tenant's name and keys out of the report. Its counts stay in the totals. */
export async function eraseFromReport(records: Records, tenant: string): Promise<void> {
  const { now } = await records.readNote(sheetId(0, 0))
  const today = Math.floor(now / DAY)
  const isTheirs = (subject: Subject): boolean => subject.tenant === tenant
  for (let day = today - DAYS_KEPT; day <= today; day++) {
    const id = sheetId(day, sheetOf(tenant))
    let seen = await records.readNote<Contents>(id)
    while (seen.value && [...seen.value.lines, ...seen.value.keys].some(isTheirs)) {
      const lines = seen.value.lines.map((line) => (isTheirs(line) ? { ...line, ...OTHERS } : line))
      const erased = { ...seen.value, lines, keys: seen.value.keys.filter((listed) => !isTheirs(listed)) }
      seen = await records.writeNote(id, erased, (day + DAYS_KEPT + 1) * DAY - now, seen.revision)
    }
  }
}

/** A sheet counts faults, and a key's first request has none. */
function reportKeyOf(listed: ListedKey, all: readonly ListedKey[]): ReportKey {
  const isSameKey = ({ key, tenant, service }: ListedKey): boolean =>
    key === listed.key && tenant === listed.tenant && service === listed.service
  const counted = listed.finding === 'reusedKey' ? all.filter(isSameKey) : [listed]
  const times = counted.reduce((sum, each) => sum + each.times, 1)
  return { ...listed, storedAs: listed.storedAs ?? null, times, lastSeen: iso(listed.lastSeen) }
}

function rowOf({ service, tenant, route, isOthers, counts, lastSeen }: Line): ReportRow {
  return {
    service,
    tenant,
    route,
    isOthers: isOthers ?? false,
    ...countsOf((name) => counts[name] ?? 0),
    lastSeen: Object.fromEntries(Object.entries(lastSeen).map(([name, time]) => [name, iso(time)])),
  }
}

function countsOf(count: (name: CountName) => number): ReportCounts {
  return Object.fromEntries(COUNT_NAMES.map((name) => [name, count(name)])) as ReportCounts
}

function iso(time: number): string {
  return new Date(time).toISOString()
}
