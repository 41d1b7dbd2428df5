/** The figures of a whole store, for the console and the gauges: its open keys, and its health. */

import { definitionIn } from '../../engine/claiming/service.js'
import type { KeyInfo } from '../../engine/key-info.js'
import { withoutIds } from '../../engine/standing.js'
import { type KeyId, type StopCause, StoreStoppedError } from '../../engine/storage/store.js'
import { isOpen } from '../../model/record.js'
import type { Census } from '../keys/census.js'
import type { Keys } from '../keys/keys.js'

/** What resumes a paused key: its caller's retry, or for a defined operation the background. */
export const RESUMERS = ['retry', 'background'] as const
export type Resumer = (typeof RESUMERS)[number]

export interface Counts {
  readonly unknown: number
  /** Of the oldest unknown key, since its claim. */
  readonly oldestMs: number
  /** Each counts the unknown keys from its age up to the next one's. */
  readonly ages: readonly { readonly label: string; readonly fromMs: number; readonly count: number }[]
  readonly paused: Readonly<Record<Resumer, { readonly count: number; readonly oldestMs: number }>>
  readonly waiting: number
  /** Keys in any state with a contradiction that nobody has handled. */
  readonly contradicted: number
  /** Each version of a defined operation that has an open key, or one that is due. */
  readonly operations: readonly OperationCounts[]
  /** The longest that a defined operation has been due without being resumed. */
  readonly overdueMs: number
  /** Of the unknown and paused keys. */
  readonly causes: readonly Counted<{ state: string; cause: string }>[]
  readonly stepsInDoubt: readonly Counted<{ route: string; step: string }>[]
  readonly unreadable: number
}

interface OperationCounts {
  readonly name: string
  readonly version: number
  open: number
  waiting: number
  /** It grows while no process defines this version. */
  overdueMs: number
}

export interface Summary extends Counts {
  /** A stopped store can still be counted, but it may have forgotten keys. */
  readonly store: StoreHealth
}

type Counted<Group> = Group & { count: number }

const MINUTE = 60_000
const AGES: readonly (readonly [label: string, fromMs: number])[] = [
  ['< 10 min', 0],
  ['10–60 min', 10 * MINUTE],
  ['1–6 h', 60 * MINUTE],
  ['6–24 h', 360 * MINUTE],
  ['1–7 d', 1440 * MINUTE],
  ['> 7 d', 10_080 * MINUTE],
]

export function resumerOf({ attempt }: KeyInfo): Resumer {
  return attempt?.isDefined ? 'background' : 'retry'
}

export async function summarize(keys: Keys): Promise<Summary> {
  const [counts, store] = await Promise.all([countKeys(keys, new StepLabels()), storeHealth(keys)])
  return { ...counts, store }
}

export async function countKeys(keys: Keys, stepLabels: StepLabels): Promise<Counts> {
  const unknown = { count: 0, oldestMs: 0 }
  const paused = { retry: { count: 0, oldestMs: 0 }, background: { count: 0, oldestMs: 0 } }
  const ages = AGES.map(([label, fromMs]) => ({ label, fromMs, count: 0 }))
  const causes = new CountsByGroup<{ state: string; cause: string }>()
  const steps = new CountsByGroup<{ route: string; step: string }>()

  const census = await keys.census(AGES.slice(1).map(([, fromMs]) => fromMs))
  const { groups, overdueMs, unreadable } = census
  for (const { state, cause, queue, route, step, count, oldestMs, reached } of groups) {
    // A step stays in doubt while a new run is on its way to it.
    if (step) steps.add({ route, step: stepLabels.admit(route, step) }, count)
    if (state !== 'unknown' && state !== 'paused') continue

    const total = state === 'unknown' ? unknown : paused[queue ? 'background' : 'retry']
    total.count += count
    total.oldestMs = Math.max(total.oldestMs, oldestMs)
    causes.add({ state, cause }, count)
    if (state !== 'unknown') continue
    for (const [index, age] of ages.entries()) age.count += (reached[index - 1] ?? count) - (reached[index] ?? 0)
  }
  return {
    unknown: unknown.count,
    oldestMs: unknown.oldestMs,
    ages,
    paused,
    waiting: sumOf(groups.filter(({ state }) => state === 'waiting')),
    contradicted: sumOf(groups.filter(({ isContradicted }) => isContradicted)),
    operations: operationsIn(census),
    overdueMs: Math.max(0, ...overdueMs.values()),
    causes: causes.all(),
    stepsInDoubt: steps.all(),
    unreadable,
  }
}

function sumOf(groups: Census['groups']): number {
  return groups.reduce((sum, { count }) => sum + count, 0)
}

function operationsIn({ groups, overdueMs }: Census): OperationCounts[] {
  const found = new Map<string, OperationCounts>()
  for (const group of groups) {
    const definition = definitionIn(group.queue)
    if (!definition) continue
    const counts = found.get(JSON.stringify(definition)) ?? { ...definition, open: 0, waiting: 0, overdueMs: 0 }
    if (isOpen(group)) counts.open += group.count
    if (group.state === 'waiting') counts.waiting += group.count
    counts.overdueMs = Math.max(counts.overdueMs, overdueMs.get(group.queue) ?? 0)
    found.set(JSON.stringify(definition), counts)
  }
  return [...found.values()]
    .filter((counts) => counts.open > 0 || counts.overdueMs > 0)
    .sort((a, b) => a.name.localeCompare(b.name) || a.version - b.version)
}

class CountsByGroup<Group extends object> {
  private readonly groups = new Map<string, Counted<Group>>()

  add(group: Group, count: number): void {
    const name = JSON.stringify(group)
    this.groups.set(name, { ...group, count: (this.groups.get(name)?.count ?? 0) + count })
  }

  all(): Counted<Group>[] {
    return [...this.groups.values()]
  }
}

export type StoreHealth = 'ready' | 'store-unavailable' | `store-${StopCause}`

/** Whether the store would take a claim now, and if not, why. */
export async function storeHealth(keys: Pick<Keys, 'probe'>): Promise<StoreHealth> {
  try {
    await keys.probe()
    return 'ready'
  } catch (error) {
    return error instanceof StoreStoppedError ? `store-${error.stopCause}` : 'store-unavailable'
  }
}

const MOST_LABELS_FOR_A_ROUTE = 50

/** Step names as metric labels. A name may be generated, and each new label is a series that Prometheus must keep. */
export class StepLabels {
  private readonly byRoute = new Map<string, Set<string>>()

  labelOf(route: string, step: string, id: KeyId): string {
    return this.admit(route, withoutIds(step, id))
  }

  /** For a name whose ids are hidden already. */
  admit(route: string, label: string): string {
    const known = this.byRoute.get(route) ?? new Set()
    this.byRoute.set(route, known)
    if (known.size < MOST_LABELS_FOR_A_ROUTE) known.add(label)
    return known.has(label) ? label : '(other)'
  }
}
