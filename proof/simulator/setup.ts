import { type Profile, profiles } from '../../src/index.js'
import type { StepValue } from './auditor.js'
import { Database } from './database.js'
import { changed, type Plan, planOf } from './plan.js'
import { Provider } from './provider.js'
import type { World } from './world.js'

export const SILENT = { info() {}, warn() {}, error() {} }

export type Release = 'old' | 'new'

/** What all the actors of one run share. */
export interface Setup {
  readonly world: World
  readonly database: Database
  readonly provider: Provider
  readonly profile: Profile
  readonly secrets: readonly string[]
  readonly hasLookup: boolean
  readonly hasReconciler: boolean
  readonly plans: Readonly<Record<Release, Plan>>
  /** These two are filled for the auditor. */
  readonly values: StepValue[]
  readonly alarms: string[]
}

export function setUp(world: World): Setup {
  const { random } = world
  const named = random.pick(Object.values(profiles))
  const plan = planOf(world)
  const plans = { old: plan, new: world.change === 'steps' ? changed(world, plan) : plan }
  if (world.hasSteps && world.work !== 'operations')
    world.note('world', () => JSON.stringify(world.change === 'steps' ? plans : plan))
  return {
    world,
    database: new Database(world),
    provider: new Provider(world),
    // A decline is this API's final word under every profile.
    profile: { ...named, outcomes: { ...named.outcomes, 402: 'executed' } },
    secrets: world.work === 'operations' && random.chance(0.15) ? ['5e'.repeat(32)] : [],
    hasLookup: random.chance(0.3),
    hasReconciler: !world.hasOperator || random.chance(0.65),
    plans,
    values: [],
    alarms: [],
  }
}
