import type { Setup } from '../setup.js'
import type { World } from '../world.js'
import type { Entry, Observed } from './auditor.js'
import type { Plan, Target } from './plan.js'

/** What all the actors of one run share. */
export interface Stage extends Setup {
  readonly plan: Plan
  readonly diary: Diary
}

/** What the actors write down for the auditor. */
export class Diary {
  readonly observed: { readonly [List in keyof Observed]: Observed[List][number][] } = {
    passes: [],
    calls: [],
    starts: [],
    effects: [],
    wakes: [],
    startsOver: [],
    signals: [],
    cancels: [],
    told: [],
    endings: [],
    findings: [],
    expiredItems: [],
  }
  /** The keys that have expired, so that what comes under them now is another order. */
  private readonly renewed = new Set<string>()
  /** The items that had ended when months passed, each with the batches that had started it or saved its end. */
  private readonly pastItems = new Map<string, readonly string[]>()

  constructor(private readonly world: World) {}

  get now(): number {
    return this.world.skipped + this.world.clock.now
  }

  entry(target: Target): Entry {
    const name = `${target.tenant}/${target.key}`
    return { order: this.isRenewed(target) ? `${name} anew` : name, at: this.now }
  }

  renew({ tenant, key }: Target): void {
    this.renewed.add(`${tenant}/${key}`)
  }

  isRenewed({ tenant, key }: Target): boolean {
    return this.renewed.has(`${tenant}/${key}`)
  }

  renewItem(item: Target, rememberedBy: readonly string[]): void {
    this.pastItems.set(item.key, rememberedBy)
    this.renew(item)
  }

  /** Such an item expires whenever its last batch lets it go, so nobody could say which order a call has reached. */
  isPastItem({ key }: Target): boolean {
    return this.pastItems.has(key)
  }

  /** The order that a batch speaks of. A batch that is new to an item may have come before it expired, or after. */
  orderOfItem(batch: string, item: Target & { readonly amount: number }, state: string | undefined): string {
    const { endings, passes } = this.observed
    const { order } = this.entry(item)
    const past = `${item.tenant}/${item.key}`
    if (this.pastItems.get(item.key)?.includes(batch)) return past
    // These two need no run, so they are of the new order only if they cannot be of the past one.
    if (state === 'cancelled') return endings.some((one) => one.order === past && one.state === state) ? past : order
    if (state === 'refused')
      return passes.some((one) => one.order === past && one.amount === item.amount) ? order : past
    return passes.some((one) => one.order === order) ? order : past
  }
}
