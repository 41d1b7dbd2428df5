/** The report's counts, as they are kept in memory and in notes. Each day has a fixed number of sheets of bounded size. */
import { crc32 } from 'node:zlib'
import type { Finding } from '../../engine/events.js'
import { noteTenant } from '../../engine/storage/notes.js'
import type { KeyId } from '../../engine/storage/store.js'

export const DAY = 86_400_000
export const DAYS_KEPT = 30
export const SHEETS_A_DAY = 16

export const COUNT_NAMES = [
  'requests',
  'noKey',
  'badKey',
  'reusedKey',
  'ranTwice',
  'noTenant',
  'tooLarge',
  'unrecorded',
  'refused',
] as const satisfies readonly (Finding | 'requests' | 'refused')[]

export type CountName = (typeof COUNT_NAMES)[number]
type ByCount = Partial<Record<CountName, number>>

export interface Subject {
  readonly service: string
  /** Null for requests that had none. */
  readonly tenant: string | null
  readonly route: string
}

export interface Line extends Subject {
  /** It sums lines that found no room. Its route is `*`, and its tenant too if it sums several tenants. */
  readonly isOthers?: true
  readonly counts: ByCount
  readonly lastSeen: ByCount
}

export interface ListedKey extends Subject {
  readonly key: string
  /** Its record's name, which differs under a naming, and for a request that reused the key. Version 0.2.0 has none. */
  readonly storedAs?: KeyId
  readonly finding: 'ranTwice' | 'reusedKey'
  /** How many requests had this fault. */
  readonly times: number
  readonly lastSeen: number
}

export interface Contents {
  readonly lines: readonly Line[]
  readonly keys: readonly ListedKey[]
}

export interface Bounds {
  readonly lines: number
  readonly linesOfATenant: number
  readonly keys: number
  readonly keysOfATenant: number
}

const SHEET_BOUNDS: Bounds = { lines: 250, linesOfATenant: 50, keys: 200, keysOfATenant: 100 }

/** The line that sums the tenants which are not listed. */
export const OTHERS = { service: '*', tenant: '*', route: '*', isOthers: true } as const

/** All of a tenant's lines are on one sheet. */
export function sheetOf(tenant: string | null): number {
  return crc32(tenant ?? '') % SHEETS_A_DAY
}

/** `day` counts from 1970, in UTC. */
export function sheetId(day: number, sheet: number): KeyId {
  return { tenant: noteTenant('report'), key: `${day} ${sheet}` }
}

/** Sums lines and keys. Past its bounds it folds the least telling lines together, so that the totals stay true. */
export class Sheet {
  private readonly lines = new Map<string, Line>()
  private readonly keys = new Map<string, ListedKey>()

  constructor(private readonly bounds: Bounds = SHEET_BOUNDS) {}

  count(subject: Subject, name: CountName, at: number): void {
    const { counts, lastSeen } = this.lineFor(subject)
    counts[name] = (counts[name] ?? 0) + 1
    lastSeen[name] = at
    // Trimming sorts, so it waits until there is much to trim.
    if (this.lines.size > 2 * this.bounds.lines) this.trimLines()
  }

  list(listed: ListedKey): void {
    const { service, tenant, route, key, finding, storedAs } = listed
    const name = JSON.stringify([service, tenant, route, key, finding, storedAs])
    const { times = 0, lastSeen = listed.lastSeen } = this.keys.get(name) ?? {}
    this.keys.set(name, { ...listed, times: times + listed.times, lastSeen: Math.max(lastSeen, listed.lastSeen) })
    if (this.keys.size > 2 * this.bounds.keys) this.trimKeys()
  }

  /** `shiftMs` is added to their times. */
  add({ lines, keys }: Contents, shiftMs = 0): void {
    for (const line of lines) this.addLine(line, line, shiftMs)
    for (const listed of keys) this.list({ ...listed, lastSeen: Math.round(listed.lastSeen + shiftMs) })
    if (this.lines.size > 2 * this.bounds.lines) this.trimLines()
  }

  /** The worst lines come first, and the latest keys. */
  contents(): Contents {
    this.trimLines()
    this.trimKeys()
    return { lines: [...this.lines.values()].sort(worstFirst), keys: [...this.keys.values()] }
  }

  private lineFor({ service, tenant, route, isOthers }: Subject & Pick<Line, 'isOthers'>): Line {
    const name = JSON.stringify([service, tenant, route, isOthers])
    const line = this.lines.get(name) ?? {
      service,
      tenant,
      route,
      ...(isOthers && { isOthers }),
      counts: {},
      lastSeen: {},
    }
    this.lines.set(name, line)
    return line
  }

  private addLine(subject: Subject & Pick<Line, 'isOthers'>, added: Line, shiftMs = 0): void {
    const { counts, lastSeen } = this.lineFor(subject)
    for (const name of COUNT_NAMES) {
      const count = added.counts[name]
      if (!count) continue
      counts[name] = (counts[name] ?? 0) + count
      lastSeen[name] = Math.max(lastSeen[name] ?? -Infinity, Math.round((added.lastSeen[name] ?? 0) + shiftMs))
    }
  }

  private trimLines(): void {
    const isWithinShare = shares(this.bounds.linesOfATenant)
    this.refile((line) => (line.isOthers || isWithinShare(line) ? line : { ...line, route: '*', isOthers: true }))
    let kept = 0
    this.refile((line) => (++kept <= this.bounds.lines ? line : OTHERS))
  }

  /** Takes the lines from the worst down, and adds each to the line that `placeOf` gives it. */
  private refile(placeOf: (line: Line) => Subject & Pick<Line, 'isOthers'>): void {
    const lines = [...this.lines.values()].sort(worstFirst)
    this.lines.clear()
    for (const line of lines) this.addLine(placeOf(line), line)
  }

  private trimKeys(): void {
    const isWithinShare = shares(this.bounds.keysOfATenant)
    // A caller who reuses one key for ever must not push out the keys that paid twice.
    const kept = [...this.keys]
      .sort(([, one], [, other]) => one.finding.localeCompare(other.finding) || other.lastSeen - one.lastSeen)
      .filter(([, listed]) => isWithinShare(listed))
      .slice(0, this.bounds.keys)
      .sort(([, one], [, other]) => other.lastSeen - one.lastSeen)
    this.keys.clear()
    for (const [name, listed] of kept) this.keys.set(name, listed)
  }
}

/** Returns what says yes to the first `most` entries of each tenant. */
function shares(most: number): (subject: Subject) => boolean {
  const taken = new Map<string | null, number>()
  return ({ tenant }) => {
    const count = (taken.get(tenant) ?? 0) + 1
    taken.set(tenant, count)
    return count <= most
  }
}

function worstFirst({ counts: one }: Line, { counts: other }: Line): number {
  return (
    (other.ranTwice ?? 0) - (one.ranTwice ?? 0) ||
    faultsIn(other) - faultsIn(one) ||
    (other.requests ?? 0) - (one.requests ?? 0)
  )
}

function faultsIn({ requests: _requests, refused: _refused, ...faults }: ByCount): number {
  return Object.values(faults).reduce((sum, count) => sum + count, 0)
}
